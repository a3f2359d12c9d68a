"""A heap at the lowest dose is a state of its own, so an outcome model may jump there."""

from dataclasses import dataclass

import numpy as np

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.glm import Observations
from gpsvar.numerics.imbalance import more_than_two_values
from gpsvar.numerics.products import ABOVE, BELOW, TREATMENT, Piece, Product, Variables


@dataclass(frozen=True, eq=False)
class Jump:
    """The step from a heap to the other doses, and what is left for a spline. With no heap that is everything."""

    terms: tuple[Product, ...]  # the step, or nothing
    weights: FloatArray  # of the rows, with zero on the heap
    size: float  # the information in those rows
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of the standardized dose, which keep a spline off the heap

    def columns(self, z: FloatArray) -> list[FloatArray]:
        """The terms at standardized doses."""
        return [((z > step.knot) == (step.shape == ABOVE)).astype(float) for (step,) in self.terms]


def stands_apart(doses: FloatArray, heap: float) -> bool:
    """Whether some rows lie on the heap and the others at three doses or more, as in a subgroup they may not."""
    rest = doses[doses > heap]
    return 0 < len(rest) < len(doses) and more_than_two_values(rest)


def jump_at(heap: float | None, variables: Variables, data: Observations) -> Jump:
    dose, used = variables.columns[TREATMENT], data.weights > 0
    if heap is None or not stands_apart(dose[used], heap):
        return Jump((), data.weights, data.size)
    beyond = used & (dose > heap)
    at, first = variables.standardize(TREATMENT, np.array([heap, dose[beyond].min()])).tolist()
    knot = at + float(np.clip((first - at) / 2, -1e-10, 1e-10))
    shape, bounds = (ABOVE, (first, np.inf)) if first > at else (BELOW, (-np.inf, first))
    size = max(data.size * beyond.sum() / used.sum(), 1)
    return Jump(((Piece(TREATMENT, shape, knot),),), data.weights * beyond, size, bounds)
