"""The figures, sentences and tables that the reports of `eval` and `calibrate` share."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...protocol.answer_options import AnswerOptions, in_words
from ...protocol.provenance import ModelProvenance
from ..commands.request_options import naming_flags
from .cascade import Point
from .compare import Verdict
from .document import Section, Table, Text
from .intervals import Estimate
from .metrics import CalibrationError
from .questions import Standing
from .results import Role
from .summary import Group

METRICS = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "log_loss": "Log loss",
    "brier": "Brier",
    "calibration_error": "Calibration error",
}
# How a question's accuracy compares with always giving its commonest label, and the style of that sentence.
STANDINGS: dict[Standing, tuple[str, str]] = {
    "better": ("Better than always answering", ""),
    "unclear": ("Not clearly better than always answering", "doubt"),
    "no better": ("No better than always answering", "bad"),
}
SIGNED = "+z.3f"
# How many questions a terminal lists.
TERMINAL_QUESTIONS = 12


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rest(total: int, shown: int, things: str = "") -> list[Text]:
    return [Text(f"and {total - shown:,} more{things and ' '}{things}, which --json lists", "dim")] * (total > shown)


def figure(estimate: Estimate | None, format: str = ".3f") -> Text:
    """A cell with the interval below the value."""
    if not estimate:
        return Text("n/a", "number")
    interval = ""
    if isinstance(estimate, CalibrationError):
        interval = f"{estimate.if_perfect:{format}} if perfect"
    elif estimate.low is not None and f"{estimate.low:{format}}" != f"{estimate.high:{format}}":
        interval = f"{estimate.low:{format}} to {estimate.high:{format}}"
    return Text(f"{estimate.value:{format}}", "number", interval)


def with_interval(estimate: Estimate, format: str = ".3f") -> str:
    cell = figure(estimate, format)
    return f"{cell.text} ({cell.note})" if cell.note else cell.text


def by_model(cells: Mapping[Role, Mapping[str, Estimate | Text | str | None]]) -> Table:
    """A row for each model, from its cells by title."""
    rows = [
        [Text(role, role), *(x if isinstance(x, Text | str) else figure(x) for x in own.values())]
        for role, own in cells.items()
    ]
    return Table(["", *next(iter(cells.values()))], rows, style="models")


def model(role: str, named: ModelProvenance) -> Text:
    how = ", ".join(filter(None, [named.format, named.scheme]))
    return Text(f"{role} is {named.name}" + (f" ({how})." if how else "."), "dim")


def options(recorded: AnswerOptions) -> str:
    return f"Options: {naming_flags(', '.join(f'{name} {in_words(x)}' for name, x in recorded.items()))}."


def size(group: Group) -> Text:
    sample = f"{count(group.labels, 'label')} in {count(group.requests, 'request')}"
    return Text(f"{sample}. Always giving each question its commonest label would have accuracy {group.baseline:.3f}.")


def wording(lead: str, question: Mapping[str, Any] | None) -> list[Text]:
    """A question's instructions, with its options below them."""
    if not question:
        return []
    criteria = question.get("criteria") or {}
    named = criteria.items() if isinstance(criteria, dict) else ((each, None) for each in criteria)
    listed = "; ".join(": ".join(_as_text(x) for x in pair if x is not None) for pair in named)
    return [Text(f"{lead}: {_as_text(question.get('instructions') or '')}", "wording", listed)]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def verdict(found: Verdict | None) -> Iterator[Section]:
    if found:
        opening, stop, reasons = found.text.partition(". ")
        lines = [Text(opening + stop.strip(), f"verdict {found.worth_it}"), *[Text(reasons)] * bool(reasons)]
        yield Section("verdict", "Is the second model worth it?", lines)


def escalation(point: Point) -> str:
    cost = "" if point.cost is None else f", at about {point.cost:.2f} times its cost"
    pays = " The cascade does not pay." if point.cost and point.cost >= 1 and point.accuracy_less_k.sign < 1 else ""
    return (
        f"{point.escalated:.1%} of the questions go on to K. Accuracy is {point.accuracy.value:.3f}, "
        f"which is {with_interval(point.accuracy_less_k, SIGNED)} against K alone{cost}.{pays}"
    )
