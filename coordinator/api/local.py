"""`Coordinator`: a supervised worker inside the caller's own program."""

import asyncio
import os
from typing import Any, Self

from ...protocol.errors import DuoscoreError
from ...protocol.link.frames import OnPartial
from ...protocol.replies import Ready
from ..supervision.description import Description
from ..supervision.isolation import fetch_models
from ..supervision.settings import CoordinatorSettings
from ..supervision.supervisor import Supervisor
from .calls import wait
from .methods import Scorer

Name = str | os.PathLike[str] | None


class Coordinator(Scorer):
    """Fetches the models, starts a worker and returns once it is ready, or raises `StartupError`.

    `options` are the command line's, with underscores: `scheme="bf16"`, `max_queue=64`.
    """

    def __init__(self, target: Name = None, scorer: Name = None, *, drafter: Name = None, **options: Any) -> None:
        self._settings = CoordinatorSettings.of(target=target, scorer=scorer, drafter=drafter, **options)
        fetch_models(self._settings)
        super().__init__()

    @classmethod
    async def astart(cls, target: Name = None, scorer: Name = None, *, drafter: Name = None, **options: Any) -> Self:
        """The constructor, without blocking the caller's loop while the models load."""
        starting = asyncio.ensure_future(asyncio.to_thread(cls, target, scorer, drafter=drafter, **options))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(lambda _: starting.exception() or starting.result().close())
            raise

    @property
    def ready(self) -> Ready | None:
        return self._supervisor.worker

    @property
    def refusal(self) -> DuoscoreError | None:
        """Why it takes no more requests, once it has given up on its worker."""
        return self._supervisor.backlog.refusal

    def describe(self) -> Description:
        return wait(asyncio.run_coroutine_threadsafe(self._supervisor.describe(), self._loop))

    async def _open(self) -> None:
        self._supervisor = Supervisor(self._settings)
        await self._supervisor.started()

    def _submit(self, line: bytes, partial: OnPartial | None) -> asyncio.Future[bytes]:
        return self._supervisor.backlog.submit(line, partial=partial)

    async def _shut(self, drain: bool) -> None:
        await self._supervisor.stop(drain)
