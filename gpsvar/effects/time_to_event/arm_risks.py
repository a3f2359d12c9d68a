"""Each arm's risk at any times, from one fit of the hazards."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpsvar.data.notes import fact
from gpsvar.data.records import Outcome
from gpsvar.effects.arm_means import ArmMeans, check_arms, score_logit
from gpsvar.effects.models.per_arm import Given
from gpsvar.effects.time_to_event.hazards import Hazard
from gpsvar.effects.time_to_event.over_time import ArmsOverTime, OverTime, Risks
from gpsvar.effects.time_to_event.product_limit import product_limit
from gpsvar.effects.time_to_event.pseudo_outcomes import FollowUpModel
from gpsvar.effects.time_to_event.questions import Question
from gpsvar.effects.time_to_event.risk_score import with_risk_score
from gpsvar.effects.time_to_event.times import Exits
from gpsvar.inference.linearized import Linearized
from gpsvar.numerics.moments import effective_sample_size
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

    def cautions(self, time: float) -> list[str]:
        return [*self._hazards.notes, *self.outcome.notes, *self._hazards.cautions(time)] if self._hazards else []

    def at(self, question: Question) -> ArmMeans:
        """The arms' means, time by time."""
        design, follow_up, times = self.design, self.follow_up, question.times
        arms = ArmsOverTime(design.weights, design.sample.treatment, self._order, len(times))
        if self._hazards and self.model:
            means = self._adjusted(self._hazards, self.outcome, question, arms)
        else:
            replaced = self._hazards.replaced(question) if self._hazards else product_limit(design, follow_up, question)
            if design.matched:  # the errors alone come from a model on the score, as for any other outcome
                score = design.sample.covariates.without_columns().beside("score", score_logit(design))
                outcome = replace(self.outcome, covariates=score, censoring=self.outcome.censoring or score)
                means = self._adjusted(FollowUpModel(design, outcome, self.exits.end), outcome, question, arms)
                means = replace(means, values=arms.mean(replaced.values))
            else:
                means = OverTime(design, self.outcome, replaced, None).means(arms)

        shares, values = arms.once.T, means.values.reshape(len(times), -1)
        first = np.array([follow_up.time.min(where=follow_up.event & (w > 0), initial=np.inf) for w in shares])
        none, all_ = (first >= times[:, None] if question.lost else first > times[:, None]), values > 1 - 1e-9
        followed = np.tile(self.sizes, (len(times), 1))
        for row, arm in np.argwhere(none | all_):
            followed[row, arm] = effective_sample_size(
                shares[arm][~follow_up.censored | (follow_up.time >= times[row])]
            )
        values = np.select([none, all_], [0, 1], self.outcome.family.inside(values))
        return ArmMeans(replace(means, values=values.ravel()), self.model, self.sizes, followed, none | all_)

    def _adjusted(self, hazards: FollowUpModel, outcome: Outcome, question: Question, arms: ArmsOverTime) -> Linearized:
        replaced = hazards.replaced(question, self._order)
        model = Risks(hazards.event, replaced, question.times, self._order, outcome.small_sample)
        return OverTime(self.design, outcome, replaced, model).means(arms)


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
        self._table = hazard.model.coefficients().iloc[
            1 + len(hazard.model.basis.variables.treatments) :
        ]  # the baselines hold those

    def coefficients(self) -> pd.DataFrame:
        return self._table
