"""statsmodels' `exog`, for a model whose matrix may be sparse."""

import copy
from typing import Any, Self

from gpsvar.data.matrix import Matrix
from gpsvar.numerics.arrays import FloatArray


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
