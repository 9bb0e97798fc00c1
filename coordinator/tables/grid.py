"""From the cells of a CSV file or a worksheet to rows by column name. The header is the first row that is no title."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError
from .columns import MISSING, Roles, distinct, folded

HEAD_ROWS = 50
# How many rows of a title may be as wide as the table.
_TITLE_ROWS = 4
# A cell with more words is rather a text than a column's name.
_NAME_WORDS = 3
# Chinese, Japanese and Thai put no space between words, so three of their characters count as one.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{1,3}|\S+")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NUMBER_OR_DATE = re.compile(rf"([-+($€£.]*|(\d+[ -])?{_MONTH}[ .-]+)\d[-+\d\s.,:/%)€etz]*(am|pm|utc)?", re.IGNORECASE)

_HEADER_OR_NOT = (
    "if the table has no header, pass --no-header, and if this is its header, name the state's column with --state"
)

# Rows that are not empty, each with the line that it starts on.
Cells = Iterator[tuple[int, list[str] | DuoscoreError]]
NamedCells = Iterator[tuple[int, dict[str, str] | DuoscoreError]]


@dataclass(frozen=True)
class Grid:
    """A table whose cells are all text. `note` is told of each row that is skipped."""

    name: str
    roles: Roles
    note: Callable[[str], object]
    # None if the table has a header. Otherwise its columns' names, or no names, to number them from 1.
    names: Sequence[str] | None

    def begin(self, head: Iterable[tuple[int, Sequence[str]]], prose: Container[int] = ()) -> tuple[int, int]:
        """The line on which the table begins, and its width, from its first rows with the empty ones among them."""
        if self.names is None:
            return _find_header(head, self, prose)
        return 1, len(self.names) or usual(len(cells) for _, cells in head if any(cells))[0]

    def rows(self, records: Cells, start: int, width: int, advice: str = "") -> NamedCells:
        """`start` and `width` are from `begin`. `advice` is for a row that has too many cells."""
        records = itertools.dropwhile(lambda record: record[0] < start, records)
        if self.names is not None:
            header = distinct(list(self.names) or [str(number + 1) for number in range(width)], "--columns")
        elif not (first := next(records, None)):
            return
        elif isinstance(first[1], DuoscoreError):
            raise StartupError(f"{self.name}, line {first[0]}: {first[1]}")
        else:
            header = distinct(first[1], f"{self.name}, line {first[0]}")
        columns = [column for column in header if column]
        # Without --state, no text may be left out.
        is_whole = self.names is None and not self.roles.state
        unnamed = [index for index, column in enumerate(header) if is_whole and not column]
        by_name = {folded(column): column for column in header}
        # Only a row that begins like a column's name can repeat the header.
        initials = {case(name[:1]) for name in header for case in (str.lower, str.upper)} if self.names is None else ()
        for number, cells in records:
            if isinstance(cells, DuoscoreError):
                yield number, cells
            elif cells[0][:1] in initials and (repeated := _as_header(cells, header, by_name)):
                self.note(f"Skipped line {number}, which repeats the header.")
                header = repeated
            elif len(cells) != len(header) and (any(cells[len(header) :]) or any(header[len(cells) :])):
                cause = f"the table has {len(header)} cells in a row, and this row has {len(cells)}"
                yield number, InvalidRequest(cause + advice * (len(cells) > len(header)))
            elif unnamed and (lost := [index for index in unnamed if self._is_lost(cells, index)]):
                yield number, InvalidRequest(f"column {lost[0] + 1} has text in this row, but no name{advice}")
            else:
                row = dict(zip(header, cells, strict=False))
                yield number, row if header == columns else {column: row[column] for column in columns}

    def _is_lost(self, cells: list[str], index: int) -> bool:
        """Whether a cell under no name holds text. A number in the first column is the index that pandas writes."""
        cell = cells[index] if index < len(cells) else ""
        return bool(cell) and (index > 0 or (self.roles.guarded and not _is_value(cell)))


def usual(counts: Iterable[int]) -> tuple[int, int]:
    """The most frequent count, the larger of equals, and how often it occurs."""
    return max(Counter(counts).items(), key=lambda item: item[::-1], default=(0, 0))


def _as_header(cells: list[str], header: list[str], by_name: dict[str, str]) -> list[str] | None:
    """Files that were joined repeat their header, perhaps in another order. None if `cells` are an ordinary row."""
    if cells == header:
        return header
    if len(cells) == len(by_name) > 1 and folded(cells[0][:256]) in by_name:
        names = list(map(folded, cells))
        return [by_name[name] for name in names] if set(names) == by_name.keys() else None
    return None


@dataclass(frozen=True)
class _Row:
    line: int
    cells: Sequence[str]
    # The columns that are not empty, and those of them that hold a number or a date.
    filled: frozenset[int]
    values: frozenset[int]
    after_blank: bool
    has_id: bool
    # Whether it holds every name that --state gives.
    has_state: bool
    # How many of its cells are `id`, a name that --state gives, or the name of a label column.
    known: int

    def names_more_than(self, other: "_Row") -> bool:
        return (self.has_state, self.known) > (other.has_state, other.known)

    @property
    def is_data(self) -> bool:
        return bool(self.values) and not (self.has_id or self.has_state)


def _find_header(head: Iterable[tuple[int, Sequence[str]]], grid: Grid, prose: Container[int]) -> tuple[int, int]:
    """`prose` holds the lines that read like a sentence, since a space follows their separator."""
    name, roles, note = grid.name, grid.roles, grid.note
    if not (rows := _rows(head, roles)):
        return 1, 0
    header = _below_short_rows(rows, name, roles, prose)
    header = _below_wide_title(rows[rows.index(header) :], name, roles)
    above, below = rows[: rows.index(header)], rows[rows.index(header) + 1 :]
    where = f"{name}, line {header.line}"
    filled, numeric = {column for row in below for column in row.filled}, _numeric(below)
    if header.is_data and header.values & numeric:
        raise StartupError(f"{where} holds numbers or dates as the rows below it do; {_HEADER_OR_NOT}")
    # A first column of numbers or dates is the index that pandas writes.
    left_out = {0} & numeric if roles.guarded else {0}
    if not roles.state and (unnamed := [i for i in filled - header.filled - left_out if i < len(header.cells)]):
        raise StartupError(f"{where}: column {min(unnamed) + 1} has no name; name it, or pass --state")
    if above:
        lines = ", ".join(str(row.line) for row in above)
        note(f"The header is on line {header.line}. Skipped as its title: line{'s' * (len(above) > 1)} {lines}.")
    # Text above a column of numbers is a name, unless it is a missing number.
    missing = {column for column, cell in enumerate(header.cells) if cell.strip().casefold() in MISSING}
    if below and not (header.known or numeric - missing or roles.state):
        if roles.guarded and any(len(_WORD.findall(cell[:256])) > _NAME_WORDS for cell in header.cells):
            raise StartupError(f"{where} reads like a row to score; {_HEADER_OR_NOT}")
        note(f"Warning: line {header.line} is taken as the header. If it is a row to score, pass --no-header.")
    return header.line, len(header.cells)


def _is_value(cell: str) -> bool:
    """Whether a cell holds a number or a date."""
    return bool(_NUMBER_OR_DATE.fullmatch(cell[:256]))


def _rows(head: Iterable[tuple[int, Sequence[str]]], roles: Roles) -> list[_Row]:
    rows, after_blank = [], False
    for line, cells in head:
        texts = {index: text for index, cell in enumerate(cells) if (text := cell.strip()[:256])}
        if texts:
            names = set(map(folded, texts.values()))
            values = frozenset(index for index, text in texts.items() if _is_value(text))
            signs = "id" in names, roles.has_state(names), len(names & roles.known)
            rows.append(_Row(line, cells, frozenset(texts), values, after_blank, *signs))
        if len(rows) == HEAD_ROWS:
            break
        after_blank = not texts
    return rows


def _numeric(rows: list[_Row]) -> set[int]:
    """The columns in which most cells that are not empty hold a number or a date."""
    filled, values = Counter(i for row in rows for i in row.filled), Counter(i for row in rows for i in row.values)
    return {column for column, count in values.items() if 2 * count > filled[column]}


def _below_short_rows(rows: list[_Row], name: str, roles: Roles, prose: Container[int]) -> _Row:
    """Skips a title or a row of group names, which leave some of the table's columns empty."""
    counts = Counter(column for row in rows for column in row.filled)
    used = {column for column, count in counts.items() if column and 2 * count >= len(rows)}
    full = next((row for row in rows if row.filled >= used), rows[0])
    if not (above := rows[: rows.index(full)]):
        return full
    short = max(above, key=lambda row: (row.has_state, row.known, len(row.filled)))
    if short.has_state or (short.known and len(short.filled) > 1):
        return full if _is_unmistakable(full, short) else short
    is_padded = len(short.cells) == len(full.cells)
    is_title = (full.after_blank and full.line not in prose) or (is_padded and 2 * len(short.filled) <= len(used))
    heads_values = not full.values and _numeric(rows[len(above) + 1 :])
    # A sentence such as `Hello, refund` may hold a known name by chance.
    is_named = full.known > (full.line in prose and not (full.has_id or full.has_state))
    if is_title or (not full.is_data and (is_named or heads_values)):
        return full
    # What follows names the column that has no name, or the --state that no column has.
    if is_padded or roles.state:
        return short if is_padded else full
    raise _in_doubt(name, short, full)


def _below_wide_title(rows: list[_Row], name: str, roles: Roles) -> _Row:
    """Skips a title that is as wide as the table. A row that holds the names of --state is never one."""
    first, doubt = rows[0], None
    if first.has_state:
        return first
    for row, following in itertools.pairwise(rows[1 : _TITLE_ROWS + 2]):
        if row.is_data or row.cells == first.cells or first.names_more_than(row):
            continue
        # In a file with an empty row below every row, an empty row means nothing.
        set_off = row.after_blank and not following.after_blank
        if _is_unmistakable(row, first) and (set_off or row.has_id):
            return row
        looks_like_title = first.values or len(first.filled) == 1
        if row.names_more_than(first) and ((set_off and first.values) or (row.has_state and looks_like_title)):
            return row
        if set_off or (row.has_id and not first.known):
            doubt = row
    if doubt and not roles.state:
        raise _in_doubt(name, first, doubt)
    return first


def _is_unmistakable(row: _Row, above: _Row) -> bool:
    """Whether a row is the header, although the row above could be one. A known name alone may be a cell's value."""
    signs = row.after_blank + row.has_id + row.has_state + (row.known > 1)
    return not row.is_data and row.names_more_than(above) and signs > 1 and (row.after_blank or row.has_id)


def _in_doubt(name: str, first: _Row, second: _Row) -> StartupError:
    return StartupError(
        f"{name}: the header is either line {first.line}, or line {second.line} below a title; "
        "name the state's column with --state, or pass --no-header if there is none"
    )
