"""Splines: linear ones on many knots, which can turn a corner, and natural cubic ones on few."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.interpolate import CubicSpline

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.moments import quantile
lazy from gpsvar.numerics.bisection import count_below


def choose_knots(x: FloatArray, weights: FloatArray, count: int) -> FloatArray:
    """Both ends of the weighted values and about `count` points between, by rank."""
    shares = np.linspace(0, 1, count + 2)[1:-1]
    low, high, *by_rank = quantile(x, [0.01, 0.99, *shares], weights)
    wanted = np.array(by_rank)

    # Moved to the nearest observed value, the many knots that a heap attracts become one.
    ordered = np.sort(x[weights > 0])
    after = np.searchsorted(ordered, wanted).clip(1, len(ordered) - 1)
    nearest = after - (wanted - ordered[after - 1] < 1.000001 * (ordered[after] - wanted))
    knots = _distinct(np.concatenate([ordered[:1], ordered[nearest], ordered[-1:]]))

    # Knots inside wide gaps let the curve bend between heaps, and show how little is known there.
    inside = (knots[:-1] >= low) & (knots[1:] <= high)
    step = (high - low) / 20
    parts = np.divide(np.diff(knots), step, out=np.ones(len(inside)), where=inside)
    ends = np.concatenate([[0], np.ceil(parts * 0.999).cumsum()])
    return np.interp(np.arange(ends[-1] + 1), ends, knots)


def _distinct(knots: FloatArray) -> FloatArray:
    """Ascending knots, without those that tie with the one before."""
    return knots[np.diff(knots, prepend=-np.inf) > 1e-7 * np.ptp(knots)]


def log_origin(x: FloatArray, weights: FloatArray) -> float | None:
    """For skewed values, the point beyond them from which the logs of their distances are about symmetric."""
    least, low, middle, high, most = quantile(x, [0, 0.05, 0.5, 0.95, 1], weights)
    below, above = middle - low, high - middle
    short = min(below, above)
    if not 0 < 2.01 * short < max(below, above):  # heaped values would sit on a round ratio
        return None
    origin = middle - below * above / (above - below)
    return float(min(origin, least - short / 100) if above > below else max(origin, most + short / 100))


@dataclass(frozen=True, eq=False)
class LinearSpline:
    """Functions that are given by their heights at the knots, and are straight between and beyond them."""

    knots: FloatArray
    heights: FloatArray  # knots by functions

    def __call__(self, x: FloatArray) -> FloatArray:
        """A column for each function."""
        cell, share = _locate(x, self.knots)
        values = np.diff(self.heights.T).take(cell, axis=1)
        values *= share
        values += self.heights.T.take(cell, axis=1)
        return values.T


def hat_functions(x: FloatArray, knots: FloatArray) -> sparse.csr_array:
    """The linear B-splines at x: times a `LinearSpline`'s heights, they give its values."""
    cell, share = _locate(x, knots)
    entries, columns = np.column_stack([1 - share, share]), np.column_stack([cell, cell + 1])
    starts = np.arange(0, entries.size + 1, 2)
    return sparse.csr_array((entries.ravel(), columns.ravel(), starts), shape=(len(x), len(knots)))


def _locate(x: FloatArray, knots: FloatArray) -> tuple[IntArray, FloatArray]:
    """The interval between knots that each x is in, and how far along it."""
    cell = count_below(knots[1:-1], x)
    return cell, (x - knots[cell]) / np.diff(knots)[cell]


@dataclass(frozen=True, eq=False)
class NaturalSpline:
    """Functions that are cubic between the knots. One sparse product evaluates them several times faster than scipy."""

    knots: FloatArray
    coef: FloatArray  # of each piece's four powers of the distance from its start, by functions

    def __call__(self, x: FloatArray) -> FloatArray:
        """A column for each function."""
        cell = np.searchsorted(self.knots[1:-1], x, side="right")
        distance = x - self.knots[cell]
        powers = np.empty((len(x), 4))
        columns = np.empty((len(x), 4), np.int32)
        power = np.ones(len(x))
        for k in range(4):
            powers[:, k] = power
            columns[:, k] = 4 * cell + k
            power = power * distance
        entries = powers.ravel(), columns.ravel(), np.arange(0, powers.size + 1, 4, dtype=np.int32)
        return sparse.csr_array(entries, shape=(len(x), len(self.coef))) @ self.coef


def natural_spline(x: FloatArray, weights: FloatArray, df: int) -> NaturalSpline:
    """The bends of a natural cubic spline with knots at quantiles. With a line they have up to `df` columns."""
    knots = _distinct(quantile(x, np.linspace(0, 1, df + 1), weights))
    pieces = CubicSpline(knots, np.eye(len(knots))[:, 1:-1], bc_type="natural").c
    return NaturalSpline(knots, np.concatenate(pieces[::-1].swapaxes(0, 1)))


def corners(knots: FloatArray) -> FloatArray:
    """Heights of the functions whose slope rises by 1 at one inner knot, each less its best straight line."""
    return _less_line(np.abs(knots[:, None] - knots[1:-1]) / 2, knots)


def jumps(knots: FloatArray) -> FloatArray:
    """Heights of the functions that rise by 1 from one knot to the next, each less its best straight line."""
    return _less_line(1.0 * (knots[:, None] > knots[:-1]), knots)


def _less_line(heights: FloatArray, knots: FloatArray) -> FloatArray:
    line = np.linalg.qr(np.vander(knots, 2))[0]
    return heights - line @ (line.T @ heights)


def waves(knots: FloatArray, count: int) -> FloatArray:
    """Heights of a parabola and `count` slow waves, orthogonal to straight lines and of unit spread."""
    cosines = np.cos(np.outer(np.linspace(0, np.pi, len(knots)), np.arange(1, count + 1)))
    return np.linalg.qr(np.hstack([np.vander(knots, 3, increasing=True), cosines]))[0][:, 2:] * len(knots) ** 0.5
