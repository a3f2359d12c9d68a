"""The marginal hazard ratio: Cox's model on the treatment alone, under a design's weights.

The log ratios β solve the weighted partial likelihood's score equation, with Breslow's ties:

    Σ over events i of  wᵢ [Aᵢ − Ā(Tᵢ; β)] = 0,

where Aᵢ has the indicators of a row's arm, and Ā(t; β) is their mean among those at risk, weighted by w·exp(β'A).
A row's influence is its weighted score residual times the inverse information (Lin and Wei 1989), and its part in the
fit of the weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.outcome import Outcome
from gpsvar.estimators.arms import on_the_score
from gpsvar.estimators.augmented import Arms
from gpsvar.inference.contrasts import Pair
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.influence import Linearized, OnRows, WeightDerivatives, total_over
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, RowBlocks, over, stored
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.linalg import inverse
from gpsvar.numerics.newton import maximize
from gpsvar.outcome.cox import RiskSets
from gpsvar.stages import ArmWeighting

# A hazard ratio is refused when it passes both of these (test_a_hazard_ratio_that_one_row_decides_is_refused).
HEAVY = 0.1  # one row's share of its arm's weight
DISCORD = 4  # the ratio of two estimates of one standard error, beyond which neither is near the bootstrap's

# One heavy row would leave 1, and limits a hundred times beyond the bootstrap's
# (test_one_heavy_row_leaves_the_hazard_ratio_limits_that_can_be_read).
LEAST_DF = 4


class LogRatios(NamedTuple):
    """As for any result of the design alone, independent rows report the plain errors that WeightIt does."""

    for_limits: Estimates
    reported: Estimates


class HazardRatio:
    """With only arms for covariates, the model needs just their weights at risk and failing at each time.

    Its coefficients are those of the later arms against arm 0, and its tables have a row for each arm.
    """

    def __init__(self, design: ArmWeighting, outcome: Outcome) -> None:
        follow_up = outcome.follow_up
        assert follow_up is not None
        self.outcome = replace(outcome, family=GAUSSIAN, covariates=None, follow_up=None)
        self.design = design
        self._sampling_weights = design.sample.weights * (design.weights > 0)
        self.sets = sets = RiskSets(follow_up.order, follow_up.event, design.arms, design.weights)
        self.failed = sets.failures.sum(axis=0)  # at each time

        at_risk = sets.at_risk(design.weights)
        for arm, name in design.sample.levels.items():
            if not sets.failures[arm] @ (at_risk > 0).all(axis=0):
                raise InputError(
                    f"There is no hazard ratio, as the {name} arm has no events while every arm is followed. Compare "
                    "the risks, which have limits even so."
                )

        events = sets.failures[1:].sum(axis=1)

        def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
            """The log partial likelihood, its score and its information."""
            risks = at_risk * np.exp(np.r_[0, coef])[:, None]
            total = risks.sum(axis=0)
            self.shares = risks[1:] / total  # Ā
            return events @ coef - self.failed @ np.log(total), events - self.shares @ self.failed, self._information(1)

        self.coef = maximize(objective, np.zeros(len(at_risk) - 1), tolerance=1e-16 * self.failed.sum()).coef
        self._check_weights()

    def _check_weights(self) -> None:
        """A row that is most of its risk sets has hardly a residual there, and a vast one among the sample's own."""
        design, level = self.design, np.ones(len(self.failed))
        shares = design.weights / np.bincount(design.arms, design.weights)[design.arms]
        if design.matched or shares.max() < HEAVY:
            return
        weighted = design.weights**2 @ self._residuals(design.weights, level) ** 2
        plain = design.weights**2 @ self._residuals(self._sampling_weights, level) ** 2
        if (plain > DISCORD**2 * weighted).any():
            name = design.sample.levels[design.arms[shares.argmax()]]
            raise InputError(
                f"There is no hazard ratio, as it would turn on a few rows: one has {shares.max():.0%} of the {name} "
                'arm\'s weight. Mend the treatment model, or weight with cap= or estimand="ATO".'
            )

    def log_ratios(self, pairs: Sequence[Pair]) -> LogRatios:
        """Of each pair's first arm to its second."""
        step = replace(self._step(np.ones(len(self.failed))), values=self.coef)
        for_limits = reported = self._with_errors(step)
        if self.design.fitted_sample.clusters is None:
            reported = sampling_of(self.design.fitted_sample).sandwich(step.values, step.influence)
        return LogRatios(self._of_pairs(for_limits, pairs), self._of_pairs(reported, pairs))

    def drifts(self, pairs: Sequence[Pair]) -> Estimates:
        """The slopes of the log ratios in the share of the events that have happened (Grambsch and Therneau 1994)."""
        elapsed = (self.failed.cumsum() - self.failed / 2) / self.failed.sum()
        middle = np.trace(self._information(elapsed)) / np.trace(self._information(1))
        return self._of_pairs(self._with_errors(self._step(elapsed - middle)), pairs)

    def _with_errors(self, step: Linearized) -> Estimates:
        everyone = self.design.fitted_sample
        sampling = sampling_of(everyone)
        if everyone.clusters is not None:
            return step.estimates(sampling, self.outcome)
        if not self.outcome.small_sample:
            return sampling.sandwich(step.values, step.influence)

        # A few heavy rows or events may carry the variance.
        estimates = replace(step.enlarged(), long_tailed=True).estimates(sampling, self.outcome)
        factor = np.sqrt(np.minimum(estimates.df / LEAST_DF, 1))
        return replace(estimates, inverse_df=estimates.inverse_df * np.outer(factor, factor))

    def _of_pairs(self, estimates: Estimates, pairs: Sequence[Pair]) -> Estimates:
        """The differences between the coefficients of each pair's arms."""
        first, second = np.eye(len(self.coef) + 1)[list(self.design.sample.levels), 1:][np.transpose(pairs)]
        return estimates.transformed((first - second) @ estimates.values, first - second)

    def _information(self, weights: FloatArray | float) -> FloatArray:
        """With a weight for each time."""
        weighted = self.shares * self.failed * weights
        return np.diag(weighted.sum(axis=1)) - weighted @ self.shares.T

    def _step(self, shape: FloatArray) -> Linearized:
        """One scoring step for the arms times a function of time."""
        design, rows, everyone = self.design, self.design.sample.rows, self.design.fitted_sample
        weights, count = design.weights[:, None], len(self.coef)
        bread = inverse(self._information(shape**2))
        residuals = self._residuals(design.weights, shape) @ bread
        if design.matched:
            influence = self._after_matching(residuals[:, 0])
        else:
            # WeightIt carries the score model by the residuals of the sample's own risk sets, and so do we, so that
            # the errors agree. Any such choice but the weighted sets errs toward long intervals.
            unweighted = self._residuals(self._sampling_weights, shape) @ bread
            direct, _ = design.backward(WeightDerivatives(weights * residuals, None))
            _, through = design.backward(WeightDerivatives(weights * unweighted, None))
            influence = total_over(everyone, [*(OnRows(rows, x) for x in direct if x is not None), *through])

        compared = (design.arms[:, None] == np.arange(1, count + 1)) | (design.arms[:, None] == 0)
        return Linearized(
            design.weights @ residuals,
            stored(influence),
            loadings=total_over(everyone, [OnRows(rows, weights * compared)]),
            dispersion=np.zeros(count),
            bias=np.zeros((count, count)),
            left_out=np.zeros(count, dtype=bool),
        )

    def _residuals(self, weights: FloatArray, shape: FloatArray) -> FloatArray:
        """Lin and Wei's (1989) score residuals, with the risk sets under some weights."""
        sets, risks = self.sets, np.exp(np.r_[0, self.coef])[:, None]
        at_risk = sets.at_risk(weights) * risks
        total = at_risk.sum(axis=0)
        hazards = risks * over(sets.totals(weights * sets.fails).sum(axis=0), total)

        columns: list[FloatArray] = []
        for arm in range(1, len(risks)):
            gaps = shape * ((np.arange(len(risks)) == arm)[:, None] - at_risk[arm] / total)  # A − Ā
            columns.append(sets.fails * sets.last(gaps) - sets.last((gaps * hazards).cumsum(axis=1)))
        return np.transpose(columns)

    def _after_matching(self, residuals: FloatArray) -> RowBlocks:
        """The score is a weighted sum of the arms' mean residuals, whose errors are those of any outcome's."""
        design = self.design
        arms = Arms(design.weights, design.sample.treatment, [0, 1])
        means = on_the_score(design, replace(self.outcome, values=residuals)).means(arms)
        return stored(means.influence) @ np.bincount(design.arms, design.weights)[:, None]
