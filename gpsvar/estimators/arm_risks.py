"""Each arm's risk at any times, from one fit of the hazards.

With an outcome model it is the doubly robust estimator of `survival`. With no covariates for the event or for
censoring it is the weighted product limit, which is here.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression

from gpsvar.data.follow_up import FollowUp
from gpsvar.data.outcome import Outcome
from gpsvar.estimators.after_matching import CloserMatching
from gpsvar.estimators.arms import ArmMeans, arm_estimates, check_arms, score_logit
from gpsvar.estimators.follow_up import Exits, as_seen
from gpsvar.estimators.survival import (
    ArmsOverTime,
    CensoringTransformation,
    HazardStage,
    PseudoOutcomes,
    doubly_robust_risks,
    weighted_risks,
)
from gpsvar.inference.contrasts import ArmEstimates
from gpsvar.inference.influence import Linearized
from gpsvar.numerics.arrays import BoolArray, FloatArray, over
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.outcome.cox import RiskSets
from gpsvar.outcome.follow_up import FollowUpModel, HazardReport
from gpsvar.outcome.risk_score import with_risk_score
from gpsvar.outcome.time_steps import RiskTimes, TimeLost, computed_together
from gpsvar.stages import ArmWeighting, Weighting


def arm_exits(design: ArmWeighting, outcome: Outcome) -> Exits:
    """The arms' follow-up, against which times can be checked before any model is fitted."""
    assert outcome.follow_up is not None
    check_arms(design, outcome)
    return Exits(design, outcome.follow_up)


class ArmRisks:
    """The fitted models of a time to an event, from which the arms' risks are read.

    Attributes
    ----------
    hazards
        The models of the events and of censoring, unless none has covariates.
    model
        The outcome model as the user reads it, if there is one.
    sizes
        The effective number of rows in each arm.
    """

    def __init__(self, design: ArmWeighting, outcome: Outcome, exits: Exits) -> None:
        assert outcome.follow_up is not None
        self.design, self.follow_up, self.exits = design, outcome.follow_up, exits
        self._levels = list(design.sample.levels)
        self.sizes = np.array([effective_sample_size(design.weights[design.arms == arm]) for arm in self._levels])
        self.outcome = with_risk_score(design, outcome)

        self.hazards: FollowUpModel | None = None
        self.model: HazardReport | None = None
        if outcome.covariates is not None:
            self.hazards = FollowUpModel(design, self.outcome, exits.end)
            self.model = HazardReport(self.hazards.event, self.outcome)
        elif outcome.censoring is not None and outcome.censoring.columns:
            self.hazards = FollowUpModel(design, self.outcome, exits.end)

    @cached_property
    def well_followed(self) -> float:
        """The time to which curves run by default."""
        end = self.exits.well_followed
        return self.hazards.well_followed(end) if self.hazards else end

    def at(self, times: FloatArray) -> ArmMeans:
        """The arms' risks, time by time."""
        times = as_seen(self.follow_up, times)
        is_zero = times[:, None] < self._first_events
        is_one = times[:, None] >= self._emptied_by_events  # whatever a model says of those who were censored before
        return self._with_ends(self._means(RiskTimes(times)), times, is_zero, is_one)

    def curves(self, times: FloatArray) -> ArmEstimates:
        """The risks, with each arm's made to rise."""
        return self._estimates(made_to_rise(self.at(times)))

    def restricted_shares(self, horizon: float) -> ArmEstimates:
        """The restricted means, as shares of the horizon: the time lost to one cause, or else that free of events."""
        times = as_seen(self.follow_up, np.array([horizon]))
        is_zero = times[:, None] <= self._first_events
        lost = self._estimates(self._with_ends(self._means(TimeLost(times)), times, is_zero, np.zeros_like(is_zero)))
        return lost if self.follow_up.by_cause else lost.complement()

    def _means(self, question: RiskTimes) -> Linearized:
        design = self.design
        arms = ArmsOverTime(design.weights, design.sample.treatment, self._levels, len(question.times))
        stages: tuple[HazardStage, ...] = ()
        if self.hazards is None:
            pseudo = product_limit(design, self.follow_up, question)
        else:
            transformation = CensoringTransformation(self.hazards, question)
            if self.model is not None:
                return doubly_robust_risks(design, self.outcome, transformation, arms)
            pseudo, stages = transformation.pseudo_outcomes(), transformation.stages(self._levels)

        if design.matched:
            return replace(self._on_the_score(question, arms), values=arms.mean(pseudo.values))
        return weighted_risks(design, pseudo, arms, stages)

    def _estimates(self, arms: ArmMeans) -> ArmEstimates:
        return arm_estimates([arms], self.design.fitted_sample, self.outcome)

    # Risks of exactly 0 or 1.

    def _with_ends(self, means: Linearized, times: FloatArray, is_zero: BoolArray, is_one: BoolArray) -> ArmMeans:
        """The means, with some set to 0 or 1. The limits of those rest on the rows that were followed so long."""
        values = means.values.reshape(len(times), -1)
        is_one = is_one | (values > 1 - 1e-9)
        at_end = is_zero | is_one
        values = np.select([is_zero, is_one], [0, 1], self.outcome.family.inside(values))
        followed = self.sizes * np.where(at_end, self.exits.uncensored(times)[:, self._levels], 1)
        return ArmMeans(replace(means, values=values.ravel()), self.model, self.sizes, followed, at_end)

    @cached_property
    def _members(self) -> list[BoolArray]:
        """The rows that the design uses in each arm."""
        arms, used = self.design.arms, self.design.weights > 0
        return [used & (arms == arm) for arm in self._levels]

    @cached_property
    def _first_events(self) -> FloatArray:
        """The time of each arm's first event."""
        follow_up = self.follow_up
        return np.array([follow_up.time.min(where=follow_up.event & own, initial=np.inf) for own in self._members])

    @cached_property
    def _emptied_by_events(self) -> FloatArray:
        """The time of each arm's last exit, if that is an event and none competed with it. Else infinity."""
        competing = ~self.follow_up.event & ~self.follow_up.censored
        has_competing = np.array([competing[own].any() for own in self._members])
        ends_in_event = self.exits.uncensored(np.array([np.inf]))[0, self._levels] > 0
        last_exits = [self.exits.times[arm][-1] for arm in self._levels]
        return np.where(ends_in_event & ~has_competing, last_exits, np.inf)

    # The errors of matching with no outcome model.

    def _on_the_score(self, question: RiskTimes, arms: ArmsOverTime) -> Linearized:
        """For errors alone, as for any outcome: the risks under hazards that depend on what was matched."""
        design = self.design
        score = design.sample.covariates.without_columns().beside("score", score_logit(design))
        matched = score.beside("prognosis", self._prognosis(design)) if isinstance(design, CloserMatching) else score
        outcome = replace(self.outcome, covariates=matched, censoring=self.outcome.censoring or score)
        hazards = FollowUpModel(design, outcome, self.exits.end)
        return doubly_robust_risks(design, outcome, CensoringTransformation(hazards, question), arms)

    def _prognosis(self, design: CloserMatching) -> FloatArray:
        """What the matched cells and covariates say of a row's martingale residual, from the other rows alone."""
        weights = design.sample.weights
        sets = RiskSets(self.follow_up.order, self.follow_up.event, design.arms, weights)
        nelson_aalen = sets.breslow(np.ones(len(weights))).cumsum(axis=1)
        martingale: FloatArray = sets.fails - sets.last(nelson_aalen)

        model = design.explained(martingale, weights, score_logit(design))
        residuals = martingale - model.fitted
        enlargement = 1 + over(np.abs(model.leverage_correction), np.abs(residuals))  # 1/√(1 − leverage)
        left_out = residuals * enlargement**2
        return np.mean([arm.fitted for arm in model.models], axis=0) + residuals - left_out


def made_to_rise(arms: ArmMeans) -> ArmMeans:
    """Each arm's risks over time, after isotonic regression (Westling, van der Laan and Carone 2020)."""
    by_arm = arms.means.values.reshape(arms.at_end.shape).T
    rising = np.transpose([isotonic_regression(risks).x for risks in by_arm])
    return replace(arms, means=replace(arms.means, values=rising.ravel()))


def product_limit(design: Weighting, follow_up: FollowUp, question: RiskTimes) -> PseudoOutcomes:
    """Pseudo-outcomes whose weighted mean in an arm is exactly its Kaplan-Meier or Aalen-Johansen curve.

    They are the Z of `survival`, written with the martingale M of censoring:

        Z(t) = 1(event by t)/G + Σ [F(t) − F(u)]/[S(u) G(u)] ΔM(u).

    With no covariates, a row's sum over the times before its own is one entry of a table of running sums. A table
    has a row for each arm, and a column for each rank of exit.
    """
    weights, arms, censored = design.weights, design.arms, follow_up.censored
    sets = RiskSets(follow_up.order, weights > 0, arms, weights)  # in which every exit counts as a failure
    at_risk = sets.failures[:, ::-1].cumsum(axis=1)[:, ::-1]
    exit_hazard = over(sets.failures, at_risk)
    censoring_hazard = exit_hazard * np.r_[False, sets.ranks % 2 == 1]
    censoring_weights = over(np.ones(sets.shape), np.cumprod(1 - censoring_hazard, axis=1))
    weighted_events = follow_up.event * question.payoff(follow_up.time) * sets.last(censoring_weights)
    risk = sets.totals(weights * weighted_events).cumsum(axis=1) / at_risk[:, :1]

    # S·G is the share of the arm that is still at risk. The martingale's compensator adds level − slope·F(t).
    scale = over(np.broadcast_to(at_risk[:, :1], sets.shape), at_risk * (1 - exit_hazard))
    slope = (censoring_hazard * scale).cumsum(axis=1)
    level = (censoring_hazard * scale * risk).cumsum(axis=1)

    # A row that has left by t has Z = own_level + own_slope·F(t).
    own_slope: FloatArray = censored * sets.last(scale) - sets.last(slope)
    own_level: FloatArray = weighted_events + sets.last(level) - censored * sets.last(scale * risk)
    own_weight = ~censored * sets.last(censoring_weights)

    # The others have their arm's. These tables have a row for each time that is asked for.
    ranks = follow_up.rank_after(question.times)
    columns = np.searchsorted(sets.ranks, ranks)
    arm_risk = risk[:, columns].T
    arm_value = (level - risk * slope)[:, columns].T
    arm_weight = censoring_weights[:, columns].T

    def strip(rows: slice) -> list[FloatArray]:
        own, has_left = arms[rows], follow_up.order[rows] < ranks[:, None]
        values = np.where(has_left, own_level[rows] + arm_risk.take(own, 1) * own_slope[rows], arm_value.take(own, 1))
        return [values, np.where(has_left, own_weight[rows], arm_weight.take(own, 1))]

    return PseudoOutcomes(*computed_together(len(weights), strip))
