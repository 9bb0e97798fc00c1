"""Which of the waiting jobs run next, and together.

Jobs wait in three lanes: the steps of running generations, short requests, and long ones, which each fill a batch by
themselves. The lanes that have work get equal shares of the device's time. Within a lane, callers take turns.
Without a cache, jobs can share a prefix only within a batch, so long jobs that have most tokens in common join too.
"""

from .job import Job
from .lane import Lane
from .memory import Memory
from .parking import Parking

# The search for a batch's jobs ends after this many that are too large for it, or that cannot join it at all.
_MISFITS, _STRANGERS = 8, 256
# The slices that are queued on the device at once. The second hides the host's work.
_DEPTH = 2


class Scheduler:
    def __init__(self, budget: int, memory: Memory) -> None:
        """A batch of several jobs computes at most `budget` tokens for each model, beside their common prefix."""
        self._budget, self._memory = budget, memory
        self.lanes = self._decode, self._short, self._long = Lane(), Lane(), Lane()
        # Jobs whose step ends without running: with an error, or because nobody wants it. The loop ends them between
        # batches, since that frees their leases, whose blocks another job's look-up may just have found.
        self.dropped: list[tuple[Job, Exception | None]] = []
        self.parking = Parking(memory, self.lanes, self.dropped)
        # The least device time that an active lane has had. A lane that becomes active starts from here.
        self._ms = 0.0

    def __len__(self) -> int:
        return len(self.parking) + sum(len(lane.jobs) for lane in self.lanes)

    def add(self, job: Job) -> None:
        """Queues a job's next step. Whether it is long is decided at its turn, by what the cache holds then."""
        self.parking.update(job)
        decodes = job.leases and any(work.spare and work.leased for work in job.work)
        (self._decode if decodes else self._short).jobs.add(job, 1)

    def next_lane(self) -> Lane | None:
        """The lane that is to launch now, if any is."""
        self.parking.wake()
        active = [lane for lane in self.lanes if lane.is_active]
        # While a job lacks memory, batches do not overlap, so that it is tried when no other batch holds any.
        if not active or sum(lane.queued for lane in active) >= (1 if self.parking.is_busy else _DEPTH):
            return None
        for lane in active:
            lane.ms = max(lane.ms, self._ms)
        lane = min(active, key=lambda lane: lane.ms)
        self._ms = lane.ms
        # A lane queues a second slice only if it is alone, and a second batch of decode steps would halve the first.
        if lane.queued and (len(active) > 1 or lane is self._decode):
            return None
        return lane if lane.jobs or lane.paused else None

    def take(self, lane: Lane) -> list[Job]:
        """The lane's first job, with those that fit beside it. It never waits for company, and may find none."""
        batch, left, totals = list[Job](), 0, list[int]()
        key, misfits, taken = None, 0, list[tuple[Job, float, bool]]()
        for job in lane.jobs:
            if batch and (key is None or misfits == _MISFITS or left == _STRANGERS):
                break
            cost = job.cost
            if not job.wanted:
                self.dropped.append((job, None))
            elif batch and job.batch_key != key:
                left += 1
                continue
            elif (tokens := self._look_up(job, lane)) is not None:
                if not batch:
                    joinable = lane is not self._long or any(work.shares_only_in_batch for work in job.work)
                    batch, totals, key = [job], tokens, job.batch_key if joinable else None
                elif (sums := self._totals_with(job, tokens, batch[0], totals)) is not None:
                    batch.append(job)
                    totals = sums
                else:
                    left, misfits = left + 1, misfits + 1
                    continue
            taken.append((job, cost, not left))
        for each in taken:
            lane.jobs.remove(*each)
        return batch

    def _totals_with(self, job: Job, tokens: list[int], first: Job, totals: list[int]) -> list[int] | None:
        """The tokens that each model computes if `job` joins the batch of `first`. None if that is over the budget."""
        shared = [own.tokens_shared_with(other) for own, other in zip(job.work, first.work, strict=True)]
        sums = [total + own - common for total, own, common in zip(totals, tokens, shared, strict=True)]
        return sums if all(total - common <= self._budget for total, common in zip(sums, shared, strict=True)) else None

    def _look_up(self, job: Job, lane: Lane) -> list[int] | None:
        """The tokens that each model would compute for the job now. None if the job was moved, parked or dropped."""
        try:
            tokens = [work.look_up(self._memory.cache) for work in job.work]
            is_long = max(tokens, default=0) > self._budget
            misplaced = is_long != (lane is self._long)
            must_wait = not misplaced and self.parking.would_overtake(job, is_long)
        except Exception as error:  # No job's failure may stop the loop.
            self.dropped.append((job, error))
            return None
        if misplaced and is_long:
            self._long.jobs.add(job, max(tokens))
        elif misplaced:
            self._short.jobs.add(job, 1)  # The cache has gained a prefix of it meanwhile.
        elif must_wait:
            self.parking.park(job, lane)
        else:
            return tokens
        return None
