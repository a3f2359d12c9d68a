"""Variance functions as the solver sees them: the log standard deviation and its derivatives.

A form is tied to one sample. It works in coordinates that are free of units and origins: the dose is divided
by `unit`, and z is standardized. Each row's standard deviation depends on the coefficients through a few
linear indices, of which the mean is always number 0.

The exponential, power and linear forms have exact derivatives. A user's own g has numerical ones, and whatever it
does not declare about its parameters is found by a `Probe`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from gpsvar.data.errors import InputError
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.linalg import solve_scaled
from gpsvar.numerics.standardized import Whitened
from gpsvar.variance import VarianceFunction, declared_start

# σ is the standard deviation at z = 0, which may lie far outside the data. Beyond this, its square overflows.
LOG_SIGMA_LIMIT = 300.0

STEP = 2e-4  # the change in log g over a finite difference: rounding and truncation then each cost 1e-8
EXTRA_PARAMETERS = 6  # how many more parameters than columns of z are looked for


class LogSd(NamedTuple):
    """log(sd/unit) for m rows, with its derivatives in the k indices. A last axis of 1 stands for all rows."""

    value: FloatArray
    slope: FloatArray  # k by m
    curvature: FloatArray | None  # k by k by m; None for zero


class Form(ABC):
    """A variance function in the solver's coordinates.

    ``to_raw @ coef + shift`` is (θ, log σ), unless the subclass has its own `params` and `coef`.
    """

    uses_mean = False
    has_sigma = True
    floor = 0.0  # added to the variance, in units of unit²
    unit: float
    to_raw: FloatArray
    shift: FloatArray

    @abstractmethod
    def designs(self, z: FloatArray) -> list[FloatArray]:
        """For each index but the mean, its coefficients by the rows of z."""

    @abstractmethod
    def log_sd(self, mean: FloatArray, z: FloatArray, indices: list[FloatArray]) -> LogSd:
        """The log standard deviation at these indices. It is not finite where they are out of bounds."""

    def evaluate(self, coef: FloatArray, mean: FloatArray, z: FloatArray) -> tuple[list[FloatArray], LogSd]:
        """The designs and the log standard deviation of any rows."""
        designs = self.designs(z)
        indices = []
        start = 0
        for design in designs:
            indices.append(coef[start : start + len(design)] @ design)
            start += len(design)
        return designs, self.log_sd(mean, z, indices)

    def params(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        """(θ, σ), and its derivative in the coefficients."""
        params = self.to_raw @ coef + self.shift
        slope = self.to_raw.copy()
        params[-1] = np.exp(np.clip(params[-1], -LOG_SIGMA_LIMIT, LOG_SIGMA_LIMIT))
        slope[-1] *= params[-1]
        return params, slope

    def coef(self, params: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The coefficients at (θ, σ), and their derivative in it."""
        inverse = solve_scaled(self.to_raw, np.eye(len(params)))
        coef = inverse @ (np.append(params[:-1], np.log(params[-1])) - self.shift)
        inverse[:, -1] /= params[-1]
        return coef, inverse

    def bend(self, params: FloatArray, score: FloatArray) -> FloatArray:
        """What the curvature of `coef` adds to the Hessian in (θ, σ), given the score in (θ, σ)."""
        return np.diag(np.append(np.zeros(len(params) - 1), -score[-1] / params[-1]))


class ExponentialForm(Form):
    """log sd = z'θ + log σ. The first column of z is the intercept."""

    def __init__(self, z: Whitened, unit: float) -> None:
        self.z, self.unit = z, unit
        self.to_raw = np.roll(z.to_raw, -1, axis=0)
        self.shift = np.append(np.zeros(z.shape[1] - 1), np.log(unit))

    def designs(self, z: FloatArray) -> list[FloatArray]:
        return [self.z.transform(z).T]

    def log_sd(self, mean: FloatArray, z: FloatArray, indices: list[FloatArray]) -> LogSd:
        return LogSd(indices[0], np.array([[0.0], [1.0]]), None)


class PowerForm(ExponentialForm):
    """log sd = θ₀·log|μ| + z'θ + log σ, for means of the same sign as `typical`."""

    uses_mean = True

    def __init__(self, z: Whitened, unit: float, typical: float, spread: float) -> None:
        super().__init__(z, unit)
        self.typical, self.spread = typical, spread  # log|μ| is centred and scaled like the columns of z
        self.to_raw = block_diag(1 / spread, self.to_raw)
        self.to_raw[-1, 0] = -np.log(abs(typical)) / spread
        self.shift = np.append(0, self.shift)

    def designs(self, z: FloatArray) -> list[FloatArray]:
        return [np.ones((1, len(z))), *super().designs(z)]

    def log_sd(self, mean: FloatArray, z: FloatArray, indices: list[FloatArray]) -> LogSd:
        power, rest = indices
        level = np.log(mean / self.typical) / self.spread
        rate = self.unit / mean  # the derivative of log|μ|

        curvature = np.zeros((3, 3, len(mean)))
        curvature[0, 0] = -power * rate**2 / self.spread
        curvature[0, 1] = curvature[1, 0] = rate / self.spread
        slope = np.array([power * curvature[0, 1], level, np.ones(len(mean))])
        return LogSd(power * level + rest, slope, curvature)


class LinearForm(Form):
    """sd² = s² + floor, where s = z'γ. With an intercept, which is z's first column, γ = σ·(1, θ)."""

    def __init__(self, z: Whitened, unit: float, has_sigma: bool, floor: float = 0.0, *, positive: bool = False):
        self.z = z
        self.unit = unit
        self.has_sigma = has_sigma
        self.floor = floor
        self.positive = positive  # whether a row with s below zero is out of bounds
        self.to_raw = unit * (np.roll(z.to_raw, -1, axis=0) if has_sigma else z.to_raw)

    def designs(self, z: FloatArray) -> list[FloatArray]:
        return [self.z.transform(z).T]

    def log_sd(self, mean: FloatArray, z: FloatArray, indices: list[FloatArray]) -> LogSd:
        s = indices[0]
        variance = s**2 + self.floor
        slope, curvature = np.zeros((2, len(s))), np.zeros((2, 2, len(s)))
        slope[1] = s / variance
        curvature[1, 1] = 1 / variance - 2 * slope[1] ** 2
        return LogSd(np.log(s) if self.positive else np.log(variance) / 2, slope, curvature)

    def params(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        params = self.to_raw @ coef
        slope = self.to_raw.copy()
        if self.has_sigma:
            params[:-1] /= params[-1]
            slope[:-1] = (slope[:-1] - np.outer(params[:-1], slope[-1])) / params[-1]
        return params, slope

    def coef(self, params: FloatArray) -> tuple[FloatArray, FloatArray]:
        inverse = solve_scaled(self.to_raw, np.eye(len(params)))
        if not self.has_sigma:
            return inverse @ params, inverse
        along_sigma = inverse @ np.append(params[:-1], 1)
        return params[-1] * along_sigma, np.column_stack([params[-1] * inverse[:, :-1], along_sigma])

    def bend(self, params: FloatArray, score: FloatArray) -> FloatArray:
        bend = np.zeros((len(params), len(params)))
        if self.has_sigma:
            bend[-1, :-1] = bend[:-1, -1] = score[:-1] / params[-1]
        return bend


class CustomForm(Form):
    """log sd = log g + log σ. Each parameter is an index, scaled so that log g changes by about 1 with it."""

    def __init__(
        self,
        variance: VarianceFunction,
        uses_mean: bool,
        columns: slice,
        unit: float,
        near: tuple[FloatArray, FloatArray, FloatArray],
    ) -> None:
        """`columns` are those of z that g gets. `near` is the mean, z and θ at which the scales are taken."""
        self.variance = variance
        self.uses_mean = uses_mean
        self.columns = columns
        self.unit = unit

        mean, z, self.origin = near
        self.spread = float(mean.std()) or unit
        self.scales = np.array([self._scale(mean, z, j) for j in range(len(self.origin))])
        self.to_raw = np.diag(np.append(self.scales, 1))
        self.shift = np.append(self.origin, np.log(unit))

    def near(self, mean: FloatArray, z: FloatArray, theta: FloatArray) -> CustomForm:
        """The same function, with its origin and scales taken at θ."""
        return CustomForm(self.variance, self.uses_mean, self.columns, self.unit, (mean, z, theta))

    @np.errstate(all="ignore")
    def _log_g(self, mean: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        return np.log(_call_g(self.variance, mean, z[:, self.columns], theta))

    @np.errstate(all="ignore")
    def _scale(self, mean: FloatArray, z: FloatArray, j: int) -> float:
        """How far θⱼ must move to change log g by about 1."""
        base = self._log_g(mean, z, self.origin)
        step = STEP
        for _ in range(20):
            moved = self.origin + step * (np.arange(len(self.origin)) == j)
            change = np.abs(self._log_g(mean, z, moved) - base).max() / STEP
            if 0.5 < change < 2:
                return float(step / change / STEP)
            step /= np.clip(change, 1e-3, 1e3) if np.isfinite(change) else 1e3
        return 1.0

    def designs(self, z: FloatArray) -> list[FloatArray]:
        return [np.ones((1, len(z)))] * len(self.shift)

    def log_sd(self, mean: FloatArray, z: FloatArray, indices: list[FloatArray]) -> LogSd:
        """By central differences. The indices are the mean, each θⱼ, and last log σ, whose slope is 1."""
        theta = self.origin + self.scales * [index[0] for index in indices[:-1]]
        k = len(indices) + 1
        # The mean's step shrinks near zero, where powers and logs bend, and is exact in floating point.
        mean_step = (mean + STEP * np.clip(np.abs(mean), 1e-3 * self.spread, self.spread)) - mean
        steps: list[FloatArray | float] = [mean_step / self.unit, *[STEP] * len(theta)]

        def moved(direction: FloatArray) -> FloatArray:
            return self._log_g(mean + direction[0] * mean_step, z, theta + direction[1:] * STEP * self.scales)

        value = self._log_g(mean, z, theta)
        axes = np.eye(k - 1)
        slope = np.zeros((k, len(z)))
        curvature = np.zeros((k, k, len(z)))
        second_differences = {}
        for a in range(0 if self.uses_mean else 1, k - 1):
            up, down = moved(axes[a]), moved(-axes[a])
            slope[a] = (up - down) / (2 * steps[a])
            second_differences[a] = up + down - 2 * value
            curvature[a, a] = second_differences[a] / steps[a] ** 2

        for a, b in combinations(second_differences, 2):
            both = moved(axes[a] + axes[b]) + moved(-axes[a] - axes[b]) - 2 * value
            mixed = both - second_differences[a] - second_differences[b]
            curvature[a, b] = curvature[b, a] = mixed / (2 * steps[a] * steps[b])

        slope[-1] = 1
        return LogSd(value + indices[-1], slope, curvature)


class Probe:
    """A user's g, checked on a few rows. What it does not declare is found by calling it. z has no intercept."""

    def __init__(self, variance: VarianceFunction, mean: FloatArray, z: FloatArray, columns: list[str]) -> None:
        self.variance = variance
        declared = declared_start(variance, columns)
        self.start = _given_start(variance, declared)
        # Each column's extremes are among the rows, so that no rare level is missed.
        rows = np.r_[z.argmin(axis=0), z.argmax(axis=0), np.linspace(0, len(z) - 1, 31).astype(int)]
        self.mean, self.z = mean[rows], z[rows]
        self.size = self._count() if self.start is None else self._given_count(self.start)
        self._check_rows()
        self.names = self._found_names(columns) if declared is None else [str(name) for name in declared]
        self.uses_mean = self._uses_mean()

    def _g(self, theta: FloatArray, mean: FloatArray | None = None, z: FloatArray | None = None) -> FloatArray:
        return _call_g(self.variance, self.mean if mean is None else mean, self.z if z is None else z, theta)

    def _trials(self, size: int) -> list[FloatArray]:
        """Values of θ over many scales, since one that suits z's units is not known."""
        uneven = 1 + np.cos(np.arange(1.0, size + 1)) / 3
        given = [] if self.start is None else [self.start + 1e-6 * uneven]
        return given + [scale * uneven for scale in (1e-3, 0.5, -0.5, 1e-7, 1e-13)]

    def _uses_mean(self) -> bool:
        other_means = 1.5 * self.mean[::-1] + 1
        return any(
            not np.array_equal(self._g(theta), self._g(theta, other_means), equal_nan=True)
            for theta in self._trials(self.size)
        )

    def _matters(self, size: int, j: int, mean: FloatArray, z: FloatArray) -> bool:
        """Whether g changes with θⱼ, for a θ of some size."""
        doubled = 1 + (np.arange(size) == j)
        return any(
            not np.array_equal(self._g(t, mean, z), self._g(t * doubled, mean, z), equal_nan=True)
            for t in self._trials(size)
        )

    def _given_count(self, start: FloatArray) -> int:
        try:
            self._g(start)
        except (IndexError, ValueError) as error:
            raise InputError(
                f"start has {len(start)} values, but g of {self.variance!r} fails with them and the "
                f"{self.z.shape[1]} columns of z: {error}"
            ) from error
        return len(start)

    def _count(self) -> int:
        """The longest θ that g takes and uses in full. A shorter one may pass by broadcasting."""
        limit = self.z.shape[1] + EXTRA_PARAMETERS
        failure = None
        for size in range(limit + 1, -1, -1):
            try:
                if all(self._matters(size, j, self.mean, self.z) for j in reversed(range(size))):
                    self._g(np.ones(size))
                    if size <= limit:
                        return size
                    failure = None
                    break
            except InputError:
                raise
            except (IndexError, ValueError, TypeError) as error:
                failure = failure or error
        reason = f"it failed for every length ({failure})" if failure else "it takes any number"
        raise InputError(
            f"The number of parameters of {self.variance!r} could not be found: {reason}. Check that g takes "
            f"mu, z with {self.z.shape[1]} columns and theta, and give their number as start=[0, ...]."
        ) from failure

    def _check_rows(self) -> None:
        """g is called on blocks of rows and on new data, so a statistic of its arguments would vary."""
        for theta in self._trials(self.size):
            whole, part = self._g(theta)[-9:], self._g(theta, self.mean[-9:], self.z[-9:])
            if not np.allclose(whole, part, rtol=1e-9, atol=0, equal_nan=True):
                raise InputError(
                    f"g must compute each value from its own row, but that of {self.variance!r} changes with "
                    "the other rows. Use a fixed number in place of a mean or maximum, or write center() in "
                    "the formula."
                )

    def starts(self) -> list[FloatArray]:
        """Values of θ to search from, in order."""
        if self.start is not None:
            return [self.start]
        small = 0.1 / max(np.abs(self.z).max(initial=0), 1)
        return [np.full(self.size, value) for value in (0, small, 0.5, 1)]

    def _found_names(self, columns: list[str]) -> list[str]:
        """Each parameter is named for the argument through which it acts, or else all by position."""
        names = [self._acts_through(j, [*columns, "mu"]) for j in range(self.size)]
        known = [name for name in names if name is not None]
        return known if len(set(known)) == self.size else [str(j) for j in range(self.size)]

    def _acts_through(self, j: int, names: list[str]) -> str | None:
        """The argument that silences θⱼ when set to 1 or 0, while g stays positive."""
        for neutral in (1, 0):
            for column in range(len(names)):
                table = np.column_stack([self.z, self.mean])
                table[:, column] = neutral
                mean, z = table[:, -1], table[:, :-1]
                alive = any((self._g(theta, mean, z) > 0).all() for theta in self._trials(self.size))
                if alive and not self._matters(self.size, j, mean, z):
                    return names[column]
        return None


def _given_start(variance: VarianceFunction, declared: Mapping[str, float] | None) -> FloatArray | None:
    """`start`, or else the declared values, if there is either."""
    if not isinstance(declared, Mapping | None):
        raise InputError(f"start_values must return a dict from each parameter's name to a number, not {declared!r}.")
    given = list(declared.values()) if variance.start is None and declared is not None else variance.start
    if given is None:
        return None
    try:
        start = np.atleast_1d(np.asarray(given, dtype=float))
    except TypeError, ValueError:
        start = np.array([np.nan])
    if start.ndim != 1 or not np.isfinite(start).all() or (declared is not None and len(start) != len(declared)):
        raise InputError(f"start must be a list of numbers, one for each parameter, not {given!r}.")
    return start


@np.errstate(all="ignore")
def _call_g(variance: VarianceFunction, mean: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
    """g, on copies, so that one which works in place cannot change the data."""
    g = np.asarray(variance.g(mean.copy(), z.copy(order="K"), theta.copy()), dtype=float)
    if g.shape not in ((), mean.shape, (len(mean), 1)):
        raise InputError(
            f"g must return one value a row, but tried on {len(mean)} rows and a θ of length {len(theta)}, it gave "
            f"the shape {g.shape}. If θ has another length, pass start= with a value for each parameter."
        )
    return np.broadcast_to(g.ravel(), mean.shape)
