"""95% intervals that take the request as the unit, since the questions of one request err together."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import stdtr, stdtrit

from ...protocol.replies import Record
from .run import Floats, Ints

# From sums `[..., columns]` to a metric `[...]`.
Statistic = Callable[[Floats], Floats]

_ROUNDING = 1e-12


class Estimate(Record):
    """One request gives no interval, and nor do requests that do not vary."""

    value: float
    low: float | None = None
    high: float | None = None


class Difference(Estimate):
    """`p` is two-sided, for no difference."""

    p: float | None = None

    @property
    def sign(self) -> int:
        """0 where the interval holds zero."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)


def sums(rows: Ints, columns: Ints, width: int, values: Floats | None = None) -> Floats:
    """`[rows, width]`: the sum of the values, or the count, in each cell."""
    return np.bincount(rows * width + columns, values, (rows.max() + 1) * width).reshape(-1, width).astype(float)


def jackknife(statistic: Statistic, table: Floats, most: float = 1) -> Estimate:
    """A metric from 0 to `most`, given its sums in each block of requests, `[blocks, columns]`."""
    value, error = _value_and_error(statistic, table)
    if error < _ROUNDING:
        return Estimate(value=value)
    reach = _quantile(table) * error
    return Estimate(value=value, low=max(0, value - reach), high=min(most, value + reach))


def mean(values: Floats, request: Ints, most: float = math.inf) -> Estimate:
    return jackknife(_ratio, _by_request(values, request), most)


def share(hits: Floats, request: Ints) -> Estimate:
    """Wilson's interval at the effective sample size. Unlike the plain one, it stays open at 0 and at 1."""
    table = _by_request(hits, request)
    value, error = _value_and_error(_ratio, table)
    if len(table) < 2:
        return Estimate(value=value)
    size = min(len(hits), value * (1 - value) / error**2) if error > _ROUNDING else len(table)
    z = _quantile(table) ** 2 / size
    middle, reach = (value + z / 2) / (1 + z), math.sqrt(z * value * (1 - value) + z * z / 4) / (1 + z)
    return Estimate(value=value, low=max(0, min(value, middle - reach)), high=min(1, max(value, middle + reach)))


def difference(changes: Floats, request: Ints) -> Difference:
    """The paired t-test of each label's change."""
    table = _by_request(changes, request)
    value, error = _value_and_error(_ratio, table)
    if len(table) < 2:
        return Difference(value=value)
    if max(abs(value), error) < _ROUNDING:
        return Difference(value=value, p=1)
    error = max(error, _ROUNDING)
    reach = _quantile(table) * error
    p = 2 * float(stdtr(len(table) - 1, -abs(value) / error))
    return Difference(value=value, low=value - reach, high=value + reach, p=p)


def _by_request(values: Floats, request: Ints) -> Floats:
    _, rows = np.unique(request, return_inverse=True)
    return np.stack([np.bincount(rows, values), np.bincount(rows)], axis=1).astype(float)


def _ratio(table: Floats) -> Floats:
    return table[..., 0] / table[..., 1]


def _value_and_error(statistic: Statistic, table: Floats) -> tuple[float, float]:
    total = table.sum(axis=0)
    variance = (len(table) - 1) * np.var(statistic(total - table)) if len(table) > 1 else 0
    return float(statistic(total)), math.sqrt(variance)


def _quantile(table: Floats) -> float:
    return float(stdtrit(len(table) - 1, 0.975))
