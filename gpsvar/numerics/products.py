"""A regression's terms, as products of simple functions of standardized variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray

# z itself; the steps 1{z > knot} and 1{z ≤ knot}; and the hinges max(z − knot, 0) and max(knot − z, 0).
LINE, ABOVE, BELOW, RISE, FALL = range(5)
TREATMENT = 0  # the number of its variable


class Piece(NamedTuple):
    """A function of one variable."""

    variable: int
    shape: int = LINE
    knot: float = 0.0


Product = tuple[Piece, ...]  # in sorted order, and empty for the constant


def times(product: Product, *pieces: Piece) -> Product:
    return tuple(sorted((*product, *pieces)))


def covariate_part(product: Product) -> Product:
    return tuple(piece for piece in product if piece.variable != TREATMENT)


def treatment_part(product: Product) -> Product:
    return tuple(piece for piece in product if piece.variable == TREATMENT)


@dataclass(frozen=True, eq=False)
class Variables:
    """The treatment and then the covariates, each with z = (x − center) / scale."""

    columns: tuple[FloatArray, ...]
    sources: IntArray  # each covariate's position among those given; −1 for the treatment
    center: FloatArray
    scale: FloatArray  # which may be negative
    limits: FloatArray  # for each variable, the lowest and highest z of a line or a hinge

    def __len__(self) -> int:
        return len(self.columns)

    def take(self, rows: IntArray) -> Self:
        return replace(self, columns=tuple(column.take(rows) for column in self.columns))

    def standardize(self, variable: int, values: FloatArray) -> FloatArray:
        return (values - self.center[variable]) * (1 / self.scale[variable])

    def evaluate(
        self, products: Sequence[Product], rows: slice = slice(None), treatment: FloatArray | None = None
    ) -> FloatArray:
        """A row for each product. `treatment` takes the place of the rows' own."""
        treatment = self.columns[TREATMENT][rows] if treatment is None else treatment
        return self._evaluate(products, lambda j: self.columns[j][rows] if j else treatment, len(treatment))

    def _evaluate(self, products: Sequence[Product], raw: Callable[[int], FloatArray], size: int) -> FloatArray:
        @cache
        def values(piece: Piece) -> FloatArray:
            variable, shape, knot = piece
            if shape in (RISE, FALL):
                line = values(Piece(variable))
                return np.maximum(line - knot if shape == RISE else knot - line, 0)
            z = self.standardize(variable, raw(variable))
            if shape != LINE:
                return 1.0 * (z > knot if shape == ABOVE else z <= knot)
            low, high = self.limits[variable]
            return z if high - low == np.inf and low == -high else z.clip(low, high)

        block = np.empty((len(products), size))
        for out, product in zip(block, products, strict=True):
            out[:] = values(product[0]) if product else 1
            for piece in product[1:]:
                out *= values(piece)
        values.cache_clear()  # it refers to itself, and would hold its arrays until a garbage collection
        return block
