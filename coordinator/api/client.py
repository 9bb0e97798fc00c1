"""`Client`: the same methods on a running service."""

import asyncio
import itertools
import os
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import ValidationError

from ...protocol.errors import DuoscoreError, InvalidRequest, TooLarge, WorkerLost
from ...protocol.link.frames import CANCEL, DESCRIBE, PING, PING_TAG, OnPartial, Pong, error_of, is_partial, refusal
from ...protocol.link.sockets import Dealer
from ...protocol.replies import Ready
from ...protocol.settings import Limits
from ..supervision.description import Description
from .calls import wait
from .methods import Scorer

Folder = str | os.PathLike[str] | None


class _Call(NamedTuple):
    line: bytes
    reply: asyncio.Future[bytes]
    partial: OnPartial | None


class Client(Scorer):
    """Connects to `duoscore serve --zmq` or `duoscore worker --bind`, and reconnects by itself.

    A request waits for as long as the service answers pings. It fails as `WorkerLost` when the connection breaks,
    or after `timeout_s` of silence. `curve_keys` is a folder with `server.key` and `client.key_secret`.
    """

    def __init__(self, endpoint: str, *, curve_keys: Folder = None, timeout_s: float = 10) -> None:
        self._endpoint, self._timeout_s = endpoint, timeout_s
        self._curve_keys = Path(curve_keys) if curve_keys else None
        self._tags = itertools.count(1)
        self._pending: dict[int, _Call] = {}
        self._pong = Pong(worker=None, max_line_bytes=1)
        self._greeted = asyncio.Event()
        self._ping_s, self._silent_s = min(1, timeout_s / 4), 0.0
        self._dealer: Dealer | None = None
        self._heartbeat: asyncio.Task[None] | None = None
        super().__init__()

    @classmethod
    async def aconnect(cls, endpoint: str, *, curve_keys: Folder = None, timeout_s: float = 10) -> Self:
        """The constructor, without blocking the caller's loop."""
        return await asyncio.to_thread(cls, endpoint, curve_keys=curve_keys, timeout_s=timeout_s)

    @property
    def ready(self) -> Ready | None:
        return self._pong.worker

    def describe(self) -> Description:
        """Waits while the service loads its models."""
        if isinstance(error := error_of(reply := wait(self.submit(DESCRIBE))), WorkerLost):
            raise error
        try:
            return Description.model_validate_json(reply)
        except ValidationError:
            advice = "start it with `duoscore serve --zmq`, of this release"
            raise InvalidRequest(f"{self._endpoint} does not describe its models; {advice}") from None

    async def _open(self) -> None:
        self._dealer = Dealer(self._endpoint, self._on_message, self._on_connection, self._curve_keys)
        self._heartbeat = asyncio.create_task(self._beat())
        try:
            await asyncio.wait_for(self._greeted.wait(), self._timeout_s)
        except TimeoutError:
            raise WorkerLost(f"no service answers at {self._endpoint}, or its CURVE keys are not these") from None

    def _submit(self, line: bytes, partial: OnPartial | None) -> asyncio.Future[bytes]:
        tag, reply = next(self._tags), self._loop.create_future()
        if error := self._objection(line):
            reply.set_result(refusal(error, line, Limits()))
        else:
            self._pending[tag] = _Call(line, reply, partial)
            reply.add_done_callback(lambda _: self._forget(tag))
            self._send(tag, line)
        return reply

    def _objection(self, line: bytes) -> DuoscoreError | None:
        if len(line) > (limit := self._pong.max_line_bytes):
            # A far longer one would cost the connection, and with it the other requests.
            return TooLarge(f"the line is over the limit of {limit} bytes (--max-line-bytes)")
        if line in (PING, CANCEL):
            return InvalidRequest("the line is not one JSON object")
        return WorkerLost(silence) if (silence := self._silence()) else None

    async def _shut(self, drain: bool) -> None:
        if drain and self._pending:
            await asyncio.wait([call.reply for call in self._pending.values()])
        self._lose("the client has been closed")
        if self._heartbeat:
            self._heartbeat.cancel()
            await asyncio.wait([self._heartbeat])
        if self._dealer:
            self._dealer.close()
            self._dealer = None

    async def _beat(self) -> None:
        while True:
            if silence := self._silence():
                self._lose(silence)
            else:
                self._send(PING_TAG, PING)
            await asyncio.sleep(self._ping_s)
            self._silent_s += self._ping_s

    def _silence(self) -> str | None:
        """Why the service counts as gone, if it does."""
        gone = self._silent_s > self._timeout_s
        return f"the service at {self._endpoint} has not answered for {self._timeout_s:g} s" if gone else None

    def _send(self, tag: int, body: bytes) -> None:
        if self._dealer:
            self._dealer.send(tag, body)

    def _on_message(self, tag: int, body: bytes) -> None:
        self._silent_s = 0.0
        if tag == PING_TAG:
            self._pong = Pong.model_validate_json(body)
            self._greeted.set()
        elif is_partial(body):
            if (call := self._pending.get(tag)) and call.partial and not call.reply.done():
                call.partial(body)
        elif (call := self._pending.pop(tag, None)) and not call.reply.done():
            call.reply.set_result(body)

    def _on_connection(self, is_open: bool) -> None:
        if is_open:
            self._send(PING_TAG, PING)
        else:
            self._lose(f"the connection to {self._endpoint} broke")

    def _lose(self, cause: str) -> None:
        self._pong = self._pong.model_copy(update={"worker": None})
        for line, reply, _ in self._pending.values():
            if not reply.done():
                reply.set_result(refusal(WorkerLost(cause), line, Limits()))

    def _forget(self, tag: int) -> None:
        if self._pending.pop(tag, None):
            self._send(tag, CANCEL)
