"""Numbers that read well in a table."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray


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
