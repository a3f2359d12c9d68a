"""From a sample and a variance function to a fitted GPS.

A `DoseProblem` is what a model holds: the equations of ``likelihood.py`` in the form that suits the variance function,
and where to start solving them. `DoseProblem.solve` gives a `DoseSolution`, which is what its results hold: β, θ and σ
in the caller's units, and the distribution of any row's dose. The ways in which a fit is refused come last.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from gpsvar.data.errors import InputError, counted, suggestion, warn
from gpsvar.data.sample import Sample
from gpsvar.description.treatment import Origin
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks, to_array
from gpsvar.numerics.dose_distribution import DoseDistribution, on_scale
from gpsvar.numerics.error_shapes import Residuals
from gpsvar.numerics.families import normal_log_density
from gpsvar.numerics.linalg import cross, gram, inverse, on_diagonal, product, rowwise_product
from gpsvar.numerics.parallel import one_thread
from gpsvar.numerics.partly_sparse import Block
from gpsvar.numerics.standardized import Standardized, Whitened
from gpsvar.stages import DoseFit
from gpsvar.treatment.base import Refit
from gpsvar.treatment.gps.likelihood import (
    DoseEquations,
    Root,
    best_root,
    collapsed_rows,
    fit_by,
    fit_linear,
    identified,
    lone_rows,
    maximize_likelihood,
    maximize_unimodal,
)
from gpsvar.treatment.gps.two_part import DoseParts
from gpsvar.treatment.gps.variance_forms import CustomForm, ExponentialForm, LinearForm, PowerForm, Probe
from gpsvar.treatment.gps.variance_selection import select_variance
from gpsvar.variance import Exponential, SolverForm, VarianceFunction, declared_form, declared_start, has_intercept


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
        elif isinstance(variance, str):
            nearest = suggestion(variance, ["auto"])
            hint = nearest if nearest.endswith("?") else hint
        raise InputError(
            'variance must be "auto", a formula with no left side such as "~ age + sex", or a '
            f"gv.variance.VarianceFunction, not {variance!r}. {hint}"
        )
    formula = "~ 1" if variance.formula is None else variance.formula
    if declared_form(variance) in (SolverForm.EXPONENTIAL, SolverForm.POWER) and not has_intercept(variance):
        formula += " + 1"  # σ is the intercept, and a factor must not repeat it
    return copy.copy(variance), formula


class Columns(Protocol):
    """The matrix z: a variance formula's, or the terms that were chosen for one."""

    @property
    def values(self) -> Any: ...  # an array

    @property
    def names(self) -> list[str]: ...

    @property
    def terms(self) -> Mapping[str, Sequence[int]]: ...

    def transform(self, data: Any) -> FloatArray: ...


@dataclass(frozen=True, eq=False)
class Start:
    """Equations, and the coefficients from which to solve them."""

    equations: DoseEquations
    coef: FloatArray

    @property
    def is_identified(self) -> bool:
        return identified(self.equations.information(self.coef))


class DoseProblem:
    """What is to be fitted. The mean is the linear model of the `parts`, or else `learned`, which is held fixed.

    Attributes
    ----------
    sample : Sample
        The modelled rows: those above any heap, with the dose after any transform.
    variance : VarianceFunction or None
        None stands for "auto".
    beta : ndarray
        The least-squares fit, from which the equations measure the mean's coefficients.
    z : Columns
        The variance's columns, as given or as chosen.
    names : list of str
        The names of θ.
    """

    @one_thread
    def __init__(self, parts: DoseParts, variance: VarianceFunction | None, learned: FloatArray | None = None):
        assert parts.modelled.variance is not None
        self.parts = parts
        self.sample = parts.modelled.sample
        self.variance = variance
        self.learned = learned  # for every row, at a heap too
        self.z: Columns = parts.modelled.variance
        self.names = [name for name in self.z.names if name != "Intercept"]
        self.notes: list[str] = []

        with parts.named_in_errors():
            z = Whitened(parts.modelled.variance.standardized, self.sample.weights)
            self.beta, constant = self._least_squares(z)
            if variance is None:
                self.starts = [self._selected_start(constant.equations)]
            elif declared_form(variance) is SolverForm.NUMERICAL:
                self.starts = self._custom_starts(constant.equations, variance)
            else:
                self.starts = [self._exact_start(constant, variance, z)]

    @property
    def equations(self) -> DoseEquations:
        return self.starts[0].equations

    @property
    def parameter_names(self) -> list[str]:
        """The names of θ and σ among the parameters."""
        names = [f"theta[{name}]" for name in self.names]
        return [*names, "sigma"] if self.equations.form.has_sigma else names

    @one_thread
    def solve(self, method: str) -> DoseSolution:
        """Fit by "iwls" or "ml", and refuse a fit that means nothing."""
        form, start = self.equations.form, self.starts[0]
        with self.parts.named_in_errors():
            if isinstance(form, LinearForm):
                root = fit_linear(self.equations, form)
            elif isinstance(form, CustomForm):
                root = best_root(self._custom_roots(method))
            elif isinstance(form, PowerForm):
                root = fit_by(method, self.equations, start.coef)
            elif self.variance is None:  # a chosen variance starts beside its root
                root = maximize_likelihood(self.equations, start.coef)
            else:
                root = maximize_unimodal(self.equations, start.coef)

            residuals, sd = root.equations.fitted(root.coef)
            self._check_root(root, residuals, sd)
        return DoseSolution(self, root, residuals, sd)

    def _least_squares(self, z: Whitened) -> tuple[FloatArray, Start]:
        """The first fit of the mean, and an exponential form that starts from its constant variance."""
        sample = self.sample
        n = len(sample)
        if self.learned is None:
            columns = self.parts.modelled.mean.standardized
            residuals = sample.treatment.copy()
        else:
            columns = Standardized(np.empty((n, 0)))
            residuals = sample.treatment - self.learned[self.parts.above]
        x = Whitened(columns, sample.weights)

        beta = np.zeros(x.shape[1])
        while True:
            size = residuals @ residuals
            step = x.regress(residuals)
            residuals -= product(x, step)
            beta += step
            # Residuals that are tiny beside the dose hold its rounding errors, which a second fit removes.
            if residuals @ residuals >= 1e-8 * size:
                break

        unit = float(np.sqrt(sample.weights @ residuals**2 / n))
        _check_varies(sample, unit)
        residuals /= unit
        form = ExponentialForm(z, unit)
        equations = DoseEquations(sample.treatment, residuals, x, to_array(z.x), sample.weights, form)
        return beta, Start(equations, np.zeros(x.shape[1] + z.shape[1]))

    def _selected_start(self, constant: DoseEquations) -> Start:
        """The start of ``variance="auto"``, at the terms that it chooses."""
        selection = select_variance(constant, self.sample)
        self.z = selection.terms
        self.names = selection.terms.names[1:]
        self.notes = selection.notes
        self._check_rows(len(self.names) + 1)
        return Start(selection.equations, selection.coef)

    def _exact_start(self, constant: Start, variance: VarianceFunction, z: Whitened) -> Start:
        """The start of a function whose form the solver knows."""
        declared = declared_start(variance, self.names)
        assert declared is not None
        self.names = list(declared)
        unit = constant.equations.form.unit
        p = len(self.beta)

        kind = declared_form(variance)
        if kind is SolverForm.LINEAR:  # its likelihood has many modes, so fit_linear takes its starts from the data
            form = LinearForm(z, unit, has_sigma=len(self.names) < z.shape[1])
            start = Start(replace(constant.equations, form=form), constant.coef)
        else:
            start = self._power_start(constant.equations, z) if kind is SolverForm.POWER else constant
            spread, _ = start.equations.form.coef(np.array([*declared.values(), unit]))
            start = Start(start.equations, np.append(start.coef[:p], spread))

        self._check_rows(len(start.coef) - p)
        if z.shape[1] > 1:
            lone = lone_rows(z)
            if lone.any():
                raise _zero_variance(self.z, lone, variance)
        return start

    def _power_start(self, constant: DoseEquations, z: Whitened) -> Start:
        """A power of the mean needs a start at which every mean has the same sign."""
        x, dose, unit = constant.x, constant.dose, constant.form.unit
        mean = _first_mean(constant)
        coef = np.zeros(x.shape[1])
        if mean.min() * mean.max() <= 0 <= dose.min() * dose.max() and x.shape[1]:
            # Least squares fits small doses worst. Weighted, their means may well keep the dose's sign. So the means
            # are drawn toward their average, until the furthest is a tenth of it.
            average = constant.weights @ dose / len(dose)
            shrinkage = 1 - 0.9 / (1 - (mean / average).min())
            coef += x.regress(shrinkage * (average - mean) / unit)
            mean = mean + unit * product(x, coef)
        if mean.min() * mean.max() <= 0:
            raise _changes_sign(self.sample, _first_mean(constant))

        logs = np.log(np.abs(mean))
        if np.ptp(logs) < 1e-12:
            raise _not_identified(self.variance)
        form = PowerForm(z, unit, typical=float(np.sign(mean[0]) * np.exp(logs.mean())), spread=float(logs.std()))
        return Start(replace(constant, form=form), np.append(coef, np.zeros(1 + z.shape[1])))

    def _custom_starts(self, constant: DoseEquations, variance: VarianceFunction) -> list[Start]:
        """The starts at which a user's g is positive and, if there are such, every parameter has its own effect."""
        mean = _first_mean(constant)
        z = self.z.values
        without_intercept = slice(z.shape[1] - len(self.names), None)
        probe = Probe(variance, mean, z[:, without_intercept], self.names)
        self.names = probe.names
        self._check_rows(probe.size + 1)

        starts = []
        for theta in probe.starts():
            form = CustomForm(variance, probe.uses_mean, without_intercept, constant.form.unit, (mean, z, theta))
            equations = replace(constant, form=form)
            coef = np.zeros(len(self.beta) + probe.size + 1)
            with np.errstate(all="ignore"):
                residuals, sd = equations.fitted(coef)
                coef[-1] = np.log(equations.weights @ (residuals / sd) ** 2 / len(sd)) / 2  # the best log σ at this θ
            if np.isfinite(equations.totals(coef).value):
                starts.append(Start(equations, coef))
        if not starts:
            raise _not_positive(variance)
        return [start for start in starts if start.is_identified] or starts

    def _custom_roots(self, method: str) -> Iterator[Root]:
        """Roots from each start, or from θ = 0 alone if that converges."""
        p = len(self.beta)
        for start in self.starts:
            form = start.equations.form
            assert isinstance(form, CustomForm)
            root = fit_by(method, start.equations, start.coef)
            if root.converged and not _is_determined(root):
                root = replace(root, converged=False)

            if root.converged:  # the finite differences were sized for the start, so they are sized again
                residuals, _ = root.equations.fitted(root.coef)
                theta = form.params(root.coef[p:])[0][:-1]
                resized = form.near(self.sample.treatment - residuals, self.z.values, theta)
                coef = np.r_[root.coef[:p], np.zeros(len(theta)), root.coef[-1]]
                again = fit_by(method, replace(start.equations, form=resized), coef)
                root = replace(again, iterations=root.iterations + again.iterations)

            yield root
            if root.converged and not form.origin.any():
                return

    def _check_rows(self, variance_size: int) -> None:
        n, mean_size = len(self.sample), len(self.beta)
        if n <= mean_size + variance_size:
            raise InputError(
                f"A model needs more rows than parameters, but there are {counted(n)} for "
                f"{mean_size + variance_size} parameters: {mean_size} of the mean and {variance_size} of the "
                "variance. Use fewer terms, or more data."
            )

    def _check_root(self, root: Root, residuals: FloatArray, sd: FloatArray) -> None:
        form = self.equations.form
        if isinstance(form, PowerForm) and not root.converged:
            # A fit that failed with its mean pressed against zero was trying to cross it.
            first, last = _first_mean(self.equations), self.sample.treatment - residuals
            if (first / form.typical).min() <= 0:
                raise _changes_sign(self.sample, first)
            if not (last / form.typical).min() > 1e-3:
                raise _changes_sign(self.sample, last)

        collapsed = collapsed_rows(root, residuals, sd)
        if collapsed.any():
            raise _zero_variance(self.z, collapsed, self.variance)
        if not (root.converged or isinstance(form, LinearForm) or self.starts[0].is_identified):
            raise _not_identified(self.variance)


class DoseSolution:
    """A solved problem, with each modelled row's residual and standard deviation.

    `params` are β, θ and σ, of which β is empty for a learned mean. `jacobian` is their derivative in the root's
    coefficients.
    """

    def __init__(self, problem: DoseProblem, root: Root, residuals: FloatArray, sd: FloatArray) -> None:
        self.problem = problem
        self.root = root
        self.residuals = residuals
        self.sd = sd
        self.form = form = root.equations.form
        self.x = x = root.equations.x

        from_first_fit, self.form_coef = np.split(root.coef, [x.shape[1]])
        self.mean_coef = problem.beta + form.unit * from_first_fit
        spread, spread_jacobian = form.params(self.form_coef)
        self.params = np.append(x.to_raw @ self.mean_coef, spread)
        self.jacobian = on_diagonal(form.unit * x.to_raw, spread_jacobian)
        self.sigma = float(spread[-1]) if form.has_sigma else 1.0
        self.notes = (*problem.parts.notes, *problem.notes, *self._fit_notes())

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
        """Each modelled row's mean: from any coefficients, as the dose less its residual has the dose's rounding."""
        if not len(self.mean_coef):
            return self.problem.sample.treatment - self.residuals
        return rowwise_product(self.x, self.mean_coef)

    @property
    def floor(self) -> float:
        """What was added to every variance, in the dose's own units."""
        return self.form.floor * self.form.unit**2

    @property
    def maximizes_likelihood(self) -> bool:
        return not (self.form.floor or self.root.equations.least_squares)

    @property
    def loglike(self) -> float:
        """The normal log-likelihood of the modelled part."""
        return float(self.problem.sample.weights @ normal_log_density(self.residuals, self.sd))

    def mean_at(self, x: Block) -> FloatArray:
        """The mean at any rows of the mean's matrix."""
        return by_block(lambda rows: self.x.transform(x[rows]) @ self.mean_coef, len(x))

    @np.errstate(all="ignore")
    def sd_at(self, mean: FloatArray, z: FloatArray) -> FloatArray:
        """The standard deviation of any rows. It is not finite where the form is out of bounds."""
        log_sd = by_block(lambda rows: self.form.evaluate(self.form_coef, mean[rows], z[rows])[1].value, len(z))
        return self.form.unit * np.exp(log_sd)

    def distribution(self, mean: FloatArray, sd: FloatArray, data: Any = None) -> DoseDistribution:
        """That of the dose itself, from the modelled mean and spread of the whole sample's rows or of new data."""
        parts = self.problem.parts
        if parts.heap is not None:  # rows like those at the heap may lie far beyond the ones that were fitted
            mean = np.maximum(mean, on_scale(parts.heap, log=parts.log))
            sd = sd.clip(self.sd.min(), self.sd.max())
        return DoseDistribution(mean, sd, log=parts.log, heap=parts.heap, heap_chance=parts.heap_chance(data))

    def dose_fit(self, mean_origin: Origin, refit: Refit | None = None) -> DoseFit:
        """What a design needs of it."""
        problem = self.problem
        origin = replace(
            mean_origin,
            mean_terms=tuple(term for term in problem.parts.modelled.mean.terms if term != "Intercept"),
            variance="auto" if problem.variance is None else type(problem.variance).__name__,
            variance_terms=tuple(term for term in problem.z.terms if term != "Intercept"),
            floored=bool(self.floor),
        )
        residuals = Residuals(self.residuals / self.sd, problem.sample.weights)
        distribution = replace(self.distribution(*self._moments_of_all()), residuals=residuals)
        return DoseFit(problem.parts.sample, **vars(distribution), notes=self.notes, without=refit, origin=origin)

    def _moments_of_all(self) -> tuple[FloatArray, FloatArray]:
        """Every row's mean and standard deviation. For one at a heap, they are those that it would have above it."""
        problem, parts = self.problem, self.problem.parts
        if parts.heap is None:
            return self.mean, self.sd

        mean = problem.learned
        if mean is None:
            mean = self.mean_at(parts.modelled.mean.transform(parts.frame))
        sd = self.sd_at(mean, problem.z.transform(parts.frame))
        sd[np.isnan(sd)] = self.sd.min()
        return mean, sd


def by_block(function: Callable[[slice], FloatArray], n: int) -> FloatArray:
    """A value for each of n rows, computed a block of them at a time."""
    return np.concatenate([np.empty(0), *map(function, blocks(n))])


def _first_mean(equations: DoseEquations) -> FloatArray:
    """Each row's mean by least squares."""
    return equations.dose - equations.form.unit * equations.residuals


def _is_determined(root: Root) -> bool:
    """Whether θ has neither run off to where g ignores it, nor lies along a ridge.

    The expected information needs no second differences, whose rounding errors would hide a ridge.
    """
    information = root.equations.information(root.coef)
    return identified(information) and bool(information.diagonal().min() > 1e-14 * len(root.equations))


def _check_varies(sample: Sample, residual_sd: float) -> None:
    dose = sample.treatment
    if residual_sd <= 1e-10 * np.ptp(dose) + 1e-15 * max(dose.max(), -dose.min()):
        raise InputError(
            f"The dose must vary among units with the same covariates, but they fit {sample.name!r} exactly. "
            "Leave out any term that is computed from the dose."
        )


def _zero_variance(z: Columns, rows: BoolArray, variance: object) -> InputError:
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


def _changes_sign(sample: Sample, mean: FloatArray) -> InputError:
    return InputError(
        f"Power needs a mean that keeps one sign, but the fitted mean of {sample.name!r} runs from "
        f'{mean.min():.4g} to {mean.max():.4g}. Use variance="auto" or a formula such as "~ age", or model a '
        "dose that is positive and has not been centred."
    )


def _not_identified(variance: object) -> InputError:
    return InputError(
        f"Each parameter of the variance must change it in its own way, but those of {variance!r} cannot be "
        "told apart from each other or from σ, which already multiplies g. Drop a parameter that only rescales "
        "g. A power of the mean needs a mean that varies, and not with the variance's own terms alone."
    )


def _not_positive(variance: object) -> InputError:
    return InputError(
        f"g must be positive and finite in every row near the start of the search, but that of {variance!r} is "
        "not. Give other values as start=[...]. For a g that crosses zero, use gv.variance.Linear."
    )
