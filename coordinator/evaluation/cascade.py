"""What a cascade would have answered and cost, worked out from a run in which both models answered everything."""

import copy
from typing import Self

import numpy as np

from ...protocol import answers
from ...protocol.replies import Record
from . import intervals
from .intervals import Difference, Estimate
from .run import TYPES, Flags, Floats, Ints, Run

# Above every confidence.
_ALWAYS = 1.01


class Point(Record):
    """`escalated` is a share of the labels. `cost` is device time as a multiple of K's alone, where it is known.

    `threshold` is null for held-out figures, where each fold has its own.
    """

    threshold: float | None
    escalated: float
    cost: float | None
    accuracy: Estimate
    accuracy_less_k: Difference


class Cascade:
    def __init__(self, run: Run) -> None:
        self._request, self._costs = run.request, run.costs
        self._k, self._u = ((run.picks[role] == run.gold).astype(float) for role in ("K", "U"))
        self.sureness = _sureness(run)

    def among(self, labels: Ints) -> Self:
        """The cascade on some of the labels. It has no cost, since a request's questions share that of its state."""
        part = copy.copy(self)
        part._request, part._k, part._u = self._request[labels], self._k[labels], self._u[labels]
        part.sureness, part._costs = self.sureness[labels], None
        return part

    def at(self, threshold: float) -> Point:
        return self.point(self.sureness < threshold, threshold)

    def point(self, escalated: Flags, threshold: float | None) -> Point:
        correct = np.where(escalated, self._k, self._u)
        return Point(
            threshold=threshold,
            escalated=float(escalated.mean()),
            cost=self._cost(escalated),
            accuracy=intervals.share(correct, self._request),
            accuracy_less_k=intervals.difference(correct - self._k, self._request),
        )

    def _cost(self, escalated: Flags) -> float | None:
        if not (costs := self._costs) or not (alone := costs.k_state.sum() + costs.k_question.sum()):
            return None
        # K reads a state once if any of its questions escalates.
        spent = costs.u.sum() + costs.k_state[np.unique(self._request[escalated])].sum()
        return float((spent + costs.k_question[escalated].sum()) / alone)

    def curve(self, steps: int = 20) -> list[Point]:
        """From U alone to K on everything, in even steps of the share that escalates."""
        inner = np.quantile(self.sureness, np.arange(1, steps) / steps).round(4)
        points = [self.at(float(threshold)) for threshold in (0, *inner, _ALWAYS)]
        return list({point.escalated: point for point in reversed(points)}.values())[::-1]

    def lowest_threshold(self, labels: Flags, tolerance: float) -> float:
        """The lowest threshold at and above which accuracy on these labels drops by at most `tolerance` from K's.

        A lower threshold that happens to be good enough would mostly owe that to chance.
        """
        levels, level = np.unique(self.sureness[labels], return_inverse=True)
        # `lost[i]`: the right answers given up by keeping U's answers at level i and above.
        lost = np.bincount(level, (self._k - self._u)[labels])[::-1].cumsum()[::-1]
        if not len(too_low := np.flatnonzero(lost > tolerance * labels.sum())):
            return 0.0
        return float(levels[too_low[-1] :][:2].mean()) if too_low[-1] + 1 < len(levels) else _ALWAYS


def _sureness(run: Run) -> Floats:
    """`[labels]`: `answers.sureness` of U's answers."""
    p = run.p["U"]
    sure = np.where(run.sizes > 1, np.abs(2 * p[run.starts] - 1), 1.0)
    for type, usual in (("choice", answers.choice_confidence), ("score", answers.score_confidence)):
        confidence = run.confidence or usual
        for label in np.flatnonzero((run.types == TYPES.index(type)) & (run.sizes > 1)):
            sure[label] = confidence(p[run.starts[label] :][: run.sizes[label]].tolist())
    return sure
