"""JSON lines, JSON arrays and pretty-printed objects, cut into rows without holding more than one."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from ...protocol.errors import DuoscoreError, StartupError
from ...protocol.link.lines import decode, read_lines
from ...protocol.settings import Limits
from .columns import Roles, folded, listed

Lines = Iterator[tuple[int, bytes]]

# A whole string, or a sign of structure. A lone quote is a string that goes on in the next chunk.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|["\[\]{},]', re.DOTALL)
_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+("?)', re.DOTALL)
_CHUNK_BYTES = 2**16


def json_lines(stream: IO[bytes], name: str, limits: Limits) -> Lines:
    """The numbered lines. Objects that each take several lines are numbered from 1 instead.

    A file that is neither gets one message, not an error for each line.
    """
    lines = read_lines(stream, limits.max_line_bytes)
    head = list(itertools.islice(lines, 1))
    if head and _object(head[0][1], limits) is None:
        head += itertools.islice(lines, 1)
        first, second = head[0][1].strip(), head[1][1].strip() if head[1:] else b""
        if first == b"{" or _object(second, limits) is None:
            if first.startswith(b"{") and (first.endswith((b"{", b"[")) or second.startswith(b'"')):
                return _items(
                    itertools.chain([b"%s\n%s\n" % (first, second)], _chunks(stream)), name, limits, in_array=False
                )
            if cause := _other_layout(first, second):
                raise StartupError(f"{name} {cause}")
    return itertools.chain(head, lines)


def _other_layout(first: bytes, second: bytes) -> str | None:
    if b"}\r" in first:
        return "ends its lines with a bare carriage return; save it with LF or CRLF"
    if second in (b"[", b"{"):
        return f"has text above its JSON {'array' if second == b'[' else 'object'}; remove that line"
    if first.startswith(b"["):
        return "holds lists or bare values; each row must be an object"
    return None


def _object(line: bytes, limits: Limits) -> dict[str, Any] | None:
    try:
        return decode(line, limits)
    except DuoscoreError:
        return None


def unless_wrapped(lines: Lines, name: str, limits: Limits, roles: Roles, in_array: bool) -> Lines:
    """Refuses objects that each hold a whole table or a page of one, since all its rows would become a single state.

    Several such objects may also be rows, such as orders with their items, and --state says that they are.
    """
    head = list(itertools.islice(lines, 1))
    if head and (tables := _tables_in(fields := _object(head[0][1], limits) or {}, roles)):
        head += itertools.islice(lines, 1)
        if len(head) == 1 and not in_array:
            raise StartupError(
                f"{name} is a single object, so all of {listed(tables, 4)} would be one row; save the rows as "
                "JSON lines or as an array of objects, or if this is one row, put [ and ] around it"
            )
        if head[1:] and roles.guarded and not roles.state and (paged := [x for x in tables if _holds_rows(fields[x])]):
            raise StartupError(
                f"{name}: each object is one row, so all of its {listed(paged, 4)} would go into one state; if these "
                "are pages of a table, save each of their rows on its own line, or else name the state with --state"
            )
    return itertools.chain(head, lines)


def _tables_in(fields: dict[str, Any], roles: Roles) -> list[str]:
    """The fields that look like a table's rows or columns, as in `{"data": [rows]}` or pandas' `to_json()`."""
    # pandas numbers the cells of each column.
    if _are_alike(fields) or all(isinstance(x, dict) and {"0", "1"} <= x.keys() for x in fields.values()):
        return list(fields)
    if roles.state or any(name in ("state", "gold") or folded(name) in roles.labels for name in fields):
        return []
    # A column that has a role, such as a reranker's `documents` or that of --image, may well be a list.
    unknown = (name for name in fields if folded(name) not in roles.known)
    return [name for name in unknown if _holds_rows(fields[name], is_alone=len(fields) == 1)]


def _are_alike(fields: dict[str, Any]) -> bool:
    """Whether there are several fields, and all are lists of one length or objects with the same keys."""
    shapes = {len(x) if isinstance(x, list) else tuple(x) if isinstance(x, dict) else None for x in fields.values()}
    return len(fields) > 1 and len(shapes) == 1 and all(shapes) and not any(map(_is_chat, fields.values()))


def _holds_rows(value: Any, is_alone: bool = False) -> bool:
    """A list of plain values counts only if it is alone, since a row may have a list of tags."""
    if isinstance(value, dict):
        return _are_alike(value) or any(map(_holds_rows, _lists_in(value)))
    if not (isinstance(value, list) and value) or _is_chat(value):
        return False
    return is_alone or all(isinstance(row, dict | list) for row in value)


def _lists_in(fields: dict[str, Any]) -> Iterator[list[Any]]:
    """The lists in an object and in the objects inside it."""
    values = list(fields.values())
    while values:
        yield from (value for value in values if isinstance(value, list))
        values = [inner for value in values if isinstance(value, dict) for inner in value.values()]


def _is_chat(value: Any) -> bool:
    return all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in value)


def array_items(stream: IO[bytes], name: str, limits: Limits) -> Lines:
    return _items(_chunks(stream), name, limits, in_array=True)


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _items(chunks: Iterable[bytes], name: str, limits: Limits, in_array: bool) -> Lines:
    """Each item of an array, or each of several objects in a row, on one line and numbered from 1.

    Items are only delimited here, so a bad one spoils no other. A streaming parser would stop at it.
    """
    outside = 0 if in_array else 1
    depth, number, item = outside, 0, bytearray()
    for text, sign in _pieces(chunks):
        if depth == 0 and (text.strip(b"\xef\xbb\xbf \t\r\n") or sign not in b"["):
            raise StartupError(f"{name} goes on after its array has closed, at item {number}")
        is_between = depth == 1 and sign in (b",", b"]")
        if depth:
            piece = text if is_between else text + sign
            # Of an item over the limit, only enough is held for `decode` to refuse it.
            item += (piece if item else piece.lstrip())[: limits.max_line_bytes + 1 - len(item)]
        depth += (sign in (b"[", b"{")) - (sign in (b"]", b"}"))
        if item and (is_between or (not in_array and depth == 1 and sign == b"}")):
            number += 1
            yield number, bytes(item).replace(b"\n", b" ").replace(b"\r", b" ")
            item.clear()
    if item or depth != outside:
        cause = "it is cut short, or a quote or bracket is not closed"
        raise StartupError(f"{name} ends inside item {number + 1}: {cause}")


def _pieces(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The bytes as pairs of some text and the bracket or comma after it, which is empty at a chunk's end."""
    in_string, held = False, b""
    for data in chunks:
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
