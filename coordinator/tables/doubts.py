"""Columns that were probably not meant as they would be read. A table that has one is refused."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...protocol.errors import InvalidRequest, StartupError
from .columns import MISSING, Columns, Roles, folded, is_empty, listed, resembled_option, tags_in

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
        if (option := resembled_option(name)) and folded(name) not in data:
            raise InvalidRequest(
                f"the column {name[:40]!r} sets no option; rename it if you meant {option!r}, "
                "and name it with --state or --keep if it is data"
            )
    if len(columns.read) > 1 and (label := next((x for x in default_state if folded(x) in _LABEL_NAMES), None)):
        raise InvalidRequest(_reads_labels(label, "is named like a label", columns))


class LabelSearch:
    """Looks through a table's first rows for a column of the default state that holds only a question's options."""

    def __init__(self, questions: Mapping[str, Any]) -> None:
        self._options = {id: _spellings(question) for id, question in questions.items() if question}
        self._nouls = [id for id in self._options if questions[id]["type"] in ("noul", "tags")]
        self._has_tags = any(questions[id]["type"] == "tags" for id in self._options)
        self._columns: Columns | None = None
        # For each column that may hold labels, its values so far.
        self._values: dict[str, set[str]] = {}

    def add(self, columns: Columns, cells: Mapping[str, Any]) -> bool:
        """Takes the next row, and tells whether any column is still in doubt."""
        if not self._columns:
            self._columns = columns
            self._values = {name: set() for name in columns.state.values() if len(columns.read) > 1}
        for name, values in list(self._values.items()):
            if not is_empty(cell := cells.get(name)) and (value := _spelling(cell)) not in MISSING:
                is_list = self._has_tags and not self._question_of({value})
                values.update(map(_spelling, tags_in(cell)) if is_list else [value])
                if not (self._question_of(values) or (self._nouls and values <= _ZERO_ONE)):
                    del self._values[name]
        return bool(self._values)

    def refuse(self, file: str) -> None:
        for name, values in self._values.items():
            # A column of only ones is as likely to be a count.
            question = self._question_of(values) or (values == _ZERO_ONE and self._nouls and self._nouls[0])
            if self._columns and values and question:
                cause = f"begins with nothing but answers to {question!r}"
                raise StartupError(f"{file}: {_reads_labels(name, cause, self._columns)}")

    def _question_of(self, values: set[str]) -> str | None:
        return next((id for id, options in self._options.items() if values <= options), None)


def _spellings(question: Mapping[str, Any]) -> set[str]:
    names = set() if question["type"] == "noul" else set(map(_spelling, question["criteria"]))
    return names | _YES_NO if question["type"] in ("noul", "tags") else names


def _spelling(value: Any) -> str:
    return folded(str(value)[:256].removesuffix(".0"))


def _reads_labels(name: str, cause: str, columns: Columns) -> str:
    others = [other for other in columns.state.values() if other != name]
    return (
        f"the column {name!r} {cause}, and the models would read it; name the state's columns with --state"
        f"{f' (the others are {listed(others, 8)})' if others else ''}, or rename it to its question's id"
    )
