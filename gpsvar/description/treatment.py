"""The rows that were analysed, and the model of their treatment."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpsvar.data.learner import Learner
from gpsvar.data.panel import Panel
from gpsvar.data.sample import Sample
from gpsvar.numerics.folds import innermost


@dataclass(frozen=True)
class PanelDescription:
    """The people and periods of long data."""

    people: int
    input_people: int
    period_name: str
    first: int  # period, as the data number it
    last: int

    @classmethod
    def of(cls, sample: Sample, panel: Panel) -> Self:
        input_people = panel.n_people
        if len(sample) < len(sample.frame):
            input_people = int(np.sum(sample.frame[panel.period_name] == panel.start))
        return cls(panel.n_people, input_people, str(panel.period_name), panel.start, panel.start + panel.count - 1)


@dataclass(frozen=True)
class SampleDescription:
    """The rows of the treatment model, and how they were drawn."""

    input_rows: int
    rows: int
    incomplete_rows: int  # those left out for a gap in any of the `incomplete_columns`
    incomplete_columns: tuple[str, ...]
    other_exclusions: Mapping[str, int]  # by reason
    fills_gaps: bool
    weighted: bool
    weights_column: Hashable | None
    clusters: int | None  # in long data, those of people
    cluster_column: Hashable | None
    survey_strata: int | None
    panel: PanelDescription | None

    @classmethod
    def of(cls, sample: Sample) -> Self:
        gaps = {str(loss.column): loss.rows for loss in sample.losses if loss.column is not None}
        columns = {role: name for name, role in reversed(sample.roles.items())}
        units = sample if sample.panel is None else sample.people
        return cls(
            input_rows=len(sample.frame),
            rows=len(sample),
            incomplete_rows=len(np.unique(np.concatenate(list(gaps.values())))) if gaps else 0,
            incomplete_columns=tuple(gaps),
            other_exclusions={loss.reason: len(loss.rows) for loss in sample.losses if loss.column is None},
            fills_gaps=sample.fills_gaps,
            weighted=bool(np.ptp(sample.weights)),
            weights_column=columns.get("sampling_weights"),
            clusters=units.n_clusters,
            cluster_column=columns.get("cluster"),
            survey_strata=sample.n_survey_strata,
            panel=None if sample.panel is None else PanelDescription.of(sample, sample.panel),
        )


@dataclass(frozen=True)
class Origin:
    """How a treatment model was fitted."""

    model: str = "given"  # or "logit", "probit", "multinomial", "linear" or "learner"
    learner: str = ""
    folds: int = 0
    unfilled: bool = False  # whether the learner was given the gaps as they were
    calibrations: tuple[str, ...] = ()  # their methods, first to last
    mean_terms: tuple[str, ...] = ()  # of a dose, as are the rest
    variance: str = ""  # "auto", or the class of the function
    variance_terms: tuple[str, ...] = ()
    floored: bool = False
    method: str = "iwls"

    @classmethod
    def of(cls, learner: Learner) -> Self:
        """A pipeline or a search is known by the estimator within it."""
        return cls("learner", type(innermost(learner.estimator)[0]).__name__, learner.folds)


@dataclass(frozen=True)
class TreatmentDescription:
    """A treatment and its model."""

    name: str
    sample: SampleDescription
    origin: Origin
    terms: tuple[str, ...]
    covariates: tuple[str, ...]  # as they were written, even those that proved redundant

    # Of arms:
    arms: Mapping[Any, int] = frozendict()  # the rows of each, by name, in the order of the tables
    several_arms: bool = False  # whether they are levels in their own right, and not the treated and the controls
    treated_value: Any = None  # what marks the treated, if the treatment is a column
    determined_rows: int = 0  # of long data, whose arm follows from the last one
    learned: bool = False  # whether the scores have an error of their own that no standard error can carry
    has_score_equations: bool = False  # whether standard errors can carry the score model's fit
    has_calibration_equations: bool = False  # and that of its calibration

    # Of a dose:
    log: bool = False
    heap: float | None = None
    heap_rows: int = 0

    @property
    def is_long(self) -> bool:
        """Whether the data have a row for each person and period."""
        return self.sample.panel is not None
