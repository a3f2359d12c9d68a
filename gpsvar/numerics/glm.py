"""The one solver behind the propensity, calibration and outcome models."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray, RowBlocks
from gpsvar.numerics.families import Family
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
    (n, p), x = x.shape, x if family.name == "gaussian" else at_hand(x)
    penalty, parts = np.zeros(p) if ridge is None else ridge, blocks_of(x)

    def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        value, gradient, information = -0.5 * float(penalty @ coef**2), -penalty * coef, 0
        for rows in parts:
            block, w = x[rows], weights[rows]
            eta = block @ coef if offset is None else block @ coef + offset[rows]
            loglike, score, curvature = family.terms(eta, y[rows])
            value += float(w @ loglike)
            gradient += (w * score) @ block
            information += block_gram(block, w * curvature)
        return value, gradient, with_ridge(information, penalty)

    if start is None and family.name != "gaussian" and (some := thinned(n, p)):  # the ridge holds in a rare level
        few = x[some], y[some], weights[some]
        start = fit_glm(*few, family, ridge=penalty + 1, offset=None if offset is None else offset[some]).coef
    coef = np.zeros(p) if start is None else start
    if family.name == "gaussian":  # one step is exact
        value, gradient, information = objective(coef)
        step = (bread := inverse(information)) @ gradient
        return Maximum(coef + step, value + float(step @ gradient) / 2, information, bread, 1, converged=True)
    unit = min(y.max(initial=0), 1) or 1  # amounts may all be tiny
    return maximize(objective, coef, tolerance=gain or 1e-17 * (unit * weights.sum() + weights @ y))
