"""A sample with a mean and a variance function: from these to equations, and to their checked root."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpsvar.data.errors import InputError, suggestion
from gpsvar.data.intake import Intake
from gpsvar.numerics.arrays import FloatArray, to_array
from gpsvar.numerics.linalg import product
from gpsvar.numerics.standardized import Standardized, Whitened
from gpsvar.numerics.threads import one_thread
from gpsvar.treatment.dose import fit_checks
from gpsvar.treatment.dose.auto_variance import select
from gpsvar.treatment.dose.custom_form import CustomForm, Probe
from gpsvar.treatment.dose.equations import DoseEquations
from gpsvar.treatment.dose.floored_fit import fit_linear
from gpsvar.treatment.dose.iwls import Root, climb, fit_from, identified, quick_climb
from gpsvar.treatment.dose.variance_forms import ExponentialForm, LinearForm, PowerForm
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
    def __init__(self, intake: Intake, variance: VarianceFunction | None, learned: FloatArray | None = None):
        assert intake.variance is not None
        self.sample, self.variance = intake.sample, variance
        self.z: fit_checks.Columns = intake.variance
        self.notes: list[str] = []
        sample, n = self.sample, len(self.sample)
        x = Whitened(intake.mean.standardized if learned is None else Standardized(np.empty((n, 0))), sample.weights)
        self.beta, residuals = _least_squares(x, sample.treatment - (0 if learned is None else learned))
        unit = float(np.sqrt(sample.weights @ residuals**2 / n))
        fit_checks.check_varies(sample, unit)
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
        fit_checks.check_rows(n, x.shape[1], len(self.starts[0].coef) - x.shape[1])
        exact = variance is not None and declared_form(variance) is not SolverForm.NUMERICAL
        if exact and z.shape[1] > 1 and (lone := fit_checks.lone_rows(z)).any():
            raise fit_checks.zero_variance(self.z, lone, variance)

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
        if (collapsed := fit_checks.collapsed_rows(root, residuals, sd)).any():
            raise fit_checks.zero_variance(self.z, collapsed, self.variance)
        if not (root.converged or isinstance(form, LinearForm) or _can_start(self.starts[0])):
            raise fit_checks.not_identified(self.variance)
        return root, residuals, sd

    def _check_sign(self, mean: FloatArray, typical: float) -> None:
        """A fit of Power that failed with its mean pressed against zero was trying to cross it."""
        first = self.first_mean
        if (first / typical).min() <= 0 or not (mean / typical).min() > 1e-3:
            raise fit_checks.changes_sign(self.sample, first if (first / typical).min() <= 0 else mean)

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
            raise fit_checks.changes_sign(self.sample, self.first_mean)
        logs = np.log(np.abs(mean))
        if np.ptp(logs) < 1e-12:
            raise fit_checks.not_identified(self.variance)
        form = PowerForm(z, unit, float(np.sign(mean[0]) * np.exp(logs.mean())), float(logs.std()))
        return Start(replace(self.equations, form=form), np.append(coef, np.zeros(1 + z.shape[1])))

    def _custom_starts(self, variance: VarianceFunction) -> list[Start]:
        """The starts at which g is positive and, if there are such, every parameter has its own effect."""
        mean, z = self.first_mean, self.z.values
        columns = slice(z.shape[1] - len(self.names), None)
        probe = Probe(variance, mean, z[:, columns], self.names)
        self.names = probe.names
        fit_checks.check_rows(len(mean), len(self.beta), probe.size + 1)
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
            raise fit_checks.not_positive(variance)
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
