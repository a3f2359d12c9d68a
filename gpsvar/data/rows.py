"""Which rows are used: one mask for missing values, then sampling weights and clusters."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import aligned, as_numbers, check_not_negative, clean, take
from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.numerics.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class UsedRows:
    """The positions of the rows in use, and on them what was given beside the formula."""

    positions: IntArray
    weights: FloatArray
    clusters: IntArray | None
    extras: dict[str, FloatArray]
    notes: tuple[str, ...]


def used_rows(frame: pd.DataFrame, columns: Mapping[Hashable, Any], given: Mapping[str, Any], missing: str) -> UsedRows:
    """The rows that are complete in the cleaned `columns` and in what was `given` by role, and have weight."""
    series = {role: aligned(frame, values, role) for role, values in given.items()}
    # Identifiers stay whole numbers: as floats, long ones would merge.
    cleaned = {r: s.array if r == "cluster" and s.dtype.kind in "iu" else clean(s) for r, s in series.items()}
    rows, notes = _complete([*columns.items(), *((series[r].name, cleaned[r]) for r in given)], missing)
    weights = np.ones(len(rows))
    if "sampling_weights" in given:
        name = series["sampling_weights"].name
        weights = as_numbers(name, take(cleaned.pop("sampling_weights"), rows), "sampling weight")
        check_not_negative(name, weights, "Sampling weights")
        if not weights.any():
            raise InputError(f"Every sampling weight in {name!r} is zero, which leaves 0 rows. Check the column.")
        if not weights.all():
            notes += (warn(f"Left out {counted(np.sum(weights == 0))} with a sampling weight ({name!r}) of zero."),)
            rows, weights = rows[weights > 0], weights[weights > 0]
    clusters = cluster_codes(series["cluster"].name, cleaned.pop("cluster")[rows]) if "cluster" in given else None
    extras = {role: as_numbers(series[role].name, take(values, rows), role) for role, values in cleaned.items()}
    return UsedRows(rows, weights, clusters, extras, notes)


def cluster_codes(name: Hashable, values: Any) -> IntArray:
    """Codes from 0 in the order of the labels, so that they do not depend on the order of the rows."""
    codes, levels = pd.Series(values).factorize(sort=True)
    if len(levels) < 2:
        raise InputError(
            f"Clustered errors need at least two clusters, but {name!r} has 1: {listed(levels)}. "
            "Name another column, or leave out cluster=."
        )
    return codes


def _complete(columns: list[tuple[Hashable, Any]], missing: str) -> tuple[IntArray, tuple[str, ...]]:
    incomplete, counts = np.zeros(len(columns[0][1]), dtype=bool), {}
    for name, values in columns:
        gaps = pd.isna(values)
        if gaps.any():
            incomplete |= gaps
            counts[name] = int(gaps.sum())
    if not counts:
        return np.arange(len(incomplete)), ()
    where = ", ".join(f"{count:,} in {name!r}" for name, count in sorted(counts.items(), key=lambda c: -c[1]))
    problem = f"Values are missing in {counted(incomplete.sum())}: {where}."
    if incomplete.all():
        raise InputError(f"{problem} That leaves 0 rows: fill them, or use other columns.")
    if missing == "raise":
        raise InputError(f'{problem} Fill them, or pass missing="drop" to leave those rows out.')
    note = f"Left out {incomplete.sum():,} of {counted(len(incomplete))} with missing values: {where}."
    return np.flatnonzero(~incomplete), (warn(note),)
