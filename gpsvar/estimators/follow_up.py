"""How long a design's follow-up lasts, and the times at which risks are reported."""

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.data.follow_up import ROUND_OFF, FollowUp
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.doses import round_down, round_grid
from gpsvar.stages import Weighting

FEWEST = 5  # rows at risk in an arm, below which no risk is estimated
ENOUGH = 15  # the same for the default times (test_subgroups_with_short_follow_up_or_no_events)
MAX_TIMES = 500


class Exits:
    """The sorted times of the rows that a design uses, in each arm. A dose has one arm."""

    def __init__(self, design: Weighting, follow_up: FollowUp) -> None:
        arms, used = design.arms, design.weights > 0
        self.name = follow_up.time_name
        orders = [np.sort(follow_up.order[used & (arms == arm)]) for arm in range(arms.max() + 1)]
        self.times = [follow_up.times[order // 2] for order in orders]
        self._who = "each arm" if len(self.times) > 1 else "the design"

        count = min(map(len, self.times))
        if count < FEWEST:
            raise InputError(f"A risk needs {FEWEST} rows in {self._who}, and there are only {count}. Use more data.")
        self.events = int(np.count_nonzero(follow_up.event & used))
        if not self.events:
            raise InputError(f"No row in use has the event {follow_up.event_name!r}. Use more data.")

        self._uncensored = [_uncensored(order % 2 == 1) for order in orders]
        self._enough = int(np.clip(count // 3, FEWEST, ENOUGH))
        self._ends = np.array([self._end(arm) for arm in range(len(self.times))])
        self.end = float(self._ends.min())
        if not self.end or not max(times[-FEWEST] for times in self.times):
            raise InputError(
                f"{self.name!r} is 0 in nearly all of an arm, which leaves no follow-up. Check the column."
            )

    def _end(self, arm: int) -> float:
        """The last time at which a few rows are at risk, or enough would be but for their events.

        It is infinite for an arm that events empty.
        """
        times, uncensored = self.times[arm], self._uncensored[arm][1:]
        if len(self.times) == 1:
            return times[-FEWEST]
        too_few = uncensored * len(times) < self._enough - 1e-9
        return max(times[-FEWEST], times.min(where=too_few, initial=np.inf))

    @property
    def well_followed(self) -> float:
        """The time to which curves may run by default: that at which a small arm still has a third of its rows.

        An arm that events empty does not hold the others back.
        """
        last = np.array([times[-self._enough] for times in self.times])
        emptied = np.isinf(self._ends)
        end = last.min(where=~emptied, initial=last.max())
        return float(end or min(self.end, max(times[-FEWEST] for times in self.times)))

    def uncensored(self, times: FloatArray) -> FloatArray:
        """The chance of being followed to each time, in a column for each arm."""
        pairs = zip(self.times, self._uncensored, strict=True)
        return np.transpose([chances[np.searchsorted(own, times)] for own, chances in pairs])

    def at_risk(self, times: FloatArray) -> IntArray:
        """A row for each time, and a column for each arm."""
        return np.transpose([len(own) - np.searchsorted(own, times * (1 - ROUND_OFF)) for own in self.times])

    def check(self, option: str, time: float) -> None:
        """Refuse a time past the follow-up, which the caller gave as an `option`."""
        if time * (1 - ROUND_OFF) > self.end:
            raise InputError(
                f"{option}={time:g} is past the follow-up: a risk needs {FEWEST} rows at risk in {self._who}. The "
                f"latest time that works is {round_down(self.end):g}, in the units of {self.name!r}."
            )


def _uncensored(censored: BoolArray) -> FloatArray:
    """Kaplan and Meier's curve of censoring, at the start and after each exit in its order."""
    return np.r_[1, np.cumprod(1 - censored / np.arange(len(censored), 0, -1))]


def as_seen(follow_up: FollowUp, times: FloatArray) -> FloatArray:
    """Times that were asked for, with any that is one of the data's but for rounding made exactly that."""
    seen = follow_up.times.take(np.searchsorted(follow_up.times, times * (1 - ROUND_OFF)), mode="clip")
    return np.where(np.abs(seen - times) <= ROUND_OFF * times, seen, times)


def round_times(follow_up: FollowUp, end: float, most: int) -> FloatArray:
    """At most so many round times up to `end`, or the times seen if they are as few."""
    seen = follow_up.times[follow_up.times <= end]
    return seen[seen > 0] if len(seen) <= most else round_grid(0, end, most + 1)[1:]


def read_times(times: ArrayLike) -> FloatArray:
    """The caller's ``times=``, checked and in order."""
    values = np.atleast_1d(times)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not 1 <= len(values) <= MAX_TIMES:
        raise InputError(f"times must be from 1 to {MAX_TIMES} numbers, such as [1, 5, 10].")
    bad = values[~((values >= 0) & np.isfinite(values))]
    if bad.size:
        raise InputError(
            f"times cannot be negative or missing, or infinite, but has {listed(bad.tolist(), 3)}. Leave those out."
        )
    return np.unique(values).astype(float)
