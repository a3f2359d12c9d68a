"""Newton's method with step halving, for every concave problem in the package."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpsvar.numerics.arrays import BLOCK_ROWS, FloatArray
from gpsvar.numerics.linalg import Square, inverse

MOST_HALVINGS = 40

# The value at some coefficients, its gradient, and minus its Hessian (or a positive stand-in for that).
type Objective = Callable[[FloatArray], tuple[float, FloatArray, Square]]


@dataclass(frozen=True)
class Maximum:
    """Where an objective is largest, with its value and information there."""

    coef: FloatArray
    value: float
    information: Square
    inverse: Square  # of the information
    iterations: int
    converged: bool


def thinned(rows: int, parameters: int) -> slice | None:
    """If there are many rows, a few of them. A fit to those is a start that saves passes over them all."""
    stride = rows // max(BLOCK_ROWS, 50 * parameters)
    return slice(0, rows, stride) if stride >= 8 else None


def maximize(
    objective: Objective,
    start: FloatArray,
    *,
    tolerance: float,
    max_steps: int = 100,
    value_at: Callable[[FloatArray], float] | None = None,
) -> Maximum:
    """Climb from `start` until a full step would gain less than `tolerance`.

    `value_at` gives the objective's value alone, so that a step that is too long costs no Hessian.
    """
    coef = start
    value, gradient, information = objective(coef)
    for iteration in range(1, max_steps + 1):
        bread = inverse(information)
        step = bread @ gradient
        if step @ gradient / 2 <= tolerance:
            return Maximum(coef + step, value, information, bread, iteration, converged=True)

        least = value - 1e-12 * abs(value)  # a fall that is only rounding does not count
        for _ in range(MOST_HALVINGS):
            if value_at is None or value_at(coef + step) >= least:
                trial = objective(coef + step)
                if np.isfinite(trial[0]) and trial[0] >= least:
                    break
            step = step / 2
        else:  # no step climbs, however short
            break
        coef = coef + step
        value, gradient, information = trial
    return Maximum(coef, value, information, inverse(information), iteration, converged=False)
