"""Which rows are used: one mask for missing values, then sampling weights and clusters."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.clusters import Clusters, read_clusters
from gpsvar.data.columns import aligned, as_numbers, check_not_negative, clean, take
from gpsvar.data.errors import InputError, counted, warn
from gpsvar.data.gaps import where
from gpsvar.numerics.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Loss:
    """Rows that are left out, and why."""

    reason: str
    rows: IntArray  # positions in the input
    column: Hashable | None = None  # its name follows the reason


@dataclass(frozen=True, eq=False)
class UsedRows:
    """The positions of the rows in use, and on them what was given beside the formula."""

    positions: IntArray
    weights: FloatArray
    clusters: Clusters
    extras: dict[str, FloatArray]
    notes: tuple[str, ...]
    losses: tuple[Loss, ...]


def used_rows(frame: pd.DataFrame, columns: Mapping[Hashable, Any], given: Mapping[str, Any], missing: str) -> UsedRows:
    """The rows that are complete in the cleaned `columns` and in what was `given` by role, and have weight."""
    series = {role: aligned(frame, values, role) for role, values in given.items()}
    cleaned = {role: clean(values) for role, values in series.items()}
    needed = chain(columns.items(), ((series[r].name, cleaned[r]) for r in given))
    losses = [Loss("missing", gaps, name) for name, values in needed if (gaps := np.flatnonzero(pd.isna(values))).size]
    rows, notes = _complete(losses, len(frame), missing)
    weights = np.ones(len(rows))
    if "sampling_weights" in given:
        name = series.pop("sampling_weights").name
        weights = as_numbers(name, take(cleaned["sampling_weights"], rows), "sampling weight")
        check_not_negative(name, weights, "Sampling weights")
        if not weights.any():
            raise InputError(f"Every sampling weight in {name!r} is zero, which leaves 0 rows. Check the column.")
        if not weights.all():
            note = f"Left out {counted(np.sum(weights == 0))} with a sampling weight ({name!r}) of zero."
            notes += (note if "survey_strata" in given else warn(note),)  # that is how a survey's domain is chosen
            losses.append(Loss("sampling weight of zero", rows[weights == 0]))
            rows, weights = rows[weights > 0], weights[weights > 0]
    clusters = read_clusters(series.pop("cluster", None), series.pop("survey_strata", None), rows)
    extras = {role: as_numbers(values.name, take(cleaned[role], rows), role) for role, values in series.items()}
    return UsedRows(rows, weights, clusters, extras, (*notes, *clusters.notes), tuple(losses))


def _complete(gaps: list[Loss], n: int, missing: str) -> tuple[IntArray, tuple[str, ...]]:
    if not gaps:
        return np.arange(n), ()
    counts, incomplete = {loss.column: len(loss.rows) for loss in gaps}, np.zeros(n, dtype=bool)
    incomplete[np.concatenate([loss.rows for loss in gaps])] = True
    problem = f"Values are missing in {counted(incomplete.sum())}: {where(counts)}."
    if incomplete.all():
        raise InputError(f"{problem} That leaves 0 rows: fill them, or use other columns.")
    if missing == "raise":
        raise InputError(f'{problem} Fill them, or pass missing="drop" to leave those rows out.')
    note = f"Left out {incomplete.sum():,} of {counted(len(incomplete))} with missing values: {where(counts)}."
    return np.flatnonzero(~incomplete), (warn(note),)
