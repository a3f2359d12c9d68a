"""The likelihood of the GPS, and the fits that solve its equations.

A dose is T = μ + s·ε, with mean μ = x'β and standard deviation s = σ·g(μ, z, θ). With the residual r = T − μ, a row of
sampling weight w adds to the normal log-likelihood

    ℓ = −w·(log s + r²/(2s²)).

Its derivatives are the estimating equations

    for β:        Σ w·[ x·r/s² + (r²/s² − 1)·∂log s/∂β ] = 0
    for θ and σ:  Σ w·(r²/s² − 1)·∂log s/∂(θ, σ) = 0.

Maximum likelihood solves these. Iterated weighted least squares drops ∂log s/∂β, so that β's equations are those of
least squares with weights w/s², and stay unbiased under a wrong g (Carroll and Ruppert 1988). The two are the same
unless g uses μ.

`DoseEquations.of_rows` is the likelihood, and `iterated_wls` and `maximize_likelihood` are the fits. A linear g may
cross zero, and has a fit of its own in `fit_linear`.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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

# The gain in log-likelihood per row at which a fit takes its last step. Newton's method squares the error.
TOLERANCE = 1e-11
ROUGH_TOLERANCE = 1e-5  # the same for a fit that only leads to another
MAX_ROUNDS = 40  # of iterated weighted least squares

# As shares of the least-squares residual variance. The last one stays in the fit. test_floored_fit.py fails without
# the stages, the spectral start, or the margin of log n by which fit_linear prefers the exact fit.
FLOORS = (1, 0.3, 0.09, 0.027, 0.01)
MAX_SPECTRAL_COLUMNS = 40  # the spectral start regresses on every product of two columns


class Totals(NamedTuple):
    """Sums over all rows."""

    value: float  # the log-likelihood up to a constant, or NaN where the coefficients are out of bounds
    score: FloatArray  # the estimating equations
    curvature: Square  # minus their derivative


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

    @np.errstate(all="ignore")  # a wild trial step must fail its test in silence
    def of_rows(self, coef: FloatArray, rows: Selection, *, expected: bool = False) -> tuple[float, RowEquations]:
        """The log-likelihood of some rows, with their equations and minus the derivative of these, or its expectation.

        Derivatives are in the form's indices, of which number 0 is the mean. A floor that is added to s² is added
        to r² as well, which keeps the equations unbiased.
        """
        designs, residuals, log_sd = self._evaluate(coef, rows)
        solved = self._as_solved(log_sd)
        w = self.weights[rows]

        precision = w * np.exp(-2 * log_sd.value)  # w/s²
        pull = precision * residuals  # w·r/s²
        square = pull * residuals  # w·r²/s²
        if self.form.floor:
            square += self.form.floor * precision
        excess = square - w  # w·(r²/s² − 1)

        loglike = -float(w @ log_sd.value + square.sum() / 2)

        score = solved.slope * excess
        score[0] += pull

        curvature = solved.slope[:, None] * log_sd.slope * (2 * (w if expected else square))
        curvature[0, 0] += precision
        if not expected:  # these terms have mean zero
            curvature[0] += 2 * log_sd.slope * pull
            curvature[:, 0] += 2 * solved.slope * pull
            if solved.curvature is not None:
                curvature -= solved.curvature * excess
        return loglike, RowEquations(designs, score, curvature)

    @np.errstate(all="ignore")
    def totals(self, coef: FloatArray, *, expected: bool = False) -> Totals:
        """The same, summed over all rows."""
        value = 0.0
        score = np.zeros(len(coef))
        curvature: Square = 0
        for rows in blocks_of(self.x):
            loglike, equations = self.of_rows(coef, rows, expected=expected)
            value += loglike
            score += equations.total_score()
            curvature += equations.total_curvature()

        in_bounds = np.isfinite(value + score.sum() + curvature.sum())
        return Totals(value if in_bounds else np.nan, score, curvature)

    def information(self, coef: FloatArray) -> Square:
        """The expectation of minus the equations' derivative."""
        return self.totals(coef, expected=True).curvature

    def score_variance(self, coef: FloatArray) -> Square:
        """The covariance of the equations when the errors are normal."""
        total = 0
        for rows in blocks_of(self.x):
            designs, _, log_sd = self._evaluate(coef, rows)
            slope = self._as_solved(log_sd).slope
            precision = np.exp(-2 * log_sd.value)
            real = 1 - self.form.floor * precision  # the share of the variance that is not the floor
            variance = 2 * slope[:, None] * slope * real**2
            variance[0, 0] += precision * real
            total += RowEquations(designs, slope, variance * self.weights[rows]).total_curvature()
        return total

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

    def __len__(self) -> int:
        return len(self.dose)

    def take(self, rows: slice) -> Self:
        """The equations of some rows, in the same coordinates."""
        x = copy.copy(self.x)
        x.x = np.asfortranarray(x.x[rows]) if isinstance(x.x, np.ndarray) else x.x[rows]
        x.shape = x.x.shape
        return replace(
            self, dose=self.dose[rows], residuals=self.residuals[rows], x=x, z=self.z[rows], weights=self.weights[rows]
        )

    def _evaluate(self, coef: FloatArray, rows: Selection) -> tuple[list[FloatArray], FloatArray, LogSd]:
        """The designs, the residuals and the log standard deviation of some rows."""
        x = self.x[rows]
        p = self.x.shape[1]
        residuals = self.residuals[rows] - x @ coef[:p]

        mean = self.dose[rows]  # a form that does not use the mean never looks at it
        if self.form.uses_mean:
            inside = residuals if self.held is None else self.residuals[rows] - x @ self.held
            mean = mean - self.form.unit * inside
        designs, log_sd = self.form.evaluate(coef[p:], mean, self.z[rows])

        if self.held is not None:
            log_sd = _without_mean(log_sd)
            if log_sd.curvature is not None:
                log_sd.curvature[:, 0] = 0
        return [x.T, *designs], residuals, log_sd

    def _as_solved(self, log_sd: LogSd) -> LogSd:
        """The derivatives of log s as the estimating equations have them."""
        return _without_mean(log_sd) if self.least_squares else log_sd


def _without_mean(log_sd: LogSd) -> LogSd:
    """The derivatives with the slope in the mean, and so that slope's own derivatives, set to zero."""
    slope, curvature = log_sd.slope.copy(), log_sd.curvature
    slope[0] = 0
    if curvature is not None:
        curvature = curvature.copy()
        curvature[0] = 0
    return LogSd(log_sd.value, slope, curvature)


@dataclass(frozen=True, eq=False)
class Root:
    """Where a fit ended, and the equations that it solved."""

    equations: DoseEquations
    coef: FloatArray
    value: float
    information: Square
    iterations: int
    converged: bool


def fit_by(method: str, equations: DoseEquations, start: FloatArray) -> Root:
    """Fit by "iwls" or "ml". The two differ only if g uses a mean that is being fitted."""
    if not (equations.form.uses_mean and equations.x.shape[1]):
        return maximize_likelihood(equations, start)
    root = iterated_wls(replace(equations, least_squares=True), start)
    if method == "iwls":
        return root
    return maximize_likelihood(equations, root.coef if root.converged else start)


def iterated_wls(equations: DoseEquations, start: FloatArray) -> Root:
    """Fit β and θ with the mean inside g held, update that mean, and repeat.

    With that mean held, the likelihood's β is that of weighted least squares. Near the fixed point, Newton's method
    on the equations themselves reaches it in fewer passes over the data.
    """
    coef = start
    p = equations.x.shape[1]
    for iteration in range(1, MAX_ROUNDS + 1):
        held = maximize_likelihood(
            replace(equations, held=coef[:p]), coef, tolerance=ROUGH_TOLERANCE * len(equations), steps=12
        )

        moved = _step_within_bounds(equations, coef, held.coef - coef)
        if moved is None:
            break
        coef, totals = moved

        if held.converged:
            root = _newton(equations, coef, totals, held.information)
            if root is not None:
                return replace(root, iterations=iteration + root.iterations)
        elif iteration > 3:
            break
    return replace(held, equations=equations, coef=coef, iterations=iteration, converged=False)


def maximize_likelihood(
    equations: DoseEquations, start: FloatArray, *, tolerance: float | None = None, steps: int = 100
) -> Root:
    """Newton's method, with the expected information wherever the likelihood is not concave.

    For a g that is free of the mean, such a step is one round of iterated WLS: weighted least squares for β and a
    scoring step for θ. Newton's steps reach the same point in fewer passes over the data.
    """

    def objective(coef: FloatArray) -> Totals:
        totals = equations.totals(coef)
        if np.isnan(totals.value):
            return Totals(np.nan, np.ones(len(coef)), sparse.eye_array(len(coef)))
        return totals if is_definite(totals.curvature, 0) else equations.totals(coef, expected=True)

    with np.errstate(all="ignore"):
        top = maximize(objective, start, tolerance=tolerance or TOLERANCE * len(equations), max_steps=steps)
    converged = top.converged and bool(np.isfinite(top.value)) and identified(top.information)
    return Root(equations, top.coef, top.value, top.information, top.iterations, converged)


def maximize_unimodal(equations: DoseEquations, start: FloatArray, *, tolerance: float | None = None) -> Root:
    """The same where the maximum is the only one, so that a fit to some of the rows may lead the way."""
    some = thinned(len(equations), len(start))
    if some is not None:
        first = maximize_likelihood(equations.take(some), start, tolerance=0.5, steps=10)
        if first.converged:
            root = maximize_likelihood(equations, first.coef, tolerance=tolerance, steps=10)
            if root.converged:
                return root
    return maximize_likelihood(equations, start, tolerance=tolerance)


def _step_within_bounds(
    equations: DoseEquations, coef: FloatArray, step: FloatArray
) -> tuple[FloatArray, Totals] | None:
    """The new coefficients and their totals, after halving the step until g is positive and finite."""
    for _ in range(30):
        totals = equations.totals(coef + step)
        if np.isfinite(totals.value):
            return coef + step, totals
        step = step / 2
    return None


def _newton(equations: DoseEquations, coef: FloatArray, totals: Totals, information: Square) -> Root | None:
    """Newton's method on the equations themselves, given up as soon as its steps stop shrinking fast."""
    limit = float(len(equations))
    for iteration in range(1, 20):
        try:
            step = solve(totals.curvature, totals.score)
        except np.linalg.LinAlgError:
            break
        size = float(step @ information @ step) / 2 if np.isfinite(totals.value) else np.inf
        if not size < limit:
            break

        coef = coef + step
        if size <= TOLERANCE * len(equations):
            return Root(equations, coef, totals.value, information, iteration, converged=True)
        limit = size / 2
        totals = equations.totals(coef)
    return None


def fit_linear(equations: DoseEquations, form: LinearForm) -> Root:
    """Fit a linear g: exactly if it stays clear of zero and loses little by that, and else with a floor.

    Where g may cross zero, the likelihood has many modes and no upper bound. A floor added to the variance bounds
    and smooths it.
    """
    n = len(equations)
    first_mean = np.zeros(equations.x.shape[1])
    flat = form.z.regress(np.ones(n))
    starts = [flat]
    if 1 < len(flat) <= MAX_SPECTRAL_COLUMNS:
        starts.append(_spectral_start(form.z, equations.residuals))
    fits = [_lower_floor(equations, form, np.append(first_mean, start)) for start in starts]
    best = best_root(fits)

    if product(form.z, flat).min() > 0:
        positive = LinearForm(form.z, form.unit, form.has_sigma, positive=True)
        exact = maximize_likelihood(replace(equations, form=positive), np.append(first_mean, flat))
        sd = exact.equations.fitted(exact.coef)[1]
        clear_of_zero = sd.min() > 1e-4 * np.sqrt(equations.weights @ sd**2 / n)
        if exact.converged and clear_of_zero and _loglike(exact) > _loglike(best) - np.log(n):
            best = replace(exact, equations=equations)
    return _with_sign(best, form)


def _lower_floor(equations: DoseEquations, form: LinearForm, coef: FloatArray) -> Root:
    """Lower the floor in stages, so that each fit starts in the basin of the next."""
    iterations = 0
    for floor in FLOORS:
        floored = replace(equations, form=LinearForm(form.z, form.unit, form.has_sigma, floor))
        tolerance = TOLERANCE if floor == FLOORS[-1] else ROUGH_TOLERANCE
        root = maximize_likelihood(floored, coef, tolerance=tolerance * len(equations))
        coef = root.coef
        iterations += root.iterations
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
    z = root.equations.z
    p = root.equations.x.shape[1]
    gamma = form.to_raw @ root.coef[p:]
    sizes = np.abs(gamma) * np.sqrt(np.einsum("i,ij,ij->j", root.equations.weights, z, z))
    sign = -1 if gamma[-1 if form.has_sigma else sizes.argmax()] < 0 else 1
    return replace(root, coef=np.append(root.coef[:p], sign * root.coef[p:]))


def best_root(roots: Iterable[Root]) -> Root:
    """The one with the highest likelihood, among those that converged if any did."""
    return max(roots, key=lambda root: (root.converged, root.value))


def identified(information: Square) -> bool:
    """Whether the data determine every coefficient. Newton's steps pass over those that they do not."""
    return is_definite(information, 1e-10)


def lone_rows(z: Whitened) -> BoolArray:
    """The rows that z gives a variance of their own, as it does for a level with one row."""
    lone = np.empty(z.shape[0], dtype=bool)
    bread = np.linalg.inv(z.products)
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
