"""Jobs that wait for memory which other jobs hold. A caller's jobs get it in the order of their arrival.

A job that does not fit is parked, and so is any later job that would take a lot of memory ahead of it. Among
those later jobs, callers take turns. Once less memory is held, the first parked jobs are woken: they go to the front
of their lane, and run or are parked again.

A holder is a job that keeps a KV cache between its steps, as a generation does. Holders come before all other jobs,
since they free memory only by finishing. If every holder is parked, the latest one is preempted.
"""

import math
from bisect import insort
from collections.abc import Sequence
from itertools import islice

from .job import Job
from .lane import FairQueue, Lane
from .memory import Crowded, Memory

# The most jobs that go back to their lane at a time.
_WOKEN = 32


class Parking:
    def __init__(self, memory: Memory, lanes: Sequence[Lane], dropped: list[tuple[Job, Exception | None]]) -> None:
        self._memory, self._lanes, self._dropped = memory, lanes, dropped
        self._holders: set[Job] = set()
        # Each parked job with its lane, in the order of `_place`.
        self._parked: list[tuple[Job, Lane]] = []
        # The jobs that were parked before their first try, with their lanes. They follow once `_parked` is empty.
        self._behind, self._lanes_behind = FairQueue(), dict[Job, Lane]()
        # When jobs count as having arrived, where their callers' turns put them in another order.
        self._arrivals: dict[Job, float] = {}
        # Those that are back in their lanes, until their step ends or they are parked again.
        self._woken: set[Job] = set()
        # The memory that was held when a job last failed to fit. It is tried again once less is held.
        self._held_at_failure = math.inf
        # A woken job that does not fit wastes several plans. So this doubles at each wake-up, and falls at a failure.
        self._to_wake = 1

    def __len__(self) -> int:
        return len(self._parked) + len(self._behind)

    @property
    def is_busy(self) -> bool:
        return bool(self._parked or self._behind or self._woken)

    def update(self, job: Job) -> None:
        """Call when a job arrives, and when each of its steps has ended."""
        self._woken.discard(job)
        self._arrivals.pop(job, None)
        if job.leases and any(lease.prefix for lease in job.leases.values()):
            self._holders.add(job)
        else:
            self._holders.discard(job)

    def would_overtake(self, job: Job, is_long: bool) -> bool:
        """Whether its step would keep more memory than a short request does, while a job before it lacks memory."""
        if not self.is_busy or not (is_long or any(work.grows for work in job.work)):
            return False
        ahead = [first for first, _ in self._parked[:1]] + ([] if job in self._woken else [*self._woken])
        place = self._place(job)
        # One that can never fit goes on to its error.
        return any(self._place(other) < place for other in ahead) and not (is_long and self._memory.exceeds(job.work))

    def park(self, job: Job, lane: Lane, failed: bool = False) -> None:
        """For a job that has `failed` to fit, or that would overtake one."""
        if not (failed or job.begun or job in self._woken):
            self._lanes_behind[job] = lane
            return self._behind.add(job, 1)
        self._woken.discard(job)
        if failed:
            self._held_at_failure, self._to_wake = self._memory.held_bytes, max(1, self._to_wake // 4)
        insort(self._parked, (job, lane), key=lambda entry: self._place(entry[0]))

    def wake(self) -> None:
        """Puts the first parked jobs back in their lane, if there may be room for them now."""
        if not len(self):
            return
        self._drop_unwanted()
        if self._woken or self._dropped:
            return
        if not self._parked:
            in_turns = list(islice(self._behind, self._to_wake))
            self._arrivals |= zip(in_turns, sorted(job.arrived for job in in_turns), strict=True)
            self._parked = [(job, self._take_behind(job)) for job in in_turns]
        self._let_another_caller_in()
        self._parked.sort(key=lambda entry: self._place(entry[0]))
        if self._memory.held_bytes >= self._held_at_failure and not self._preempt():
            return
        self._held_at_failure = math.inf
        lane = self._parked[0][1] if self._parked else None
        while self._parked and self._parked[0][1] is lane and len(self._woken) < self._to_wake:
            job, lane = self._parked.pop(0)
            self._woken.add(job)
            # At the front, in the order of their arrival.
            job.rank = len(self._woken) - _WOKEN - 1
            lane.jobs.put_back(job)
        self._to_wake = min(2 * self._to_wake, _WOKEN)

    def _let_another_caller_in(self) -> None:
        """A caller whose turn has come does not wait for all the jobs of another that were parked together."""
        waiting = [job for job, _ in self._parked if job not in self._holders]
        callers = {job.client for job in waiting}
        if waiting and (job := next((x for x in islice(self._behind, 2) if x.client not in callers), None)):
            self._arrivals[job] = math.nextafter(min(map(self._place, waiting))[1], math.inf)
            self._parked.append((job, self._take_behind(job)))

    def _take_behind(self, job: Job, cost: float = 1) -> Lane:
        self._behind.remove(job, cost)
        return self._lanes_behind.pop(job)

    def _drop_unwanted(self) -> None:
        """Those that were cancelled, or are past their deadline."""
        for job in [job for job in self._lanes_behind if not job.wanted]:
            self._take_behind(job, 0)
            self._dropped.append((job, None))
        if not (unwanted := dict.fromkeys(job for job, _ in self._parked if not job.wanted)):
            return
        self._dropped.extend((job, None) for job in unwanted)
        if self._parked[0][0] in unwanted:  # The next job may need less.
            self._held_at_failure = math.inf
        self._parked = [entry for entry in self._parked if entry[0] not in unwanted]

    def _preempt(self) -> bool:
        """If all holders are parked, frees the latest one's KV cache, which it computes again later.

        False if a batch or a holder is still running, and so will free memory by itself.
        """
        count = len(self._holders)
        if any(lane.queued or lane.paused for lane in self._lanes) or len(self._parked) < count:
            return False
        if count:
            job, lane = self._parked[count - 1]
            if job not in self._holders:
                return False
            del self._parked[count - 1]
            self._holders.remove(job)
            for lease in job.leases.values():
                self._memory.cache.lease(lease, None)
            if count > 1:
                self.park(job, lane)
            else:
                cause = "its models' KV caches do not fit in memory together (--memory-limit)"
                self._dropped.append((job, Crowded(cause)))
        return True

    def _place(self, job: Job) -> tuple[bool, float]:
        return job not in self._holders, self._arrivals.get(job, job.arrived)
