"""Measures of how far covariates depend on a treatment. The definitions are cobalt's."""

from collections.abc import Iterator

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.numerics.linalg import inverse_root
from gpsvar.numerics.moments import effective_sample_size, mean_and_sd


def two_valued(x: FloatArray) -> BoolArray:
    """Which columns have at most two distinct values."""
    return np.array([not more_than_two_values(column) for column in x.T], dtype=bool)


def more_than_two_values(x: FloatArray) -> bool:
    """Whether a vector has three distinct values or more. The first few rows usually settle it."""
    return len(set(x[:16].tolist())) > 2 or bool(np.any((x > x.min()) & (x < x.max())))


def describe(x: FloatArray, weights: FloatArray, binary: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Weighted means, and standard deviations with the small-sample factor; √(p(1−p)) for `binary` columns."""
    mean, sd = mean_and_sd(x, weights)
    size = effective_sample_size(weights)
    sd = np.where(sd > 1e-12 * np.abs(mean), sd, 0)
    return mean, sd * np.where(binary, 1, np.sqrt(size / max(size - 1, 1e-12)))


def ks_distances(x: FloatArray, arm: BoolArray, before: FloatArray, after: FloatArray) -> FloatArray:
    """Each column's Kolmogorov-Smirnov distance between the arms, under two sets of weights, as two rows."""
    first, second = (w * np.where(arm, 1 / (w @ arm), -1 / (w @ ~arm)) for w in (before, after))
    both = first + 1j * second  # one gather and one running sum then serve both
    distances = np.zeros((2, x.shape[1]))
    for j, column in enumerate(x.T):
        for gaps in _running_gaps(column, both):
            largest = np.abs(gaps.real).max(initial=0), np.abs(gaps.imag).max(initial=0)
            distances[:, j] = np.maximum(distances[:, j], largest)
    return distances


def _running_gaps(column: FloatArray, signed: FloatArray) -> Iterator[FloatArray]:
    """The sum of the signed weights up to each distinct value but the last, a block at a time."""
    if not more_than_two_values(column):
        yield signed[column == column[0]].sum(keepdims=True)
        return
    order, total = np.argsort(column), 0
    for rows in blocks(len(order) - 1):
        gaps = np.cumsum(signed.take(order[rows])) + total
        ordered, total = column.take(order[rows.start : rows.stop + 1]), gaps[-1]
        steps = ordered[1:] > ordered[:-1]
        yield gaps if steps.all() else gaps[steps]


def dose_correlations(x: FloatArray, dose: FloatArray, weights: FloatArray) -> FloatArray:
    """Each column's weighted correlation with the dose, with its squared deviation, and after whitening.

    These are the three rows of the result. A column that is constant under the weights has zeros.
    """
    shares, k = weights / weights.sum(), x.shape[1]
    deviation = dose - shares @ dose
    mean, variance = shares @ x, shares @ deviation**2
    products = np.zeros((k + 2, k + 2))
    for rows in blocks(len(x)):
        block = np.empty((k + 2, len(shares[rows])))
        np.subtract(x[rows].T, mean[:, None], out=block[:k])
        block[k], block[k + 1] = deviation[rows], deviation[rows] ** 2 - variance
        block *= np.sqrt(shares[rows])
        products += block @ block.T
    sd = np.sqrt(np.diag(products))
    sd = np.where(sd > 1e-12 * np.abs([*mean, shares @ dose, variance]), sd, np.inf)
    correlation = products / sd / sd[:, None]
    plain = correlation[:k, k]
    return np.array([plain, correlation[:k, k + 1], inverse_root(correlation[:k, :k]) @ plain])
