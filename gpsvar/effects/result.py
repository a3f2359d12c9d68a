"""What the results for a binary treatment and for a dose have in common."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.data.records import Outcome, Weighting
from gpsvar.report.summary import Reported

Kind = TypeVar("Kind", bound=Weighting)


@dataclass(frozen=True, eq=False)
class Part(Generic[Kind]):
    """A design and the outcome on its rows: for everyone, or for one subgroup."""

    level: Any
    design: Kind
    outcome: Outcome
    # The design's name and what a reader must know of it. Finding that out takes time, so it waits for a summary.
    account: Callable[[], tuple[str, Sequence[str]]]


@contextmanager
def subgroup(by: Hashable | None, level: Any) -> Iterator[None]:
    """Name the subgroup in any error raised within."""
    try:
        yield
    except InputError as error:
        if by is None:
            raise
        raise InputError(f"In the subgroup {by} = {level!r}: {error}") from error


def by_subgroup(by: Hashable | None, levels: Sequence[Any], frames: Sequence[Any]) -> Any:
    """The frames, under a first index level for the subgroups if there are any."""
    return frames[0] if by is None else pd.concat(frames, keys=list(levels), names=[by])


class Result(Reported, Generic[Kind]):
    """Estimates for everyone, or for each subgroup."""

    def __init__(self, parts: Sequence[Part[Kind]], by: Hashable | None) -> None:
        self._parts, self._by = parts, by
        self._outcome, self._treatment = parts[0].outcome, parts[0].design.sample.name
        self._family = self._outcome.family
        for part in parts:
            if part.design.sample.n_clusters == 1:
                with subgroup(by, part.level):
                    raise InputError(
                        "Clustered errors need at least two clusters, and these rows have 1. "
                        "Merge subgroups, widen the range, or cluster on smaller units."
                    )

    def _joined(self, frames: Sequence[Any]) -> Any:
        return by_subgroup(self._by, [part.level for part in self._parts], frames)

    def _check_subgroups(self) -> None:
        if len(self._parts) < 2:
            raise InputError("test_interaction compares subgroups, and there is only one. Pass by= a column.")

    def _overview(self, own_notes: Sequence[Sequence[str]]) -> tuple[dict[str, Any], list[str]]:
        """The facts and notes of a summary. A note that is not true of every subgroup names its own."""
        names, accounts = zip(*(part.account() for part in self._parts), strict=True)
        lists = [[*own, *account, *self._outcome.notes] for own, account in zip(own_notes, accounts, strict=True)]
        notes = [
            note if all(note in other for other in lists) else f"Where {self._by} is {part.level}: {note}"
            for part, own in zip(self._parts, lists, strict=True)
            for note in own
        ]
        samples = [part.design.sample for part in self._parts]
        clusters = {code for s in samples if s.clusters is not None for code in pd.unique(s.clusters)}
        adjusted = self._outcome.covariates is not None
        facts = {
            "Design": names[0],
            "Estimator": "doubly robust: the design and an outcome model" if adjusted else "the design alone",
            "Family": self._family.name + (", in events per unit of person-time" if self._outcome.is_rate else ""),
            "Rows": sum(map(len, samples)),
            "Clusters": len(clusters) or None,
        }
        return facts, notes
