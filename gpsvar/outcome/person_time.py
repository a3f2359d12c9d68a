"""A model of events whose person-time depends on the treatment."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpsvar.data.notes import Note, Severity
from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks
from gpsvar.outcome.contract import ModelInfluence, OutcomeModel, Treatments
from gpsvar.report.merging import same_levels


class Events(OutcomeModel):
    """A row's events, as its rate times its person-time."""

    def __init__(self, rate: OutcomeModel, time: OutcomeModel, observed_time: FloatArray) -> None:
        self.rate, self.time, self.observed_time = rate, time, observed_time
        self.fitted = rate.fitted * time.fitted
        self.leverage_correction = observed_time * rate.leverage_correction + rate.fitted * time.leverage_correction
        note = Note(
            "The treatment may change person-time, so a rate is mean events over mean person-time, each modelled.",
            Severity.DESCRIPTION,
        )
        self.notes = (*rate.notes, note)

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self.rate.predict(treatments, rows) * self.time.predict(treatments, rows)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        n, m = by_fitted.shape

        def through(model: OutcomeModel, other: OutcomeModel, events: FloatArray) -> list[ModelInfluence]:
            """`events` are those that one unit of this model's outcome stands for."""
            predictions = None
            if by_prediction is not None:
                predictions = Computed(n, m, lambda rows: by_prediction[rows] * other.predict(treatments(rows), rows))
            fitted = Computed(n, m, lambda rows: by_fitted[rows] * other.fitted[rows, None])
            return [_in_events(each, events) for each in model.backward(treatments, predictions, fitted)]

        typical = np.full(n, self.rate.fitted.mean())
        return through(self.rate, self.time, self.observed_time) + through(self.time, self.rate, typical)

    def describe(self) -> ModelDescription:
        return replace(self.rate.describe(), models_person_time=True)

    def coefficients(self) -> pd.DataFrame:
        tables = same_levels([self.rate.coefficients(), self.time.coefficients()])
        return pd.concat(tables, keys=["rate", "person-time"], names=["model"])


def _in_events(feedback: ModelInfluence, events: FloatArray) -> ModelInfluence:
    n, m = feedback.loadings.shape
    loadings = Computed(n, m, lambda rows: feedback.loadings[rows] / events[rows, None])
    return feedback._replace(loadings=loadings, residuals=feedback.residuals * events)
