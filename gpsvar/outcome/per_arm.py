"""An outcome model that is made of one for each arm."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks
from gpsvar.outcome.contract import ModelInfluence, OutcomeModel, Treatments


class Given(OutcomeModel):
    """Predictions that are held fixed, whatever the treatment."""

    def __init__(self, fitted: FloatArray, *notes: str) -> None:
        self.fitted, self.notes = fitted, notes

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return np.repeat(self.fitted[rows, None], treatments.shape[1], axis=1)


class PerArm(OutcomeModel):
    """Model k is fitted to arm k alone, and its `fitted` are every row's mean in that arm."""

    def __init__(self, sample: Sample, models: Sequence[OutcomeModel]) -> None:
        self.arms, self.models, self.names = sample.treatment, models, [sample.levels[k] for k in range(len(models))]
        self.fitted = np.choose(self.arms.astype(np.intp), [model.fitted for model in models])
        self.leverage_correction = sum(model.leverage_correction for model in models)
        self.notes = tuple(dict.fromkeys(note for model in models for note in model.notes))

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return sum((treatments == k).T * model.fitted[rows] for k, model in enumerate(self.models)).T  # type: ignore[union-attr]

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        def gradient(k: int) -> RowBlocks:
            def block(rows: slice) -> FloatArray:
                own = by_fitted[rows] * (self.arms[rows, None] == k)
                return own if by_prediction is None else own + by_prediction[rows] * (treatments(rows) == k)

            return Computed(by_fitted.shape[0], by_fitted.shape[1], block)

        return [each for k, model in enumerate(self.models) for each in model.backward(treatments, None, gradient(k))]

    def describe(self) -> ModelDescription:
        joined = ModelDescription.joined(model.describe() for model in self.models)
        modelled = (name for name, model in zip(self.names, self.models, strict=True) if np.ptp(model.fitted))
        return replace(joined, by_arm=True, modelled_arms=tuple(modelled))

    def coefficients(self) -> pd.DataFrame:
        frames = {name: model.coefficients() for name, model in zip(self.names, self.models, strict=True)}
        fitted = {name: frame for name, frame in frames.items() if len(frame)}
        return pd.concat(fitted, names=["arm"]) if fitted else super().coefficients()
