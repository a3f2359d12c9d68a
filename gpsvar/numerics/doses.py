"""What a dose's values are like: a heap at the lowest, or few of them; and quarters and round grids for tables."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.moments import more_than_two_values

# A heap, such as the non-smokers, holds at least this share of the rows, and leaves this many rows on either side.
LEAST_SHARE = 0.05  # test_a_few_rows_at_a_limit_of_detection_are_no_heap
LEAST_ROWS = 10
# A dose is discrete if it has no more values than this, and has this many rows for each
# (test_whole_numbers_are_moved_by_their_own_shares).
MOST_DISCRETE_VALUES = 50
ROWS_TO_A_VALUE = 10
MOST_UNGROUPED = 5  # values of a dose that a table shows one by one, and not in quarters


def lowest_heap(dose: FloatArray) -> float | None:
    """The lowest dose, if many rows have it and the others still make a dose.

    It must be twice as common as the next, or the first step of any coarse scale would pass for a heap.
    """
    count = np.count_nonzero(dose == dose.min())
    if count < max(LEAST_SHARE * len(dose), LEAST_ROWS) or len(dose) - count < LEAST_ROWS:
        return None
    rest = dose[dose > dose.min()]
    # test_the_first_step_of_a_coarse_scale_is_no_heap needs the factor of 2.
    stands_out = count >= 2 * np.sum(rest == rest.min())
    return float(dose.min()) if stands_out and more_than_two_values(rest) else None


def above_heap(dose: FloatArray, heap: float | None) -> BoolArray:
    """The rows that are not in the heap."""
    return np.ones(len(dose), dtype=bool) if heap is None else dose > heap


def shared_values(dose: FloatArray, *, most: int, rows_each: int) -> FloatArray | None:
    """The distinct doses, if there are from two to `most`, with on average at least `rows_each` rows."""
    if len(np.unique(dose[:1000])) > most:  # the first rows usually settle it
        return None
    values = np.unique(dose)
    return values if 2 <= len(values) <= min(most, len(dose) / rows_each) else None


@dataclass(frozen=True, eq=False)
class DiscreteDose:
    """A dose with few values, such as a count, each of which stands for all the doses that round to it."""

    values: FloatArray  # ascending
    edges: FloatArray  # halfway between them, and as far beyond the ends. A heap stands for itself alone

    @classmethod
    def of(cls, dose: FloatArray, heap: float | None) -> Self | None:
        """None unless the values are few, and rows share them."""
        values = shared_values(dose, most=MOST_DISCRETE_VALUES, rows_each=ROWS_TO_A_VALUE)
        if values is None:
            return None
        padded = np.pad(values, 1, mode="reflect", reflect_type="odd")
        edges = (padded[1:] + padded[:-1]) / 2
        if values[0] == heap:
            edges[:2] = values[0] - 1, values[0]
        elif heap is not None:
            edges[0] = max(edges[0], heap)
        return cls(values, edges)

    def around(self, doses: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The edges below and above each dose."""
        place = np.searchsorted(self.edges[1:-1], doses)
        return self.edges[place], self.edges[place + 1]

    def snapped(self, doses: FloatArray) -> FloatArray:
        """A dose that misses a value by rounding alone, as 0.1 + 0.2 does, becomes that value."""
        nearest = self.values[np.searchsorted((self.values[1:] + self.values[:-1]) / 2, doses)]
        return np.where(np.abs(doses - nearest) < 1e-9 * np.ptp(self.values), nearest, doses)


def quarters(dose: FloatArray, weights: FloatArray) -> IntArray:
    """Each row's group, from 0. Equal doses stay together, and a heap or each of a few values stands alone."""
    values, place = np.unique(dose, return_inverse=True)
    if len(values) <= MOST_UNGROUPED:
        return place

    below = np.cumsum(np.bincount(place, weights))[:-1] / weights.sum()  # the share under each possible cut
    cuts = [] if lowest_heap(dose) is None else [0]
    while len(cuts) < 3:
        start = cuts[-1] + 1 if cuts else 0
        if start >= len(below):
            break
        done = below[cuts[-1]] if cuts else 0
        goal = done + (1 - done) / (4 - len(cuts))  # what is left is shared evenly
        cuts.append(start + int(np.abs(below[start:] - goal).round(12).argmin()))
    return np.searchsorted(cuts, place)


def round_grid(low: float, high: float, most: int) -> FloatArray:
    """The multiples within a range of the smallest step of 1, 2 or 5 times a power of ten that gives at most `most`."""
    power = int(np.floor(np.log10((high - low) / most)))
    for step in (1, 2, 5, 10, 20):
        size = step * 10.0**power
        multiples = np.arange(np.ceil(low / size - 1e-9), np.floor(high / size + 1e-9) + 1)
        if len(multiples) <= most:
            break
    return np.round(multiples * size, max(-power, 0)) + 0.0


def round_down(value: float, digits: int = 4) -> float:
    """To some significant digits."""
    decimals = digits - 1 - int(np.floor(np.log10(value or 1)))
    return round(float(np.floor(value * 10.0**decimals + 1e-9)) / 10.0**decimals, decimals)
