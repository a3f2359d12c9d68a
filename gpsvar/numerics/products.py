"""A regression's terms, as products of simple functions of standardized variables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray, blocks
from gpsvar.numerics.splines import LinearSpline

# z itself; the steps 1{z > knot} and 1{z ≤ knot}; the hinges max(z − knot, 0) and max(knot − z, 0); the
# indicator 1{z = knot} of one of several arms; and a first estimate of a dose's curve.
LINE, ABOVE, BELOW, RISE, FALL, AT, CURVE = range(7)
TREATMENT = 0  # the number of its variable
INDEX = -2  # the source of a variable that is a sum of the others


class Piece(NamedTuple):
    """A function of one variable."""

    variable: int
    shape: int = LINE
    knot: float = 0.0


type Product = tuple[Piece, ...]  # in sorted order, and empty for the constant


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
    arms: tuple[Piece, ...] = ()  # if the treatment is one of several arms, their indicators
    curve: LinearSpline | None = None  # of the standardized dose, if covariates scale that rather than its slope
    unshrunk: int = 0  # how many of them, the last, are predictions of the treatment

    def with_arms(self, numbers: FloatArray) -> Self:
        """The same, where the treatment numbers some arms that have no order."""
        center, scale, limits = np.r_[0, self.center[1:]], np.r_[1, self.scale[1:]], self.limits.copy()
        limits[TREATMENT] = -np.inf, np.inf
        arms = tuple(Piece(TREATMENT, AT, float(number)) for number in numbers)
        return replace(self, center=center, scale=scale, limits=limits, arms=arms)

    def with_index(self, coef: FloatArray, center: float, scale: float) -> Self:
        """The same, with the sum of the covariates' lines times `coef` as the last variable that is searched."""
        lines, at = [(Piece(j),) for j in range(1, len(self))], self.searched
        index = np.concatenate([coef @ self.evaluate(lines, rows) for rows in blocks(len(self.columns[TREATMENT]))])
        return replace(
            self,
            columns=(*self.columns[:at], index, *self.columns[at:]),
            sources=np.insert(self.sources, at, INDEX),
            center=np.insert(self.center, at, center),
            scale=np.insert(self.scale, at, scale),
            limits=np.insert(self.limits, at, [-np.inf, np.inf], axis=0),
        )

    @property
    def treatments(self) -> tuple[Piece, ...]:
        """The treatment's main effects, if it varies."""
        low, high = self.limits[TREATMENT]
        return self.arms or ((Piece(TREATMENT),) if low < high else ())

    @property
    def crossed(self) -> tuple[Piece, ...]:
        """The functions of the treatment whose products with every covariate a model has."""
        return (Piece(TREATMENT, CURVE),) if self.curve else self.treatments

    @property
    def searched(self) -> int:
        """How many of them, the first, may get knots and enter the products that a search finds."""
        return len(self) - self.unshrunk

    def __len__(self) -> int:
        return len(self.columns)

    def take(self, rows: IntArray) -> Self:
        return replace(self, columns=tuple(column.take(rows) for column in self.columns))

    def standardize(self, variable: int, values: FloatArray, out: FloatArray | None = None) -> FloatArray:
        z = np.subtract(values, self.center[variable], out=out)
        z *= 1 / self.scale[variable]
        return z

    def evaluate(
        self,
        products: Sequence[Product],
        rows: slice = slice(None),
        treatment: FloatArray | None = None,
        out: FloatArray | None = None,
    ) -> FloatArray:
        """A row for each product. `treatment` takes the place of the rows' own."""
        treatment = self.columns[TREATMENT][rows] if treatment is None else treatment
        block = np.empty((len(products), len(treatment))) if out is None else out
        known: dict[Piece, FloatArray] = {}

        def values(piece: Piece, out: FloatArray | None = None) -> FloatArray:
            if piece not in known:
                raw = treatment if piece.variable == TREATMENT else self.columns[piece.variable][rows]
                known[piece] = self._shaped(piece, self.standardize(piece.variable, raw, out))
            return known[piece]

        for row, product in zip(block, products, strict=True):
            if len(product) > 1:
                np.multiply(values(product[0]), values(product[1]), out=row)
                for piece in product[2:]:
                    row *= values(piece)
            elif not product:
                row[:] = 1
            elif values(product[0], row) is not row:
                row[:] = values(product[0])
        return block

    def _shaped(self, piece: Piece, z: FloatArray) -> FloatArray:
        """The piece, in the place of its variable."""
        variable, shape, knot = piece
        if shape in (ABOVE, BELOW, AT):
            z[:] = z > knot if shape == ABOVE else z <= knot if shape == BELOW else z == knot
            return z
        low, high = self.limits[variable]
        if low > -np.inf or high < np.inf:
            z.clip(low, high, out=z)
        if shape == CURVE:
            assert self.curve is not None
            z[:] = self.curve(z)[:, 0]
        elif shape != LINE:
            np.maximum(z - knot if shape == RISE else knot - z, 0, out=z)
        return z
