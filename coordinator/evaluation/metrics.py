"""The five metrics, defined as scikit-learn defines them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy.special import gammaln, xlogy

from ...protocol.replies import Record
from . import intervals
from .intervals import Difference, Estimate
from .results import Role
from .run import Flags, Floats, Ints, Run

BINS = 10
_LEAST = np.finfo(float).eps
# Macro F1 leaves out blocks of requests, not single ones, so that its table stays small.
_MOST_BLOCKS, _FEWEST_BLOCKS, _MOST_CELLS = 256, 16, 2**21


class CalibrationError(Estimate):
    """Noise only ever adds to it, so in place of an interval stands what a perfectly calibrated model would show."""

    if_perfect: float


class Metrics(Record):
    accuracy: Estimate
    macro_f1: Estimate
    log_loss: Estimate
    brier: Estimate
    calibration_error: CalibrationError


class Change(Record):
    """One model's figures minus another's, on the same labels."""

    accuracy: Difference
    log_loss: Difference
    brier: Difference


@dataclass(frozen=True)
class LabelScores:
    """How one model did on each label, `[labels]`. `confidence` is the probability of the option that it picked."""

    request: Ints
    gold_class: Ints
    picked_class: Ints
    correct: Floats
    confidence: Floats
    log_loss: Floats
    brier: Floats

    @classmethod
    def of(cls, run: Run, role: Role) -> Self:
        p, picks = run.p[role], run.picks[role]
        misses = p.copy()
        misses[run.gold] -= 1
        return cls(
            request=run.request,
            gold_class=run.slot_class[run.gold],
            picked_class=run.slot_class[picks],
            correct=(picks == run.gold).astype(float),
            confidence=p[picks],
            log_loss=-np.log(p[run.gold].clip(_LEAST, 1)) + 0.0,
            # Of two options only one counts, which makes a noul's score the usual (p - y)².
            brier=np.add.reduceat(misses**2, run.starts) / np.where(run.sizes == 2, 2, 1),
        )

    def at(self, labels: Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[labels] for field in fields(self)))

    def where(self, chosen: Flags, other: Self) -> Self:
        """These scores on the chosen labels, and the other model's on the rest."""
        names = (field.name for field in fields(self))
        return type(self)(*(np.where(chosen, getattr(self, name), getattr(other, name)) for name in names))

    def bins(self) -> Ints:
        return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], self.confidence)

    def metrics(self) -> Metrics:
        return Metrics(
            accuracy=intervals.share(self.correct, self.request),
            macro_f1=self._macro_f1(),
            log_loss=intervals.mean(self.log_loss, self.request),
            brier=intervals.mean(self.brier, self.request, most=2),
            calibration_error=self._calibration_error(),
        )

    def minus(self, other: "LabelScores") -> Change:
        return Change(
            accuracy=intervals.difference(self.correct - other.correct, self.request),
            log_loss=intervals.difference(self.log_loss - other.log_loss, self.request),
            brier=intervals.difference(self.brier - other.brier, self.request),
        )

    def _blocks(self, width: int) -> Ints:
        count = min(_MOST_BLOCKS, max(_FEWEST_BLOCKS, _MOST_CELLS // width))
        return np.unique(self.request, return_inverse=True)[1] % count

    def _macro_f1(self) -> Estimate:
        """The mean over the options that are ever right or picked. Each question's options are classes of their own."""
        classes, numbers = np.unique([self.gold_class, self.picked_class], return_inverse=True)
        (gold, picked), width = numbers.reshape(2, -1), len(classes)
        blocks = self._blocks(width)
        hits = intervals.sums(blocks, gold, width, self.correct)
        seen = intervals.sums(blocks, gold, width) + intervals.sums(blocks, picked, width)

        def macro_f1(table: Floats) -> Floats:
            hits, seen = np.split(table, 2, axis=-1)
            return (2 * hits / np.maximum(seen, 1)).sum(axis=-1) / (seen > 0).sum(axis=-1)

        return intervals.jackknife(macro_f1, np.hstack([hits, seen]))

    def _calibration_error(self) -> CalibrationError:
        """The gap between confidence and accuracy in bins of equal width, weighted by their sizes."""
        _, bins, n = np.unique(self.bins(), return_inverse=True, return_counts=True)
        gaps = np.abs(np.bincount(bins, self.correct - self.confidence))
        # De Moivre's mean absolute deviation of a binomial, at each bin's mean confidence.
        p = (np.bincount(bins, self.confidence) / n).clip(0, 1)
        k = np.minimum(np.floor(n * p) + 1, n)
        ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
        by_chance = 2 * k * np.exp(ways + xlogy(k, p) + xlogy(n - k + 1, 1 - p))
        return CalibrationError(value=float(gaps.sum() / n.sum()), if_perfect=float(by_chance.sum() / n.sum()))
