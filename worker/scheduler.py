"""Which of the waiting jobs run next, and together."""

import threading
from bisect import insort
from collections import Counter

from .jobs import Job

# A job queues as if it had arrived this much later for each token past the first few. Short jobs thus go first,
# and one of 32,000 tokens is passed only by those that arrive within 8 s of it. Among themselves short jobs keep
# their order, so that a caller who reads replies in order gets them steadily.
_SECONDS_PER_TOKEN, _SHORT = 2.5e-4, 1024


class Scheduler:
    def __init__(self, budget: int) -> None:
        """A batch holds at most `budget` tokens for each model, unless it is one job."""
        self._budget = budget
        self._waiting: list[tuple[float, dict[str, int], Job]] = []
        self._changed = threading.Condition()
        self._closed = False

    def add(self, job: Job) -> None:
        tokens = {role: work.tokens for role, work in job.work.items()}
        due = job.arrived + _SECONDS_PER_TOKEN * max(0, max(tokens.values(), default=0) - _SHORT)
        with self._changed:
            insort(self._waiting, (due, tokens, job), key=lambda entry: entry[0])
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[Job]:
        """The job that is due first, with those that fit beside it. It never waits for company.

        Blocks while there are none, and is empty once closed.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if not self._waiting:
                return []
            (_, tokens, first), *others = self._waiting
            batch, totals, key = [first], Counter(tokens), first.batch_key
            self._waiting = []
            for entry in others:
                _, tokens, job = entry
                fits = all(totals[role] + count <= self._budget for role, count in tokens.items())
                if fits and key and job.batch_key == key:
                    batch.append(job)
                    totals.update(tokens)
                else:
                    self._waiting.append(entry)
            return batch
