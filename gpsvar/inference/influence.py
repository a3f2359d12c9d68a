"""Influence functions: how much each row moves an estimate, directly and through every fitted model.

To first order an estimate's error is a sum over the rows, θ̂ − θ = Σ φᵢ, and its variance is Σ φᵢ². A row's influence
φᵢ is the derivative of the estimate in the log of that row's sampling weight. The estimate depends on that weight
directly, and through each stage that the row helped to fit. So the chain rule is run backwards: a stage's `backward` is
told how the estimates move with its output. It returns each row's influence through it, and how the estimates move with
its own input. The result equals the sandwich of the stacked estimating equations.

Every matrix here has a row for each row of the data and a column for each estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.sampling import Sampling, inflation
from gpsvar.inference.small_samples import moderated, with_expected_variance, with_observed_df
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, IntArray, RowBlocks, blocks, computed, over
from gpsvar.numerics.linalg import Square, combine, cross
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.progress import working


@dataclass(frozen=True, eq=False)
class Linearized:
    """Estimates with their influence function. All that follows `influence`, but `bias`, is for small samples.

    Attributes
    ----------
    values, influence
        θ̂ and φ.
    loadings, dispersion
        A row's *loading* is the estimate's derivative in the row's outcome, times that outcome's standard deviation up
        to a common factor. For a weighted mean it is the weight. Unlike φ it does not depend on the residual that the
        row happened to have. `dispersion` is the square of each estimate's factor, so that dispersion·Σ loading² is
        the variance under a model of the outcomes. It is zero where there is no such model.
    bias
        The expected outer product of the errors that shrinkage leaves, which is added to the covariance.
    left_out
        For each estimate, whether its influence is the jackknife's already, and needs no enlarging.
    kurtosis
        For each estimate, the excess in the outcomes behind it, if their tails are long.
    long_tailed
        Whether φ itself may have long tails, as when effects vary between rows. The degrees of freedom then count the
        rows that carry φ, and not only those that carry the loadings.
    skew
        As in `Estimates`.
    """

    values: FloatArray
    influence: RowBlocks
    loadings: RowBlocks
    dispersion: FloatArray
    bias: FloatArray
    left_out: BoolArray
    kurtosis: FloatArray | float = 0
    long_tailed: bool = False
    skew: FloatArray | float = 0

    @working("Standard errors")
    def estimates(self, sampling: Sampling, outcome: Outcome) -> Estimates:
        """The values with their covariance and degrees of freedom."""
        if not outcome.small_sample:
            return sampling.sandwich(self.values, self.influence).plus(self.bias)

        estimates, squared_loadings = sampling.corrected(self.values, self.influence, self.loadings, self.left_out)
        estimates = with_expected_variance(estimates, squared_loadings, self.dispersion)

        model_variance = self.dispersion * squared_loadings
        no_events = np.diag(estimates.covariance) <= 1e-12 * model_variance  # the sandwich then has nothing to scale
        estimates = moderated(estimates, model_variance * ~no_events, self.kurtosis, outcome.family)
        if self.long_tailed:
            estimates = with_observed_df(estimates, self.influence)
        return replace(estimates, skew=self.skew).plus(self.bias + np.diag(model_variance * no_events))

    def over(self, other: Linearized) -> Linearized:
        """Each estimate divided by the other's, by the delta method. The other's noise is taken to be the lesser."""
        n, count = self.influence.shape
        ratios = self.values / other.values
        scale = 1 / other.values
        influence = Computed(n, count, lambda rows: (self.influence[rows] - ratios * other.influence[rows]) * scale)
        bias = (self.bias + other.bias * np.outer(ratios, ratios)) * np.outer(scale, scale)
        return Linearized(ratios, influence, self.loadings, self.dispersion * scale**2, bias, self.left_out)

    def enlarged(self) -> Linearized:
        """HC2 for weighted means of independent rows, where a row's leverage is its share of the weight."""
        n, count = self.influence.shape
        total = np.sum([np.abs(self.loadings[rows]).sum(axis=0) for rows in blocks(n)], axis=0)

        def block(rows: slice) -> FloatArray:
            return self.influence[rows] * np.sqrt(inflation(over(self.loadings[rows], total)))

        return replace(self, influence=computed(n, count, block))


def concatenated(parts: Sequence[Linearized]) -> Linearized:
    """Several sets of means from the same rows, as one."""
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts])
    shape = parts[0].influence.shape[0], len(values)
    return Linearized(
        values,
        Computed(*shape, lambda rows: np.hstack([part.influence[rows] for part in parts])),
        Computed(*shape, lambda rows: np.hstack([part.loadings[rows] for part in parts])),
        np.concatenate([part.dispersion for part in parts]),
        linalg.block_diag(*(part.bias for part in parts)),
        np.concatenate([part.left_out for part in parts]),
        np.concatenate([np.broadcast_to(part.kurtosis, len(part.values)) for part in parts]),
    )


class OnRows(NamedTuple):
    """One term of an influence function: its `values` at some `rows` of the user's frame, and zero at the others.

    Stages are fitted to different rows, as when the scores come from everyone and the estimate from a subgroup.
    """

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


# Weight factors. A design's weights are their product, and each carries its own fitting into the errors.


def gruber_bound(n: Any) -> Any:
    """The largest weight among n rows if no chance counts as less than 5/(√n·log n) (Gruber and others 2022)."""
    return np.sqrt(n) * np.log(n) / 5


def most_weight(n: int, *, bounded: bool) -> float:
    """The most rows that one of n may stand for: if `bounded`, by Gruber and others' (2022) rule, and else all."""
    return max(gruber_bound(n), 5) if bounded else n


class WeightDerivatives(NamedTuple):
    """The derivatives of the estimates in the log of each row's weight in the design, and in the target population."""

    by_weight: RowBlocks
    by_target: RowBlocks | None  # None if they do not depend on the target


@dataclass(frozen=True, eq=False)
class WeightFactor:
    """A number for each row. This one is held fixed: a fitted factor overrides `backward`."""

    values: FloatArray

    def backward(self, derivatives: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        """The derivatives in the weights as they were before this factor, and the influence through its fit."""
        return derivatives, []


@dataclass(frozen=True, eq=False)
class ScoreFactor(WeightFactor):
    """Weights that are a function of each row's propensity score."""

    chain: Chain
    rows: IntArray  # positions in the frame
    weight_slope: FloatArray  # the derivative of the log of each weight in each later arm's log odds
    target_slope: FloatArray | None = None  # the same for the target, if that depends on the score

    def backward(self, derivatives: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        def by_logit(rows: slice) -> FloatArray:
            block = derivatives.by_weight[rows].T * self.weight_slope[rows].T[:, None]
            if self.target_slope is not None and derivatives.by_target is not None:
                block += derivatives.by_target[rows].T * self.target_slope[rows].T[:, None]
            return block.reshape(-1, block.shape[2]).T

        n, m = derivatives.by_weight.shape
        return derivatives, self.chain.backward(
            OnRows(self.rows, Computed(n, m * self.weight_slope.shape[1], by_logit))
        )


@dataclass(frozen=True, eq=False)
class EntropyBalancing(WeightFactor):
    """Entropy rebalancing of one arm's weights to the target's covariate means."""

    x: RowBlocks  # the covariates
    means: FloatArray  # theirs in the target
    inverse: Square  # of the tilt's information
    shares: FloatArray  # the tilted weights, summing to 1, and zero in the other arms
    target_shares: FloatArray

    def backward(self, derivatives: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        n, m = derivatives.by_weight.shape
        own = Computed(n, m, lambda rows: derivatives.by_weight[rows] * (self.shares[rows, None] > 0))
        gradient = cross(self.x, own) - np.outer(self.means, cross(own, np.ones(n)))
        direction = (self.inverse @ np.vstack([gradient, np.zeros(m)]))[:-1]
        moved = computed(n, m, lambda rows: combine(self.x[rows], direction) - self.means @ direction)
        mean = cross(moved, self.shares)

        def by_target(rows: slice) -> FloatArray:
            block = self.target_shares[rows, None] * moved[rows]
            return block if derivatives.by_target is None else block + derivatives.by_target[rows]

        by_weight = computed(
            n, m, lambda rows: derivatives.by_weight[rows] - self.shares[rows, None] * (moved[rows] - mean)
        )
        return WeightDerivatives(by_weight, computed(n, m, by_target)), []


# The fitted stages behind a set of scores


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
        n, p = self.x.shape
        scores = self.scores[..., None]
        return Computed(n, p * len(scores), lambda rows: side_by_side(*(self.x[rows] * own[rows] for own in scores)))

    def backward(self, gradient: RowBlocks) -> tuple[RowBlocks, list[FloatArray]]:
        """From derivatives in each row's η: the influence, and for each η its part of H⁻¹X' times them."""
        count = len(self.scores)
        by_coefficient = np.vstack(np.hsplit(cross(self.x, gradient), count))
        directions = np.vsplit(self.inverse @ by_coefficient, count)

        def influence(rows: slice) -> FloatArray:
            x = self.x[rows]
            pairs = zip(directions, self.scores, strict=True)
            return reduce(np.add, (combine(x, direction) * score[rows, None] for direction, score in pairs))

        return Computed(gradient.shape[0], gradient.shape[1] // count, influence), directions


@dataclass(frozen=True, eq=False)
class ScoreModel:
    """A model of the treatment, whose output is the log odds of each later arm against the first."""

    regression: Regression
    logit_slope: FloatArray | None = None  # the derivative of that logit in η, where the link is not logit

    def backward(self, gradient: RowBlocks) -> tuple[RowBlocks, RowBlocks]:
        n, m = gradient.shape
        slope = self.logit_slope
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
        direction = np.array(directions)
        n, width = gradient.shape

        def earlier(rows: slice) -> FloatArray:
            # An earlier score moves its own row's η, and through the estimating equations every coefficient.
            # The indices are j for an arm, q for a column of x, m for an estimate and i for a row.
            chances = self.chances[rows].T[:, None]
            pulled = direction.transpose(0, 2, 1) @ self.regression.x[rows].T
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
        gradient = total_over(self.sample, [by_logit])
        through = []
        for stage in reversed(self.stages):
            influence, gradient = stage.backward(gradient)
            through.append(OnRows(self.sample.rows, influence))
        return through
