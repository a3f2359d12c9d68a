"""statsmodels' `exog`, for a model whose matrix may be sparse."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

from gpsvar.data.errors import quietly
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import ModelData
from gpsvar.numerics.arrays import FloatArray
from gpsvar.stages import TreatmentFit


class LazyExog:
    """Mixin, placed before a statsmodels ``Model``."""

    def _start(self, endog: Any, matrix: Matrix, **options: Any) -> None:
        """Run statsmodels' constructor, on the dense columns. The intake has checked them, so it need not."""
        self.matrix = matrix.narrow()
        super().__init__(endog, self.exog, hasconst=False, **options)  # type: ignore[call-arg]
        self.matrix = matrix

    @property
    def _narrow(self) -> Self:
        """A stand-in with the dense columns alone, for statsmodels' code that only counts the rows."""
        other = copy.copy(self)
        other.matrix = self.matrix.narrow()
        return other

    @property
    def exog(self) -> FloatArray:
        """The model's matrix. Sparse columns are filled in at each call."""
        return self.matrix.dense("statsmodels' exog, which this method needs,")

    @exog.setter
    def exog(self, given: Any) -> None:
        pass


# How a treatment model is fitted again without some of its covariates, to measure their strength.


@dataclass(frozen=True, eq=False)
class Refit:
    """A model's data, and the steps from them to its fit. It is what `TreatmentFit.without` holds."""

    intake: ModelData
    steps: tuple[Callable[[Any], Any], ...]

    def __call__(self, names: frozenset[Hashable]) -> TreatmentFit:
        sample, mean, variance = self.intake.sample, self.intake.mean, self.intake.variance
        made: Any = ModelData(sample.without(names), mean.without(names), variance and variance.without(names))
        with quietly():  # they were given for the whole model
            for step in self.steps:
                made = step(made)
        return made


def then(refit: Any, step: Callable[[Any], Any]) -> Refit | None:
    """With a further step, such as a calibration."""
    return None if refit is None else Refit(refit.intake, (*refit.steps, step))
