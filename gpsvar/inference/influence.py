"""The influence-function engine, which carries every fitted stage into a standard error.

A row's influence is the derivative of an estimate in the log of that row's sampling weight. The estimate
depends on it directly, and through each stage that the row helped to fit. The chain rule is run backwards:
a stage is told how the estimates move with its output, and returns each row's influence through it, and how
the estimates move with its own input. That equals the sandwich of the stacked estimating equations.
"""

from dataclasses import dataclass

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray, RowBlocks
from gpsvar.numerics.linalg import cross, inverse, product


@dataclass(frozen=True, eq=False)
class Regression:
    """A fitted generalized linear model, as a stage."""

    x: RowBlocks
    information: FloatArray
    score: FloatArray  # each row's weight times the derivative of its log-likelihood in η

    def backward(self, gradient: FloatArray) -> tuple[FloatArray, FloatArray]:
        """From derivatives in each row's η (rows by estimates): the influence, and H⁻¹X' times them."""
        direction = inverse(self.information) @ cross(self.x, gradient)
        return self.score[:, None] * product(self.x, direction), direction


@dataclass(frozen=True, eq=False)
class ScoreModel:
    """A model of the treatment, whose output is the logit of the score."""

    regression: Regression
    logit_slope: FloatArray | None = None  # the derivative of that logit in η, where the link is not logit

    def backward(self, gradient: FloatArray) -> tuple[FloatArray, FloatArray]:
        if self.logit_slope is not None:
            gradient = gradient * self.logit_slope[:, None]
        return self.regression.backward(gradient)[0], gradient


@dataclass(frozen=True, eq=False)
class Recalibration:
    """A logit model on a constant and one function of the earlier score."""

    regression: Regression
    slope: float  # the coefficient of the second column of `regression.x`
    curvature: FloatArray  # each row's weight times e(1 − e)
    regressor_slope: FloatArray  # the derivative of that column in the earlier logit

    def backward(self, gradient: FloatArray) -> tuple[FloatArray, FloatArray]:
        influence, direction = self.regression.backward(gradient)
        # An earlier score moves its own row's η, and through the estimating equations both coefficients.
        moved = gradient - self.curvature[:, None] * product(self.regression.x, direction)
        return influence, self.regressor_slope[:, None] * (
            self.slope * moved + np.outer(self.regression.score, direction[1])
        )


@dataclass(frozen=True, eq=False)
class Chain:
    """The stages behind a set of scores, first to last, and the rows to which they were fitted."""

    rows: IntArray
    clusters: IntArray | None
    stages: tuple[ScoreModel | Recalibration, ...] = ()

    def influence(self, rows: IntArray, direct: FloatArray, gradient: FloatArray | None) -> FloatArray:
        """All the fitted rows' influence, given some rows' direct part and the derivatives in their logits."""
        total = self._spread(rows, direct)
        if gradient is not None:
            gradient = self._spread(rows, gradient)
            for stage in reversed(self.stages):
                influence, gradient = stage.backward(gradient)
                total = total + influence
        return total

    def _spread(self, rows: IntArray, values: FloatArray) -> FloatArray:
        if len(rows) == len(self.rows):
            return values
        everywhere = np.zeros((len(self.rows), values.shape[1]), order="F")
        everywhere[np.searchsorted(self.rows, rows)] = values
        return everywhere


@dataclass(frozen=True, eq=False)
class Tilt:
    """Entropy rebalancing of one arm's weights to the target's covariate means, as a stage."""

    x: RowBlocks  # the covariates, centred on the target's means
    information: FloatArray
    shares: FloatArray  # the tilted weights, summing to 1, and zero in the other arm
    target_shares: FloatArray

    def backward(self, by_weight: FloatArray, by_target: FloatArray) -> tuple[FloatArray, FloatArray]:
        """From derivatives in the logs of the tilted weights and of the target, to those before tilting."""
        moved = product(self.x, inverse(self.information) @ cross(self.x, by_weight))
        return by_weight - self.shares * (moved - self.shares @ moved), by_target + self.target_shares * moved


@dataclass(frozen=True, eq=False)
class Dependence:
    """How a design's weights and target move with the data. By default they are held fixed."""

    weight_slope: FloatArray | None = None  # the derivative of the log of each weight in its score's logit
    target_slope: FloatArray | None = None
    tilts: tuple[Tilt, ...] | None = None  # for the controls and the treated

    def backward(self, arm: int, by_weight: FloatArray, by_target: FloatArray) -> tuple[FloatArray, FloatArray]:
        """An arm's direct influence, and its derivatives in the logits of the scores."""
        if self.tilts is not None:
            by_weight, by_target = self.tilts[arm].backward(by_weight, by_target)
        gradient = np.zeros(len(by_weight)) if self.weight_slope is None else by_weight * self.weight_slope
        if self.target_slope is not None:
            gradient += by_target * self.target_slope
        return by_weight + by_target, gradient
