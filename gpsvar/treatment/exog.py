"""statsmodels' `exog`, for a model whose matrix may be sparse."""

from typing import Any

from gpsvar.data.matrix import Matrix
from gpsvar.numerics.arrays import FloatArray


class LazyExog:
    """Mixin, placed before a statsmodels ``Model``, which is given the dense columns alone."""

    matrix: Matrix

    @property
    def exog(self) -> FloatArray:
        """The model's matrix. Sparse columns are filled in at each call."""
        return self.matrix.dense("statsmodels' exog, which this method needs,")

    @exog.setter
    def exog(self, given: Any) -> None:
        pass
