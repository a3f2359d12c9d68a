"""Gaussian kernel densities and local-linear smoothing, on binned data so that no work is n-by-n."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.moments import robust_spread

STEPS = 32  # grid points to a bandwidth, for densities
REACH = 8  # bandwidths beyond which the kernel is below rounding error
BINS = 2048  # the most bins that a smoother uses
# Rows that a smoother's window is widened to hold within two bandwidths
# (test_a_window_in_a_thin_tail_widens_to_hold_several_rows).
NEIGHBOURS = 8


def reference_bandwidth(x: FloatArray, weights: FloatArray) -> float:
    """s·n^(−1/5), as in Silverman's (1986) rule of thumb. Each default bandwidth is a multiple of it."""
    return robust_spread(x, weights) * len(x) ** -0.2


def kernel_density(x: FloatArray, weights: FloatArray, bandwidth: float) -> FloatArray:
    """The weighted kernel density of `x` at each of its own values."""
    position = (x - x.min()) * (STEPS / bandwidth)
    if position.max() > 2**17:
        # Far outliers would need a vast grid. Gaps that no kernel spans can be closed up instead.
        order = np.argsort(position)
        gaps = np.diff(position[order], prepend=0)
        position[order] = np.cumsum(np.minimum(gaps, (REACH + 1) * STEPS))

    # Each row's weight is shared between the two grid points beside it.
    cell = position.astype(np.intp)
    share = position - cell
    size = cell.max() + 2
    mass = np.bincount(cell, weights * (1 - share), size) + np.bincount(cell + 1, weights * share, size)

    half = REACH * STEPS
    kernel = np.exp(-0.5 * (np.arange(-half, half + 1) / STEPS) ** 2)
    density = np.convolve(mass, kernel)[half:-half]
    density /= weights.sum() * bandwidth * np.sqrt(2 * np.pi)
    return density[cell] * (1 - share) + density[cell + 1] * share


@dataclass(frozen=True, eq=False)
class Smoother:
    """Weighted local-linear smoothing. Rows count as lying at the mean of their bin."""

    codes: IntArray  # each row's bin
    weights: FloatArray  # of the rows, which may be zero
    centers: FloatArray  # of the bins, ascending
    mass: FloatArray  # the bins' weights, all positive
    neighbours: FloatArray  # the centres, repeated for each of their first few rows
    heap: float | None = None  # the lowest value, if it has the first bin to itself and no kernel reaches across

    @classmethod
    def of(cls, x: FloatArray, weights: FloatArray, heap: float | None = None) -> Self:
        """Put the rows in bins. A `heap` counts only if it is the lowest of several values that have weight."""
        order = np.argsort(x)
        ascending = x[order]
        ordered = ascending if weights.all() else ascending[weights[order] > 0]
        edges = _bin_edges(ordered)
        if heap is not None and ordered[0] == heap < ordered[-1]:
            edges = np.union1d(edges, ordered[np.searchsorted(ordered, heap, side="right")])
        else:
            heap = None

        codes = np.empty(len(x), np.intp)
        codes[order] = np.searchsorted(edges, ascending, side="right")  # several times faster in order
        starts = np.concatenate([ordered[:1], edges])
        mass = np.bincount(codes, weights).astype(float)
        centers = starts + np.bincount(codes, weights * (x - starts[codes])) / mass

        counts = np.diff(np.searchsorted(ordered, starts), append=len(ordered))
        if heap is not None:
            counts[0] = 0
        neighbours = np.repeat(centers, np.minimum(counts, NEIGHBOURS))
        return cls(codes, weights, centers, mass, neighbours, heap)

    def totals(self, values: FloatArray) -> FloatArray:
        """The weighted sum of the values in each bin."""
        return np.asarray(np.bincount(self.codes, self.weights * values), dtype=float)

    def tables(self, points: FloatArray, bandwidth: float) -> tuple[FloatArray, FloatArray]:
        """Two tables, bins by points: ``totals(y) @ table`` is y's kernel mean, or its local line's height.

        A gap in the data that is wider than the bandwidth is bridged by a straight line between its ends.
        """
        after = np.searchsorted(self.centers, points)
        low = self.centers[np.maximum(after - 1, 0)]
        high = self.centers[np.minimum(after, len(self.mass) - 1)]
        gap = high - low > bandwidth
        if self.heap is not None:
            gap &= low > self.heap

        mean, line = self._local(np.where(gap, low, points), bandwidth)
        if gap.any():
            share = (points - low)[gap] / (high - low)[gap]
            for table, far in zip((mean, line), self._local(high[gap], bandwidth), strict=True):
                table[:, gap] = (1 - share) * table[:, gap] + share * far
        return mean, line

    def fitted(self, values: FloatArray, bandwidth: float) -> tuple[FloatArray, FloatArray]:
        """The smooth of the values at each row, and the row's leverage on it."""
        # Both change slowly, so they are interpolated between bins a fraction of a bandwidth apart.
        cells = np.floor((self.centers - self.centers[0]) * (2 * np.pi / bandwidth))
        chosen = np.flatnonzero(np.diff(cells, prepend=-1) > 0)
        chosen = np.union1d(chosen, [int(self.heap is not None), len(cells) - 1])
        line = self._local(self.centers[chosen], bandwidth)[1]

        def at_rows(at_chosen: FloatArray) -> FloatArray:
            return np.interp(self.centers, self.centers[chosen], at_chosen)[self.codes]

        smooth = at_rows(self.totals(values) @ line)
        leverage = at_rows(line[chosen, np.arange(len(chosen))]) * self.weights
        return smooth, leverage

    def _local(self, points: FloatArray, bandwidth: float) -> tuple[FloatArray, FloatArray]:
        """The two tables, with no bridging.

        With kernel weights K that sum to 1, and distances d of mean d̄ and variance s² under them, a local line
        weights a row by K·(1 − d̄·(d − d̄)/s²).
        """
        distance = (self.centers[:, None] - points) / np.maximum(bandwidth, self._reach(points) / 2)
        mean = np.exp(-0.5 * np.minimum(distance**2, 400))  # exp is slow where it underflows
        if self.heap is not None:
            mean *= (self.centers[:, None] > self.heap) == (points > self.heap)
        mean /= self.mass @ mean

        offset = self.mass @ (mean * distance)
        distance -= offset
        # The floor stops a slope seen over a short span from being carried far beyond it
        # (test_a_window_with_no_data_stays_near_the_outcomes).
        spread = np.maximum(self.mass @ (mean * distance**2), (offset / 10) ** 2 + 1e-24)
        return mean, mean * (1 - distance * (offset / spread))

    def _reach(self, points: FloatArray) -> FloatArray:
        """The distance within which each point has enough rows."""
        count = min(NEIGHBOURS, len(self.neighbours))
        first = np.searchsorted(self.neighbours, points) - np.arange(count + 1)[:, None]
        first = first.clip(0, len(self.neighbours) - count)
        ends = np.maximum(points - self.neighbours[first], self.neighbours[first + count - 1] - points)
        return ends.min(axis=0)


def _bin_edges(ordered: FloatArray) -> FloatArray:
    """Where each bin but the first starts. With few distinct values, each has a bin of its own."""
    distinct = ordered[1:][ordered[1:] > ordered[:-1]]
    if len(distinct) < BINS:
        return distinct
    # Edges by rank serve the dense parts and even ones the tails. The odd offset misses round numbers.
    shares = (np.arange(BINS // 2) + np.pi / 6) / (BINS // 2)
    even = ordered[0] + shares * (ordered[-1] - ordered[0])
    by_rank = ordered[(shares * len(ordered)).astype(np.intp)]
    return np.unique(distinct[np.searchsorted(distinct, np.concatenate([even, by_rank]))])
