"""Exact matching on the generalized propensity score.

At each level w, every row i is a target, matched with replacement to the rows j with a dose within δ of w
and |v*ⱼ − v*ᵢ| < γ that minimize

    (1 − α)·[λ·|e*(Tⱼ, Xⱼ) − e*(w, Xᵢ)| + (1 − λ)·|T*ⱼ − w*|] + α·|v*ⱼ − v*ᵢ|,

where e is the GPS, v the variance, and a star means division by the range of the observed values. Rows that
tie, or would but for rounding, share the target equally. With `cells`, j must be in the cell of i.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.dose_levels import Gps, Levels, Setting

__all__ = ["DoseMatches", "Gps", "Setting", "count_dose_pairs", "dose_pairs", "match_doses", "match_doses_grid"]

_NO_ROWS = np.empty(0, dtype=np.intp)


@dataclass(frozen=True, eq=False)
class DoseMatches:
    """How much each row is used at each level."""

    levels: FloatArray
    uses: sparse.csr_array  # levels by rows: the summed sampling weight of the targets served
    unmatched: IntArray  # at each level, the number of targets with no match
    alone: IntArray  # those of them whose cell has no dose within δ of the level


def match_doses(
    dose: FloatArray,
    gps: Gps,
    weights: FloatArray,
    span: tuple[float, float],
    setting: Setting,
    cells: IntArray | None = None,
) -> DoseMatches:
    """Match every row at each level in `span`. There is no level if δ is wider than the span."""
    return match_doses_grid(dose, gps, weights, span, [setting], cells)[0]


def match_doses_grid(
    dose: FloatArray,
    gps: Gps,
    weights: FloatArray,
    span: tuple[float, float],
    settings: Sequence[Setting],
    cells: IntArray | None = None,
) -> list[DoseMatches]:
    """`match_doses` for several settings with one δ, which share the sorting of each level's targets."""
    (caliper,) = {setting.dose_caliper for setting in settings}
    levels = Levels(dose, gps, span, caliper, anonymous=weights.min() == weights.max())
    shape = len(levels.doses), len(dose)
    unmatched, alone = np.full((len(settings), shape[0]), len(dose)), np.full(shape[0], len(dose))
    entries = [[[(np.empty(0), _NO_ROWS)] for _ in levels.doses] for _ in settings]
    for rows, cell in levels.in_cells(cells):
        own = weights[rows]
        for level in cell:
            alone[level.index] -= len(rows)
            for k, setting in enumerate(settings):
                search, targets = level.search(setting)
                candidates, uses, missed = search.uses(own[targets])
                unmatched[k, level.index] -= len(rows) - missed
                used = uses > 0
                entries[k][level.index].append((uses[used], rows[level.candidates[candidates[used]]]))
    return [
        DoseMatches(levels.doses, _by_level(parts, shape), missed, alone)
        for parts, missed in zip(entries, unmatched, strict=True)
    ]


def count_dose_pairs(
    dose: FloatArray, gps: Gps, span: tuple[float, float], setting: Setting, cells: IntArray | None = None
) -> int:
    """The number of `dose_pairs`, which with heavy ties may be too many to list."""
    levels = Levels(dose, gps, span, setting.dose_caliper, anonymous=True)
    return sum(level.search(setting)[0].count() for _, cell in levels.in_cells(cells) for level in cell)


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
