"""Wild values: a few that a wide gap parts from all the others, as a code of 999 is."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray

FEW = 0.02  # of the rows, or just one
FEWEST_ROWS = 10  # with fewer, wide gaps are ordinary


def tame_range(x: FloatArray, most: float = np.inf) -> tuple[float, float]:
    """The lowest and the highest value that is not wild.

    Values at one end are wild if they are few, and no more than `most`, and the gap to the rest is wider
    than the rest's whole range. A long tail has no such gap, and a rare flag leaves the rest no range.
    """
    count = int(np.clip(FEW * len(x), 1, most)) if len(x) >= FEWEST_ROWS else 0
    ordered = np.sort(x)
    return -_last_tame(-ordered[count::-1], -ordered[-1 - count]), _last_tame(ordered[-1 - count :], ordered[count])


def _last_tame(tail: FloatArray, other_end: float) -> float:
    span = tail[:-1] - other_end
    parted = (span > 0) & (np.diff(tail) > (1 + 1e-9) * span)
    return float(tail[parted.argmax()] if parted.any() else tail[-1])
