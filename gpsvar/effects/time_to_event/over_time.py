"""The estimator's parts for an outcome that has a column for each time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpsvar.data.records import Outcome
from gpsvar.effects.estimator import Estimator
from gpsvar.effects.interventions import Arms, Interventions
from gpsvar.effects.models.contract import OutcomeModel
from gpsvar.effects.time_to_event.pseudo_outcomes import PseudoOutcomes
from gpsvar.effects.time_to_event.questions import Replaced
from gpsvar.inference.linearized import Linearized
from gpsvar.numerics.arrays import Computed, FloatArray, IntArray, RowBlocks, blocks, over, stored
from gpsvar.numerics.linalg import cross
from gpsvar.stages import ArmWeighting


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
    """The risks that the hazards give, at each time in each of some arms."""

    fitted: Any
    shortfall: Any

    def __init__(self, replaced: Replaced, own: IntArray, arms: Sequence[int]) -> None:
        self.risks, self.shortfall = replaced.further
        self.fitted = _in_own_arm(self.risks, np.argsort(arms)[own], len(arms))

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self.risks[rows]


def _in_own_arm(matrix: RowBlocks, places: IntArray, count: int) -> RowBlocks:
    def block(rows: slice) -> FloatArray:
        values = matrix[rows]
        return sum(values[:, k::count] * (places[rows, None] == k) for k in range(count))  # type: ignore[return-value]

    return Computed(matrix.shape[0], matrix.shape[1] // count, block)


class OverTime(Estimator):
    """The estimator, on pseudo-outcomes for several times at once."""

    def __init__(self, design: ArmWeighting, outcome: Outcome, source: PseudoOutcomes | Replaced) -> None:
        """Pseudo-outcomes that are given as they are have no fitted hazard behind them."""
        self.order, adjusted = list(design.sample.levels), outcome.covariates is not None
        self.source = source
        self.replaced = source if isinstance(source, Replaced) else source.replaced(self.order if adjusted else None)
        self.risks = Risks(self.replaced, design.arms, self.order) if adjusted else None
        super().__init__(design, outcome, self.risks)
        self.values = self.replaced.values

    def _linearized(
        self,
        interventions: Interventions,
        values: FloatArray,
        on_correction: FloatArray,
        by_prediction: RowBlocks | None = None,
        by_target: RowBlocks | None = None,
    ) -> Linearized:
        means = super()._linearized(interventions, values, on_correction, by_prediction, by_target)
        if isinstance(self.source, Replaced):
            return means
        by_value = Computed(*interventions.shape, lambda rows: interventions.weights[rows] * on_correction)
        by_risk = by_prediction and Computed(*interventions.shape, lambda rows: by_prediction[rows] - by_value[rows])
        return self.source.carried(means, by_value, by_risk, self.order)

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
