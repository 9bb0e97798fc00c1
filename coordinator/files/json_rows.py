"""JSON lines and JSON arrays, cut into rows without holding more than one."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from ...protocol.errors import DuoscoreError, StartupError
from ...protocol.lines import decode, read_lines
from ...protocol.settings import Limits

# A whole string, or a sign of structure. A lone quote is a string that goes on in the next chunk.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|["\[\]{},]', re.DOTALL)
_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+("?)', re.DOTALL)
_CHUNK_BYTES = 2**16


def json_lines(stream: IO[bytes], name: str, limits: Limits) -> Iterator[tuple[int, bytes]]:
    """The numbered lines. A file that is no JSON lines at all gets one message, not an error for each line."""
    lines = read_lines(stream, limits.max_line_bytes)
    head = list(itertools.islice(lines, 1))
    if head and not _is_object(head[0][1], limits):
        head += itertools.islice(lines, 1)
        second = head[1][1] if len(head) > 1 else b""
        if cause := _other_layout(head[0][1].strip(), second.strip(), limits):
            raise StartupError(f"{name} {cause}")
    return itertools.chain(head, lines)


def _other_layout(first: bytes, second: bytes, limits: Limits) -> str | None:
    if _is_object(second, limits) and first != b"{":
        return None
    if first == b"{" or (first.startswith(b"{") and second.startswith(b'"')):
        return "is JSON spread over several lines; put each request on one line, or all of them in an array"
    if b"}\r" in first:
        return "ends its lines with a bare carriage return; save it with LF or CRLF"
    if second == b"[":
        return "has text above its JSON array; remove that line"
    if first.startswith(b"["):
        return "holds lists or bare values; each row must be an object"
    return None


def _is_object(line: bytes, limits: Limits) -> bool:
    try:
        decode(line, limits)
    except DuoscoreError:
        return False
    return True


def array_items(stream: IO[bytes], name: str, limits: Limits) -> Iterator[tuple[int, bytes]]:
    """Each item on one line, numbered from 1. Items are only delimited here, so a bad one spoils no other."""
    depth, number, item = 0, 0, bytearray()
    for text, sign in _pieces(stream):
        if depth == 0 and (text.strip(b"\xef\xbb\xbf \t\r\n") or sign not in b"["):
            raise StartupError(f"{name} goes on after its array has closed, at item {number}")
        # Of an item over the limit, only enough is held for `decode` to refuse it.
        room = limits.max_line_bytes + 1 - len(item)
        if depth == 1 and sign in (b",", b"]"):
            if line := (item + (text if item else text.lstrip())[:room]):
                number += 1
                yield number, bytes(line).replace(b"\n", b" ").replace(b"\r", b" ")
            item.clear()
        elif depth:
            item += (text + sign if item else (text + sign).lstrip())[:room]
        depth += (sign in (b"[", b"{")) - (sign in (b"]", b"}"))
    if depth:
        cause = "it is cut short, or a quote or bracket is not closed"
        raise StartupError(f"{name} ends inside item {number + 1} of its array: {cause}")


def _pieces(stream: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The stream as pairs of some text and the bracket or comma after it, which is empty at a chunk's end."""
    in_string, held = False, b""
    while data := stream.read(_CHUNK_BYTES):
        chunk, start, position = held + data, 0, 0
        while True:
            if in_string and (rest := _REST_OF_STRING.match(chunk, position)):
                position, in_string = rest.end(), not rest[1]
            if in_string or not (token := _TOKEN.search(chunk, position)):
                break
            position, in_string = token.end(), token[0] == b'"'
            if not token[0].startswith(b'"'):
                yield chunk[start : token.start()], token[0]
                start = position
        # A backslash at the very end escapes the next chunk's first byte.
        end = position if in_string else len(chunk)
        held = chunk[end:]
        yield chunk[start:end], b""
