"""The spread and the tails of residuals, learned from all the rows together."""

from typing import NamedTuple

import numpy as np

from gpsvar.numerics.arrays import FloatArray, over
from gpsvar.numerics.families import POISSON
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.moments import mean_and_sd, quantile

LONG = 1  # the excess kurtosis below which a sandwich is about as steady as for normal outcomes
SKEWED = 0.1  # of Groeneveld and Meeden's (1984) measure, which is 0.44 for an exponential


class Tails(NamedTuple):
    sd: FloatArray  # of each row's outcome
    kurtosis: float  # of the residuals over those, less a normal's 3


def long_tails(residuals: FloatArray, along: list[FloatArray], weights: FloatArray) -> Tails | None:
    """None unless one tail is long: two that are alike leave a t statistic no wider than it should be.

    The log of the spread is linear in the variables `along`. It is fitted to absolute residuals, which a long tail
    disturbs less than squares (Davidian and Carroll 1987).
    """
    size = np.abs(residuals) * (weights > 0)
    if not size.any() or _kurtosis(size / size.max(), weights) < LONG or abs(_skewness(residuals, weights)) < SKEWED:
        return None
    unit, columns = np.average(size, weights=weights), [np.ones(len(size))]
    for variable in along:
        inner = variable.clip(*quantile(variable, [0.01, 0.99], weights))
        mean, sd = mean_and_sd(inner, weights)
        if sd > 1e-9 * abs(mean):
            columns.append((inner - mean) / sd)
    x = np.array(columns).T
    # The ridge weighs as one row. It is for variables that coincide, and for an arm with no spread.
    fit = fit_glm(x, size / unit, weights / weights.mean(), POISSON, ridge=1.0 * (np.arange(len(columns)) > 0))
    shape = unit * POISSON.mean(x @ fit.coef)
    scaled = size / shape
    if (kurtosis := _kurtosis(scaled, weights)) < LONG:
        return None
    return Tails(shape * np.sqrt(np.average(scaled**2, weights=weights)), kurtosis)


def excess_over_poisson(residuals: FloatArray, means: FloatArray) -> float:
    """The excess kurtosis of Pearson's residuals, or zero unless it is over twice what counts of events would give.

    Both arguments are in events, and not in rates.
    """
    pearson = over(np.abs(residuals), np.sqrt(means))
    if not pearson.any():
        return 0
    kurtosis = _kurtosis(pearson / pearson.max(), np.ones(len(means)))
    return kurtosis if kurtosis > LONG + 2 * np.mean(pearson**2) / means.mean() else 0


def _skewness(residuals: FloatArray, weights: FloatArray) -> float:
    """The mean less the median, over the mean distance from the median."""
    gaps = residuals - quantile(residuals, 0.5, weights)
    return float(weights @ gaps / (weights @ np.abs(gaps) or 1))


def _kurtosis(residuals: FloatArray, weights: FloatArray) -> float:
    squares = residuals * residuals
    return float((weights * squares) @ squares * weights.sum() / (weights @ squares) ** 2 - 3)
