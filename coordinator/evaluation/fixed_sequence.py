"""Learn-then-Test's fixed sequence: choosing one of many thresholds at the risk of a single test."""

import math

import numpy as np
from numpy.typing import ArrayLike


def last_passing(p_values: ArrayLike, risk: float) -> int | None:
    """The index of the last threshold before the first whose p-value is over `risk`. None if the first one fails.

    `p_values` are in the order of the walk, strictest threshold first. Each is the chance of seeing so few errors if
    that threshold missed its target. The thresholds and their order must be chosen without looking at the errors.
    The chance that the chosen threshold misses its target is then at most `risk`, however many there are.
    """
    passed = int(np.logical_and.accumulate(np.asarray(p_values) <= risk).sum())
    return passed - 1 if passed else None


def fewest_trials(share: float, risk: float) -> int:
    """The size of the smallest sample that can show a success rate of `share`. It must then hold no error."""
    return math.ceil(math.log(risk) / math.log(share))
