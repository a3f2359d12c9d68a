"""What is asked of a censored time, and the complete outcome that replaces it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks, stored

MOST_STORED = 4e6  # cells of a matrix for several times
STRIP = 2048  # rows whose temporaries, with a value for each time, stay in cache


@dataclass(frozen=True, eq=False)
class Question:
    """The risk by each of some times; or if `lost`, the share of one such time that is lost to the event."""

    times: FloatArray
    lost: bool = False

    def payoff(self, times: FloatArray) -> FloatArray:
        """What an event at each of these times adds, if it comes soon enough to count."""
        return (1 - times / self.times[0]).clip(0) if self.lost else np.ones(len(times))


@dataclass(frozen=True, eq=False)
class Replaced:
    """Each matrix has a row for each row of the data, and a column for each time."""

    values: RowBlocks  # the pseudo-outcomes
    weights: RowBlocks  # about how much censoring enlarges the standard deviation of a row's outcome
    further: tuple[RowBlocks, ...]  # whatever else was computed with them

    @classmethod
    def of(cls, n: int, block: Callable[[slice], list[FloatArray]]) -> Self:
        """From a function that gives some rows of all the matrices at once, each transposed."""
        edges = np.cumsum([0, *map(len, block(slice(0, 1)))]).tolist()

        def by_strips(rows: slice) -> FloatArray:
            first, last, _ = rows.indices(n)
            columns = np.empty((edges[-1], last - first))
            for start in range(first, last, STRIP):
                stop = min(start + STRIP, last)
                np.concatenate(block(slice(start, stop)), out=columns[:, start - first : stop - first])
            return columns.T

        whole: RowBlocks = Computed(n, edges[-1], by_strips)
        if edges[1] == 1 or n * edges[-1] <= MOST_STORED:
            whole = stored(whole)

        def part(start: int, stop: int) -> RowBlocks:
            return Computed(n, stop - start, lambda rows: whole[rows][:, start:stop])

        values, weights, *further = (part(*pair) for pair in pairwise(edges))
        return cls(values, weights, tuple(further))
