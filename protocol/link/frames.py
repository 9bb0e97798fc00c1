"""The unordered link between a client, the coordinator and a worker.

A message is a tag and a body. The body is a request line, `ping` or `cancel`; a reply comes back under the same
tag. `cancel` drops the request that has its tag, and neither of them is then answered. Partial replies of a
generation with `_stream` come under its tag too, in order and before its reply.
"""

import struct
from collections.abc import Callable
from typing import Any, Literal

from pydantic_core import from_json

from ..answers import omitted_if_null
from ..errors import DuoscoreError
from ..replies import ErrorReply, Ready, Record, Stats
from ..requests import echoed_id
from ..settings import Limits, Settings
from .callers import Caller
from .lines import decode_or_empty

PING = b"ping"
CANCEL = b"cancel"
# Only `duoscore serve` answers it: with what a run of `--server` records about the models.
DESCRIBE = b"describe"

OnMessage = Callable[[int, bytes], object]
OnPartial = Callable[[bytes], object]

# A tag is four numbers of 64 bits: the request's, and a hash of each level of its caller.
TAG_BYTES, _BITS = 32, 64
# Requests are numbered from 1.
PING_TAG = 0
_HEADER = struct.Struct(f"!{TAG_BYTES}sQ")


def tag_of(number: int, caller: Caller) -> int:
    """A coordinator's tag for its request `number`."""
    for level, name in enumerate(caller, 1):
        number |= (hash(name) if name else 0) % 2**_BITS << level * _BITS
    return number


def caller_of(tag: int) -> Caller:
    return tuple((tag >> level * _BITS) % 2**_BITS for level in (1, 2, 3)) if tag >> _BITS else ()


class Pong(Record):
    """The reply to `ping`. `worker` is null while none is ready."""

    status: Literal["ok"] = "ok"
    worker: Ready | None
    max_line_bytes: int
    stalled_s: float = 0.0
    # From a worker to its coordinator, whose metrics then need no place in the queue.
    stats: Stats | None = omitted_if_null()


def frame(tag: int, body: bytes) -> bytes:
    """A message as it goes down a pipe. It has a length, since a body may hold newlines."""
    return _HEADER.pack(tag.to_bytes(TAG_BYTES), len(body)) + body


class FrameReader:
    """Cuts what comes out of a pipe into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _HEADER.size:
            tag, length = _HEADER.unpack_from(self._buffer)
            if len(self._buffer) < (end := _HEADER.size + length):
                break
            messages.append((int.from_bytes(tag), bytes(memoryview(self._buffer)[_HEADER.size : end])))
            del self._buffer[:end]
        return messages


def id_of(line: bytes, limits: Limits) -> Any:
    return echoed_id(decode_or_empty(line, limits), limits)


def refusal(error: DuoscoreError, line: bytes, limits: Limits) -> bytes:
    """The reply to a line that no model will see, with its id if it has one."""
    return ErrorReply.of(error, id_of(line, limits), reax=isinstance(limits, Settings) and limits.reax).line()


def is_partial(line: bytes) -> bool:
    return line.startswith(b'{"status":"partial"')


def error_of(reply: bytes) -> DuoscoreError | None:
    """The error that a reply line reports, if it is one. `status` is every reply's first field."""
    return ErrorReply.model_validate_json(reply).as_exception() if reply.startswith(b'{"status":"error"') else None


def warnings_of(reply: bytes) -> list[str]:
    """A reply line's `warnings`. Most lines have none, and are not parsed."""
    return from_json(reply).get("warnings", []) if b'"warnings":[' in reply else []
