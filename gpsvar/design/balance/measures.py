"""Measures of how far covariates depend on a treatment. The definitions are cobalt's."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks, over
from gpsvar.numerics.linalg import cross, gram, inverse_root, root_solve
from gpsvar.numerics.matrices import origins, take_columns
from gpsvar.numerics.moments import mean_and_sd, two_valued
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.numerics.standardized import Centred

THRESHOLD = 0.1

# From some columns, their rows and the weights after a design, to statistics whose last axis runs over those columns.
type Measure = Callable[[Block, Sample, FloatArray], dict[str, FloatArray]]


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


def ks_distances(x: Block, arm: BoolArray, before: FloatArray, after: FloatArray) -> FloatArray:
    """Each column's Kolmogorov-Smirnov distance between the arms, under two sets of weights, as two rows."""
    first, second = (w * np.where(arm, 1 / (w @ arm), -1 / (w @ ~arm)) for w in (before, after))
    both = first + 1j * second  # one gather and one running sum then serve both
    distances, flags = np.zeros((2, x.shape[1])), two_valued(x)
    if flags.any():  # the distance is then the difference in shares
        own = take_columns(x, flags)
        low = own.min(axis=0)
        distances[:, flags] = over(np.abs(np.array([first, second]) @ (own - origins(own, low))), own.max(axis=0) - low)
    for j in np.flatnonzero(~flags).tolist():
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
