"""Columns that were probably not meant as they would be read. A table that has one is refused."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import chain
from typing import Any

from ...protocol.errors import InvalidRequest
from .columns import MISSING, OPTION_COLUMNS, Columns, Roles, as_option, folded, is_empty, listed, tags_in

# What data sets call a column of labels, as `folded` spells it.
_LABEL_NAMES = {"label", "labels", "label name", "label text", "true label", "answer", "correct answer", "ground truth"}
_YES_NO = {"true", "false", "yes", "no"}
_ZERO_ONE = {"0", "1"}


def check_names(
    names: Sequence[str], columns: Columns, roles: Roles, kept: Iterable[str], placeholders: Iterable[str]
) -> None:
    """`placeholders` are the names between braces in the questions."""
    present = set(map(folded, names))
    if unfilled := next((x for x in placeholders if folded(x) in present and x not in columns.fills), None):
        raise InvalidRequest(
            f"{{{{{unfilled}}}}} in the questions names a column; pass --fill to fill it from each row, "
            "or --no-fill to keep the braces as text"
        )
    default_state, data = [] if roles.state else list(columns.state.values()), set(map(folded, kept))
    for name in (*columns.unused, *default_state):
        if (option := _resembled_option(name)) and folded(name) not in data:
            raise InvalidRequest(
                f"the column {name[:40]!r} sets no option; rename it if you meant {option!r}, "
                "and name it with --state or --keep if it is data"
            )
    if len(columns.read) > 1 and (label := next((x for x in default_state if folded(x) in _LABEL_NAMES), None)):
        raise _reads_labels(label, "is named like a label", columns)


def _resembled_option(name: str) -> str | None:
    """The option that a column seems to misspell. A word with no underscore, such as `system`, is ordinary data."""
    if (spelt := as_option(name)) in OPTION_COLUMNS or "_" not in spelt:
        return None
    options = [option for option in OPTION_COLUMNS if spelt[0] == "_" or "_" in option[1:]]
    return next(iter(get_close_matches(spelt[:40], options, n=1, cutoff=0.83)), None)


def check_cells(rows: Iterator[tuple[Columns, Mapping[str, Any]]], questions: Mapping[str, Any]) -> None:
    """Refuses a column of the default state that holds only a question's options. Reads no more rows than it must."""
    if not (first := next(rows, None)) or len((columns := first[0]).read) < 2:
        return
    options = {id: _spellings(question) for id, question in questions.items()}
    noul = next((id for id, question in questions.items() if question["type"] in ("noul", "tags")), None)
    has_tags = any(question["type"] == "tags" for question in questions.values())

    def question_of(values: set[str]) -> str | None:
        return next((id for id in options if values <= options[id]), None)

    # For each column that may hold labels, its values so far.
    suspects = {name: set[str]() for name in columns.state.values()}
    for _, cells in chain([first], rows):
        for name, values in suspects.items():
            if not is_empty(cell := cells.get(name)) and (value := _spelling(cell)) not in MISSING:
                values.update(map(_spelling, tags_in(cell)) if has_tags and not question_of({value}) else [value])
        if not (suspects := {name: x for name, x in suspects.items() if question_of(x) or (noul and x <= _ZERO_ONE)}):
            return
    for name, values in suspects.items():
        # A column of only ones is as likely to be a count.
        if values and (question := question_of(values) or (values == _ZERO_ONE and noul)):
            raise _reads_labels(name, f"begins with nothing but answers to {question!r}", columns)


def _spellings(question: Mapping[str, Any]) -> set[str]:
    names = set() if question["type"] == "noul" else set(map(_spelling, question["criteria"]))
    return names | _YES_NO if question["type"] in ("noul", "tags") else names


def _spelling(value: Any) -> str:
    return folded(str(value)[:256].removesuffix(".0"))


def _reads_labels(name: str, cause: str, columns: Columns) -> InvalidRequest:
    others = [other for other in columns.state.values() if other != name]
    return InvalidRequest(
        f"the column {name!r} {cause}, and the models would read it; name the state's columns with --state"
        f"{f' (the others are {listed(others, 8)})' if others else ''}, or rename it to its question's id"
    )
