"""The scheduler's queues, in which callers take turns.

A job's `client` is a path: its key, its address and its connection. Keys get equal shares of a queue, the addresses
of a key get equal parts of its share, and so do their connections. This is self-clocked fair queueing at each level.
"""

import heapq
from bisect import insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter, itemgetter

from ...protocol.link.callers import Caller
from .batch import Batch
from .job import Job

_RANK = attrgetter("rank")
# Ends every path, so that paths of different lengths can share a queue.
_END = object()


class _Share:
    """The waiting jobs under one path: in `parts` by the path's next name or, at its end, in `jobs` by rank."""

    def __init__(self, parent: "_Share | None" = None, name: Hashable = None) -> None:
        """A new share starts level with the sibling that had the last turn."""
        self.parent, self.name = parent, name
        self.parts: dict[Hashable, _Share] = {}
        self.jobs: list[Job] = []
        # `spent` is the total cost of the jobs taken from this share. `clock` is `spent` of the part served last.
        self.spent, self.clock = parent.clock if parent else 0.0, 0.0

    def __iter__(self) -> Iterator[Job]:
        if len(self.parts) < 2:
            return iter(next(iter(self.parts.values()), self.jobs))
        return map(itemgetter(1), heapq.merge(*map(_Share._turns, self.parts.values()), key=itemgetter(0)))

    def _turns(self) -> Iterator[tuple[float, Job]]:
        """Each job with what this share will have spent after it. Among sibling shares, the lowest goes first."""
        spent = self.spent
        for job in self:
            spent += job.cost
            yield spent, job


class FairQueue:
    def __init__(self) -> None:
        self._root, self._size, self._ranks = _Share(), 0, count(1)
        # The share at the end of each waiting caller's path.
        self._ends: dict[Caller, _Share] = {}
        # The jobs with a negative rank, which go before all others.
        self._front: list[Job] = []

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Job]:
        """In the order of their turns. Do not change the queue meanwhile."""
        return chain(self._front, self._root)

    def add(self, job: Job, cost: float) -> None:
        """A job's later steps wait for the next job of its own connection, and not for all of them."""
        jobs = self._end(job.client).jobs
        job.cost, job.rank = cost, jobs[0].rank + 1 if job.begun and jobs else next(self._ranks)
        self._insert(jobs, job)

    def put_back(self, job: Job) -> None:
        """Returns a job to the place that it had or, if it was given a negative rank, to the front.

        Return several in the reverse of the order in which they were taken.
        """
        if job.rank < 0:
            return self._insert(self._front, job)
        share = self._end(job.client)
        self._insert(share.jobs, job)
        while parent := share.parent:
            share.spent -= job.cost
            # Otherwise a new share would start behind all the jobs that were put back.
            parent.clock = min(parent.clock, share.spent)
            share = parent

    def remove(self, job: Job, cost: float, in_turn: bool = True) -> None:
        """Charges the job's caller. Unless it is `in_turn`, the job was taken ahead of one that stays."""
        self._size -= 1
        if job in self._front:
            return self._front.remove(job)
        share = self._ends[job.client]
        share.jobs.remove(job)
        if not share.jobs:
            del self._ends[job.client]
        while parent := share.parent:
            share.spent += cost
            if in_turn and share.spent > parent.clock:
                parent.clock = share.spent
            if not (share.jobs or share.parts):
                del parent.parts[share.name]
            share = parent

    def _insert(self, jobs: list[Job], job: Job) -> None:
        insort(jobs, job, key=_RANK)
        self._size += 1

    def _end(self, caller: Caller) -> _Share:
        if not (share := self._ends.get(caller)):
            share = self._root
            for name in (*caller, _END):
                share = share.parts.get(name) or share.parts.setdefault(name, _Share(share, name))
            self._ends[caller] = share
        return share


@dataclass(eq=False)
class Lane:
    jobs: FairQueue = field(default_factory=FairQueue)
    # The lane's batch whose later layers are still to be launched.
    paused: Batch | None = None
    # How many of the lane's slices are on the device, and the device time that the lane has had.
    queued: int = 0
    ms: float = 0.0

    @property
    def is_active(self) -> bool:
        return bool(self.jobs or self.paused or self.queued)
