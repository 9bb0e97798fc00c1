"""The worker behind any transport: lines in, and exactly one reply out for each.

`engine/loop.py` does the work, on one thread. Only a line that is large, or that expands to a lot of text, is parsed
and tokenized on a second one, since that can take seconds, for which nobody else should wait.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from ..protocol.link.callers import Caller, SharedThread
from ..protocol.replies import Ready, Reply, Stats
from ..protocol.settings import Settings
from .engine.job import Job
from .engine.loop import Loop, reply_line
from .engine.report import Counters
from .requests.intake import Intake, NotQuick
from .startup.start import batch_tokens, start

T = TypeVar("T")

_LARGE_LINE_BYTES = 2**15


class Service:
    def __init__(self, settings: Settings, on_fault: Callable[[BaseException], object]) -> None:
        """Loads the models. `on_fault` is called if the device becomes unusable, and no scored reply follows it."""
        self._settings, self._on_fault = settings, on_fault
        self._large = SharedThread()
        # When parsing of the current large line began.
        self._reading: float | None = None
        # The thread that feeds the device must not wait out another's whole turn with the interpreter.
        sys.setswitchinterval(5e-4)
        started: Future[Ready] = Future()
        self._engine = threading.Thread(target=self._or_fault, args=[self._run, started], daemon=True)
        self._engine.start()
        self.ready = started.result()

    def submit(
        self,
        line: bytes,
        reply: Callable[[bytes], object],
        partial: Callable[[bytes], object] | None = None,
        client: Caller = (),
    ) -> Job:
        """Never blocks. `reply` is called once, from another thread, unless the job is cancelled. It must not block.

        Before that, `partial` is called with each piece of a generation that asks for `_stream`. Clients take turns.
        """
        job = Job(line, reply, partial, client)
        if len(line) > _LARGE_LINE_BYTES:
            self._defer(job)
        else:
            self._loop.inbox.put(job)
        return job

    def stalled_s(self) -> float:
        """For how long the engine, or the reading of a large line, has made no progress."""
        now = time.perf_counter()
        return now - min(self._reading or now, self._loop.progressed or now)

    def stats(self) -> Stats:
        """Any thread may call it."""
        memory, work = self.memory, self._counters.stats()
        return Stats(queue=self._loop.queue(), memory=memory.stats(), cache=memory.cache.stats(), work=work)

    def close(self) -> None:
        """Answers what has been submitted, then returns."""
        # Until the engine has read every small line, it may pass some to the second thread.
        read = threading.Event()
        self._loop.inbox.put(read.set)
        while self._engine.is_alive() and not read.wait(0.1):
            pass
        self._large.close()
        self._loop.close()
        self._engine.join()

    def _or_fault(self, work: Callable[[T], None], argument: T) -> None:
        try:
            work(argument)
        except Exception as error:  # The worker would hang.
            logging.exception("the worker cannot go on")
            self._on_fault(error)

    def _run(self, started: Future[Ready]) -> None:
        try:
            loaded = start(self._settings)
            self.runners, self.memory = loaded.runners, loaded.memory
            self._intake = Intake(self._settings, loaded, self.stats)
            self._counters = Counters([runner.role for runner in self.runners])
            budget = batch_tokens(self._settings, self.runners[0].device)
            self._loop = Loop(self.memory, budget, self._read_small, self._counters)
        except BaseException as error:
            return started.set_exception(error)
        started.set_result(loaded.ready)
        self._loop.run()

    def _read_small(self, jobs: Sequence[Job]) -> dict[Job, Reply | Exception | None]:
        results = dict(zip(jobs, self._intake.read(jobs, quickly=True), strict=True))
        for job in [job for job, result in results.items() if isinstance(result, NotQuick)]:
            del results[job]
            self._defer(job)
        return results

    def _defer(self, job: Job) -> None:
        self._large.submit(job.client, lambda: self._or_fault(self._read_large, job))

    def _read_large(self, job: Job) -> None:
        self._reading = time.perf_counter()
        (result,) = self._intake.read([job])
        self._reading = None
        if result is None:
            self._loop.inbox.put(job)
        else:
            job.send(reply_line(job, result))
