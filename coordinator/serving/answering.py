"""Runs a call's requests, and sends its response whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Send

from ...protocol.errors import DeadlineExceeded, TooLarge
from ...protocol.link.backlog import Backlog
from ...protocol.link.frames import error_of
from ...protocol.read_ahead import WINDOW_LINES
from .bodies import Exchange, send_piece
from .choices import Alternative, ReplyMessage, TokenCounts
from .failures import Failure, OpenAIProblem
from .generation import GenerationBody
from .translation import Call

# About what Python takes for a waiting line beside its bytes.
_LINE_BYTES = 128
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answering:
    """The requests join the queue as room allows, up to a window. A failure, or the caller's leaving, drops all."""

    def __init__(
        self, call: Call, exchange: Exchange, backlog: Backlog, track: Callable[[asyncio.Future[bytes]], object]
    ) -> None:
        self._call, self._exchange, self._backlog, self._track = call, exchange, backlog, track
        # The worker's lines with the numbers of their requests. Filling it never waits for the reader.
        self._lines = asyncio.Queue[tuple[int, bytes] | Exception]()
        self._running, self._submitted, self._ended = set[asyncio.Future[bytes]](), 0, False

    async def respond(self, send: Send) -> None:
        (lines, steering, body), exchange = self._call, self._exchange
        exchange.arrived.take(max(0, sum(map(len, lines)) - exchange.arrived.held))
        self._submit_more()
        # Once the body is read, the only message still to come is the disconnection.
        leaving, timer = asyncio.ensure_future(exchange.request.receive()), None
        leaving.add_done_callback(lambda _: self._end(ClientDisconnect()))
        # The backlog times a request only from when it joins the queue.
        if self._submitted < len(lines) and (deadline := steering.deadline_ms):
            late = Failure.of(DeadlineExceeded(f"no answer within the deadline of {deadline:g} ms"))
            timer = asyncio.get_running_loop().call_later(deadline / 1000, self._end, late)
        try:
            await (self._stream(body, send) if isinstance(body, GenerationBody) and body.stream else self._whole(send))
        finally:
            for waiting in filter(None, (leaving, timer)):
                waiting.cancel()
            self._end(ClientDisconnect())

    async def _whole(self, send: Send) -> None:
        exchange, replies = self._exchange, [b""] * len(self._call.lines)
        for _ in replies:
            index, line = await self._next()
            replies[index] = line
            if len(replies) > 1 and exchange.unread.held > 4 * exchange.settings.max_line_bytes:
                raise Failure(400, TooLarge("the replies are over 4 times --max-line-bytes; send fewer", "prompt"))
        content = await exchange.compute(partial(self._call.body.response, *replies), exchange.unread.held)
        await exchange.respond(content, send)

    async def _stream(self, body: GenerationBody, send: Send) -> None:
        """The headers wait for the first token, so that a failure before it has a status of its own."""
        first = await self._next()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for event in self._events(body, first):
            await send_piece(send, b"data: %b\n\n" % event, more=True)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self, body: GenerationBody, taken: tuple[int, bytes] | None) -> AsyncIterator[bytes]:
        writer = body.writer()
        if body.IS_CHAT:
            yield writer.write(Alternative(delta=ReplyMessage(role="assistant", content="")))
        try:
            while taken:
                yield await self._exchange.compute(partial(writer.chunk, *taken), len(taken[1]))
                self._exchange.unread.take(-len(taken[1]) - _LINE_BYTES)
                taken = await self._next() if len(writer.usages) < len(self._call.lines) else None
            if body.stream_options.include_usage:
                yield writer.write(usage=TokenCounts.of(*writer.usages))
        except Failure as failure:
            yield OpenAIProblem.of(failure).line()

    async def _next(self) -> tuple[int, bytes]:
        if isinstance(line := await self._lines.get(), Exception):
            raise line
        return line

    def _submit_more(self) -> None:
        (lines, steering, _), caller = self._call, self._exchange.caller
        while (index := self._submitted) < len(lines) and not self._ended and len(self._running) < WINDOW_LINES:
            if self._running and self._backlog.lack_of_room(len(lines[index]), caller):
                return
            reply = self._backlog.submit(lines[index], partial(self._put, index), caller, steering, continues=index > 0)
            reply.add_done_callback(partial(self._on_reply, index))
            self._track(reply)
            self._running.add(reply)
            self._submitted += 1

    def _on_reply(self, index: int, reply: asyncio.Future[bytes]) -> None:
        self._running.remove(reply)
        if not reply.cancelled():
            self._put(index, reply.result())
            self._submit_more()

    def _put(self, index: int, line: bytes) -> None:
        if error := error_of(line):
            self._end(Failure.of(error))
        elif not self._ended:
            try:
                self._exchange.unread.take(len(line) + _LINE_BYTES)
                self._lines.put_nowait((index, line))
            except Failure as failure:
                self._end(failure)

    def _end(self, cause: Exception) -> None:
        self._ended = True
        self._lines.put_nowait(cause)
        for reply in self._running:
            reply.cancel()
