"""Entropy tilting: the smallest change to a set of weights that balances given columns."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from gpsvar.data.formula.matrix import Column
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import WIDE, FloatArray, RowBlocks, to_array
from gpsvar.numerics.linalg import COLLINEAR, Square, block_gram, cross, gram, inverse, product, tiled, with_ridge
from gpsvar.numerics.matrices import blocks_of, is_partly_sparse, side_by_side
from gpsvar.numerics.newton import Maximum, maximize
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.numerics.standardized import Standardized

MOST_STEPS = 40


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
        mean = first / total
        information = _information(second / total, mean, 1.0, ridge)
        return -top - np.log(total) - penalty(coef), np.append(target - mean - ridge * coef, 0), information

    def value_at(padded: FloatArray) -> float:
        return float(-logsumexp(log_weights + product(columns, padded[:p])) - penalty(padded[:p]))

    start = np.append(
        _start(columns, weights / weights.sum(), ridge, target) if is_partly_sparse(columns) else np.zeros(p), 0
    )
    maximum = maximize(objective, start, tolerance=1e-11, value_at=value_at if p > WIDE else None)
    exponent = log_weights + product(columns, maximum.coef[:p])
    tilted = np.exp(exponent - exponent.max())
    return tilted * (weights.sum() / tilted.sum()), replace(maximum, coef=maximum.coef[:p])


def _information(products: Square, sums: FloatArray, total: float, ridge: float) -> Square:
    """The columns' weighted cross-products under the ridge, bordered by those of a constant."""
    ridged = with_ridge(products, np.full(len(sums), ridge))
    return tiled([[ridged, sums[:, None]], [sums[None], np.full((1, 1), total)]])


def _start(columns: RowBlocks, shares: FloatArray, ridge: float, target: FloatArray | float) -> FloatArray:
    """Nearly λ, by Newton's method on the weights themselves, in which none grows further than its tangent does.

    Newton's step in λ overshoots in some one of many small levels, and halving it would hold back all the others.
    """
    (n, p), parts = columns.shape, blocks_of(columns)
    logs = np.zeros(n)  # of each row's factor
    for _ in range(MOST_STEPS):
        own = shares * np.exp(logs)
        sums, second = np.zeros((2, p)), 0
        for rows in parts:
            block = columns[rows]
            sums += np.array([own[rows], own[rows] * (1 - logs[rows])]) @ block
            second = second + block_gram(block, own[rows])
        information = _information(second, sums[0], own.sum(), ridge)
        coef = inverse(information) @ np.append(target - sums[1], 1 - own @ (1 - logs))
        wanted, anchor = product(columns, coef[:p]) + coef[p], logs.clip(0)
        rise = (wanted - anchor).clip(0) * (shares > 0)
        logs = np.minimum(wanted, anchor + np.log1p(rise))
        if rise.max() < 0.5:
            return coef[:p]
    return np.zeros(p)


# Covariates in a form that a change of origin leaves as it is.


def origin_free(sample: Sample) -> Block:
    """The covariates, with each dense square or interaction less its regression on the simpler terms within it.

    Adding c to x adds 2c·x to its square. The columns span the same space, but whatever weighs them one by one,
    as a ridge or a mean imbalance does, would change.
    """
    narrow, x = sample.covariates.narrow(), sample.covariates.values
    columns, dense = narrow.columns, to_array(narrow.values)
    free = dense
    for j, column in enumerate(columns):
        if not (simpler := _simpler(column, columns)):
            continue
        if free is dense:
            free = dense.copy(order="F")
        basis = Standardized(side_by_side(np.ones(len(x)), dense[:, simpler]))
        centred = dense[:, j] - dense[:, j].mean()
        coef = inverse(gram(basis, sample.weights)) @ cross(basis, sample.weights * centred)
        rest = centred - product(basis, coef)
        free[:, j] = rest if rest @ rest > COLLINEAR * (centred @ centred) else 0
    return replace(x, dense=free) if isinstance(x, PartlySparse) else free


def _simpler(column: Column, columns: tuple[Column, ...]) -> list[int]:
    if column.plain or all(factor.levels is not None for factor, _ in column.parts):
        return []
    order = _order(column)
    return [k for k, other in enumerate(columns) if _order(other) < order and other.made_of <= column.made_of]


def _order(column: Column) -> tuple[int, bool]:
    return len(column.parts), not all(factor.expression.bare for factor, _ in column.parts)
