"""Tables under `score --kind`: in each row a text to classify or embed, or a query and a document to score."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from ...protocol.errors import DuoscoreError, InvalidRequest
from ...protocol.link.lines import decode
from ..api.calls import inputs_field
from ..commands.request_options import RowKind
from .columns import Columns, Roles, folded, is_empty, listed
from .rows import Record, Row, Table, keeping, request_row

# The name of the column that holds a row's true label, which the results carry.
LABEL = "label"


class KindTable(Table):
    # For each column that the model reads, the names that it may have without --state. The first that is there wins.
    DEFAULTS: tuple[tuple[str, ...], ...]
    # How many of them it may read.
    COUNTS: tuple[int, ...] = (1,)
    # How to name those columns with --state.
    ADVICE: str
    # The fields of this kind of request that a column may set.
    OPTIONS: tuple[str, ...]

    def _row_of(self, number: int, record: Record) -> Row:
        if isinstance(record, bytes) and not self._roles.state and self._is_request(record):
            return keeping(request_row(number, record, self._limits, self._shared), record, self._kept, self._limits)
        return super()._row_of(number, record)

    def _is_request(self, line: bytes) -> bool:
        """Whether a JSON row is a whole request, which may have fields such as `top_n`."""
        with suppress(DuoscoreError):
            return any(
                f'"{name}"'.encode() in line and name in decode(line, self._limits) for name in ("_kind", "documents")
            )
        return False

    def _columns_of(self, names: Sequence[str], has_images: bool) -> Columns:
        present = set(map(folded, names))
        found = [name for choices in self.DEFAULTS if (name := next((x for x in choices if x in present), None))]
        is_usable = len(found) in self.COUNTS and not present.isdisjoint(self.DEFAULTS[0])
        state = self._roles.state or (found if is_usable else ())
        columns = Columns.of(names, Roles([LABEL], state, options=self.OPTIONS), has_images)
        # The order of two columns is never guessed.
        if len(columns.state) not in self.COUNTS or (len(columns.state) > 1 and not state):
            raise InvalidRequest(f"{self.ADVICE}; the columns are {listed(names)}")
        return columns

    def _values(self, columns: Columns, cells: Mapping[str, Any]) -> list[Any]:
        """The cells that the model reads."""
        if empty := [name for name in columns.state.values() if is_empty(cells[name])]:
            raise InvalidRequest(f"there is nothing in {listed(empty)}")
        return [_value(name, cells[name]) for name in columns.state.values()]


def _value(column: str, cell: Any) -> str | list[Any]:
    """A list stays a list, and anything else is text. CSV has no lists, so a column of lists may hold them as JSON."""
    if folded(column) in ("messages", "documents") and isinstance(cell, str) and cell.startswith("["):
        try:
            return from_json(cell)
        except ValueError as error:
            raise InvalidRequest(
                f"{column}: not a JSON list ({error}); write it as JSON, or rename the column if it holds plain text"
            ) from None
    return cell if isinstance(cell, str | list) else json.dumps(cell, ensure_ascii=False)


class _Texts(KindTable):
    DEFAULTS = (("text", "input", "messages"), (folded("text_pair"),))
    COUNTS = (1, 2)
    ADVICE = "a classifier reads one column, or a pair, so name just those with --state COLUMN"
    OPTIONS = ("max_tokens_per_doc",)

    def _content(self, columns: Columns, cells: Mapping[str, Any]) -> dict[str, Any]:
        text, *pair = self._values(columns, cells)
        return {"input": {"text": text, "text_pair": pair[0]}} if pair else inputs_field(text)


class _Embedded(KindTable):
    DEFAULTS = (("text", "input"),)
    ADVICE = "an embedding model reads exactly one column, so name just one with --state COLUMN"
    OPTIONS = ("max_tokens_per_doc", "prompt_name", "dimensions")

    def _content(self, columns: Columns, cells: Mapping[str, Any]) -> dict[str, Any]:
        (text,) = self._values(columns, cells)
        return {"input": text}


class _Pairs(KindTable):
    DEFAULTS = (("query", "question"), ("document", "documents", "passage", "text"))
    COUNTS = (2,)
    ADVICE = "a reranker reads two columns, so name them with --state QUERY --state DOCUMENT, in that order"
    OPTIONS = ("instruction", "top_n", "max_tokens_per_doc", "shortlist")

    def _content(self, columns: Columns, cells: Mapping[str, Any]) -> dict[str, Any]:
        query, documents = self._values(columns, cells)
        return {"query": query, "documents": documents if isinstance(documents, list) else [documents]}


TABLES: dict[RowKind, type[KindTable]] = {"classify": _Texts, "rerank": _Pairs, "embed": _Embedded}
