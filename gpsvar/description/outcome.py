"""An outcome: what was asked of it, and what was seen and fitted in one subgroup."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpsvar.data.labels import quantity
from gpsvar.data.outcome import Outcome
from gpsvar.data.periods import PeriodOutcome
from gpsvar.data.sample import Sample
from gpsvar.description.treatment import Origin
from gpsvar.numerics.arrays import IntArray
from gpsvar.numerics.families import Family


@dataclass(frozen=True)
class EventSettings:
    """Of ``Surv(time, event)``."""

    time_name: str
    event_name: str
    by_cause: bool
    horizon: float | None


@dataclass(frozen=True)
class OutcomeSettings:
    """What holds in every subgroup."""

    name: str
    family: Family
    quantity: str  # what its mean is called: "mean", "risk" or "rate"
    time_name: str | None  # of any person-time
    trials_name: str | None
    event: EventSettings | None
    small_sample: bool

    modelled: bool  # False for "y ~ 1"
    searched: bool
    as_written: bool
    terms: tuple[str, ...]
    learner: Origin | None
    censoring_terms: tuple[str, ...] | None  # if any were written

    filled_columns: tuple[Hashable, ...]  # the covariates of any model whose gaps were filled
    rows_without_time: int
    person_time_varies: bool
    last_period: int | None = None  # of long data: the horizon, as the data number it. None for a curve

    @classmethod
    def of(cls, sample: Sample, outcome: Outcome) -> Self:
        matrices = filter(None, (sample.covariates, outcome.covariates, outcome.censoring))
        factors = [factor for matrix in matrices for column in matrix.columns for factor, _ in column.parts]
        event = None
        if (follow_up := outcome.follow_up) is not None:
            event = EventSettings(follow_up.time_name, follow_up.event_name, follow_up.by_cause, follow_up.horizon)
        return cls(
            name=outcome.name,
            family=outcome.family,
            quantity=quantity(outcome),
            time_name=outcome.time_name,
            trials_name=outcome.trials_name,
            event=event,
            small_sample=outcome.small_sample,
            modelled=outcome.covariates is not None,
            searched=outcome.searched,
            as_written=outcome.as_written,
            terms=() if outcome.covariates is None else tuple(outcome.covariates.terms),
            learner=None if outcome.learner is None else Origin.of(outcome.learner),
            censoring_terms=None if outcome.censoring is None else tuple(outcome.censoring.terms),
            filled_columns=tuple(dict.fromkeys(name for factor in factors for name in factor.fills)),
            rows_without_time=int(np.sum(outcome.person_time == 0)),
            person_time_varies=bool(np.ptp(outcome.person_time)),
        )

    @classmethod
    def over_periods(cls, sample: Sample, outcome: PeriodOutcome) -> Self:
        panel = sample.layout
        horizon = None if outcome.horizon is None else panel.start + outcome.horizon
        event = None
        if outcome.event_name is not None:
            event = EventSettings(str(panel.period_name), outcome.event_name, outcome.by_cause, horizon)
        return replace(cls.of(sample, outcome.plain(panel)), event=event, last_period=horizon)


@dataclass(frozen=True)
class ModelDescription:
    """What a fitted outcome model turned out to have."""

    by_arm: bool = False  # whether each arm has a model of its own
    modelled_arms: tuple[Any, ...] = ()  # of those, the ones that have more than a mean
    knots: tuple[int, ...] = ()  # of each spline in the dose
    jumps_at_heap: bool = False
    weak_ridge: bool = False  # whether written terms needed one
    interacts_with_curve: bool = False
    uses_index: bool = False
    random_columns: frozenset[str] = frozenset()
    wild_outcomes: int = 0  # left out of the fit
    models_person_time: bool = False
    treatment_searched: bool = False  # whether a search gave a second prediction of the treatment

    @classmethod
    def joined(cls, models: Iterable[ModelDescription]) -> Self:
        """What any of several models has."""
        models = list(models)
        return cls(
            by_arm=any(model.by_arm for model in models),
            modelled_arms=tuple(dict.fromkeys(arm for model in models for arm in model.modelled_arms)),
            knots=tuple(count for model in models for count in model.knots),
            jumps_at_heap=any(model.jumps_at_heap for model in models),
            weak_ridge=any(model.weak_ridge for model in models),
            interacts_with_curve=any(model.interacts_with_curve for model in models),
            uses_index=any(model.uses_index for model in models),
            random_columns=frozenset(name for model in models for name in model.random_columns),
            wild_outcomes=sum(model.wild_outcomes for model in models),
            models_person_time=any(model.models_person_time for model in models),
            treatment_searched=any(model.treatment_searched for model in models),
        )


@dataclass(frozen=True, eq=False)
class FollowUpDescription:
    """How the rows' follow-up ended."""

    first_censoring: float  # infinite if there was none
    competing_events: int
    endings: IntArray  # the rows in use with the event, with a competing one and censored, in a column for each arm
    weight_bound: float  # on the inverse of the chance of being followed


@dataclass(frozen=True)
class EndingsDescription:
    """How the rows of long data end, in numbers of people. A measurement's are counted up to its horizon."""

    events: int
    competing_events: int
    lost_within: int  # a period, or for a measurement without a value at its horizon
    lost_after: int
    losses_modelled: bool


@dataclass(frozen=True, eq=False)
class OutcomeDescription:
    """What was seen of an outcome in one subgroup, and fitted to it."""

    notes: Sequence[str]
    wild_value_notes: Sequence[str]
    model_notes: Sequence[str]
    model: ModelDescription  # empty if there is none
    random_terms: dict[str, int]  # those that are random effects, with their numbers of columns
    missing_rows: int
    weighted_for_missing: bool
    bounded_for_missing: int  # the rows whose weight for that was bounded
    follow_up: FollowUpDescription | None
    endings: EndingsDescription | None = None  # of long data
