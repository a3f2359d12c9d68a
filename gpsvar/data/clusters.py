"""Clusters, and the strata within which a survey drew them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import categorize, check_not_rounded, clean
from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.data.notes import Note, Severity
from gpsvar.numerics.arrays import IntArray

FEW = 4  # clusters. Surveys number theirs from 1 in each stratum, and seldom pass this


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
    if len(levels) > FEW:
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
