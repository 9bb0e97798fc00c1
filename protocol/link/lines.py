"""JSON lines: cutting a stream into lines, and decoding one without changing or losing anything."""

import codecs
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from ..errors import DuoscoreError, InvalidRequest, TooLarge
from ..questions import json_type
from ..settings import Limits

_SURROGATE = re.compile("[\ud800-\udfff]")
_COUNTED_BYTES, _SEPARATORS = 2**16, b",:[{"


def read_lines(stream: IO[bytes], limit: int) -> Iterator[tuple[int, bytes]]:
    """The number and bytes of each line that is not blank.

    Of a line over `limit` bytes only enough is held for `decode` to refuse it.
    """
    number = 0
    while line := stream.readline(limit + len(codecs.BOM_UTF8 + b"\r\n")):
        number += 1
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = stream.readline(2**20)
        line = line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").removesuffix(b"\r")
        if line.strip() or len(line) > limit:
            yield number, line


class _Repeated(dict[str, Any]):
    """An object that holds the key `repeated` twice."""

    repeated: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        fields = _Repeated(fields)
        fields.repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def decode(line: bytes, limits: Limits) -> dict[str, Any]:
    """The object on a line. Integers keep every digit. Its values are still to be passed by `check`."""
    if len(line) > limits.max_line_bytes:
        raise TooLarge(f"the line is over the limit of {limits.max_line_bytes} bytes (--max-line-bytes)")
    if has_more_values(line, most := limits.max_values):
        raise TooLarge(f"the line has over {most} JSON values and keys; send fewer, or raise --max-line-bytes")
    try:
        fields = _DECODER.decode(line.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the line is not UTF-8: {error.reason} at byte {error.start}") from None
    except RecursionError:
        raise _too_deep(limits) from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InvalidRequest(f"the line is not one JSON object: {cause}") from None
    except ValueError:
        raise TooLarge("the line holds an integer too long to read; send it as a string") from None
    if not isinstance(fields, dict):
        raise InvalidRequest(f"a request is an object with `state` and `questions`, not {json_type(fields)}")
    return fields


def decode_or_empty(line: bytes, limits: Limits) -> dict[str, Any]:
    """For a look at a line that the worker will judge."""
    try:
        return decode(line, limits)
    except DuoscoreError:
        return {}


def has_more_values(line: bytes, most: int) -> bool:
    """Most lines are cleared by their length, or by their separators with those in strings included."""
    return len(line) > most and len(line) - len(line.translate(None, _SEPARATORS)) > most and count_values(line) > most


def count_values(line: bytes) -> int:
    """About how many values and keys a line of JSON holds. Decoded, each can take a hundred times its bytes."""
    line = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = quotes = 0
    for start in range(0, len(line), _COUNTED_BYTES):
        pieces = line[start : start + _COUNTED_BYTES].split(b'"')
        count += sum(map(b"".join(pieces[quotes % 2 :: 2]).count, _SEPARATORS))
        quotes += len(pieces) - 1
    return count


def check(value: Any, limits: Limits, path: tuple[str | int, ...] = ()) -> None:
    """Refuses, by its path, what Python's decoder lets through and JSON or UTF-8 cannot carry."""
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise _invalid(path, f"\\u{ord(half[0]):04x} is half of a surrogate pair, not a character")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _invalid(path, "NaN and infinity are not JSON numbers; send null or a string")
    elif isinstance(value, dict | list):
        if len(path) >= limits.max_depth:
            raise _too_deep(limits)
        if isinstance(value, dict):
            check("".join(value), limits, path)
        if isinstance(value, _Repeated):
            raise _invalid(path, f"the key {value.repeated!r} appears twice")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not (item is None or type(item) is int or (isinstance(item, str) and item.isascii())):
                check(item, limits, (*path, key))


def _invalid(path: tuple[str | int, ...], cause: str) -> InvalidRequest:
    return InvalidRequest(cause, *path or ["request"])


def _too_deep(limits: Limits) -> TooLarge:
    return TooLarge(f"the JSON is nested deeper than the limit of {limits.max_depth} (--max-depth)")
