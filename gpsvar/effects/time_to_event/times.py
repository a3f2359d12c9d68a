"""How long a design's follow-up lasts, and the times at which risks are reported."""

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.data.records import FollowUp
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.round_numbers import round_down, round_grid
from gpsvar.stages import Weighting

FEWEST = 5  # rows at risk in an arm, below which no risk is estimated
ENOUGH = 15  # the same for the default times
MAX_TIMES = 500


class Exits:
    """The sorted times of the rows that a design uses, in each arm. A dose has one arm."""

    def __init__(self, design: Weighting, follow_up: FollowUp) -> None:
        arms, used = design.arms, design.weights > 0
        self.name = follow_up.time_name
        self.times = [np.sort(follow_up.time[used & (arms == arm)]) for arm in range(arms.max() + 1)]
        self._who = "each arm" if len(self.times) > 1 else "the design"
        if (count := min(map(len, self.times))) < FEWEST:
            raise InputError(f"A risk needs {FEWEST} rows in {self._who}, and there are only {count}. Use more data.")
        self.events = int(np.count_nonzero(follow_up.event & used))
        if not self.events:
            raise InputError(f"No row in use has the event {follow_up.event_name!r}. Use more data.")
        self.end = self._last(FEWEST)
        if not self.end:
            raise InputError(
                f"{self.name!r} is 0 in nearly all of an arm, which leaves no follow-up. Check the column."
            )

    def _last(self, count: int) -> float:
        return min(float(times[-min(count, len(times))]) for times in self.times)

    @property
    def well_followed(self) -> float:
        """The time to which curves run by default: that at which a small arm still has a third of its rows."""
        return self._last(int(np.clip(min(map(len, self.times)) // 3, FEWEST, ENOUGH))) or self.end

    def at_risk(self, times: FloatArray) -> IntArray:
        """A row for each time, and a column for each arm."""
        return np.transpose([len(own) - np.searchsorted(own, times) for own in self.times])

    def check(self, option: str, time: float) -> None:
        if time > self.end:
            raise InputError(
                f"{option}={time:g} is past the follow-up: a risk needs {FEWEST} rows at risk in {self._who}. The "
                f"latest time that works is {round_down(self.end):g}, in the units of {self.name!r}."
            )


def round_times(follow_up: FollowUp, end: float, most: int) -> FloatArray:
    """At most so many round times up to `end`, or the times seen if they are as few."""
    seen = follow_up.times[follow_up.times <= end]
    return seen[seen > 0] if len(seen) <= most else round_grid(0, end, most + 1)[1:]


def read_times(times: ArrayLike) -> FloatArray:
    values = np.atleast_1d(times)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not 1 <= len(values) <= MAX_TIMES:
        raise InputError(f"times must be from 1 to {MAX_TIMES} numbers, such as [1, 5, 10].")
    if (bad := values[~(values >= 0)]).size:
        raise InputError(f"times cannot be negative or missing, but has {listed(bad.tolist(), 3)}. Leave those out.")
    return np.unique(values).astype(float)
