"""The best line, step and hinge in each variable, as one more piece of a given product."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.bisection import count_below
from gpsvar.numerics.products import ABOVE, BELOW, LINE, TREATMENT, Piece, Variables
from gpsvar.numerics.search.scan import scan

BINS = 255
NEARBY = (-16, -4, -1, 1, 4, 16)  # bins
LEAST = 10  # rows on each side of a knot


class Knots:
    """Each variable cut into bins, so that one histogram scores all its knots."""

    def __init__(self, variables: Variables) -> None:
        self.z = variables.evaluate([(Piece(j),) for j in range(variables.searched)])
        count, n = self.z.shape
        self.codes, self.counts = np.empty((count, n), np.uint8), np.empty(count, np.intp)
        self.hinges, self.steps = np.zeros((2, count, BINS))
        for j, z in enumerate(self.z):
            ordered = np.sort(z)
            last = np.flatnonzero(ordered[1:] > ordered[:-1])  # the last row of each value but the highest
            if len(last) > BINS:
                last = last[np.unique(np.searchsorted(last[:-1], np.arange(1, BINS) * n // BINS))]
            self.counts[j] = k = len(last)
            # A step lies between two values, so that rounding cannot move a row across it.
            self.hinges[j, :k], self.steps[j, :k] = ordered[last], (ordered[last] + ordered[last + 1]) / 2
            self.codes[j] = count_below(self.steps[j, :k], z)
        self.scanned = np.arange(bool(variables.arms), count)  # several arms have no order to cut
        if variables.arms:
            self.counts[TREATMENT] = 1

    def scan(self, parent: FloatArray, residuals: FloatArray, variables: IntArray) -> tuple[FloatArray, IntArray]:
        """For each variable and shape, what it would take from the sum of squares, and at which bin.

        A gain allows for the parent and for its product with the variable, and not for the model's other terms.
        """
        return scan(parent, residuals, self.z, self.codes, self.hinges, self.counts, variables, LEAST)

    def piece(self, variable: int, shape: int, at: int) -> Piece:
        knots = self.steps if shape in (ABOVE, BELOW) else self.hinges
        return Piece(variable, shape, 0.0 if shape == LINE else float(knots[variable, at]))

    def beside(self, piece: Piece) -> list[Piece]:
        """The same step or hinge, at some knots nearby."""
        j, shape, knot = piece
        places = np.searchsorted(self.hinges[j, : self.counts[j]], knot) + np.array(NEARBY)
        return [self.piece(j, shape, at) for at in places.clip(0, self.counts[j] - 1)]

    def plain(self, variable: int) -> Piece:
        """The variable as it is: a line, or for two values a step."""
        return self.piece(variable, LINE if self.counts[variable] > 1 else ABOVE, 0)
