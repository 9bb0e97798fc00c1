"""A service's reply to `describe`: what a run of `--server` must record about models that it cannot see."""

import asyncio

from ...protocol.errors import StartupError, WorkerLost
from ...protocol.replies import ErrorReply, Ready
from ..commands.request_options import RequestOptions
from ..runs.record import Loaded, model_facts
from ..supervision.supervisor import Supervisor


class Describer:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def start(self) -> asyncio.Task[bytes]:
        """Reads the models' files as soon as they are loaded, since they may be replaced while the service runs."""
        self._description = asyncio.create_task(self._describe())
        return self._description

    async def reply(self) -> bytes:
        description = await asyncio.shield(self._description)
        refusal = self._supervisor.backlog.refusal
        return _failure(refusal) if refusal else description

    async def _describe(self) -> bytes:
        try:
            return await asyncio.to_thread(self._read, await self._supervisor.started())
        except (StartupError, OSError) as error:
            return _failure(error)

    def _read(self, ready: Ready) -> bytes:
        settings = self._supervisor.settings
        options = RequestOptions({"_opt": settings.force_opt} if settings.force_opt else {})
        loaded = Loaded.of(settings, options, ready)
        return Loaded(origin=loaded.origin, facts=model_facts(settings, options) | loaded.facts).line()


def _failure(cause: Exception) -> bytes:
    return ErrorReply.of(WorkerLost(str(cause))).line()
