"""The outcome model's mean over the target population, had every row been given each of some doses."""

import numpy as np

from gpsvar.effects.fitted_model import OutcomeModel
from gpsvar.numerics.arrays import FloatArray, blocks


class Population:
    """That mean on the link scale, as `level`, and its derivatives in the coefficients, as `gradient`.

    `target` sums to 1 and `doses` are standardized. `lines` are each row's offset from a learner, as an intercept
    and a slope in the dose, both of mean zero.
    """

    def __init__(self, model: OutcomeModel, target: FloatArray, doses: FloatArray, lines: FloatArray | None) -> None:
        self.basis, self.family = model.basis, model.problem.outcome.family
        self.target, self.doses, self.lines = target, doses, lines
        powers, spline = self.basis.dose_part(doses)
        self.coef = powers * model.coef[: len(powers), None]
        self.coef[0] += model.coef[len(powers) :] @ spline  # the first term is the constant
        self.mean, gradient = np.zeros(len(doses)), np.zeros_like(self.coef)
        for rows in blocks(len(target)):
            block = self.basis.covariate_part(rows)
            if self.family.name == "gaussian":  # the mean of the predictions is that of the mean row
                mean_row = target[rows] @ block
                self.mean += mean_row @ self.coef
                gradient += mean_row[:, None]
            else:
                eta = self._eta(block, rows)
                self.mean += target[rows] @ self.family.mean(eta)
                gradient += (block.T * target[rows]) @ self.family.slope(eta)
        if self.family.name != "gaussian":  # far from most of the data, a mean can round to the end of its range
            self.mean = self.mean.clip(1e-100, 1 - 1e-15 if self.family.name == "binomial" else None)
        self.level = self.family.link(self.mean)
        self.gradient = np.vstack([gradient * powers, gradient[0] * spline]) / self.family.slope(self.level)

    def influence(self, rows: slice) -> FloatArray:
        """How far each of some rows moves the level by being in the population."""
        values = self.family.mean(self._eta(self.basis.covariate_part(rows), rows))
        values -= self.mean
        values *= self.target[rows, None]
        if self.family.name != "gaussian":
            values /= self.family.slope(self.level)
        return values

    def _eta(self, block: FloatArray, rows: slice) -> FloatArray:
        eta = block @ self.coef
        return eta if self.lines is None else eta + self.lines[rows, :1] + self.lines[rows, 1:] * self.doses
