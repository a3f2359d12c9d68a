"""Entropy tilting: the smallest change to a set of weights that balances given columns."""

import numpy as np
from scipy.special import logsumexp

from gpsvar.numerics.arrays import WIDE, FloatArray, RowBlocks, blocks
from gpsvar.numerics.linalg import product
from gpsvar.numerics.newton import Maximum, maximize


def tilt(columns: RowBlocks, weights: FloatArray, ridge: float) -> tuple[FloatArray, Maximum]:
    """Weights w·exp(Cλ), rescaled to their former sum, under which each column's mean is nearly zero.

    λ minimises log Σ w·exp(Cλ) + ridge·|λ|²/2, so the tilted means are −ridge·λ. The ridge keeps the
    problem solvable when no weights balance the columns exactly. A weight of zero stays zero.
    """
    n, p = columns.shape
    log_weights = np.log(weights / weights.sum(), out=np.full(n, -np.inf), where=weights > 0)

    def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        # The sums are held relative to the largest exponent so far, so that none overflows.
        top, total, first, second = -1e300, 0.0, np.zeros(p), np.zeros((p, p))
        for rows in blocks(n):
            block = columns[rows]
            exponent = log_weights[rows] + block @ coef
            former, top = top, max(top, exponent.max())
            root, fade = np.exp((exponent - top) / 2), np.exp(former - top)
            scaled = block.T * root
            total = fade * total + root @ root
            first = fade * first + scaled @ root
            second *= fade
            second += scaled @ scaled.T
        mean = first / total
        information = second / total - np.outer(mean, mean)
        information[np.diag_indices(p)] += ridge
        return -top - np.log(total) - ridge * (coef @ coef) / 2, -mean - ridge * coef, information

    def value_at(coef: FloatArray) -> float:
        return float(-logsumexp(log_weights + product(columns, coef)) - ridge * (coef @ coef) / 2)

    maximum = maximize(objective, np.zeros(p), tolerance=1e-11, value_at=value_at if p > WIDE else None)
    exponent = log_weights + product(columns, maximum.coef)
    tilted = np.exp(exponent - exponent.max())
    return tilted * (weights.sum() / tilted.sum()), maximum
