"""From the cells of a CSV file or a worksheet to rows by column name."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError
from .columns import Roles, folded, listed
from .header import find_header, is_value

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
            return find_header(head, self.name, self.roles, self.note, prose)
        return 1, len(self.names) or usual(len(cells) for _, cells in head if any(cells))[0]

    def rows(self, records: Cells, start: int, width: int, advice: str = "") -> NamedCells:
        """`start` and `width` are from `begin`. `advice` is for a row that has too many cells."""
        records = (record for record in records if record[0] >= start)
        if self.names is not None:
            header = _checked(list(self.names) or [str(number + 1) for number in range(width)], "--columns")
        elif first := next(records, None):
            header = _checked(first[1], f"{self.name}, line {first[0]}")
        else:
            return
        columns = [column for column in header if column]
        # Without --state, no text may be left out.
        is_whole = self.names is None and not self.roles.state
        unnamed = [index for index, column in enumerate(header) if is_whole and not column]
        by_name = {folded(column): column for column in header}
        for number, cells in records:
            if isinstance(cells, DuoscoreError):
                yield number, cells
            elif self.names is None and (repeated := _as_header(cells, header, by_name)):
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
        return bool(cell) and (index > 0 or (self.roles.guarded and not is_value(cell)))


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


def _checked(header: list[str] | DuoscoreError, where: str) -> list[str]:
    if isinstance(header, DuoscoreError):
        raise StartupError(f"{where}: {header}")
    if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
        raise StartupError(f"{where} names {listed(repeated)} twice; rename one")
    return header
