"""The outcome models of long data: the hazard in each period, and what follows for those who live through it.

The default searches one hazard on all the periods (Wen, Young, Robins and Hernán 2021), and what follows in each.
Beside the covariates, it sees the last treatment, the running means of whatever varies, and a measurement's last
recorded value. Written terms are fitted in each period, with the treatment.

What follows a period differs between strategies and horizons, so it is regressed again and again. Its terms are
chosen once, and `PeriodColumns` holds them ready.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gpsvar.data.formula.history import FIRST_PERIOD
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.learner import fit_out_of_fold
from gpsvar.data.notes import fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.periods import PeriodOutcome, treatment_columns, with_treatment
from gpsvar.data.sample import Sample
from gpsvar.inference.sampling import inflation
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, take_rows, to_array
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import Square, quadratic
from gpsvar.numerics.moments import quantile
from gpsvar.numerics.partly_sparse import Block
from gpsvar.outcome.basis import Basis
from gpsvar.outcome.glm import Allowance, LinearModel, Training
from gpsvar.outcome.learner import on_link, without_small_levels
from gpsvar.outcome.random_effects import random_columns
from gpsvar.outcome.searched import search_terms
from gpsvar.outcome.written import Ridged, written_basis
from gpsvar.stages import PeriodWeighting


@dataclass(frozen=True, eq=False)
class PeriodColumns:
    """A regression's columns in one period's rows, under their own treatments and under each strategy's."""

    own: Block
    planned: Sequence[Block]

    @classmethod
    def of(cls, basis: Basis, planned: Sequence[Basis], own: FloatArray, treatments: FloatArray) -> Self:
        """`planned` is the basis again for each strategy, as a written term may change with the treatment."""
        rows = slice(0, len(own))
        pairs = zip(planned, treatments.T, strict=True)
        return cls(basis.under(own, rows), [each.under(treatment, rows) for each, treatment in pairs])


@dataclass(frozen=True, eq=False)
class Coefficients:
    """A fitted regression, without its rows."""

    family: Family
    coef: FloatArray
    inverse: Square  # of the information
    allowance: Allowance
    penalty_scale: float = 1  # the penalties, as a multiple of those that the allowance is for

    @classmethod
    def of(cls, model: LinearModel) -> Self:
        return cls(model.family, model.coef, model.inverse, model.allowance)

    def means(self, columns: Block) -> FloatArray:
        return self.family.mean(columns @ self.coef)

    def by_coef(self, columns: Block, means: FloatArray, by_means: FloatArray) -> FloatArray:
        """An estimate's derivatives in the coefficients, from those in some rows' `means`."""
        return (by_means * self.family.variance(means)) @ columns

    def enlargement(self, columns: Block, means: FloatArray, weights: FloatArray) -> FloatArray:
        """The factor that gives back to each residual what the fit took from it: HC3 after a search, and else HC2."""
        leverage = quadratic(columns, self.inverse) * weights * self.family.variance(means)
        power = 1 if self.allowance.jackknife else 0.5
        return inflation(leverage) ** power * inflation(np.array(self.allowance.search_leverage))


class PeriodModel:
    """The terms of one period's regression, which were written or were chosen for one outcome, and serve others."""

    def __init__(self, model: LinearModel, planned: Sequence[Basis], treatments: FloatArray) -> None:
        self.basis, self.planned, self.treatments = model.basis, planned, treatments
        self.own = model.training.sample.treatment
        self.weights, self.penalty = model.weights, model.penalty
        self.first = Coefficients.of(model)
        self.first_spread = model.training.outcome.event_size
        self.notes, self.description = model.notes, model.describe()

    def columns(self) -> PeriodColumns:
        """They are large, and so are computed when they are wanted."""
        return PeriodColumns.of(self.basis, self.planned, self.own, self.treatments)

    def refit(self, columns: PeriodColumns, y: FloatArray) -> Coefficients:
        """Penalties keep their proportion to the outcome's dispersion."""
        first, weights, family = self.first, self.weights, self.first.family
        mean = np.average(y, weights=weights)
        start = np.zeros(len(first.coef))
        start[0] = family.link(family.inside(mean))
        if not np.ptp(y[weights > 0]):
            return Coefficients(family, start, 0 * first.inverse, Allowance())

        in_fit = weights > 0
        scale = float(np.var(y[in_fit]) / family.variance(np.array(y[in_fit].mean()))) / self.first_spread
        start[1:] = first.coef[1:]
        start[0] += np.average(first.coef[0] - columns.own @ first.coef, weights=weights)
        gain = 1e-3 * scale * self.first_spread  # the last step is then a small part of a standard error
        fit = fit_glm(columns.own, y, weights, family, start=start, ridge=scale * self.penalty, gain=gain)
        return Coefficients(family, fit.coef, fit.inverse, first.allowance, scale)


class PeriodModels:
    """Those of one outcome under one design."""

    def __init__(self, design: PeriodWeighting, outcome: PeriodOutcome) -> None:
        assert outcome.covariates is not None
        self.design, self.outcome, self.panel = design, outcome, design.panel
        sample = design.sample
        self.covariates = outcome.covariates
        self.notes: list[str] = []
        if outcome.searched:
            self.covariates = _with_history(sample, outcome, outcome.covariates)
            if outcome.learner is not None:
                name, score = _learner_score(sample, outcome, self.covariates)
                self.covariates = self.covariates.beside(f"{name} score", score)
                self.notes.append(fact("Outcome model", f"one covariate is a cross-fitted {name}'s score."))
        expected = {f"fitted({name})": mean for name, mean in design.expected.items()} if outcome.searched else {}
        clusters = sample.clusters if self.panel.clustered else None  # a person's own residuals are uncorrelated
        self.sample = replace(sample, expected=expected, clusters=clusters, panel=None)

        self.pooled_hazard: LinearModel | None = None
        if outcome.is_event and outcome.searched:
            self.pooled_hazard = self._searched(
                self._training(self.sample, self.covariates, outcome.values, outcome.observed)
            )
            self._pooled_coefficients = Coefficients.of(self.pooled_hazard)
        self._written_hazards: dict[int, PeriodModel | None] = {}

    def hazard(self, period: int) -> tuple[Coefficients, PeriodColumns] | None:
        """The model of an event in a period, or None if there can be none."""
        rows, outcome = self.panel.by_period[period], self.outcome
        if self.pooled_hazard is not None:
            basis, treatments = self.pooled_hazard.basis.take(rows), self.design.treatments[rows]
            columns = PeriodColumns.of(basis, [basis] * treatments.shape[1], self.sample.treatment[rows], treatments)
            return self._pooled_coefficients, columns
        if period not in self._written_hazards:
            has_events = outcome.event[rows].any()
            model = self.fit(period, outcome.values[rows], outcome.observed[rows]) if has_events else None
            self._written_hazards[period] = model
        model = self._written_hazards[period]
        return None if model is None else (model.first, model.columns())

    def fit(self, period: int, y: FloatArray, in_fit: BoolArray) -> PeriodModel:
        """A regression on some of a period's rows."""
        rows = self.panel.by_period[period]
        sample = _rows_of(self.sample, self.covariates, rows)
        training = self._training(sample, sample.covariates, y, in_fit)
        treatments = self.design.treatments[rows]
        if self.outcome.searched and np.ptp(y[in_fit]):
            model = self._searched(training)
            return PeriodModel(model, [model.basis] * treatments.shape[1], treatments)

        basis = written_basis(training, heap=self.design.heap)
        model = LinearModel(training, basis) if training.data.family is GAUSSIAN else Ridged(training, basis)
        changed = [take_rows(values, rows) for values in self._under_strategies]
        return PeriodModel(
            model, [basis.on(values, values) for values in changed] or [basis] * treatments.shape[1], treatments
        )

    @cached_property
    def _under_strategies(self) -> list[Block]:
        """The written terms under each strategy's treatment, if any of them uses it."""
        design = self.design
        if self.outcome.searched or not treatment_columns(design.sample, self.covariates).any():
            return []
        return [with_treatment(design.sample, self.covariates, treatment) for treatment in design.treatments.T]

    def _training(self, sample: Sample, covariates: Matrix, y: FloatArray, in_fit: BoolArray) -> Training:
        outcome = Outcome(self.outcome.name, y * in_fit, in_fit, np.ones(len(y)), self.outcome.family, covariates)
        return Training(sample, outcome)

    def _searched(self, training: Training) -> LinearModel:
        return search_terms(training, dose=not self.sample.levels, heap=self.design.heap)


def _rows_of(sample: Sample, covariates: Matrix, rows: IntArray) -> Sample:
    """Some rows in any order, which keep every column."""
    return replace(
        sample,
        rows=sample.rows[rows],
        treatment=sample.treatment[rows],
        covariates=replace(covariates, values=take_rows(covariates.values, rows)),
        weights=sample.weights[rows],
        clusters=None if sample.clusters is None else sample.clusters[rows],
        expected={name: mean[rows] for name, mean in sample.expected.items()},
    )


def _with_history(sample: Sample, outcome: PeriodOutcome, covariates: Matrix) -> Matrix:
    """The covariates, a summary of each row's past, and its period."""
    panel = sample.layout
    treatments = dict(zip(sample.treatment_names, sample.treatment_columns, strict=True))
    of_treatment = {name for name, role in sample.roles.items() if role == "treatment"}
    no_covariates = {panel.period_name, FIRST_PERIOD, *of_treatment, *(f"lag({name})" for name in of_treatment)}
    ordinary = covariates.as_dense(~random_columns(covariates))
    columns = dict(zip(ordinary.columns, to_array(ordinary.values).T, strict=True))

    added = {f"lag({name})": panel.lag(values) for name, values in treatments.items()}
    varying = {
        column.name: values
        for column, values in columns.items()
        if column.made_of - no_covariates and panel.changes(values).any()
    }
    for name, values in (varying | treatments).items():
        # In the first period there is no past, and the value itself keeps a shift of origin from mattering.
        past = panel.lag(panel.cumsum(values)) / np.maximum(panel.period, 1)
        added[f"lag(cummean({name}))"] = past if name in treatments else np.where(panel.period > 0, past, values)

    earlier = outcome.observed & (panel.period < (outcome.horizon or 0))
    if not outcome.is_event and earlier.any():
        recorded = np.where(earlier, outcome.values, np.nan)
        latest = panel.accumulate(lambda before, own: np.where(np.isnan(own), before, own), recorded)
        last = np.where(panel.period > 0, panel.lag(latest), np.nan)
        added["last recorded outcome"] = np.nan_to_num(last, nan=np.median(outcome.values[earlier]))
        added["no outcome recorded"] = 1.0 * np.isnan(last)

    added[str(panel.period_name)] = 1.0 * panel.period + panel.start
    for name, values in added.items():
        if not any(np.array_equal(values, written) for written in columns.values()):
            covariates = covariates.beside(name, values)
    return covariates


def _learner_score(sample: Sample, outcome: PeriodOutcome, covariates: Matrix) -> tuple[str, FloatArray]:
    """A learner's name, and its cross-fitted prediction under the median treatment, on the link scale.

    It predicts the event in a row's own period, or a measurement at its horizon.
    """
    panel, learner, family = sample.layout, outcome.learner, outcome.family
    assert learner is not None
    y, known = outcome.values, outcome.observed
    if outcome.horizon is not None and not outcome.is_event:
        at_horizon = known & (panel.period == outcome.horizon)
        y = np.bincount(panel.person, y * at_horizon)[panel.person]
        known = (np.bincount(panel.person, at_horizon) > 0)[panel.person] & (panel.period <= outcome.horizon)

    x = np.column_stack([covariates.dense("A learner"), *sample.treatment_columns])
    names = [*covariates.names, *sample.treatment_names]
    models = fit_out_of_fold(learner, sample, x, y, sample.weights * known, name=outcome.name, columns=names)
    x = without_small_levels(x, covariates)
    medians = [quantile(column, 0.5, sample.weights) for column in sample.treatment_columns]
    x[:, -len(medians) :] = medians
    return type(learner.estimator).__name__, on_link(models.predict(x), family, np.average(y, weights=known))
