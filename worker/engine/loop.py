"""The engine's loop. One thread owns the scheduler, the prefix cache and the device.

The way of a request:

1. Read. `requests/intake.py` parses the lines that have arrived and tokenizes them together. Each becomes a `Job`,
   which yields its `Work`: prompts for each model. A prompt's `state` is the part that its questions have in common.
2. Schedule. Decode steps, short requests and long ones wait in three lanes. `scheduler.py` picks the lane that has had
   the least device time, looks its jobs up in the prefix cache, and takes as many as make a batch. A request starts
   in the short lane, and moves to the long one if too much of it is not cached.
3. Plan and reserve. `planner.py` folds the batch's prompts into one tree for each model, `model_batch.py` ties that to
   the cache, and `memory.py` finds a way in which it fits. A job that lacks memory waits in `parking.py` until others
   free some.
4. Launch. `batch.py` has each `Runner` replay a CUDA graph, or launch a slice of an eager pass. Between two slices
   other lanes get the device, and a cancelled pass stops.
5. Finish. Each job is sent its outcomes, and either replies or goes back to step 2.

The loop polls the device and does not block on it, so the next batch is read and planned while the last one runs.
"""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue

import torch

from ...protocol.errors import DuoscoreError, OutOfMemory
from ...protocol.link.callers import Turns
from ...protocol.replies import ErrorReply, QueueStats, Reply
from .batch import Batch, Slice
from .job import Cancelled, Job, Step
from .lane import Lane
from .memory import Crowded, DoesNotFit, Memory
from .report import Counters
from .scheduler import Scheduler

# A turn reads lines up to this many, or this many bytes, so that the device is not kept waiting.
_READ_LINES, _READ_BYTES = 256, 2**19
# The device's last slice is polled without a pause for this long, since waking a thread takes longer than replying.
_SPIN_S, _POLL_S = 0.1, 5e-4

# Starts jobs. Returns each job's reply or error, or None if the job has work to do. A job that is left out
# is read on another thread, and comes back through the inbox.
Read = Callable[[Sequence[Job]], Mapping[Job, Reply | Exception | None]]


class Loop:
    def __init__(self, memory: Memory, budget: int, read: Read, counters: Counters) -> None:
        self._memory, self._read, self._counters = memory, read, counters
        self._scheduler = Scheduler(budget, memory)
        # New jobs, from any thread; or a function, which is called once all jobs before it have been read.
        self.inbox: SimpleQueue[Job | Callable[[], None]] = SimpleQueue()
        self._arrived, self._after_reading = Turns[Job](), list[Callable[[], None]]()
        self._closing = False
        self._replies: deque[tuple[Job, bytes]] = deque()
        self._on_device: deque[tuple[Lane, Slice]] = deque()
        # When the loop last made progress, which shows whether the device has hung. None while the loop is idle.
        self.progressed: float | None = None

    def run(self) -> None:
        """Returns once it is closed and every job is answered. Raises if the device becomes unusable."""
        while not self._closing or self._on_device or len(self._scheduler) or self._paused():
            if not self._on_device:
                self.progressed = time.perf_counter()
            busy = self._read_arrived()
            if lane := self._scheduler.next_lane():
                self._launch(lane)
            while self._scheduler.dropped:
                busy = True
                self._advance(*self._scheduler.dropped.pop())
            if self._on_device and self._on_device[0][1].is_done():
                self._finish(*self._on_device.popleft())
            elif not (busy or lane):
                self._wait()
            # Replies go out together, since each one wakes the transport's thread, which then takes the GIL.
            while self._replies:
                job, line = self._replies.popleft()
                job.send(line)

    def close(self) -> None:
        """Any thread may call it. The jobs that are in the inbox are still answered."""
        self.inbox.put(lambda: setattr(self, "_closing", True))

    def queue(self) -> QueueStats:
        batches = {*self._paused(), *(each.batch for _, each in list(self._on_device))}
        waiting = len(self._scheduler) + len(self._arrived) + self.inbox.qsize()
        return QueueStats(waiting=waiting, running=sum(len(batch.jobs) for batch in batches))

    def _paused(self) -> list[Batch]:
        return [lane.paused for lane in self._scheduler.lanes if lane.paused]

    def _read_arrived(self) -> bool:
        """Reads and schedules some of the jobs that have arrived, with callers in turn. False if there were none."""
        while not self.inbox.empty():
            self._receive(self.inbox.get())
        if not (self._arrived or self._after_reading):
            return False
        unread, size = list[Job](), 0
        while self._arrived and len(unread) < _READ_LINES and size < _READ_BYTES:
            if (job := self._arrived.pop()).steps:  # A large line, which another thread has read.
                self._scheduler.add(job)
            else:
                unread.append(job)
                size += len(job.line)
        for job, result in self._read(unread).items():
            if result is None:
                self._scheduler.add(job)
            else:
                job.send(reply_line(job, result))
        while self._after_reading and not self._arrived:
            self._after_reading.pop(0)()
        return True

    def _receive(self, item: Job | Callable[[], None]) -> None:
        if isinstance(item, Job):
            self._arrived.put(item.client, item)
        else:
            self._after_reading.append(item)

    def _wait(self) -> None:
        """Until a job arrives or, if the device has work, it is time to poll that again."""
        try:
            if not self._on_device:
                if not len(self._scheduler):
                    self.progressed = None
                    self._receive(self.inbox.get())
            elif len(self._on_device) == 1 and time.perf_counter() - (self.progressed or 0) < _SPIN_S:
                done, until = self._on_device[0][1].is_done, time.perf_counter() + _POLL_S
                while self.inbox.empty() and not done() and time.perf_counter() < until:
                    pass
            else:
                self._receive(self.inbox.get(timeout=_POLL_S))
        except Empty:
            pass

    def _launch(self, lane: Lane) -> None:
        batch, lane.paused = lane.paused, None
        jobs = batch.jobs if batch else self._scheduler.take(lane)
        if jobs and not jobs[0].work:
            # A probe has no prompts. It launches passes of its own when it is resumed.
            return self._advance(jobs[0], Step(outcomes=(), requests=1, peaks=(0, 0)))
        try:
            if batch and not any(job.wanted for job in jobs):
                raise Cancelled
            if not (batch := batch or self._fit(jobs, lane)):
                return
            launched = batch.launch()
        except Exception as error:
            # The traceback's frames would keep the failed pass's tensors alive.
            traceback.clear_frames(error.__traceback__)
            if batch:
                batch.release()
            return self._recover(jobs, lane, error)
        lane.paused = None if launched.is_last else batch
        lane.queued += 1
        self._on_device.append((lane, launched))

    def _fit(self, jobs: list[Job], lane: Lane) -> Batch | None:
        """A batch of as many of the first jobs as fit in memory. The others go back to their lane."""
        while jobs:
            try:
                return Batch(jobs, self._memory)
            except (Crowded, DoesNotFit) as error:
                if len(jobs) == 1 and isinstance(error, DoesNotFit):
                    raise
                if len(jobs) == 1:
                    self._scheduler.parking.park(jobs.pop(), lane, failed=True)
                half = len(jobs) - len(jobs) // 2
                for job in reversed(jobs[half:]):
                    lane.jobs.put_back(job)
                del jobs[half:]
        return None

    def _finish(self, lane: Lane, done: Slice) -> None:
        batch, self.progressed = done.batch, time.perf_counter()
        lane.queued -= 1
        lane.ms += batch.count(done)
        if not done.is_last:
            return
        try:
            faulty_model = batch.discard_if_not_finite()
            steps = () if faulty_model else batch.steps(self._counters)
        except Exception as error:
            batch.release()
            return self._recover(batch.jobs, lane, error)
        batch.release()
        for job, step in zip(batch.jobs, steps, strict=False):
            self._advance(job, step)
        for job in batch.jobs if faulty_model else ():
            # A work with no scope shares nothing, so a job that ran like that is at fault itself.
            if job.alone and all(work.scope is None for work in job.work):
                cause = f"{faulty_model} gave logits that are not finite; try another --scheme"
                self._advance(job, DuoscoreError(cause))
                continue
            # One request's NaN reaches its neighbours, and whatever resumes from them, as 0 x NaN.
            job.alone = True
            for work in job.work:
                work.scope = None
            lane.jobs.put_back(job)

    def _advance(self, job: Job, result: Step | Exception | None = None) -> None:
        """Hands a job the result of its step, and then schedules or answers it. An unwanted job needs no result."""
        try:
            job.check()
            if not (end := job.advance(result)):
                return self._scheduler.add(job)
        except Exception as error:
            end = error
        for lease in job.leases.values():
            self._memory.cache.lease(lease, None)
        self._scheduler.parking.update(job)
        self._replies.append((job, reply_line(job, end)))

    def _recover(self, jobs: Sequence[Job], lane: Lane, error: Exception) -> None:
        """After a batch has failed. If the device still works, each job of a batch is tried again by itself.

        A job that runs out of memory by itself gets one more try, in the way that takes the least memory.
        """
        first = jobs[0]
        if first.work[0].runner.stream and not isinstance(error, Cancelled | DuoscoreError):
            torch.cuda.synchronize()
        if len(jobs) == 1:
            if not _is_out_of_memory(error):
                return self._advance(first, error)
            self._memory.release()
            if first.lean:
                tokens = max(work.look_up(self._memory.cache) for work in first.work)
                cause = f"the device ran out of memory twice for {tokens} tokens; send a shorter state"
                return self._advance(first, OutOfMemory(cause))
            first.lean = True
        for job in reversed(jobs):
            job.alone = True
            lane.jobs.put_back(job)


def reply_line(job: Job, result: Reply | Exception) -> bytes:
    if isinstance(result, Reply):
        return result.line()
    if _is_out_of_memory(result):
        result = OutOfMemory("the worker ran out of memory; send a smaller request")
    elif isinstance(result, DoesNotFit | Crowded):
        result = OutOfMemory(str(result))
    if not isinstance(result, Cancelled | DuoscoreError):
        logging.error("a request failed", exc_info=result)
    return ErrorReply.of(result, job.id, job.error_scope, job.reax).line()


def _is_out_of_memory(error: Exception) -> bool:
    """On the CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
