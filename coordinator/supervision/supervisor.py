"""Keeps one worker alive behind a backlog."""

import asyncio
import logging
import os
import time

from ...protocol.errors import StartupError, WorkerLost
from ...protocol.link.frames import Pong
from ...protocol.replies import Ready, Stats
from .backlog import Backlog
from .description import Description, describing
from .model_lines import describe_models
from .process import WorkerProcess
from .settings import CoordinatorSettings

log = logging.getLogger("duoscore")

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 30
# A worker that lasts so long counts as sound, even if nobody asked it anything.
_SOUND_AFTER_S = 60


class Supervisor:
    """Starts its worker as soon as it is made, on the running loop."""

    def __init__(self, settings: CoordinatorSettings) -> None:
        self.settings = settings
        self.backlog = Backlog(settings)
        self.worker: Ready | None = None
        self.restarts = 0
        self._process: WorkerProcess | None = None
        self._folder = os.getcwd()  # Relative paths mean the same to every worker, wherever the caller moves.
        self._started: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self._describe = describing(settings)
        # Ends by itself only with a `StartupError`: the first worker did not start, or restarting was given up.
        self.life = asyncio.create_task(self._live())

    async def started(self) -> Ready:
        """The first worker's ready line."""
        await asyncio.wait([self._started, self.life], return_when=asyncio.FIRST_COMPLETED)
        if not self._started.done():
            self.life.result()
        return self._started.result()

    async def describe(self) -> Description:
        """The models as the first worker loaded them."""
        return await asyncio.to_thread(self._describe, await self.started())

    @property
    def stats(self) -> Stats | None:
        """The worker's, at most a second old. None while there is no worker."""
        return self._process.stats if self._process and self.worker else None

    def pong(self) -> Pong:
        return Pong(worker=None if self.backlog.refusal else self.worker, max_line_bytes=self.settings.max_line_bytes)

    async def stop(self, drain: bool = True) -> None:
        """Refuses new requests, waits for the accepted ones if `drain`, and ends the worker."""
        await self.backlog.drain(None if drain else 0)
        self.backlog.close(WorkerLost("the coordinator has been stopped"))
        if not self.life.cancelling():
            self.life.cancel()
        await asyncio.gather(asyncio.shield(self.life), return_exceptions=True)

    async def _live(self) -> None:
        failures = unproven = 0
        try:
            while True:
                answered, blamed = self.backlog.answered, self.backlog.lost
                cause, served_s = await self._run_worker()
                sound = self.backlog.answered > answered or served_s > _SOUND_AFTER_S
                unproven = 1 if sound else unproven + 1
                # A worker that passed its checks and died with a request may be that request's fault, and a run
                # of such requests must not end the service. It still lengthens the pause.
                failures = 1 if sound or self.backlog.lost > blamed else failures + 1
                if failures > self.settings.max_restarts:
                    raise StartupError(f"giving up after {failures - 1} restarts in a row (--max-restarts): {cause}")
                delay = min(_FIRST_BACKOFF_S * 2 ** min(unproven - 1, 16), _LONGEST_BACKOFF_S)
                log.warning("%s; starting another in %g s", cause, delay)
                await asyncio.sleep(delay)
                self.restarts += 1
        except Exception as error:
            self.backlog.close(WorkerLost(str(error)))
            raise

    async def _run_worker(self) -> tuple[str, float]:
        """Runs one worker to its end. Returns why it ended, and for how many seconds it had been ready."""
        self._process = process = WorkerProcess(self.settings, self._folder, self.backlog.on_reply)
        try:
            self.worker = await process.start()
            since = time.monotonic()
            log.info("worker %d is ready. %s", self.worker.pid, " ".join(describe_models(self.worker)))
            if not self._started.done():
                self._started.set_result(self.worker)
            self.backlog.attach(process.transport)
            fate = await process.watch(self.worker)
            self.backlog.detach(fate)
            return f"worker {self.worker.pid} {fate}", time.monotonic() - since
        except StartupError as error:
            if not self._started.done():
                raise
            return str(error), 0
        finally:
            self.worker = None
            ending = asyncio.ensure_future(process.kill())
            try:
                await asyncio.shield(ending)
            finally:
                await ending  # Even if `stop` comes meanwhile.
