"""A request on its way through the worker.

Each kind of request is a generator. It yields the work of one step, is sent the outcomes, and at last returns the
reply. Between two steps a job waits its turn like any other, so that none holds up the rest.
"""

import time
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from ...protocol import presets
from ...protocol.errors import DeadlineExceeded
from ...protocol.link.callers import Caller
from ...protocol.replies import Partial, Reply
from ...protocol.requests import Request
from ..cache.prefix_cache import Lease
from .report import Report
from .runner import Runner
from .work import Outcome, Work

T = TypeVar("T")
Steps = Generator[Sequence[Work], Sequence[Outcome], T]
# A job's request until its line has been read.
_UNREAD = Request()


class Cancelled(Exception):
    """The caller has left."""


class Step(NamedTuple):
    """What a job's work gave, and the batch that it ran in: how many jobs that held, and its peaks of memory."""

    outcomes: Sequence[Outcome]
    requests: int
    peaks: tuple[int, int]


@lru_cache(256)
def _scope(runner: Runner, patches: frozenset[str], salt: str | None) -> Hashable:
    """A string, since Python remembers a string's hash and the engine looks a scope up several times for each job."""
    return repr((runner.role, sorted(runner.usable_ops(patches)), salt))


class Job:
    def __init__(
        self, line: bytes, reply: Callable[[bytes], object], partial: Callable[[bytes], object] | None, client: Caller
    ) -> None:
        self.line, self._reply, self._partial, self.client = line, reply, partial, client
        self.arrived = time.perf_counter()
        self.id: Any = None
        self.request: Request = _UNREAD
        self.patches: frozenset[str] = presets.EXACT
        self.report = Report(self.arrived)
        self.steps: Steps[Reply] | None = None
        # The next step: one `Work` for each model. A step with no work, such as a probe's, gets the device to itself.
        self.work: Sequence[Work] = ()
        self.leases: dict[Runner, Lease] = {}
        # Whether the job has finished a step; and its place and cost in the queue where it last waited.
        self.begun = False
        self.rank, self.cost = 0, 0.0
        # A step is retried alone after its batch has failed, and lean after it has run out of memory alone.
        self.alone = self.lean = False
        self.cancelled = False
        # The scope of an error reply, which a probe sets.
        self.error_scope: str | None = None
        # Whether an error reply names its exception as REAX's worker does.
        self.reax = False

    def cancel(self) -> None:
        """It will get no reply, and is dropped at its next turn."""
        self.cancelled = True

    @property
    def wanted(self) -> bool:
        deadline = self.request.deadline_ms
        return not (self.cancelled or (deadline and 1e3 * (time.perf_counter() - self.arrived) > deadline))

    def check(self) -> None:
        """Raises if nobody waits for its answer any more."""
        if self.cancelled:
            raise Cancelled
        if not self.wanted:
            raise DeadlineExceeded(f"no answer within {self.request.deadline_ms:g} ms", "_deadline_ms")

    def scope(self, runner: Runner) -> Hashable:
        """Jobs share a model's tokens if their scopes are equal: the same salt, and patches that round alike."""
        return _scope(runner, self.patches, self.request.cache_salt) if self.request.cache else None

    def lease(self, runner: Runner) -> Lease:
        return self.leases.setdefault(runner, Lease())

    @property
    def in_turn(self) -> bool:
        return self.request.kind in ("serial", "sequential")

    @property
    def batch_key(self) -> Hashable:
        """Jobs with equal keys can share a batch. One without runs by itself."""
        if self.alone or not self.work or "sparse" in self.patches:
            return None
        return self.patches, self.in_turn, [(work.runner, work.reading) for work in self.work]

    def advance(self, result: Step | Exception | None = None) -> Reply | None:
        """Resumes the job with its last step's result. Returns the reply, or None if there is more work."""
        assert self.steps
        self.begun = result is not None
        try:
            if isinstance(result, Exception):
                self.work = self.steps.throw(result)
            elif result:
                self.report.add([work.runner for work in self.work], *result)
                self.work = self.steps.send(result.outcomes)
            else:
                self.work = next(self.steps)
        except StopIteration as end:
            return end.value
        self.alone = self.lean = False
        return None

    def send(self, line: bytes) -> None:
        # The job and its generator refer to each other, and that cycle would wait for a garbage collection.
        self.steps, self.work = None, ()
        if not self.cancelled:
            self._reply(self.request.images.restored(line) if self.request.images else line)

    def stream(self, part: Partial) -> None:
        if self._partial and not self.cancelled:
            self._partial(part.line())
