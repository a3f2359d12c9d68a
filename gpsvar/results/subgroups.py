"""One value for each subgroup, where a subgroup that cannot be estimated does not stop the others."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.data.notes import Note, Severity, as_note
from gpsvar.numerics.progress import working
from gpsvar.report.merging import same_levels


@dataclass(frozen=True, eq=False)
class Subgroups[Value]:
    """With no `by`, there is one level, None, for everyone."""

    by: Hashable | None
    levels: list[Any]
    values: dict[Any, Value]  # by level
    failures: Mapping[Any, str] = field(default_factory=dict)  # why each of the other levels has no value

    @property
    def found(self) -> list[Value]:
        """The values, in the order of their levels."""
        return list(self.values.values())

    def map[Other](self, function: Callable[[Value], Other]) -> Subgroups[Other]:
        """The function of each value. It is an error only if it refuses them all."""
        values, failures = {}, dict(self.failures)
        with working("" if self.by is None else "Subgroups", len(self.values)) as step:
            for level, value in step.counting(self.values.items()):
                try:
                    values[level] = function(value)
                except InputError as error:
                    if self.by is None:
                        raise
                    failures[level] = str(error)
        if not values:
            level = next(iter(self.values))
            raise InputError(f"In the subgroup {self.by} = {level!r}: {failures[level]}")
        return Subgroups(self.by, self.levels, values, failures)

    def holding[Other](self, values: Sequence[Other]) -> Subgroups[Other]:
        """The same subgroups, with another value for each that has one."""
        return Subgroups(self.by, self.levels, dict(zip(self.values, values, strict=True)), self.failures)

    def stacked(self, frames: Sequence[Any]) -> Any:
        """A frame for each value, under a first index level for the subgroups if there are any."""
        return frames[0] if self.by is None else pd.concat(same_levels(frames), keys=list(self.values), names=[self.by])

    def joined(self, frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """The same for frames of one shape, with empty cells for the subgroups that failed."""
        if not self.failures:
            return self.stacked(frames)
        known = dict(zip(self.values, frames, strict=True))
        return pd.concat(
            [known.get(level, frames[0] * np.nan) for level in self.levels], keys=self.levels, names=[self.by]
        )

    def dealt(self, table: pd.DataFrame, labels: Sequence[Any]) -> pd.DataFrame:
        """A table that has every value's row for one label and then for the next, joined value by value."""
        count = len(self.values)
        return self.joined([table.iloc[k::count].set_axis(labels) for k in range(count)])

    def rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A frame with a row for each value, indexed by subgroup, with an empty row for each that failed."""
        return frame.set_axis(pd.Index(list(self.values))).reindex(pd.Index(self.levels, name=self.by))

    def merged(self, lists: Sequence[Sequence[str]] = ()) -> list[str]:
        """The failures, and a list of notes for each value. A note that is not true of them all names its own."""
        failed = [
            Note(f"There is no estimate. {why}", Severity.NO_ESTIMATE).within(
                self.by, level, f"There is no estimate where {self.by} is {level}. {why}"
            )
            for level, why in self.failures.items()
        ]
        return [*failed] + [
            note if all(note in other for other in lists) else as_note(note).within(self.by, level)
            for level, own in zip(self.values, lists, strict=False)
            for note in own
        ]


def in_common[Value](members: Sequence[Subgroups[Value]]) -> list[Subgroups[Value]]:
    """Each imputed data set's values, for the subgroups that have one in them all."""
    by, levels = members[0].by, list(dict.fromkeys(level for own in members for level in own.levels))
    failures = {}
    for level in levels:
        if lacking := [own for own in members if level not in own.values]:
            why = next((f" {own.failures[level]}" for own in lacking if level in own.failures), "")
            failures[level] = f"It has none in {len(lacking)} of the {len(members)} data sets.{why}"
    if len(failures) == len(levels):
        raise InputError(
            f"No subgroup of {by} has an estimate in every data set. Where {by} is {levels[0]}: {failures[levels[0]]}"
        )
    kept = [level for level in levels if level not in failures]
    return [Subgroups(by, levels, {level: own.values[level] for level in kept}, failures) for own in members]
