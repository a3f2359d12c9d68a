"""A sample with a mean and a variance function: from these to equations, and to their checked root."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse, special

from gpsvar.data.errors import InputError, counted, listed, suggestion, warn
from gpsvar.data.formula.limits import check_covariance
from gpsvar.data.sample import ModelData, Sample
from gpsvar.inference.coefficients import around, in_raw_terms, sandwich
from gpsvar.inference.jackknife import Equations, jackknife, jackknife_df
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, IntArray, blocks, to_array
from gpsvar.numerics.linalg import (
    Square,
    cross,
    exact_inverse,
    gram,
    inverse,
    leverages,
    on_diagonal,
    product,
    quadratic,
    rowwise_product,
)
from gpsvar.numerics.matrices import lone_columns
from gpsvar.numerics.parallel import one_thread
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.numerics.standardized import Standardized, Whitened
from gpsvar.treatment.gps.likelihood import (
    DoseEquations,
    Root,
    climb,
    collapsed_rows,
    evaluate_form,
    fit_from,
    fit_linear,
    identified,
    lone_rows,
    quick_climb,
)
from gpsvar.treatment.gps.variance_forms import (
    LOG_SIGMA_LIMIT,
    CustomForm,
    ExponentialForm,
    LinearForm,
    PowerForm,
    Probe,
)
from gpsvar.treatment.gps.variance_selection import is_complex, select
from gpsvar.variance import Exponential, SolverForm, VarianceFunction, declared_form, declared_start


def read_variance(variance: Any) -> tuple[VarianceFunction | None, str]:
    """The function that `variance=` stands for, or None for "auto", and the formula of its z."""
    if isinstance(variance, str) and variance == "auto":
        return None, "~ 1"
    if isinstance(variance, str) and "~" in variance:
        variance = Exponential(variance)
    if not isinstance(variance, VarianceFunction):
        hint = "For a constant variance write '~ 1'."
        if isinstance(variance, type) and issubclass(variance, VarianceFunction):
            hint = f"Call the class, as in {variance.__name__}(...)."
        elif isinstance(variance, str) and (nearest := suggestion(variance, ["auto"])).endswith("?"):
            hint = nearest
        raise InputError(
            'variance must be "auto", a formula with no left side such as "~ age + sex", or a '
            f"gv.variance.VarianceFunction, not {variance!r}. {hint}"
        )
    formula = "~ 1" if variance.formula is None else variance.formula
    if declared_form(variance) in (SolverForm.EXPONENTIAL, SolverForm.POWER) and not variance._has_intercept:
        formula += " + 1"  # σ is the intercept, and a factor must not repeat it
    return copy.copy(variance), formula


@dataclass(frozen=True, eq=False)
class Start:
    """Equations, and the coefficients from which to solve them."""

    equations: DoseEquations
    coef: FloatArray


class DoseProblem:
    """What is to be fitted. The mean is the intake's linear model, or else `learned`, which is held fixed.

    `equations` are those of the likelihood, `beta` is the first fit from which they measure the mean's
    coefficients, and `names` are θ's.
    """

    @one_thread
    def __init__(self, intake: ModelData, variance: VarianceFunction | None, learned: FloatArray | None = None):
        assert intake.variance is not None
        self.sample, self.variance = intake.sample, variance
        self.z: Columns = intake.variance
        self.notes: list[str] = []
        sample, n = self.sample, len(self.sample)
        x = Whitened(intake.mean.standardized if learned is None else Standardized(np.empty((n, 0))), sample.weights)
        self.beta, residuals = _least_squares(x, sample.treatment - (0 if learned is None else learned))
        unit = float(np.sqrt(sample.weights @ residuals**2 / n))
        check_varies(sample, unit)
        residuals /= unit
        z = Whitened(intake.variance.standardized, sample.weights)
        form = ExponentialForm(z, unit)
        self.equations = DoseEquations(sample.treatment, residuals, x, to_array(z.x), sample.weights, form)
        self.names = [name for name in self.z.names if name != "Intercept"]
        self.starts = [Start(self.equations, np.zeros(x.shape[1] + z.shape[1]))]

        if variance is None:
            self.z, equations, coef, self.notes = select(self.equations, sample)
            self.names, self.starts = self.z.names[1:], [Start(equations, coef)]
        elif declared_form(variance) is SolverForm.NUMERICAL:
            self.starts = self._custom_starts(variance)
        else:
            self.starts = [self._exact_start(variance, z)]
        self.equations = self.starts[0].equations
        check_rows(n, x.shape[1], len(self.starts[0].coef) - x.shape[1])
        exact = variance is not None and declared_form(variance) is not SolverForm.NUMERICAL
        if exact and z.shape[1] > 1 and (lone := lone_rows(z)).any():
            raise zero_variance(self.z, lone, variance)

    @property
    def parameter_names(self) -> list[str]:
        """The names of θ and σ among the parameters."""
        names = [f"theta[{name}]" for name in self.names]
        return [*names, "sigma"] if self.equations.form.has_sigma else names

    @property
    def first_mean(self) -> FloatArray:
        return self.sample.treatment - self.equations.form.unit * self.equations.residuals

    def solve(self, method: str) -> tuple[Root, FloatArray, FloatArray]:
        """The root, with each row's residual and standard deviation."""
        form = self.equations.form
        if isinstance(form, LinearForm):
            root = fit_linear(self.equations, form)
        elif isinstance(form, CustomForm):
            root = max(self._custom_roots(method), key=lambda root: (root.converged, root.value))
        elif isinstance(form, PowerForm):
            root = fit_from(self.equations, self.starts[0].coef, method)
        else:  # a chosen variance starts beside its root
            root = (climb if self.variance is None else quick_climb)(self.equations, self.starts[0].coef)
        residuals, sd = root.equations.fitted(root.coef)
        if isinstance(form, PowerForm) and not root.converged:
            self._check_sign(self.sample.treatment - residuals, form.typical)
        if (collapsed := collapsed_rows(root, residuals, sd)).any():
            raise zero_variance(self.z, collapsed, self.variance)
        if not (root.converged or isinstance(form, LinearForm) or _can_start(self.starts[0])):
            raise not_identified(self.variance)
        return root, residuals, sd

    def _check_sign(self, mean: FloatArray, typical: float) -> None:
        """A fit of Power that failed with its mean pressed against zero was trying to cross it."""
        first = self.first_mean
        if (first / typical).min() <= 0 or not (mean / typical).min() > 1e-3:
            raise changes_sign(self.sample, first if (first / typical).min() <= 0 else mean)

    def _exact_start(self, variance: VarianceFunction, z: Whitened) -> Start:
        """The start of a function whose form the solver knows."""
        declared, kind, start = declared_start(variance, self.names), declared_form(variance), self.starts[0]
        assert declared is not None
        self.names, unit = list(declared), self.equations.form.unit
        if kind is SolverForm.LINEAR:  # its likelihood has many modes, so fit_linear takes its starts from the data
            form = LinearForm(z, unit, has_sigma=len(self.names) < z.shape[1])
            return replace(start, equations=replace(self.equations, form=form))
        if kind is SolverForm.POWER:
            start = self._power_start(z)
        spread = start.equations.form.coef(np.array([*declared.values(), unit]))[0]
        return replace(start, coef=np.append(start.coef[: len(self.beta)], spread))

    def _power_start(self, z: Whitened) -> Start:
        x, unit, dose, weights = self.equations.x, self.equations.form.unit, self.sample.treatment, z.weights
        mean, coef = self.first_mean, np.zeros(x.shape[1])
        if mean.min() * mean.max() <= 0 <= dose.min() * dose.max() and x.shape[1]:
            # Least squares fits small doses worst. Weighted, their means may well keep the dose's sign.
            average = weights @ dose / len(dose)
            coef += x.regress((1 - 0.9 / (1 - (mean / average).min())) * (average - mean) / unit)
            mean = mean + unit * product(x, coef)
        if mean.min() * mean.max() <= 0:
            raise changes_sign(self.sample, self.first_mean)
        logs = np.log(np.abs(mean))
        if np.ptp(logs) < 1e-12:
            raise not_identified(self.variance)
        form = PowerForm(z, unit, float(np.sign(mean[0]) * np.exp(logs.mean())), float(logs.std()))
        return Start(replace(self.equations, form=form), np.append(coef, np.zeros(1 + z.shape[1])))

    def _custom_starts(self, variance: VarianceFunction) -> list[Start]:
        """The starts at which g is positive and, if there are such, every parameter has its own effect."""
        mean, z = self.first_mean, self.z.values
        columns = slice(z.shape[1] - len(self.names), None)
        probe = Probe(variance, mean, z[:, columns], self.names)
        self.names = probe.names
        check_rows(len(mean), len(self.beta), probe.size + 1)
        starts = []
        for theta in probe.starts():
            form = CustomForm(variance, probe.uses_mean, columns, self.equations.form.unit, (mean, z, theta))
            equations, coef = replace(self.equations, form=form), np.zeros(len(self.beta) + probe.size + 1)
            with np.errstate(all="ignore"):
                ratio = np.divide(*equations.fitted(coef))
                coef[-1] = np.log(equations.weights @ ratio**2 / len(ratio)) / 2
            if np.isfinite(equations.totals(coef)[0]):
                starts.append(Start(equations, coef))
        if not starts:
            raise not_positive(variance)
        return [start for start in starts if _can_start(start)] or starts

    def _custom_roots(self, method: str) -> Iterator[Root]:
        """Roots from each start, or from θ = 0 alone if that converges."""
        for start in self.starts:
            root = fit_from(start.equations, start.coef, method)
            form, p = root.equations.form, len(self.beta)
            assert isinstance(form, CustomForm)
            if root.converged and not _is_determined(root):
                root = replace(root, converged=False)
            if root.converged:  # the finite differences were sized for the start
                mean = self.sample.treatment - root.equations.fitted(root.coef)[0]
                resized = form.near(mean, self.z.values, form.params(root.coef[p:])[0][:-1])
                coef = np.r_[root.coef[:p], np.zeros(len(form.origin)), root.coef[-1]]
                again = fit_from(replace(start.equations, form=resized), coef, method)
                root = replace(again, iterations=root.iterations + again.iterations)
            yield root
            if root.converged and not form.origin.any():
                return


def _can_start(start: Start) -> bool:
    return identified(start.equations.totals(start.coef, expected=True)[2])


def _is_determined(root: Root) -> bool:
    """Whether θ has neither run off to where g ignores it, nor lies along a ridge.

    The expected information needs no second differences, whose rounding errors would hide a ridge.
    """
    information = root.equations.totals(root.coef, expected=True)[2]
    return identified(information) and bool(information.diagonal().min() > 1e-14 * len(root.equations))


def _least_squares(x: Whitened, y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Coefficients and residuals. `y` is overwritten."""
    coef = np.zeros(x.shape[1])
    while True:
        size, step = y @ y, x.regress(y)
        y -= product(x, step)
        coef += step
        # Residuals that are tiny beside y hold its rounding errors, which a second fit removes.
        if y @ y >= 1e-8 * size:
            return coef, y


# A fitted mean and variance in the caller's own units, with their covariance.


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


# The ways in which a dose's variance cannot be fitted, and what to tell the caller.


class Columns(Protocol):
    """The matrix z: a variance formula's, or the terms that were chosen for one."""

    @property
    def values(self) -> Any: ...  # an array

    @property
    def names(self) -> list[str]: ...

    @property
    def terms(self) -> Mapping[str, Sequence[int]]: ...

    def transform(self, data: Any) -> FloatArray: ...


def check_varies(sample: Sample, residual_sd: float) -> None:
    dose = sample.treatment
    if residual_sd <= 1e-10 * np.ptp(dose) + 1e-15 * max(dose.max(), -dose.min()):
        raise InputError(
            f"The dose must vary among units with the same covariates, but they fit {sample.name!r} exactly. "
            "Leave out any term that is computed from the dose."
        )


def check_rows(n: int, mean_size: int, variance_size: int) -> None:
    if n <= mean_size + variance_size:
        raise InputError(
            f"A model needs more rows than parameters, but there are {counted(n)} for "
            f"{mean_size + variance_size} parameters: {mean_size} of the mean and {variance_size} of the "
            "variance. Use fewer terms, or more data."
        )


def zero_variance(z: Columns, rows: BoolArray, variance: object) -> InputError:
    """The error for rows whose variance goes to zero. It names the term that best sets them apart."""

    def explained(term: str) -> float:
        columns = Standardized(np.column_stack([np.ones(len(rows)), z.values[:, z.terms[term]]]))
        totals = cross(columns, rows.astype(float))
        return float(totals @ inverse(gram(columns, np.ones(len(rows)))) @ totals)

    terms = [term for term in z.terms if term != "Intercept"]
    cause = f"the term {max(terms, key=explained)!r}" if terms else repr(variance)
    return InputError(
        f"The variance must stay above zero, but {cause} drives it to zero in {counted(rows.sum())}, which "
        "the mean can fit exactly. That happens in a level with very few rows or only one dose, or at a far "
        "outlier. Merge rare levels, transform the term, leave those rows out, or use a simpler variance."
    )


def changes_sign(sample: Sample, mean: FloatArray) -> InputError:
    return InputError(
        f"Power needs a mean that keeps one sign, but the fitted mean of {sample.name!r} runs from "
        f'{mean.min():.4g} to {mean.max():.4g}. Use variance="auto" or a formula such as "~ age", or model a '
        "dose that is positive and has not been centred."
    )


def not_identified(variance: object) -> InputError:
    return InputError(
        f"Each parameter of the variance must change it in its own way, but those of {variance!r} cannot be "
        "told apart from each other or from σ, which already multiplies g. Drop a parameter that only rescales "
        "g. A power of the mean needs a mean that varies, and not with the variance's own terms alone."
    )


def not_positive(variance: object) -> InputError:
    return InputError(
        f"g must be positive and finite in every row near the start of the search, but that of {variance!r} is "
        "not. Give other values as start=[...]. For a g that crosses zero, use gv.variance.Linear."
    )
