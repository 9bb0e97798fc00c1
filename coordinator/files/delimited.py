"""CSV and TSV. Every cell is text, so leading zeros and long numbers stay as they are."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import IO, Self

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from .columns import folded, listed
from .header import HEAD_ROWS, Hints, find_header

# Bytes that are not UTF-8, as `surrogateescape` keeps them.
_UNDECODED = re.compile("[\udc80-\udcff]")
_HEAD_CHARACTERS = 2**20


class _Lines:
    """A text's lines for `csv.reader`, which can be put back. `record` holds those of the row being read."""

    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit, self._size = text, limit, 0
        self.ahead: deque[str] = deque()
        self.record: list[str] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self.ahead.popleft() if self.ahead else self.read()):
            raise StopIteration
        self._size = len(line) + (self._size if self.record else 0)
        self.record.append(line)
        if self._size > self._limit:
            doubt = ", or a quote in it is not closed" if self.record[1:] else ""
            raise TooLarge(f"the row is over the limit of {self._limit} bytes (--max-line-bytes){doubt}")
        return line

    def read(self) -> str:
        line = rest = self._text.readline(self._limit + 1)
        while rest and not rest.endswith("\n"):
            rest = self._text.readline(2**20)
        return line.removeprefix("\ufeff")  # Each of several joined files may have its byte-order mark.


def delimited_rows(
    stream: io.BufferedReader, name: str, limit: int, hints: Hints
) -> Iterator[tuple[int, dict[str, str] | DuoscoreError]]:
    """Each row by its column names, with the line that it starts on."""
    csv.field_size_limit(2**31 - 1)  # The row's limit bounds its cells.
    lines = _Lines(io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape"), limit)
    size = 0
    while size < _HEAD_CHARACTERS and len(lines.ahead) < 10 * HEAD_ROWS and (line := lines.read()):
        lines.ahead.append(line)
        size += len(line)
    separator, start, width = find_header(list(lines.ahead), name, hints)
    records = (record for record in _records(lines, separator, width) if record[0] >= start)
    if not (first := next(records, None)):
        return
    header = _checked(first[1], f"{name}, line {first[0]}")
    columns = [column for column in header if column]
    by_name = {folded(column): column for column in header}
    for number, cells in records:
        if isinstance(cells, DuoscoreError):
            yield number, cells
        elif cells == header:  # Files that were joined repeat their header, perhaps in another order.
            continue
        elif len(cells) == len(by_name) > 1 and _names_all(cells, by_name):
            header = [by_name[folded(cell)] for cell in cells]
        elif any(cells[len(header) :]) or any(header[len(cells) :]):
            advice = f"; put text that holds {separator!r} in quotes" if len(cells) > len(header) else ""
            yield number, InvalidRequest(f"the header has {len(header)} cells and this row {len(cells)}{advice}")
        else:
            row = dict(zip(header, cells, strict=False))
            yield number, {column: row[column] for column in columns}


def _names_all(cells: list[str], names: Collection[str]) -> bool:
    return folded(cells[0][:256]) in names and set(map(folded, cells)) == set(names)


def _is_tsv_row(line: str, width: int) -> bool:
    """Whether a line is a whole row if quotes mean nothing. One that starts with a tab is rather indented text."""
    return line.count("\t") + 1 == width > 1 and not (width == 2 and line.startswith("\t"))


def _records(lines: _Lines, separator: str, width: int) -> Iterator[tuple[int, list[str] | DuoscoreError]]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    number = 1
    while True:
        number += len(lines.record)
        lines.record.clear()
        try:
            cells = next(reader)
            if separator == "\t" and lines.record[1:] and all(_is_tsv_row(lines.record[i], width) for i in (0, -1)):
                raise csv.Error("two rows' bare quotes only look like a pair")
        except StopIteration:
            return
        except (csv.Error, TooLarge) as error:
            # A stray quote swallows the lines after it. They are rows too, so they are read again.
            lines.ahead.extendleft(reversed(lines.record[1:]))
            del lines.record[1:]
            if isinstance(error, TooLarge):
                yield number, error
                continue
            if separator != "\t":
                yield number, InvalidRequest('a quote is not closed, or text follows it; inside quotes, write " as ""')
                continue
            cells = lines.record[0].split("\t")  # Many programs write TSV without any quoting.
        if any(not line.isascii() and _UNDECODED.search(line) for line in lines.record):
            yield number, InvalidRequest("the row is not UTF-8; save the file as CSV UTF-8")
        elif any(cells := [cell.strip() for cell in cells]):
            yield number, cells


def _checked(header: list[str] | DuoscoreError, where: str) -> list[str]:
    if isinstance(header, DuoscoreError):
        raise StartupError(f"{where}: {header}")
    if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
        raise StartupError(f"{where}: the header names {listed(repeated)} twice; rename one")
    return header
