"""Iterated weighted least squares, and maximum likelihood, for a dose's mean and variance."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.linalg import Square, is_definite, solve
from gpsvar.numerics.newton import maximize, thinned
from gpsvar.treatment.dose.equations import DoseEquations

# The gain in log-likelihood per row at which a climb takes its last step. Newton's method squares the error.
TOLERANCE = 1e-11
MAX_ROUNDS = 40


@dataclass(frozen=True, eq=False)
class Root:
    """Where a fit ended, and the equations that it solved."""

    equations: DoseEquations
    coef: FloatArray
    value: float
    information: Square
    iterations: int
    converged: bool


def identified(information: Square) -> bool:
    """Whether the data determine every coefficient. Newton's steps pass over those that they do not."""
    return is_definite(information, 1e-10)


def climb(equations: DoseEquations, start: FloatArray, *, tolerance: float | None = None, steps: int = 100) -> Root:
    """Maximize the objective.

    Where it is not concave the step uses the expected information. For a g that is free of the mean, that is
    one round of iterated WLS: weighted least squares for β and a scoring step for θ. Elsewhere Newton's step
    reaches the same point in fewer passes over the data.
    """

    def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        value, score, curvature = equations.totals(coef)
        if np.isnan(value):
            return value, np.ones(len(coef)), sparse.eye_array(len(coef))
        return (value, score, curvature) if is_definite(curvature, 0) else equations.totals(coef, expected=True)

    with np.errstate(all="ignore"):
        top = maximize(objective, start, tolerance=tolerance or TOLERANCE * len(equations), max_steps=steps)
    converged = top.converged and bool(np.isfinite(top.value)) and identified(top.information)
    return Root(equations, top.coef, top.value, top.information, top.iterations, converged)


def quick_climb(equations: DoseEquations, start: FloatArray, *, tolerance: float | None = None) -> Root:
    """The same where the maximum is the only one, so that a fit to some of the rows may lead the way."""
    if some := thinned(len(equations), len(start)):
        first = climb(equations.take(some), start, tolerance=0.5, steps=10)
        if first.converged and (root := climb(equations, first.coef, tolerance=tolerance, steps=10)).converged:
            return root
    return climb(equations, start, tolerance=tolerance)


def fit_from(equations: DoseEquations, start: FloatArray, method: str) -> Root:
    """Fit by `method`. The two differ only if g uses a mean that is being fitted."""
    if not (equations.form.uses_mean and equations.x.shape[1]):
        return climb(equations, start)
    root = _iterate(replace(equations, least_squares=True), start)
    return root if method == "iwls" else climb(equations, root.coef if root.converged else start)


def _iterate(equations: DoseEquations, start: FloatArray) -> Root:
    """Fit β and θ with the mean inside g held, update that mean, and repeat."""
    coef, p = start, equations.x.shape[1]
    for iteration in range(1, MAX_ROUNDS + 1):
        held = climb(replace(equations, held=coef[:p]), coef, tolerance=1e-5 * len(equations), steps=12)
        # Full steps can circle the fixed point for ever.
        step = (held.coef - coef) * (1 if iteration < 5 else 0.5)
        for _ in range(30):
            totals = equations.totals(coef + step)
            if np.isfinite(totals[0]):
                break
            step /= 2
        else:
            break
        coef = coef + step
        if held.converged and (root := _finish(equations, coef, totals, held.information)):
            return replace(root, iterations=iteration + root.iterations)
        if not held.converged and iteration > 3:
            break
    return replace(held, equations=equations, coef=coef, iterations=iteration, converged=False)


def _finish(
    equations: DoseEquations,
    coef: FloatArray,
    totals: tuple[float, FloatArray, FloatArray],
    information: FloatArray,
) -> Root | None:
    """Newton's method on the equations themselves, given up as soon as its steps stop shrinking fast."""
    limit = float(len(equations))
    for iteration in range(1, 20):
        value, score, curvature = totals
        try:
            step = solve(curvature, score)
        except np.linalg.LinAlgError:
            break
        size = float(step @ information @ step) / 2 if np.isfinite(value) else np.inf
        if not size < limit:
            break
        coef, limit = coef + step, size / 2
        if size <= TOLERANCE * len(equations):
            return Root(equations, coef, value, information, iteration, converged=True)
        totals = equations.totals(coef)
    return None
