"""Exact matching on the generalized propensity score.

At each level w, every row i is a target, matched with replacement to the rows j with a dose within δ of w
and |v*ⱼ − v*ᵢ| < γ that minimize

    (1 − α)·[λ·|e*(Tⱼ, Xⱼ) − e*(w, Xᵢ)| + (1 − λ)·|T*ⱼ − w*|] + α·|v*ⱼ − v*ᵢ|,

where e is the GPS, v the variance, and a star means division by the range of the observed values. Rows that
tie, or would but for rounding, share the target equally. With `cells`, j must be in the cell of i.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from gpsvar.design.matching.nearest_on_line import Uses, nearest_on_line
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.dose_distribution import DoseDistribution, on_scale
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.error_shapes import NORMAL
from gpsvar.numerics.ties import TIE, merge_ties, rounding, rows_by_code
lazy from gpsvar.design.matching.nearest_in_plane import Plane, cheapest_in_reach

_NO_ROWS = np.empty(0, dtype=np.intp)


@dataclass(frozen=True, eq=False)
class DoseMatches:
    """How much each row is used at each level."""

    levels: FloatArray
    uses: sparse.csr_array  # levels by rows: the summed sampling weight of the targets served
    unmatched: IntArray  # at each level, the number of targets with no match
    alone: IntArray  # those of them whose cell has no dose within δ of the level
    pairs: int  # the number of `dose_pairs`, which with heavy ties may be too many to list


def match_doses(
    dose: FloatArray,
    gps: Gps,
    weights: FloatArray,
    span: tuple[float, float],
    settings: Sequence[Setting],
    cells: IntArray | None = None,
) -> list[DoseMatches]:
    """Match every row at each level in `span`, under each setting. There is no level if δ is wider than the span.

    The settings have one δ, and share the sorting of each level's targets.
    """
    (caliper,) = {setting.dose_caliper for setting in settings}
    levels = Levels(dose, gps, span, caliper, anonymous=weights.min() == weights.max())
    n_levels, n = len(levels.doses), len(dose)

    alone = np.full(n_levels, n)
    unmatched = np.full((len(settings), n_levels), n)
    pairs = [0] * len(settings)
    entries = [[[(np.empty(0), _NO_ROWS)] for _ in levels.doses] for _ in settings]
    for rows, cell in levels.in_cells(cells):
        own = weights[rows]
        for level in cell:
            alone[level.index] -= len(rows)
            for k, setting in enumerate(settings):
                search, targets = level.search(setting)
                found = search.uses(own[targets])
                unmatched[k, level.index] -= len(rows) - found.unmatched
                pairs[k] += found.pairs
                used = found.received > 0
                entries[k][level.index].append((found.received[used], rows[level.candidates[found.candidates[used]]]))

    return [
        DoseMatches(levels.doses, _by_level(entries[k], (n_levels, n)), unmatched[k], alone, pairs[k])
        for k in range(len(settings))
    ]


def dose_pairs(
    dose: FloatArray, gps: Gps, span: tuple[float, float], setting: Setting, cells: IntArray | None = None
) -> tuple[FloatArray, IntArray, IntArray, FloatArray]:
    """The level (a dose), target row, matched row and share of every match, sorted by the first three."""
    levels = Levels(dose, gps, span, setting.dose_caliper, anonymous=False)
    entries = [[(_NO_ROWS, np.empty(0))] for _ in levels.doses]
    for rows, cell in levels.in_cells(cells):
        for level in cell:
            search, targets = level.search(setting)
            target, candidate, share = search.pairs(len(rows))
            entries[level.index].append((rows[targets][target] * len(dose) + rows[level.candidates][candidate], share))
    parts = [(np.empty(0), _NO_ROWS, _NO_ROWS, np.empty(0))]
    for at, (pair, share) in zip(levels.doses, map(_joined, entries), strict=True):
        order = np.argsort(pair)
        parts.append((np.full(len(pair), at), *np.divmod(pair[order], len(dose)), share[order]))
    at, target, match, share = _joined(parts)
    return at, target, match, share


def _by_level(entries: Sequence[Sequence[tuple[FloatArray, IntArray]]], shape: tuple[int, int]) -> sparse.csr_array:
    """A sparse array from each level's pieces of uses and rows."""
    sizes = [0, *(sum(len(rows) for _, rows in level) for level in entries)]
    parts = [(np.empty(0), _NO_ROWS), *itertools.chain(*entries)]
    return sparse.csr_array((*_joined(parts), np.cumsum(sizes)), shape)


def _joined(parts: Sequence[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


# The levels, each posed as a search for nearest neighbours


@dataclass(frozen=True)
class Setting:
    """δ, λ, α and γ. The calipers are positive, and the weights are from 0 to 1."""

    dose_caliper: float
    gps_weight: float
    variance_weight: float = 0
    variance_caliper: float = np.inf


@dataclass(frozen=True, eq=False)
class Gps:
    """The GPS in a form that is quick to work out. Above any heap it lacks the normal density's constant."""

    mean: FloatArray
    precision: FloatArray
    height: FloatArray
    log: bool
    heap: float | None
    heap_chance: FloatArray

    @classmethod
    def of(cls, fit: DoseDistribution, chance: FloatArray | float = 1.0) -> Self:
        """Among the doses of a range, of which each row has this `chance`."""
        at_heap = np.broadcast_to(fit.heap_chance / chance, fit.sd.shape)
        return cls(fit.mean, 1 / fit.sd, fit.height(NORMAL) / chance / fit.sd, fit.log, fit.heap, at_heap)

    def take(self, rows: IntArray) -> Self:
        mean, precision, height, chance = (v[rows] for v in (self.mean, self.precision, self.height, self.heap_chance))
        return replace(self, mean=mean, precision=precision, height=height, heap_chance=chance)

    def at_level(self, dose: float) -> FloatArray:
        return self.heap_chance.copy() if dose == self.heap else self._density(dose)

    def at_own(self, dose: FloatArray) -> FloatArray:
        return np.where(above_heap(dose, self.heap), self._density(dose), self.heap_chance)

    def _density(self, dose: FloatArray | float) -> FloatArray:
        values = on_scale(dose, log=self.log) - self.mean
        values *= self.precision
        values *= values
        values *= -0.5
        np.exp(values, out=values)
        values *= self.height
        return values / np.where(np.greater(dose, 0), dose, 1) if self.log else values


class Search(Protocol):
    """The nearest candidates to each of a level's targets, both by position."""

    def uses(self, weights: FloatArray) -> Uses:
        """How much each candidate is used by targets with these weights."""

    def pairs(self, n: int) -> tuple[IntArray, IntArray, FloatArray]:
        """Target, candidate and share of every match among the n targets."""


class Levels:
    """The levels for one δ, and what their searches share.

    A heap is a level of its own, and the others start at the lowest dose above it.

    Targets are `anonymous` if it does not matter which is which. Sorting them is then three times as fast.
    """

    def __init__(
        self,
        dose: FloatArray,
        gps: Gps,
        span: tuple[float, float],
        caliper: float,
        *,
        anonymous: bool,
    ) -> None:
        self.dose, self.caliper, self.anonymous = dose, caliper, anonymous
        self.model = gps
        self.gps = gps.at_own(dose)

        above = above_heap(dose, gps.heap)
        self.heaped = np.flatnonzero(~above)
        low, high = span
        if self.heaped.size:
            low = dose[above].min()
        self.slack = rounding(low, high)
        count = int((high - low + self.slack) / (2 * caliper) + 0.5)
        self.doses = np.append(dose[self.heaped[:1]], low + (2 * np.arange(count) + 1.0) * caliper)

        self.dose_range = _range(dose, self.slack)
        # A chance and a density have different units, so each has its own range.
        densities, chances = self.gps[above], self.gps[~above]
        self.gps_range = _range(densities, TIE * densities.max(initial=0))
        self.heap_range = _range(chances, TIE * chances.max(initial=0))

    def in_cells(self, cells: IntArray | None) -> Iterator[tuple[IntArray, Self]]:
        """The rows of each cell, and their own searches, with the levels and the scales of all the rows."""
        if cells is None:
            yield np.arange(len(self.dose)), self
            return
        for rows in rows_by_code(cells):
            cell = copy.copy(self)
            cell.dose, cell.model, cell.gps = self.dose[rows], self.model.take(rows), self.gps[rows]
            cell.variance = self.variance[rows]
            yield rows, cell

    def __iter__(self) -> Iterator[Level]:
        """The levels that have candidates. A dose on the edge between two is a candidate at both."""
        order = np.argsort(self.dose)
        ordered, reach = self.dose[order], self.caliper + self.slack
        start = ordered.searchsorted(self.doses - reach)
        stop = ordered.searchsorted(self.doses + reach, side="right")
        if self.heaped.size:
            heaped = np.count_nonzero(~above_heap(self.dose, self.model.heap))
            start[1:], stop[0] = np.maximum(start[1:], heaped), heaped
        return (Level(self, int(i), order[start[i] : stop[i]]) for i in np.flatnonzero(stop > start))

    @cached_property
    def variance(self) -> FloatArray:
        """v*, which is zero if the variance is constant."""
        variance = merge_ties(self.model.precision**-2, 0, TIE)
        return (variance - variance.min()) / (np.ptp(variance) or 1)

    @cached_property
    def by_variance(self) -> tuple[IntArray, FloatArray, Gps]:
        """The rows in order of variance, with their v* and GPS."""
        order = np.argsort(self.variance)
        return order, self.variance[order], self.model.take(order)


@dataclass(frozen=True, eq=False)
class Level:
    """One level, and the rows whose dose is within δ of it."""

    levels: Levels
    index: int
    candidates: IntArray

    @property
    def dose(self) -> float:
        return float(self.levels.doses[self.index])

    def search(self, setting: Setting) -> tuple[Search, IntArray | slice]:
        """The search under one setting, and the rows that are its targets, in its order."""
        levels, slope = self.levels, float(setting.variance_weight)
        # A term that is the same for all candidates cannot choose among them.
        gps_range = levels.heap_range if self.dose == levels.model.heap else levels.gps_range
        gps_factor = (1 - slope) * setting.gps_weight / gps_range if gps_range else 0
        dose_factor = (1 - slope) * (1 - setting.gps_weight) / levels.dose_range if levels.dose_range else 0
        gps = levels.gps[self.candidates]
        cost = dose_factor * self._gaps if dose_factor else np.zeros(len(gps))
        if (slope == 0 and setting.variance_caliper > 1) or levels.by_variance[1][-1] == 0:
            targets, order = self._sorted_targets
            # In the density's own units, so that every λ can use the same sorted targets.
            x, cost = (gps, cost / gps_factor) if gps_factor else (0 * gps, cost)
            return nearest_on_line(targets, x, cost), order

        order, u, model = levels.by_variance
        y, reach = levels.variance[self.candidates], setting.variance_caliper * (1 - TIE)
        order = slice(None) if levels.anonymous else order
        if gps_factor == slope == 0:
            return cheapest_in_reach(u, y, cost, reach), order
        t = gps_factor * model.at_level(self.dose)
        return Plane(t, u, gps_factor * gps, y, cost, slope, reach), order

    @cached_property
    def _gaps(self) -> FloatArray:
        """How much further each candidate's dose is from the level than the nearest one's.

        Among the nearest this is exactly zero, so that it cannot drown the tiny densities of a tail.
        """
        gaps = merge_ties(np.abs(self.levels.dose[self.candidates] - self.dose), self.levels.slack)
        return gaps - gaps.min()

    @cached_property
    def _sorted_targets(self) -> tuple[FloatArray, IntArray | slice]:
        density = self.levels.model.at_level(self.dose)
        if self.levels.anonymous:
            density.sort()
            return density, slice(None)
        order = np.argsort(density)
        return density[order], order


def _range(values: FloatArray, tolerance: float) -> float:
    """The range, or zero if all the values tie."""
    spread = float(np.ptp(values)) if values.size else 0
    return spread if spread > tolerance else 0
