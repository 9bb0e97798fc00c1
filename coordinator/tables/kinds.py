"""Tables under `score --kind`: in each row a text to classify or embed, or a query and a document to score."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from ...protocol.errors import InvalidRequest
from ..api.calls import inputs_field
from .columns import Columns, Roles, folded, is_empty, listed

# The name of the column that holds a row's true label, which the results carry.
LABEL = "label"


class Kind(NamedTuple):
    # For each column that the model reads, the names that it may have without --state. The first that is there wins.
    defaults: list[list[str]]
    # How many of those columns it needs, and how to name them with --state.
    least: int
    advice: str
    # The fields of this kind of request that a column may set.
    options: tuple[str, ...]

    def columns(self, names: Sequence[str], roles: Roles, has_images: bool) -> Columns:
        present = set(map(folded, names))
        defaults = self.defaults if roles.guarded else self.defaults[: self.least]
        found = [next((name for name in choices if name in present), "") for choices in defaults]
        state = roles.state or (list(filter(None, found)) if all(found[: self.least]) else ())
        columns = Columns(names, Roles([LABEL], state, options=self.options), has_images)
        # The order of two columns is never guessed.
        if not self.least <= len(columns.state) <= (len(self.defaults) if state else 1):
            raise InvalidRequest(f"{self.advice}; the columns are {listed(names)}")
        return columns


KINDS = {
    "classify": Kind(
        [["text", "input", "messages"], [folded("text_pair")]],
        least=1,
        advice="a classifier reads one column, or a pair, so name just those with --state COLUMN",
        options=("max_tokens_per_doc",),
    ),
    "embed": Kind(
        [["text", "input"]],
        least=1,
        advice="an embedding model reads exactly one column, so name just one with --state COLUMN",
        options=("max_tokens_per_doc", "prompt_name", "dimensions"),
    ),
    "rerank": Kind(
        [["query", "question"], ["document", "documents", "passage", "text"]],
        least=2,
        advice="a reranker reads two columns, so name them with --state QUERY --state DOCUMENT, in that order",
        options=("instruction", "top_n", "max_tokens_per_doc", "shortlist"),
    ),
}


def content_of(kind: str, columns: Columns, cells: Mapping[str, Any]) -> dict[str, Any]:
    """The request's fields that hold what the model reads."""
    if empty := [name for name in columns.state.values() if is_empty(cells[name])]:
        raise InvalidRequest(f"there is nothing in {listed(empty)}")
    first, *second = (_value(name, cells[name]) for name in columns.state.values())
    if kind == "rerank":
        return {"query": first, "documents": second[0] if isinstance(second[0], list) else second}
    if second:
        return {"input": {"text": first, "text_pair": second[0]}}
    return inputs_field(first) if kind == "classify" else {"input": first}


def _value(column: str, cell: Any) -> str | list[Any]:
    """A list stays a list, and anything else is text. CSV has no lists, so a column of lists may hold them as JSON."""
    if isinstance(cell, str) and cell.startswith("[") and folded(column) in ("messages", "documents"):
        try:
            return from_json(cell)
        except ValueError as error:
            raise InvalidRequest(
                f"{column}: not a JSON list ({error}); write it as JSON, or rename the column if it holds plain text"
            ) from None
    return cell if isinstance(cell, str | list) else json.dumps(cell, ensure_ascii=False)
