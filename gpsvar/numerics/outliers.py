"""Wild values: a few that a wide gap parts from all the others, as a code of 999 is."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray

FEW = 0.02  # of the rows at most, or just one
# Rows at one end. More are a group, which may have a size or a dose-response of its own
# (test_a_separate_group_of_high_doses_has_its_own_slope).
LONE = 3
FEWEST_ROWS = 10  # with fewer, wide gaps are ordinary (test_a_handful_of_normal_values_has_no_wild_one)
TAIL = 20  # values whose spacing tells how long a tail is
# A Pareto tail has so wide a gap at its end in one sample of fifty (test_a_long_tail_of_costs_is_not_wild).
SPACINGS = 4


def tame_range(x: FloatArray, most: float = np.inf) -> tuple[float, float]:
    """The lowest and the highest value that is not wild.

    Values at one end are wild if they are few, and no more than `most`, and the gap to the rest is wider than the
    rest's whole range, and than the rest's own tail would lead one to expect. A rare flag leaves the rest no range.
    """
    count = int(np.clip(FEW * len(x), 1, most)) if len(x) >= FEWEST_ROWS else 0
    low, high = float(x.min()), float(x.max())

    third = (high - low) / 3
    if min(np.count_nonzero(x < low + third), np.count_nonzero(x > high - third)) > count:
        return low, high  # no gap at either end can then be wide enough, which saves a sort
    ordered = np.sort(x)
    return -_last_tame(-ordered[::-1], count), _last_tame(ordered, count)


def _last_tame(ordered: FloatArray, count: int) -> float:
    """The highest of some ascending values that is not wild, if at most `count` can be."""
    first = len(ordered) - 1 - count
    median = ordered[(len(ordered) - 1) // 2]
    tail_size = min(TAIL, len(ordered) // 5)

    # For each value that could be the last: the range of the rest, and the gap to the next.
    span = ordered[first:-1] - ordered[count]
    gap = np.diff(ordered[first:])
    for last in first + np.flatnonzero((span > 0) & (gap > (1 + 1e-9) * span)):
        tail = ordered[max(last - tail_size, 0) : last + 2] - median
        logs = np.log(tail[tail > 0])
        # The mean excess of the logs over the least is Hill's (1975) estimate of the mean of their last spacing.
        if len(logs) < 3 or logs[-1] - logs[-2] > SPACINGS * np.mean(logs[1:-1] - logs[0]):
            return float(ordered[last])
    return float(ordered[-1])
