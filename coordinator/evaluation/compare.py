"""Paired comparisons, label by label: of two runs over the same requests, and of Duo with each model alone."""

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from ...protocol.answer_options import AnswerOptions
from ...protocol.question_fit import QuestionType
from ...protocol.replies import Record
from . import intervals
from .intervals import Difference, Estimate
from .metrics import Change, LabelScores
from .results import Role
from .run import MOST_QUESTIONS, Case, Flags, Floats, Ints, Run, grouped

FEWEST_REQUESTS = 20

Worth = Literal["yes", "no", "mixed", "unclear"]
_OPENINGS: dict[Worth, str] = {
    "yes": "Yes: Duo beats K alone.",
    "no": "No: Duo is worse than K alone.",
    "mixed": "It depends: Duo beats K alone in one respect and is worse in the other.",
    "unclear": "Not shown: the difference between Duo and K alone could be chance.",
}


class Drift(Record):
    """This run minus the other. A label's shift is the largest change in the probability of any of its options."""

    change: Change
    answers_changed: Estimate
    mean_shift: float
    largest_shift: float


class Flip(BaseModel):
    """A label that the two runs answer differently. `state` is the beginning of the state, where results hold it."""

    line: int
    id: Any
    state: str | None
    gold: str
    before: str
    now: str


class QuestionDrift(Record):
    """One question, as the last of `Comparison.models` answers it. "Before" is the other run."""

    name: str
    type: QuestionType
    labels: int
    wording_before: dict[str, Any] | None
    wording: dict[str, Any] | None
    accuracy_before: float
    accuracy: float
    drift: Drift
    # How many answers have become right, and how many wrong.
    fixed: int
    broken: int
    # Those that have become wrong come first.
    flipped: list[Flip]

    @property
    def is_reworded(self) -> bool:
        return bool(self.wording and self.wording_before) and str(self.wording) != str(self.wording_before)


class Comparison(Record):
    """`unmatched` counts the labels of either run that the other lacks, or has with another state, options or gold."""

    file: str
    # The other run's.
    options: AnswerOptions
    labels: int
    unmatched: int
    models: dict[Role, Drift]
    by_question: list[QuestionDrift]


class _Paired(NamedTuple):
    """A model in each run, on the labels that both have. The arrays are `[labels]`."""

    now: LabelScores
    before: LabelScores
    changed: Flags
    shifts: Floats

    def at(self, labels: Ints) -> "_Paired":
        return _Paired(self.now.at(labels), self.before.at(labels), self.changed[labels], self.shifts[labels])

    def drift(self) -> Drift:
        return Drift(
            change=self.now.minus(self.before),
            answers_changed=intervals.share(self.changed.astype(float), self.now.request),
            mean_shift=float(self.shifts.mean()),
            largest_shift=float(self.shifts.max()),
        )


def compare(run: Run, other: Run, file: str) -> Comparison:
    by_id = _has_ids(run) and _has_ids(other)
    theirs = {name: label for label, name in enumerate(_names(other, by_id))}
    pairs, slots = [], []
    for label, name in enumerate(_names(run, by_id)):
        if (match := theirs.get(name)) is not None:
            # The other run may list the options in another order.
            by_option = {other.option(slot): slot for slot in other.slots(match)}
            aligned = [(slot, by_option.pop(run.option(slot), -1)) for slot in run.slots(label)]
            if not by_option and len(aligned) == other.sizes[match]:
                pairs.append((label, match))
                slots += aligned
    found = partial(Comparison, file=file, options=other.options, labels=len(pairs))
    unmatched = len(run.gold) + len(other.gold) - 2 * len(pairs)
    if not pairs:
        return found(unmatched=unmatched, models={}, by_question=[])
    (here, there), (slots_here, slots_there) = np.array(pairs).T, np.array(slots).T
    counterpart = np.zeros(len(run.slot_class), np.int64)
    counterpart[slots_here] = slots_there
    starts = np.cumsum(run.sizes[here]) - run.sizes[here]

    def paired(role: Role, other_role: Role) -> _Paired:
        return _Paired(
            now=LabelScores.of(run, role).at(here),
            before=LabelScores.of(other, other_role).at(there),
            changed=counterpart[run.picks[role][here]] != other.picks[other_role][there],
            shifts=np.maximum.reduceat(np.abs(run.p[role][slots_here] - other.p[other_role][slots_there]), starts),
        )

    models: dict[Role, _Paired] = {role: paired(role, role) for role in run.p if role in other.p}
    # A cascade and a target alone have no model in common, but each has a final answer.
    models = models or {run.final: paired(run.final, other.final)}
    final = list(models.values())[-1]
    return found(
        unmatched=unmatched,
        models={role: each.drift() for role, each in models.items()},
        by_question=[
            _question_drift(run, other, here[at], there[at], final.at(at))
            for at in sorted(grouped(run.question[here]), key=len, reverse=True)[:MOST_QUESTIONS]
            if len(at)
        ],
    )


def _question_drift(run: Run, other: Run, here: Ints, there: Ints, paired: _Paired) -> QuestionDrift:
    """`here` and `there` are the labels of one question in each run."""
    (name, type), (now, before, changed, _) = run.questions[run.question[here[0]]], paired
    gains, flipped = now.correct - before.correct, []
    for at in sorted(np.flatnonzero(changed), key=gains.__getitem__):
        case = run.cases[now.request[at]]
        gold, new = (run.classes[index[at]][1] for index in (now.gold_class, now.picked_class))
        old = other.classes[before.picked_class[at]][1]
        flipped.append(Flip(line=case.line, id=case.id, state=case.state, gold=gold, before=old, now=new))
    return QuestionDrift(
        name=name,
        type=type,
        labels=len(here),
        wording_before=other.text(there),
        wording=run.text(here),
        accuracy_before=float(before.correct.mean()),
        accuracy=float(now.correct.mean()),
        drift=paired.drift(),
        fixed=int((gains > 0).sum()),
        broken=int((gains < 0).sum()),
        flipped=flipped,
    )


def _id(case: Case) -> str:
    """As CSV would hold it."""
    return str(int(case.id) if isinstance(case.id, float) and case.id.is_integer() else case.id)


def _has_ids(run: Run) -> bool:
    return len({_id(case) for case in run.cases if case.id is not None}) == len(run.cases)


def _names(run: Run, by_id: bool) -> list[Hashable]:
    """A request is known by its state. Equal states are told apart by their ids, or else by their order."""
    cases, seen = [], Counter[str]()
    for case in run.cases:
        seen[case.digest] += 1
        cases.append((case.digest, _id(case) if by_id else seen[case.digest]))
    labels = zip(run.request, run.question, run.gold, strict=True)
    return [(cases[request], run.questions[question], run.option(gold)) for request, question, gold in labels]


class Verdict(Record):
    worth_it: Worth
    text: str
    duo_less_k: Change
    duo_less_u: Change


def judge(run: Run, scores: Mapping[Role, LabelScores]) -> Verdict:
    over_k, over_u = scores["Duo"].minus(scores["K"]), scores["Duo"].minus(scores["U"])
    if len(run.cases) < FEWEST_REQUESTS:
        text = f"Too few labelled requests to tell: the test needs {FEWEST_REQUESTS}, and a few hundred are better."
        return Verdict(worth_it="unclear", text=text, duo_less_k=over_k, duo_less_u=over_u)
    if np.allclose(run.p["Duo"], run.p["K"], rtol=0, atol=1e-9):
        text = "No: Duo only repeats K. U has no share in the mix, or gives the same answers."
        return Verdict(worth_it="no", text=text, duo_less_k=over_k, duo_less_u=over_u)
    worth = _worth(over_k)
    sentences = [_OPENINGS[worth], in_words(over_k)]
    if _worth(over_u) == "no":
        sentences.append("U alone is better than Duo.")
    elif worth == "yes" and _worth(over_u) == "unclear":
        sentences.append("U alone may be as good as Duo.")
    if over_k.log_loss.sign and not over_k.accuracy.sign and not (run.origin and run.origin.calibrated):
        sentences.append("A change in log loss alone may vanish once K is calibrated; `duoscore calibrate` tests that.")
    return Verdict(worth_it=worth, text=" ".join(sentences), duo_less_k=over_k, duo_less_u=over_u)


def _worth(change: Change) -> Worth:
    gains = {change.accuracy.sign, -change.log_loss.sign} - {0}
    return "unclear" if not gains else "mixed" if len(gains) == 2 else "yes" if gains == {1} else "no"


def in_words(change: Change) -> str:
    accuracy = _clause(change.accuracy, f"{100 * abs(change.accuracy.value):.1f} points")
    return f"Accuracy is {accuracy}, and log loss is {_clause(change.log_loss, f'{abs(change.log_loss.value):.3f}')}."


def _clause(difference: Difference, size: str) -> str:
    if abs(difference.value) < 1e-9 or difference.p is None:
        return "the same" if difference.p is not None else "not tested"
    p = "p<0.001" if difference.p < 0.001 else f"p={difference.p:.3f}"
    return f"{size} {'higher' if difference.value > 0 else 'lower'} ({'' if difference.sign else 'within chance, '}{p})"
