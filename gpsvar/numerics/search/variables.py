"""The variables of a search, in a form that forgets how the data were written down."""

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.imbalance import more_than_two_values
from gpsvar.numerics.outliers import LONE, tame_range
from gpsvar.numerics.products import ABOVE, BELOW, Piece, Product, Variables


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
