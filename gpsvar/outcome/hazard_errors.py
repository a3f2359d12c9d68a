"""How the fit of a hazard moves the estimates that rest on it.

The parameters are the hazard's coefficients, and the log of each arm's baseline in each step of time. Both matter: the
risk of those who cannot be followed to a time comes from the few who can. A row's influence on an estimate is

    its scores for those parameters × the inverse of their information × the estimate's gradient in them,

with the baselines profiled out, as in Cox's partial likelihood.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpsvar.data.outcome import StageInfluence
from gpsvar.numerics.arrays import Computed, FloatArray, blocks, computed, over
from gpsvar.numerics.linalg import Square, combine, gram, inverse, with_ridge
from gpsvar.outcome.hazards import EventHazard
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


class _Information(NamedTuple):
    """Of a hazard's parameters. The baselines have an entry for each arm and bin."""

    bread: Square  # the inverse of the coefficients' information, with the baselines held fixed
    of_baselines: FloatArray
    means: FloatArray  # of the model's columns, in each baseline's risk set


class _Gradient(NamedTuple):
    """Of some estimates, which are the last axis."""

    by_coefficient: FloatArray
    by_baseline: FloatArray  # in the log of each arm's, in each step
    baseline_information: FloatArray  # of each arm's, in each step


class HazardErrors:
    """The scores and information of a hazard. The edges of the bins must include those of its periods.

    Attributes
    ----------
    own_pull
        By how much each row's own outcome raised the log of its rate in each period.
    """

    def __init__(self, hazard: EventHazard, time: FloatArray, edges: FloatArray, small_sample: bool) -> None:
        self.hazard, self.time, self.edges = hazard, time, edges
        sets, rates = hazard.periods.sets, hazard.own_rates
        self.weights = sets.weights

        # A failure is a binary outcome of chance 1 − exp(−jump), which matters where times are tied.
        baseline_jump = sets.last(np.diff(hazard.baseline, prepend=0))
        jump = np.ones(len(time))
        jump[sets.fails] = rates[hazard.periods.failed] * baseline_jump[sets.fails]
        jump = jump.clip(1e-100, 100)
        survived = (hazard.at_exit - sets.fails * jump).clip(0)  # the hazard before it
        score = sets.fails * jump / np.expm1(jump)
        self._score_at_exit = score - survived
        self._information_at_exit = (score * (score + jump - 1)).clip(0, jump) + survived

        in_events = hazard.exposure * hazard.model.leverage_correction.reshape(hazard.exposure.shape) * small_sample
        expected = rates * hazard.periods.spans(hazard.baseline, hazard.arms, sets.columns)
        self.own_pull = over(in_events, expected)

    def backward(
        self, steps: TimeSteps, count: int, dependence: Callable[[slice], Iterable[Dependence]]
    ) -> StageInfluence:
        """Each row's influence on `count` estimates, given how they depend on the hazard of any rows."""
        hazard, model, n = self.hazard, self.hazard.model, len(self.time)
        period = hazard.period_of(steps.points[1:])  # of each step
        gradient, by_baseline, baseline_information = self._gradient(steps, count, dependence)

        # A coefficient moves the baseline too, which keeps the expected failures in each risk set as they are.
        means = self._information.means.reshape(len(gradient), len(hazard.every_arm), -1)
        gradient -= np.tensordot(means[:, :, steps.in_bin], by_baseline)
        direction = self._solved(gradient)
        by_score = over(by_baseline, baseline_information[:, :, None])
        by_score[:, steps.bins] -= np.tensordot(means, direction, (0, 0))
        bins_in_period = np.eye(hazard.periods.count)[:, period[steps.bins]]

        def through(scores: FloatArray, rows: slice) -> FloatArray:
            """How far the estimates move with some rows' scores in each step: by coefficients, and by baselines."""
            columns = hazard.own_columns[hazard.periods.rows(rows)]
            by_period = combine(columns, direction).T.reshape(count, -1, hazard.periods.count)
            moves = np.einsum("mip,pi->mi", by_period, bins_in_period @ scores[steps.bins])
            for arm in hazard.every_arm:
                moves += by_score[arm].T @ scores * (hazard.arms[rows] == arm)
            return (moves * self.weights[rows]).T

        def influence(rows: slice) -> FloatArray:
            scores, information = map(steps.change, self._cumulative(steps.points, rows))
            return through(scores + self.own_pull[rows].T[period] * information, rows)

        def loadings(rows: slice) -> FloatArray:
            """As if a row's scores all moved together, by a standard deviation in all."""
            information = steps.change(self._cumulative(steps.points, rows)[1]).clip(0)
            return through(over(information, np.sqrt(information[steps.bins].sum(axis=0))), rows)

        # The expected squared error that shrinkage leaves.
        bias = model.allowance.bias(gradient, direction)
        return StageInfluence(computed(n, count, influence), Computed(n, count, loadings), bias)

    def _gradient(self, steps: TimeSteps, count: int, dependence: Callable[[slice], Iterable[Dependence]]) -> _Gradient:
        """The sums over the rows of the estimates' derivatives in their log hazards."""
        hazard, arms = self.hazard, self.hazard.every_arm
        period = hazard.period_of(steps.points[1:])
        # Each period's steps, and which of those lead to each time.
        periods = [(period == k, steps.to_time[:, period == k]) for k in range(hazard.periods.count)]

        by_coefficient = np.zeros((hazard.model.basis.shape[1], count))
        by_baseline = np.zeros((len(arms), len(period), count))
        baseline_information = np.zeros((len(arms), len(period)))
        for rows in blocks(len(self.time), STRIP):
            weights_by_arm = np.equal.outer(arms, hazard.arms[rows]) * self.weights[rows]
            baseline_information += weights_by_arm @ steps.change(self._cumulative(steps.points, rows)[1]).T

            for arm, estimates, after, risk, terms in dependence(rows):
                by_rate = np.zeros((len(periods), *terms[0][1].shape))  # periods, estimates, rows
                for by_step, by_estimate in terms:
                    gains = by_step * after
                    by_hazard = gains @ by_estimate.T - by_step @ (risk * by_estimate).T
                    by_baseline[arm, :, estimates] += by_hazard * steps.to_time.T
                    for total, (own, leads) in zip(by_rate, periods, strict=True):
                        total += (leads @ gains[own] - risk * (leads @ by_step[own])) * by_estimate
                by_repeated_row = by_rate.transpose(2, 0, 1).reshape(-1, by_rate.shape[1])
                by_coefficient[:, estimates] += hazard.columns(arm, hazard.periods.rows(rows)).T @ by_repeated_row
        return _Gradient(by_coefficient, by_baseline, baseline_information)

    def _cumulative(self, points: FloatArray, rows: slice) -> tuple[FloatArray, FloatArray]:
        """Some rows' score and information for the log of their hazard, up to each point."""
        hazards = self.hazard.in_own_arm(points, rows)
        has_left = self.time[rows] <= points[:, None]
        return (
            np.where(has_left, self._score_at_exit[rows], -hazards),
            np.where(has_left, self._information_at_exit[rows], hazards),
        )

    @cached_property
    def _information(self) -> _Information:
        hazard, model, arms = self.hazard, self.hazard.model, self.hazard.every_arm
        points = np.r_[-1, self.edges]
        bins_in_period = np.eye(hazard.periods.count)[:, hazard.period_of(self.edges)]

        by_period = np.empty(hazard.exposure.shape)
        of_baselines = np.zeros((len(arms), len(self.edges)))
        column_totals = np.zeros((model.basis.shape[1], of_baselines.size))
        for rows in blocks(len(self.time), STRIP):
            by_bin = np.diff(self._cumulative(points, rows)[1], axis=0).clip(0).T * self.weights[rows, None]
            in_arm = 1.0 * (hazard.arms[rows, None] == arms)
            by_period[rows] = by_bin @ bins_in_period.T
            of_baselines += in_arm.T @ by_bin
            by_arm_and_bin = in_arm[:, :, None] * by_bin[:, None]
            by_repeated_row = (by_arm_and_bin[:, None] * bins_in_period[:, None]).reshape(-1, of_baselines.size)
            column_totals += hazard.own_columns[hazard.periods.rows(rows)].T @ by_repeated_row

        bread = inverse(with_ridge(gram(hazard.own_columns, by_period.ravel()), model.penalty))
        return _Information(bread, of_baselines.ravel(), over(column_totals, of_baselines.ravel()))

    def _solved(self, gradient: FloatArray) -> FloatArray:
        """Times the inverse of Cox's information, by Woodbury's identity, which leaves a sparse matrix so."""
        bread, of_baselines, means = self._information
        scaled = means * np.sqrt(of_baselines)
        moved = bread @ scaled
        # The baselines make up the constant and the arms, along which the gradient is zero.
        rest = (1 + 1e-6) * np.eye(len(of_baselines)) - scaled.T @ moved
        return bread @ gradient + moved @ np.linalg.solve(rest, moved.T @ gradient)
