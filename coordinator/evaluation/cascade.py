"""What a cascade would have answered and cost, worked out from a run in which both models answered everything."""

import numpy as np

from ...protocol import answers
from ...protocol.replies import Record
from . import intervals
from .intervals import Difference, Estimate
from .run import TYPES, Flags, Floats, Run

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
        self._run = run
        self._k, self._u = ((run.picks(role) == run.gold).astype(float) for role in ("K", "U"))
        self.sureness = _sureness(run)

    def at(self, threshold: float) -> Point:
        return self.point(self.sureness < threshold, threshold)

    def point(self, escalated: Flags, threshold: float | None) -> Point:
        run, costs = self._run, self._run.costs
        correct = np.where(escalated, self._k, self._u)
        alone = costs.k_state.sum() + costs.k_question.sum()
        # K reads a state once if any of its questions escalates.
        spent = costs.u.sum() + costs.k_state[np.unique(run.request[escalated])].sum()
        return Point(
            threshold=threshold,
            escalated=float(escalated.mean()),
            cost=float((spent + costs.k_question[escalated].sum()) / alone) if alone else None,
            accuracy=intervals.share(correct, run.request),
            accuracy_less_k=intervals.difference(correct - self._k, run.request),
        )

    def curve(self, steps: int = 20) -> list[Point]:
        """From U alone to K on everything, in even steps of the share that escalates."""
        inner = np.quantile(self.sureness, np.arange(1, steps) / steps).round(4)
        points = [self.at(float(threshold)) for threshold in (0, *inner, _ALWAYS)]
        return list({point.escalated: point for point in reversed(points)}.values())[::-1]

    def lowest_threshold(self, labels: Flags, tolerance: float) -> float:
        """That from which on every threshold loses at most `tolerance` of K's accuracy on these labels.

        The first that happens to be good enough would mostly be a lucky dip.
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
        confidence = answers.entropy_confidence if run.entropic else usual
        for label in np.flatnonzero((run.types == TYPES.index(type)) & (run.sizes > 1)):
            sure[label] = confidence(p[run.starts[label] :][: run.sizes[label]].tolist())
    return sure
