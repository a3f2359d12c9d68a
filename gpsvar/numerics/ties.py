"""Which values count as equal in a search, and the index ranges that tied rows occupy."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray

# Values closer than this, relative to their size, are tied. Even identical rows of covariates can get
# fitted values that differ in the last digits, according to where they stand in the matrix.
TIE = 1e-12
NEGLIGIBLE = 1e-9  # of a unit: what rounding leaves over when ties have split it


def rounding(low: float, high: float) -> float:
    """How far apart two values in a range may be and still tie, wherever the range has its origin."""
    return float(TIE * (high - low) + 8 * np.spacing(max(abs(low), abs(high))))


def pool_starts(ordered: FloatArray, tolerance: float, relative: float = 0) -> IntArray:
    """Where each pool of tied values starts in a sorted array, followed by the array's length."""
    is_start = np.ones(len(ordered) + 1, dtype=bool)
    is_start[1:-1] = ordered[1:] - ordered[:-1] > tolerance + relative * ordered[1:]
    return np.flatnonzero(is_start)


def merge_ties(values: FloatArray, tolerance: float, relative: float = 0) -> FloatArray:
    """Each value replaced by the smallest in its pool, so that tied values are identical."""
    ordered = np.sort(values)
    starts = pool_starts(ordered, tolerance, relative)
    if len(starts) > len(values):
        return values
    merged = np.empty_like(values)
    merged[np.argsort(values)] = np.repeat(ordered[starts[:-1]], np.diff(starts))
    return merged


def expand(start: IntArray, stop: IntArray) -> tuple[IntArray, IntArray]:
    """For every index in the ranges [start, stop): which range it comes from, and the index."""
    sizes = stop - start
    source = np.repeat(np.arange(len(sizes)), sizes)
    return source, np.arange(len(source)) + (stop - np.cumsum(sizes))[source]


def rows_by_code(codes: IntArray) -> list[IntArray]:
    """The rows that have each code, from 0 to the highest."""
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])


class Pools:
    """Units sorted by value and grouped with those that they tie with."""

    def __init__(self, values: FloatArray, tolerance: float) -> None:
        self.order = np.argsort(values)
        ordered = values.take(self.order)
        self.starts = pool_starts(ordered, tolerance)
        self.values, self.sizes = ordered[self.starts[:-1]], np.diff(self.starts)

    @property
    def firsts(self) -> IntArray:
        """One unit of each pool."""
        return self.order[self.starts[:-1]]

    def totals(self, values: FloatArray) -> FloatArray:
        """The sum over each pool of a value for each unit."""
        return np.add.reduceat(values.take(self.order), self.starts[:-1])

    def spread(self, values: FloatArray) -> FloatArray:
        """A value for each pool, handed to each of its units."""
        spread = np.empty(len(self.order))
        spread[self.order] = np.repeat(values, self.sizes)
        return spread

    def members(self, pools: IntArray) -> tuple[IntArray, IntArray]:
        """For every member of the pools listed: its pool's place in the list, and the unit."""
        source, position = expand(self.starts[pools], self.starts[pools + 1])
        return source, self.order[position]
