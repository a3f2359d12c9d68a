"""How well the data reach each dose of a curve."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpsvar.estimators.dose_grid import neighbours
from gpsvar.estimators.dose_response import Curve
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.dose_distribution import TAIL
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.stages import DoseFit

POOR_OVERLAP = 0.01  # the share of the population that cannot reach a dose
MOST_ROWS = 10_000  # that stand for the population in `unreachable`


@dataclass(frozen=True, eq=False)
class Support:
    """Each array has an entry for each dose."""

    ess: FloatArray  # the effective number of rows near it
    unreachable: FloatArray  # the share of the target population that almost never gets it
    gap: FloatArray  # the distance to the nearest dose with an outcome, in quarters of the dose's spread

    @property
    def poor(self) -> BoolArray:
        return (self.unreachable >= POOR_OVERLAP) | (self.gap > 1)


def support(curve: Curve, doses: FloatArray) -> Support:
    """A heap is near no dose but its own."""
    sample, outcome, heap = curve.design.sample, curve.outcome, curve.heap
    rest = above_heap(sample.treatment, heap)
    after = np.searchsorted(curve.seen, doses)
    gap = np.abs(curve.seen.take([after - 1, after], mode="clip") - doses).min(axis=0) * above_heap(doses, heap)
    gap *= 4 / mean_and_sd(sample.treatment, sample.weights * rest)[1]
    # The smoother bridges a gap with the rows at its ends, which count for less the further they are.
    ess = curve.ess(doses) * np.exp(1 - gap.clip(1, 20) ** 2)
    return Support(ess, _unreachable(doses, curve.design.fit, sample.weights * outcome.person_time), gap)


def _unreachable(doses: FloatArray, fit: DoseFit, weights: FloatArray) -> FloatArray:
    """The share of the rows whose chance of at most the dose, or of at least the dose, is below `TAIL`."""
    ascending, back = np.unique(doses, return_inverse=True)
    seen, count = np.sort(fit.sample.treatment), len(ascending)
    # A dose that several rows share stands for all that round to it. A heap stands for itself alone.
    shared = np.searchsorted(seen, ascending, side="right") - np.searchsorted(seen, ascending) > 1
    shared &= above_heap(ascending, fit.heap)
    below, above = (np.where(shared, (ascending + other) / 2, ascending) for other in neighbours(ascending, seen))
    lowest = ascending <= seen[0]  # every row has at least this dose
    fit, weights = _thinned(fit, weights)
    too_low = _leading(lambda k: fit.chance_below(above[k]) < TAIL, count, len(weights))
    within = _leading(lambda k: lowest[k] | (fit.chance_below(below[k]) <= 1 - TAIL), count, len(weights))
    entering, leaving = (np.bincount(at, weights, count + 1) for at in (too_low, within))
    return (np.cumsum(entering[::-1])[-2::-1] + np.cumsum(leaving)[:-1])[back] / weights.sum()


def _thinned(fit: DoseFit, weights: FloatArray) -> tuple[DoseFit, FloatArray]:
    """Of many rows, some that are evenly spaced by weight along the mean dose, and the weights that they stand for."""
    if len(weights) <= MOST_ROWS:
        return fit, weights
    order = np.argsort(fit.expected)
    total = np.cumsum(weights[order])
    chosen = order[np.searchsorted(total, (np.arange(MOST_ROWS) + 0.5) / MOST_ROWS * total[-1])]
    counts = np.bincount(chosen, minlength=len(weights)).astype(float)
    return fit.take(counts > 0), counts[counts > 0]


def _leading(holds: Callable[[IntArray], BoolArray], count: int, rows: int) -> IntArray:
    """By bisection, at how many of `count` positions something holds for each row. Those come first."""
    found = np.zeros(rows, dtype=np.intp)
    for step in 2 ** np.arange(count.bit_length())[::-1]:
        found += step * ((found + step <= count) & holds(np.minimum(found + step, count) - 1))
    return found
