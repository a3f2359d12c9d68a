"""The terms of an outcome model that come from sparse covariates."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpsvar.data.formula.matrix import Matrix
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.partly_sparse import PartlySparse
from gpsvar.numerics.products import Piece, Product, Variables


@dataclass(frozen=True, eq=False)
class SparseTerms:
    """A line in each column, and then for each of the treatment's main effects its products with those `crossed`."""

    x: PartlySparse  # (column − base) / scale
    crossed: IntArray
    crossed_x: PartlySparse
    names: list[str]
    base: FloatArray
    scale: FloatArray

    @classmethod
    def of(cls, covariates: Matrix, used: BoolArray, scale: FloatArray, crossed: BoolArray) -> Self | None:
        """From the columns `used`, if there are any."""
        if not used.any():
            return None
        own, at = covariates.as_sparse(used), np.flatnonzero(crossed[used])
        assert isinstance(own.values, PartlySparse)
        x = PartlySparse.of(own.values.sparse) * (1 / scale[used])
        return cls(x, at, PartlySparse.of(x.sparse[:, at]), own.names, own.values.base, scale[used])

    def take(self, rows: IntArray) -> Self:
        return replace(self, x=self.x[rows], crossed_x=self.crossed_x[rows])

    def parts(self, rows: slice, treatments: FloatArray) -> list[Any]:
        """The columns of some rows, given a row of `treatments` for each main effect."""
        crossed = self.crossed_x[rows]
        return [self.x[rows], *(crossed * treatment[:, None] for treatment in treatments)]

    def places(self, effects: int) -> IntArray:
        """For each term, which column of `x` it has, if the treatment has so many main `effects`."""
        return np.r_[: len(self.names), np.tile(self.crossed, effects)].astype(np.intp)

    def treatment_parts(self, treatments: FloatArray) -> FloatArray:
        """A row for each term, from one for each of the treatment's main effects."""
        return np.vstack(
            [np.ones((len(self.names), treatments.shape[1])), treatments.repeat(len(self.crossed), axis=0)]
        )

    def as_products(self, variables: Variables, first_source: int) -> tuple[Variables, list[Product]]:
        """For their labels: the variables with these after them, and the terms."""
        lines = [Piece(len(variables) + j) for j in range(len(self.names))]
        crossed = [(piece, lines[j]) for piece in variables.treatments for j in self.crossed]
        sources = np.r_[variables.sources, first_source : first_source + len(lines)]
        center, scale = np.r_[variables.center, self.base], np.r_[variables.scale, self.scale]
        return replace(variables, sources=sources, center=center, scale=scale), [*((x,) for x in lines), *crossed]
