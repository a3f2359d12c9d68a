"""Measures of how far covariates depend on a treatment. The definitions are cobalt's.

For arms, the standardized mean difference is (mean₁ − mean₀) / s, with the same s before and after a design. For a
dose, the measure is the weighted correlation with it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from gpsvar.data.estimands import Estimand
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks, over
from gpsvar.numerics.linalg import cross, gram, inverse_root, root_solve
from gpsvar.numerics.matrices import origins, take_columns
from gpsvar.numerics.moments import describe, mean_and_sd, two_valued
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.numerics.standardized import Centred

THRESHOLD = 0.1  # the largest imbalance that is taken as negligible (Austin 2009; Zhu, Coffman and Ghosh 2015)

# From some columns, their rows and the weights after a design, to statistics whose last axis runs over those columns.
type Measure = Callable[[Block, Sample, FloatArray], dict[str, FloatArray]]


# Arms


def arm_statistics(x: Block, sample: Sample, weights: FloatArray, estimand: Estimand) -> dict[str, FloatArray]:
    """The standardized mean differences and the arms' means and spreads, each as two rows: before and after.

    The keys open the names of a balance table's columns. Among several arms, the difference and the variance ratio
    are the largest over all pairs.
    """
    binary = two_valued(x)
    means, sds = np.empty((2, len(sample.levels), 2, x.shape[1]))  # by arm, before and after, and column
    for arm in sample.levels:
        own = sample.treatment == arm
        means[arm, 0], sds[arm, 0] = describe(x, sample.weights * own, binary)
        means[arm, 1], sds[arm, 1] = describe(x, weights * own, binary)

    # The scale is the standard deviation in the target population: for the ATE, that pooled over the arms.
    if estimand.follows_chances:
        scale = describe(x, weights, binary)[1]
    elif estimand.focal is None:
        scale = np.sqrt(np.mean(sds[:, 0] ** 2, axis=0))
    else:
        scale = sds[estimand.focal, 0]
    if not scale.all():  # such as a level that the focal arm never has
        scale = np.where(scale > 0, scale, describe(x, sample.weights, binary)[1])

    if sample.several_arms:
        difference = np.ptp(means, axis=0)
        top, bottom = sds.max(axis=0), sds.min(axis=0)
    else:
        difference = means[1] - means[0]
        top, bottom = sds[1], sds[0]
    return {
        "": difference / np.where(scale > 0, scale, np.inf),
        **{f"mean_{level}_": means[arm] for arm, level in sample.levels.items()},
        **{f"sd_{level}_": sds[arm] for arm, level in sample.levels.items()},
        "variance_ratio_": np.divide(top**2, bottom**2, out=np.full_like(top, np.nan), where=~binary & (bottom > 0)),
    }


def largest_ks_distances(x: Block, sample: Sample, weights: FloatArray) -> FloatArray:
    """The largest of `ks_distances` over all pairs of arms."""
    distances = []
    for first, second in combinations(sample.levels, 2):
        pair = (sample.treatment == first) | (sample.treatment == second)
        distances.append(ks_distances(x, sample.treatment == first, sample.weights * pair, weights * pair))
    return np.max(distances, axis=0)


def ks_distances(x: Block, arm: BoolArray, before: FloatArray, after: FloatArray) -> FloatArray:
    """Each column's Kolmogorov-Smirnov distance between the arms, under two sets of weights, as two rows."""
    first, second = (w * np.where(arm, 1 / (w @ arm), -1 / (w @ ~arm)) for w in (before, after))
    distances = np.zeros((2, x.shape[1]))

    binary = two_valued(x)
    if binary.any():  # the distance is then the difference in shares
        own = take_columns(x, binary)
        low, high = own.min(axis=0), own.max(axis=0)
        distances[:, binary] = over(np.abs(np.array([first, second]) @ (own - origins(own, low))), high - low)

    both = first + 1j * second  # one gather and one running sum then serve both
    for j in np.flatnonzero(~binary).tolist():
        for gaps in _running_gaps(*_values_and_weights(x, j, both)):
            largest = np.abs(gaps.real).max(initial=0), np.abs(gaps.imag).max(initial=0)
            distances[:, j] = np.maximum(distances[:, j], largest)
    return distances


def _values_and_weights(x: Block, j: int, signed: FloatArray) -> tuple[FloatArray, FloatArray]:
    """A column and its signed weights, which add up to zero. A sparse one has one entry for the rows at its base."""
    if not (isinstance(x, PartlySparse) and x.is_sparse[j]):
        return x[:, j], signed
    own = slice(*x.by_column.indptr[j : j + 2])
    weights = signed[x.by_column.indices[own]]
    return np.append(x.by_column.data[own], 0), np.append(weights, -weights.sum())


def _running_gaps(column: FloatArray, signed: FloatArray) -> Iterator[FloatArray]:
    """The sum of the signed weights up to each distinct value but the last, a block at a time."""
    order, total = np.argsort(column), 0
    for rows in blocks(len(order) - 1):
        gaps = np.cumsum(signed.take(order[rows])) + total
        ordered, total = column.take(order[rows.start : rows.stop + 1]), gaps[-1]
        steps = ordered[1:] > ordered[:-1]
        yield gaps if steps.all() else gaps[steps]


# A dose


def dose_correlations(x: Block, dose: FloatArray, weights: FloatArray) -> FloatArray:
    """Each column's weighted correlation with the dose and with its squared deviation, as two rows.

    A column that is constant under the weights has zeros.
    """
    shares = weights / weights.sum()
    deviation = standardized(dose, shares)
    both = np.array([deviation, standardized(deviation**2, shares)]) * shares
    return cross(_unit_spread(x, shares), both.T).T


def whitened_correlations(x: Block, dose: FloatArray, weights: FloatArray) -> FloatArray:
    """The correlations with the dose, after the columns are made uncorrelated by the symmetric root of theirs."""
    shares = weights / weights.sum()
    unit = _unit_spread(x, shares)
    products = gram(unit, shares)
    mean, plain = cross(unit, np.array([shares, shares * standardized(dose, shares)]).T).T
    if isinstance(x, PartlySparse):
        return root_solve(lambda v: products @ v - mean * (mean @ v), plain)
    return inverse_root(products) @ plain


def standardized(x: FloatArray, weights: FloatArray) -> FloatArray:
    """A vector in its standard deviations from its mean, or zeros if it is constant."""
    return _unit_spread(x, weights)[:]


def _unit_spread(x: Block, weights: FloatArray) -> Centred:
    mean, sd = mean_and_sd(x, weights)
    return Centred(x, origins(x, mean), np.where(sd > 1e-12 * np.abs(mean), sd, np.inf))


# Covariates with gaps, each of which is measured among the rows that have it


def among_recorded(measure: Measure, covariates: Matrix, sample: Sample, weights: FloatArray) -> dict[str, FloatArray]:
    """The statistics of every covariate. They are NaN if the rows that have it leave nothing to compare."""
    statistics = measure(covariates.values, sample, weights)
    for columns, present in covariates.recorded(sample.rows):
        own = {}
        if len(np.unique(sample.treatment[present & (weights > 0)])) >= max(len(sample.levels), 2):
            rows = replace(sample, covariates=covariates.without_columns()).take(present)
            own = measure(covariates.values[:, columns][present], rows, weights[present])
        for name, values in statistics.items():
            values[..., columns] = own.get(name, np.nan)
    return statistics


def recorded_correlations(covariates: Matrix, sample: Sample, weights: FloatArray) -> FloatArray:
    """The two rows of `dose_correlations`."""

    def measure(x: Block, rows: Sample, after: FloatArray) -> dict[str, FloatArray]:
        return {"": dose_correlations(x, rows.treatment, after)}

    return among_recorded(measure, covariates, sample, weights)[""]
