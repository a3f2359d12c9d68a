"""Weighted means, spreads and quantiles."""

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.numerics.matrices import squares
from gpsvar.numerics.partly_sparse import Block, PartlySparse


def effective_sample_size(weights: FloatArray) -> float:
    """Number of equally weighted rows that would be as precise (Kish)."""
    return float(weights.sum() ** 2 / (weights @ weights))


def mean_and_sd(x: Block, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Weighted mean and standard deviation of a vector or of each column, with no small-sample factor."""
    total = weights.sum()
    if isinstance(x, PartlySparse):
        shift = weights @ x.sparse / total
        square = weights @ x.sparse.power(2) / total
        variance = square - shift**2
        sd = np.sqrt(np.where(variance > 1e-12 * square, variance, 0))  # any less is rounding
        mean, sd = x.merged(mean_and_sd(x.dense, weights), np.array([x.base + shift, sd]))
        return mean, sd
    mean = weights @ x / total
    return mean, np.sqrt(sum(squares(x[rows] - mean, weights[rows]) for rows in blocks(len(x))) / total)


def quantile(x: FloatArray, probabilities: ArrayLike, weights: FloatArray) -> FloatArray:
    """Weighted quantiles, which equal numpy's and R's default when the weights are equal."""
    wanted = np.asarray(probabilities, dtype=float)
    if weights.min() == weights.max():
        return np.asarray(np.interp(wanted * (len(x) - 1), np.arange(len(x)), np.sort(x)))

    values, group, counts = np.unique(x[weights > 0], return_inverse=True, return_counts=True)
    mass = np.bincount(group, weights[weights > 0])
    # Tied rows share their weight equally, so that their order cannot matter.
    end = np.cumsum(mass)
    half_row = mass / counts / 2
    position = np.column_stack([end - mass + half_row, end - half_row]).ravel()
    return np.asarray(np.interp(position[0] + wanted * np.ptp(position), position, np.repeat(values, 2)))


def interquartile_spread(x: FloatArray, weights: FloatArray) -> float:
    """IQR/1.349, which for a normal variable is its standard deviation."""
    low, high = quantile(x, [0.25, 0.75], weights)
    return float(high - low) / 1.349


def robust_spread(x: FloatArray, weights: FloatArray) -> float:
    """The smaller of the standard deviation and IQR/1.349 (Silverman 1986), or the former where the IQR is zero."""
    sd, spread = float(mean_and_sd(x, weights)[1]), interquartile_spread(x, weights)
    return min(sd, spread) if spread > 0 else sd


def two_valued(x: Block) -> BoolArray:
    """Which columns have at most two distinct values."""
    if isinstance(x, PartlySparse):
        low, high, columns = x.min(), x.max(), x.sparse.indices
        values = x.base[columns] + x.sparse.data
        between = np.bincount(columns, (values > low[columns]) & (values < high[columns]), len(low))
        at_base = (low < x.base) & (x.base < high) & (np.diff(x.by_column.indptr) < len(x))
        return x.merged(two_valued(x.dense), (between == 0) & ~at_base)
    return np.array([not more_than_two_values(column) for column in x.T], dtype=bool)


def more_than_two_values(x: FloatArray) -> bool:
    """Whether a vector has three distinct values or more. The first few rows usually settle it."""
    return len(set(x[:16].tolist())) > 2 or bool(np.any((x > x.min()) & (x < x.max())))


def describe(x: Block, weights: FloatArray, binary: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Weighted means, and standard deviations with the small-sample factor; √(p(1−p)) for `binary` columns."""
    mean, sd = mean_and_sd(x, weights)
    size = effective_sample_size(weights)
    sd = np.where(sd > 1e-12 * np.abs(mean), sd, 0)
    return mean, sd * np.where(binary, 1, np.sqrt(size / max(size - 1, 1e-12)))
