"""Each arm's risk at any times, from one fit of the hazards."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from gpsvar.data.notes import fact
from gpsvar.data.records import Outcome
from gpsvar.effects.arm_means import ArmMeans, check_arms, score_logit
from gpsvar.effects.matched_on import CloserMatching
from gpsvar.effects.models.per_arm import Given
from gpsvar.effects.time_to_event.hazards import Hazard
from gpsvar.effects.time_to_event.over_time import ArmsOverTime, OverTime
from gpsvar.effects.time_to_event.product_limit import product_limit
from gpsvar.effects.time_to_event.pseudo_outcomes import FollowUpModel, PseudoOutcomes
from gpsvar.effects.time_to_event.questions import Question
from gpsvar.effects.time_to_event.risk_score import with_risk_score
from gpsvar.effects.time_to_event.times import Exits, as_seen
from gpsvar.numerics.arrays import FloatArray, over
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.risk_sets import RiskSets
from gpsvar.stages import ArmWeighting


class ArmRisks:
    """`model` is the outcome model as the user reads it, and `cautions` what bears on the risk by a time."""

    def __init__(self, design: ArmWeighting, outcome: Outcome, latest: tuple[str, float] | None) -> None:
        """`latest` is an option's name and the last time that it asks for, which is checked before any work."""
        assert outcome.follow_up is not None
        check_arms(design, outcome)
        self.design, self.follow_up, self.exits = design, outcome.follow_up, Exits(design, outcome.follow_up)
        self._order = list(design.sample.levels)
        if latest is not None:
            self.exits.check(*latest)
        self.sizes = np.array([effective_sample_size(design.weights[design.arms == arm]) for arm in self._order])
        self.outcome = with_risk_score(design, outcome)
        modelled = outcome.covariates is not None or (outcome.censoring is not None and outcome.censoring.columns)
        self._hazards = FollowUpModel(design, self.outcome, self.exits.end) if modelled else None
        self.model = None
        if self._hazards and outcome.covariates is not None:
            self.model = _HazardReport(self._hazards.event, self.outcome)

    @cached_property
    def well_followed(self) -> float:
        """The time to which curves run by default."""
        end = self.exits.well_followed
        return self._hazards.well_followed(end) if self._hazards else end

    def cautions(self, time: float) -> list[str]:
        return [*self._hazards.notes, *self.outcome.notes, *self._hazards.cautions(time)] if self._hazards else []

    def at(self, question: Question) -> ArmMeans:
        """The arms' means, time by time."""
        question = replace(question, times=as_seen(self.follow_up, question.times))
        design, follow_up, times = self.design, self.follow_up, question.times
        arms = ArmsOverTime(design.weights, design.sample.treatment, self._order, len(times))
        source = (
            PseudoOutcomes(self._hazards, question) if self._hazards else product_limit(design, follow_up, question)
        )
        estimator = OverTime(design, self.outcome, source)
        if design.matched and not self.model:  # the errors alone come from a model on the score, as for any outcome
            means = replace(self._on_the_score(question).means(arms), values=arms.mean(estimator.values))
        else:
            means = estimator.means(arms)

        shares, values = arms.once.T, means.values.reshape(len(times), -1)
        first = np.array([follow_up.time.min(where=follow_up.event & (w > 0), initial=np.inf) for w in shares])
        none, all_ = (first >= times[:, None] if question.lost else first > times[:, None]), values > 1 - 1e-9
        if not question.lost:  # whatever a model says of those who were lost before
            ends = [self.exits.times[arm][-1] for arm in self._order]
            competing = shares @ (~follow_up.event & ~follow_up.censored)
            all_ |= (
                (times[:, None] >= ends)
                & (self.exits.uncensored(np.array([np.inf]))[:, self._order] > 0)
                & (competing == 0)
            )
        followed = self.sizes * np.where(none | all_, self.exits.uncensored(times)[:, self._order], 1)
        values = np.select([none, all_], [0, 1], self.outcome.family.inside(values))
        return ArmMeans(replace(means, values=values.ravel()), self.model, self.sizes, followed, none | all_)

    def _on_the_score(self, question: Question) -> OverTime:
        design = self.design
        score = design.sample.covariates.without_columns().beside("score", score_logit(design))
        matched = score.beside("prognosis", self._prognosis(design)) if isinstance(design, CloserMatching) else score
        outcome = replace(self.outcome, covariates=matched, censoring=self.outcome.censoring or score)
        return OverTime(design, outcome, PseudoOutcomes(FollowUpModel(design, outcome, self.exits.end), question))

    def _prognosis(self, design: CloserMatching) -> FloatArray:
        """What the matched cells and covariates say of a row's martingale residual, from the other rows alone."""
        weights = design.sample.weights
        sets = RiskSets(self.follow_up.order, self.follow_up.event, design.arms, weights)
        values: FloatArray = sets.fails - sets.last(sets.breslow(np.ones(len(weights))).cumsum(axis=1))
        model = design.explained(values, weights, score_logit(design))
        residuals = values - model.fitted
        left_out = residuals * (1 + over(np.abs(model.shortfall), np.abs(residuals))) ** 2  # over 1 − leverage
        return np.mean([arm.fitted for arm in model.models], axis=0) + residuals - left_out


class _HazardReport(Given):
    """The model of the event's hazard. A row's fit is its cumulative hazard when its follow-up ended."""

    link = "log of the hazard"

    def __init__(self, hazard: Hazard, outcome: Outcome) -> None:
        assert outcome.covariates is not None
        if outcome.searched:
            notes: list[str] = [
                fact(
                    "Outcome model",
                    "of the hazard, with a baseline for each arm, "
                    "and terms that may change over four periods of follow-up.",
                ),
                *hazard.model.notes,
            ]
        else:
            notes = [
                fact("Outcome model", f"Cox's on {' + '.join(outcome.covariates.terms)}, with a baseline for each arm.")
            ]
        super().__init__(hazard.at_exit, *notes)
        self._table = hazard.coefficients()

    def coefficients(self) -> pd.DataFrame:
        return self._table
