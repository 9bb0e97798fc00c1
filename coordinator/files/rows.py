"""From a file in any of the formats to requests."""

import codecs
import functools
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ...protocol.lines import check, decode
from ...protocol.settings import Limits
from ..calls import encode
from .columns import Columns
from .delimited import delimited_rows
from .header import Hints
from .json_rows import array_items, json_lines
from .paths import is_stdin, name_of, open_input
from .questions import read_questions
from .tables import is_results

# What a format gives for a row: its JSON, its cells by column, or what is wrong with it.
Records = Iterator[tuple[int, bytes | dict[str, Any] | DuoscoreError]]

_ARRAY = re.compile(rb"\[\s*([{\]]|\Z)")


@dataclass(frozen=True)
class Row:
    # The line that it starts on. In a JSON array or Parquet, its position from 1.
    number: int
    # The request as one line of JSON. Of a bad row, as much as could be read, which may be nothing.
    line: bytes
    error: DuoscoreError | None = None
    gold: Any = None
    # Of a row with `gold`.
    state_digest: str | None = None


def state_digest(state: Any) -> str:
    """Tells equal states in results that do not hold them."""
    return hashlib.blake2b(json.dumps(state).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Source:
    """An input and how it is to be read."""

    path: Path
    questions: Path | None = None
    state: Sequence[str] = ()

    @property
    def is_file(self) -> bool:
        """Whether it can be read again, as a pipe cannot."""
        return not is_stdin(self.path) and self.path.is_file() and (not self.questions or self.questions.is_file())

    def resolved(self) -> "Source":
        return Source(self.path.absolute(), self.questions and self.questions.absolute(), self.state)

    def asked(self, limits: Limits) -> dict[str, Any] | None:
        return read_questions(self.questions, limits) if self.questions else None

    def rows(self, limits: Limits, note: Callable[[str], object] = lambda _: None) -> Iterator[Row]:
        """The rows, lazily. What is wrong with the file as a whole raises `StartupError`, mostly at once.

        Label columns become the request's `gold`. `note` is told which columns were taken for what.
        """
        if self.state and not self.questions:
            raise StartupError("--state needs --questions FILE")
        asked = self.asked(limits)
        records = _records(self.path, limits, asked, self.state)
        if asked:
            rows = _Table(name_of(self.path), limits, asked, self.state, note).rows(records)
        else:
            rows = (_request(number, record, limits) for number, record in records)
        if not (first := next(rows, None)):
            raise StartupError(f"{name_of(self.path)} holds no {'rows' if asked else 'requests'}")
        return itertools.chain([first], rows)

    def count(self, limits: Limits) -> int:
        """How many rows there are, found without making requests of them."""
        return sum(1 for _ in _records(self.path, limits, self.asked(limits), self.state))


def _records(path: Path, limits: Limits, questions: dict[str, Any] | None, state: Sequence[str]) -> Records:
    name = name_of(path)
    with open_input(path) as stream:
        layout = _layout(stream, path)
        if layout == "array":
            yield from array_items(stream, name, limits)
        elif layout == "lines":
            yield from json_lines(stream, name, limits)
        elif layout == "parquet":
            from .parquet import parquet_rows

            yield from _table(parquet_rows(stream, name), name, bool(questions))
        else:
            hints = Hints.of(questions or (), state)
            yield from _table(delimited_rows(stream, name, limits.max_line_bytes, hints), name, bool(questions))


def _table(records: Records, name: str, has_questions: bool) -> Records:
    head = []
    with suppress(*(() if has_questions else [StartupError])):
        head += itertools.islice(records, 1)
    if any(isinstance(cells, dict) and is_results(list(cells)) for _, cells in head):
        raise StartupError(
            f"{name} is a table of results, which holds neither the states nor each model's answers; "
            "use the file that was scored, or for `eval` and `calibrate` the JSON lines of `score -o OUT.jsonl`"
        )
    if not has_questions:
        raise StartupError(f"{name} is a table, so it needs --questions FILE")
    return itertools.chain(head, records)


def _layout(stream: io.BufferedReader, path: Path) -> str:
    head, suffix = stream.peek().removeprefix(codecs.BOM_UTF8).lstrip(), path.suffix.lower()
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        return "parquet"
    if b"\0" in head[:16]:
        kinds = "UTF-16, UTF-32, compressed or a workbook"
        raise StartupError(f"{name_of(path)} is not UTF-8 text (it may be {kinds}); save it as UTF-8 CSV or JSON")
    if suffix in (".csv", ".tsv"):
        return "delimited"
    if _ARRAY.match(head):
        return "array"
    is_json = suffix in (".json", ".jsonl", ".ndjson") or head[:1] in b"{["
    return "lines" if is_json or b'\n{"' in head else "delimited"


def _row(number: int, line: bytes, fields: dict[str, Any]) -> Row:
    gold = fields.get("gold")
    return Row(number, line, None, gold, None if gold is None else state_digest(fields.get("state")))


def _request(number: int, line: Any, limits: Limits) -> Row:
    try:
        return _row(number, line, decode(line, limits))
    except DuoscoreError as error:
        return Row(number, line, error)


class _Table:
    """Rows that are all asked the same questions."""

    def __init__(
        self,
        name: str,
        limits: Limits,
        questions: dict[str, Any],
        state: Sequence[str],
        note: Callable[[str], object],
    ) -> None:
        self._name, self._limits, self._questions, self._note = name, limits, questions, note
        self._asked = encode(questions)
        self._begun = False
        # JSON rows need not all have the same keys.
        self._columns = functools.lru_cache(16)(lambda names: Columns.of(names, questions, state))

    def rows(self, records: Records) -> Iterator[Row]:
        for number, record in records:
            fields: dict[str, Any] = {}
            try:
                self._fill(fields, record)
                line = b'%s,"questions":%s}' % (encode(fields)[:-1], self._asked)
                if len(line) > (limit := self._limits.max_line_bytes):
                    raise TooLarge(f"with its questions, the row is over the limit of {limit} bytes (--max-line-bytes)")
                yield _row(number, line, fields)
            except DuoscoreError as error:
                yield Row(number, encode({"id": fields.get("id")}), error)

    def _fill(self, fields: dict[str, Any], record: bytes | dict[str, Any] | DuoscoreError) -> None:
        """The id comes first, so that a row that fails later can still be named."""
        if isinstance(record, DuoscoreError):
            raise record
        cells = decode(record, self._limits) if isinstance(record, bytes) else record
        try:
            columns = self._columns(tuple(cells))
        except InvalidRequest as error:
            fields["id"] = cells.get("id")
            raise error if self._begun else StartupError(f"{self._name}: {error}") from None
        if not self._begun:
            self._begun = True
            self._note(columns.describe())
        if columns.id and cells[columns.id] != "":
            fields["id"] = cells[columns.id]
        fields["state"] = columns.state_of(cells)
        fields |= {name: cells[name] for name in columns.steering if cells[name] != ""}
        if (gold := columns.gold_of(cells, self._questions)) is not None:
            fields["gold"] = gold
        # In a line, a repeated key would be lost without a word. Of a table, columns that are not used may be anything.
        check(cells if isinstance(record, bytes) else fields, self._limits)
