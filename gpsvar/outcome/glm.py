"""The generalized linear model of the outcome, which the searched and the written model both are.

    m(a, x) = g⁻¹(b(a, x)'β + offset(a, x))

The `Basis` b says what the columns are, and `Training` what they are fitted to. β maximizes the weighted likelihood
less Σ λⱼβⱼ²/2, and H is the information of that objective. An estimate whose derivative in β is d then has the
derivative wᵢ·b(aᵢ, xᵢ)'H⁻¹d in row i's outcome: that row's loading.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, counted, listed
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.inference.sampling import inflation, sampling_of
from gpsvar.numerics.arrays import BoolArray, FloatArray, RowBlocks, blocks, computed, group_totals, to_array
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import WEAK_PRIOR, Observations, fit_glm
from gpsvar.numerics.linalg import combine, product, rank
from gpsvar.numerics.matrices import at_hand, side_by_side, take_columns
from gpsvar.numerics.partly_sparse import Block
from gpsvar.outcome.basis import Basis, coefficient_frame
from gpsvar.outcome.model import Inputs, ModelInfluence, OutcomeModel, Treatments
from gpsvar.outcome.terms import INDEX, Variables, canonical


class LinearModel(OutcomeModel):
    """Fitted to the rows of positive weight, and predicted for any."""

    def __init__(
        self,
        training: Training,
        basis: Basis,
        start: FloatArray | None = None,
        penalty: FloatArray | None = None,
        *,
        allowance: Allowance | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """`start` holds the first few coefficients, and `penalty` each one's λ."""
        data = training.data
        width = basis.shape[1]
        self.training = training
        self.basis = basis
        self.family = data.family
        self.weights = data.weights
        self.penalty = np.zeros(width) if penalty is None else penalty
        self.allowance = allowance or Allowance()
        self.notes = tuple(notes)

        if start is None:
            start = self.family.link(self.family.inside(np.array([data.mean])))
        fits_every_row = data.weights.all()
        self._in_fit = slice(None) if fits_every_row else np.flatnonzero(data.weights)
        self._columns = at_hand(basis if isinstance(self._in_fit, slice) else basis.take(self._in_fit))
        fit = fit_glm(
            self._columns,
            data.y[self._in_fit],
            data.weights[self._in_fit],
            self.family,
            start=np.pad(start, (0, width - len(start))),
            ridge=self.penalty,
            offset=data.offset[self._in_fit],
        )
        self.coef = fit.coef
        self.information = fit.information
        self.inverse = fit.inverse

        every_row = self._columns if fits_every_row else basis
        self.fitted = self.family.mean(product(every_row, fit.coef) + data.offset)
        self.residuals = (data.y - self.fitted) * (data.weights > 0)

    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        if isinstance(rows, slice):
            return self._means(self.basis, self.training.lines, treatments, rows)

        self.training.check(rows, treatments)
        basis = self.basis.on(self.training.regressors.values(rows), rows.covariates)
        lines = None if self.training.offset is None else self.training.offset.lines_for(rows.covariates)
        means = np.empty((len(rows), treatments.shape[1]))
        for block in blocks(len(rows)):
            means[block] = self._means(basis, lines, treatments if len(treatments) == 1 else treatments[block], block)
        return means

    def _means(
        self,
        basis: Basis,
        lines: FloatArray | None,
        treatments: FloatArray,
        rows: slice,
        covariate_columns: Any = None,
    ) -> FloatArray:
        """m(a, x) in some rows of a basis, whose offsets are `lines`. The last argument only saves work."""
        if len(treatments) == 1:  # the treatment's part of each column can then be folded into the coefficients
            x = basis.covariate_columns(rows) if covariate_columns is None else covariate_columns
            places, of_treatment = basis.treatment_columns(treatments[0])
            eta = combine(x, group_totals(of_treatment * self.coef[:, None], places, x.shape[1]))
        else:
            eta = np.transpose([basis.under(treatment, rows) @ self.coef for treatment in treatments.T])
        if lines is not None:
            eta += lines[rows, :1] + lines[rows, 1:] * treatments
        return self.family.mean(eta)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks | None
    ) -> list[ModelInfluence]:
        n, m = next(slopes.shape for slopes in (by_fitted, by_prediction) if slopes is not None)
        by_coef = np.zeros((len(self.coef), m))
        for rows in blocks(n):
            if by_fitted is not None:
                by_coef += self._through_fitted(rows, by_fitted[rows])
            if by_prediction is not None:
                by_coef += self._through_predictions(treatments(rows), rows, by_prediction[rows])

        by_score = self.inverse @ by_coef
        loadings = computed(n, m, lambda rows: combine(self.basis[rows], by_score) * self.weights[rows, None])
        residuals = self.residuals + self.leverage_correction
        return [ModelInfluence(loadings, residuals, self.allowance.bias(by_coef, by_score), self.allowance.jackknife)]

    def _through_fitted(self, rows: slice, slopes: FloatArray) -> FloatArray:
        """The estimates' derivatives in the coefficients, from their `slopes` in some rows' fitted means."""
        columns = self.basis[rows]
        if self.family is not GAUSSIAN:
            columns *= self.family.variance(self.fitted[rows])[:, None]
        return columns.T @ slopes

    def _through_predictions(self, treatments: FloatArray, rows: slice, slopes: FloatArray) -> FloatArray:
        """The same, from their `slopes` in some rows' predictions."""
        basis = self.basis
        x = basis.covariate_columns(rows) if len(treatments) == 1 else None
        if self.family is not GAUSSIAN:
            slopes = slopes * self.family.variance(self._means(basis, self.training.lines, treatments, rows, x))
        if x is None:
            pairs = zip(treatments.T, slopes.T, strict=True)
            return np.transpose([slope @ basis.under(treatment, rows) for treatment, slope in pairs])
        places, of_treatment = basis.treatment_columns(treatments[0])
        return (x.T @ slopes)[places] * of_treatment

    @property
    def precision(self) -> FloatArray:
        """Each row's weight in the information."""
        return self.weights * self.family.variance(self.fitted)

    @property
    def parameters(self) -> float:
        """Their effective number: that of the independent coefficients, less what the penalty takes."""
        return rank(self.information, self.inverse) - self.penalty @ self.inverse.diagonal()

    @cached_property
    def dispersion(self) -> float:
        return self.training.data.dispersion(self.weights * self.residuals, self.precision, self.parameters)

    @cached_property
    def leverage_correction(self) -> FloatArray:  # type: ignore[override]
        correction = np.zeros(len(self.fitted))
        if self.training.outcome.small_sample:
            rows = self._in_fit
            sampling = sampling_of(self.training.sample)
            sampling = sampling if isinstance(rows, slice) else sampling.take(rows)
            scores = (self.weights * self.residuals)[rows]
            power = 1 if self.allowance.jackknife else 0.5
            enlarged = sampling.left_out(self._columns, self.inverse, self.precision[rows], scores, power)
            enlarged = enlarged * inflation(np.array(self.allowance.search_leverage))
            correction[rows] = (enlarged - scores) / self.weights[rows]
        del self._columns  # a copy of the covariates, which nothing else needs
        return correction

    def describe(self) -> ModelDescription:
        basis = self.basis
        spline: Any = basis.spline
        return ModelDescription(
            knots=() if spline is None else (len(spline.knots),),
            jumps_at_heap=bool(np.isfinite(basis.bounds).any()),
            interacts_with_curve=bool(basis.variables.curve),
            uses_index=INDEX in basis.variables.sources,
            random_columns=frozenset(basis.sparse.names if basis.sparse else ()),
        )

    def coefficients(self) -> pd.DataFrame:
        frame = coefficient_frame(self.basis, self.coef, self.training.sample, self.training.names)
        return frame.assign(shrunk=(self.penalty * self.inverse.diagonal()).clip(0, 1))


@dataclass(frozen=True, eq=False)
class Allowance:
    """What the errors allow for a model's having been searched, shrunk or smoothed. By default, nothing."""

    jackknife: bool = False  # whether residuals are enlarged as in HC3, and not as in HC2
    search_leverage: float = 0  # what choosing the terms adds to every row's leverage
    # For the first few coefficients, the ridge times the prior's spread: a pull on the fit that no residual shows.
    pull: FloatArray = field(default_factory=lambda: np.zeros(0))
    # The errors that smoothing leaves in the coefficients: their directions in columns, and their covariance.
    smoothing: tuple[FloatArray, FloatArray] | None = None

    def bias(self, by_coef: FloatArray, by_score: FloatArray) -> FloatArray:
        """The expected outer product of some estimates' biases, from their derivatives in β and in its score."""
        pulled = self.pull[:, None] * by_score[: len(self.pull)]
        if self.smoothing is None:
            return pulled.T @ pulled
        directions, covariance = self.smoothing
        moved = directions.T @ by_coef
        return pulled.T @ pulled + moved.T @ covariance @ moved


class Training:
    """An outcome on the rows to which a model is fitted, under the sampling weights and not the design's."""

    def __init__(
        self, sample: Sample, outcome: Outcome, rows: BoolArray | bool = True, offset: Offset | None = None
    ) -> None:
        assert outcome.covariates is not None
        self.sample = sample
        self.outcome = outcome
        self.covariates = outcome.covariates
        self.offset = offset
        self.lines = None if offset is None else offset.lines

        self.regressors = Regressors(np.ones(len(self.covariates.columns), dtype=bool))
        self.x = self.covariates.values  # the regressors' values
        self.names = self.covariates.names

        time = outcome.person_time * (outcome.observed & rows)
        own_offset = np.broadcast_to(0.0, len(time))
        if self.lines is not None:
            own_offset = self.lines[:, 0] + self.lines[:, 1] * sample.treatment
        self.data = Observations(
            outcome.values, sample.weights * time, outcome.family, own_offset, sample.clusters, _size(outcome, time)
        )

    def on(self, regressors: Regressors) -> Self:
        """The same, with other regressors."""
        other = copy.copy(self)
        other.regressors = regressors
        other.x = regressors.values(Inputs(self.covariates.values, self.sample.expected))
        other.names = regressors.names(self.covariates.names)
        return other

    def variables(self) -> Variables:
        """Those of a search."""
        data = self.data
        x = to_array(self.x)
        return self.with_arms(canonical(self.sample.treatment, x, data.y, data.weights, self.regressors.unshrunk))

    def with_arms(self, variables: Variables) -> Variables:
        """Three arms or more enter by their indicators, unless these rows are all in one."""
        if len(self.sample.levels) < 3 or not np.ptp(self.sample.treatment[self.data.weights > 0]):
            return variables
        return variables.with_arms(np.array(list(self.sample.levels)))

    def weak_ridge(self, basis: Basis) -> FloatArray:
        """A penalty that only stops separation, on all but the constant."""
        weights = self.data.weights
        unit = self.outcome.event_size * (weights @ self.sample.weights) / weights.sum()
        return unit / WEAK_PRIOR * (np.arange(basis.shape[1]) > 0)

    def check(self, rows: Inputs, treatments: FloatArray) -> None:
        """Refuse new rows that are not laid out as these are."""
        width = len(self.covariates.columns)
        if rows.covariates.shape[1:] != (width,):
            raise InputError(
                f"New rows need the fit's {counted(width, 'column')} of covariates, but have the shape "
                f"{rows.covariates.shape}. Pass the same columns, in the same order."
            )
        if len(treatments) not in (1, len(rows)):
            raise InputError(f"Give one treatment, or one for each of {counted(len(rows))}, not {len(treatments):,}.")
        lacking = [name for name in self.regressors.expected if name not in rows.expected]
        if lacking:
            raise InputError(f"The fit had predictions of the treatment, so new rows need them too: {listed(lacking)}.")
        arms = list(self.sample.levels)
        if arms and not np.isin(treatments, arms).all():
            others = np.setdiff1d(treatments, arms)
            raise InputError(f"A treatment must be the number of an arm, {listed(sorted(arms))}, not {listed(others)}.")


def _size(outcome: Outcome, time: FloatArray) -> float:
    """What limits a model of the rows with some `time`: their number, or that of the rarer outcome among them."""
    rows = float(np.count_nonzero(time))
    if outcome.family is GAUSSIAN:
        return rows
    events = time @ outcome.values
    rarer = min(events, outcome.family.highest * time.sum() - events)
    return float(np.clip(rarer / outcome.event_size, 1, rows))


@dataclass(frozen=True, eq=False)
class Regressors:
    """How any rows' regressors come from their inputs: some of the covariates, and then columns that are added."""

    kept: BoolArray  # of the covariates
    expected: tuple[str, ...] = ()  # the predictions of the treatment that are added

    def values(self, rows: Inputs) -> Block:
        kept = rows.covariates if self.kept.all() else take_columns(rows.covariates, self.kept)
        added = self.added(rows)
        return side_by_side(kept, *added) if added else kept

    def names(self, covariates: Sequence[str]) -> list[str]:
        return [covariates[j] for j in np.flatnonzero(self.kept).tolist()] + self.added_names

    def added(self, rows: Inputs) -> list[FloatArray]:
        return [rows.expected[name] for name in self.expected]

    @property
    def added_names(self) -> list[str]:
        return list(self.expected)

    @property
    def unshrunk(self) -> int:
        """How many of the regressors, the last, are predictions of the treatment."""
        return len(self.expected)


class Offset:
    """A known part of the linear predictor. Its `lines` have each row's intercept, and its slope in the treatment."""

    notes: tuple[str, ...] = ()  # where it comes from

    def __init__(self, lines: FloatArray) -> None:
        self.lines = lines

    def lines_for(self, covariates: Block) -> FloatArray:
        """Those of new rows."""
        raise TypeError("This offset was given for the rows of one sample, and says nothing of new rows.")
