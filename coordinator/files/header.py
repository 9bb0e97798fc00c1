"""Finding a table's separator and its header, which may stand below a title."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...protocol.errors import StartupError
from .columns import folded, label_names

HEAD_ROWS = 50
_SEPARATORS = ",;\t|"
# No text holds this, so each row is one cell.
_NO_SEPARATOR = "\x1f"
# How far down a header is looked for, below rows that are as wide as it.
_TITLE_ROWS = 4
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Hints:
    """Folded names that the header must hold, and others that it may."""

    required: frozenset[str]
    likely: frozenset[str]

    @classmethod
    def of(cls, questions: Iterable[str], state: Iterable[str]) -> "Hints":
        likely = ["id", "gold", *itertools.chain.from_iterable(map(label_names, questions))]
        return cls(frozenset(map(folded, state)), frozenset(map(folded, likely)))


@dataclass(frozen=True)
class _Row:
    line: int
    names: frozenset[str]
    width: int
    filled: frozenset[int]
    after_blank: bool
    # Whether a space follows a separator, as in a sentence.
    spaced: bool

    @property
    def extent(self) -> int:
        """The width without empty cells at the end, with which a spreadsheet pads a title."""
        return max(self.filled) + 1


def find_header(lines: list[str], name: str, hints: Hints) -> tuple[str, int, int]:
    """The separator, and the header's line number and width, from a file's first lines."""
    is_tsv = name.lower().endswith(".tsv")
    separators = "\t,;|" if is_tsv else _SEPARATORS
    if lines and (declared := _DECLARED.fullmatch(lines[0])):
        separators, lines = declared[1], ["\n", *lines[1:]]
    tables = {separator: list(itertools.islice(_rows(lines, separator), HEAD_ROWS)) for separator in separators}
    ranked = sorted(tables, key=lambda separator: _regularity(tables[separator]), reverse=True)
    separator, rows = ranked[0], tables[ranked[0]]
    if not rows:
        return separator, 1, 0
    if named := [(s, row) for s in ranked for row in tables[s] if hints.required and hints.required <= row.names]:
        separator, header = min(named, key=lambda found: (-len(found[1].names & hints.likely), found[1].line))
    else:
        header = rows[0]
        for step in (_below_title, _below_groups, _below_wide_title):
            header = step(rows[rows.index(header) :], name, hints)
    if header.width == 1:
        separator = "\t" if is_tsv else _NO_SEPARATOR
    return separator, header.line, header.width


def _rows(lines: list[str], separator: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line, after_blank = 1, False
    for cells in reader:
        if filled := frozenset(index for index, cell in enumerate(cells) if cell.strip()):
            names, spaced = frozenset(folded(cell[:256]) for cell in cells), f"{separator} " in lines[line - 1]
            yield _Row(line, names, len(cells), filled, after_blank, spaced)
        line, after_blank = reader.line_num + 1, not filled


def _usual(counts: Iterable[int]) -> tuple[int, int]:
    """The most frequent count, the larger of equals, and how often it occurs."""
    return max(Counter(counts).items(), key=lambda item: item[::-1], default=(0, 0))


def _regularity(rows: list[_Row]) -> tuple[float, int]:
    """The right separator cuts most rows into the same number of cells."""
    width, times = _usual(row.width for row in rows)
    return (times / len(rows), width) if width > 1 else (0, 0)


def _below_title(rows: list[_Row], name: str, hints: Hints) -> _Row:
    first = rows[0]
    if _usual(row.width for row in rows)[0] == 1:
        return first
    extent, _ = _usual(row.extent for row in rows if row.extent > 1)
    header = next(row for row in rows if row.extent >= extent)
    if header is first or (first.extent > 1 and first.names & hints.likely):
        return first
    # With --state there is a wrong name to report, beside the likeliest header's.
    if hints.required or header.names & hints.likely or first.width == header.width:
        return header
    if header.after_blank and not header.spaced:
        return header
    raise _in_doubt(name, first, header)


def _below_wide_title(rows: list[_Row], name: str, hints: Hints) -> _Row:
    """A title may be as wide as the table. The signs are an empty row below it, and known names further down."""
    first, known = rows[0], len(rows[0].names & hints.likely)
    doubts = []
    for row, following in itertools.pairwise(rows[1 : _TITLE_ROWS + 2]):
        gain = len(row.names & hints.likely) - known
        set_off = row.after_blank and not following.after_blank
        if (gain > 0 and set_off) or (gain > 1 and "id" in row.names):
            return row
        # A known name may be a cell's value, and an empty row may be only that.
        if gain > 0 or (gain == 0 and set_off and row.names != first.names):
            doubts.append(row)
    if doubts and not hints.required:
        raise _in_doubt(name, first, doubts[-1])
    return first


def _in_doubt(name: str, first: _Row, second: _Row) -> StartupError:
    return StartupError(
        f"{name}: the header is either line {first.line}, or line {second.line} below a title; "
        "name the state's column with --state"
    )


def _below_groups(rows: list[_Row], name: str, hints: Hints) -> _Row:
    """A header that leaves columns unnamed may only group those of the next row. The first may be pandas' index."""
    header, *below = rows
    if not (unnamed := [i for row in below for i in sorted(row.filled - header.filled) if 0 < i < header.width]):
        return header
    if below[0].names & hints.likely and not header.names & hints.likely:
        return below[0]
    if hints.required:
        return header
    raise StartupError(f"{name}, line {header.line}: column {unnamed[0] + 1} has no name; name it, or pass --state")
