"""What every design does, whatever the treatment."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_number, counted
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels
from gpsvar.data.later_columns import read_groups, read_terms
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.rows import Loss
from gpsvar.data.sample import Sample
from gpsvar.data.variables import as_matrix, read_variables
from gpsvar.description.design import DesignDescription, DesignMethod, DesignSettings, WeightsDescription
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.description.result import Settings
from gpsvar.design.balance.report import THRESHOLD, Balance, Tables, gap_notes
from gpsvar.design.balance.table_one import TableOne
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


@dataclass(eq=False, repr=False)
class Design[Fit: TreatmentFit, Kind: Weighting](Reported):
    """Weights under which the treatment is unrelated to the covariates.

    A subclass's fields are its options, so that the same design can be redone on a subgroup.
    """

    _fit: Fit

    @one_thread
    def __post_init__(self) -> None:
        self._weighting: Kind = self._build()

    def _build(self) -> Kind:
        raise NotImplementedError

    @property
    def _name(self) -> str:
        raise NotImplementedError

    @cached_property
    def _settings(self) -> DesignSettings:
        raise NotImplementedError

    @property
    def _options(self) -> dict[str, Any]:
        """What was asked of the design. Seeds and workers may differ between the members of a pool."""
        names = [field.name for field in fields(self) if field.name not in ("_fit", "seed", "n_jobs")]
        return {"design": type(self).__name__} | {
            name: np.asarray(getattr(self, name), dtype=object).tolist() for name in names
        }

    def _describe_weights(self, used: Kind, outcome: Outcome) -> WeightsDescription:
        """`used` has the weights as the estimator of this outcome takes them."""
        raise NotImplementedError

    def _describe_method(self, used: Kind) -> DesignMethod:
        raise NotImplementedError

    def _facts(self) -> dict[str, Any]:
        """Lines of the summary beyond those that every design has."""
        return {}

    def _added_columns(self) -> dict[str, Any]:
        raise NotImplementedError

    def _tables(self, covariates: Matrix) -> Tables:
        raise NotImplementedError

    def _imbalance(self) -> FloatArray:
        """The column `after` of the balance table, without the work of the rest."""
        raise NotImplementedError

    def _counts(self) -> pd.DataFrame:
        raise NotImplementedError

    def _cautions(self) -> list[str]:
        """What a reader of any estimate must know, beyond imbalance."""
        return []

    def _outcome_cautions(self, outcome: Outcome) -> list[str]:
        """What a reader of an estimate for this outcome must know as well."""
        return []

    def _out_of_range(self) -> list[Loss]:
        """Why rows of the treatment model are not in the design's sample."""
        sample = self._fit.sample
        return [Loss("score out of range", sample.rows[~sample.among(self._weighting.sample)])]

    def _unused(self) -> list[Loss]:
        """Why rows of the design's sample have no weight."""
        return [self._weightless("weight of zero")]

    def _weightless(self, reason: str, among: BoolArray | bool = True) -> Loss:
        return Loss(reason, self._weighting.sample.rows[(self._weighting.weights == 0) & among])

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
        frame = sample.frame.take(sample.rows[weights > 0])
        for name, values in {"weights": weights * sample.weight_scale, **self._added_columns()}.items():
            while name in frame.columns:
                name += "_"
            frame[name] = values[weights > 0]
        return frame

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
        tables = self._subgroups(by).map(
            lambda design: design._tables(covariates.take(sample.among(design._weighting.sample)))
        )
        notes = [*self._range_notes(), *gap_notes(covariates)]
        return Balance(tables, sample.name, threshold, notes, (self._fit.description, self._settings))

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
        return TableOne(sample, weights, variables, imbalance, design=self._name, labels=labels, notes=notes)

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
        if len(self._weighting.sample) < len(sample):
            stages["In range"] = self._out_of_range()
        return Flow(sample, {**stages, "In the design": self._unused()}, design=self._name, labels=labels)

    def _range_notes(self) -> list[str]:
        size = len(self._weighting.sample)
        note = f"The figures before the design are for the {counted(size)} in its range."
        return [note] if size < len(self._fit.sample) else []

    @one_thread
    def summary(self) -> Summary:
        """The settings, the rows used, and a count of each row dropped, capped or left unmatched."""
        sample, imbalance = self._weighting.sample, np.abs(self._imbalance())
        facts = {"Design": self._name, "Rows in the data": len(sample.frame), **self._facts()}
        facts["Largest imbalance"] = float(imbalance.max(initial=0))
        return Summary(
            f"Design for {sample.name}", facts, {"": self._counts().round().astype(int)}, self._notes(imbalance)
        )

    def _notes(self, imbalance: FloatArray) -> list[str]:
        sample, notes = self._weighting.sample, []
        if imbalance.max(initial=0) > THRESHOLD:
            notes.append(
                Note(
                    f"The design is not balanced: {exceeding(imbalance, sample.covariates)}. See balance().",
                    Severity.IMBALANCE,
                    imbalance.max(),
                )
            )
        return [*notes, *self._cautions(), *self._weighting.notes, *self._fit.notes, *sample.notes]

    def _headline(self) -> str:
        return f"{self._name} for {self._fit.sample.name}, effective size {self.ess:,.0f} of {len(self._fit.sample):,}"

    def _subgroups(self, by: Hashable | None, rows: BoolArray | bool = True) -> Subgroups[Self]:
        """The design redone on each subgroup of the treatment model's `rows`."""
        everyone = np.ones(len(self._fit.sample), dtype=bool)
        by, groups = (None, {None: everyone}) if by is None else read_groups(self._fit.sample, by)

        def redone(members: BoolArray) -> Any:
            if not (keep := members & rows).any():
                raise InputError("No row has any person-time.")
            return self if keep.all() else replace(self, _fit=self._fit.take(keep))

        return Subgroups(by, list(groups), groups).map(redone)

    def _weighting_for(self, outcome: Outcome) -> Kind:
        """The weights as the estimator of this outcome takes them."""
        return self._weighting

    def _prepared_for(self, outcome: Outcome) -> Kind:
        """Those weights, on a sample that has the treatment's own prediction if the outcome model is searched."""
        weighting = self._weighting_for(outcome)
        return replace(weighting, sample=self._with_expected_treatment) if outcome.searched else weighting

    @cached_property
    def _with_expected_treatment(self) -> Sample:
        return with_expected_treatment(self._weighting.sample, self._weighting.expected_treatment)

    def _analyses(self, outcome: Outcome, by: Hashable | None) -> Subgroups[Analysis[Kind]]:
        """The design and the outcome, for each subgroup."""
        settings = self._settings_with(outcome)
        return self._with_person_time(outcome, by).map(lambda design: self._analysis(design, outcome, settings))

    def _settings_with(self, outcome: Outcome) -> Settings:
        return Settings(self._fit.description, self._settings, OutcomeSettings.of(self._fit.sample, outcome))

    def _with_person_time(self, outcome: Outcome, by: Hashable | None) -> Subgroups[Self]:
        """The design redone on each subgroup, without the rows that have no person-time."""
        idle = self._weighting.sample.rows[outcome.person_time == 0]
        return self._subgroups(by, ~np.isin(self._fit.sample.rows, idle) if idle.size else True)

    def _analysis(self, subgroup: Self, outcome: Outcome, settings: Settings) -> Analysis[Kind]:
        own = outcome.take(self._weighting.sample.among(subgroup._weighting.sample))
        weighting, own = weigh_missing(subgroup._prepared_for(own), own)
        terms = {
            "terms in the treatment model": self._fit.sample.covariates,
            "terms in the outcome model": outcome.covariates,
            "terms for censoring": outcome.censoring,
        }
        describe = partial(subgroup._describe, weighting, own)
        return Analysis(weighting, own, subgroup._weighting, settings, describe, terms)

    @one_thread
    def _describe(self, used: Kind, outcome: Outcome) -> DesignDescription:
        notes = [*self._outcome_cautions(outcome), *self._notes(np.abs(self._imbalance()))]
        return DesignDescription(notes, self._rows_out_of_range, self._describe_weights(used, outcome))

    @property
    def _rows_out_of_range(self) -> int:
        return len(self._fit.sample) - len(self._weighting.sample)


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
    low, high = (
        end if given is None else check_number(option, given, -np.inf, np.inf, closed=True)
        for given, end in zip(limits, (-np.inf, np.inf), strict=True)
    )
    inside = (values >= low) & (values <= high)
    keep = inside if inside.ndim == 1 else np.logical_and.reduce(inside, axis=1)
    if not keep.any():
        raise InputError(
            f"{option}=({low:g}, {high:g}) leaves no rows. Give a lower and an upper limit within the observed "
            f"values, {values.min():.7g} to {values.max():.7g}."
        )
    note = f"Left out {counted(np.sum(~keep))} beyond {option}=({low:g}, {high:g}), from the target population too."
    return keep, () if keep.all() else (note,)
