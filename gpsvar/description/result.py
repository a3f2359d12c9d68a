"""A whole result: its settings, its question, and what came of them in each subgroup."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from gpsvar.data.notes import Note
from gpsvar.description.design import DesignDescription, DesignSettings, WeightsDescription
from gpsvar.description.outcome import ModelDescription, OutcomeDescription, OutcomeSettings
from gpsvar.description.treatment import PanelDescription, TreatmentDescription
from gpsvar.numerics.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class Settings:
    """What was asked for. It is known before any estimate, and holds in every subgroup."""

    treatment: TreatmentDescription
    design: DesignSettings
    outcome: OutcomeSettings


@dataclass(frozen=True, eq=False)
class SubgroupDescription:
    """What came of the settings in one subgroup, or for everyone."""

    rows: int
    clusters: IntArray  # the codes of those that it has, which other subgroups may share
    survey_strata: IntArray
    design: DesignDescription
    outcome: OutcomeDescription
    people: int | None = None  # in long data


@dataclass(frozen=True)
class EffectQuestion:
    reference: Any
    at_end: bool  # whether an arm had no events, or nothing else
    model_variance: bool  # whether a model of the variance stood beside the sandwich
    interaction_scales: Sequence[str]  # on which subgroups were compared


@dataclass(frozen=True)
class SurvivalQuestion:
    reference: Any
    at_end: bool
    last_times: Sequence[float]  # one for each subgroup
    has_hazard_ratio: bool


@dataclass(frozen=True, eq=False)
class CurveQuestion:
    doses: FloatArray
    reference: float | None
    scale: str
    model_variance: bool
    bandwidths: Sequence[float]  # one for each subgroup, as have the rest
    correction_shares: Sequence[float]
    has_trend: Sequence[bool]
    has_linearity_test: Sequence[bool]


@dataclass(frozen=True)
class TrendQuestion:
    per: float
    has_ratio: bool
    interaction_scales: Sequence[str]


@dataclass(frozen=True, eq=False)
class PolicyQuestion:
    option: str  # "shift", "multiply", "at_most" or "at_least"
    values: FloatArray
    stopped_rows: int  # the most that a policy would take beyond the doses seen
    interaction_scales: Sequence[str]
    unweighted: float = 0  # over periods: the largest share of the rows moved that has no ratio, if it matters


type Question = EffectQuestion | SurvivalQuestion | CurveQuestion | TrendQuestion | PolicyQuestion


@dataclass(frozen=True, eq=False)
class Description:
    """How the estimates of one data set were made."""

    treatment: TreatmentDescription
    design: DesignSettings
    outcome: OutcomeSettings
    question: Question
    by: Hashable | None
    subgroups: Sequence[SubgroupDescription]  # those that have an estimate
    failed_subgroups: Sequence[Any]
    overlap_notes: Sequence[Note]  # on poor overlap or follow-up
    pooled: bool  # whether the data set is one of several imputed ones

    @property
    def filled_columns(self) -> Sequence[Hashable]:
        return self.outcome.filled_columns

    @property
    def has_arms(self) -> bool:
        return bool(self.treatment.arms)

    @property
    def compares_several(self) -> bool:
        """Whether three or more arms or strategies are set against a reference."""
        return len(self.design.strategies) > 2 if self.design.strategies else self.treatment.several_arms

    @property
    def panel(self) -> PanelDescription:
        """That of long data."""
        assert self.treatment.sample.panel is not None
        return self.treatment.sample.panel

    @property
    def weights(self) -> list[WeightsDescription]:
        """Those of each subgroup, or none if the estimator takes only the design's target population."""
        return [each.design.weights for each in self.subgroups if each.design.weights is not None]

    @property
    def outcomes(self) -> list[OutcomeDescription]:
        return [each.outcome for each in self.subgroups]

    @property
    def model(self) -> ModelDescription:
        """What the outcome model has in any subgroup."""
        return ModelDescription.joined(each.model for each in self.outcomes)
