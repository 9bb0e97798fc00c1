"""Fitting a calibration, and measuring its gain on requests that the fit has not seen."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy.optimize import minimize_scalar

from ...protocol.calibration import Calibration, Tempered
from ...protocol.errors import StartupError
from ...protocol.provenance import ModelProvenance, Provenance
from ...protocol.question_fit import Answerer, QuestionFit, QuestionType, Scaling
from ...protocol.replies import Record
from ..runs.store import Warned
from . import summary
from .cascade import Cascade, Point
from .compare import Verdict, judge
from .metrics import Change, LabelScores
from .origins import for_calibration
from .results import Problem, Role
from .run import TYPES, Flags, Floats, Ints, Run, Wording
from .scaling import question_scalings, type_temperature
from .summary import Group, QuestionGroup
from .thresholds import OperatingPoint, Targets, operating_points

FOLDS = 5
_FEWEST_STATES = _FEWEST_LABELS = 10


class QuestionGain(Record):
    before: QuestionGroup
    after: QuestionGroup
    # Why the question has no fit of its own, and so no thresholds.
    unfitted: str | None
    operating_points: dict[Answerer, dict[str, OperatingPoint]]


class Gain(Record):
    """All figures after calibration are held out. `calibration` itself is then fitted on every request."""

    version: Literal[2] = 2
    calibration: Calibration
    folds: int = FOLDS
    unlabelled: int
    problems: list[Problem]
    warned: Warned
    # All labels, then each type's.
    before: list[Group]
    after: list[Group]
    by_question: list[QuestionGain]
    after_less_before: dict[Role, Change]
    second_model: Verdict | None
    cascade: Point | None


def calibrate(
    run: Run, origin: Provenance, tolerance: float, targets: Targets | None = None, match_by_id: bool = False
) -> Gain:
    if targets and not targets.precision and TYPES.index("noul") not in run.types:
        raise StartupError("--recall is for nouls, and no noul has a label; for other questions, pass --precision")
    fold_of = _folds(run)
    digests, unfitted = _sort_questions(run, match_by_id)
    p: dict[Role, Floats] = {role: np.empty_like(values) for role, values in run.p.items()}
    escalated = np.zeros(len(run.gold), bool)
    for fold in range(FOLDS):
        held = fold_of == fold
        calibration, applied, cascade = _fit(run, origin, ~held, digests, tolerance)
        slots = np.repeat(held, run.sizes)
        for role in p:
            p[role][slots] = applied.p[role][slots]
        if cascade and calibration.threshold is not None:
            escalated[held] = cascade.sureness[held] < calibration.threshold
    calibration, applied, _ = _fit(run, origin, np.ones(len(run.gold), bool), digests, tolerance)
    held_out = replace(applied, p=p)
    before, after = summary.scores_of(run), summary.scores_of(held_out)
    answerers: dict[Answerer, LabelScores] = {role: scores for role, scores in after.items()}
    if run.paired:
        answerers["cascade"] = after["K"].where(escalated, after["U"])
    fits, by_question = dict(calibration.questions), []
    for index in summary.listed_questions(run):
        name, labels = run.questions[index][0], run.members[index]
        points: dict[Answerer, dict[str, OperatingPoint]] = {}
        if targets and name in fits:
            for answerer, scores in answerers.items():
                points[answerer] = operating_points(run, labels, scores.at(labels), fold_of[labels], targets)
            accept = {
                answerer: {option: point.threshold for option, point in each.items() if point.threshold is not None}
                for answerer, each in points.items()
            }
            fits[name] = fits[name].model_copy(update={"accept": accept})
        by_question.append(
            QuestionGain(
                before=summary.by_question(run, before, index),
                after=summary.by_question(held_out, after, index),
                unfitted=None if name in fits else unfitted.get(index, "a model gave all its labels probability 0"),
                operating_points=points,
            )
        )
    return Gain(
        calibration=calibration.model_copy(update={**vars(targets or Targets()), "questions": fits}),
        by_question=by_question,
        unlabelled=run.omissions.unlabelled,
        problems=summary.problems_of(run),
        warned=run.warned,
        before=[summary.overall(run, before), *summary.by_type(run, before)],
        after=[summary.overall(run, after), *summary.by_type(run, after)],
        after_less_before={role: after[role].minus(before[role]) for role in p},
        second_model=judge(held_out, after) if run.paired else None,
        cascade=Cascade(held_out).point(escalated, None) if run.paired else None,
    )


def _folds(run: Run) -> Ints:
    """`[labels]`. Requests with equal states share a fold, so that none is tested on what its twin has taught."""
    if (states := int(run.states.max()) + 1) < _FEWEST_STATES:
        raise StartupError(
            f"calibrating needs {_FEWEST_STATES} labelled requests with different states, not {states}; "
            "a few hundred are better"
        )
    # A shuffle, since files are often sorted or interleaved by label.
    return (np.random.RandomState(0).permutation(states) % FOLDS)[run.states][run.request]


def _sort_questions(run: Run, match_by_id: bool) -> tuple[dict[int, str | None], dict[int, str]]:
    """By index in `run.questions`: the digest of each question that gets its own fit, and why each other does not."""
    by_name: defaultdict[str, list[Wording]] = defaultdict(list)
    for wording in run.wordings:
        by_name[run.questions[wording.question][0]].append(wording)
    digests, unfitted = {}, {}
    for index in summary.listed_questions(run):
        first, *others = wordings = by_name[run.questions[index][0]]
        if len(run.members[index]) < _FEWEST_LABELS:
            unfitted[index] = f"it has fewer than {_FEWEST_LABELS} labels"
        elif any((each.question, set(each.options)) != (first.question, set(first.options)) for each in others):
            unfitted[index] = "rows give this id different options; give each question an id of its own"
        elif len(first.options) == 1:
            unfitted[index] = "it has only one option"
        elif first.digest and not others:
            digests[index] = first.digest
        elif match_by_id:
            digests[index] = None
        elif all(each.digest for each in wordings):
            unfitted[index] = "its wording differs from row to row; to fit it all the same, pass --match-by-id"
        else:
            unfitted[index] = "these results do not record its wording; use the requests, or pass --match-by-id"
    return digests, unfitted


def _fit(
    run: Run, origin: Provenance, labels: Flags, digests: dict[int, str | None], tolerance: float
) -> tuple[Calibration, Run, Cascade | None]:
    """The calibration that these labels give, without thresholds, and the whole run and its cascade under it."""
    has_own_fit = np.isin(run.question, list(digests))
    scalings: dict[Role, dict[int, Scaling]] = {"K": {}, "U": {}}

    def tempered(model: ModelProvenance, role: Role) -> Tempered:
        temperatures: dict[QuestionType, float] = {}
        # No temperature changes a probability of zero, or a question with one option.
        usable = labels & (run.p[role][run.gold] > 0) & (run.sizes > 1)
        for index, type in enumerate(TYPES):
            if (of_type := usable & (run.types == index)).any():
                temperatures[type] = type_temperature(run, role, of_type)
            if (own := of_type & has_own_fit).any():
                scalings[role] |= question_scalings(run, role, own)
        return Tempered(**model.model_dump(), temperatures=temperatures)

    target, scorer, fits = tempered(origin.K, "K"), origin.U and tempered(origin.U, "U"), {}
    for index, scaling in sorted(scalings["K"].items()):
        name, type = run.questions[index]
        text = run.texts.get(digests[index] or "")
        fits[name] = QuestionFit(type=type, digest=digests[index], wording=text, K=scaling, U=scalings["U"].get(index))
    others: dict[str, str | None] = {}
    for wording in run.wordings:
        if (name := run.questions[wording.question][0]) not in fits:
            others[name] = wording.digest if others.get(name, wording.digest) == wording.digest else None
    options, unchecked = for_calibration(run.options, origin)
    calibration = Calibration(
        K=target,
        U=scorer,
        options=options,
        unchecked=unchecked,
        state_columns=origin.state_columns,
        state_keys=origin.state_keys,
        questions=fits,
        tempered=others,
    )
    applied = run.calibrated(calibration)
    if not run.paired:
        return calibration, applied, None
    k, u = (applied.p[role][run.gold[labels]] for role in ("K", "U"))
    best: Any = minimize_scalar(lambda weight: -np.log(weight * k + (1 - weight) * u + 1e-300).sum(), bounds=(0, 1))
    weight = best.x
    cascade = Cascade(applied)
    update = {"weight": round(weight, 4), "threshold": cascade.lowest_threshold(labels, tolerance)}
    calibration = calibration.model_copy(update=update)
    return calibration, run.calibrated(calibration), cascade
