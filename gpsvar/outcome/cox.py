"""Who is at risk at each failure time, and Cox's (1972) model on those sets."""

import numpy as np
from scipy import optimize

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, RowBlocks, over, stored
from gpsvar.numerics.linalg import Square, block_gram, gram, with_ridge
from gpsvar.numerics.matrices import is_partly_sparse, squares
from gpsvar.numerics.newton import maximize

CERTAIN = 20.0  # a cumulative hazard beyond which nothing survives, and below which its inverse keeps some digits
MOST_INDEX = 200.0  # the log of a relative risk, which must not overflow


class RiskSets:
    """Tables have a row for each stratum, and a column for each failure time after a first one for the start."""

    def __init__(self, order: IntArray, fails: BoolArray, strata: IntArray, weights: FloatArray) -> None:
        """A row is at risk up to its rank in `order`, at which it `fails` or just leaves."""
        self.fails, self.strata, self.weights = fails & (weights > 0), strata, weights
        marks = np.zeros(order.max() + 1, dtype=bool)
        marks[order[self.fails]] = True
        self.ranks = np.flatnonzero(marks)
        self.columns = np.cumsum(marks)[order]  # each row's last
        self.shape = int(strata.max()) + 1, len(self.ranks) + 1
        self.cells = strata * self.shape[1] + self.columns
        self.failures = self.totals(weights * self.fails)

    def totals(self, values: FloatArray) -> FloatArray:
        """The sums over the rows whose last time at risk each is."""
        return np.bincount(self.cells, values, self.shape[0] * self.shape[1]).reshape(self.shape)

    def at_risk(self, values: FloatArray) -> FloatArray:
        """The sums over the rows at risk."""
        return self.totals(values)[:, ::-1].cumsum(axis=1)[:, ::-1]

    def last(self, table: FloatArray) -> FloatArray:
        """Each row's entry at its last time at risk."""
        return table.take(self.cells)

    def breslow(self, risks: FloatArray) -> FloatArray:
        """The steps of the baseline hazard, given each row's relative risk."""
        return over(self.failures, self.at_risk(self.weights * risks))


def product_limit_steps(risks: FloatArray, weights: FloatArray, cells: IntArray, at_risk: FloatArray) -> FloatArray:
    """Steps h for which exp(−h·risk) is a row's chance of passing a time (Kalbfleisch and Prentice 1973).

    The first three arguments are of the rows that fail, and `at_risk` is a table of Σ weight·risk. With equal risks
    they give Kaplan and Meier's curve under any ties.
    """
    used, cells = np.unique(cells, return_inverse=True)
    failed = np.bincount(cells, weights)
    failing = np.bincount(cells, weights * risks)
    spared = np.maximum(at_risk.take(used) - failing, 1e-9 * failing)
    steps = np.log1p(failing / spared) * failed / failing  # exact where the risks that fail are equal
    for _ in range(8):  # Newton's method on the logs of both sides of Σ w·r/(exp(h·r) − 1) = spared
        x = np.minimum(steps[cells] * risks, 2 * CERTAIN)
        terms = weights * risks / np.expm1(x)
        total = np.bincount(cells, terms)
        slope = np.bincount(cells, terms * x / -np.expm1(-x))
        change = (np.log(total / spared) * total / slope).clip(-2, 2)
        steps *= np.exp(change)
        if np.abs(change).max() < 1e-8:
            break
    table = np.zeros(at_risk.shape)
    table.flat[used] = steps
    return table


def fit_cox(x: RowBlocks, sets: RiskSets, ridge: FloatArray) -> FloatArray:
    """Maximize the partial likelihood with Breslow's ties, less Σ ridge·coef²/2."""
    columns = x[:] if is_partly_sparse(x) else stored(x)
    failed = sets.weights * sets.fails
    failure_cells = np.flatnonzero(sets.failures)
    counts = sets.failures.take(failure_cells)

    def likelihood(coef: FloatArray) -> tuple[float, FloatArray, FloatArray, FloatArray]:
        """Its value and gradient, and each row's weighted relative risk and expected failures."""
        eta = (columns @ coef).clip(-MOST_INDEX, MOST_INDEX)
        risks = sets.weights * np.exp(eta)
        total = sets.at_risk(risks)
        expected = risks * sets.last(over(sets.failures, total).cumsum(axis=1))
        value = failed @ eta - counts @ np.log(total.take(failure_cells)) - ridge @ coef**2 / 2
        return value, (failed - expected) @ columns - ridge * coef, risks, expected

    def objective(coef: FloatArray) -> tuple[float, FloatArray, Square]:
        value, gradient, risks, expected = likelihood(coef)
        means = np.array([sets.at_risk(risks * column).take(failure_cells) for column in columns.T])
        means /= sets.at_risk(risks).take(failure_cells)
        return value, gradient, with_ridge(gram(columns, expected), ridge) - block_gram(means.T, counts)

    if not is_partly_sparse(x):
        return maximize(objective, np.zeros(x.shape[1]), tolerance=1e-9 * counts.sum()).coef

    # The risk sets' means would fill a sparse information, so this climb does without it.
    scale = (squares(columns, failed) + ridge) ** -0.5

    def loss(scaled: FloatArray) -> tuple[float, FloatArray]:
        value, gradient, *_ = likelihood(scaled * scale)
        return -value, -gradient * scale

    return scale * optimize.minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B", tol=1e-10).x
