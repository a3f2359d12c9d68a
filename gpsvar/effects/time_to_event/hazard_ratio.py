"""The hazard ratio from a Cox model on the treatment alone, under a design's weights."""

from dataclasses import replace

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.records import Outcome
from gpsvar.effects.arm_means import ARMS, on_the_score
from gpsvar.effects.interventions import Arms
from gpsvar.inference.chain import OnRows, total_over
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.factors import Slopes
from gpsvar.inference.linearized import Linearized
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, RowBlocks, over, stored
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.newton import maximize
from gpsvar.numerics.risk_sets import RiskSets
from gpsvar.stages import ArmWeighting


class HazardRatio:
    """With only arms for covariates, the model needs just their weights at risk and failing at each time."""

    def __init__(self, design: ArmWeighting, outcome: Outcome) -> None:
        follow_up = outcome.follow_up
        assert follow_up is not None
        self.design, self.outcome = design, replace(outcome, family=GAUSSIAN, covariates=None, follow_up=None)
        self.sets = sets = RiskSets(follow_up.order, follow_up.event, design.arms, design.weights)
        at_risk, self.failed = sets.at_risk(design.weights)[:, 1:], sets.failures.sum(axis=0)[1:]
        for arm, name in ARMS.items():
            if not sets.failures[arm, 1:] @ (at_risk > 0).all(axis=0):
                raise InputError(
                    f"There is no hazard ratio, as the {name} arm has no events while both are followed. Compare the "
                    "risks, which have limits even so."
                )

        def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
            treated, events = at_risk[1] * np.exp(coef[0]), sets.failures[1].sum()
            share = treated / (total := at_risk[0] + treated)
            self.information = self.failed * share * (1 - share)  # at each time
            score = np.array([events - self.failed @ share])
            return events * coef[0] - self.failed @ np.log(total), score, np.array([[self.information.sum()]])

        self.coef = maximize(objective, np.zeros(1), tolerance=1e-16 * self.failed.sum()).coef

    def log_ratio(self) -> Estimates:
        return replace(self._step(np.ones(len(self.failed))), values=self.coef)

    def drift(self) -> Estimates:
        """The slope of the log ratio in the share of the events that have happened (Grambsch and Therneau 1994)."""
        elapsed = (self.failed.cumsum() - self.failed / 2) / self.failed.sum()
        return self._step(elapsed - np.average(elapsed, weights=self.information))

    def _step(self, shape: FloatArray) -> Estimates:
        """One scoring step for the treatment times a function of time."""
        design, rows, everyone = self.design, self.design.sample.rows, self.design.fitted_sample
        scale = 1 / max(self.information @ shape**2, 1e-300)
        residuals = self._residuals(design.weights, shape * scale)
        if design.matched:
            influence = self._after_matching(residuals)
        else:
            # WeightIt carries the score model by the residuals of the sample's own risk sets, and so do we, so that
            # the errors agree. Any such choice but the weighted sets errs toward long intervals.
            unweighted = self._residuals(design.sample.weights * (design.weights > 0), shape * scale)
            direct, _ = design.backward(Slopes((design.weights * residuals)[:, None], None))
            _, through = design.backward(Slopes((design.weights * unweighted)[:, None], None))
            influence = total_over(everyone, [*(OnRows(rows, x) for x in direct if x is not None), *through])
        loadings = total_over(everyone, [OnRows(rows, design.weights[:, None])])
        step = Linearized(
            np.array([design.weights @ residuals]),
            influence,
            loadings,
            np.zeros(1),
            np.zeros((1, 1)),
            np.zeros(1, bool),
        )
        return step.estimates(sampling_of(everyone), self.outcome)

    def _residuals(self, weights: FloatArray, shape: FloatArray) -> FloatArray:
        """Lin and Wei's (1989) score residuals, with the risk sets under some weights."""
        sets, risks = self.sets, np.exp(np.r_[0, self.coef])[:, None]
        at_risk = sets.at_risk(weights) * risks
        total = at_risk.sum(axis=0)
        gaps = np.r_[0, shape] * (np.arange(2)[:, None] - at_risk[1] / total)
        expected = (gaps * risks * over(sets.totals(weights * sets.fails).sum(axis=0), total)).cumsum(axis=1)
        return sets.fails * sets.last(gaps) - sets.last(expected)

    def _after_matching(self, residuals: FloatArray) -> RowBlocks:
        """The score is a weighted sum of the arms' mean residuals, whose errors are those of any outcome's."""
        design = self.design
        arms = Arms(design.weights, design.sample.treatment, sorted(ARMS))
        means = on_the_score(design, replace(self.outcome, values=residuals)).means(arms)
        return stored(means.influence) @ np.bincount(design.arms, design.weights)[:, None]
