"""The figures and sentences that the terminal and the report share."""

from ...protocol.answer_options import AnswerOptions, differences, in_words
from ...protocol.provenance import ModelProvenance
from ..commands.request_options import naming_flags
from .cascade import Point
from .compare import Comparison
from .intervals import Estimate
from .metrics import CalibrationError
from .questions import Details
from .results import Role
from .summary import Group, QuestionGroup
from .thresholds import Accepted, OperatingPoint

METRICS = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "log_loss": "Log loss",
    "brier": "Brier",
    "calibration_error": "Calibration error",
}
STANDINGS = {
    "better": "Better than its commonest label",
    "unclear": "Within chance of its commonest label",
    "no better": "No better than its commonest label",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def interval(estimate: Estimate, style: str = ".3f") -> str:
    if isinstance(estimate, CalibrationError):
        return f"{estimate.if_perfect:{style}} if perfect"
    if estimate.low is None or f"{estimate.low:{style}}" == f"{estimate.high:{style}}":
        return ""
    return f"{estimate.low:{style}} to {estimate.high:{style}}"


def with_interval(estimate: Estimate, style: str = ".3f") -> str:
    return f"{estimate.value:{style}}" + (f" ({text})" if (text := interval(estimate, style)) else "")


def model(role: str, named: ModelProvenance) -> str:
    how = ", ".join(filter(None, [named.format, named.scheme]))
    return f"{role} is {named.name}" + (f" ({how})." if how else ".")


def size(group: Group) -> str:
    sample = f"{count(group.labels, 'label')} in {count(group.requests, 'request')}"
    return f"{sample}. Always giving each question its commonest label would have accuracy {group.baseline:.3f}."


def own_figures(group: QuestionGroup, role: Role) -> dict[str, Estimate | None]:
    """By title, the figures that suit a question's type."""
    details = group.details[role]
    if yes := details.yes:
        return {"Precision": yes.precision, "Recall": yes.recall, "F1": yes.f1, "AUC": yes.auc}
    figures: dict[str, Estimate | None] = {"Macro F1": group.models[role].macro_f1}
    return figures | {"Rank correlation": details.rank_correlation} if group.type == "score" else figures


def value(estimate: Estimate | None) -> str:
    return f"{estimate.value:.3f}" if estimate else "n/a"


def option(type: str | None, name: str) -> str:
    return {"true": "yes", "false": "no"}[name] if type == "noul" else f"level {name}" if type == "score" else name


def standing(details: Details) -> str:
    text = f"{STANDINGS[details.standing]}."
    ranking = details.yes.auc if details.yes else details.rank_correlation
    if details.standing != "better" and ranking and (ranking.low or 0) > (0.5 if details.yes else 0):
        return f"{text} It does rank the rows better than chance."
    return text


def accepted(name: str, figures: Accepted) -> str:
    if not figures.precision:
        return f'No "{name}" is accepted.'
    text = f'Accepted "{name}": {figures.coverage:.0%} of the rows, precision {with_interval(figures.precision)}'
    return f"{text}, keeping {with_interval(figures.recall)} of the yeses." if figures.recall else f"{text}."


def unsupported(point: OperatingPoint) -> str:
    """Why an option has no threshold."""
    needs = [f"{point.missing_answers:,} more such answers"] * bool(point.missing_answers)
    needs += [f"{point.missing_yeses:,} more rows labelled yes"] * bool(point.missing_yeses)
    if needs:
        return f"it needs at least {' and '.join(needs)}"
    return f"even the surest of its {count(point.answers, 'answer')} are wrong too often"


def cascade(point: Point) -> str:
    return f"At the threshold {point.threshold:.3g}, {escalation(point)}"


def escalation(point: Point) -> str:
    cost = "" if point.cost is None else f", at about {point.cost:.2f} times its cost"
    pays = " The cascade does not pay." if point.cost and point.cost >= 1 and point.accuracy_less_k.sign < 1 else ""
    return (
        f"{point.escalated:.1%} of the questions go on to K. Accuracy is {point.accuracy.value:.3f}, "
        f"which is {with_interval(point.accuracy_less_k, '+z.3f')} against K alone{cost}.{pays}"
    )


def recorded_cascade(escalated: float) -> str:
    return (
        f"These are a cascade's results: K answered {escalated:.0%} of the labelled questions. "
        "To compare with K alone, evaluate the requests."
    )


def options(recorded: AnswerOptions) -> str:
    return f"Options: {naming_flags(', '.join(f'{name} {in_words(x)}' for name, x in recorded.items()))}."


def comparison(against: Comparison, own: AnswerOptions) -> str:
    if not against.labels:
        return f"{against.file} has nothing in common with this run: states, labels and any ids must be equal."
    unmatched = f", leaving out {against.unmatched:,} that only one of them has" if against.unmatched else ""
    text = f"This run less {against.file}, on {count(against.labels, 'label')}{unmatched}."
    changed = naming_flags(differences(against.options, own))
    return f"{text} Their options differ: {changed}." if changed else text
