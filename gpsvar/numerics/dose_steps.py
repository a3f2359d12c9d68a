"""A dose with few values, such as a count, each of which stands for all the doses that round to it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray

MOST_VALUES, ROWS_TO_A_VALUE = 50, 10


@dataclass(frozen=True, eq=False)
class Steps:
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
