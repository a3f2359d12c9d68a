"""Generalized linear models: the one solver behind the propensity, calibration and outcome models.

It maximizes Σ wᵢ·ℓ(yᵢ, xᵢ'β + offsetᵢ) − Σ ridgeⱼ·βⱼ²/2 by Newton's method, a block of rows at a time.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray, RowBlocks
from gpsvar.numerics.families import LOGIT, Family
from gpsvar.numerics.linalg import block_gram, inverse, with_ridge
from gpsvar.numerics.matrices import at_hand, blocks_of
from gpsvar.numerics.newton import Maximum, maximize, thinned

# On a link scale, a prior variance of a standardized coefficient that only stops separation (Gelman and others 2008).
WEAK_PRIOR = 4.0


def fit_glm(
    x: RowBlocks,
    y: FloatArray,
    weights: FloatArray,
    family: Family,
    *,
    start: FloatArray | None = None,
    ridge: FloatArray | None = None,
    offset: FloatArray | None = None,
    gain: float | None = None,
) -> Maximum:
    """Maximize the weighted log-likelihood minus Σ ridge·coef²/2.

    The columns of `x` should be of like scale, and may be collinear. A row of weight zero is ignored.
    The last step is the first to add less than `gain` to the objective, by default a rounding error.
    """
    n, p = x.shape
    is_linear = family.name == "gaussian"
    if not is_linear:
        x = at_hand(x)
    penalty = np.zeros(p) if ridge is None else ridge
    row_blocks = blocks_of(x)

    def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        value = -0.5 * float(penalty @ coef**2)
        gradient = -penalty * coef
        information = 0
        for rows in row_blocks:
            block, w = x[rows], weights[rows]
            eta = block @ coef if offset is None else block @ coef + offset[rows]
            loglike, score, curvature = family.terms(eta, y[rows])
            value += float(w @ loglike)
            gradient += (w * score) @ block
            information += block_gram(block, w * curvature)
        return value, gradient, with_ridge(information, penalty)

    coef = np.zeros(p) if start is None else start
    if is_linear:  # one step is exact
        value, gradient, information = objective(coef)
        bread = inverse(information)
        step = bread @ gradient
        return Maximum(coef + step, value + float(step @ gradient) / 2, information, bread, 1, converged=True)

    some = thinned(n, p)
    if start is None and some is not None:
        # The larger ridge holds a rare level, which these rows may separate.
        some_offset = None if offset is None else offset[some]
        coef = fit_glm(x[some], y[some], weights[some], family, ridge=penalty + 1, offset=some_offset).coef

    unit = min(y.max(initial=0), 1) or 1  # amounts may all be tiny
    return maximize(objective, coef, tolerance=gain or 1e-17 * (unit * weights.sum() + weights @ y))


@dataclass(frozen=True, eq=False)
class Observations:
    """What a regression is fitted to, with an entry for each row. A row of weight zero is not fitted."""

    y: FloatArray
    weights: FloatArray
    family: Family
    offset: FloatArray
    clusters: IntArray | None
    size: float  # what limits a model: the rows, or for a rare outcome the events

    def take(self, rows: IntArray, weights: FloatArray) -> Self:
        """Some of the rows, with new weights."""
        clusters = None if self.clusters is None else np.unique(self.clusters[rows], return_inverse=True)[1]
        return replace(self, y=self.y[rows], weights=weights, offset=self.offset[rows], clusters=clusters)

    def dispersion(self, scores: FloatArray, precision: FloatArray, parameters: float) -> float:
        """The variance of a typical score over its information: the residual variance, if Gaussian and unweighted."""
        rows = np.count_nonzero(self.weights)
        # A yes or no cannot vary less than its chance says. If it seemed to, ridges would fade until the fit separated.
        least = self.weights @ precision if self._binary else self._rounding
        squares = scores @ scores * rows / max(rows - parameters, 1)
        return float(max(squares, least) / precision.sum())

    @cached_property
    def _binary(self) -> bool:
        return self.family is LOGIT and not np.any(self.y * (1 - self.y))

    @cached_property
    def mean(self) -> float:
        return float(np.average(self.y, weights=self.weights))

    @cached_property
    def beyond_range(self) -> bool:
        """Whether some values pass the ends of the mean's range, as pseudo-outcomes do. Those separate easily."""
        return bool(self.y.min() < self.family.lowest or self.y.max() > self.family.highest)

    @cached_property
    def _rounding(self) -> float:
        """After an exact fit the scores are rounding error, in which no pattern must be found."""
        return float(self.weights**2 @ (1e-12 * (self.y - self.mean) ** 2 + 1e-22 * self.y**2) + 1e-100)
