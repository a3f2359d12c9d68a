"""A compiled binary search with no branches, which on unordered values is several times faster than numpy's."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.compiling import compiled


@compiled(nogil=True)
def count_below(edges: FloatArray, x: FloatArray) -> IntArray:
    """As ``np.searchsorted(edges, x)``."""
    step = 1
    while 2 * step <= len(edges):
        step *= 2
    padded, counts = np.full(2 * step, np.inf), np.zeros(len(x), np.intp)
    padded[: len(edges)] = edges
    while step:
        for i in range(len(x)):
            counts[i] += step * (padded[counts[i] + step - 1] < x[i])
        step //= 2
    return counts
