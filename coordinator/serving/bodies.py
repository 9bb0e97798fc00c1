"""Reading request bodies within limits, before anything is parsed."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import Request

from ..supervision.settings import CoordinatorSettings
from .failures import Failure
from .multipart import as_json

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_UPLOAD_TIMEOUT_S = 60
# Each frame costs a decompressor and a copy of what follows it. Clients send one.
_MOST_FRAMES = 64


class Bodies:
    """The bodies that are arriving or waiting to be parsed, which together are limited to the size of the queue."""

    def __init__(self, settings: CoordinatorSettings) -> None:
        self._settings, self._limit = settings, settings.max_line_bytes
        self._room = max(settings.max_queue_bytes, 2 * settings.max_line_bytes)

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body as JSON, unpacked. It takes up room until the block ends."""
        encoding = request.headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("identity", "zstd"):
            raise Failure(415, "Content-Encoding must be zstd or absent")
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise _too_large(self._limit)
        taken = 0

        def take(data: bytes) -> bytes:
            nonlocal taken
            if len(data) > self._room:
                raise Failure.typed(429, "overloaded", "too many large bodies are arriving at once")
            self._room -= len(data)
            taken += len(data)
            return data

        try:
            body = await self._receive(request, take)
            body = take(inflate(body, self._limit)) if encoding == "zstd" else body
            if (kind := request.headers.get("content-type", "")).lower().startswith("multipart/"):
                body = await asyncio.to_thread(as_json, body, kind, self._settings)
                if len(body) > self._limit:
                    raise _too_large(self._limit, "with its images in base64, the body")
            yield body
        finally:
            self._room += taken

    async def _receive(self, request: Request, take: Callable[[bytes], bytes]) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > self._limit:
                        raise _too_large(self._limit)
                    body += take(chunk)
        except TimeoutError:
            raise Failure(408, f"the body did not arrive within {_UPLOAD_TIMEOUT_S} s") from None
        return bytes(body)


def inflate(packed: bytes, limit: int) -> bytes:
    """Never makes more than one byte beyond `limit`."""
    body = b""
    for _ in range(_MOST_FRAMES):
        frame = zstd.ZstdDecompressor()
        try:
            body += frame.decompress(packed, limit + 1 - len(body))
        except zstd.ZstdError:
            raise Failure(400, "the body is not valid zstd") from None
        if len(body) > limit:
            raise _too_large(limit)
        if not frame.eof:
            raise Failure(400, "the zstd body is cut short")
        if not (packed := frame.unused_data):
            return body
    raise Failure(400, f"the zstd body has more than {_MOST_FRAMES} frames")


def _too_large(limit: int, what: str = "the body") -> Failure:
    return Failure.typed(413, "too_large", f"{what} is over the limit of {limit} bytes (--max-line-bytes)")
