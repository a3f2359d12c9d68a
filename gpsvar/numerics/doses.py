"""A heap of rows at the lowest dose, such as non-smokers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.imbalance import more_than_two_values

LEAST_SHARE, LEAST_ROWS = 0.05, 10


def lowest_heap(dose: FloatArray) -> float | None:
    """The lowest dose, if many rows have it and the others still make a dose.

    It must be twice as common as the next, or the first step of any coarse scale would pass for a heap.
    """
    count = np.count_nonzero(dose == dose.min())
    if count < max(LEAST_SHARE * len(dose), LEAST_ROWS) or len(dose) - count < LEAST_ROWS:
        return None
    rest = dose[dose > dose.min()]
    return float(dose.min()) if more_than_two_values(rest) and count >= 2 * np.sum(rest == rest.min()) else None


def above_heap(dose: FloatArray, heap: float | None) -> BoolArray:
    return np.ones(len(dose), dtype=bool) if heap is None else dose > heap


MOST_VALUES, ROWS_TO_A_VALUE = 50, 10


@dataclass(frozen=True, eq=False)
class DiscreteDose:
    values: FloatArray  # ascending
    edges: FloatArray  # halfway between them, and as far beyond the ends. A heap stands for itself alone

    @classmethod
    def of(cls, dose: FloatArray, heap: float | None) -> Self | None:
        """None unless the values are few, and rows share them."""
        if len(np.unique(dose[:1000])) > MOST_VALUES:  # the first rows usually settle it
            return None
        values = np.unique(dose)
        if not 2 <= len(values) <= min(MOST_VALUES, len(dose) / ROWS_TO_A_VALUE):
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


FEW_VALUES = 5


def quarters(dose: FloatArray, weights: FloatArray) -> IntArray:
    """Each row's group, from 0. Equal doses stay together, and a heap or each of a few values stands alone."""
    values, place = np.unique(dose, return_inverse=True)
    if len(values) <= FEW_VALUES:
        return place
    below = np.cumsum(np.bincount(place, weights))[:-1] / weights.sum()  # the share under each possible cut
    cuts = [] if lowest_heap(dose) is None else [0]
    while len(cuts) < 3 and (start := cuts[-1] + 1 if cuts else 0) < len(below):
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
