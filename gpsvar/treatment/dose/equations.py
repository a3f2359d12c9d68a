"""The normal likelihood of a dose, and the estimating equations that the fits solve."""

import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpsvar.inference.jackknife import Terms
from gpsvar.numerics.arrays import FloatArray, IntArray, blocks
from gpsvar.numerics.linalg import Square
from gpsvar.numerics.matrices import blocks_of
from gpsvar.numerics.standardized import Whitened
from gpsvar.treatment.dose.variance_forms import Form, LogSd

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
    def terms(self, coef: FloatArray, rows: Selection, *, expected: bool = False) -> tuple[float, Terms]:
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
        return -float(w @ log_sd.value + square.sum() / 2), Terms(designs, score, curvature)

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
            total += Terms(designs, slope, variance * self.weights[rows]).total_curvature()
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
