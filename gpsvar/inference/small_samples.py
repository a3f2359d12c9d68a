"""Corrections to the sandwich, for estimates that a few rows, events or clusters carry.

sampling.py has enlarged the residuals by their leverage, and found degrees of freedom from the loadings (see
`Linearized`). Two things remain. A sandwich falls short when the rows that weigh most had none of the rare events or
large outcomes, so it is `moderated`. And a few rows may carry more of it than their loadings suggest, which
`with_observed_df` allows for. The rest of the file learns the spread and the tails of the outcomes, for the former.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import FloatArray, RowBlocks, blocks, over
from gpsvar.numerics.families import POISSON, Family
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.moments import mean_and_sd, quantile

# The events that a model of the variance is worth, against the sandwich. Needed by
# test_a_sandwich_on_few_events_is_drawn_up_toward_the_binomial_variance.
PRIOR_EVENTS = 5
# tests/inference/test_long_tails.py needs these two.
LONG = 1  # the excess kurtosis below which a sandwich is about as steady as for normal outcomes
SKEWED = 0.1  # of Groeneveld and Meeden's (1984) measure, which is 0.44 for an exponential


def moderated(
    estimates: Estimates, model_variance: FloatArray, kurtosis: FloatArray | float, family: Family
) -> Estimates:
    """With each variance that is below the model's drawn up toward it, as in Smyth's (2004) moderated t.

    The sandwich weighs as the events behind it, or under long tails as the count of events that has the same kurtosis.
    """
    variance = np.diag(estimates.covariance)
    short = model_variance > variance
    if not short.any():
        return estimates

    if np.any(kurtosis):
        events = (estimates.df / np.maximum(kurtosis, 1e-9))[short]
    else:
        rarer = np.minimum(estimates.values, family.highest - estimates.values)
        events = rarer[short] ** 2 / model_variance[short]

    factors = np.ones(len(short))
    factors[short] = np.sqrt(1 + (model_variance[short] / variance[short] - 1) / (1 + events / PRIOR_EVENTS))
    return replace(estimates, covariance=estimates.covariance * np.outer(factors, factors))


def with_observed_df(estimates: Estimates, influence: RowBlocks) -> Estimates:
    """With degrees of freedom that count the units which carry the variance, where those are fewer than expected.

    Under normal errors, the squares of the units' shares of the variance add up to 3/df.
    """
    units = influence if estimates.totals is None else estimates.totals
    second, fourth = np.zeros((2, units.shape[1]))
    for rows in blocks(units.shape[0]):
        squares = np.square(units[rows])
        second += squares.sum(axis=0)
        fourth += np.einsum("ij,ij->j", squares, squares)

    expected = np.diag(estimates.inverse_df)
    observed = np.maximum(over(fourth, second**2) - 2 * expected, expected)
    factors = np.sqrt(over(observed, expected))
    return replace(estimates, inverse_df=estimates.inverse_df * np.outer(factors, factors))


def with_expected_variance(estimates: Estimates, squared_loadings: FloatArray, dispersion: FloatArray) -> Estimates:
    """With the variances under the loadings alone. Estimates that have no dispersion share the sandwich's."""
    if not squared_loadings.any():
        return estimates
    free = dispersion == 0
    shared = np.diag(estimates.covariance)[free].sum() / (squared_loadings[free].sum() or 1)
    return replace(estimates, expected=squared_loadings * np.where(free, shared, dispersion))


# The spread and the tails of residuals, learned from all the rows together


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

    columns = [np.ones(len(size))]
    for variable in along:
        inner = variable.clip(*quantile(variable, [0.01, 0.99], weights))
        mean, sd = mean_and_sd(inner, weights)
        if sd > 1e-9 * abs(mean):
            columns.append((inner - mean) / sd)
    x = np.array(columns).T

    unit = np.average(size, weights=weights)
    # The ridge weighs as one row. It is for variables that coincide, and for an arm with no spread.
    fit = fit_glm(x, size / unit, weights / weights.mean(), POISSON, ridge=1.0 * (np.arange(len(columns)) > 0))
    shape = unit * POISSON.mean(x @ fit.coef)
    scaled = size / shape
    kurtosis = _kurtosis(scaled, weights)
    if kurtosis < LONG:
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
