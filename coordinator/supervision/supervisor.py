"""Keeps one worker alive behind a backlog."""

import asyncio
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

from ...protocol.errors import StartupError, WorkerLost
from ...protocol.link.backlog import Backlog
from ...protocol.link.frames import Pong
from ...protocol.replies import Ready, Stats
from .description import Description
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
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Ends by itself only with a `StartupError`: the first worker did not start, or restarting was given up.
        self.life = asyncio.create_task(self._live())

    async def started(self) -> None:
        """Returns once the first worker is ready."""
        await asyncio.wait([self._started, self.life], return_when=asyncio.FIRST_COMPLETED)
        if not self._started.done():
            self.life.result()

    async def describe(self) -> Description:
        """The models as the latest worker loaded them."""
        await self.started()
        worker, hashed = self.latest, await asyncio.to_thread(self._hashed.result)
        return hashed.with_provenance(hashed.provenance.confirmed(worker.k, worker.u))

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
        # The files are hashed while the worker loads them, since they may be replaced once it has.
        hashing = ThreadPoolExecutor(1).submit(Description.of, self.settings)
        self._process = process = WorkerProcess(self.settings, self.backlog.on_reply)
        try:
            self.worker = self.latest = await process.start(self._folder)
            self._hashed, since = hashing, time.monotonic()
            log.info("worker %d is ready. %s", self.worker.pid, " ".join(self.worker.in_words()))
            if not self._started.done():
                self._started.set_result(None)
            self.backlog.attach(process.send)
            fate = await process.watch(self.worker)
            self.backlog.detach(fate, self.settings.retry)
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
