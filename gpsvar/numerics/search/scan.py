"""The compiled loop that scores every knot of a variable from one histogram."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.compiling import compiled
from gpsvar.numerics.products import ABOVE, BELOW, FALL, LINE, RISE


@compiled(error_model="numpy", nogil=True)
def scan(
    parent: FloatArray,
    residuals: FloatArray,
    z: FloatArray,
    codes: FloatArray,
    hinges: FloatArray,
    counts: IntArray,
    variables: IntArray,
    least: int,
) -> tuple[FloatArray, IntArray]:
    rows = np.flatnonzero(parent)
    squares, scores = parent[rows] ** 2, parent[rows] * residuals[rows]
    gains, places = np.zeros((len(variables), 5)), np.zeros((len(variables), 5), np.intp)
    # With b the parent and r the residual, each bin's sums of b², b²z, b²z², br and brz, and its rows.
    sums = np.empty((hinges.shape[1] + 1, 6))
    for q, j in enumerate(variables):
        sums[:] = 0
        values, bins = z[j], codes[j]
        for t, i in enumerate(rows):
            k, x = bins[i], values[i]
            sums[k, 0] += squares[t]
            sums[k, 1] += squares[t] * x
            sums[k, 2] += squares[t] * x * x
            sums[k, 3] += scores[t]
            sums[k, 4] += scores[t] * x
            sums[k, 5] += 1
        for k in range(counts[j] - 1, -1, -1):  # from here on, those of the bin and all above it
            for s in range(6):
                sums[k, s] += sums[k + 1, s]
        _best_knots(sums[: counts[j] + 1], hinges[j], gains[q], places[q], least)
    return gains, places


@compiled(error_model="numpy", nogil=True)
def _best_knots(sums: FloatArray, hinges: FloatArray, gains: FloatArray, places: IntArray, least: int) -> None:
    mass, first, second, score, moment, rows = sums[0]
    mean = first / mass
    spread, slope = second - first * mean, moment - mean * score
    if not spread > 1e-8 * mass:
        return
    bends = len(sums) > 2
    if bends:
        gains[LINE] = slope**2 / spread
    for k in range(len(sums) - 1):
        above, knot = sums[k + 1], hinges[k]
        if min(above[5], rows - above[5]) < least:
            continue
        # The step's score and sum of squares, given the parent; and then given its line too.
        own, size = above[3] - above[0] * score / mass, above[0] - above[0] ** 2 / mass
        step, hinge = own**2 / size if size > 1e-9 * mass else 0.0, 0.0
        if bends:
            along = above[1] - mean * above[0]
            if size - along**2 / spread > 1e-3 * size > 0:
                step = max(step, (own - along * slope / spread) ** 2 / (size - along**2 / spread))
            total, squares = above[1] - knot * above[0], above[2] - 2 * knot * above[1] + knot**2 * above[0]
            along = above[2] - knot * above[1] - mean * total
            size = squares - total**2 / mass - along**2 / spread
            if size > 1e-6 * squares > 0:
                hinge = (above[4] - knot * above[3] - total * score / mass - along * slope / spread) ** 2 / size
        for shape, mirror, gain in ((ABOVE, BELOW, step), (RISE, FALL, hinge)):
            if gain > (1 + 1e-7) * gains[shape]:  # rounding must not decide a tie
                gains[shape] = gains[mirror] = gain
                places[shape] = places[mirror] = k
