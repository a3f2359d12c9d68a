"""The fitted stages behind a set of scores, and each row's influence through them.

A row's influence is the derivative of an estimate in the log of that row's sampling weight. The estimate
depends on it directly, and through each stage that the row helped to fit. The chain rule is run backwards:
a stage is told how the estimates move with its output, and returns each row's influence through it, and how
the estimates move with its own input. That equals the sandwich of the stacked estimating equations.
Every matrix here has a row for each row of the data and a column for each estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.sampling import Sampling, inflation
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, IntArray, RowBlocks, blocks, computed, over
from gpsvar.numerics.linalg import Square, combine, cross
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.progress import working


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


# Weight factors. A design's weights are their product, and each carries its own fitting into the errors.


def most_weight(n: int, *, bounded: bool) -> float:
    """The most rows that one of n may stand for: if `bounded`, by Gruber and others' (2022) rule, and else all."""
    return max(np.sqrt(n) * np.log(n) / 5, 5) if bounded else n


class WeightDerivatives(NamedTuple):
    """The derivatives of the estimates in the log of each row's weight, and of its weight in the target."""

    by_weight: RowBlocks
    by_target: RowBlocks | None  # None if they do not depend on the target


@dataclass(frozen=True, eq=False)
class WeightFactor:
    """A number for each row. This one is held fixed: a fitted factor overrides `backward`."""

    values: FloatArray

    def backward(self, slopes: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        """The slopes in the weights as they were before this factor, and the influence through its fit."""
        return slopes, []


@dataclass(frozen=True, eq=False)
class ScoreFactor(WeightFactor):
    """Weights that are a function of each row's propensity score."""

    chain: Chain
    rows: IntArray  # positions in the frame
    weight_slope: FloatArray  # the derivative of the log of each weight in each later arm's log odds
    target_slope: FloatArray | None = None  # the same for the target, if that depends on the score

    def backward(self, slopes: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        def by_logit(rows: slice) -> FloatArray:
            block = slopes.by_weight[rows].T * self.weight_slope[rows].T[:, None]
            if self.target_slope is not None and slopes.by_target is not None:
                block += slopes.by_target[rows].T * self.target_slope[rows].T[:, None]
            return block.reshape(-1, block.shape[2]).T

        n, m = slopes.by_weight.shape
        return slopes, self.chain.backward(OnRows(self.rows, Computed(n, m * self.weight_slope.shape[1], by_logit)))


@dataclass(frozen=True, eq=False)
class EntropyBalancing(WeightFactor):
    """Entropy rebalancing of one arm's weights to the target's covariate means."""

    x: RowBlocks  # the covariates
    means: FloatArray  # theirs in the target
    inverse: Square  # of the tilt's information
    shares: FloatArray  # the tilted weights, summing to 1, and zero in the other arms
    target_shares: FloatArray

    def backward(self, slopes: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        n, m = slopes.by_weight.shape
        own = Computed(n, m, lambda rows: slopes.by_weight[rows] * (self.shares[rows, None] > 0))
        gradient = cross(self.x, own) - np.outer(self.means, cross(own, np.ones(n)))
        direction = (self.inverse @ np.vstack([gradient, np.zeros(m)]))[:-1]
        moved = computed(n, m, lambda rows: combine(self.x[rows], direction) - self.means @ direction)
        mean = cross(moved, self.shares)

        def by_target(rows: slice) -> FloatArray:
            block = self.target_shares[rows, None] * moved[rows]
            return block if slopes.by_target is None else block + slopes.by_target[rows]

        by_weight = computed(n, m, lambda rows: slopes.by_weight[rows] - self.shares[rows, None] * (moved[rows] - mean))
        return WeightDerivatives(by_weight, computed(n, m, by_target)), []


# Estimated means with each row's influence on them, before the sampling turns that into a covariance.


PRIOR_EVENTS = 5


@dataclass(frozen=True, eq=False)
class Linearized:
    """Each matrix has a row for each row of the data, and a column for each mean."""

    values: FloatArray
    influence: RowBlocks
    loadings: RowBlocks  # how far a mean moves when one outcome moves by its standard deviation, up to a factor
    dispersion: FloatArray  # the square of each mean's factor; zero if nothing but the sandwich tells of its variance
    bias: FloatArray  # the expected outer product of the errors that shrinkage leaves
    left_out: BoolArray  # for each mean, whether its influence is the jackknife's already
    kurtosis: FloatArray | float = 0  # for each mean, the excess in the outcomes behind it, if their tails are long
    long_tailed: bool = False  # whether effects that vary between rows may give the influence itself long tails
    skew: FloatArray | float = 0  # as in `Estimates`

    def over(self, other: Linearized) -> Linearized:
        """Each mean divided by the other's, whose own noise is taken to be the lesser."""
        ratios, scale, (n, m) = self.values / other.values, 1 / other.values, self.influence.shape
        influence = Computed(n, m, lambda rows: (self.influence[rows] - ratios * other.influence[rows]) * scale)
        bias = (self.bias + other.bias * np.outer(ratios, ratios)) * np.outer(scale, scale)
        return Linearized(ratios, influence, self.loadings, self.dispersion * scale**2, bias, self.left_out)

    @working("Standard errors")
    def estimates(self, sampling: Sampling, outcome: Outcome) -> Estimates:
        if not outcome.small_sample:
            return sampling.sandwich(self.values, self.influence).plus(self.bias)
        estimates, squares = sampling.corrected(self.values, self.influence, self.loadings, self.left_out)
        # A sandwich often falls short when none of the rows that weigh most had an event, or one of the rare large
        # outcomes. It is then drawn up toward the variance that all the rows suggest, as in Smyth's (2004) moderated t.
        expected, variance = self.dispersion * squares, np.diag(estimates.covariance)
        estimates = replace(estimates, expected=self._expected(squares, variance), skew=self.skew)
        empty = variance <= 1e-12 * expected  # with no events at all there is no shape to scale
        if (short := (expected > variance) & ~empty).any():
            events, factor = self._events(estimates, expected, outcome, short), np.ones(len(short))
            factor[short] = np.sqrt(1 + (expected[short] / variance[short] - 1) / (1 + events / PRIOR_EVENTS))
            estimates = replace(estimates, covariance=estimates.covariance * np.outer(factor, factor))
        if self.long_tailed:
            estimates = self._carried_by_few(estimates)
        return estimates.plus(self.bias + np.diag(expected * empty))

    def enlarged(self) -> Linearized:
        """For weighted means of independent rows, where each draws its mean toward itself by its share (HC2)."""
        n, m = self.influence.shape
        total = np.sum([np.abs(self.loadings[rows]).sum(axis=0) for rows in blocks(n)], axis=0)

        def block(rows: slice) -> FloatArray:
            return self.influence[rows] * np.sqrt(inflation(over(self.loadings[rows], total)))

        return replace(self, influence=computed(n, m, block))

    def _expected(self, squares: FloatArray, variance: FloatArray) -> FloatArray | None:
        """The variances under the loadings alone. Means that have no dispersion of their own share one."""
        if not squares.any():
            return None
        free = self.dispersion == 0
        return squares * np.where(free, variance[free].sum() / (squares[free].sum() or 1), self.dispersion)

    def _carried_by_few(self, estimates: Estimates) -> Estimates:
        """With degrees of freedom that count the units which carry the variance, where those are fewer than expected.

        Under normal errors, the squares of their shares add up to three times the concentration of the loadings.
        """
        units = self.influence if estimates.totals is None else estimates.totals
        squares = (np.square(units[rows]) for rows in blocks(units.shape[0]))
        powers = np.sum([(block.sum(axis=0), np.einsum("ij,ij->j", block, block)) for block in squares], axis=0)
        expected = np.diag(estimates.inverse_df)
        found = np.maximum(over(powers[1], powers[0] ** 2) - 2 * expected, expected)
        factor = np.sqrt(over(found, expected))
        return replace(estimates, inverse_df=estimates.inverse_df * np.outer(factor, factor))

    def _events(self, estimates: Estimates, expected: FloatArray, outcome: Outcome, chosen: BoolArray) -> FloatArray:
        """The events behind some of the means; or under long tails, the count of events that has the same kurtosis."""
        if np.any(self.kurtosis):
            return (estimates.df / np.maximum(self.kurtosis, 1e-9))[chosen]
        return np.minimum(self.values, outcome.family.highest - self.values)[chosen] ** 2 / expected[chosen]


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
