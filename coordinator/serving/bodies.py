"""The bodies of requests and responses, within limits on the memory and the time that they take."""

import asyncio
import sys
from collections.abc import Callable
from typing import Self, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Send

from ...protocol.link.callers import Caller, Quota, SharedThread
from ...protocol.link.lines import count_values
from ..supervision.settings import CoordinatorSettings
from .failures import Failure
from .multipart import as_json

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

_UPLOAD_TIMEOUT_S, _READ_TIMEOUT_S = 60, 300
# A larger body is read or written on a second thread, so that other callers and the watchdog go on.
_INLINE_BYTES = 2**16
# Each frame costs a decompressor and a copy of what follows it. Clients send one.
_MOST_FRAMES = 64
# Reading a compressed body may take this much memory for each MiB that was sent, and a smaller body as much.
_MEMORY_PER_MIB = 86e6


class Bodies:
    """What all callers share: room for the bodies of unanswered requests, room for unread replies, and one parser."""

    def __init__(self, settings: CoordinatorSettings) -> None:
        self.settings, self.parser = settings, SharedThread()
        self.requests = Quota(settings.max_queue_bytes + 2 * settings.max_line_bytes)
        self.replies = Quota(max(settings.max_queue_bytes, 8 * settings.max_line_bytes))


class Room:
    """What one request holds of a quota."""

    def __init__(self, quota: Quota, caller: Caller, complaint: str) -> None:
        self._quota, self._caller, self._complaint, self.held = quota, caller, complaint, 0

    def take(self, size: int) -> None:
        """A negative size gives back."""
        if size > 0 and not self._quota.admits(self._caller, size):
            raise Failure(429, f"{self._complaint} (--max-queue-bytes)", "overloaded")
        self._quota.add(self._caller, size)
        self.held += size


class Exchange:
    """One request and its response. It holds their room until the `with` block ends."""

    def __init__(self, bodies: Bodies, request: Request, caller: Caller) -> None:
        self.settings, self._parser, self.request, self.caller = bodies.settings, bodies.parser, request, caller
        self.arrived = Room(bodies.requests, caller, "too many large bodies are arriving or waiting at once")
        self.unread = Room(bodies.replies, caller, "too many large replies are waiting to be read")
        self._headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self._encoding = self._headers.get(b"content-encoding", b"identity").strip().lower()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for room in (self.arrived, self.unread):
            room.take(-room.held)

    async def receive(self) -> bytes:
        """The request's body as it was sent."""
        body, limit, more = bytearray(), self.settings.max_line_bytes, True
        if self._encoding not in (b"identity", b"zstd"):
            raise Failure(415, "Content-Encoding must be zstd or absent")
        _check_size(int(self._headers.get(b"content-length", 0)), limit)
        try:
            async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
                while more:
                    if (message := await self.request.receive())["type"] != "http.request":
                        raise ClientDisconnect
                    chunk, more = message.get("body", b""), message.get("more_body")
                    _check_size(len(body) + len(chunk), limit)
                    self.arrived.take(len(chunk))
                    body += chunk
        except TimeoutError:
            raise Failure(408, f"the body did not arrive within {_UPLOAD_TIMEOUT_S} s") from None
        return bytes(body)

    async def parse(self, body: bytes, read: Callable[[bytes, CoordinatorSettings], T]) -> T:
        """`read` gets the body as JSON, unpacked."""
        settings, limit, kind = self.settings, self.settings.max_line_bytes, self._headers.get(b"content-type", b"")
        is_packed, is_multipart = self._encoding == b"zstd", kind.lower().startswith(b"multipart/")

        def unpack_and_read() -> tuple[T, int]:
            _check_size(len(content := inflate(body, limit) if is_packed else body), limit)
            if is_packed and _memory_to_read(content, is_multipart) > _MEMORY_PER_MIB * max(1, len(body) / 2**20):
                raise Failure(413, "the body unpacks to too much for its size; send it uncompressed", "too_large")
            if is_multipart:
                _check_size(len(content := as_json(content, kind, settings)), limit, "with its images in base64, ")
            return read(content, settings), len(content)

        size = len(inflate(body, _INLINE_BYTES)) if is_packed and len(body) <= _INLINE_BYTES else len(body)
        result, unpacked = await self.compute(unpack_and_read, sys.maxsize if is_multipart else size)
        self.arrived.take(unpacked - len(body))
        return result

    async def compute(self, work: Callable[[], T], size: int) -> T:
        """For work on `size` bytes of JSON."""
        if size <= _INLINE_BYTES:
            return work()
        result = await asyncio.wrap_future(self._parser.submit(self.caller, lambda: _or_failure(work)))
        if isinstance(result, Failure):
            raise result
        return result

    async def respond(self, content: bytes, send: Send) -> None:
        """A large JSON body goes in pieces, so that the server keeps no copy of what a slow caller has not read."""
        if is_large := len(content) > _INLINE_BYTES:
            self.unread.take(len(content))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if not is_large:
            return await send({"type": "http.response.body", "body": content})
        for start in range(0, len(content), _INLINE_BYTES):
            await send_piece(send, content[start : start + _INLINE_BYTES], more=start + _INLINE_BYTES < len(content))


async def send_piece(send: Send, piece: bytes, more: bool) -> None:
    """Raises `TimeoutError` if the caller has stopped reading, so that its room is freed."""
    async with asyncio.timeout(_READ_TIMEOUT_S):
        await send({"type": "http.response.body", "body": piece, "more_body": more})


def _or_failure(work: Callable[[], T]) -> T | Failure:
    """A failure's traceback holds the decoded body, which must be gone before the next one is decoded."""
    try:
        return work()
    except Failure as failure:
        failure.__context__ = None
        return failure.with_traceback(None)


def inflate(packed: bytes, limit: int) -> bytes:
    """Stops at one byte beyond `limit`."""
    body = b""
    for _ in range(_MOST_FRAMES):
        frame = zstd.ZstdDecompressor()
        try:
            body += frame.decompress(packed, limit + 1 - len(body))
        except zstd.ZstdError:
            raise Failure(400, "the body is not valid zstd") from None
        if len(body) <= limit and not frame.eof:
            raise Failure(400, "the zstd body is cut short")
        if len(body) > limit or not (packed := frame.unused_data):
            return body
    raise Failure(400, f"the zstd body has more than {_MOST_FRAMES} frames")


def _memory_to_read(content: bytes, is_multipart: bool) -> int:
    """A measured bound. Python gives each character of a text 4 bytes if one character needs them."""
    if is_multipart:
        return 20 * len(content) + 400 * sum(map(content.count, b",:[{"))
    return (5 if content.isascii() and b"\\u" not in content else 14) * len(content) + 400 * count_values(content)


def _check_size(size: int, limit: int, when: str = "") -> None:
    if size > limit:
        raise Failure(413, f"{when}the body is over the limit of {limit} bytes (--max-line-bytes)", "too_large")
