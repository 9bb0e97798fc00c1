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

    @property
    def extent(self) -> int:
        """The width without empty cells at the end, with which a spreadsheet pads a title."""
        return max(self.filled) + 1


def find_header(lines: list[str], name: str, hints: Hints) -> tuple[str, int]:
    """The separator and the header's line number, from a file's first lines."""
    separators = "\t,;|" if name.lower().endswith(".tsv") else _SEPARATORS
    if lines and (declared := _DECLARED.fullmatch(lines[0])):
        separators, lines = declared[1], ["\n", *lines[1:]]
    tables = {separator: list(itertools.islice(_rows(lines, separator), HEAD_ROWS)) for separator in separators}
    ranked = sorted(tables, key=lambda separator: _regularity(tables[separator]), reverse=True)
    if hints.required:
        named = [(s, row.line) for s in ranked for row in tables[s] if hints.required <= row.names]
        if named:
            return min(named, key=lambda found: found[1])
    if not (rows := tables[ranked[0]]):
        return ranked[0], 1
    header = _below_title(rows, name, hints)
    return ranked[0], _below_groups([row for row in rows if row.line >= header.line], name, hints).line


def _rows(lines: list[str], separator: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line, after_blank = 1, False
    for cells in reader:
        if filled := frozenset(index for index, cell in enumerate(cells) if cell.strip()):
            yield _Row(line, frozenset(folded(cell[:256]) for cell in cells), len(cells), filled, after_blank)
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
    if hints.required or header.names & hints.likely or header.after_blank or first.width == header.width:
        return header
    raise StartupError(
        f"{name}: the header is either line {first.line}, with {first.extent} cells, or line {header.line}, with "
        f"{header.extent}; name a column with --state, or remove what stands above the header"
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
