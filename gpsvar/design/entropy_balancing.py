"""Entropy balancing (Hainmueller 2012): the smallest change to some weights that gives columns their target means.

The new weights are w·exp(Cλ). For arms, C is the covariates, and each arm is tilted to the target population's means.
For a dose, C also has the dose and its products with the covariates, so that their correlations vanish.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from gpsvar.data.errors import InputError
from gpsvar.data.formula.matrix import Column
from gpsvar.data.sample import Sample
from gpsvar.design.balance.measures import THRESHOLD
from gpsvar.inference.influence import EntropyBalancing, WeightFactor
from gpsvar.numerics.arrays import WIDE, BoolArray, FloatArray, IntArray, RowBlocks, blocks
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.linalg import COLLINEAR, Square, block_gram, cross, gram, inverse, product, tiled, with_ridge
from gpsvar.numerics.matrices import (
    as_partly_sparse,
    blocks_of,
    is_partly_sparse,
    origins,
    rare_as_sparse,
    rows_beyond,
    side_by_side,
    squares,
    take_columns,
)
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.numerics.newton import Maximum, maximize
from gpsvar.numerics.partly_sparse import FILLED, Block, PartlySparse, with_entries
from gpsvar.numerics.standardized import Centred, Standardized

MOST_STEPS = 40


def balance_arms(sample: Sample, weights: FloatArray, target: FloatArray, stranded: BoolArray) -> list[WeightFactor]:
    """For each arm, a factor that tilts it to the target's covariate means. One that falls short is held fixed."""
    x = sample.covariates.values
    _, spread = mean_and_sd(x, sample.weights)

    factors = []
    for arm, name in sorted(sample.levels.items()):
        # No weights give an arm a level that it never has, so it is tilted to the rest of the target.
        own = sample.treatment == arm
        unlike = rows_beyond(x, x[own].min(axis=0), x[own].max(axis=0)) if sample.several_arms else ~own
        target_shares = target * ~(stranded & unlike)
        target_shares /= target_shares.sum()

        raw_means = target_shares @ x
        columns = Centred(x, origins(x, raw_means), spread)
        means = (raw_means - columns.center) / spread

        for ridge in (1e-10, 1 / len(x)):  # the second is for when there is no exact solution
            tilted, maximum = tilt(columns, weights * own, ridge, means)
            imbalance = ridge * np.abs(maximum.coef)
            exact = maximum.converged and imbalance.max(initial=0) < 1e-8
            if exact:
                break
        if imbalance.max(initial=0) > THRESHOLD:
            raise InputError(
                f"No weights give the {name} arm the target population's mean of "
                f"{sample.covariates.names[imbalance.argmax()]!r} along with the others: the arms overlap too little. "
                "Choose another estimand or a score_range, or leave out rebalance=True."
            )

        values = np.divide(tilted, weights, out=np.ones(len(x)), where=own & (weights > 0))
        fitted = EntropyBalancing(values, columns, means, maximum.inverse, tilted / tilted.sum(), target_shares)
        factors.append(fitted if exact else WeightFactor(values))
    return factors


def balance_dose(sample: Sample, weights: FloatArray, heap: float | None) -> tuple[FloatArray, bool]:
    """The weights, tilted to keep the means and leave no covariate correlated with the dose; and if that converged."""
    moments = _DoseMoments(sample, heap)
    tilted, maximum = tilt(moments, weights, 1 / len(sample), moments.target)
    return tilted, maximum.converged


class _DoseMoments:
    """The dose, the covariates and their products with the dose: of unit spread, and at their `target` when balanced.

    Being above a heap counts as a second dose, or the tilt would move the other rows' imbalance onto the heap.
    """

    def __init__(self, sample: Sample, heap: float | None) -> None:
        weights = sample.weights
        above = above_heap(sample.treatment, heap)
        self.doses = []
        for dose in [sample.treatment] if above.all() else [sample.treatment, above.astype(float)]:
            center, spread = mean_and_sd(dose, weights)
            self.doses.append((dose[:, None] - center) / spread)

        self.x = origin_free(sample)
        n, k = self.x.shape
        width = k + (k + 1) * len(self.doses)
        self.shape = n, width
        mean = weights @ self.x / weights.sum()
        self.center = origins(self.x, mean)
        target = np.pad(mean - self.center, (0, width - k))

        self.scale = np.ones(width)  # until the columns' own spreads are known
        variances = sum(squares(self[rows], weights[rows]) for rows in blocks(n)) / weights.sum() - target**2
        self.scale = np.where(variances > 0, variances, np.inf) ** -0.5
        self.target = target * self.scale

    def __getitem__(self, rows: slice) -> Any:
        x = self.x[rows] - self.center
        parts = [x]
        for dose in self.doses:
            parts += [x * dose[rows], dose[rows]]
        block = side_by_side(*parts)
        block *= self.scale
        return block


# The tilt


def tilt(
    columns: RowBlocks, weights: FloatArray, ridge: float, target: FloatArray | float = 0
) -> tuple[FloatArray, Maximum]:
    """Weights w·exp(Cλ), rescaled to their former sum, under which each column's mean is nearly its `target`.

    λ minimises log Σ w·exp((C − target)λ) + ridge·|λ|²/2, so the tilted means are target − ridge·λ. The ridge keeps
    the problem solvable when no weights balance the columns exactly. A weight of zero stays zero.

    The information ends with a constant column, which does what centring the others would, and leaves them sparse.
    """
    p, parts = columns.shape[1], blocks_of(columns)
    shares = weights / weights.sum()
    log_shares = np.log(shares, out=np.full(len(weights), -np.inf), where=weights > 0)

    def penalty(coef: FloatArray) -> float:
        return float(np.sum(coef * (ridge * coef / 2 - target)))

    def objective(padded: FloatArray) -> tuple[float, FloatArray, Square]:
        # The sums are held relative to the largest exponent so far, so that none overflows.
        coef, top = padded[:p], -1e300
        total, sums, products = 0.0, np.zeros(p), 0
        for rows in parts:
            block = columns[rows]
            exponent = log_shares[rows] + block @ coef
            former, top = top, max(top, exponent.max())
            fade = np.exp(former - top)
            tilted = np.exp(exponent - top)
            total = fade * total + tilted.sum()
            sums = fade * sums + tilted @ block
            products = fade * products + block_gram(block, tilted)

        mean = sums / total
        value = -top - np.log(total) - penalty(coef)
        gradient = np.append(target - mean - ridge * coef, 0)
        return value, gradient, _information(products / total, mean, 1.0, ridge)

    def value_at(padded: FloatArray) -> float:
        return float(-logsumexp(log_shares + product(columns, padded[:p])) - penalty(padded[:p]))

    start = _start(columns, shares, ridge, target) if is_partly_sparse(columns) else np.zeros(p)
    maximum = maximize(objective, np.append(start, 0), tolerance=1e-11, value_at=value_at if p > WIDE else None)

    exponent = log_shares + product(columns, maximum.coef[:p])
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
    n, p = columns.shape
    parts = blocks_of(columns)
    logs = np.zeros(n)  # of each row's factor
    for _ in range(MOST_STEPS):
        tilted = shares * np.exp(logs)
        sums, products = np.zeros((2, p)), 0
        for rows in parts:
            block = columns[rows]
            sums += np.array([tilted[rows], tilted[rows] * (1 - logs[rows])]) @ block
            products = products + block_gram(block, tilted[rows])
        information = _information(products, sums[0], tilted.sum(), ridge)
        coef = inverse(information) @ np.append(target - sums[1], 1 - tilted @ (1 - logs))

        wanted = product(columns, coef[:p]) + coef[p]
        anchor = logs.clip(0)
        rise = (wanted - anchor).clip(0) * (shares > 0)
        logs = np.minimum(wanted, anchor + np.log1p(rise))
        if rise.max() < 0.5:
            return coef[:p]
    return np.zeros(p)


# Covariates in a form that a change of origin leaves as it is


def origin_free(sample: Sample) -> Block:
    """The covariates, with each square or interaction less its regression on the simpler terms within it.

    Adding c to x adds 2c·x to its square. The columns span the same space, but whatever weighs them one by one,
    as a ridge or a mean imbalance does, would change. A wide model's rare columns come back sparse, and no others.
    """
    x = rare_as_sparse(sample.covariates.values)
    stored = as_partly_sparse(x)
    compounds = _compounds(sample.covariates.columns)
    if not compounds:
        return x

    dense, entries = stored.dense.copy(order="F"), stored.sparse
    for columns, simpler in compounds:
        rare = stored.is_sparse[columns]
        for j in columns[~rare]:
            dense[:, np.searchsorted(stored.at, j)] = _residuals(x[:, j], take_columns(x, simpler), sample.weights)
        if rare.any():
            entries = entries - _rare_fits(stored, columns[rare], simpler, sample.weights)

    if not isinstance(x, PartlySparse):
        return dense
    is_left = entries.power(2).sum(axis=0) > COLLINEAR * stored.sparse.power(2).sum(axis=0)
    return replace(x, dense=dense, sparse=with_entries(entries, entries.data * is_left[entries.indices]))


def _residuals(column: FloatArray, simpler: Block, weights: FloatArray) -> FloatArray | float:
    """What a constant and the simpler columns leave of a column: 0, if that is only rounding."""
    basis = Standardized(side_by_side(np.ones(len(column)), simpler))
    centred = column - column.mean()
    coef = inverse(gram(basis, weights)) @ cross(basis, weights * centred)
    rest = centred - product(basis, coef)
    return rest if rest @ rest > COLLINEAR * (centred @ centred) else 0


def _rare_fits(x: PartlySparse, columns: IntArray, simpler: IntArray, weights: FloatArray) -> Any:
    """Some rare columns' regressions on the rare ones among the simpler, as a sparse matrix of x's shape.

    That centres a level's slope within the level. Any other regressor would fill in the column.
    """
    basis = x.by_column[:, simpler]
    reference = 1 - basis.sum(axis=1)  # of a factor's levels, the one that has no column
    if np.count_nonzero(reference) <= FILLED * len(x):
        basis = sparse.hstack([basis, sparse.csc_array(reference[:, None])], format="csc")

    weighted = basis.T * weights
    bread = inverse(sparse.csr_array(weighted @ basis))
    products = sparse.csc_array(weighted @ x.by_column[:, columns])
    coef = sparse.hstack([sparse.csc_array(bread @ products[:, some].toarray()) for some in blocks(len(columns), 256)])
    return basis @ coef @ sparse.eye_array(x.shape[1], format="csr")[columns]


def _compounds(columns: tuple[Column, ...]) -> list[tuple[IntArray, IntArray]]:
    """The positions of each set of squares or interactions, with those of the simpler terms within them."""
    kinds: dict[tuple[frozenset[Hashable], tuple[int, bool]], list[int]] = {}
    for j, column in enumerate(columns):
        kinds.setdefault((frozenset(column.made_of), _order(column)), []).append(j)

    compounds = []
    for (made_of, order), positions in kinds.items():
        numeric = [j for j in positions if _has_origin(columns[j])]
        if not numeric or order <= (1, False):  # nothing is simpler than a bare variable
            continue
        simpler = [k for (names, lower), own in kinds.items() if lower < order and names <= made_of for k in own]
        if simpler:
            compounds.append((np.array(numeric), np.sort(simpler)))
    return compounds


def _has_origin(column: Column) -> bool:
    return not column.plain and any(factor.levels is None for factor, _ in column.parts)


def _order(column: Column) -> tuple[int, bool]:
    return len(column.parts), not all(factor.expression.bare for factor, _ in column.parts)
