"""The frozen records of what the user passed: the sample, and an outcome on its rows."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, suggestion
from gpsvar.data.expression import Expression
from gpsvar.data.matrix import Matrix
from gpsvar.data.rows import Loss
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.families import LOGIT, Family

TWO_ARMS = {1: "treated", 0: "control"}


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows in use. Every array has one entry for each of them."""

    frame: pd.DataFrame  # a private copy of all the input rows
    rows: IntArray  # positions in `frame`
    name: str  # the treatment, as written
    treatment: FloatArray  # the dose, or the number of the arm
    covariates: Matrix  # no constant column; a dummy for every level of a factor, but one for two levels
    weights: FloatArray  # sampling weights, positive and scaled to a mean of 1
    weight_scale: float  # what they were divided by
    clusters: IntArray | None  # codes from 0, which a subset shares with the whole
    roles: dict[Hashable, str]  # what each column in use is: "treatment", "covariate", "cluster", ...
    notes: tuple[str, ...]  # what was left out or recoded, for every summary downstream
    levels: Mapping[int, Any] = field(default_factory=dict)  # the arms' names by number, in the order of the tables
    survey_strata: IntArray | None = None  # the stratum of each cluster code in the whole survey, which a subset keeps
    fills_gaps: bool = False  # missing="indicator", which holds for terms that are written later too
    response: Expression | None = None  # the left side of the treatment model
    expressions: tuple[Expression, ...] = ()  # the factors on its right sides, even those that it found redundant
    losses: tuple[Loss, ...] = ()  # the input rows that it left out. A row may be in several
    expected: Mapping[str, FloatArray] = field(default_factory=dict)  # predictions of the treatment, for a search

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def index(self) -> pd.Index:
        """The labels of the rows in use."""
        return self.frame.index if len(self) == len(self.frame) else self.frame.index[self.rows]

    @property
    def n_clusters(self) -> int | None:
        return None if self.clusters is None else int(np.count_nonzero(np.bincount(self.clusters)))

    @property
    def n_survey_strata(self) -> int | None:
        """Those that have a row here."""
        return None if self.survey_strata is None else len(pd.unique(self.survey_strata[self.clusters]))

    @property
    def several_arms(self) -> bool:
        """Whether the arms are levels in their own right, and not the treated and the controls."""
        return bool(self.levels) and list(self.levels) != list(TWO_ARMS)

    @property
    def names(self) -> dict[Hashable, tuple[Any, ...]]:
        """What may have a label besides the input's columns: the terms, the treatment and the arms."""
        terms = (expression.code for expression in self.expressions)
        return dict.fromkeys([*terms, self.name, *self.levels.values()], ())

    def series(self, values: FloatArray, name: str) -> pd.Series:
        """A labelled copy of one value for each row in use."""
        return pd.Series(values, index=self.index, name=name, copy=True)

    @property
    def treatment_columns(self) -> list[FloatArray]:
        """The treatment as a regression takes it: itself, or an indicator of each later arm."""
        return (
            [1.0 * (self.treatment == arm) for arm in list(self.levels)[1:]] if self.several_arms else [self.treatment]
        )

    @property
    def treatment_names(self) -> list[str]:
        """A name for each of the `treatment_columns`."""
        later = list(self.levels.values())[1:]
        return [f"{self.name}[{level}]" for level in later] if self.several_arms else [self.name]

    @property
    def indicators(self) -> dict[str, FloatArray]:
        """The `treatment_columns` by name. Of three arms or more the first has one too, so that none is a reference."""
        if len(self.levels) < 3:
            return dict(zip(self.treatment_names, self.treatment_columns, strict=True))
        return {f"{self.name}[{level}]": 1.0 * (self.treatment == arm) for arm, level in self.levels.items()}

    def arm_named(self, option: str, level: Any) -> int:
        """The number of the arm that an option names."""
        for arm, name in self.levels.items():
            if np.isscalar(level) and (name == level or str(name) == str(level)):
                return arm
        raise InputError(f"{option} must be one of the arms, not {level!r}. {suggestion(level, self.levels.values())}")

    def one_against_rest(self, arm: int) -> Self:
        """The same rows, with one of several arms as the treated."""
        name = f"{self.name} = {self.levels[arm]}"
        return replace(self, name=name, treatment=1.0 * (self.treatment == arm), levels=TWO_ARMS)

    def without(self, names: frozenset[Hashable]) -> Self:
        """Had these columns of the data not been measured."""
        return replace(self, covariates=self.covariates.without(names))

    def among(self, other: Sample) -> BoolArray:
        """Which of these rows are in another sample of the same frame."""
        present = np.zeros(len(self.frame), dtype=bool)
        present[other.rows] = True
        return present[self.rows]

    def take(self, keep: BoolArray) -> Self:
        """A subset. Covariates that are constant within it are dropped."""
        if keep.all():
            return self
        scale = float(self.weights[keep].mean())
        return replace(
            self,
            rows=self.rows[keep],
            treatment=self.treatment[keep],
            covariates=self.covariates.take(keep),
            weights=self.weights[keep] / scale,
            weight_scale=self.weight_scale * scale,
            clusters=None if self.clusters is None else self.clusters[keep],
            expected={name: mean[keep] for name, mean in self.expected.items()},
        )


@dataclass(frozen=True, eq=False)
class Learner:
    """A scikit-learn estimator, and how to cross-fit it."""

    estimator: Any
    folds: int
    seed: int
    n_jobs: int | None = None


@dataclass(frozen=True, eq=False)
class FollowUp:
    """When and how each row's follow-up ended."""

    time_name: str
    event_name: str  # with its cause, if one was chosen
    time: FloatArray
    event: BoolArray  # the one that counts
    censored: BoolArray  # a row that is neither had a competing event
    by_cause: bool  # whether a cause was chosen
    horizon: float | None = None

    @cached_property
    def _distinct(self) -> tuple[FloatArray, IntArray]:
        times, place = np.unique(self.time, return_inverse=True)
        return times, 2 * place + self.censored

    @property
    def times(self) -> FloatArray:
        """The distinct times, of which rank r of `order` has number r // 2."""
        return self._distinct[0]

    @property
    def order(self) -> IntArray:
        """Ranks of the exits, in which an event comes just before a censoring at the same time."""
        return self._distinct[1]

    def rank_after(self, times: FloatArray) -> IntArray:
        """For each time, the first rank that follows its events. A censoring at that very time comes later."""
        return np.searchsorted(self.times, times) + np.searchsorted(self.times, times, side="right")

    def take(self, keep: BoolArray) -> Self:
        return replace(self, time=self.time[keep], event=self.event[keep], censored=self.censored[keep])


@dataclass(frozen=True, eq=False)
class Outcome:
    """An outcome on a sample's rows, and how it is to be modelled."""

    name: str
    values: FloatArray  # events divided by person-time or trials, if there are any; 0 where missing
    observed: BoolArray  # the other rows stay in the target population, and add no residual
    person_time: FloatArray  # or the trials, or else ones. It multiplies the weights of the fit and of the target
    family: Family
    covariates: Matrix | None = None  # None for "y ~ 1": no outcome model
    as_written: bool = True  # whether the caller gave the terms, so that none are sought
    learner: Learner | None = None
    notes: tuple[str, ...] = ()
    time_name: str | None = None  # of the person-time, if there is any
    small_sample: bool = True  # whether the errors allow for leverage, and for few events or clusters
    follow_up: FollowUp | None = None  # of a time to an event, whose `values` say who had it
    censoring: Matrix | None = None  # the terms written for censoring or a missing outcome, perhaps with no columns
    trials_name: str | None = None  # of the trials, if there are any
    # If `values` are pseudo-outcomes: adds their own fit to some estimates' errors, given the derivatives in them.
    carried: Callable[..., Any] | None = None

    @property
    def is_rate(self) -> bool:
        return self.time_name is not None

    @property
    def amounts(self) -> dict[str, FloatArray]:
        """The columns as the user has them, by name, but for a risk: those in which a value could be wild."""
        if self.time_name is not None:
            return {self.name: self.values * self.person_time, self.time_name: self.person_time}
        return {} if self.family is LOGIT else {self.name: self.values}

    @property
    def searched(self) -> bool:
        """Whether the outcome model is the default one or a learner's, and so not a textbook's."""
        return self.covariates is not None and (not self.as_written or self.learner is not None)

    @cached_property
    def event_size(self) -> float:
        """Pearson's dispersion about the mean: near 1 for rare events, and in an amount's own unit."""
        time = self.person_time * self.observed
        mean = time @ self.values / time.sum()
        spread = np.sum((time * (self.values - mean)) ** 2) / time.sum()
        return float(spread / self.family.variance(mean)) if spread > 0 else 1.0

    def take(self, keep: BoolArray) -> Self:
        if keep.all():
            return self
        return replace(
            self,
            values=self.values[keep],
            observed=self.observed[keep],
            person_time=self.person_time[keep],
            covariates=None if self.covariates is None else self.covariates.take(keep),
            follow_up=None if self.follow_up is None else self.follow_up.take(keep),
            censoring=None if self.censoring is None else self.censoring.take(keep),
        )
