"""The estimator's parts for an outcome that has a column for each time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpsvar.data.records import Outcome
from gpsvar.effects.estimator import Estimator
from gpsvar.effects.interventions import Arms, Interventions
from gpsvar.effects.models.contract import Feedback, OutcomeModel, Treatments
from gpsvar.effects.time_to_event.hazards import Hazard
from gpsvar.effects.time_to_event.questions import Replaced
from gpsvar.numerics.arrays import Computed, FloatArray, IntArray, RowBlocks, blocks, over, stored
from gpsvar.numerics.linalg import cross
from gpsvar.stages import Weighting


def _for_each_arm(block: FloatArray, count: int) -> FloatArray:
    return block.T.repeat(count, axis=0).T


class ArmsOverTime(Arms):
    """Each arm at each time, time by time. The values that it averages have a column for each time."""

    def __init__(self, weights: FloatArray, observed: FloatArray, arms: Sequence[int], times: int) -> None:
        super().__init__(weights, observed, list(arms) * times)
        self.once = stored(Arms(weights, observed, arms).weights)
        self.weights = Computed(*self.shape, lambda rows: np.tile(self.once[rows].T, (times, 1)).T)

    def mean(self, values: RowBlocks) -> FloatArray:
        return cross(values, self.once).ravel()

    def deviations(self, values: RowBlocks) -> RowBlocks:
        mean = self.mean(values)
        return Computed(*self.shape, lambda rows: _for_each_arm(values[rows], self.once.shape[1]) - mean)


class Risks(OutcomeModel):
    """The risks that the hazards give. Of those, the event's own is carried into the errors."""

    fitted: Any
    shortfall: Any

    def __init__(
        self, hazard: Hazard, replaced: Replaced, times: FloatArray, arms: Sequence[int], small_sample: bool
    ) -> None:
        self.hazard, self.times, self.arms, (self.risks, self.slopes) = hazard, times, arms, replaced.further
        model, shape, places = hazard.model, hazard.exposure.shape, np.argsort(arms)[hazard.arms]
        events, expected, missing = (
            np.sum(hazard.exposure * rates.reshape(shape), axis=1)
            for rates in (model.residuals, model.fitted, model.shortfall * small_sample)
        )
        self._residuals, self._expected, drawn = events + missing, expected, over(missing, expected)
        self.fitted, own_slopes = (
            _in_own_arm(self.risks, places, len(arms)),
            _in_own_arm(self.slopes, places, len(arms)),
        )
        self.shortfall = Computed(shape[0], len(times), lambda rows: own_slopes[rows] * drawn[rows, None])

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self.risks[rows]

    def backward(self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks) -> list[Feedback]:
        assert by_prediction is not None
        hazard, (n, m), count = self.hazard, by_fitted.shape, self.hazard.periods.count
        spans = np.stack([hazard.spans(self.times, arm) for arm in self.arms], axis=1).reshape(m, count)

        def by_rate(repeated: slice) -> FloatArray:
            rows = slice(repeated.start // count, repeated.stop // count)
            totals = np.stack([hazard.cumulative(self.times, arm, rows) for arm in self.arms], axis=1).reshape(m, -1)
            by_total = over((by_prediction[rows] + by_fitted[rows]) * self.slopes[rows], totals.T)
            return (by_total[:, None, :] * spans.T).reshape(-1, m)

        (fit,) = hazard.model.backward(treatments, Computed(n * count, m, by_rate), None)

        def loadings(rows: slice) -> FloatArray:
            """On one event, averaged over the periods in which the row might have had it."""
            repeated = slice(rows.start * count, rows.stop * count)
            total = (fit.loadings[repeated] * hazard.model.fitted[repeated, None]).reshape(-1, count, m).sum(axis=1)
            return over(total, self._expected[rows, None])

        return [fit._replace(loadings=Computed(n, m, loadings), residuals=self._residuals)]


def _in_own_arm(matrix: RowBlocks, places: IntArray, count: int) -> RowBlocks:
    def block(rows: slice) -> FloatArray:
        values = matrix[rows]
        return sum(values[:, k::count] * (places[rows, None] == k) for k in range(count))  # type: ignore[return-value]

    return Computed(matrix.shape[0], matrix.shape[1] // count, block)


class OverTime(Estimator):
    """The estimator, on pseudo-outcomes for several times at once."""

    def __init__(self, design: Weighting, outcome: Outcome, replaced: Replaced, model: Risks | None) -> None:
        super().__init__(design, outcome, model)
        self.values, self.replaced, self.risks = replaced.values, replaced, model

    def _averages(self, interventions: Interventions, predictions: RowBlocks, target: FloatArray) -> FloatArray:
        """In one pass over the rows, as each pass works out the pseudo-outcomes afresh."""
        assert self.risks is not None and isinstance(interventions, ArmsOverTime)
        pairs = (predictions, target), (self.values, interventions.once), (self.risks.fitted, interventions.once)
        return np.sum([[np.ravel(x[rows].T @ y[rows]) for x, y in pairs] for rows in blocks(len(target))], axis=0)

    def _residuals(self) -> RowBlocks:
        model, (n, count) = self.risks, self.values.shape
        assert model is not None
        return Computed(n, count, lambda rows: self.values[rows] - model.fitted[rows] + model.shortfall[rows])

    def _noise(self, values: FloatArray) -> tuple[RowBlocks | None, FloatArray]:
        """A row that is still followed stands for those like it that are not, and so counts for more."""
        model, weights, (n, count) = self.risks, self.replaced.weights, self.values.shape
        arms, variance = len(values) // count, self.outcome.family.variance
        if model is None:
            return Computed(n, len(values), lambda rows: _for_each_arm(weights[rows], arms)), variance(values)
        residuals = self._residuals()
        noise = Computed(n, count, lambda rows: weights[rows] * np.sqrt(variance(model.fitted[rows]).clip(0)))
        squares = sum(np.array([np.sum(x[rows] ** 2, axis=0) for x in (residuals, noise)]) for rows in blocks(n))
        return Computed(n, len(values), lambda rows: _for_each_arm(noise[rows], arms)), over(*squares).repeat(arms)  # type: ignore[misc]
