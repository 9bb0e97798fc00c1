"""For each option of a question, the probability from which that answer is safe to accept without a person."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, pdtr
from scipy.stats import nbinom

from ...protocol.replies import Record
from . import intervals
from .fixed_sequence import fewest_trials, last_passing
from .intervals import Estimate
from .metrics import LabelScores
from .run import Flags, Floats, Ints, Run

# The chance that a threshold misses its target on new rows.
RISK = 0.05


@dataclass(frozen=True)
class Targets:
    """`recall` is that of a noul's yes, so it limits which noes are accepted."""

    precision: float | None = None
    recall: float | None = None


class Accepted(Record):
    """`coverage` is the share of a question's labels that are accepted, and `precision` the share of those right."""

    answers: int
    coverage: float
    precision: Estimate | None
    # For a noul's no: the share of the true yeses that are not among the accepted noes.
    recall: Estimate | None = None

    @classmethod
    def of(cls, scores: LabelScores, accepted: Flags, yeses: Flags | None = None) -> "Accepted":
        def share(hits: Floats, among: Flags | None) -> Estimate | None:
            return intervals.share(hits[among], scores.request[among]) if among is not None and among.any() else None

        return cls(
            answers=int(accepted.sum()),
            coverage=float(accepted.mean()),
            precision=share(scores.correct, accepted),
            recall=share((~accepted).astype(float), yeses),
        )


class OperatingPoint(Record):
    """One option's threshold, which is null where the labels cannot support the targets."""

    threshold: float | None
    held_out: Accepted
    # How often the option was the answer, counting a repeated row once.
    answers: int
    # How many more such answers, and rows labelled yes, the targets need even if no answer is wrong.
    missing_answers: int
    missing_yeses: int


def true_yeses(run: Run, labels: Ints, option: int) -> Flags | None:
    """`[labels]`: those labelled yes, if `option` (an index in `run.classes`) is a noul's no."""
    question, name = run.classes[option]
    is_no = (run.questions[question][1], name) == ("noul", "false")
    return run.gold[labels] == run.starts[labels] if is_no else None


def operating_points(
    run: Run, labels: Ints, scores: LabelScores, fold: Ints, targets: Targets
) -> dict[str, OperatingPoint]:
    """For the labels of one question. `scores` and `fold` are `[labels]`, and `scores` must be of held-out answers.

    The answers that a calibration was fitted on look better than new ones will, so their threshold would be too low.
    """
    # A repeated row tells nothing new, so only the first counts in a test.
    firsts = np.unique([run.states[scores.request], run.wording[labels]], axis=1, return_index=True)[1]
    counted = np.isin(np.arange(len(labels)), firsts)

    def point(given: Flags, yeses: Flags | None, own: Targets) -> OperatingPoint:
        def count_yeses(among: Flags) -> int:
            return 0 if yeses is None else int((among & yeses).sum())

        def fitted(among: Flags) -> float | None:
            sample = among & given
            return lowest_threshold(scores.confidence[sample], scores.correct[sample], own, count_yeses(among))

        threshold, accepted, answers = fitted(counted), np.zeros(len(labels), bool), int((counted & given).sum())
        for held in (fold == each for each in np.unique(fold) if threshold is not None):
            if (from_others := fitted(counted & ~held)) is not None:
                accepted |= held & given & (scores.confidence >= from_others)
        return OperatingPoint(
            threshold=threshold,
            held_out=Accepted.of(scores, accepted, yeses),
            answers=answers,
            missing_answers=_missing(own.precision, answers),
            missing_yeses=_missing(own.recall, count_yeses(counted)),
        )

    points = {}
    for option in run.slot_class[run.slots(labels[0])].tolist():
        yeses = true_yeses(run, labels, option)
        own = Targets(targets.precision) if yeses is None else targets
        if own.precision or own.recall:
            points[run.answer_name(option)] = point(scores.picked_class == option, yeses, own)
    return points


def lowest_threshold(confidence: Floats, correct: Floats, targets: Targets, yeses: int = 0) -> float | None:
    """The last threshold of the fixed sequence that passes the binomial test of each target.

    `confidence` and `correct` are of the answers that give one option. `yeses` counts all the rows labelled yes.
    """
    levels, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    accepted, wrong = counts.cumsum(), np.bincount(level, 1 - correct).cumsum().astype(int)
    steps, p_values = np.arange(len(levels)), np.zeros(len(levels))
    if targets.precision:
        steps = _steps(-levels, counts, 1 - targets.precision)
        p_values = bdtr(wrong, accepted, 1 - targets.precision)
    if targets.recall:
        p_values = np.maximum(p_values, bdtr(wrong, yeses, 1 - targets.recall))
    if (last := last_passing(p_values[steps], RISK)) is None:
        return None
    # Halfway to the next answer, so that rounding moves none across.
    return min(1.0, float(-levels[steps[last] :][:2].mean()))


def _steps(confidences: Floats, counts: Ints, error_rate: float) -> Ints:
    """The thresholds to test for a precision, as indices in the falling `confidences`. No label has a say in them.

    Step k accepts just enough answers to pass with k errors. The walk would often end at step 0 through one unlucky
    error, so it starts at the first step that the confidences give a 95% chance of passing, or else at the likeliest.
    """
    accepted, errors = counts.cumsum(), np.arange(int(counts.sum() * error_rate) + 1)
    needed = errors + 1 + nbinom.isf(RISK, errors + 1, error_rate)
    if not len(steps := np.searchsorted(accepted, needed[needed <= counts.sum()])):
        return steps
    # However sure an answer is, the labels behind its confidence cannot show that it is never wrong.
    expected = (counts * np.maximum(1 - confidences, error_rate / 5)).cumsum()[steps]
    start = np.minimum(pdtr(errors[: len(steps)], expected), 0.95).argmax()
    return np.append(steps[start:], len(confidences) - 1)


def _missing(target: float | None, present: int) -> int:
    return max(0, fewest_trials(target, RISK) - present) if target else 0
