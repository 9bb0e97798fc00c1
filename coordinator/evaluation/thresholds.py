"""Operating points: the probability from which a question's answers are right often enough to accept."""

import math

import numpy as np
from scipy.special import betaincinv

from ...protocol.question_fit import Side
from ...protocol.replies import Record
from . import intervals
from .intervals import Estimate
from .metrics import LabelScores
from .run import Flags, Floats, Ints, Run

# The bound is the lower end of a 95% interval.
_RISK = 0.025


class Accepted(Record):
    """`coverage` is the share of a question's labels that are accepted, and `precision` the share of those right."""

    answers: int
    coverage: float
    precision: Estimate | None

    @classmethod
    def of(cls, marks: LabelScores, accepted: Flags) -> "Accepted":
        precision = intervals.share(marks.correct[accepted], marks.request[accepted]) if accepted.any() else None
        return cls(answers=int(accepted.sum()), coverage=float(accepted.mean()), precision=precision)


class OperatingPoint(Record):
    """`threshold` is null where the labels cannot support the precision.

    `answers` counts the independent answers on this side, and `best_bound` is the highest precision that they support.
    """

    threshold: float | None
    held_out: Accepted
    answers: int
    best_bound: float


def operating_points(
    run: Run, labels: Ints, marks: LabelScores, fold: Ints, precision: float
) -> dict[Side, OperatingPoint]:
    """For the labels of one question. `marks` and `fold` are `[labels]`, and `marks` must be of held-out answers.

    The answers that a calibration was fitted on look better than new ones will, so their threshold would be too low.
    """
    # A repeated row tells nothing new, so only the first counts toward the bound.
    firsts = np.unique([run.states[marks.request], run.wording[labels]], axis=1, return_index=True)[1]
    counted = np.isin(np.arange(len(labels)), firsts)
    points: dict[Side, OperatingPoint] = {}
    for side, given in run.sides(labels, marks.picked_class).items():
        sample = counted & given
        threshold, best = lowest_threshold(marks.confidence[sample], marks.correct[sample], precision)
        accepted = np.zeros(len(labels), bool)
        for held in (fold == each for each in np.unique(fold) if threshold is not None):
            own, _ = lowest_threshold(marks.confidence[sample & ~held], marks.correct[sample & ~held], precision)
            if own is not None:
                accepted |= held & given & (marks.confidence >= own)
        points[side] = OperatingPoint(
            threshold=threshold, held_out=Accepted.of(marks, accepted), answers=int(sample.sum()), best_bound=best
        )
    return points


def lowest_threshold(confidence: Floats, correct: Floats, precision: float) -> tuple[float | None, float]:
    """The lowest threshold whose Clopper-Pearson lower bound reaches `precision`, and the best bound of any."""
    levels, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    accepted, right = counts.cumsum(), np.bincount(level, correct).cumsum()
    bounds = np.where(right > 0, betaincinv(np.maximum(right, 1), accepted - right + 1, _RISK), 0)
    reaching = np.flatnonzero(bounds >= precision)
    # Halfway to the next answer, so that rounding moves none across.
    threshold = float(-levels[reaching[-1] :][:2].mean()) if len(reaching) else None
    return threshold and min(threshold, 1.0), float(bounds.max(initial=0))


def fewest_answers(precision: float) -> int:
    """How many answers support this precision if every one is right."""
    return math.ceil(math.log(_RISK) / math.log(precision))
