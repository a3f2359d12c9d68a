"""Outcomes whose numbers are codes, such as 1 and 2, or 1, 2 and 9 for no answer: their mean is no one's answer."""

import numpy as np

from gpsvar.data.errors import InputError, counted, listed
from gpsvar.data.formula import quote
from gpsvar.data.records import Outcome
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.imbalance import more_than_two_values

# 7, 8 and 9 stand for refused, not known and not asked. A wider field repeats the digit, or pads it with nines.
CODES = sorted({int(lead * width + last) for last in "789" for lead in (last, "9") for width in range(5)})
HIGHEST = 10  # of a short scale
APART = 3  # the least distance from a scale's end to its furthest code
ABRUPT = 25  # rows at a scale's end and beyond it, or a third of all. A count thins out before a gap, and has fewer


def check_not_two_codes(name: str, values: FloatArray) -> None:
    """Refuse two whole numbers such as 1 and 2: their mean is no risk, and nothing says which is the event."""
    low, high = values.min(), values.max()
    if low != high and low and high and not (low % 1 or high % 1) and not more_than_two_values(values):
        raise InputError(
            f"The outcome {name!r} has only the values {low:g} and {high:g}, which may be codes. Say which is the "
            f'event, as in I({quote(name)} == {low:g}) or I({quote(name)} == {high:g}), or pass family="gaussian" '
            "for their mean."
        )


def check_no_codes(outcome: Outcome) -> None:
    """Refuse to take the mean of an outcome that is a short scale with such codes."""
    values = outcome.values[outcome.observed]
    if outcome.family is not GAUSSIAN or not np.isin([-values.min(), values.max()], CODES).any():
        return
    levels, counts = np.unique(values, return_counts=True)
    if (codes := codes_among(levels, counts)).size:
        raise InputError(
            f"The outcome {outcome.name!r} has the values {listed(levels, 20)}, of which {listed(codes)} (in "
            f"{counted(np.isin(values, codes).sum())}) may stand for a missing answer. If so, make that a gap before "
            f"building the model, with .replace({codes.astype(int).tolist()}, np.nan). If all the values are real, "
            'pass family="gaussian", or for a count family="poisson".'
        )


def codes_among(levels: FloatArray, counts: IntArray) -> FloatArray:
    """Of some ascending values, those beside a scale 0, 1, … or 1, 2, …, if all are codes, of either sign."""
    first, none = np.searchsorted(levels, 0), levels[:0]
    if first == len(levels) or levels[first] not in (0, 1):
        return none
    on_scale = (levels >= 0) & (levels - levels[first] == np.arange(len(levels)) - first)
    end, codes = levels[on_scale][-1], levels[~on_scale]
    if on_scale.sum() < 2 or end > HIGHEST or not codes.size or not np.isin(np.abs(codes), CODES).all():
        return none
    if codes[0] < 0 or codes[-1] > HIGHEST:
        return codes
    abrupt = counts[levels >= end].sum() >= min(ABRUPT, counts.sum() / 3)
    return codes if abrupt and codes[-1] >= end + APART else none
