"""The statistics of the guarantee: the thresholds that a sample certifies, and the size of sample that saves most.

A question is tested on one or two *sides*. A choice or a score has one: all of the cheap stage's answers. A noul has
two: the cheap stage's noes, each of which may lose one of the reference's yeses, and the other way round.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from ..evaluation.fixed_sequence import last_passing

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]

# In place of an option's index.
UNASKED, FAILED = -2, -1
# The part of a side's risk that goes to bounding its number of rows, where that is unknown.
_COUNT_RISK = 0.2
# The shares of the unanswered rows that a sample may take.
RATES = np.geomspace(1e-4, 0.5, 160)
# How many random rows a forecast usually needs.
FEWEST_RANDOM = 256
# A forecast is the mean of three scenarios, each with a quantile of the sample's luck and a factor on the error rate.
# They lean to the bad side, since a sample that is too small costs far more than one that is too large.
_LUCK, _ERROR_FACTORS = np.array([[0.03], [0.5], [0.5]]), np.array([[2], [1.3], [1]])


class Guesses(NamedTuple):
    """The cheap stage's answers to one question. A row that it could not answer has the margin `-inf`."""

    top: Ints
    # log(highest probability / second highest)
    margin: Floats

    @classmethod
    def of(cls, p: Floats) -> "Guesses":
        """`p`: `[rows, options]`."""
        second, first = np.log(np.maximum(np.partition(p, -2)[:, -2:], 1e-37)).T
        return cls(p.argmax(1), np.where(np.isnan(first), -np.inf, first - second))

    def sides(self, is_noul: bool) -> list[Flags]:
        """For a noul, side `i` holds the guesses that can lose the reference's answer `i`."""
        usable = self.margin > -np.inf
        return [usable & (self.top != 0), usable & (self.top != 1)] if is_noul else [usable]

    def above(self, thresholds: Sequence[float]) -> Flags:
        """The rows whose margin is over the threshold of their side."""
        sides = self.sides(is_noul=len(thresholds) == 2)
        return np.any([side & (self.margin > limit) for side, limit in zip(sides, thresholds, strict=True)], axis=0)


def certify(guesses: Guesses, answers: Ints, before: Ints, is_noul: bool, agreement: float, risk: float) -> list[float]:
    """A threshold for each side, such that the question misses `agreement` with a chance of at most `risk`.

    `before` has the reference's answer to each row of the file, from before the sample was drawn. `guesses` and
    `answers` are those of the sample, which is uniform among the rows that were `UNASKED`.
    """
    population, drawn, sides = int((before == UNASKED).sum()), len(answers), guesses.sides(is_noul)
    thresholds, risk = [], risk / len(sides)
    is_counted = is_noul or FAILED in before or FAILED in answers
    for option, side in enumerate(sides):
        # The rows that the agreement is a share of: those with this answer to a noul, or else all that do not fail.
        rows, side_risk = len(before), risk
        if is_counted:
            known, seen = (int((given == option if is_noul else given >= 0).sum()) for given in (before, answers))
            rows, side_risk = known + _fewest(seen, drawn, population, risk * _COUNT_RISK), risk * (1 - _COUNT_RISK)
        budget = int((1 - agreement) * rows)
        errors = np.sort(guesses.margin[side & (guesses.top != answers)])[::-1]
        # The walk lowers the threshold through the stage's margins, and its p-value changes only at a sampled error.
        # Sampled rows keep the reference's answer. So a threshold with k sampled errors breaks the budget only if at
        # most k of the stage's surest `budget + 1 + k` errors were drawn: a hypergeometric tail.
        p_values = np.zeros(len(errors) + 1)
        if budget < population - drawn:
            p_values = stats.nhypergeom.pmf(np.arange(len(p_values)), population, drawn, budget + 1).cumsum()
        allowed = last_passing(p_values, side_risk)
        thresholds.append(np.inf if allowed is None else float(np.append(errors, -np.inf)[allowed]))
    return thresholds


def _fewest(seen: int, drawn: int, population: int, risk: float) -> int:
    """A lower confidence bound on how many rows of the population are of a kind that the sample holds `seen` of."""
    if not seen:
        return 0
    # At index i: the chance of drawing `seen` or more of `seen + i` such rows.
    undrawn = population - drawn
    p_values = stats.nhypergeom.pmf(np.arange(seen * undrawn // drawn), population, undrawn, seen).cumsum()
    return seen + int((p_values <= risk).sum())


class Trial(NamedTuple):
    """Guesses for rows that the stage had not learned from, and the reference's answers to them."""

    guesses: Guesses
    answers: Ints


def forecast(
    pool: Guesses, trials: Sequence[Trial], known: Ints, is_noul: bool, agreement: float, risk: float
) -> tuple[Floats, Floats]:
    """For each of the `RATES`: the rows that the stage is expected to answer, and its thresholds `[sides, rates]`.

    `pool` is uniform among the rows that are `UNASKED` in `known`. The first of the `trials` is of random rows, and
    any other is the latest. A forecast only steers the run: a wrong one costs time, never the guarantee.
    """
    scale, sides = (known == UNASKED).sum() / len(pool.top), pool.sides(is_noul)
    kept, thresholds, risk = np.zeros(len(RATES)), [], risk / len(sides)
    for option, side in enumerate(sides):
        margins = np.sort(pool.margin[side])[::-1]
        errors = scale * _error_rates(margins, trials, is_noul, option).cumsum()
        rows = len(known)
        if is_noul:
            unasked = scale * (pool.top == option).sum()
            shortfall = -special.ndtri(risk * _COUNT_RISK) * np.sqrt(unasked * (1 - RATES) / RATES)
            rows = (known == option).sum() + np.maximum(unasked - shortfall, 0)
        budget = np.floor((1 - agreement) * rows)
        # The test of `certify`, were each row drawn independently. The walk stops at this sampled error, from 1.
        stop = stats.nbinom.ppf(risk * (1 - _COUNT_RISK * is_noul), budget + 1, 1 - RATES)
        # How many of the forecast errors come before that one, in each scenario.
        reached = special.gammaincinv(np.maximum(stop, 1), _LUCK) / _ERROR_FACTORS / RATES
        accepted = np.searchsorted(errors, reached) * (stop > 0)
        kept += scale * accepted.mean(0) * (1 - RATES)
        thresholds.append(np.append(margins, -np.inf)[accepted[-1]])
    return kept, np.array(thresholds)


def _error_rates(margins: Floats, trials: Sequence[Trial], is_noul: bool, side: int) -> Floats:
    """The chance of an error at each of the `margins`: a logistic curve over a floor.

    The random rows mostly decide the curve's slope. An earlier stage guessed them, so they get their own intercept.
    """
    columns, wrong = [], []
    for trial in trials:
        rows = trial.guesses.sides(is_noul)[side]
        margin = trial.guesses.margin[rows]
        columns.append(np.column_stack(np.broadcast_arrays(1.0, margin, trial is trials[0] and len(trials) > 1)))
        wrong.append((trial.guesses.top != trial.answers)[rows])
    x, y, weights = np.vstack(columns), np.concatenate(wrong), np.zeros(3)
    # Newton's method, with a weak prior that keeps the weights finite where there is no error.
    for _ in range(14):
        p = special.expit(x @ weights)
        weights -= np.linalg.solve((x.T * (p * (1 - p))) @ x + 0.3 * np.eye(3), x.T @ (p - y) + 0.3 * weights)
    # Errors that are too rare to have shown among the random rows may still be anywhere.
    floor = 0.5 / max(len(trials[0].answers), FEWEST_RANDOM)
    return special.expit(weights[0] + min(weights[1], 0) * margins) + floor
