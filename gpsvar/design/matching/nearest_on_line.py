"""Nearest candidates on a line, where each candidate also has a cost of its own.

A target at t is |t − x| + cost from a candidate at x. That is max(t − a, b − t), with a = x − cost and
b = x + cost, so a candidate is nearest on one interval, and serves one run of the sorted targets.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.ties import TIE, expand


class Uses(NamedTuple):
    """What a search found, without its pairs."""

    candidates: IntArray
    received: FloatArray  # the weight that each of them is handed
    unmatched: int  # the number of targets with no match
    pairs: int


@dataclass(frozen=True, eq=False)
class Runs:
    """Candidates that each serve the targets from `start` to before `stop`. Runs overlap where they tie."""

    candidates: IntArray
    start: IntArray
    stop: IntArray

    def uses(self, weights: FloatArray) -> Uses:
        """How much each candidate is used by targets with these weights."""
        cuts, first, last, rivals = self._segments(len(weights))
        each = np.add.reduceat(weights, cuts[:-1]) / np.maximum(rivals, 1)
        total = np.concatenate([[0], each.cumsum()])
        # A difference of running totals would blur a whole count once any tie had come before it.
        received = np.where(last - first == 1, each[first], total[last] - total[first])
        lengths = cuts[1:] - cuts[:-1]
        return Uses(self.candidates, received, int(lengths[rivals == 0].sum()), int(lengths @ rivals))

    def pairs(self, n: int) -> tuple[IntArray, IntArray, FloatArray]:
        """Target, candidate and share of every match among n targets."""
        cuts, _, _, rivals = self._segments(n)
        run, target = expand(self.start, self.stop)
        return target, self.candidates[run], 1 / np.repeat(rivals, np.diff(cuts))[target]

    def _segments(self, n: int) -> tuple[IntArray, IntArray, IntArray, IntArray]:
        """Cuts at the ends of all runs, the cuts that bound each run, and the runs over each segment."""
        ends = np.concatenate([self.start, self.stop, [0, n]])
        cuts, position = np.unique(ends, return_inverse=True)
        first, last = position[:-2].reshape(2, -1)
        change = np.bincount(first, minlength=len(cuts)) - np.bincount(last, minlength=len(cuts))
        return cuts, first, last, change[:-1].cumsum()


def nearest_on_line(targets: FloatArray, x: FloatArray, cost: FloatArray) -> Runs:
    """The runs of sorted `targets` that the candidates serve. Neither `x` nor `cost` is negative."""
    order = np.argsort(x - cost)
    a, b = (x - cost)[order], (x + cost)[order]
    slack = TIE * b
    high = _upper_limits(a, b, slack)
    # Most candidates lose to a neighbour even at their own position, and so everywhere.
    kept = np.flatnonzero(high >= x[order])
    kept = kept[np.argsort(-b[kept], kind="stable")]
    low = -_upper_limits(-b[kept], -a[kept], slack[kept])
    kept, low = kept[::-1], low[::-1]
    start, stop = targets.searchsorted(low), targets.searchsorted(high[kept], side="right")
    used = start < stop
    return Runs(order[kept[used]], start[used], stop[used])


def _upper_limits(a: FloatArray, b: FloatArray, slack: FloatArray) -> FloatArray:
    """The point beyond which each candidate loses to one further along. `a` is sorted."""
    least_b = np.concatenate([np.minimum.accumulate(b[::-1])[::-1], [np.inf]])
    rival = least_b[a.searchsorted(a + slack, side="right")]
    return (a + rival + slack + TIE * np.abs(rival)) / 2
