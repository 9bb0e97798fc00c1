"""The requests that were accepted and are not answered yet. Each gets exactly one reply, whatever the worker does."""

import asyncio
import itertools
import logging
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ...protocol.errors import DeadlineExceeded, DuoscoreError, Overloaded, WorkerLost
from ...protocol.link.callers import Caller, Quota
from ...protocol.link.frames import CANCEL, OnPartial, is_partial, tag_of
from ...protocol.link.lines import decode
from ...protocol.replies import ErrorReply
from ...protocol.requests import GenerateRequest, Request, echoed_id
from ...protocol.settings import Limits
from .settings import CoordinatorSettings
from .transports import Transport

log = logging.getLogger("duoscore")

_LONGEST_DEADLINE_MS = 1e12


class Steering(NamedTuple):
    """What the backlog needs to know of a request."""

    generates: bool = False
    deadline_ms: float | None = None

    @classmethod
    def of(cls, request: Request) -> "Steering":
        return cls(isinstance(request, GenerateRequest), request.deadline_ms)


@dataclass(eq=False)
class _Job:
    tag: int
    line: bytes
    caller: Caller
    # If the line has been validated. Its caller then needs no id in an error.
    given: Steering | None
    limits: Limits
    reply: asyncio.Future[bytes]
    partial: OnPartial | None
    timer: asyncio.TimerHandle | None = None
    # Whether its caller has been given a partial reply, which a second try would repeat.
    begun: bool = False
    # Whether a worker was lost while it had this request.
    suspect: bool = False

    def decoded(self) -> dict[str, Any]:
        """It is not kept, since it takes many times the line's bytes. Empty if the worker will refuse the line."""
        try:
            return decode(self.line, self.limits)
        except DuoscoreError:
            return {}

    @cached_property
    def steering(self) -> Steering:
        if self.given:
            return self.given
        fields = self.decoded()
        deadline = fields.get("_deadline_ms")
        return Steering(fields.get("_kind") == "generate", deadline if type(deadline) in (int, float) else None)

    @property
    def id(self) -> Any:
        return echoed_id(self.decoded(), self.limits)

    @property
    def alone(self) -> bool:
        """A suspect runs alone, so that the blame is sure. A generation would hold the others up for too long."""
        return self.suspect and not self.steering.generates


class Backlog:
    """Lives on one event loop. A caller who leaves cancels the future that `submit` gave."""

    def __init__(self, settings: CoordinatorSettings) -> None:
        self._settings = settings
        self._tags = itertools.count(1)
        self._jobs: dict[int, _Job] = {}
        self._waiting: OrderedDict[int, _Job] = OrderedDict()
        self._sent: dict[int, _Job] = {}
        self._transport: Transport | None = None
        self._slots, self._bytes = Quota(settings.max_queue), Quota(settings.max_queue_bytes)
        # How many requests workers have answered, and how many they have died with.
        self.answered = self.lost = 0
        # Once set, every new request is answered with it.
        self.refusal: DuoscoreError | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def size(self) -> int:
        return self._bytes.used

    def submit(
        self, line: bytes, steering: Steering | None = None, partial: OnPartial | None = None, caller: Caller = ()
    ) -> asyncio.Future[bytes]:
        """The reply line to come, after any partial ones. `steering` is for a line that has been validated.

        Every accepted request goes to the worker at once, and there callers take turns.
        """
        loop, tag = asyncio.get_running_loop(), tag_of(next(self._tags), caller)
        job = _Job(tag, line, caller, steering, self._settings, loop.create_future(), partial)
        try:
            if not line.startswith(b"{") or len(line) > self._settings.max_line_bytes:
                decode(line, self._settings)  # The worker must not get `ping`, `cancel` or an endless line.
        except DuoscoreError as error:
            self._fail(job, error)
            return job.reply
        if refusal := self.refusal or self.lack_of_room(len(line), caller):
            self._fail(job, refusal)
            return job.reply

        # The worker refuses a deadline that is no positive number.
        deadline = (steering or b"_deadline_ms" in line) and job.steering.deadline_ms
        if deadline and 0 < deadline < _LONGEST_DEADLINE_MS:
            late = DeadlineExceeded(f"no answer within the deadline of {deadline:g} ms")
            job.timer = loop.call_later(deadline / 1000, self._fail, job, late)
        self._jobs[job.tag] = self._waiting[job.tag] = job
        self._slots.add(caller)
        self._bytes.add(caller, len(line))
        job.reply.add_done_callback(lambda _: self._forget(job))
        self._dispatch()
        return job.reply

    def attach(self, transport: Transport) -> None:
        """A worker is ready."""
        self._transport = transport
        self._dispatch()

    def on_reply(self, tag: int, line: bytes) -> None:
        if is_partial(line):
            if (job := self._sent.get(tag)) and job.partial and not job.reply.done():
                job.begun = True
                job.partial(line)
        elif job := self._sent.pop(tag, None):
            self.answered += 1
            if not job.reply.done():
                job.reply.set_result(line)
            self._dispatch()

    def detach(self, fate: str) -> None:
        """The worker is lost. What it held goes to the front of the queue, or fails if this was its second try."""
        self._transport = None
        self.lost += len(self._sent)
        # Generations go last, since what must run alone would wait for their end.
        for job in reversed(sorted(self._sent.values(), key=lambda job: job.steering.generates)):
            del self._sent[job.tag]
            if job.suspect:
                log.warning("request %.80r has cost two workers, and fails", job.id)
                ran = "this request alone" if job.alone else "this generation"
                self._fail(job, WorkerLost(f"the worker {fate} while it ran {ran}, on the second try"))
            elif job.begun or not self._settings.retry:
                self._fail(job, WorkerLost(f"the worker {fate}"))
            elif not job.reply.done():
                job.suspect = True
                self._waiting[job.tag] = job
                self._waiting.move_to_end(job.tag, last=False)

    async def drain(self, timeout_s: float | None) -> None:
        self.refusal = self.refusal or Overloaded("the service is shutting down")
        if self._jobs:
            await asyncio.wait([job.reply for job in self._jobs.values()], timeout=timeout_s)

    def close(self, error: DuoscoreError) -> None:
        """No worker will come: `error` answers everything, now and later."""
        self._transport, self.refusal = None, error
        for job in self._jobs.values():
            self._fail(job, error)

    def lack_of_room(self, size: int, caller: Caller) -> Overloaded | None:
        if not self._slots.admits(caller):
            return Overloaded(f"the queue is full at {self._settings.max_queue} requests (--max-queue)")
        if not self._bytes.admits(caller, size):
            return Overloaded(f"the queue is full at {self._settings.max_queue_bytes} bytes (--max-queue-bytes)")
        return None

    def _dispatch(self) -> None:
        while self._transport and self._waiting:
            job = next(iter(self._waiting.values()))
            if self._sent and (job.alone or next(iter(self._sent.values())).alone):
                return
            del self._waiting[job.tag]
            if not job.reply.done():
                self._sent[job.tag] = job
                self._transport.send(job.tag, job.line)

    def _fail(self, job: _Job, error: DuoscoreError) -> None:
        if not job.reply.done():
            job.reply.set_result(ErrorReply.of(error, None if job.given else job.id).line())

    def _forget(self, job: _Job) -> None:
        del self._jobs[job.tag]
        self._waiting.pop(job.tag, None)
        self._slots.add(job.caller, -1)
        self._bytes.add(job.caller, -len(job.line))
        if job.timer:
            job.timer.cancel()
        # An abandoned suspect keeps the worker to itself, or the next one would be blamed for what it does.
        if not job.alone and self._sent.pop(job.tag, None) and self._transport:
            self._transport.send(job.tag, CANCEL)
        self._dispatch()
