"""The worker behind any transport: lines in, and exactly one reply out for each.

Three threads keep the device fed. One parses, tokenizes and plans; one launches batches; one waits for them
and writes their replies. While the device works on one batch, the next is already queued behind it.
"""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

import torch

from ..protocol import lines, requests
from ..protocol.errors import DuoscoreError, OutOfMemory, TooLarge
from ..protocol.replies import Explained, QueueStats, Ready, Stats
from ..protocol.settings import Settings
from . import startup
from .batch import Batch
from .generation import generate
from .jobs import Cancelled, Job, Step
from .likelihood import weigh
from .probe import probe
from .scheduler import Scheduler
from .scoring import Scoring

_BATCHES_IN_FLIGHT = 2


class Service:
    def __init__(self, settings: Settings, on_fault: Callable[[BaseException], None]) -> None:
        """Loads the models. `on_fault` is called once if the device becomes unusable; no reply follows it."""
        self._settings, self._on_fault = settings, on_fault
        self._arrived: SimpleQueue[Job | None] = SimpleQueue()
        self._launched: SimpleQueue[Batch | None] = SimpleQueue()
        self._room = threading.Semaphore(_BATCHES_IN_FLIGHT)
        self._running: list[Batch] = []
        self._preparing: float | None = None
        self._faulted = threading.Lock()
        # The thread that feeds the device must not wait out another's whole turn with the interpreter.
        sys.setswitchinterval(5e-4)
        started: Future[Ready] = Future()
        threading.Thread(target=self._launch_all, args=[started], daemon=True).start()
        self.ready = started.result()
        threading.Thread(target=self._prepare_all, daemon=True).start()
        self._finisher = threading.Thread(target=self._finish_all, daemon=True)
        self._finisher.start()

    def submit(
        self, line: bytes, reply: Callable[[bytes], None], partial: Callable[[bytes], None] | None = None
    ) -> Job:
        """Never blocks. `reply` is called once, from another thread, unless the job is cancelled.

        Before that, `partial` is called with each piece of a generation that asks for `_stream`.
        """
        job = Job(line, reply, partial)
        self._arrived.put(job)
        return job

    def stalled_s(self) -> float:
        """For how long the oldest running batch, or the line that is being prepared, has made no progress."""
        now = time.perf_counter()
        return now - min([self._preparing or now, *(batch.progressed for batch in self._running[:1])])

    def close(self) -> None:
        """Answers what has been submitted, then returns."""
        self._arrived.put(None)
        self._finisher.join()

    def _prepare_all(self) -> None:
        while job := self._arrived.get():
            self._preparing = time.perf_counter()
            try:
                job.check()
                fields, job.line = lines.decode(job.line, self._settings), b""
                job.id = requests.echoed_id(fields, self._settings)
                job.request = requests.validate(fields, self._settings)
                job.check()
                self._begin(job)
            except Exception as error:
                self._refuse(job, error)
            self._preparing = None
        self._scheduler.close()

    def _begin(self, job: Job) -> None:
        settings = self._settings
        match job.request.kind or self.ready.default_kind:
            case "explain":
                return job.send(self._explain(job))
            case "stats":
                queue = QueueStats(waiting=len(self._scheduler), running=sum(len(b.jobs) for b in self._running[:]))
                return job.send(
                    Stats(id=job.id, queue=queue, memory=self.memory.stats(), cache=self.memory.cache.stats())
                )
            case "graph_probe":
                return self._scheduler.add(job)
            case "cascade":
                job.steps = self._scoring.cascade(job)
            case "loglikelihood":
                job.steps = weigh(job, self.runners)
            case "generate":
                drafter = self.runners[1] if settings.drafter else None
                job.steps = generate(job, self.runners[0], drafter, settings.draft_tokens, settings.page_size)
            case _:
                job.steps = self._scoring.mixed(job)
        self._advance(job, None)

    def _advance(self, job: Job, result: Step | Exception | None) -> None:
        try:
            job.check()
            if job.advance(result):
                self._scheduler.add(job)
        except Exception as error:
            self._refuse(job, error)

    def _explain(self, job: Job) -> Explained:
        request = job.request.model_copy(update={"cache": False})
        views = {}
        for runner in self.runners:
            asked = runner.format.ask(request)
            # The reply repeats the state for each question.
            if sum(len(each.head) + len(each.tail) for each in asked) > 4 * self._settings.max_line_bytes:
                raise TooLarge("questions: their prompts are over 4 times --max-line-bytes; explain fewer at a time")
            views[runner.role] = runner.format.explain(asked)
        return Explained(id=job.id, K=views["K"], U=views.get("U"))

    def _launch_all(self, started: Future[Ready]) -> None:
        try:
            loaded = startup.start(self._settings)
            self.runners, self.memory = loaded.runners, loaded.memory
            self._scoring = Scoring(self.runners, loaded.calibration)
            self._scheduler = Scheduler(startup.batch_tokens(self._settings, self.runners[0].device), self.memory.cache)
        except BaseException as error:
            return started.set_exception(error)
        started.set_result(loaded.ready)
        while self._room.acquire() and (jobs := self._scheduler.take()):
            batch = Batch([job for job in jobs if self._is_wanted(job)])
            self._running.append(batch)
            try:
                if batch.jobs and batch.jobs[0].request.kind == "graph_probe":
                    batch.jobs[0].send(probe(self.runners, batch.jobs[0].request))
                elif batch.jobs:
                    batch.launch(self.memory)
                    self._launched.put(batch)
                    continue
            except Exception as error:
                # Its frames hold the failed pass's tensors.
                traceback.clear_frames(error.__traceback__)
                self._recover(batch, error)
            self._retire(batch)
        self._launched.put(None)

    def _finish_all(self) -> None:
        if (device := self.runners[0].device).type == "cuda":
            torch.cuda.set_device(device)
        while batch := self._launched.get():
            try:
                steps = batch.wait()
            except Exception as error:
                self._fault(error)
                continue
            self._retire(batch, steps)
            del steps

    def _retire(self, batch: Batch, steps: Sequence[Step] = ()) -> None:
        self._running.remove(batch)
        for following in self._running[:1]:
            following.progressed = time.perf_counter()
        self._room.release()
        for job, step in zip(batch.jobs, steps, strict=False):
            self._advance(job, step)
        self._scheduler.done()

    def _is_wanted(self, job: Job) -> bool:
        try:
            job.check()
        except (Cancelled, DuoscoreError) as error:
            self._refuse(job, error)
            return False
        return True

    def _recover(self, batch: Batch, error: Exception) -> None:
        """After a launch has failed. If the device still works, each job of a batch is tried again by itself.

        One that runs out of memory by itself gets one more try, in the leanest way.
        """
        if self.runners[0].stream:
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                return self._fault(error)
        first = batch.jobs[0]
        if len(batch.jobs) == 1 and not first.steps:
            return self._refuse(first, error)
        if len(batch.jobs) == 1:
            if not _is_out_of_memory(error):
                return self._advance(first, error)
            self.memory.release()
            if first.lean:
                tokens = max(work.tokens(self.memory.cache) for work in first.work)
                cause = f"the device ran out of memory twice for {tokens} tokens; send a shorter state"
                return self._advance(first, OutOfMemory(cause))
            first.lean = True
        for job in batch.jobs:
            job.alone = True
            self._scheduler.add(job)

    def _refuse(self, job: Job, error: Exception) -> None:
        if _is_out_of_memory(error):
            error = OutOfMemory("the worker ran out of memory; send a smaller request")
        if not isinstance(error, Cancelled | DuoscoreError):
            logging.error("a request failed", exc_info=error)
        if not self._faulted.locked():
            job.fail(error)

    def _fault(self, error: Exception) -> None:
        if self._faulted.acquire(blocking=False):
            self._on_fault(error)


def _is_out_of_memory(error: Exception) -> bool:
    """On the CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
