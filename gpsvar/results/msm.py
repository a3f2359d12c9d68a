"""The result of a marginal structural model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import check_number
from gpsvar.data.labels import GivenLabels, read_labels
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import OutcomeOptions
from gpsvar.data.periods import StructuralModel, read_structural_model
from gpsvar.data.sample import Sample
from gpsvar.description.msm import StructuralDescription
from gpsvar.estimators.msm import StructuralEstimator, StructuralFit
from gpsvar.inference.contrasts import report
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.pooling import pooled
from gpsvar.numerics.arrays import BoolArray
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.report.formats import LIMITS, capital, confidence
from gpsvar.report.merging import merged_notes
from gpsvar.report.methods.msm import sentences
from gpsvar.report.methods.paragraph import Methods, paragraph_of
from gpsvar.report.plots.forest import draw_forest
from gpsvar.report.summary import Reported, ResultSummary, Summary, answers, first_answers
from gpsvar.results.agreement import check_alike, treatment_settings
from gpsvar.results.subgroups import Subgroups, in_common
from gpsvar.results.wording import FEW_DF
from gpsvar.stages import DoseFit, ScoreFit

MODELS = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}
MEASURES = {"Cox": "hazard ratio", "logistic": "odds ratio", "Poisson": "mean ratio", "linear": "difference"}


@dataclass(frozen=True, eq=False)
class StructuralFindings:
    """Those of one data set."""

    description: StructuralDescription
    fits: Subgroups[StructuralFit]
    notes: list[str]


class MarginalStructuralModel(Reported):
    """A fitted marginal structural model, from the ``msm`` of a design for long data.

    The coefficients are on the link scale, as in statsmodels: for an event they are log hazard ratios. With ``by=``,
    every table has a first index level for the subgroups.

    Attributes
    ----------
    members : tuple
        The results that ``gv.pool`` was given. It is empty for any other result.
    """

    def __init__(self, data_sets: Sequence[StructuralFindings], members: Sequence[Self] = ()) -> None:
        self.members = tuple(members)
        self._data_sets = list(data_sets)
        self._study = data_sets[0].description
        self._fits = in_common([each.fits for each in data_sets])  # for each data set
        self._groups = self._fits[0]

    @property
    def params(self) -> pd.Series:
        """The coefficients."""
        return self.summary_frame()["estimate"].rename(None)

    @property
    def bse(self) -> pd.Series:
        """Their standard errors, by person or cluster."""
        return self.summary_frame()["std_err"].rename(None)

    @property
    def tvalues(self) -> pd.Series:
        """Each coefficient over its standard error."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided, of each coefficient against zero."""
        return self.summary_frame()["pvalue"].rename(None)

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients. With ``by=``, each subgroup's own, one under another."""
        pairs = zip(self._groups.found, self._estimates, strict=True)
        return self._groups.stacked(
            [pd.DataFrame(own.covariance, fit.names, fit.names, copy=True) for fit, own in pairs]
        )

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The coefficients' limits, in the columns 0 and 1 as in statsmodels."""
        return self.summary_frame(alpha)[["ci_lower", "ci_upper"]].set_axis([0, 1], axis=1)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each coefficient: `estimate`, `std_err`, `ci_lower`, `ci_upper` and `pvalue`."""
        frames = []
        for fit, estimates in zip(self._groups.found, self._estimates, strict=True):
            frame = report(estimates, GAUSSIAN, "difference", alpha).set_axis(pd.Index(fit.names, name="term"))
            frames.append(frame.where(frame["estimate"].notna(), axis=0))
        return self._groups.stacked(frames)

    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The treatment's terms in words, the weights, and every coefficient. ``notes="all"`` prints every note."""
        study, fits = self._study, self._groups.found
        effects = self._effects(alpha, {})
        answer = answers(effects, MEASURES[study.model], alpha, list(effects.index), " per unit")

        pool = f", in the first of {len(self.members)} data sets" if self.members else ""
        facts = {
            "Estimator": f"{study.model} model under stabilized weights",
            "Pooled": f"{len(self.members)} imputed data sets, by Rubin's rules" if self.members else None,
            "People with an outcome": sum(fit.people for fit in fits),
            "Rows with an outcome": sum(fit.rows for fit in fits),
            "Events": sum(fit.events for fit in fits) or None,
            "Clusters": study.treatment.sample.clusters if study.clustered else None,
        }
        for level, fit in self._groups.values.items():
            where = "" if study.by is None else f", {study.by} = {level}"
            facts[f"Weights{where}"] = fit.weights.words + pool

        scale = "" if study.model == "linear" else f", as log {MEASURES[study.model]}s"
        table = {f"Coefficients{scale}, with {confidence(alpha)} intervals": self.summary_frame(alpha)}
        title = f"Marginal structural model of {study.outcome} on {study.treatment.name}"
        return ResultSummary(title, first_answers(answer), facts, table, self._notes(), notes)

    def plot(self, *, alpha: float = 0.05, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """A forest plot of the treatment's terms: as ratios, unless the model is linear. `labels` renames them."""
        words, study = read_labels(labels), self._study
        label = f"{capital(MEASURES[study.model])} per unit, for {words.get(study.outcome, study.outcome)}"
        return draw_forest(self._effects(alpha, words), label, ratio=study.model != "linear", alpha=alpha, ax=ax)

    def methods(self) -> Methods:
        """A Methods paragraph for what was run, followed by its references. It is a ``str``."""
        pairs = zip(self._data_sets, self._fits, strict=True)
        return paragraph_of([list(sentences(own.description, [f.weights for f in fits.found])) for own, fits in pairs])

    @classmethod
    def pooling(cls, members: Sequence[Self]) -> Self:
        """By Rubin's rules, for ``gv.pool``."""
        check_alike([_settings(member._study) for member in members])
        pool = cls([member._data_sets[0] for member in members], members)
        check_alike([{"coefficients": [fit.names for fit in fits.found]} for fits in pool._fits])
        return pool

    @cached_property
    def _estimates(self) -> list[Estimates]:
        """For each subgroup, over all the data sets."""
        return [pooled([fits.values[level].estimates for fits in self._fits]) for level in self._groups.values]

    def _effects(self, alpha: float, words: dict[Hashable, str]) -> pd.DataFrame:
        """The rows of the treatment's terms, as ratios where the link is a log or a logit."""
        frame = self.summary_frame(alpha)[np.concatenate([fit.of_treatment for fit in self._groups.found])]
        if self._study.model != "linear":
            with np.errstate(over="ignore"):
                frame[LIMITS] = np.exp(frame[LIMITS])

        by = self._study.by
        if by is None:
            return frame.set_axis([words.get(term, term) for term in frame.index])
        names = [
            f"{words.get(term, term)}, {words.get(by, by)} = {words.get((by, level), level)}"
            for level, term in frame.index
        ]
        return frame.set_axis(names)

    def _notes(self) -> list[str]:
        by_data_set = [
            [*fits.merged([[*fit.weights.notes, *fit.notes] for fit in fits.found]), *own.notes]
            for own, fits in zip(self._data_sets, self._fits, strict=True)
        ]
        notes = merged_notes(by_data_set, self._study.by) if self.members else by_data_set[0]

        pairs = zip(self._groups.found, self._estimates, strict=True)
        df = min(estimates.df[fit.of_treatment].min() for fit, estimates in pairs)
        if df < FEW_DF:
            words = f"Few people or clusters carry a term, so its t quantile has {df:.1f} degrees of freedom."
            notes.append(Note(words, Severity.CAUTION, -df))
        return notes

    def _headline(self) -> str:
        study = self._study
        pool = f", pooled over {len(self.members)} data sets" if self.members else ""
        return f"{study.model} model of {study.outcome} on {' + '.join(study.terms)}{pool}"


def fit_msm(
    fit: ScoreFit | DoseFit, formula: str, options: OutcomeOptions, groups: Subgroups[BoolArray], cap: float | None
) -> MarginalStructuralModel:
    """Read the model, weigh everyone, and fit it in each subgroup."""
    if cap is not None:
        check_number("cap, a quantile of the weights,", cap, 0.5, 1, closed=True)
    sample = fit.sample
    model = read_structural_model(sample, formula, options)

    estimator = StructuralEstimator(fit, model, cap)
    fits = groups.map(estimator.fit)

    outcome, panel = model.outcome, sample.layout
    written = [column.term for column in model.matrix.columns if column.parts and not column.is_added]
    terms = tuple(dict.fromkeys(written))
    flags = [factor for column in sample.covariates.columns if column.marks_gaps for factor, _ in column.parts]
    has_loss_terms = outcome.censoring is None or bool(outcome.censoring.terms)
    description = StructuralDescription(
        fit.description,
        outcome.name,
        model="Cox" if outcome.is_event else MODELS[outcome.family.name],
        terms=terms,
        numerator=tuple(term for term in terms if model.kinds[term] != "treatment"),
        losses={when: kind.words for when, kind in estimator.losses.kinds.items() if kind.words and has_loss_terms},
        censoring=None if outcome.censoring is None else tuple(outcome.censoring.terms),
        cap=cap,
        small_sample=outcome.small_sample,
        by=groups.by,
        clustered=panel.clustered,
        competing=bool(outcome.competing.any()),
        filled_columns=tuple(dict.fromkeys(name for factor in flags for name in factor.expression.sources)),
    )
    notes = [*_cautions(sample, model, cap), *estimator.losses.notes, *outcome.notes, *fit.notes, *sample.notes]
    return MarginalStructuralModel([StructuralFindings(description, fits, notes)])


def _cautions(sample: Sample, model: StructuralModel, cap: float | None) -> list[str]:
    """What a reader of the coefficients must know about the question."""
    outcome, panel, name = model.outcome, sample.layout, sample.name
    notes: list[str] = []

    columns = model.matrix.select(model.columns_of("treatment")).columns
    has_history = any(factor.expression.history for column in columns for factor, _ in column.parts)
    if not has_history and np.any(outcome.observed & (panel.period > 0)):
        words = (
            f"The model has only the current {name}. Stabilized weights leave earlier treatment as a confounder, so "
            f"if that affects the outcome too, the coefficient is biased. Add lag({name}) or cumsum({name})."
        )
        notes.append(Note(words, Severity.CAUTION))

    repeated = outcome.observed & panel.lag(outcome.observed)
    if not outcome.is_event and repeated.any() and np.all((outcome.values == panel.lag(outcome.values))[repeated]):
        words = (
            f"The outcome {outcome.name!r} is the same in all of a person's rows, and each row was used. If it is "
            "measured once, keep it in that period's row and make the others missing: as it is, it is set against "
            "treatments that were not yet complete."
        )
        notes.append(Note(words, Severity.UNTRUSTED))

    if not outcome.is_event and outcome.lost_after.any():
        notes.append(
            f"The rows of {outcome.lost_after.sum():,} of {panel.n_people:,} people end early. They count as lost to "
            "follow-up, even if they died."
        )
    if cap is not None:
        notes.append(f"The weights were capped at their {cap:g} quantile, which lets some confounding back in.")
    return notes


def _settings(study: StructuralDescription) -> dict[str, Any]:
    """What the members of a pool must agree in."""
    asked = ("outcome", "model", "terms", "censoring", "cap", "small_sample", "by")
    treatment = study.treatment
    own = {"treatment": treatment.name, "arms": list(treatment.arms), "treated arm": treatment.treated_value}
    return own | {name: getattr(study, name) for name in asked} | treatment_settings(treatment)
