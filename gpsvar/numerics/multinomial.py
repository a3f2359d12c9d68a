"""The multinomial logit. Coefficients run through the columns for one arm, and then for the next."""

from itertools import combinations_with_replacement

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray, RowBlocks
from gpsvar.numerics.linalg import Square, block_gram, combine, tiled, with_ridge
from gpsvar.numerics.matrices import blocks_of
from gpsvar.numerics.newton import Maximum, Objective, maximize, thinned


def softmax(odds: FloatArray) -> FloatArray:
    """Each arm's chances in a row, from rows of the later arms' log odds against the first."""
    top = odds.max(axis=0, initial=0)
    chances = np.exp(np.vstack([-top, odds - top]))
    chances /= chances.sum(axis=0)
    return chances


def fit_multinomial(x: RowBlocks, arms: IntArray, weights: FloatArray) -> Maximum:
    """Maximize the weighted log-likelihood. The columns of `x` should be of like scale, and may be collinear."""
    n, p = x.shape
    later = int(arms.max())
    start = np.zeros(later * p)

    some = thinned(n, len(start))
    if some is not None:  # the ridge keeps a rare level from running off
        start = maximize(_objective(x[some], arms[some], weights[some], later, ridge=1), start, tolerance=1e-2).coef

    # Where a level lacks an arm, smaller gains are lost in the rounding of the information, and the steps never end.
    return maximize(_objective(x, arms, weights, later), start, tolerance=1e-14 * weights.sum())


def _objective(x: RowBlocks, arms: IntArray, weights: FloatArray, later: int, ridge: float = 0) -> Objective:
    """Σ w·log e(own arm), with the gradient Σ w·(aⱼ − eⱼ)·x and the information Σ w·eⱼ·(δⱼₖ − eₖ)·xx'.

    j and k run over the `later` arms, which are all but the first, and aⱼ is whether a row is in arm j.
    """
    p = x.shape[1]
    parts = blocks_of(x)
    pairs = list(combinations_with_replacement(range(later), 2))

    def objective(coef: FloatArray) -> tuple[float, FloatArray, Square]:
        value = 0.0
        gradient = np.zeros((later, p))
        sums = dict.fromkeys(pairs, 0)  # of the information's tiles, without their signs
        for rows in parts:
            block, w, own = x[rows], weights[rows], arms[rows]
            chances = softmax(combine(block, coef.reshape(later, p).T).T)
            in_arm = own == np.arange(1, later + 1)[:, None]

            value += float(w @ np.log(chances[own, np.arange(len(own))].clip(1e-300)))
            gradient += (w * (in_arm - chances[1:])) @ block
            for j, k in pairs:
                sums[j, k] += block_gram(block, w * chances[j + 1] * np.abs((j == k) - chances[k + 1]))

        tiles = [[sums[j, k] if j == k else -sums[min(j, k), max(j, k)] for k in range(later)] for j in range(later)]
        information = with_ridge(tiled(tiles), np.full(later * p, ridge, float))
        return value - ridge * float(coef @ coef) / 2, gradient.ravel() - ridge * coef, information

    return objective
