"""A heap of rows at the lowest dose, such as non-smokers."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.imbalance import more_than_two_values

LEAST_SHARE, LEAST_ROWS = 0.05, 10


def lowest_heap(dose: FloatArray) -> float | None:
    """The lowest dose, if many rows have it and the others still make a dose."""
    heaped = dose == dose.min()
    many = np.count_nonzero(heaped) >= max(LEAST_SHARE * len(dose), LEAST_ROWS)
    return float(dose.min()) if many and not heaped.all() and more_than_two_values(dose[~heaped]) else None
