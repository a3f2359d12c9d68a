"""A limit on how far a searched model may extrapolate."""

import numpy as np
import pandas as pd

from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks
from gpsvar.outcome.contract import ModelInfluence, OutcomeModel, Treatments
from gpsvar.outcome.linear import LinearModel


class Bounded(OutcomeModel):
    """Predictions stay within the range of the fitted values, widened by itself at each end.

    Under a treatment that no one like it had, one row's product of three covariates could else outweigh all the
    other rows. Where a prediction is held back, the errors allow for the truth being in the middle.
    """

    def __init__(self, model: LinearModel) -> None:
        seen = model.fitted[model.weights > 0]
        self.model, self.limits = model, (seen.min() - np.ptp(seen), seen.max() + np.ptp(seen))
        self.fitted, self.leverage_correction, self.notes = (
            model.fitted.clip(*self.limits),
            model.leverage_correction,
            model.notes,
        )

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self.model.predict(treatments, rows).clip(*self.limits)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        if by_prediction is None:
            return self.model.backward(treatments, None, by_fitted)
        held: dict[int, FloatArray] = {}  # by block

        def free(rows: slice) -> FloatArray:
            predictions, slopes = self.model.predict(treatments(rows), rows), by_prediction[rows]
            if self.limits[0] <= predictions.min() and predictions.max() <= self.limits[1]:
                return slopes
            beyond = slopes * (predictions.clip(*self.limits) != predictions)
            held[rows.start] = beyond.sum(axis=0)
            return slopes - beyond

        n, m = by_fitted.shape
        (feedback,) = self.model.backward(treatments, Computed(n, m, free), by_fitted)
        doubt = np.ptp(self.limits) / 2 * sum(held.values(), np.zeros(m))
        return [feedback._replace(bias=feedback.bias + np.diag(doubt**2))]

    def describe(self) -> ModelDescription:
        return self.model.describe()

    def coefficients(self) -> pd.DataFrame:
        return self.model.coefficients()
