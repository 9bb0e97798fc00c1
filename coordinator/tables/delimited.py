"""CSV and TSV. Every cell is text, so leading zeros and long numbers stay as they are."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from typing import IO, Self

from ...protocol.errors import InvalidRequest, StartupError, TooLarge
from .columns import Roles, folded
from .grid import Cells, Grid, NamedCells, usual
from .header import HEAD_ROWS
from .streams import NOT_UTF8

# Bytes that are not UTF-8, as `surrogateescape` keeps them.
_UNDECODED = re.compile("[\udc80-\udcff]")
_HEAD_CHARACTERS = 2**20
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# No text holds this, so each row is one cell.
_NO_SEPARATOR = "\x1f"

_Head = list[tuple[int, list[str]]]


class _Lines:
    """A text's lines for `csv.reader`, which can be put back. `record` holds those of the row being read."""

    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit, self._size = text, limit, 0
        self.ahead: deque[str] = deque()
        self.record: list[str] = []
        # Whether the row being read may go on in another line.
        self.may_span = True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if (self.record and not self.may_span) or not (line := self.ahead.popleft() if self.ahead else self.read()):
            raise StopIteration
        self._size = len(line) + (self._size if self.record else 0)
        self.record.append(line)
        if self._size > self._limit:
            doubt = ", or a quote in it is not closed" if self.record[1:] else ""
            raise TooLarge(f"the row is over the limit of {self._limit} bytes (--max-line-bytes){doubt}")
        return line

    def read(self) -> str:
        line = rest = self._text.readline(self._limit + 1)
        while rest and rest[-1] not in "\r\n":
            rest = self._text.readline(2**20)
        return line.removeprefix("\ufeff")  # Each of several joined files may have its byte-order mark.


def delimited_rows(stream: io.BufferedReader, is_tsv: bool, limit: int, grid: Grid) -> NamedCells:
    """Each row by its column names, with the line that it starts on."""
    csv.field_size_limit(2**31 - 1)  # The row's limit bounds its cells.
    lines = _Lines(io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape", newline=""), limit)
    size = 0
    while size < _HEAD_CHARACTERS and len(lines.ahead) < 10 * HEAD_ROWS and (line := lines.read()):
        lines.ahead.append(line)
        size += len(line)
    separators = "\t,;|" if is_tsv else ",;\t|"
    if lines.ahead and (declared := _DECLARED.fullmatch(lines.ahead[0])):
        separators, lines.ahead[0] = declared[1], "\n"
    heads = {separator: list(_head(list(lines.ahead), separator)) for separator in separators}
    separator = max(heads, key=lambda separator: _fit(heads[separator], grid.roles))
    prose = {number for number, line in enumerate(lines.ahead, 1) if f"{separator} " in line}
    try:
        start, width = grid.begin(heads[separator], prose)
    except StartupError:
        if any(map(_UNDECODED.search, lines.ahead)):
            raise StartupError(f"{grid.name} is not UTF-8; {NOT_UTF8}") from None
        raise
    if width == 1:
        separator = "\t" if is_tsv else _NO_SEPARATOR
    return grid.rows(_records(lines, separator, width), start, width, f"; put text that holds {separator!r} in quotes")


def _head(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The first rows, with the empty ones among them. A wrong quote is no error here."""
    reader, number, count = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1, 0
    while count < HEAD_ROWS and (cells := next(reader, None)) is not None:
        yield number, cells
        number, count = reader.line_num + 1, count + any(cells)


def _fit(head: _Head, roles: Roles) -> tuple[bool, float, int]:
    """The right separator shows the names that --state gives, and cuts most rows into the same number of cells."""
    rows = [cells for _, cells in head if any(map(str.strip, cells))]
    has_state = bool(roles.state) and any(roles.has_state({folded(cell[:256]) for cell in cells}) for cells in rows)
    width, times = usual(map(len, rows))
    return (has_state, times / len(rows), width) if width > 1 else (has_state, 0, 0)


def _is_tsv_row(line: str, width: int) -> bool:
    """Whether a line is a whole row if quotes mean nothing. One that starts with a tab is rather indented text."""
    return line.count("\t") + 1 == width > 1 and not (width == 2 and line.startswith("\t"))


def _records(lines: _Lines, separator: str, width: int) -> Cells:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    number = failed_at = 1
    while True:
        number += len(lines.record)
        lines.record.clear()
        # A quote that opens before the line on which an earlier row failed would read on to the same fault.
        lines.may_span = number >= failed_at
        try:
            cells = next(reader)
            if separator == "\t" and lines.record[1:] and all(_is_tsv_row(lines.record[i], width) for i in (0, -1)):
                raise csv.Error("two rows' bare quotes only look like a pair")
        except StopIteration:
            return
        except (csv.Error, TooLarge) as error:
            # A stray quote swallows the lines after it. They are rows too, so they are read again.
            failed_at = max(failed_at, number + len(lines.record) - 1)
            lines.ahead.extendleft(reversed(lines.record[1:]))
            del lines.record[1:]
            if isinstance(error, TooLarge):
                yield number, error
                continue
            if separator != "\t":
                yield number, InvalidRequest('a quote is not closed, or text follows it; inside quotes, write " as ""')
                continue
            cells = lines.record[0].split("\t")  # Many programs write TSV without any quoting.
        if not (text := "".join(lines.record)).isascii() and _UNDECODED.search(text):
            yield number, InvalidRequest(f"the row is not UTF-8; {NOT_UTF8}")
        elif any(cells := [cell.strip() for cell in cells]):
            yield number, cells
