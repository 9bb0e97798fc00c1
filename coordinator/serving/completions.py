"""Runs a chat or text completion, and sends its response whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from starlette.types import Send

from ...protocol.errors import DeadlineExceeded, TooLarge
from ...protocol.link.frames import error_of, is_partial
from ...protocol.replies import ErrorReply, Generated, Partial
from ..supervision.backlog import Backlog
from .bodies import Exchange, send_piece
from .callers import unless_caller_leaves, watch_caller
from .choices import Alternative, ChatLogprobs, Completion, ReplyMessage, TextLogprobs, TokenCounts
from .failures import Failure, OpenAIProblem
from .generation import ChatBody, GenerationBody
from .metrics import Metrics
from .translation import Call

# The number of a prompt, and a line that the worker sent for it.
Line = tuple[int, bytes]

# About what Python takes for a waiting line beside its bytes.
_LINE_BYTES = 128
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Generations:
    """A call's generations. Its prompts join the queue as the caller's share of it allows."""

    def __init__(self, call: Call[Any], exchange: Exchange, backlog: Backlog, metrics: Metrics, front: str) -> None:
        self._call, self._exchange, self._backlog, self._metrics, self._front = call, exchange, backlog, metrics, front
        self._writer = _Writer(call.body)
        # Filling it never waits for the reader. None ends it without an error.
        self._lines: asyncio.Queue[Line | Failure | None] = asyncio.Queue()
        self._running, self._submitted = set[asyncio.Future[bytes]](), 0
        self._wanted = asyncio.get_running_loop().create_future()
        self._wanted.add_done_callback(lambda _: self._drop())

    async def respond(self, send: Send) -> None:
        """A stream's headers wait for its first token, so that a failure before it has a status of its own."""
        exchange, stream = self._exchange, self._writer.body.stream
        try:
            exchange.arrived.take(max(0, sum(map(len, self._call.lines)) - exchange.arrived.held))
            self._submit_more()
            self._keep_deadline()
            taking = asyncio.ensure_future(self._take(1 if stream else len(self._call.lines)))
            taken = sorted(await unless_caller_leaves(taking, exchange.request.receive))
            if not stream:
                return await exchange.respond([line for _, line in taken], lambda: self._writer.whole(taken), send)
            with watch_caller(self._wanted, exchange.request.receive):
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                async for event in self._events(taken[0]):
                    await send_piece(send, b"data: %b\n\n" % event, more=True)
                await send({"type": "http.response.body"})
        finally:
            self._wanted.cancel()

    def _keep_deadline(self) -> None:
        """The backlog times a prompt only from when it joins the queue."""
        if self._submitted < len(self._call.lines) and (deadline := self._call.steering.deadline_ms):
            late = ErrorReply.of(DeadlineExceeded(f"no answer within the deadline of {deadline:g} ms")).line()
            timer = asyncio.get_running_loop().call_later(deadline / 1000, self._put, 0, late)
            self._wanted.add_done_callback(lambda _: timer.cancel())

    def _submit_more(self) -> None:
        lines, caller = self._call.lines, self._exchange.caller
        while (index := self._submitted) < len(lines) and not self._wanted.done():
            if self._running and self._backlog.lack_of_room(len(lines[index]), caller):
                return
            self._submit(index)

    def _submit(self, index: int) -> None:
        def end(_: object) -> None:
            self._running.remove(reply)
            if not reply.cancelled():
                self._put(index, reply.result())
                self._submit_more()

        line, steering, caller = self._call.lines[index], self._call.steering, self._exchange.caller
        reply = self._backlog.submit(line, steering, partial(self._put, index), caller)
        self._running.add(self._metrics.track(self._front, reply))
        self._submitted += 1
        reply.add_done_callback(end)

    def _put(self, index: int, line: bytes) -> None:
        if self._wanted.done():
            return
        try:
            if error := error_of(line):
                raise Failure.of(error)
            self._exchange.unread.take(len(line) + _LINE_BYTES)
            self._lines.put_nowait((index, line))
        except Failure as failure:
            self._lines.put_nowait(failure)
            self._wanted.cancel()

    def _drop(self) -> None:
        self._lines.put_nowait(None)
        for reply in self._running:
            reply.cancel()

    async def _take(self, count: int) -> list[Line]:
        taken, room = list[Line](), 4 * self._exchange.settings.max_line_bytes
        while len(taken) < count and (line := await self._lines.get()):
            if isinstance(line, Failure):
                raise line
            taken.append(line)
            if (room := room - len(line[1])) < 0 and count > 1:
                raise Failure(400, TooLarge("the replies are over 4 times --max-line-bytes; send fewer", "prompt"))
        return taken

    async def _events(self, first: Line) -> AsyncIterator[bytes]:
        """The data of each event, from the worker's first line and those to come."""
        writer, usages = self._writer, []
        if writer.is_chat:
            yield writer.write(Alternative(delta=ReplyMessage(role="assistant", content="")))
        taken: Line | Failure | None = first
        while isinstance(taken, tuple):
            index, line = taken
            if is_partial(line):
                yield await self._exchange.compute(partial(writer.piece, index, line), len(line))
            else:
                reply = await self._exchange.compute(partial(Generated.model_validate_json, line), len(line))
                usages.append(reply.usage)
                yield writer.end(index, reply)
            self._exchange.unread.free(len(line) + _LINE_BYTES)
            taken = await self._lines.get() if len(usages) < len(self._call.lines) else None
        if taken:
            yield OpenAIProblem.of(taken).line()
        elif writer.body.stream_options.include_usage:
            yield writer.write(usage=TokenCounts.of(*usages))
        yield b"[DONE]"


class _Writer:
    """Writes the responses and chunks of one completion."""

    def __init__(self, body: GenerationBody) -> None:
        self.body, self.is_chat = body, isinstance(body, ChatBody)
        self._id = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())

    def write(self, *choices: Alternative, **more: Any) -> bytes:
        chat = "chat.completion.chunk" if self.body.stream else "chat.completion"
        head = {"id": self._id, "created": self._created, "model": self.body.model}
        object = chat if self.is_chat else "text_completion"
        return Completion(**head, object=object, choices=list(choices), **more).line()

    def whole(self, lines: Sequence[Line]) -> bytes:
        replies = [Generated.model_validate_json(line) for _, line in lines]
        choices = [self._choice(index, reply, **self._ending(reply)) for index, reply in enumerate(replies)]
        usage = TokenCounts.of(*(reply.usage for reply in replies))
        return self.write(*choices, usage=usage, **self._beside(replies[0]))

    def piece(self, index: int, line: bytes) -> bytes:
        return self.write(self._choice(index, Partial.model_validate_json(line)))

    def end(self, index: int, reply: Generated) -> bytes:
        nothing: dict[str, Any] = {"delta": ReplyMessage()} if self.is_chat else {"text": ""}
        return self.write(Alternative(index=index, **nothing, **self._ending(reply)), **self._beside(reply))

    def _choice(self, index: int, part: Generated | Partial, **more: Any) -> Alternative:
        if not self.is_chat:
            more["text"] = part.text
        elif isinstance(part, Partial):
            more["delta"] = ReplyMessage(content=part.text)
        else:
            more["message"] = ReplyMessage(role="assistant", content=part.text)
        logprobs = part.logprobs and (ChatLogprobs if self.is_chat else TextLogprobs).of(part.logprobs)
        return Alternative(index=index, logprobs=logprobs, token_ids=part.token_ids, **more)

    def _ending(self, reply: Generated) -> dict[str, Any]:
        ids = None if self.is_chat else reply.prompt_token_ids
        return {"finish_reason": reply.finish_reason, "prompt_token_ids": ids}

    def _beside(self, reply: Generated) -> dict[str, Any]:
        return {"prompt_token_ids": reply.prompt_token_ids, "warnings": reply.warnings} if self.is_chat else {}
