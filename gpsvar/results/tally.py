"""The events and rows behind an estimate, counted without weights."""

from dataclasses import dataclass

import numpy as np

from gpsvar.data.errors import counted
from gpsvar.data.labels import Labels
from gpsvar.data.outcome import Outcome
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import LOGIT
from gpsvar.stages import Weighting


def count(design: Weighting, outcome: Outcome) -> FloatArray:
    """The events, the rows, and the person-time or trials, among the rows in use that have an outcome.

    It has a row for each arm, in the order of the tables. A dose has one.
    """
    events, follow_up, levels = outcome.values * outcome.person_time, outcome.follow_up, list(design.sample.levels)
    if follow_up is not None:
        events = follow_up.event & (follow_up.time <= (np.inf if follow_up.horizon is None else follow_up.horizon))
    used = outcome.observed & ((design.weights if levels else design.target) > 0)
    totals = [np.bincount(design.arms, used * x) for x in (events, 1.0, outcome.person_time)]
    return np.transpose(totals)[levels or [0]]


@dataclass(frozen=True)
class Tally:
    """Words for the counts of one outcome."""

    has_events: bool
    unit: str | None  # the name of any person-time or trials

    @classmethod
    def of(cls, outcome: Outcome) -> Tally:
        """An amount or a proportion has no events to count."""
        unit, events = outcome.time_name or outcome.trials_name, outcome.values * outcome.person_time
        whole = np.allclose(events, events.round()) and (unit is not None or outcome.family is LOGIT)
        return cls(True, unit) if whole or outcome.follow_up is not None else cls(False, None)

    def heading(self, words: Labels) -> str:
        return f"events/{words.of(self.unit) if self.unit else 'rows'}" if self.has_events else "rows"

    def cell(self, counts: FloatArray) -> str:
        events, rows, size = counts
        return f"{events:,.0f}/{size:,.0f}" if self.has_events else f"{rows:,.0f}"

    def words(self, counts: FloatArray) -> str:
        events, rows, size = counts
        text = counted(round(rows)) + (f" with {size:,.0f} {self.unit}" if self.unit else "")
        return f"{counted(round(events), 'event')} in {text}" if self.has_events else text
