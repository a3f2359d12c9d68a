"""Exact matching on the generalized propensity score.

At each level w, every row i is a target, matched with replacement to the rows j with a dose within δ of w
and |v*ⱼ − v*ᵢ| < γ that minimize

    (1 − α)·[λ·|e*(Tⱼ, Xⱼ) − e*(w, Xᵢ)| + (1 − λ)·|T*ⱼ − w*|] + α·|v*ⱼ − v*ᵢ|,

where e is the GPS, v the variance, and a star means division by the range of the observed values. Rows that
tie, or would but for rounding, share the target equally.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.dose_levels import Gps, Levels, Setting

__all__ = ["DoseMatches", "Gps", "Setting", "dose_pairs", "match_doses", "match_doses_grid"]

_NO_ROWS = np.empty(0, dtype=np.intp)


@dataclass(frozen=True, eq=False)
class DoseMatches:
    """How much each row is used at each level."""

    levels: FloatArray
    uses: sparse.csr_array  # levels by rows: the summed sampling weight of the targets served
    unmatched: IntArray  # at each level, the number of targets with no match


def match_doses(
    dose: FloatArray,
    gps: Gps,
    weights: FloatArray,
    span: tuple[float, float],
    setting: Setting,
) -> DoseMatches:
    """Match every row at each level in `span`. There is no level if δ is wider than the span."""
    return match_doses_grid(dose, gps, weights, span, [setting])[0]


def match_doses_grid(
    dose: FloatArray,
    gps: Gps,
    weights: FloatArray,
    span: tuple[float, float],
    settings: Sequence[Setting],
) -> list[DoseMatches]:
    """`match_doses` for several settings with one δ, which share the sorting of each level's targets."""
    (caliper,) = {setting.dose_caliper for setting in settings}
    levels = Levels(dose, gps, span, caliper, anonymous=weights.min() == weights.max())
    shape = len(levels.doses), len(dose)
    unmatched = np.full((len(settings), shape[0]), len(dose))
    sizes = np.zeros((len(settings), shape[0] + 1), dtype=np.intp)
    entries = [[(np.empty(0), _NO_ROWS)] for _ in settings]
    for level in levels:
        for k, setting in enumerate(settings):
            search, targets = level.search(setting)
            candidates, uses, unmatched[k, level.index] = search.uses(weights[targets])
            used = uses > 0
            entries[k].append((uses[used], level.candidates[candidates[used]]))
            sizes[k, level.index + 1] = np.count_nonzero(used)
    return [
        DoseMatches(levels.doses, sparse.csr_array((*_joined(parts), size.cumsum()), shape), missed)
        for parts, size, missed in zip(entries, sizes, unmatched, strict=True)
    ]


def dose_pairs(
    dose: FloatArray, gps: Gps, span: tuple[float, float], setting: Setting
) -> tuple[FloatArray, IntArray, IntArray, FloatArray]:
    """The level (a dose), target row, matched row and share of every match, sorted by the first three."""
    parts = [(np.empty(0), _NO_ROWS, _NO_ROWS, np.empty(0))]
    for level in Levels(dose, gps, span, setting.dose_caliper, anonymous=False):
        search, targets = level.search(setting)
        target, candidate, share = search.pairs(len(dose))
        target, match = np.arange(len(dose))[targets][target], level.candidates[candidate]
        order = np.lexsort((match, target))
        parts.append((np.full(len(order), level.dose), target[order], match[order], share[order]))
    at, target, match, share = _joined(parts)
    return at, target, match, share


def _joined(parts: Sequence[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
