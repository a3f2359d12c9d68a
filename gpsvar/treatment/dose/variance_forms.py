"""Variance functions as the solver sees them: the log standard deviation and its derivatives.

A form is tied to one sample. It works in coordinates that are free of units and origins: the dose is divided
by `unit`, and z is standardized. Each row's standard deviation depends on the coefficients through a few
linear indices, of which the mean is always number 0.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.linalg import solve_scaled
from gpsvar.numerics.standardized import Whitened

# σ is the standard deviation at z = 0, which may lie far outside the data. Beyond this, its square overflows.
LOG_SIGMA_LIMIT = 300.0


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

    def params(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        """(θ, σ), and its derivative in the coefficients."""
        params, slope = self.to_raw @ coef + self.shift, self.to_raw.copy()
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
        level, rate = np.log(mean / self.typical) / self.spread, self.unit / mean
        curvature = np.zeros((3, 3, len(mean)))
        curvature[0, 0] = -power * rate**2 / self.spread
        curvature[0, 1] = curvature[1, 0] = rate / self.spread
        slope = np.array([power * curvature[0, 1], level, np.ones(len(mean))])
        return LogSd(power * level + rest, slope, curvature)


class LinearForm(Form):
    """sd² = s² + floor, where s = z'γ. With an intercept, which is z's first column, γ = σ·(1, θ)."""

    def __init__(self, z: Whitened, unit: float, has_sigma: bool, floor: float = 0.0, *, positive: bool = False):
        self.z, self.unit, self.has_sigma, self.floor = z, unit, has_sigma, floor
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
        params, slope = self.to_raw @ coef, self.to_raw.copy()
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
