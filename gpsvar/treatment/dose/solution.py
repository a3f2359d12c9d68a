"""A fitted mean and variance in the caller's own units, with their covariance."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from gpsvar.data.errors import counted, listed, warn
from gpsvar.data.limits import check_covariance
from gpsvar.inference.coefficients import around, in_raw_terms, sandwich
from gpsvar.inference.jackknife import Equations, jackknife, jackknife_df
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, IntArray, blocks
from gpsvar.numerics.linalg import (
    Square,
    cross,
    exact_inverse,
    gram,
    inverse,
    leverages,
    on_diagonal,
    quadratic,
    rowwise_product,
)
from gpsvar.numerics.matrices import lone_columns
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.numerics.threads import one_thread
from gpsvar.treatment.dose.equations import evaluate_form
from gpsvar.treatment.dose.problem import DoseProblem
from gpsvar.treatment.dose.variance_forms import LOG_SIGMA_LIMIT
from gpsvar.treatment.dose.variance_score import is_complex


class DoseSolution:
    """A solved problem. `params` are β, θ and σ, of which β is empty for a learned mean."""

    @one_thread
    def __init__(self, problem: DoseProblem, method: str, cov_type: str) -> None:
        self.problem, self.cov_type = problem, cov_type
        self.root, self.residuals, self.sd = problem.solve(method)
        self.form, self.x = self.root.equations.form, self.root.equations.x
        self.mean_coef, self.form_coef = np.split(self.root.coef, [self.x.shape[1]])
        self.mean_coef = problem.beta + self.form.unit * self.mean_coef
        spread, slope = self.form.params(self.form_coef)
        self.params = np.append(self.x.to_raw @ self.mean_coef, spread)
        self.sigma = float(spread[-1]) if self.form.has_sigma else 1.0
        self._slope = on_diagonal(self.form.unit * self.x.to_raw, slope)
        self.notes = (*problem.notes, *self._fit_notes())

    def _fit_notes(self) -> list[str]:
        """What every later stage should repeat."""
        notes = []
        if not self.root.converged:
            notes.append(
                warn(
                    f"The model of {self.problem.sample.name!r} did not converge, so its estimates cannot be "
                    "trusted and have no standard errors. The variance function may have no best θ on these "
                    "data: use a simpler one, or give it another start."
                )
            )
        if self.form.floor:
            notes.append(
                "The linear g reaches or nears zero, where the likelihood has no maximum. A floor of "
                f"{self.floor:.4g} ({self.form.floor:.0%} of the least-squares residual variance) was added to "
                "every variance, and is in the fitted sd, the GPS and the log-likelihood."
            )
        return notes

    @cached_property
    @one_thread
    def mean(self) -> FloatArray:
        """From any coefficients: the dose less its residual would keep a trace of the dose in its rounding."""
        if not len(self.mean_coef):
            return self.problem.sample.treatment - self.residuals
        return rowwise_product(self.x, self.mean_coef)

    @property
    def floor(self) -> float:
        return self.form.floor * self.form.unit**2

    @property
    def _jackknifed(self) -> tuple[Equations, int, FloatArray, IntArray | None]:
        equations, coef = self.root.equations, self.root.coef
        clusters = self.problem.sample.clusters
        return lambda rows: equations.terms(coef, rows)[1], len(equations), equations.totals(coef)[2], clusters

    @cached_property
    @one_thread
    def _covariance(self) -> tuple[FloatArray, FloatArray]:
        """That of the solver's coefficients, and the directions that it cannot see."""
        equations, coef = self.root.equations, self.root.coef
        check_covariance(len(coef))
        nothing = np.zeros((len(coef), len(coef)))
        if not self.root.converged:
            return nothing + np.nan, nothing
        same = sparse.eye_array(len(coef), format="csr") if self._is_sparse else np.eye(len(coef))
        if self.cov_type == "robust":
            covariance, lost = (None, nothing) if self._is_sparse else jackknife(*self._jackknifed)
            return self._sandwich(same) if covariance is None or self._is_survey else covariance, lost
        if self.maximizes_likelihood:
            return in_raw_terms(same, exact_inverse(equations.totals(coef)[2]).__matmul__), nothing
        bread = exact_inverse(equations.totals(coef, expected=True)[2])
        return around(equations.score_variance(coef), bread, same), nothing

    @property
    def _is_sparse(self) -> bool:
        return isinstance(self.x.x, PartlySparse)

    @property
    def _is_survey(self) -> bool:
        return self.problem.sample.survey_strata is not None

    def _sandwich(self, to_raw: Square) -> FloatArray:
        """In place of the jackknife. A survey has the plain one. A sparse mean's scores allow for their leverage."""
        (equations, n, curvature, _), sampling = self._jackknifed, sampling_of(self.problem.sample)
        scores = np.hstack([equations(rows).score for rows in blocks(n)])
        if not self._is_survey:
            precision = self.problem.sample.weights * (self.form.unit / self.sd) ** 2
            scores[0] = sampling.left_out(self.x, inverse(gram(self.x, precision)), precision, scores[0], power=1)
        rows = Computed(n, to_raw.shape[0], lambda rows: equations(rows).expand(scores[:, rows]).T)
        return sandwich(sampling, rows, exact_inverse(curvature), to_raw)

    @property
    def maximizes_likelihood(self) -> bool:
        return not (self.form.floor or self.root.equations.least_squares)

    @cached_property
    def covariance(self) -> FloatArray:
        slope = self._slope * self._widening()[:, None] if self._widens else self._slope
        covariance = slope @ (slope @ self._covariance[0]).T
        covariance += covariance.T
        covariance /= 2
        return covariance

    @property
    def _widens(self) -> bool:
        return bool(self.form.floor) and self.cov_type == "robust" and self.root.converged and not self._is_sparse

    @one_thread
    def _widening(self) -> FloatArray:
        """After a floored fit, the few rows near g = 0 supply most of θ's variance, which is then itself uncertain.

        Its errors grow by the factor that gives their 95% intervals as many degrees of freedom as there are such rows.
        """
        factors, p = np.ones(len(self.params)), len(self.mean_coef)
        usual = min(sampling_of(self.problem.sample).df, 1e12)
        df = np.minimum(jackknife_df(*self._jackknifed, self._slope[p:]), usual)
        factors[p:] = special.stdtrit(df, 0.975) / special.stdtrit(usual, 0.975)
        return factors

    @property
    def unsupported(self) -> BoolArray:
        """The parameters that cannot be estimated without some one row or cluster."""
        if isinstance(self.x.x, PartlySparse):
            lone = lone_columns(self.x.x, self.problem.sample.clusters) | _set_by_one_row(self.x)
            return np.pad(lone, (0, len(self.params) - len(lone)))
        reach = np.einsum("ij,ij->i", self._slope @ self._covariance[1], self._slope)
        reach /= np.einsum("ij,ij->i", self._slope, self._slope)
        return reach > 1e-9 * np.trace(self._covariance[1])

    def inference_notes(self, names: list[str]) -> list[str]:
        """What a reader of the standard errors should know."""
        sample, notes = self.problem.sample, []
        if self.problem.variance is None and self.problem.names:
            notes.append("The errors of θ take the chosen terms as given, so their p-values are too small.")
        if self._widens:
            notes.append("The errors of θ are widened, as few rows supply most of their variance after a floored fit.")
        if self.cov_type == "nonrobust":
            notes.append("The standard errors assume normal errors and the right variance function.")
            if is_complex(sample):
                notes.append('They ignore the clusters or the sampling: cov_type="robust" allows for both.')
        elif (unsupported := self.unsupported).any():
            notes.append(
                f"The standard errors are too small for {counted(unsupported.sum(), 'coefficient')} that one "
                f"{'row' if sample.clusters is None else 'cluster'} alone determines: "
                f"{listed(np.array(names)[unsupported])}."
            )
        if self.form.has_sigma and abs(np.log(self.sigma)) > LOG_SIGMA_LIMIT - 1e-6:
            notes.append(
                "σ is the standard deviation where z is zero, which is so far from the data that σ is shown at "
                "the limit of floating point. Nothing else is affected. To read σ, use center() in the variance."
            )
        return notes

    def mean_at(self, x: Block) -> FloatArray:
        return _by_block(lambda rows: self.x.transform(x[rows]) @ self.mean_coef, len(x))

    @one_thread
    def mean_variance_at(self, x: Block) -> FloatArray:
        """The sampling variance of the fitted mean."""
        p = x.shape[1]
        covariance = self._covariance[0][:p, :p]
        return self.form.unit**2 * _by_block(
            lambda rows: quadratic(self.x.transform(x[rows]), covariance), len(x)
        ).clip(0)

    @np.errstate(all="ignore")
    def sd_at(self, mean: FloatArray, z: FloatArray) -> FloatArray:
        """The standard deviation. It is not finite where the form is out of bounds."""
        log_sd = _by_block(lambda rows: evaluate_form(self.form, self.form_coef, mean[rows], z[rows])[1].value, len(z))
        return self.form.unit * np.exp(log_sd)


def _set_by_one_row(x: Any) -> BoolArray:
    """The coefficients that a row of leverage 1 moves, as the only row of a reference level moves every level's."""
    n = x.shape[0]
    bread = inverse(gram(x, np.ones(n)))
    alone = leverages(x, bread) > 1 - 1e-8
    return np.abs(x.to_raw @ (bread @ cross(x, alone * (2 + np.cos(np.arange(n)))))) * x.scale > 1e-8


def _by_block(function: Callable[[slice], FloatArray], n: int) -> FloatArray:
    return np.concatenate([np.empty(0), *map(function, blocks(n))])
