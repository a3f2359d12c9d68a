"""A regression's terms, as products of simple functions of standardized variables.

A `Piece` is a line, step or hinge in one variable, and a term is a `Product` of pieces. `Variables` holds how each
variable is standardized, with its values in some rows, and evaluates terms there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray, blocks, to_array
from gpsvar.numerics.matrices import take_columns
from gpsvar.numerics.moments import more_than_two_values
from gpsvar.numerics.outliers import LONE, tame_range
from gpsvar.numerics.partly_sparse import Block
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
    index_coef: FloatArray | None = None  # if one of them is an index, the coefficients of the others' lines in it
    reach: FloatArray | None = None  # `limits` for new rows' covariates, if the sample's own needed fewer

    def on(self, x: Block) -> Self:
        """The same variables in new rows, which have no treatment of their own."""
        is_given = self.sources >= 0
        given = to_array(take_columns(x, self.sources[is_given])).T
        columns = [np.broadcast_to(np.nan, len(x))] * len(self)
        for variable, column in zip(np.flatnonzero(is_given), given, strict=True):
            columns[variable] = column
        limits = self.limits if self.reach is None else np.where(is_given[:, None], self.reach, self.limits)
        new = replace(self, columns=tuple(columns), limits=limits)

        if self.index_coef is None:
            return new
        columns[self.searched - 1] = new._index(self.index_coef)
        return replace(new, columns=tuple(columns))

    def with_arms(self, numbers: FloatArray) -> Self:
        """The same, where the treatment numbers some arms that have no order."""
        center = np.r_[0, self.center[1:]]
        scale = np.r_[1, self.scale[1:]]
        limits = self.limits.copy()
        limits[TREATMENT] = -np.inf, np.inf
        arms = tuple(Piece(TREATMENT, AT, float(number)) for number in numbers)
        return replace(self, center=center, scale=scale, limits=limits, arms=arms)

    def with_index(self, coef: FloatArray, center: float, scale: float) -> Self:
        """The same, with the sum of the covariates' lines times `coef` as the last variable that is searched."""
        at = self.searched
        return replace(
            self,
            columns=(*self.columns[:at], self._index(coef), *self.columns[at:]),
            sources=np.insert(self.sources, at, INDEX),
            center=np.insert(self.center, at, center),
            scale=np.insert(self.scale, at, scale),
            limits=np.insert(self.limits, at, [-np.inf, np.inf], axis=0),
            reach=None if self.reach is None else np.insert(self.reach, at, [-np.inf, np.inf], axis=0),
            index_coef=coef,
        )

    def _index(self, coef: FloatArray) -> FloatArray:
        lines = [(Piece(j),) for j in np.flatnonzero(self.sources >= 0).tolist()]
        index = np.empty(len(self.columns[TREATMENT]))
        for rows in blocks(len(index)):
            index[rows] = coef @ self.evaluate(lines, rows)
        return index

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


def canonical(treatment: FloatArray, x: FloatArray, y: FloatArray, weights: FloatArray, unshrunk: int = 0) -> Variables:
    """The treatment, and the covariates that vary among the rows of positive weight.

    Each is signed to rise with y, and the covariates are ordered by their correlation with it. So ties in the
    search fall the same way whatever the order, origins, units and signs of the columns. A variable of two values
    has a range of 2, which keeps a rare level from a vast prior, and any other a standard deviation of 1. Wild
    values are pulled in to the nearest of the others. The last few columns, which are `unshrunk`, stay last.
    """
    used = slice(None) if weights.all() else np.flatnonzero(weights)
    shares = weights[used] / weights.sum()
    deviations = shares * (y[used] - shares @ y[used])

    of_treatment = _scaling(treatment, used, shares, deviations, most_wild=LONE)
    if of_treatment is None:  # limits that meet mark a treatment that does not vary
        of_treatment = _Scaling(0, tame_range(treatment[used], LONE)[0], 1, np.zeros(2), np.zeros(2))
    of_covariates = {}
    for source, column in enumerate(x.T):
        scaling = _scaling(column, used, shares, deviations)
        if scaling is not None:
            of_covariates[source] = scaling

    first_unshrunk = x.shape[1] - unshrunk
    first = sorted((j for j in of_covariates if j < first_unshrunk), key=lambda j: -of_covariates[j].strength)
    last = [j for j in of_covariates if j >= first_unshrunk]
    scalings = [of_treatment, *(of_covariates[j] for j in first + last)]
    return Variables(
        columns=(treatment, *(x[:, j] for j in first + last)),
        sources=np.array([-1, *first, *last], dtype=np.intp),
        center=np.array([each.center for each in scalings], dtype=float),
        scale=np.array([each.scale for each in scalings], dtype=float),
        limits=np.array([each.limits for each in scalings]),
        reach=np.array([each.reach for each in scalings]),
        unshrunk=len(last),
    )


class _Scaling(NamedTuple):
    strength: float  # the size of the variable's correlation with y, on some scale
    center: float
    scale: float
    limits: FloatArray
    reach: FloatArray


def _scaling(
    column: FloatArray, used: IntArray | slice, shares: FloatArray, deviations: FloatArray, most_wild: float = np.inf
) -> _Scaling | None:
    """How to standardize a column, unless it is constant in the rows `used`. `deviations` are y's, times the shares."""
    low, high = tame_range(column[used], most_wild)
    if high - low <= 1e-12 * max(abs(low), abs(high)):
        return None
    values = column[used].clip(low, high)
    center = shares @ values
    values -= center
    sd = np.sqrt(shares @ values**2)
    slope = deviations @ values / sd
    scale = np.copysign(sd if more_than_two_values(values) else (high - low) / 2, slope)

    # Rows that are not fitted may lie beyond those that are, but not by more than the whole range
    # (test_a_wild_covariate_is_not_carried_into_the_other_arm). An end that no row passes needs no limit.
    furthest = np.array([2 * low - high, 2 * high - low])
    least, most = tame_range(column, most_wild) if len(values) < len(column) else (low, high)
    ends = np.array([max(least, furthest[0]), min(most, furthest[1])])
    is_open = ends == (column.min(), column.max())
    limits = np.where(is_open, (-np.inf, np.inf), ends)
    reach = np.where(is_open, furthest, ends)
    return _Scaling(abs(slope), center, scale, np.sort((limits - center) / scale), np.sort((reach - center) / scale))
