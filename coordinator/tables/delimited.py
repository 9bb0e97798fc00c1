"""CSV and TSV. Every cell is text, so leading zeros and long numbers stay as they are."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import IO

from ...protocol.errors import InvalidRequest, StartupError, TooLarge
from .columns import Roles, folded
from .grid import HEAD_ROWS, Cells, Grid, NamedCells, usual
from .streams import NOT_UTF8

# Bytes that are not UTF-8, as `surrogateescape` keeps them.
_UNDECODED = re.compile("[\udc80-\udcff]")
_HEAD_CHARACTERS = 2**20
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# No text holds this, so each row is one cell.
_NO_SEPARATOR = "\x1f"
_BAD_QUOTE = 'a quote is not closed, or text follows it; inside quotes, write " as ""'

_Head = list[tuple[int, list[str]]]


def delimited_rows(stream: io.BufferedReader, is_tsv: bool, limit: int, grid: Grid) -> NamedCells:
    """Each row by its column names, with the line that it starts on."""
    csv.field_size_limit(2**31 - 1)  # The row's limit bounds its cells.
    lines = _lines(io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape", newline=""), limit)
    head, size = list[str](), 0
    while size < _HEAD_CHARACTERS and len(head) < 10 * HEAD_ROWS and (line := next(lines, "")):
        head.append(line)
        size += len(line)
    separators = "\t,;|" if is_tsv else ",;\t|"
    if head and (declared := _DECLARED.fullmatch(head[0])):
        separators, head[0] = declared[1], "\n"
    heads = {separator: list(_head(head, separator)) for separator in separators}
    separator = max(heads, key=lambda separator: _fit(heads[separator], grid.roles))
    prose = {number for number, line in enumerate(head, 1) if f"{separator} " in line}
    try:
        start, width = grid.begin(heads[separator], prose)
    except StartupError:
        if any(map(_UNDECODED.search, head)):
            raise StartupError(f"{grid.name} is not UTF-8; {NOT_UTF8}") from None
        raise
    if width == 1:
        separator = "\t" if is_tsv else _NO_SEPARATOR
    records = _records(itertools.chain(head, lines), separator, width, limit)
    return grid.rows(records, start, width, f"; put text that holds {separator!r} in quotes")


def _lines(text: IO[str], limit: int) -> Iterator[str]:
    """Yields each line. A line over `limit` is cut short, so the caller can refuse it without holding all of it."""
    while line := text.readline(limit + 1):
        rest = line
        while rest and rest[-1] not in "\r\n":
            rest = text.readline(2**20)
        yield line.removeprefix("\ufeff")  # Each of several joined files may have its byte-order mark.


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


def _records(lines: Iterator[str], separator: str, width: int, limit: int) -> Cells:
    # A stray quote swallows the lines after it. They are rows too, so they are put back here and read again.
    put_back = deque[str]()
    number = failed_at = 0

    def spanned(record: list[str]) -> Iterator[str]:
        """The lines of a row with quotes, for as long as `csv.reader` asks for more. They are added to `record`."""
        size = len(record[0])
        yield record[0]
        # A quote that opens before the line on which an earlier row failed would read on to the same fault.
        while number >= failed_at and (line := put_back.popleft() if put_back else next(lines, "")):
            record.append(line)
            if (size := size + len(line)) > limit:
                raise _too_large(limit, ", or a quote in it is not closed")
            yield line

    while line := put_back.popleft() if put_back else next(lines, ""):
        number += 1
        record = [line]
        try:
            if len(line) > limit:
                raise _too_large(limit)
            if '"' not in line:
                cells = line.split(separator)
            else:
                cells = next(csv.reader(spanned(record), delimiter=separator, strict=True, skipinitialspace=True))
                if separator == "\t" and record[1:] and all(_is_tsv_row(record[i], width) for i in (0, -1)):
                    raise csv.Error("two rows' bare quotes only look like a pair")
        except (csv.Error, TooLarge) as error:
            failed_at = max(failed_at, number + len(record) - 1)
            put_back.extendleft(reversed(record[1:]))
            if isinstance(error, TooLarge) or separator != "\t":
                yield number, error if isinstance(error, TooLarge) else InvalidRequest(_BAD_QUOTE)
                continue
            record, cells = [line], line.split("\t")  # Many programs write TSV without any quoting.
        if not (text := "".join(record)).isascii() and _UNDECODED.search(text):
            yield number, InvalidRequest(f"the row is not UTF-8; {NOT_UTF8}")
        elif any(cells := [cell.strip() for cell in cells]):
            yield number, cells
        number += len(record) - 1


def _too_large(limit: int, doubt: str = "") -> TooLarge:
    return TooLarge(f"the row is over the limit of {limit} bytes (--max-line-bytes){doubt}")
