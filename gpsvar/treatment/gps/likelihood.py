"""The normal likelihood of a dose, and the estimating equations that the fits solve."""

import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from gpsvar.inference.jackknife import RowEquations
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, blocks
from gpsvar.numerics.families import normal_log_density
from gpsvar.numerics.linalg import Square, inverse_root, is_definite, product, solve
from gpsvar.numerics.matrices import blocks_of
from gpsvar.numerics.newton import maximize, thinned
from gpsvar.numerics.standardized import Whitened
from gpsvar.treatment.gps.variance_forms import Form, LinearForm, LogSd

type Selection = slice | IntArray


@dataclass(frozen=True, eq=False)
class DoseEquations:
    """A sample and a form. The coefficients are the mean's, then the form's.

    The mean's are measured from a first fit, whose residuals stand in for the dose, so that neither the dose's
    origin nor its units cost any precision. With a mean from a learner, x has no columns.
    """

    dose: FloatArray
    residuals: FloatArray  # of the first fit, divided by the form's unit
    x: Whitened
    z: FloatArray
    weights: FloatArray
    form: Form
    # Whether β's equations leave out the mean's part in g, as weighted least squares does.
    least_squares: bool = False
    # The mean's coefficients at which g is evaluated, if these are held while the others move.
    held: FloatArray | None = None

    def __len__(self) -> int:
        return len(self.dose)

    def take(self, rows: slice) -> Self:
        x = copy.copy(self.x)
        x.x = np.asfortranarray(x.x[rows]) if isinstance(x.x, np.ndarray) else x.x[rows]
        x.shape = x.x.shape
        some = {name: getattr(self, name)[rows] for name in ("dose", "residuals", "z", "weights")}
        return replace(self, x=x, **some)

    def _evaluate(self, coef: FloatArray, rows: Selection) -> tuple[list[FloatArray], FloatArray, LogSd]:
        """The designs, the residuals and the log standard deviation of some rows."""
        x, z, p = self.x[rows], self.z[rows], self.x.shape[1]
        residuals = self.residuals[rows] - x @ coef[:p]
        mean = self.dose[rows]  # a form that does not use the mean never looks at it
        if self.form.uses_mean:
            inside = residuals if self.held is None else self.residuals[rows] - x @ self.held
            mean = mean - self.form.unit * inside
        designs, log_sd = evaluate_form(self.form, coef[p:], mean, z)
        if self.held is not None:
            log_sd = _without_mean(log_sd)
            if log_sd.curvature is not None:
                log_sd.curvature[:, 0] = 0
        return [x.T, *designs], residuals, log_sd

    @np.errstate(all="ignore")
    def fitted(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Each row's residual and standard deviation, in the dose's own units."""
        residuals, sd = np.empty(len(self)), np.empty(len(self))
        for rows in blocks(len(self)):
            _, residuals[rows], log_sd = self._evaluate(coef, rows)
            np.exp(log_sd.value, out=sd[rows])
        residuals *= self.form.unit
        sd *= self.form.unit
        return residuals, sd

    def slopes(self, coef: FloatArray, rows: Selection) -> FloatArray:
        """The derivative of each row's log standard deviation in the form's coefficients."""
        designs, _, log_sd = self._evaluate(coef, rows)
        return np.concatenate([d * row for d, row in zip(designs[1:], log_sd.slope[1:], strict=True)]).T

    @np.errstate(all="ignore")  # a wild trial step must fail its test in silence
    def terms(self, coef: FloatArray, rows: Selection, *, expected: bool = False) -> tuple[float, RowEquations]:
        """The objective of some rows, with their equations and minus the derivative of these.

        The objective is −log sd − (r² + floor)/(2·sd²). The floor beside r² keeps the equations unbiased.
        """
        designs, residuals, log_sd = self._evaluate(coef, rows)
        solved = _without_mean(log_sd) if self.least_squares else log_sd
        w = self.weights[rows]
        precision = w * np.exp(-2 * log_sd.value)
        pull = precision * residuals
        square = pull * residuals + self.form.floor * precision if self.form.floor else pull * residuals
        excess = square - w

        score = solved.slope * excess
        score[0] += pull
        curvature = solved.slope[:, None] * log_sd.slope * (2 * (w if expected else square))
        curvature[0, 0] += precision
        if not expected:
            curvature[0] += 2 * log_sd.slope * pull
            curvature[:, 0] += 2 * solved.slope * pull
            if solved.curvature is not None:
                curvature -= solved.curvature * excess
        return -float(w @ log_sd.value + square.sum() / 2), RowEquations(designs, score, curvature)

    @np.errstate(all="ignore")
    def totals(self, coef: FloatArray, *, expected: bool = False) -> tuple[float, FloatArray, Square]:
        """The objective, the equations and minus their derivative. The objective is NaN if out of bounds."""
        value, score = 0.0, np.zeros(len(coef))
        curvature: Square = 0
        for rows in blocks_of(self.x):
            part, terms = self.terms(coef, rows, expected=expected)
            value += part
            score += terms.total_score()
            curvature += terms.total_curvature()
        return value if np.isfinite(value + score.sum() + curvature.sum()) else np.nan, score, curvature

    def score_variance(self, coef: FloatArray) -> Square:
        """The covariance of the equations when the errors are normal."""
        total = 0
        for rows in blocks_of(self.x):
            designs, _, log_sd = self._evaluate(coef, rows)
            slope = (_without_mean(log_sd) if self.least_squares else log_sd).slope
            precision = np.exp(-2 * log_sd.value)
            real = 1 - self.form.floor * precision  # the share of the variance that is not the floor
            variance = 2 * slope[:, None] * slope * real**2
            variance[0, 0] += precision * real
            total += RowEquations(designs, slope, variance * self.weights[rows]).total_curvature()
        return total


def evaluate_form(form: Form, coef: FloatArray, mean: FloatArray, z: FloatArray) -> tuple[list[FloatArray], LogSd]:
    """A form's designs and log standard deviation on any rows."""
    designs, start = form.designs(z), 0
    indices: list[FloatArray] = []
    for design in designs:
        indices.append(coef[start : start + len(design)] @ design)
        start += len(design)
    return designs, form.log_sd(mean, z, indices)


def _without_mean(log_sd: LogSd) -> LogSd:
    """The derivatives with the slope in the mean, and so that slope's own derivatives, set to zero."""
    slope, curvature = log_sd.slope.copy(), log_sd.curvature
    slope[0] = 0
    if curvature is not None:
        curvature = curvature.copy()
        curvature[0] = 0
    return LogSd(log_sd.value, slope, curvature)


# Iterated weighted least squares, and maximum likelihood, for a dose's mean and variance.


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


# The fit of a linear g, which may cross zero.
#
# The likelihood then has many modes and no upper bound. A floor added to the variance bounds and smooths it,
# and the floor is lowered in stages so that each fit starts in the basin of the next.


FLOORS = (1, 0.3, 0.09, 0.027, 0.01)  # as shares of the least-squares residual variance
MAX_SPECTRAL_COLUMNS = 40  # the spectral start regresses on every product of two columns


def fit_linear(equations: DoseEquations, form: LinearForm) -> Root:
    """The exact fit if g stays clear of zero and loses little by it, or else the floored one."""
    n, flat = len(equations), form.z.regress(np.ones(len(equations)))
    starts = [flat]
    if 1 < len(flat) <= MAX_SPECTRAL_COLUMNS:
        starts.append(_spectral_start(form.z, equations.residuals))
    zeros = np.zeros(equations.x.shape[1])
    fits = [_lower_floor(equations, form, np.append(zeros, start)) for start in starts]
    best = max(fits, key=lambda root: (root.converged, root.value))

    if product(form.z, flat).min() > 0:
        positive = LinearForm(form.z, form.unit, form.has_sigma, positive=True)
        exact = climb(replace(equations, form=positive), np.append(zeros, flat))
        sd = exact.equations.fitted(exact.coef)[1]
        clear = sd.min() > 1e-4 * np.sqrt(equations.weights @ sd**2 / n)
        if exact.converged and clear and _loglike(exact) > _loglike(best) - np.log(n):
            best = replace(exact, equations=equations)
    return _with_sign(best, form)


def _lower_floor(equations: DoseEquations, form: LinearForm, coef: FloatArray) -> Root:
    iterations = 0
    for floor in FLOORS:
        floored = replace(equations, form=LinearForm(form.z, form.unit, form.has_sigma, floor))
        root = climb(floored, coef, tolerance=None if floor == FLOORS[-1] else 1e-5 * len(equations))
        coef, iterations = root.coef, iterations + root.iterations
    return replace(root, iterations=iterations)


def _spectral_start(z: Whitened, residuals: FloatArray) -> FloatArray:
    """E(r²) = z'γγ'z, so γ is near the leading eigenvector of the regression of r² on zz'."""
    n, q = z.shape
    whiten = inverse_root(z.products / n)
    i, j = np.triu_indices(q)
    # With this scale, the least norm of the coefficients is that of the matrix, which no rotation changes.
    scale = np.where(i == j, 1, np.sqrt(2))
    products, target = np.zeros((len(i), len(i))), np.zeros(len(i))
    for rows in blocks(n):
        white = whiten @ z[rows].T
        pairs = white[i] * white[j] * scale[:, None]
        products += (pairs * z.weights[rows]) @ pairs.T
        target += pairs @ (z.weights[rows] * residuals[rows] ** 2)
    root = inverse_root(products)
    matrix = np.zeros((q, q))
    matrix[i, j] = matrix[j, i] = root @ root @ target / scale
    values, vectors = np.linalg.eigh(matrix)
    return whiten @ vectors[:, -1] * np.sqrt(values[-1])


def _loglike(root: Root) -> float:
    return float(root.equations.weights @ normal_log_density(*root.equations.fitted(root.coef)))


def _with_sign(root: Root, form: LinearForm) -> Root:
    """γ and −γ fit alike. Make σ positive, or with no intercept the term that contributes most."""
    z, p = root.equations.z, root.equations.x.shape[1]
    gamma = form.to_raw @ root.coef[p:]
    sizes = np.abs(gamma) * np.sqrt(np.einsum("i,ij,ij->j", root.equations.weights, z, z))
    sign = -1 if gamma[-1 if form.has_sigma else sizes.argmax()] < 0 else 1
    return replace(root, coef=np.append(root.coef[:p], sign * root.coef[p:]))


def lone_rows(z: Whitened) -> BoolArray:
    """The rows that z gives a variance of their own, as it does for a level with one row."""
    lone, bread = np.empty(z.shape[0], dtype=bool), np.linalg.inv(z.products)
    for rows in blocks(z.shape[0]):
        block = z[rows].T
        lone[rows] = z.weights[rows] * np.einsum("pm,pm->m", block, bread @ block) > 1 - 1e-9
    return lone


def collapsed_rows(root: Root, residuals: FloatArray, sd: FloatArray) -> BoolArray:
    """The rows whose standard deviation was on its way to zero when the fit ended."""
    unit = root.equations.form.unit
    if root.converged:
        return sd < 1e-8 * unit
    # Where the mean fits rows exactly, rounding can stall the search long before their spread is tiny.
    exact = np.abs(residuals) < 1e-10 * unit
    return (sd < 1e-4 * unit) | (exact & np.any(sd[exact] < unit / 2))
