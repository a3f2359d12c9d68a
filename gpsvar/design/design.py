"""What every design does, whatever the treatment.

A design is made in two steps, and is then asked questions:

    the treatment model's fit → the target population → `adjust` → an Adjustment

`ScoreDesign` and `DoseDesign` take the first step, and have the questions. A method of adjustment subclasses one of
them, has its options as fields, and writes `adjust` alone. `Adjustment` lists all that it can say.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_number, counted
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels
from gpsvar.data.later_columns import read_groups, read_terms
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome, OutcomeOptions
from gpsvar.data.rows import Loss
from gpsvar.data.sample import Sample
from gpsvar.data.variables import as_matrix, read_variables
from gpsvar.description.design import (
    DesignDescription,
    DesignMethod,
    DesignSettings,
    UndescribedMethod,
    WeightsDescription,
)
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.description.result import Settings
from gpsvar.design.balance.report import THRESHOLD, Balance, Measurements, gap_notes
from gpsvar.design.balance.table_one import TableOne
from gpsvar.design.balance.tables import BalanceTables, row_counts
from gpsvar.design.flow import Flow
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.parallel import one_thread
from gpsvar.outcome.expected_treatment import with_expected_treatment
from gpsvar.outcome.missingness import weigh_missing
from gpsvar.report.summary import Reported, Summary
from gpsvar.results.subgroups import Subgroups
from gpsvar.stages import Analysis, TreatmentFit, Weighting

type Range = tuple[float | None, float | None]


@dataclass(frozen=True, eq=False)
class Adjustment[Kind: Weighting]:
    """What a method of adjustment hands back. One that has more to say overrides the methods."""

    name: str  # such as "ATE weights"
    weighting: Kind
    _: KW_ONLY
    method: DesignMethod = field(default_factory=UndescribedMethod)  # what the Methods paragraph is written from
    doubly_robust: bool = False  # whether, beside an outcome model, one right model of the two is enough
    facts: Mapping[str, Any] = field(default_factory=dict)  # lines for the design's summary

    def columns(self) -> dict[str, Any]:
        """What ``to_frame`` adds after the weights and the scores."""
        return {}

    def why_unused(self) -> dict[str, BoolArray | bool]:
        """The reasons for a weight of zero, each with the rows to which it may apply. A row gets the first."""
        return {"weight of zero": True}

    def for_outcome(self, outcome: Outcome) -> Self:
        """The adjustment as the estimator of this outcome is to take it."""
        return self

    def cautions(self, outcome: Outcome) -> list[str]:
        """What a reader of an estimate for this outcome must know about the method."""
        return []


@dataclass(eq=False, repr=False)
class Design[Fit: TreatmentFit, Population, Kind: Weighting](Reported):
    """Weights under which the treatment is unrelated to the covariates."""

    _fit: Fit

    @one_thread
    def __post_init__(self) -> None:
        self._population = self._target_population()
        self._adjustment = self.adjust(self._population)
        self._weighting: Kind = self._adjustment.weighting

    def adjust(self, population: Population) -> Adjustment[Kind]:
        """The method itself, which each kind of design writes. It is run once, and again for each subgroup."""
        raise NotImplementedError

    # What users ask of any design

    @property
    def weights(self) -> pd.Series:
        """A weight for each row of the input, sampling weights included. A row that is not used has 0."""
        sample = self._weighting.sample
        weights = np.zeros(len(sample.frame))
        weights[sample.rows] = self._weighting.weights * sample.weight_scale
        return pd.Series(weights, index=sample.frame.index, name="weights")

    @property
    def ess(self) -> float:
        """The effective sample size, (Σw)²/Σw². ``balance().counts`` has it for each arm."""
        return effective_sample_size(self._weighting.weights)

    def to_frame(self) -> pd.DataFrame:
        """The rows in use, with their `weights` and scores. A name that is taken gains an underscore."""
        sample, weights = self._weighting.sample, self._weighting.weights
        added = {"weights": weights * sample.weight_scale, **self._score_columns(), **self._adjustment.columns()}

        used = weights > 0
        return with_columns(sample.frame.take(sample.rows[used]), {name: own[used] for name, own in added.items()})

    @one_thread
    def balance(
        self, *, terms: str | Sequence[str] | None = None, threshold: float = THRESHOLD, by: Hashable | None = None
    ) -> Balance:
        """How far each covariate is related to the treatment, before and after the design.

        Parameters
        ----------
        terms : str or list of str, optional
            Terms to check in place of the treatment model's, such as ``"~ age + I(age**2) + sex:age"``. A term
            with gaps is checked among the rows that have it, and its gaps get a row of their own.
        threshold : float
            The largest absolute imbalance that counts as balanced.
        by : str, optional
            A column. The design is redone within each of its subgroups, as it is for an effect.
        """
        check_number("threshold", threshold, 0)
        sample = self._weighting.sample
        covariates = sample.covariates if terms is None else read_terms(sample, terms, allow_gaps=True)

        tables = self._subgroups(by).map(lambda design: design._tables(covariates.take(design._rows_among(sample))))
        notes = [*self._range_notes(), *gap_notes(covariates)]
        return Balance(Measurements(sample.name, tables, notes, self._fit.description, self._settings), threshold)

    @one_thread
    def table_one(self, terms: str | Sequence[str] | None = None, labels: GivenLabels = None) -> TableOne:
        """A paper's Table 1: each arm, or each quarter of the dose, before and after the design.

        A number gets its mean (SD), or if it is skewed its median (IQR). A level gets n (%), and so do any gaps. The
        standardized differences, or for a dose the correlations, are those of `balance`.

        Parameters
        ----------
        terms : str or list of str, optional
            What to describe, such as ``["age", "C(stage)", "log(crp)"]``. By default, the columns of the data that
            the treatment model uses.
        labels : dict, optional
            Words for columns, levels and arms: ``{"age": "Age, years", ("sex", 1): "Female", "treated": "Quit"}``.

        Examples
        --------
        >>> import gpsvar as gv
        >>> design = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit().weight()
        >>> design.table_one().summary_frame()["Before", "SMD"].tolist()
        ['', '', '0.282', '-0.160']
        """
        sample, weights = self._weighting.sample, self._weighting.weights
        variables = read_variables(sample, terms)
        imbalance = self._tables(as_matrix(sample, variables)).table[["before", "after"]].to_numpy()
        notes = self._range_notes()
        return TableOne(sample, weights, variables, imbalance, design=self._adjustment.name, labels=labels, notes=notes)

    def flow(self, *, labels: GivenLabels = None) -> Flow:
        """The rows in each arm from the data to the design, with each loss and its reason.

        Parameters
        ----------
        labels : dict, optional
            Words for columns and arms, as for `table_one`.

        Examples
        --------
        >>> import gpsvar as gv
        >>> design = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit().weight()
        >>> int(design.flow().summary_frame().loc["In the design", "all"]) == len(design.to_frame())
        True
        """
        sample = self._fit.sample
        stages: dict[str, Sequence[Loss]] = {"In the data": (), "In the treatment model": sample.losses}
        if self._rows_out_of_range:
            stages["In range"] = self._out_of_range()

        rows, unused = self._weighting.sample.rows, self._weighting.weights == 0
        reasons = self._adjustment.why_unused()
        stages["In the design"] = [Loss(reason, rows[unused & applies]) for reason, applies in reasons.items()]
        return Flow(sample, stages, design=self._adjustment.name, labels=labels)

    @one_thread
    def summary(self) -> Summary:
        """The settings, the rows used, and a count of each row dropped, capped or left unmatched."""
        sample = self._weighting.sample
        facts = {
            "Design": self._adjustment.name,
            "Rows in the data": len(sample.frame),
            **self._adjustment.facts,
            "Largest imbalance": float(self._imbalance().max(initial=0)),
        }
        counts = row_counts(sample, self._weighting.weights).round().astype(int)
        return Summary(f"Design for {sample.name}", facts, {"": counts}, self._notes())

    def _headline(self) -> str:
        sample = self._fit.sample
        return f"{self._adjustment.name} for {sample.name}, effective size {self.ess:,.0f} of {len(sample):,}"

    def _notes(self) -> list[str]:
        sample, imbalance = self._weighting.sample, self._imbalance()
        notes = [*self._cautions(), *self._weighting.notes, *self._fit.notes, *sample.notes]
        if imbalance.max(initial=0) > THRESHOLD:
            text = f"The design is not balanced: {exceeding(imbalance, sample.covariates)}. See balance()."
            notes.insert(0, Note(text, Severity.IMBALANCE, imbalance.max()))
        return notes

    def _range_notes(self) -> list[str]:
        if not self._rows_out_of_range:
            return []
        return [f"The figures before the design are for the {counted(len(self._weighting.sample))} in its range."]

    @property
    def _rows_out_of_range(self) -> int:
        return len(self._fit.sample) - len(self._weighting.sample)

    # The way to an estimate

    def _read_outcome(self, outcome: str, arguments: Mapping[str, Any]) -> Outcome:
        """The outcome on the design's rows, under those of a question's `arguments` that are about outcomes."""
        return OutcomeOptions.among(arguments).read(self._weighting.sample, outcome)

    def _analyses(self, outcome: Outcome, by: Hashable | None) -> Subgroups[Analysis[Kind]]:
        """The design and the outcome, for each subgroup."""
        settings = self._settings_with(outcome)
        return self._with_person_time(outcome, by).map(lambda design: self._analysis(design, outcome, settings))

    def _analysis(self, subgroup: Self, outcome: Outcome, settings: Settings) -> Analysis[Kind]:
        own = outcome.take(subgroup._rows_among(self._weighting.sample))
        return subgroup._own_analysis(own, settings, terms_of_models(self._fit.sample, outcome))

    def _own_analysis(self, outcome: Outcome, settings: Settings, terms: Mapping[str, Matrix | None]) -> Analysis[Kind]:
        """The analysis of an outcome on this design's rows. The `settings` and `terms` are the whole sample's."""
        adjustment = self._adjustment.for_outcome(outcome)
        used = adjustment.weighting
        if outcome.searched:
            used = replace(used, sample=self._with_expected_treatment)
        used, outcome = weigh_missing(used, outcome)

        describe = partial(self._describe, adjustment, used, outcome)
        return Analysis(used, outcome, self._weighting, settings, describe, terms)

    @cached_property
    def _with_expected_treatment(self) -> Sample:
        """The sample, with the treatment's own prediction for a searched outcome model to use."""
        return with_expected_treatment(self._weighting.sample, self._weighting.expected_treatment)

    @one_thread
    def _describe(self, adjustment: Adjustment[Kind], used: Kind, outcome: Outcome) -> DesignDescription:
        """`adjustment` is the one for this outcome, and `used` adds any weights for missing outcomes to it."""
        notes = [*self._outcome_cautions(adjustment.weighting, outcome), *adjustment.cautions(outcome), *self._notes()]
        weights = self._describe_weights(adjustment.method, used, outcome)
        return DesignDescription(notes, self._rows_out_of_range, weights)

    def _settings_with(self, outcome: Outcome) -> Settings:
        return Settings(self._fit.description, self._settings, OutcomeSettings.of(self._fit.sample, outcome))

    @property
    def _options(self) -> dict[str, Any]:
        """What was asked of the design. Seeds and workers may differ between the members of a pool."""
        options: dict[str, Any] = {"design": type(self).__name__}
        for option in fields(self):
            if not option.name.startswith("_") and option.name not in ("seed", "n_jobs"):
                options[option.name] = np.asarray(getattr(self, option.name), dtype=object).tolist()
        return options

    # Subgroups

    def _subgroups(self, by: Hashable | None, rows: BoolArray | bool = True) -> Subgroups[Self]:
        """The design redone on each subgroup of the treatment model's `rows`."""

        def redone(members: BoolArray) -> Any:
            keep = members & rows
            if not keep.any():
                raise InputError("No row has any person-time.")
            return self if keep.all() else self._redone(keep)

        return subgroup_rows(self._fit.sample, by).map(redone)

    def _with_person_time(self, outcome: Outcome, by: Hashable | None) -> Subgroups[Self]:
        """The design redone on each subgroup, without the rows that have no person-time."""
        idle = self._weighting.sample.rows[outcome.person_time == 0]
        return self._subgroups(by, ~np.isin(self._fit.sample.rows, idle) if idle.size else True)

    def _redone(self, keep: BoolArray) -> Self:
        """The design with the same options, on some of the treatment model's rows."""
        return replace(self, _fit=self._fit.take(keep))

    def _rows_among(self, sample: Sample) -> BoolArray:
        """Which rows of a larger sample are in this design's range."""
        return sample.among(self._weighting.sample)

    # What differs between arms and a dose

    def _target_population(self) -> Population:
        raise NotImplementedError

    def _out_of_range(self) -> list[Loss]:
        """Why rows of the treatment model are not in the design's sample."""
        raise NotImplementedError

    def _score_columns(self) -> dict[str, FloatArray]:
        raise NotImplementedError

    def _tables(self, covariates: Matrix) -> BalanceTables:
        raise NotImplementedError

    def _imbalance(self) -> FloatArray:
        """The absolute values in the column `after` of the balance table, without the work of the rest."""
        raise NotImplementedError

    def _cautions(self) -> list[str]:
        """What a reader of any estimate must know, beyond that imbalance."""
        raise NotImplementedError

    def _outcome_cautions(self, weighting: Kind, outcome: Outcome) -> list[str]:
        """What a reader of an estimate for this outcome, under these weights, must know as well."""
        raise NotImplementedError

    @cached_property
    def _settings(self) -> DesignSettings:
        raise NotImplementedError

    def _describe_weights(self, method: DesignMethod, used: Kind, outcome: Outcome) -> WeightsDescription:
        raise NotImplementedError


def weighting_of[Kind: Weighting](design: Design[Any, Any, Kind]) -> Kind:
    """The record behind a design, for code that extends the package. It has the treatment model's `fit` too."""
    return design._weighting


def with_columns(frame: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Add columns to a frame of one's own. A name that is taken gains an underscore."""
    for name, values in columns.items():
        while name in frame.columns:
            name += "_"
        frame[name] = values
    return frame


def subgroup_rows(sample: Sample, by: Hashable | None) -> Subgroups[BoolArray]:
    """The rows of each subgroup. With no `by`, they are all one."""
    if by is None:
        groups = {None: np.ones(len(sample), dtype=bool)}
    else:
        by, groups = read_groups(sample, by)
    return Subgroups(by, list(groups), groups)


def terms_of_models(sample: Sample, outcome: Outcome) -> dict[str, Matrix | None]:
    """Those that the members of a pool must share."""
    return {
        "terms in the treatment model": sample.covariates,
        "terms in the outcome model": outcome.covariates,
        "terms for censoring": outcome.censoring,
    }


def exceeding(imbalance: FloatArray, covariates: Matrix) -> str:
    """Words for the covariates whose absolute imbalance is beyond the threshold."""
    return (
        f"{np.sum(imbalance > THRESHOLD)} of {counted(len(imbalance), 'covariate')} exceed {THRESHOLD}, "
        f"the worst being {covariates.names[imbalance.argmax()]} at {imbalance.max():.3f}"
    )


def in_range(option: str, limits: Range | None, values: FloatArray) -> tuple[BoolArray, tuple[str, ...]]:
    """The rows whose values all lie within the limits, either of which may be None; and a note on the rest."""
    if limits is None:
        return np.ones(len(values), dtype=bool), ()
    if np.array(limits, dtype=object).shape != (2,):
        raise InputError(f"{option} must be a pair, (low, high), not {limits!r}.")
    low, high = limits
    low = -np.inf if low is None else check_number(option, low, -np.inf, np.inf, closed=True)
    high = np.inf if high is None else check_number(option, high, -np.inf, np.inf, closed=True)

    inside = (values >= low) & (values <= high)
    keep = inside if inside.ndim == 1 else np.logical_and.reduce(inside, axis=1)
    if not keep.any():
        raise InputError(
            f"{option}=({low:g}, {high:g}) leaves no rows. Give a lower and an upper limit within the observed "
            f"values, {values.min():.7g} to {values.max():.7g}."
        )
    note = f"Left out {counted(np.sum(~keep))} beyond {option}=({low:g}, {high:g}), from the target population too."
    return keep, () if keep.all() else (note,)
