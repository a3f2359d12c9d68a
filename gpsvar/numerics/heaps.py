"""A heap of rows at the lowest dose, such as non-smokers."""

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray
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
