"""The requests that were accepted and are not answered yet. Each gets exactly one reply, whatever the worker does."""

import asyncio
import itertools
import logging
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import DeadlineExceeded, DuoscoreError, Overloaded, WorkerLost
from ..settings import Settings
from .callers import Caller, Quota
from .frames import CANCEL, OnMessage, OnPartial, id_of, is_partial, refusal, tag_of
from .lines import decode, decode_or_empty

log = logging.getLogger("duoscore")

_LONGEST_DEADLINE_MS = 1e12


class Steering(NamedTuple):
    """The `_kind` and the `_deadline_ms` of a request, which are all that the backlog reads of it."""

    kind: Any
    deadline_ms: Any


@dataclass(eq=False)
class _Job:
    tag: int
    line: bytes
    caller: Caller
    # If the line has been validated. Its caller then needs no id in an error.
    given: Steering | None
    settings: Settings
    reply: asyncio.Future[bytes]
    partial: OnPartial | None
    # Whether its caller has been given a partial reply, which a second try would repeat.
    begun: bool = False
    # Whether a worker was lost while it had this request.
    suspect: bool = False

    @cached_property
    def steering(self) -> Steering:
        return self.given or Steering(*map(decode_or_empty(self.line, self.settings).get, ("_kind", "_deadline_ms")))

    @property
    def alone(self) -> bool:
        """A suspect runs alone, so that the blame is sure. A generation would hold the others up for too long."""
        return self.suspect and self.steering.kind != "generate"

    def fail(self, error: DuoscoreError) -> None:
        if not self.reply.done():
            self.reply.set_result(refusal(error, b"" if self.given else self.line, self.settings))


class Backlog:
    """Lives on one event loop. A caller who leaves cancels the future that `submit` gave."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._numbers = settings, itertools.count(1)
        self._jobs, self._waiting, self._sent = set[_Job](), OrderedDict[int, _Job](), dict[int, _Job]()
        self._send: OnMessage | None = None
        self.requests, self.bytes = Quota(settings.max_queue), Quota(settings.max_queue_bytes)
        # How many requests workers have answered, and how many they have died with.
        self.answered = self.lost = 0
        # Once set, every new request is answered with it.
        self.refusal: DuoscoreError | None = None

    def submit(
        self,
        line: bytes,
        partial: OnPartial | None = None,
        caller: Caller = (),
        steering: Steering | None = None,
        continues: bool = False,
    ) -> asyncio.Future[bytes]:
        """The reply line to come, after any partial ones. `steering` is for a line that has been validated.

        Every accepted request goes to the worker at once, and there callers take turns.
        A request that `continues` an accepted call is taken during a drain too.
        """
        reply = asyncio.get_running_loop().create_future()
        job = _Job(tag_of(next(self._numbers), caller), line, caller, steering, self._settings, reply, partial)
        refused = None if continues and isinstance(self.refusal, Overloaded) else self.refusal
        if error := self._objection(line) or refused or self.lack_of_room(len(line), caller):
            job.fail(error)
            return reply
        self._waiting[job.tag] = job
        self._dispatch()
        self._jobs.add(job)
        self.requests.add(caller)
        self.bytes.add(caller, len(line))
        reply.add_done_callback(lambda _: self._forget(job))
        # The worker refuses a deadline that is no positive number.
        deadline = job.steering.deadline_ms if steering or b"_deadline_ms" in line else None
        if deadline and type(deadline) in (int, float) and 0 < deadline < _LONGEST_DEADLINE_MS:
            late = DeadlineExceeded(f"no answer within the deadline of {deadline:g} ms")
            timer = reply.get_loop().call_later(deadline / 1000, job.fail, late)
            reply.add_done_callback(lambda _: timer.cancel())
        return reply

    def attach(self, send: OnMessage) -> None:
        """A worker is ready, and `send` reaches it."""
        self._send = send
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

    def detach(self, fate: str, retry: bool) -> None:
        """The worker is lost. What it held goes to the front of the queue, or fails if this was its second try."""
        held, self._sent, self._send = self._sent, {}, None
        self.lost += len(held)
        # Generations go last, since what must run alone would wait for their end.
        for job in reversed(sorted(held.values(), key=lambda job: job.steering.kind == "generate")):
            if job.suspect:
                log.warning("request %.80r has cost two workers, and fails", id_of(job.line, self._settings))
                ran = "this request alone" if job.alone else "this generation"
                job.fail(WorkerLost(f"the worker {fate} while it ran {ran}, on the second try"))
            elif job.begun or not retry:
                job.fail(WorkerLost(f"the worker {fate}"))
            elif not job.reply.done():
                job.suspect = True
                self._waiting[job.tag] = job
                self._waiting.move_to_end(job.tag, last=False)

    async def drain(self, timeout_s: float | None) -> None:
        self.refusal = self.refusal or Overloaded("the service is shutting down")
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._jobs:
                    await asyncio.wait([job.reply for job in self._jobs])

    def close(self, error: DuoscoreError) -> None:
        """No worker will come: `error` answers everything, now and later."""
        self._send, self.refusal = None, error
        for job in self._jobs:
            job.fail(error)

    def lack_of_room(self, size: int, caller: Caller) -> Overloaded | None:
        if not self.requests.admits(caller):
            return Overloaded(f"the queue is full at {self._settings.max_queue} requests (--max-queue)")
        if not self.bytes.admits(caller, size):
            return Overloaded(f"the queue is full at {self._settings.max_queue_bytes} bytes (--max-queue-bytes)")
        return None

    def _objection(self, line: bytes) -> DuoscoreError | None:
        """The worker must not get `ping`, `cancel` or an endless line."""
        try:
            if not line.startswith(b"{") or len(line) > self._settings.max_line_bytes:
                decode(line, self._settings)
        except DuoscoreError as error:
            return error
        return None

    def _dispatch(self) -> None:
        while self._send and self._waiting:
            job = next(iter(self._waiting.values()))
            if self._sent and (job.alone or next(iter(self._sent.values())).alone):
                return
            del self._waiting[job.tag]
            if not job.reply.done():
                self._sent[job.tag] = job
                self._send(job.tag, job.line)

    def _forget(self, job: _Job) -> None:
        self._jobs.remove(job)
        self._waiting.pop(job.tag, None)
        self.requests.add(job.caller, -1)
        self.bytes.add(job.caller, -len(job.line))
        # An abandoned suspect keeps the worker to itself, or the next one would be blamed for what it does.
        if not job.alone and self._sent.pop(job.tag, None) and self._send:
            self._send(job.tag, CANCEL)
        self._dispatch()
