"""From the records that a file's reader gives to requests."""

import functools
import hashlib
import itertools
import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ...protocol.images import has_images
from ...protocol.link.lines import check, decode
from ...protocol.requests import Request, unread_fields
from ...protocol.settings import Limits
from ..api.calls import encode
from .columns import Columns, Roles, find_columns, is_empty
from .doubts import LabelSearch, check_names
from .grid import HEAD_ROWS
from .images import has_request_images, images_in
from .placeholders import Placeholders
from .streams import NOT_UTF8
from .swap import Swap, Swapped

# What a format gives for a row: its JSON, its cells by column, or what is wrong with it.
Record = bytes | Mapping[str, Any] | DuoscoreError
Records = Iterator[tuple[int, Record]]


class Row(NamedTuple):
    # The line that it starts on. In a JSON array or Parquet, its position from 1.
    number: int
    # The request as one line of JSON. Of a bad row, as much as could be read, which may be nothing.
    line: bytes
    error: DuoscoreError | None = None
    # The same request as an object, which has not been validated. All rows share the values of flags and --questions.
    fields: dict[str, Any] | None = None
    # The folded names of the state's columns. Empty if the row is a whole request.
    columns_read: tuple[str, ...] = ()
    # The cells that --keep copies to the results.
    kept: dict[str, Any] | None = None
    swapped: Swapped | None = None

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        return len(self.line) * (2 if self.swapped else 1) + (len(to_json(self.kept)) if self.kept else 0)

    @property
    def gold(self) -> Any:
        return self.fields.get("gold") if self.fields else None

    @property
    def state_digest(self) -> str | None:
        """Of a row with `gold` and a state."""
        return request_digest(self.fields) if self.fields and self.gold is not None and "state" in self.fields else None


def state_digest(state: Any) -> str:
    """Tells equal states in results that do not hold them."""
    return hashlib.blake2b(json.dumps(state).encode(), digest_size=8).hexdigest()


def request_digest(fields: dict[str, Any]) -> str:
    """The same for a request's state together with its images."""
    images = [fields.get("images"), fields.get("assets")] if has_images(fields) else []
    return state_digest([fields["state"], *images] if images else fields["state"])


class SharedFields:
    """Fields for every row that lacks them. They are encoded once, however long they are."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = dict(fields)
        self._encoded = {name: b"," + encode({name: value})[1:-1] for name, value in fields.items()}
        self._ending = b"".join([*self._encoded.values(), b"}"])
        self.names = self._encoded.keys()

    def added_to(self, line: bytes, own: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
        """The whole request, as JSON and as an object. `line` is the JSON of `own`."""
        if not (self._encoded and own):
            return line, own
        if self.names.isdisjoint(own) and Request.SYNONYMS.keys().isdisjoint(own):
            return line.rstrip()[:-1] + self._ending, own | self._fields
        renamed = {ours for name, ours in Request.SYNONYMS.items() if own.get(name) is not None}
        lacking = [name for name in self.names if name not in own and name not in renamed]
        line = b"".join([line.rstrip()[:-1], *map(self._encoded.__getitem__, lacking), b"}"])
        return line, own | {name: self._fields[name] for name in lacking}


class Kept:
    """The columns of --keep. The first row must have them all. In a later JSON row, one that is missing is null."""

    def __init__(self, name: str, wanted: Sequence[str]) -> None:
        self._name, self.wanted = name, wanted
        self._columns: dict[str, str] | None = None

    def of(self, cells: Mapping[str, Any]) -> dict[str, Any] | None:
        if self._columns is None:
            try:
                self._columns = find_columns(list(cells), self.wanted, "--keep")
            except InvalidRequest as error:
                raise StartupError(f"{self._name}: {error}") from None
        return {name: cells.get(column) for name, column in self._columns.items()} or None


def keeping(row: Row, record: Record, kept: Kept, limits: Limits) -> Row:
    """The row with its kept cells. A row that has failed keeps them too, if they can be read."""
    if not kept.wanted or isinstance(record, DuoscoreError):
        return row
    try:
        cells = kept.of(_decode(record, limits) if isinstance(record, bytes) else record)
        check(cells, limits)
    except DuoscoreError as error:
        return row if row.error else row._replace(error=error)
    return row._replace(kept=cells)


def request_row(number: int, line: Any, limits: Limits, shared: SharedFields) -> Row:
    """A row that is a whole request. Only its JSON is checked here, since the worker validates the rest."""
    try:
        fields = _decode(line, limits)
        nulls = _nulls(fields, shared)
        if needs_repair := nulls or b"NaN" in line or b"Infinity" in line:
            for name in nulls:
                del fields[name]
            _empty(fields, [name for name in unread_fields(fields) if name != "gold"])
        check(fields, limits)
    except DuoscoreError as error:
        return Row(number, line, error)
    line = encode(fields) if needs_repair else line
    line, fields = shared.added_to(line, fields)
    return Row(number, line, None, fields)


def _nulls(fields: dict[str, Any], shared: SharedFields) -> list[str]:
    """The shared fields that are null in a row. A null is no value of the row's own."""
    return [name for name in shared.names if fields.get(name, "") is None]


class Table:
    """Rows whose cells are a state. Every row gets the `shared` fields, and may have a label for each question."""

    def __init__(
        self,
        name: str,
        limits: Limits,
        questions: dict[str, Any],
        shared: Mapping[str, Any],
        roles: Roles,
        note: Callable[[str], object],
        keep: Sequence[str] = (),
        swap: Swap | None = None,
        folder: Path = Path(),
        keeps_braces: bool = False,
    ) -> None:
        """The paths of images start at `folder`. `keeps_braces` is --no-fill."""
        self._folder, self._keeps_braces = folder, keeps_braces
        self._name, self._limits, self._questions, self._note = name, limits, questions, note
        self._shared = SharedFields(shared)
        self._roles, self._begun = roles, False
        self._kept, self._swap, self._placeholders = Kept(name, keep), swap, Placeholders(questions)
        # JSON rows need not all have the same keys.
        self._columns = functools.lru_cache(64)(self._checked_columns)

    def rows(self, records: Records) -> Iterator[Row]:
        yield from itertools.starmap(self._row_of, self._look_for_labels(records))
        yield from itertools.starmap(self._row_of, records)

    def _look_for_labels(self, records: Records) -> list[tuple[int, Record]]:
        """Reads the first rows for as long as a column of the default state may hold labels, and returns them."""
        head, search = [], LabelSearch(self._questions)
        for number, record in itertools.islice(records, HEAD_ROWS * (self._roles.guarded and not self._roles.state)):
            head.append((number, record))
            with suppress(DuoscoreError):  # It is raised again when the row is read.
                if not search.add(*self._cells(record)):
                    break
        search.refuse(self._name)
        return head

    def _row_of(self, number: int, record: Record) -> Row:
        own: dict[str, Any] = {}
        try:
            columns, cells = self._read(own, record)
            line, fields = self._request(own)
            swapped = None
            if self._swap:
                swapped = Swapped(self._request(own | self._content(columns, self._swap.cells(cells)))[1], self._swap)
            row = Row(number, line, None, fields, columns.keys, None, swapped)
        except DuoscoreError as error:
            row = Row(number, encode({"id": own.get("id")}), error)
        return keeping(row, record, self._kept, self._limits)

    def _request(self, own: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
        line, fields = self._shared.added_to(to_json(own), own)
        if len(line) > (limit := self._limits.max_line_bytes):
            whole = "with its questions" if "questions" in self._shared.names else "as a request"
            raise TooLarge(f"{whole}, the row is over the limit of {limit} bytes (--max-line-bytes)")
        return line, fields

    def _columns_of(self, names: Sequence[str], has_images: bool) -> Columns:
        return Columns.of(names, self._roles, has_images)

    def _checked_columns(self, names: Sequence[str], has_images: bool) -> Columns:
        columns = self._columns_of(names, has_images)
        if self._swap:
            self._swap.check(names, columns)
        if self._roles.guarded:
            placeholders = () if self._keeps_braces else self._placeholders.names
            check_names(names, columns, self._roles, self._kept.wanted, placeholders)
        return columns

    def _cells(self, record: Record, own: dict[str, Any] | None = None) -> tuple[Columns, Any]:
        """A record's cells, and the role of each. If the columns are wrong, the row's id is still put in `own`."""
        if isinstance(record, DuoscoreError):
            raise record
        cells = _decode(record, self._limits) if isinstance(record, bytes) else record
        names = tuple(cells)
        try:
            has_images = "state" in names and not self._roles.images and has_request_images(cells)
            return self._columns(names, has_images), cells
        except InvalidRequest as error:
            if own is not None:
                own["id"] = cells.get("id")
            raise error if self._begun or own is None else StartupError(f"{self._name}: {error}") from None

    def _content(self, columns: Columns, cells: Mapping[str, Any]) -> dict[str, Any]:
        """The request's fields that hold what the models read."""
        content = {"state": columns.state_of(cells)}
        if columns.images:
            content["images"] = [image for name in columns.images for image in cells[name]]
        if columns.fills:
            values = {name: cells[column] for name, column in columns.fills.items()}
            content["questions"] = self._placeholders.filled(values, self._limits)
        return content

    def _read(self, fields: dict[str, Any], record: Record) -> tuple[Columns, Mapping[str, Any]]:
        """Sets the request's `fields`. The id comes first, so that a row that fails later can still be named."""
        columns, cells = self._cells(record, fields)
        if not self._begun:
            self._begun = True
            self._note(columns.describe())
        if isinstance(record, bytes):
            _empty(cells, columns.unused)
        if columns.id and (id := cells[columns.id]) != "":
            fields["id"] = id
        given = cells
        if columns.images:
            cells = ChainMap(
                {name: images_in(cells, name, self._folder, self._limits) for name in columns.images}, cells
            )
        if columns.options:
            fields |= columns.options_of(cells)
        fields |= self._content(columns, cells)
        if (columns.labels or columns.gold) and (gold := columns.gold_of(cells, self._questions)) is not None:
            fields["gold"] = gold
        if isinstance(record, bytes):
            check(given, self._limits)  # Only the decoded object knows of a key that it held twice.
        elif columns.options or not isinstance(record, dict):  # The cells of CSV and workbooks are valid text.
            check(fields, self._limits)
        return columns, cells


def _decode(line: bytes, limits: Limits) -> dict[str, Any]:
    """The object on a line. A field or a label that is NaN becomes null, since pandas spells an empty cell so."""
    try:
        fields = decode(line, limits)
    except InvalidRequest as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            raise InvalidRequest(f"{error}; {NOT_UTF8}") from None
        raise
    if b"NaN" in line:
        for cells in (fields, fields.get("gold")):
            if isinstance(cells, dict):
                _empty(cells, [name for name, cell in cells.items() if isinstance(cell, float) and is_empty(cell)])
    return fields


def _empty(fields: dict[str, Any], names: list[str]) -> None:
    """Sets fields to null, so that whatever they held cannot fail the row."""
    for name in names:
        fields[name] = None
