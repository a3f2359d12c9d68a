"""A regression's terms, as products of simple functions of standardized variables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, blocks
from gpsvar.numerics.moments import more_than_two_values
from gpsvar.numerics.outliers import LONE, tame_range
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


# The variables of a search, in a form that forgets how the data were written down.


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
    columns, found = (treatment, *x.T), []
    for source, column in enumerate(columns, start=-1):
        allowed = LONE if source < 0 else np.inf
        low, high = tame_range(column[used], allowed)
        if high - low > 1e-12 * max(abs(low), abs(high)):
            values = column[used].clip(low, high)
            center = shares @ values
            values -= center
            sd = np.sqrt(shares @ values**2)
            slope = deviations @ values / sd
            scale = np.copysign(sd if more_than_two_values(values) else (high - low) / 2, slope)
            # Rows that are not fitted may lie beyond those that are, but not by more than the whole range.
            least, most = tame_range(column, allowed) if len(values) < len(column) else (low, high)
            ends = np.array([max(least, 2 * low - high), min(most, 2 * high - low)])
            ends = np.where(ends == (column.min(), column.max()), (-np.inf, np.inf), ends)
            found.append((-abs(slope) if source >= 0 else -np.inf, source, center, scale, *(ends - center) / scale))
        elif source < 0:
            found.append((-np.inf, source, low, 1.0, 0.0, 0.0))
    last = [entry for entry in found if entry[1] >= x.shape[1] - unshrunk]
    table = np.array(sorted(found[: len(found) - len(last)]) + last)
    sources = table[:, 1].astype(np.intp)
    kept = tuple(columns[j + 1] for j in sources)
    return Variables(kept, sources, table[:, 2], table[:, 3], np.sort(table[:, 4:]), unshrunk=len(last))


def wild_flags(variables: Variables, weights: FloatArray) -> list[Product]:
    """A step for the rows whose value was pulled in, so that they speak for no others."""
    flags: list[Product] = []
    for j, (low, high) in enumerate(variables.limits):
        if low < high and np.isfinite([low, high]).any():
            z, margin = variables.standardize(j, variables.columns[j][weights > 0]), 1e-9
            if z.min() < low - margin:
                flags.append((Piece(j, BELOW, low - margin),))
            if z.max() > high + margin:
                flags.append((Piece(j, ABOVE, high + margin),))
    return flags


def subsample(
    variables: Variables, y: FloatArray, weights: FloatArray, rare: BoolArray, size: int
) -> tuple[IntArray, FloatArray]:
    """About `size` rows of positive weight, whatever their order, with weights that keep them in proportion.

    They are evenly spaced along an arbitrary mixture of the columns. The `rare` rows get up to half the places.
    A row's copies become one row with all their weight.
    """
    used = np.flatnonzero(weights)
    z = (variables.standardize(j, column[used]) * np.cos(1 + j * j) for j, column in enumerate(variables.columns))
    treatment, covariates = next(z), sum(z, np.zeros(len(used)))
    key = np.zeros(len(y))
    key[used] = covariates + treatment + (y[used] - y[used].mean()) / (y[used].std() or 1)
    if _are_copies(np.sort(covariates), np.sort(key[used])):
        _, first, copy_of = np.unique(key[used], return_index=True, return_inverse=True)
        weights = np.bincount(used[first][copy_of], weights[used], len(y))
        used = used[first]
    if len(used) <= size:
        return used, weights[used]
    few, many = used[rare[used]], used[~rare[used]]
    places = min(len(few), max(size // 2, size - len(many)))
    chosen, factors = [], []
    for rows, count in ((few, places), (many, size - places)):
        if count:
            chosen.append(rows[np.argsort(key[rows])[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]])
            factors.append(np.full(count, len(rows) / count))
    rows = np.concatenate(chosen)
    return rows, weights[rows] * np.concatenate(factors) / min(factor[0] for factor in factors)


def _are_copies(covariates: FloatArray, rows: FloatArray) -> bool:
    """Whether rows repeat as in a bootstrap sample, where a search would take each copy for fresh evidence.

    Most are then distinct, and those that share their covariates share their treatment and outcome too.
    """
    alike, same = (np.count_nonzero(np.diff(ordered) == 0) for ordered in (covariates, rows))
    return bool(0.9 * alike < same < len(rows) / 2)
