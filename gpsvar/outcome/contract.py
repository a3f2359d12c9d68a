"""What the estimator needs of an outcome model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import FloatArray, RowBlocks

# For some rows, their treatment under each intervention, in columns. One row of it may stand for them all.
type Treatments = Callable[[slice], FloatArray]


class ModelInfluence(NamedTuple):
    """How the estimates depend on the outcomes through one fit. A row's influence is its loading times its residual."""

    loadings: RowBlocks  # the derivatives of the estimates in each row's outcome
    residuals: FloatArray
    bias: FloatArray | float = 0  # the expected outer product of the error that shrinkage leaves in the estimates
    left_out: bool = False  # whether the residuals are as if each one's whole cluster had been left out of the fit


class OutcomeModel(ABC):
    """Each row's mean outcome under any treatment. It is held fixed unless it overrides `backward`."""

    fitted: FloatArray  # under the row's own treatment
    leverage_correction: FloatArray | float = 0  # what each residual lacks because its own row was fitted
    notes: tuple[str, ...] = ()  # what the model is, for summaries
    link: str | None = None  # the scale of its coefficients, if not the family's usual one

    @abstractmethod
    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        """The means of some rows, with a column for each of `treatments`."""

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        """Carry the fit into the errors, given the estimates' derivatives in the predictions and in `fitted`."""
        return []

    def describe(self) -> ModelDescription:
        return ModelDescription()

    def coefficients(self) -> pd.DataFrame:
        """A row for each term, with its `coef` and the share of it that is `shrunk` away."""
        return pd.DataFrame({"coef": [], "shrunk": []}, index=pd.Index([], name="term"))
