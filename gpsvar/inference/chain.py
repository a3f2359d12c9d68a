"""The fitted stages behind a set of scores, and each row's influence through them.

A row's influence is the derivative of an estimate in the log of that row's sampling weight. The estimate
depends on it directly, and through each stage that the row helped to fit. The chain rule is run backwards:
a stage is told how the estimates move with its output, and returns each row's influence through it, and how
the estimates move with its own input. That equals the sandwich of the stacked estimating equations.
Every matrix here has a row for each row of the data and a column for each estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import Computed, FloatArray, IntArray, RowBlocks, computed
from gpsvar.numerics.linalg import Square, combine, cross
from gpsvar.numerics.matrices import side_by_side


class OnRows(NamedTuple):
    """A matrix for some rows of the frame, which is zero for the others."""

    rows: IntArray
    values: RowBlocks


def total_over(sample: Sample, parts: Sequence[OnRows]) -> RowBlocks:
    """The sum of some matrices, on the rows of a sample that has all of theirs."""

    def spread(part: OnRows, some: slice) -> FloatArray:
        if len(part.rows) == len(sample):
            return part.values[some]
        wanted = sample.rows[some]
        own = slice(*np.searchsorted(part.rows, [wanted[0], wanted[-1] + 1]))
        block = np.zeros((len(wanted), part.values.shape[1]), order="F")
        if own.stop > own.start:
            block[np.searchsorted(wanted, part.rows[own])] = part.values[own]
        return block

    width = parts[0].values.shape[1]
    return Computed(len(sample), width, lambda some: reduce(np.add, (spread(part, some) for part in parts)))


@dataclass(frozen=True, eq=False)
class Regression:
    """A fitted generalized linear model, as a stage. A multinomial one has an η for each arm but the first.

    Derivatives in several η stand side by side: every estimate's in the first, and then in the next.
    """

    x: RowBlocks
    inverse: Square  # of the information
    score: FloatArray  # each row's weight times the derivative of its log-likelihood in η, or in each as columns

    @property
    def scores(self) -> FloatArray:
        """A row for each η."""
        return np.atleast_2d(self.score.T)

    @property
    def equations(self) -> RowBlocks:
        """Each row's derivatives of its log-likelihood in the coefficients."""
        (n, p), scores = self.x.shape, self.scores[..., None]
        return Computed(n, p * len(scores), lambda rows: side_by_side(*(self.x[rows] * own[rows] for own in scores)))

    def backward(self, gradient: RowBlocks) -> tuple[RowBlocks, list[FloatArray]]:
        """From derivatives in each row's η: the influence, and for each η its part of H⁻¹X' times them."""
        count = len(self.scores)
        directions = np.vsplit(self.inverse @ np.vstack(np.hsplit(cross(self.x, gradient), count)), count)

        def influence(rows: slice) -> FloatArray:
            x, pairs = self.x[rows], zip(directions, self.scores, strict=True)
            return reduce(np.add, (combine(x, direction) * score[rows, None] for direction, score in pairs))

        return Computed(gradient.shape[0], gradient.shape[1] // count, influence), directions


@dataclass(frozen=True, eq=False)
class ScoreModel:
    """A model of the treatment, whose output is the log odds of each later arm against the first."""

    regression: Regression
    logit_slope: FloatArray | None = None  # the derivative of that logit in η, where the link is not logit

    def backward(self, gradient: RowBlocks) -> tuple[RowBlocks, RowBlocks]:
        slope, (n, m) = self.logit_slope, gradient.shape
        in_eta = gradient if slope is None else Computed(n, m, lambda rows: gradient[rows] * slope[rows, None])
        return self.regression.backward(in_eta)[0], in_eta


@dataclass(frozen=True, eq=False)
class Recalibration:
    """A logit model on a constant and some functions of the earlier scores."""

    regression: Regression
    coef: FloatArray  # of the columns of `regression.x` but the constant, with a row for each η
    weights: FloatArray
    chances: FloatArray  # the fitted ones, of each arm but the first
    regressor_slopes: FloatArray  # the derivatives of those columns in the earlier log odds: columns, log odds, rows

    def backward(self, gradient: RowBlocks) -> tuple[RowBlocks, RowBlocks]:
        influence, directions = self.regression.backward(gradient)
        direction, (n, width) = np.array(directions), gradient.shape

        def earlier(rows: slice) -> FloatArray:
            # An earlier score moves its own row's η, and through the estimating equations every coefficient.
            pulled, chances = direction.transpose(0, 2, 1) @ self.regression.x[rows].T, self.chances[rows].T[:, None]
            pulled = self.weights[rows] * chances * (pulled - np.sum(chances * pulled, axis=0))
            by_column = np.einsum("jq,jmi->qmi", self.coef, gradient[rows].T.reshape(pulled.shape) - pulled)
            by_column += np.einsum("jqm,ji->qmi", direction[:, 1:], self.regression.scores[:, rows])
            return np.einsum("qji,qmi->jmi", self.regressor_slopes[..., rows], by_column).reshape(width, -1).T

        return influence, computed(n, width, earlier)


@dataclass(frozen=True, eq=False)
class Chain:
    """The stages behind a set of scores, first to last, and the sample to which they were fitted."""

    sample: Sample
    stages: tuple[ScoreModel | Recalibration, ...] = ()

    def backward(self, by_logit: OnRows) -> list[OnRows]:
        """The influence through each stage, given the derivatives in some rows' logits."""
        gradient, through = total_over(self.sample, [by_logit]), []
        for stage in reversed(self.stages):
            influence, gradient = stage.backward(gradient)
            through.append(OnRows(self.sample.rows, influence))
        return through
