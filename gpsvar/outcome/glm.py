"""A generalized linear model of the outcome, which the searched and the written model both are."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.inference.sampling import inflation, sampling_of
from gpsvar.numerics.arrays import BoolArray, FloatArray, RowBlocks, blocks, computed, group_totals, to_array
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import Observations, fit_glm
from gpsvar.numerics.linalg import combine, product, rank
from gpsvar.numerics.matrices import at_hand
from gpsvar.outcome.basis import Basis, coefficient_frame
from gpsvar.outcome.model import ModelInfluence, OutcomeModel, Treatments
from gpsvar.outcome.terms import INDEX, Variables, canonical


class Training:
    """An outcome on the rows to which a model is fitted, under the sampling weights and not the design's.

    `lines` are each row's offset on the link scale, as an intercept and a slope in the treatment.
    """

    def __init__(
        self, sample: Sample, outcome: Outcome, rows: BoolArray | bool = True, lines: FloatArray | None = None
    ) -> None:
        assert outcome.covariates is not None
        self.sample, self.outcome, self.covariates, self.lines = sample, outcome, outcome.covariates, lines
        self.unshrunk = 0  # how many of the covariates, the last, are predictions of the treatment
        time, y, family = outcome.person_time * (outcome.observed & rows), outcome.values, outcome.family
        size = float(np.count_nonzero(time))
        if family is not GAUSSIAN:
            events = min(time @ y, family.highest * time.sum() - time @ y) / outcome.event_size
            size = float(np.clip(events, 1, size))
        offset = np.broadcast_to(0.0, len(y)) if lines is None else lines[:, 0] + lines[:, 1] * sample.treatment
        self.data = Observations(y, sample.weights * time, family, offset, sample.clusters, size)

    def on(self, covariates: Matrix) -> Self:
        """The same, with other covariates."""
        other = copy.copy(self)
        other.covariates = covariates
        return other

    def beside(self, predictions: Mapping[str, FloatArray]) -> Self:
        """The same, with some predictions of the treatment among its covariates."""
        other = self.on(self.covariates)
        for name, values in predictions.items():
            other.covariates, other.unshrunk = other.covariates.beside(name, values), other.unshrunk + 1
        return other

    def variables(self) -> Variables:
        """Those of a search."""
        x = to_array(self.covariates.values)
        return self.with_arms(canonical(self.sample.treatment, x, self.data.y, self.data.weights, self.unshrunk))

    def with_arms(self, variables: Variables) -> Variables:
        """Three arms or more enter by their indicators, unless these rows are all in one."""
        if len(self.sample.levels) < 3 or not np.ptp(self.sample.treatment[self.data.weights > 0]):
            return variables
        return variables.with_arms(np.array(list(self.sample.levels)))


class LinearModel(OutcomeModel):
    """Fitted to the rows of positive weight, and predicted for all."""

    leverage_power = 0.5  # in `Sampling.left_out`
    searching = 0.0  # the leverage that a search for the terms adds to every row

    def __init__(
        self, training: Training, basis: Basis, start: FloatArray | None = None, penalty: FloatArray | None = None
    ) -> None:
        """`start` holds the first few coefficients."""
        self.training, self.basis, data, p = training, basis, training.data, basis.shape[1]
        self.family, self.weights = data.family, data.weights
        if start is None:
            start = self.family.link(self.family.inside(np.array([data.mean])))
        self.penalty = np.zeros(p) if penalty is None else penalty
        # A coefficient's prior spread, times its ridge, pulls on the fit: a bias that no residual shows.
        self.pull = np.zeros(p)
        self.bias = np.zeros((p, 0)), np.zeros((0, 0))  # any other: its directions, and their covariance
        self._rows = slice(None) if data.weights.all() else np.flatnonzero(data.weights)
        self._own = at_hand(basis if isinstance(self._rows, slice) else basis.take(self._rows))
        y, weights, offset = data.y[self._rows], data.weights[self._rows], data.offset[self._rows]
        start = np.pad(start, (0, p - len(start)))
        fit = fit_glm(self._own, y, weights, self.family, start=start, ridge=self.penalty, offset=offset)
        self.coef, self.information, self.inverse = fit.coef, fit.information, fit.inverse
        everyone = self._own if isinstance(self._rows, slice) else basis
        self.fitted = self.family.mean(product(everyone, fit.coef) + data.offset)
        self.residuals = (data.y - self.fitted) * (data.weights > 0)

    @property
    def precision(self) -> FloatArray:
        """Each row's weight in the information."""
        return self.weights * self.family.variance(self.fitted)

    @property
    def rank(self) -> int:
        """The number of independent coefficients."""
        return rank(self.information, self.inverse)

    @cached_property
    def dispersion(self) -> float:
        parameters = self.rank - self.penalty @ self.inverse.diagonal()
        return self.training.data.dispersion(self.weights * self.residuals, self.precision, parameters)

    @cached_property
    def leverage_correction(self) -> FloatArray:  # type: ignore[override]
        leverage_correction, rows = np.zeros(len(self.fitted)), self._rows
        if self.training.outcome.small_sample:
            sampling, scores = sampling_of(self.training.sample), (self.weights * self.residuals)[rows]
            sampling = sampling if isinstance(rows, slice) else sampling.take(rows)
            enlarged = sampling.left_out(self._own, self.inverse, self.precision[rows], scores, self.leverage_power)
            leverage_correction[rows] = (enlarged * inflation(np.array(self.searching)) - scores) / self.weights[rows]
        del self._own  # a copy of the covariates
        return leverage_correction

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self._means(treatments, rows, self.basis.covariate_columns(rows))

    def _means(self, treatments: FloatArray, rows: slice, covariates: FloatArray) -> FloatArray:
        if len(treatments) == 1:
            places, values = self.basis.treatment_columns(treatments[0])
            eta = combine(covariates, group_totals(values * self.coef[:, None], places, covariates.shape[1]))
        else:
            eta = np.transpose([self.basis.under(column, rows) @ self.coef for column in treatments.T])
        if (lines := self.training.lines) is not None:
            eta += lines[rows, :1] + lines[rows, 1:] * treatments
        return self.family.mean(eta)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks | None
    ) -> list[ModelInfluence]:
        n, m = next(slopes.shape for slopes in (by_fitted, by_prediction) if slopes is not None)
        gradient = np.zeros((len(self.coef), m))
        for rows in blocks(n):
            if by_fitted is not None:
                block = self.basis[rows]
                if self.family is not GAUSSIAN:
                    block *= self.family.variance(self.fitted[rows])[:, None]
                gradient += block.T @ by_fitted[rows]
            if by_prediction is not None:
                gradient += self._gradient(treatments(rows), rows, by_prediction[rows])
        direction = self.inverse @ gradient
        loadings = computed(n, m, lambda rows: combine(self.basis[rows], direction) * self.weights[rows, None])
        pulled, moved = self.pull[:, None] * direction, self.bias[0].T @ gradient
        bias = pulled.T @ pulled + moved.T @ self.bias[1] @ moved
        return [
            ModelInfluence(loadings, self.residuals + self.leverage_correction, bias, left_out=self.leverage_power == 1)
        ]

    def _gradient(self, treatments: FloatArray, rows: slice, weights: FloatArray) -> FloatArray:
        """Of a weighted sum of some rows' predictions, in the coefficients."""
        covariates = self.basis.covariate_columns(rows)
        if self.family is not GAUSSIAN:
            weights = weights * self.family.variance(self._means(treatments, rows, covariates))
        if len(treatments) > 1:
            return np.transpose([w @ self.basis.under(t, rows) for t, w in zip(treatments.T, weights.T, strict=True)])
        places, values = self.basis.treatment_columns(treatments[0])
        return (covariates.T @ weights)[places] * values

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
        frame = coefficient_frame(self.basis, self.coef, self.training.sample, self.training.covariates.names)
        return frame.assign(shrunk=(self.penalty * self.inverse.diagonal()).clip(0, 1))
