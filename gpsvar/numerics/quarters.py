"""Groups of a dose for a table: its quarters, as nearly as its ties allow."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.heaps import lowest_heap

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
