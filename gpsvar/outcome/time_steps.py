"""Follow-up in steps of time, and the risks that hazards give over them.

A matrix has a row for each point or each step, and a column for each of some rows of the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpsvar.data.follow_up import FollowUp
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks, stored
from gpsvar.outcome.cox import CERTAIN

# Of follow-up. Within each, the weights for censoring and the risk sets are taken to be constant
# (test_influence_on_a_trend_is_the_derivative_in_the_sampling_weights).
BINS = 16


def bin_edges(follow_up: FollowUp) -> FloatArray:
    """The times seen if they are few. Else quantiles, closest at the ends, so a risk set changes little in a bin."""
    if len(follow_up.times) <= 2 * BINS:
        return follow_up.times
    shares = np.sin(np.linspace(0, np.pi / 2, BINS + 1)[1:]) ** 2
    return np.unique(np.quantile(follow_up.time, shares, method="inverted_cdf"))


class Curves(NamedTuple):
    survival: FloatArray  # at each point, free of every event
    risk: FloatArray  # at each point, of the event that counts, times its payoff
    spared: FloatArray  # survival after each step's events of that kind


class TimeSteps:
    """The bins of follow-up, and then for each time that is asked for, a step to it from the last edge before it.

    So the answer at one time does not depend on the others. Point 0 is the start, and point s + 1 ends step s.
    """

    def __init__(self, edges: FloatArray, question: RiskTimes, follow_up: FollowUp) -> None:
        count, times = len(edges), question.times
        self.points: FloatArray = np.r_[-1, edges, times]
        self.bins = slice(count)  # among the steps
        self.asked = slice(1 + count, None)  # among the points
        self.starts = np.r_[np.arange(count), np.searchsorted(edges, times)]  # the point at which each step starts
        self.in_bin = np.minimum(self.starts, count - 1)
        self._earlier = 1.0 * (np.arange(count) < self.starts[:, None])  # the bins before each step
        self.to_time = np.hstack([self._earlier[count:], np.eye(len(times))])  # the steps that lead to each time

        # The mean payoff of each step's events.
        events = np.sort(follow_up.time[follow_up.event])
        events_so_far = events.searchsorted(self.points[:, None], side="right")
        payoffs_so_far = np.r_[0, question.payoff(events).cumsum()][events_so_far]
        self.payoffs = self.change(payoffs_so_far) / np.maximum(self.change(events_so_far), 1)

        # Whether a step's events of all causes are at one time.
        exits = np.unique(follow_up.time[~follow_up.censored])
        self._tied = self.change(exits.searchsorted(self.points[:, None], side="right")) == 1

    def change(self, at_points: FloatArray) -> FloatArray:
        """Over each step."""
        return at_points[1:] - at_points[self.starts]

    def running(self, in_steps: FloatArray) -> FloatArray:
        """The total up to the end of each step."""
        return self._earlier @ in_steps[self.bins] + in_steps

    def total(self, in_steps: FloatArray) -> FloatArray:
        """The total up to each time."""
        return self._earlier[self.bins.stop :] @ in_steps[self.bins] + in_steps[self.bins.stop :]

    def curves(self, event: FloatArray, competing: FloatArray | None = None) -> Curves:
        """From the cumulative hazards at the points."""
        total = event if competing is None else event + competing
        survival = np.exp(-np.minimum(total, CERTAIN))
        falls, spared = -self.change(survival), survival[1:]
        if competing is not None:
            # The causes share a step's exits by their hazards. But where those are all at one time, events come first.
            own = self.change(event)
            spared = np.where(self._tied, survival[self.starts] * np.exp(-own), spared)
            falls = np.where(self._tied, survival[self.starts] - spared, falls * own / (self.change(total) + 1e-300))
        risk = np.vstack([np.zeros(total.shape[1]), self.running(falls * self.payoffs)])
        return Curves(survival, risk, spared)


# What is asked of a time to an event.


@dataclass(frozen=True, eq=False)
class RiskTimes:
    """The risk by each of some times."""

    times: FloatArray

    def payoff(self, event_times: FloatArray) -> FloatArray:
        """What an event at each of these times adds, if it comes soon enough to count."""
        return np.ones(len(event_times))


class TimeLost(RiskTimes):
    """The share of the time up to one horizon that is lost to the event: a risk in which early events count most."""

    def payoff(self, event_times: FloatArray) -> FloatArray:
        (horizon,) = self.times
        return (1 - event_times / horizon).clip(0)


# Matrices with a column for each time, which may be too large to store.


MOST_STORED = 4e6  # cells of a matrix for several times
STRIP = 2048  # rows whose temporaries, with a value for each time, stay in cache


def computed_together(n: int, strip: Callable[[slice], Sequence[FloatArray]]) -> list[RowBlocks]:
    """Matrices of n rows, from a function that gives some rows of them all at once, each transposed."""
    edges = np.cumsum([0, *map(len, strip(slice(0, 1)))]).tolist()

    def by_strips(rows: slice) -> FloatArray:
        first, last, _ = rows.indices(n)
        columns = np.empty((edges[-1], last - first))
        for start in range(first, last, STRIP):
            stop = min(start + STRIP, last)
            np.concatenate(strip(slice(start, stop)), out=columns[:, start - first : stop - first])
        return columns.T

    whole: RowBlocks = Computed(n, edges[-1], by_strips)
    if edges[1] == 1 or n * edges[-1] <= MOST_STORED:
        whole = stored(whole)

    def part(start: int, stop: int) -> RowBlocks:
        return Computed(n, stop - start, lambda rows: whole[rows][:, start:stop])

    return [part(start, stop) for start, stop in pairwise(edges)]
