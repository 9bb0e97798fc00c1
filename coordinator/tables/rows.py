"""From the records that a file's reader gives to requests."""

import functools
import hashlib
import itertools
import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import to_json

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ...protocol.images import has_images
from ...protocol.link.lines import check, decode
from ...protocol.requests import Request, unread_fields
from ...protocol.settings import Limits
from ..api.calls import encode
from .columns import Columns, Names, Roles, is_empty
from .doubts import check_cells, check_names
from .grid import HEAD_ROWS
from .images import has_request_images, images_in
from .kinds import KINDS, LABEL, content_of
from .questions import Placeholders
from .streams import NOT_UTF8
from .swap import Swap, Swapped

if TYPE_CHECKING:
    from .source import Source

Json = dict[str, Any]
Note = Callable[[str], object]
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
    fields: Json | None = None
    # As in `Provenance`. Empty if the row is a whole request.
    state_columns: tuple[str, ...] = ()
    state_keys: tuple[str, ...] = ()
    # The cells that --keep copies to the results.
    kept: Json | None = None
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
        """Of the state with its images, if the row has a state and `gold`."""
        if not (fields := self.fields) or self.gold is None or "state" not in fields:
            return None
        shown = [fields.get(name) for name in ("state", "images", "assets")]
        return state_digest(shown if has_images(fields) else fields["state"])


def state_digest(state: Any) -> str:
    """Tells equal states in results that do not hold them."""
    return hashlib.blake2b(json.dumps(state).encode(), digest_size=8).hexdigest()


class Table:
    """Makes each record a row. Without `questions` or a `--kind`, each record is a whole request."""

    def __init__(self, source: "Source", questions: Json, limits: Limits, note: Note) -> None:
        self._source, self._questions, self._limits, self._note = source, questions, limits, note
        self._kind, self._placeholders = source.options.kind, Placeholders(questions)
        self._swap = None if source.swap is None else Swap.of(source.swap, questions, source.guarded)
        # The fields for every row that lacks them. They are encoded once, however long they are.
        self._shared = {**source.options.fields} | ({"questions": questions} if questions else {})
        self._ending, self._overriding = b"," + to_json(self._shared)[1:], {*self._shared, *Request.SYNONYMS}
        self._ids = [LABEL] if self._kind else list(questions)
        tags = [f"{id}.{tag}" for id, each in questions.items() if each["type"] == "tags" for tag in each["criteria"]]
        to_fill = self._placeholders.to_fill() if source.fill else ()
        self.roles = Roles([*self._ids, *tags], source.state, to_fill, source.images, guarded=source.guarded)
        if self._kind:
            self.roles.known.update(*KINDS[self._kind].defaults)  # A row with one of these names is the header.
        # JSON rows need not all have the same keys. The first row's must be right, and have all of --keep.
        self._columns_by_names = functools.lru_cache(64)(self._checked_columns)
        self._has_begun, self._kept_columns = False, dict[str, str]()

    def rows(self, records: Records) -> Iterator[Row]:
        head = []

        def first_states() -> Iterator[tuple[Columns, Json]]:
            for number, record in itertools.islice(records, HEAD_ROWS):
                head.append((number, record))
                with suppress(DuoscoreError):  # It is raised again when the row is read.
                    columns = self._columns(cells := self._cells(record))
                    yield columns, {name: cells[name] for name in columns.state.values()}

        if self._questions and self.roles.guarded and not self.roles.state:
            with self._refusing_the_table():
                check_cells(first_states(), self._questions)
        return itertools.starmap(self._row_of, itertools.chain(head, records))

    def _row_of(self, number: int, record: Record) -> Row:
        cells = kept = None
        try:
            cells = self._cells(record)
            kept = self._kept(cells) if self._source.keep else None
            if isinstance(record, bytes) and self._is_request(cells):
                line, fields = self._whole_request(record, cells)
                return Row(number, line, None, fields, kept=kept)
            return self._table_row(number, cells, isinstance(record, bytes), kept)
        except DuoscoreError as error:
            line = record if cells is None and isinstance(record, bytes) else _line_with_id(cells or {})
            return Row(number, line, error, kept=kept)

    def _cells(self, record: Record) -> Any:
        if isinstance(record, DuoscoreError):
            raise record
        return _decode(record, self._limits) if isinstance(record, bytes) else record

    def _kept(self, cells: Mapping[str, Any]) -> Json:
        """In a later JSON row, a column that is missing is null."""
        if not self._kept_columns:
            with self._refusing_the_table():
                self._kept_columns = Names(cells).named_by("--keep", self._source.keep)
        check(kept := {name: cells.get(column) for name, column in self._kept_columns.items()}, self._limits)
        return kept

    def _is_request(self, fields: Json) -> bool:
        """Under --kind too, a JSON row may be a whole request, with fields such as `top_n`."""
        if self._kind:
            return not self.roles.state and ("_kind" in fields or "documents" in fields)
        return not self._questions

    def _whole_request(self, line: bytes, fields: Json) -> tuple[bytes, Json]:
        """Only its JSON is checked here, since the worker validates the rest."""
        if needs_repair := b"NaN" in line or b"Infinity" in line:
            fields |= {name: None for name in unread_fields(fields) if name != "gold"}
        check(fields, self._limits)
        return self._with_shared(to_json(fields) if needs_repair else line, fields)

    def _with_shared(self, line: bytes, own: Json) -> tuple[bytes, Json]:
        """The request, as JSON and as an object. `line` is the JSON of `own`, in which a null is no value."""
        if not (self._shared and own):
            return line, own
        if self._overriding.isdisjoint(own):
            return line.rstrip()[:-1] + self._ending, own | self._shared
        given = {Request.SYNONYMS.get(name, name) for name, value in own.items() if value is not None}
        fields = own | {name: value for name, value in self._shared.items() if name not in given}
        return to_json(fields), fields

    def _table_row(self, number: int, given: Any, is_json: bool, kept: Json | None) -> Row:
        cells, columns, limits = given, self._columns(given), self._limits
        if is_json:
            given |= dict.fromkeys(columns.unused)  # Whatever they held cannot fail the row.
            check(given, limits)  # Only the decoded object knows of a key that it held twice.
        own = {"id": id} if columns.id and (id := cells[columns.id]) != "" else {}
        if columns.images:
            folder = self._source.path.parent
            cells = ChainMap({name: images_in(given, name, folder, limits) for name in columns.images}, given)
        if columns.options:
            own |= columns.options_of(cells)
        own |= self._content(columns, cells)
        if (columns.labels or columns.gold) and (gold := columns.gold_of(cells, self._ids)) is not None:
            own["gold"] = gold
        if columns.options or not isinstance(given, dict):  # The cells of CSV and workbooks are valid text.
            check(own, limits)
        line, fields = self._with_shared(to_json(own), own)
        if len(line) > limits.max_line_bytes:
            whole = "with its questions" if self._questions else "as a request"
            raise TooLarge(f"{whole}, the row is over the limit of {limits.max_line_bytes} bytes (--max-line-bytes)")
        swapped = self._swap and Swapped(fields | self._content(columns, self._swap.cells(cells)), self._swap)
        return Row(number, line, None, fields, columns.folded, columns.keys, kept, swapped)

    def _content(self, columns: Columns, cells: Mapping[str, Any]) -> Json:
        """The request's fields that hold what the models read."""
        if self._kind:
            return content_of(self._kind, columns, cells)
        content = {"state": columns.state_of(cells)}
        if columns.images:
            content["images"] = [image for name in columns.images for image in cells[name]]
        if columns.fills:
            values = {name: cells[column] for name, column in columns.fills.items()}
            content["questions"] = self._placeholders.filled(values, self._limits)
        return content

    def _columns(self, cells: Mapping[str, Any]) -> Columns:
        names = tuple(cells)
        key = names, "state" in names and not self.roles.images and has_request_images(cells)
        if not self._has_begun:
            with self._refusing_the_table():
                self._note(self._columns_by_names(*key).describe())
            self._has_begun = True
        return self._columns_by_names(*key)

    def _checked_columns(self, names: tuple[str, ...], has_images: bool) -> Columns:
        columns = (KINDS[self._kind].columns if self._kind else Columns)(names, self.roles, has_images)
        if self._swap:
            self._swap.check(names, columns)
        if self.roles.guarded:
            placeholders = () if self._source.fill is False else self._placeholders.names
            check_names(names, columns, self.roles, self._source.keep, placeholders)
        return columns

    @contextmanager
    def _refusing_the_table(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            raise StartupError(f"{self._source.name}: {error}") from None


def _line_with_id(cells: Mapping[str, Any]) -> bytes:
    """What names a row that has failed."""
    with suppress(DuoscoreError):
        if (name := Names(cells).find("id")) and cells[name] != "":
            return encode({"id": cells[name]})
    return b"{}"


def _decode(line: bytes, limits: Limits) -> Json:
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
                cells |= {name: None for name, cell in cells.items() if isinstance(cell, float) and is_empty(cell)}
    return fields
