"""Everything that `duoscore eval` finds, as the record that `--json` writes."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ...protocol.answer_options import AnswerOptions
from ...protocol.answers import THRESHOLD
from ...protocol.provenance import ModelProvenance
from ...protocol.question_fit import QuestionType
from ...protocol.replies import Record
from ..runs.store import Warned
from . import intervals
from .cascade import Cascade, Point
from .compare import Comparison, Verdict, judge
from .intervals import Estimate
from .metrics import LabelScores, Metrics
from .questions import Details, commonest_class, details
from .results import Problem, Role
from .run import MOST_QUESTIONS, TYPES, Flags, Ints, Run


class Group(Record):
    """`baseline` is the accuracy of always giving each question its commonest gold."""

    name: str
    type: QuestionType | None
    requests: int
    labels: int
    baseline: float
    models: dict[Role, Metrics]


class QuestionGroup(Group):
    """`wordings` is over 1 if rows asked different things under this id. Otherwise `wording` is the question."""

    commonest: str
    wordings: int
    wording: dict[str, Any] | None
    details: dict[Role, Details]


class CascadeFigures(Record):
    """`current` is at the calibration's threshold, or else at the default one."""

    current: Point
    curve: list[Point]


class Evaluation(Record):
    version: Literal[2] = 2
    models: dict[Role, ModelProvenance]
    calibrated: bool | None
    options: AnswerOptions
    unlabelled: int
    problems: list[Problem]
    warned: Warned
    overall: Group
    by_type: list[Group]
    questions: int
    by_question: list[QuestionGroup]
    second_model: Verdict | None
    cascade: CascadeFigures | None
    # Where the replies are a cascade's own: the share of the labels that K answered.
    escalated: float | None
    flips: dict[Role, Estimate]
    against: Comparison | None


def evaluate(run: Run, against: Comparison | None = None) -> Evaluation:
    scores = scores_of(run)
    origin = run.origin
    named: dict[Role, ModelProvenance | None] = {"K": origin.K, "U": origin.U} if origin else {}
    tried: dict[Role, Flags] = {role: ~np.isnan(flipped) for role, flipped in run.flipped.items()}
    return Evaluation(
        models={role: model for role, model in named.items() if model},
        calibrated=origin.calibrated if origin else None,
        options=run.options,
        unlabelled=run.omissions.unlabelled,
        problems=problems_of(run),
        warned=run.warned,
        overall=overall(run, scores),
        by_type=by_type(run, scores),
        questions=len(run.questions),
        by_question=[by_question(run, scores, index) for index in listed_questions(run)],
        second_model=judge(run, scores) if run.paired else None,
        cascade=cascade_figures(run, Cascade(run)) if run.paired else None,
        escalated=None if run.escalated is None else float(run.escalated.mean()),
        flips={role: intervals.share(run.flipped[role][at], run.request[at]) for role, at in tried.items() if at.any()},
        against=against,
    )


def scores_of(run: Run) -> dict[Role, LabelScores]:
    return {role: LabelScores.of(run, role) for role in run.p}


def problems_of(run: Run) -> list[Problem]:
    return sorted(run.omissions.problems, key=lambda problem: problem.line)


def overall(run: Run, scores: Mapping[Role, LabelScores]) -> Group:
    return _group(run, scores, np.arange(len(run.gold)), "all", None)


def by_type(run: Run, scores: Mapping[Role, LabelScores]) -> list[Group]:
    present = np.unique(run.types).tolist()
    return [_group(run, scores, np.flatnonzero(run.types == index), TYPES[index], TYPES[index]) for index in present]


def listed_questions(run: Run, most: int = MOST_QUESTIONS) -> list[int]:
    """The indices of the questions with the most labels, in the order in which they were first asked."""
    return sorted(np.argsort(-np.bincount(run.question), kind="stable")[:most].tolist())


def by_question(run: Run, scores: Mapping[Role, LabelScores], index: int) -> QuestionGroup:
    labels = run.members[index]
    own: dict[Role, LabelScores] = {role: each.at(labels) for role, each in scores.items()}
    return QuestionGroup(
        **dict(_group(run, scores, labels, *run.questions[index])),
        commonest=run.classes[commonest_class(own[run.final])][1],
        wordings=len(np.unique(run.wording[labels])),
        wording=run.text(labels),
        details={role: details(run, role, labels, each) for role, each in own.items()},
    )


def _group(run: Run, scores: Mapping[Role, LabelScores], labels: Ints, name: str, type: QuestionType | None) -> Group:
    commonest: dict[int, int] = {}
    for gold, count in zip(*np.unique(run.slot_class[run.gold[labels]], return_counts=True), strict=True):
        question = run.classes[gold][0]
        commonest[question] = max(commonest.get(question, 0), int(count))
    return Group(
        name=name,
        type=type,
        requests=len(np.unique(run.request[labels])),
        labels=len(labels),
        baseline=sum(commonest.values()) / len(labels),
        models={role: each.at(labels).metrics() for role, each in scores.items()},
    )


def cascade_figures(run: Run, cascade: Cascade) -> CascadeFigures:
    threshold = run.origin.threshold if run.origin else None
    current = cascade.at(THRESHOLD if threshold is None else threshold)
    return CascadeFigures(current=current, curve=cascade.curve())
