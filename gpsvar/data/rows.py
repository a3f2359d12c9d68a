"""Which rows are used: one mask for missing values, then sampling weights and clusters."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import aligned, as_numbers, categorize, check_not_negative, check_not_rounded, clean, take
from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.data.gaps import where
from gpsvar.data.notes import Note, Severity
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


FEW_CLUSTERS = 4  # clusters. Surveys number theirs from 1 in each stratum, and seldom pass this


@dataclass(frozen=True, eq=False)
class Clusters:
    """Codes from 0 in the order of the labels, so that they do not depend on the order of the rows."""

    codes: IntArray | None = None  # of each row in use
    strata: IntArray | None = None  # of each cluster in the survey, by its code, even one with no row in use
    notes: tuple[str, ...] = ()


def identifiers(column: pd.Series) -> Any:
    """A cleaned column whose values tell groups of rows apart."""
    check_not_rounded(column.name, values := clean(column))
    return values


def read_clusters(cluster: pd.Series | None, strata: pd.Series | None, rows: IntArray) -> Clusters:
    """From columns of the whole frame, which have no gaps in the `rows` in use."""
    if strata is not None:
        return _within_strata(cluster, strata, rows)
    return Clusters() if cluster is None else _unstratified(cluster.name, identifiers(cluster)[rows])


def _unstratified(name: Hashable, values: Any) -> Clusters:
    codes, levels = pd.Series(values).factorize(sort=True)
    if len(levels) < 2:
        raise InputError(
            f"Clustered errors need at least two clusters, but {name!r} has 1: {listed(levels)}. "
            "Name another column, or leave out cluster=."
        )
    if len(levels) > FEW_CLUSTERS:
        return Clusters(codes)
    note = Note(
        f"{name!r} has only {len(levels)} clusters, so a standard error may be far too small or too large. If they are "
        "numbered within the strata of a survey, as in NHANES, name the strata with survey_strata=.",
        Severity.CAUTION,
    )
    return Clusters(codes, notes=(warn(note),))


def _within_strata(cluster: pd.Series | None, strata: pd.Series, rows: IntArray) -> Clusters:
    stratum, labels = pd.Series(identifiers(strata)).factorize(sort=True)
    own = np.arange(len(stratum)) if cluster is None else pd.Series(identifiers(cluster)).factorize(sort=True)[0]
    placed, width = (stratum >= 0) & (own >= 0), own.max() + 1
    keys = stratum.astype(np.int64) * width + own
    known = np.unique(keys[placed])
    sizes, unit = np.bincount(known // width), "row" if cluster is None else "cluster"
    if (lonely := np.intersect1d(np.flatnonzero(sizes == 1), stratum[rows])).size:
        raise InputError(
            f"A survey's errors need at least two {unit}s in each stratum, but {strata.name!r} has only one in "
            f"{listed(categorize(labels[lonely]).tolist())}. Merge each such stratum with a similar one, keeping their "
            f"{unit}s apart. If you filtered the data, pass them whole and give the other rows a sampling weight of 0."
        )
    note = (
        f"The survey drew {counted(len(known), unit)} within the strata {strata.name!r}. Robust errors follow that "
        "design, with no small-sample correction."
    )
    return Clusters(np.searchsorted(known, keys[rows]), known // width, (note,))
