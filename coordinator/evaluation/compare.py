"""Two runs over the same requests, label by label."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from ...protocol.answer_options import AnswerOptions
from ...protocol.replies import Record
from . import intervals
from .intervals import Estimate
from .metrics import Change, LabelScores
from .results import Role
from .run import Case, Run


class Drift(Record):
    """This run less the other. A label's shift is the largest change in the probability of any of its options."""

    change: Change
    answers_changed: Estimate
    mean_shift: float
    largest_shift: float


class Comparison(Record):
    """`unmatched` counts the labels of either run that the other lacks, or has with another state, options or gold."""

    file: str
    # The other run's.
    options: AnswerOptions
    labels: int
    unmatched: int
    models: dict[Role, Drift]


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
    unmatched = len(run.gold) + len(other.gold) - 2 * len(pairs)
    if not pairs:
        return Comparison(file=file, options=other.options, labels=0, unmatched=unmatched, models={})
    (here, there), (slots_here, slots_there) = np.array(pairs).T, np.array(slots).T
    counterpart = np.zeros(len(run.slot_class), np.int64)
    counterpart[slots_here] = slots_there
    starts = np.cumsum(run.sizes[here]) - run.sizes[here]

    def drift(role: Role, other_role: Role) -> Drift:
        shifts = np.maximum.reduceat(np.abs(run.p[role][slots_here] - other.p[other_role][slots_there]), starts)
        changed = counterpart[run.picks(role)[here]] != other.picks(other_role)[there]
        return Drift(
            change=LabelScores.of(run, role).at(here).less(LabelScores.of(other, other_role).at(there)),
            answers_changed=intervals.share(changed.astype(float), run.request[here]),
            mean_shift=float(shifts.mean()),
            largest_shift=float(shifts.max()),
        )

    models: dict[Role, Drift] = {role: drift(role, role) for role in run.p if role in other.p}
    # A cascade and a target alone have no model in common, but each has a final answer.
    models = models or {run.final: drift(run.final, other.final)}
    return Comparison(file=file, options=other.options, labels=len(pairs), unmatched=unmatched, models=models)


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
