"""Which of a row's columns are its id, its labels and its state."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...protocol.errors import InvalidRequest
from ...protocol.requests import Request

_STEERING = {field.alias for field in Request.model_fields.values() if field.alias}


def folded(name: str) -> str:
    """A name, whatever its letter case, and whether spaces, underscores or hyphens part its words."""
    return " ".join(re.sub(r"_|(?<=\w)-(?=\w)", " ", name).split()).casefold()


def listed(names: Iterable[str], most: int = 40) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def label_names(question: str) -> list[str]:
    """What a question's label column may be called, the most explicit first."""
    return [f"gold.{question}", f"gold_{question}", question]


@dataclass(frozen=True)
class Columns:
    id: str | None
    # From a key of the state, or a question's id, to its column.
    state: dict[str, str]
    labels: dict[str, str]
    gold: str | None
    steering: list[str]
    # Named like labels, but not read as any.
    withheld: list[str]

    @classmethod
    def of(cls, names: Sequence[str], questions: Collection[str], state: Sequence[str]) -> "Columns":
        def find(wanted: str, among: Sequence[str]) -> str | None:
            alike = [wanted] if wanted in among else [name for name in among if folded(name) == folded(wanted)]
            if len(alike) > 1:
                raise InvalidRequest(f"{wanted!r} could be any of the columns {listed(alike)}; rename one")
            return alike[0] if alike else None

        chosen = {}
        for wanted in state:
            if (name := find(wanted, names)) is None:
                raise InvalidRequest(f"there is no column {wanted!r} (--state); the columns are {listed(names)}")
            chosen[wanted] = name
        id, steering = find("id", names), [name for name in names if name in _STEERING]
        free = [name for name in names if name not in (id, *steering, *chosen.values())]
        gold, labels = find("gold", free), {}
        for question in questions:
            if name := next(filter(None, (find(label, free) for label in label_names(question))), None):
                labels[question] = name
        withheld = []
        if not state:
            # Nor may a model read a second column of labels, or those of questions that are not asked this time.
            asked = set(map(folded, questions))
            rest = [name for name in free if name not in (gold, *labels.values())]
            withheld = [name for name in rest if folded(name) in asked or folded(name).startswith(("gold.", "gold "))]
            rest = [name for name in rest if name not in withheld]
            if "state" in rest and "questions" in rest:
                rest = ["state"]  # A whole request, whose other fields are the user's own.
            if not rest:
                raise InvalidRequest(f"{listed(names)} are all ids or labels; name the state's column with --state")
            # The keys reach the prompt, so a header's letter case would otherwise move the answers.
            chosen = {name.lower(): name for name in rest}
            chosen = chosen if len(chosen) == len(rest) else {name: name for name in rest}
        return cls(id, chosen, labels, gold, steering, withheld)

    def describe(self) -> str:
        labels = [*self.labels.values(), *filter(None, [self.gold])]
        parts = {"State": self.state.values(), "Labels": labels, "Left out, as named like labels": self.withheld}
        return " ".join(f"{part}: {listed(names)}." for part, names in parts.items() if names)

    def state_of(self, cells: Mapping[str, Any]) -> Any:
        """One column is the state itself, and several make an object."""
        state = {key: cells[name] for key, name in self.state.items()}
        if all(map(is_empty, state.values())):
            raise InvalidRequest(f"the state is empty: there is nothing in {listed(self.state.values())}")
        if len(state) > 1:
            return state
        (value,) = state.values()
        return value if isinstance(value, str | dict | list) else json.dumps(value)

    def gold_of(self, cells: Mapping[str, Any], questions: Mapping[str, Any]) -> Any:
        """The labels as they were written, by question. An empty cell is no label."""
        gold = cells[self.gold] if self.gold else None
        if not isinstance(gold, dict):
            if len(questions) > 1 and not self.labels and not is_empty(gold):
                return gold  # Whoever reads the labels says that it fits no one question.
            gold = dict.fromkeys(questions if len(questions) == 1 else (), _as_cell(gold))
        labels = [*((question, _as_cell(cells[name])) for question, name in self.labels.items()), *gold.items()]
        return {question: label for question, label in labels if not is_empty(label)} or None


def _as_cell(label: Any) -> Any:
    """A column means the same in every format, so a number in it is the text that CSV would hold."""
    return str(label) if type(label) in (int, float) else label
