"""Studentized score statistics for terms of the variance: the test of constant variance and its parts."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from gpsvar.data.records import Sample
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks
from gpsvar.numerics.linalg import cross, gram, independent_columns, inverse, inverse_root


@dataclass(frozen=True, eq=False)
class SpreadScores:
    """The scores of the columns' coefficients in the log variance, given those of some held columns."""

    values: FloatArray
    covariance: FloatArray  # Koenker's: for independent rows of equal weight and kurtosis
    sampled: FloatArray | None  # from the rows or clusters themselves, if there are weights or clusters


def spread_scores(
    columns: RowBlocks, products: FloatArray, held: list[int], standardized: FloatArray, sample: Sample
) -> SpreadScores:
    """Regress the squared residuals on the columns, whose X'WX is `products`. `held` includes a constant."""
    n, weights = len(sample), sample.weights
    excess = standardized**2
    excess -= weights @ excess / n
    slopes = inverse(products[np.ix_(held, held)]) @ products[held]
    weighted = weights * excess
    values = cross(columns, weighted)
    values -= values[held] @ slopes
    # The floor is for squares that are all alike but for rounding.
    covariance = (products - products[:, held] @ slopes) * max(float(weighted @ excess) / n, 1e-12)
    if not is_complex(sample):
        return SpreadScores(values, covariance, None)

    def influence(rows: slice) -> FloatArray:
        block = columns[rows].T
        return ((block - slopes.T @ block[held]) * weighted[rows] - np.outer(values / n, weights[rows])).T

    return SpreadScores(values, covariance, sampling_of(sample).covariance(Computed(n, len(values), influence)))


def is_complex(sample: Sample) -> bool:
    """Whether the rows are clustered or unequally weighted."""
    return sample.clusters is not None or bool(np.ptp(sample.weights) > 1e-12)


def koenker_test(columns: RowBlocks, residuals: FloatArray, sample: Sample) -> tuple[float, float, int]:
    """The statistic, p-value and degrees of freedom of the test that only column 0, a constant, matters.

    With weights or clusters the statistic is divided by its mean design effect, and the p-value allows for
    the spread of those effects (Rao and Scott's second-order correction).
    """
    products = gram(columns, sample.weights)
    tested = np.flatnonzero(independent_columns(products))[1:]
    if not tested.size:
        return 0.0, np.nan, 0
    scores = spread_scores(columns, products, [0], residuals, sample)
    block, scale = np.ix_(tested, tested), np.sqrt(np.diag(scores.covariance)[tested])
    whiten = inverse_root(scores.covariance[block] / np.outer(scale, scale)) / scale
    statistic, df = float(np.sum((whiten @ scores.values[tested]) ** 2)), len(tested)
    if scores.sampled is None:
        return statistic, float(special.chdtrc(df, statistic)), df
    effects = whiten @ scores.sampled[block] @ whiten.T
    total = max(np.trace(effects), 1e-300)
    ratio, effective = statistic / total, max(1 / max(np.sum((effects / total) ** 2), 1 / df), 1)
    sampling = sampling_of(sample)
    within = min(sampling.df, sampling.units - 1)
    return float(ratio * df), float(special.fdtrc(effective, effective * within, ratio)), df
