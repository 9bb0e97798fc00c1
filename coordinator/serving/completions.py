"""Runs a chat or text completion, and sends its response whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from ...protocol.link.frames import error_of, is_partial
from ...protocol.replies import Generated, Partial
from ..supervision.supervisor import Supervisor
from .callers import client_of, unless_caller_leaves, watch_caller
from .chat import ChatRequest, GenerationRequest
from .choices import Alternative, ChatLogprobs, Completion, ReplyMessage, TextLogprobs, TokenCounts
from .failures import Failure
from .metrics import Metrics
from .translation import Call

# The number of a prompt, and a line that the worker sent for it. An empty line: the caller has left.
Line = tuple[int, bytes]

# From a larger reply, the response is made in a thread, so that other callers and the watchdog go on.
_INLINE_BYTES = 2**16


async def complete(call: Call[Any], request: Request, supervisor: Supervisor, metrics: Metrics) -> Response:
    """Returns at the first token of a stream, so that a failure before it has a status of its own."""
    writer = _Writer(call.body)
    # Filling it never waits for the reader, and it holds at most the call's own generations.
    lines: asyncio.Queue[Line] = asyncio.Queue()

    def submit(index: int, line: bytes) -> asyncio.Future[bytes]:
        def put(line: bytes) -> None:
            lines.put_nowait((index, line))

        reply = supervisor.backlog.submit(line, call.steering, put, client_of(request))
        reply.add_done_callback(lambda _: put(b"" if reply.cancelled() else reply.result()))
        return metrics.track("chat" if writer.is_chat else "completions", reply)

    async def take(count: int) -> list[Line]:
        taken, room = list[Line](), 4 * supervisor.settings.max_line_bytes
        while len(taken) < count:
            taken.append(await lines.get())
            if error := error_of(taken[-1][1]):
                raise Failure.of(error)
            if (room := room - len(taken[-1][1])) < 0 and count > 1:
                raise Failure(400, "prompt: the replies are over 4 times --max-line-bytes; send fewer at a time")
        return taken

    # Cancelling it cancels each reply.
    replies = asyncio.gather(*map(submit, range(len(call.lines)), call.lines), return_exceptions=True)
    replies.add_done_callback(lambda _: replies.cancelled() or replies.exception())
    try:
        count = 1 if call.body.stream else len(call.lines)
        taken = await unless_caller_leaves(asyncio.ensure_future(take(count)), request)
    except BaseException:
        replies.cancel()
        raise
    if call.body.stream:
        return _EventStream(_events(writer, taken[0], lines, len(call.lines)), replies)
    return Response(await _write(writer.whole, sorted(taken)), media_type="application/json")


async def _write(write: Callable[[Sequence[Line]], bytes], lines: Sequence[Line]) -> bytes:
    large = sum(len(line) for _, line in lines) > _INLINE_BYTES
    return await asyncio.to_thread(write, lines) if large else write(lines)


class _Writer:
    """Writes the responses and chunks of one completion."""

    def __init__(self, body: GenerationRequest) -> None:
        self.body, self.is_chat = body, isinstance(body, ChatRequest)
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

    def pieces(self, lines: Sequence[Line]) -> bytes:
        return self.write(*(self._choice(index, Partial.model_validate_json(line)) for index, line in lines))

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


async def _events(writer: _Writer, first: Line, lines: asyncio.Queue[Line], prompts: int) -> AsyncIterator[bytes]:
    """The data of each event, from the worker's first line and those to come."""
    if writer.is_chat:
        yield writer.write(Alternative(delta=ReplyMessage(role="assistant", content="")))
    (index, line), usages = first, []
    while line:
        if is_partial(line):
            yield await _write(writer.pieces, [(index, line)])
        elif error := error_of(line):
            yield Failure.of(error).openai_body()
            break
        else:
            reply = Generated.model_validate_json(line)
            usages.append(reply.usage)
            yield writer.end(index, reply)
            if len(usages) == prompts:
                if writer.body.stream_options.include_usage:
                    yield writer.write(usage=TokenCounts.of(*usages))
                break
        index, line = await lines.get()
    yield b"[DONE]"


class _EventStream(Response):
    """Cancels `replies` as soon as the caller leaves, be it between two events or during one, or the stream ends."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[bytes], replies: asyncio.Future[Any]) -> None:
        self._events, self._replies = events, replies
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with watch_caller(self._replies, receive):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for event in self._events:
                await send({"type": "http.response.body", "body": b"data: %b\n\n" % event, "more_body": True})
            await send({"type": "http.response.body"})
        self._replies.cancel()
