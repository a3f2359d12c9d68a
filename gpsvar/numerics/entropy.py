"""Entropy tilting: the smallest change to a set of weights that balances given columns."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from gpsvar.numerics.arrays import WIDE, FloatArray, RowBlocks
from gpsvar.numerics.linalg import Square, block_gram, product, tiled, with_ridge
from gpsvar.numerics.mixed import blocks_of
from gpsvar.numerics.newton import Maximum, maximize


def tilt(
    columns: RowBlocks, weights: FloatArray, ridge: float, target: FloatArray | float = 0
) -> tuple[FloatArray, Maximum]:
    """Weights w·exp(Cλ), rescaled to their former sum, under which each column's mean is nearly its `target`.

    λ minimises log Σ w·exp((C − target)λ) + ridge·|λ|²/2, so the tilted means are target − ridge·λ. The ridge keeps
    the problem solvable when no weights balance the columns exactly. A weight of zero stays zero.

    The information ends with a constant column, which does what centring the others would, and leaves them sparse.
    """
    p, parts = columns.shape[1], blocks_of(columns)
    log_weights = np.log(weights / weights.sum(), out=np.full(len(weights), -np.inf), where=weights > 0)

    def penalty(coef: FloatArray) -> float:
        return float(np.sum(coef * (ridge * coef / 2 - target)))

    def objective(padded: FloatArray) -> tuple[float, FloatArray, Square]:
        # The sums are held relative to the largest exponent so far, so that none overflows.
        coef, top, total, first, second = padded[:p], -1e300, 0.0, np.zeros(p), 0
        for rows in parts:
            block = columns[rows]
            exponent = log_weights[rows] + block @ coef
            former, top = top, max(top, exponent.max())
            own, fade = np.exp(exponent - top), np.exp(former - top)
            total, first = fade * total + own.sum(), fade * first + own @ block
            second = fade * second + block_gram(block, own)
        mean = first[None] / total
        information = tiled([[with_ridge(second / total, np.full(p, ridge)), mean.T], [mean, np.ones((1, 1))]])
        return -top - np.log(total) - penalty(coef), np.append(target - mean - ridge * coef, 0), information

    def value_at(padded: FloatArray) -> float:
        return float(-logsumexp(log_weights + product(columns, padded[:p])) - penalty(padded[:p]))

    maximum = maximize(objective, np.zeros(p + 1), tolerance=1e-11, value_at=value_at if p > WIDE else None)
    exponent = log_weights + product(columns, maximum.coef[:p])
    tilted = np.exp(exponent - exponent.max())
    return tilted * (weights.sum() / tilted.sum()), replace(maximum, coef=maximum.coef[:p])
