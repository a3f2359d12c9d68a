"""An outcome far beyond all the others, which no data can credit to the treatment rather than to its row."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, RowBlocks
from gpsvar.numerics.outliers import LONE, tame_range
from gpsvar.outcome.contract import ModelInfluence, OutcomeModel, Treatments


def wild_outcomes(sample: Sample, outcome: Outcome) -> BoolArray:
    """The rows with a wild outcome, or a wild person-time."""
    seen, wild = outcome.observed, np.zeros(len(sample), dtype=bool)
    for x in outcome.amounts.values():
        low, high = tame_range(x[seen], LONE)
        wild |= seen & ((x < low) | (x > high))
    return wild & (np.ptp(sample.treatment[seen & ~wild]) > 0)


class WildOutcomes(OutcomeModel):
    """A model of the other rows. Each wild row keeps its outcome under every treatment.

    The errors allow for the opposite too, that its own treatment caused all that sets it apart.
    """

    def __init__(self, model: OutcomeModel, y: FloatArray, wild: BoolArray) -> None:
        self.model, self.wild = model, wild
        self.fitted, self.leverage_correction = np.where(wild, y, model.fitted), model.leverage_correction
        self.notes = (
            *model.notes,
            Note(
                "An extreme outcome is left out of the outcome model's fit, and taken to be the same under every "
                "treatment. The interval is widened in case the treatment caused it.",
                Severity.WILD,
            ),
        )

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return np.where(self.wild[rows, None], self.fitted[rows, None], self.model.predict(treatments, rows))

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        def tame(slopes: RowBlocks) -> RowBlocks:
            return Computed(slopes.shape[0], slopes.shape[1], lambda rows: slopes[rows] * ~self.wild[rows, None])

        first, *others = self.model.backward(
            treatments, None if by_prediction is None else tame(by_prediction), tame(by_fitted)
        )
        bias, typical = first.bias, self.fitted[~self.wild].mean()
        for row in (slice(i, i + 1) for i in np.flatnonzero(self.wild)):
            shift = (self.fitted[row] - typical) * (
                by_fitted[row] + (0 if by_prediction is None else by_prediction[row])
            )
            bias = bias + shift.T @ shift
        return [first._replace(bias=bias), *others]

    def describe(self) -> ModelDescription:
        return replace(self.model.describe(), wild_outcomes=int(self.wild.sum()))

    def coefficients(self) -> pd.DataFrame:
        return self.model.coefficients()
