"""Which rows are used, with their sampling weights, clusters and survey strata.

A row is left out if it lacks a value that the model needs, or has a sampling weight of zero. In long data a
person's later rows go with it.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import (
    aligned,
    as_numbers,
    categorize,
    check_not_negative,
    check_not_rounded,
    clean,
    take,
)
from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.data.gaps import where
from gpsvar.data.notes import Note, Severity
from gpsvar.data.panel import Panel
from gpsvar.numerics.arrays import FloatArray, IntArray

# With no more clusters than this, the user is warned. Surveys number theirs from 1 in each stratum, and seldom pass it
# (test_clusters_without_their_strata_are_warned_of).
FEW_CLUSTERS = 4
SAMPLING_ROLES = ("sampling_weights", "cluster", "survey_strata")

AFTER_A_GAP = "after a gap"  # why the later rows of a person in long data are left out


@dataclass(frozen=True, eq=False)
class Loss:
    """Rows that are left out, and why."""

    reason: str
    rows: IntArray  # positions in the input
    column: Hashable | None = None  # its name follows the reason


@dataclass(frozen=True, eq=False)
class Clusters:
    """Codes from 0 in the order of the labels, so that they do not depend on the order of the rows."""

    codes: IntArray | None = None  # of each row in use
    strata: IntArray | None = None  # of each cluster in the survey, by its code, even one with no row in use
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class UsedRows:
    """The positions of the rows in use, and on them what was given beside the formula."""

    positions: IntArray
    weights: FloatArray
    clusters: Clusters
    extras: dict[str, FloatArray]
    notes: tuple[str, ...]
    losses: tuple[Loss, ...]


def used_rows(
    frame: pd.DataFrame, gaps: list[Loss], given: Mapping[str, Any], missing: str, panel: Panel | None = None
) -> UsedRows:
    """The rows that have none of the formula's `gaps`, nor any in what was `given` by role, and have weight."""
    series = {role: aligned(frame, values, role) for role, values in given.items()}
    cleaned = {role: clean(column) for role, column in series.items()}

    losses = gaps + gaps_in((series[role].name, cleaned[role]) for role in given)
    if panel is None:
        rows, notes = _rows_without_gaps(losses, len(frame), missing)
    else:
        for role in SAMPLING_ROLES:
            if role in given:
                panel.check_constant(role, series[role].name, cleaned[role])
        rows, notes, losses = _rows_before_gaps(losses, panel, missing)

    weights = np.ones(len(rows))
    if "sampling_weights" in given:
        name = series["sampling_weights"].name
        weights = _sampling_weights(name, take(cleaned["sampling_weights"], rows))
        weightless = weights == 0
        if weightless.any():
            note = f"Left out {counted(weightless.sum())} with a sampling weight ({name!r}) of zero."
            notes.append(note if "survey_strata" in given else warn(note))  # that is how a survey's domain is chosen
            losses.append(Loss("sampling weight of zero", rows[weightless]))
            rows, weights = rows[~weightless], weights[~weightless]

    if panel is None or "cluster" in given:
        clusters = read_clusters(series.get("cluster"), series.get("survey_strata"), rows)
    else:
        clusters = _people_as_clusters(frame[panel.id_name], panel, series.get("survey_strata"), rows)
    extras = {
        role: as_numbers(series[role].name, take(cleaned[role], rows), role)
        for role in given
        if role not in SAMPLING_ROLES
    }
    return UsedRows(rows, weights, clusters, extras, (*notes, *clusters.notes), tuple(losses))


def gaps_in(columns: Iterable[tuple[Hashable, Any]]) -> list[Loss]:
    """A loss for each column that has gaps."""
    losses = (Loss("missing", np.flatnonzero(pd.isna(values)), name) for name, values in columns)
    return [loss for loss in losses if loss.rows.size]


def _rows_without_gaps(gaps: list[Loss], n: int, missing: str) -> tuple[IntArray, list[str]]:
    """Their positions, and a note on the others."""
    if not gaps:
        return np.arange(n), []
    counts = {loss.column: len(loss.rows) for loss in gaps}
    incomplete = np.zeros(n, dtype=bool)
    incomplete[np.concatenate([loss.rows for loss in gaps])] = True

    problem = f"Values are missing in {counted(incomplete.sum())}: {where(counts)}."
    if incomplete.all():
        raise InputError(f"{problem} That leaves 0 rows: fill them, or use other columns.")
    if missing == "raise":
        raise InputError(f'{problem} Fill them, or pass missing="drop" to leave those rows out.')
    note = f"Left out {incomplete.sum():,} of {counted(len(incomplete))} with missing values: {where(counts)}."
    return np.flatnonzero(~incomplete), [warn(note)]


def _rows_before_gaps(gaps: list[Loss], panel: Panel, missing: str) -> tuple[IntArray, list[str], list[Loss]]:
    """The positions of each person's rows up to their first gap, a note, and the losses: that row, and those after."""
    if not gaps:
        return np.arange(len(panel.person)), [], []
    incomplete = np.zeros(len(panel.person), dtype=bool)
    incomplete[np.concatenate([loss.rows for loss in gaps])] = True
    ended = panel.ever(incomplete)
    is_later = panel.lag(ended)
    is_first_gap = ended & ~is_later

    losses = [replace(loss, rows=loss.rows[is_first_gap[loss.rows]]) for loss in gaps]
    counts = where({loss.column: len(loss.rows) for loss in losses if loss.rows.size})
    problem = f"Values are missing, as for {panel.describe(incomplete)}. The first gaps are {counts}."
    if ended.all():
        raise InputError(f"{problem} That leaves no one's first period: fill them, or use other columns.")
    if missing == "raise":
        raise InputError(f'{problem} Fill them, or pass missing="drop" to end follow-up at a gap.')

    note = (
        f"A gap ended the follow-up of {is_first_gap.sum():,} of {panel.n_people:,} people, "
        f"{np.sum(is_first_gap & (panel.period == 0)):,} of them in the first period, which left out "
        f"{counted(ended.sum())}. Those gaps are {counts}."
    )
    losses.append(Loss(AFTER_A_GAP, np.flatnonzero(is_later)))
    return np.flatnonzero(~ended), [warn(Note(note, Severity.CAUTION))], [loss for loss in losses if loss.rows.size]


def _people_as_clusters(ids: pd.Series, panel: Panel, strata: pd.Series | None, rows: IntArray) -> Clusters:
    """The copies of a person in a resample stay one cluster, so that no fold learns from another's."""
    if strata is not None:
        return _within_strata(ids, strata, rows)
    codes = panel.ids.factorize()[0][panel.person[rows]]
    if np.ptp(codes) == 0:
        only = panel.name_of(panel.person[rows[0]])
        raise InputError(f"Long data need at least two people, but all the rows in use are of {only}. Check id=.")
    return Clusters(codes)


def _sampling_weights(name: Hashable, values: Any) -> FloatArray:
    weights = as_numbers(name, values, "sampling weight")
    check_not_negative(name, weights, "Sampling weights")
    if not weights.any():
        raise InputError(f"Every sampling weight in {name!r} is zero, which leaves 0 rows. Check the column.")
    return weights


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
    """A cluster is a pair of a stratum and a label, as labels may repeat in each stratum. With none, it is a row."""
    stratum, labels = pd.Series(identifiers(strata)).factorize(sort=True)
    if cluster is None:
        unit = "row"
        within = np.arange(len(stratum))
    else:
        unit = "cluster"
        within = pd.Series(identifiers(cluster)).factorize(sort=True)[0]

    # The survey's clusters all count, even those with no row in use.
    width = within.max() + 1
    pairs = stratum.astype(np.int64) * width + within
    drawn = np.unique(pairs[(stratum >= 0) & (within >= 0)])
    stratum_of_cluster = drawn // width

    single = np.flatnonzero(np.bincount(stratum_of_cluster) == 1)
    lonely = np.intersect1d(single, stratum[rows])
    if lonely.size:
        raise InputError(
            f"A survey's errors need at least two {unit}s in each stratum, but {strata.name!r} has only one in "
            f"{listed(categorize(labels[lonely]).tolist())}. Merge each such stratum with a similar one, keeping their "
            f"{unit}s apart. If you filtered the data, pass them whole and give the other rows a sampling weight of 0."
        )
    note = (
        f"The survey drew {counted(len(drawn), unit)} within the strata {strata.name!r}. Robust errors follow that "
        "design, with no small-sample correction."
    )
    return Clusters(np.searchsorted(drawn, pairs[rows]), stratum_of_cluster, (note,))


def identifiers(column: pd.Series) -> Any:
    """A cleaned column whose values tell groups of rows apart."""
    values = clean(column)
    check_not_rounded(column.name, values)
    return values
