"""How the fit of a hazard moves the estimates that rest on it.

The parameters are the hazard's coefficients, and the log of each arm's baseline in each step of time. Both matter: the
risk of those who cannot be followed to a time comes from the few who can.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpsvar.data.outcome import StageInfluence
from gpsvar.numerics.arrays import Computed, FloatArray, blocks, computed, over
from gpsvar.numerics.linalg import Square, combine, gram, inverse, with_ridge
from gpsvar.outcome.hazards import Hazard
from gpsvar.outcome.time_steps import STRIP, TimeSteps


class Dependence(NamedTuple):
    """The derivatives of some estimates in the log of a row's hazard in a step, had it been in an arm.

    If the step leads to the estimate's time they are (`after` − `risk`) · Σ by_step · by_estimate, and else zero.
    """

    arm: int
    estimates: slice  # one for each time, or any number at the only time
    after: FloatArray  # the risk, had all who were left at the end of each step failed
    risk: FloatArray  # by each time
    terms: list[tuple[FloatArray, FloatArray]]  # by_step and by_estimate


class HazardErrors:
    """The scores and information of a hazard. The edges of the bins must include those of its periods."""

    def __init__(self, hazard: Hazard, time: FloatArray, edges: FloatArray, small_sample: bool) -> None:
        self.hazard, self.time, self.edges = hazard, time, edges
        model, sets, shape = hazard.model, hazard.periods.sets, hazard.exposure.shape
        self.weights, own = sets.weights, hazard.own_rates

        # A failure is a binary outcome of chance 1 − exp(−x), which matters where times are tied.
        x = np.ones(len(time))
        x[sets.fails] = own[hazard.periods.failed] * sets.last(np.diff(hazard.baseline, prepend=0))[sets.fails]
        x, before = x.clip(1e-100, 100), (hazard.at_exit - sets.fails * x).clip(0)
        score = sets.fails * x / np.expm1(x)
        self._score_at_exit, self._information_at_exit = score - before, (score * (score + x - 1)).clip(0, x) + before

        # By how much each row's own outcome raised the log of its rate in each period.
        leverage_correction = hazard.exposure * model.leverage_correction.reshape(shape) * small_sample
        self.own_pull = over(
            leverage_correction, own * hazard.periods.spans(hazard.baseline, hazard.arms, sets.columns)
        )

    def _cumulative(self, points: FloatArray, rows: slice) -> tuple[FloatArray, FloatArray]:
        """Some rows' score and information for the log of their hazard, up to each point."""
        hazards, left = self.hazard.in_own_arm(points, rows), self.time[rows] <= points[:, None]
        return (
            np.where(left, self._score_at_exit[rows], -hazards),
            np.where(left, self._information_at_exit[rows], hazards),
        )

    @cached_property
    def _profile(self) -> tuple[Square, FloatArray, FloatArray]:
        """The inverse of the coefficients' information with the baselines held fixed, and for each arm and bin the
        information of its baseline, and the mean of the model's columns in its risk set."""
        hazard, points, count = self.hazard, np.r_[-1, self.edges], self.hazard.periods.count
        model, arms = hazard.model, hazard.every_arm
        periods = np.eye(count)[:, hazard.period_of(self.edges)]
        by_period, by_bin = np.empty(hazard.exposure.shape), np.zeros((len(arms), len(self.edges)))
        sums = np.zeros((model.basis.shape[1], by_bin.size))
        for rows in blocks(len(self.time), STRIP):
            information = np.diff(self._cumulative(points, rows)[1], axis=0).clip(0).T * self.weights[rows, None]
            members = 1.0 * (hazard.arms[rows, None] == arms)
            by_period[rows], cells = information @ periods.T, members[:, :, None] * information[:, None]
            by_bin += members.T @ information
            cells = cells[:, None] * periods[:, None]
            sums += hazard.own_columns[hazard.periods.rows(rows)].T @ cells.reshape(-1, by_bin.size)
        bread = inverse(with_ridge(gram(hazard.own_columns, by_period.ravel()), model.penalty))
        return bread, by_bin.ravel(), over(sums, by_bin.ravel())

    def _solved(self, gradient: FloatArray) -> FloatArray:
        """Times the inverse of Cox's information, by Woodbury's identity, which leaves a sparse matrix so."""
        bread, sizes, means = self._profile
        scaled = means * np.sqrt(sizes)
        moved = bread @ scaled
        # The baselines make up the constant and the arms, along which the gradient is zero.
        rest = (1 + 1e-6) * np.eye(len(sizes)) - scaled.T @ moved
        return bread @ gradient + moved @ np.linalg.solve(rest, moved.T @ gradient)

    def backward(
        self, steps: TimeSteps, count: int, dependence: Callable[[slice], Iterable[Dependence]]
    ) -> StageInfluence:
        """Each row's influence on `count` estimates, given how they depend on the hazard of any rows."""
        hazard, model, n = self.hazard, self.hazard.model, len(self.time)
        arms, period = hazard.every_arm, hazard.period_of(steps.points[1:])
        members = [(period == p, steps.to_time[:, period == p]) for p in range(hazard.periods.count)]

        gradient = np.zeros((model.basis.shape[1], count))
        by_baseline, sizes = np.zeros((len(arms), len(period), count)), np.zeros((len(arms), len(period)))
        for rows in blocks(n, STRIP):
            repeated = hazard.periods.rows(rows)
            sizes += (
                (np.equal.outer(arms, hazard.arms[rows]))
                * self.weights[rows]
                @ steps.change(self._cumulative(steps.points, rows)[1]).T
            )
            for arm, estimates, after, risk, terms in dependence(rows):
                by_rate = np.zeros((len(members), *terms[0][1].shape))
                for by_step, by_estimate in terms:
                    gains = by_step * after
                    by_hazard = gains @ by_estimate.T - by_step @ (risk * by_estimate).T
                    by_baseline[arm, :, estimates] += by_hazard * steps.to_time.T
                    for total, (own, leads) in zip(by_rate, members, strict=True):
                        total += (leads @ gains[own] - risk * (leads @ by_step[own])) * by_estimate
                gradient[:, estimates] += hazard.columns(arm, repeated).T @ by_rate.transpose(2, 0, 1).reshape(
                    -1, by_rate.shape[1]
                )

        # A coefficient moves the baseline too, which keeps the expected failures in each risk set as they are.
        means = self._profile[2].reshape(len(gradient), len(arms), -1)
        gradient -= np.tensordot(means[:, :, steps.in_bin], by_baseline)
        direction = self._solved(gradient)
        by_score = over(by_baseline, sizes[:, :, None])
        by_score[:, steps.bins] -= np.tensordot(means, direction, (0, 0))
        periods = np.eye(hazard.periods.count)[:, period[steps.bins]]

        def through(scores: FloatArray, rows: slice) -> FloatArray:
            """How far the estimates move with some rows' scores in each step."""
            by_period = combine(hazard.own_columns[hazard.periods.rows(rows)], direction).T.reshape(
                count, -1, len(periods)
            )
            moves = np.einsum("mip,pi->mi", by_period, periods @ scores[steps.bins])
            for arm in arms:
                moves += by_score[arm].T @ scores * (hazard.arms[rows] == arm)
            return (moves * self.weights[rows]).T

        def influence(rows: slice) -> FloatArray:
            scores, information = map(steps.change, self._cumulative(steps.points, rows))
            return through(scores + self.own_pull[rows].T[period] * information, rows)

        def loadings(rows: slice) -> FloatArray:
            """As if a row's scores all moved together, by a standard deviation in all."""
            information = steps.change(self._cumulative(steps.points, rows)[1]).clip(0)
            return through(over(information, np.sqrt(information[steps.bins].sum(axis=0))), rows)

        pulled, moved = model.pull[:, None] * direction, model.bias[0].T @ gradient
        bias = pulled.T @ pulled + moved.T @ model.bias[1] @ moved
        return StageInfluence(computed(n, count, influence), Computed(n, count, loadings), bias)
