"""What a result holds: a finding for each subgroup of each data set.

A plain analysis has one data set, with one subgroup. ``by=`` gives more subgroups, and ``gv.pool`` more data sets.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.result import Settings, SubgroupDescription
from gpsvar.estimators.sequential import SequentialRegression, WeightedProductLimit
from gpsvar.inference.pooling import pooled
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.families import LOGIT
from gpsvar.outcome.describe import describe_outcome, describe_period_outcome
from gpsvar.outcome.model import OutcomeModel
from gpsvar.results.subgroups import Subgroups, in_common
from gpsvar.stages import Analysis, PeriodAnalysis, Weighting


@dataclass(frozen=True, eq=False)
class Counts:
    """The events and rows behind an estimate, without their weights."""

    by_arm: FloatArray  # a row for each arm, or one for a dose: the events, the rows, and any person-time or trials
    has_events: bool  # an amount or a proportion has none to count

    @classmethod
    def of(cls, design: Weighting, outcome: Outcome) -> Self:
        """Among the rows in use that have an outcome."""
        arms, follow_up = list(design.sample.levels), outcome.follow_up
        if follow_up is None:
            events = outcome.values * outcome.person_time
            has_events = (outcome.is_rate or outcome.family is LOGIT) and np.allclose(events, events.round())
        else:
            events = follow_up.event & (follow_up.time <= (np.inf if follow_up.horizon is None else follow_up.horizon))
            has_events = True
        used = outcome.observed & ((design.weights if arms else design.target) > 0)
        totals = [np.bincount(design.arms, used * x) for x in (events, 1.0, outcome.person_time)]
        return cls(np.transpose(totals)[arms or [0]], has_events)

    @classmethod
    def over_periods(cls, analysis: PeriodAnalysis) -> Self:
        """In people: each strategy's followers, or for a dose everyone.

        An event counts if it came while they followed, among those who began to. A measurement is counted among those
        who followed up to it.
        """
        design, outcome, period = analysis.design, analysis.period_outcome, analysis.design.panel.period
        following = design.following if analysis.settings.design.strategies else np.ones((len(period), 1))
        if outcome.is_event:
            counted = period == 0
            events = outcome.values * (period <= (np.inf if outcome.horizon is None else outcome.horizon))
        else:
            counted = analysis.outcome.observed
            events = outcome.values * counted
        has_events = outcome.family is LOGIT and np.allclose(events, events.round())
        return cls(following.T @ np.column_stack([events, counted, counted]), has_events)


@dataclass(frozen=True, eq=False)
class Finding[Value]:
    """What an estimator found in one subgroup of one data set.

    The description and the counts take a pass over the rows, so they wait until they are wanted.
    """

    value: Value
    analysis: Analysis[Any]
    model: OutcomeModel | None

    @cached_property
    def description(self) -> SubgroupDescription:
        design, sample = self.analysis.design, self.analysis.design.sample
        clusters, strata = _clusters_and_strata(sample)
        outcome = describe_outcome(design, self.analysis.outcome, self.model)
        return SubgroupDescription(len(sample), clusters, strata, self.analysis.describe_design(), outcome)

    @cached_property
    def counts(self) -> Counts:
        return Counts.of(self.analysis.design, self.analysis.outcome)

    @property
    def expected_treatment(self) -> Mapping[str, FloatArray]:
        """The predictions of the treatment that its `model` has among its terms."""
        return self.analysis.design.sample.expected


@dataclass(frozen=True, eq=False)
class PeriodFinding[Value](Finding[Value]):
    """That of long data. Its `model` is the searched hazard, which alone is one fit to all the periods."""

    analysis: PeriodAnalysis
    estimator: SequentialRegression | WeightedProductLimit

    @classmethod
    def of(cls, value: Value, analysis: PeriodAnalysis, estimator: SequentialRegression | WeightedProductLimit) -> Self:
        hazard = estimator.models.pooled_hazard if isinstance(estimator, SequentialRegression) else None
        return cls(value, analysis, hazard, estimator)

    @cached_property
    def description(self) -> SubgroupDescription:
        analysis, sample = self.analysis, self.analysis.design.sample
        clusters, strata = _clusters_and_strata(sample.people)
        outcome = describe_period_outcome(analysis, self.estimator.losses, self.model)
        if isinstance(self.estimator, SequentialRegression):
            outcome = replace(outcome, model_notes=(*outcome.model_notes, *self.estimator.models.notes))
        design = analysis.describe_design()
        return SubgroupDescription(len(sample), clusters, strata, design, outcome, people=len(sample.people))

    @cached_property
    def counts(self) -> Counts:
        return Counts.over_periods(self.analysis)

    @property
    def expected_treatment(self) -> Mapping[str, FloatArray]:
        return self.estimator.models.sample.expected if isinstance(self.estimator, SequentialRegression) else {}


def _clusters_and_strata(sample: Sample) -> tuple[IntArray, IntArray]:
    clusters = np.empty(0, np.intp) if sample.clusters is None else pd.unique(sample.clusters)
    return clusters, np.empty(0, np.intp) if sample.survey_strata is None else sample.survey_strata[clusters]


@dataclass(frozen=True, eq=False)
class Findings[Value]:
    """Every data set has findings for the same subgroups."""

    data_sets: Sequence[Subgroups[Finding[Value]]]

    @classmethod
    def pooling(cls, members: Sequence[Findings[Value]]) -> Self:
        """For the subgroups that have a finding in every imputed data set."""
        return cls(in_common([member.groups for member in members]))

    @property
    def groups(self) -> Subgroups[Finding[Value]]:
        """The first data set's."""
        return self.data_sets[0]

    @property
    def first(self) -> Finding[Value]:
        return self.groups.found[0]

    @property
    def settings(self) -> Settings:
        return self.first.analysis.settings

    @property
    def by(self) -> Hashable | None:
        return self.groups.by

    @property
    def is_pool(self) -> bool:
        return len(self.data_sets) > 1

    @property
    def by_subgroup(self) -> list[list[Value]]:
        """For each subgroup, its value in each data set."""
        return [list(values) for values in zip(*self.by_data_set, strict=True)]

    @property
    def by_data_set(self) -> list[list[Value]]:
        """For each data set, its value in each subgroup."""
        return [[finding.value for finding in data_set.found] for data_set in self.data_sets]

    @property
    def analyses(self) -> list[list[Analysis[Any]]]:
        """For each data set, those of its subgroups. They hold the rows, which some later questions need."""
        return [[finding.analysis for finding in data_set.found] for data_set in self.data_sets]

    def pooled[Answer](self, question: Callable[[Value], Answer]) -> list[Answer]:
        """An answer for each subgroup, by Rubin's rules. Ask for it on the scale where limits are formed."""
        return [pooled([question(value) for value in values]) for values in self.by_subgroup]

    def pooled_jointly[Answer](self, question: Callable[[list[Value]], Answer]) -> Answer:
        """One answer that takes all the subgroups, by Rubin's rules."""
        return pooled([question(values) for values in self.by_data_set])

    def map[Other](self, function: Callable[[Value], Other]) -> Findings[Other]:
        def changed(finding: Finding[Value]) -> Finding[Other]:
            return Finding(function(finding.value), finding.analysis, finding.model)

        return Findings([data_set.holding(list(map(changed, data_set.found))) for data_set in self.data_sets])

    @property
    def counts(self) -> FloatArray:
        """Subgroups by arms by the events, rows and person-time. For a pool, the means over its data sets."""
        return np.mean([[each.counts.by_arm for each in data_set.found] for data_set in self.data_sets], axis=0)
