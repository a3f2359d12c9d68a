"""Gaps in covariates: where they are, what fills them, and the words for that."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import Table, clean, unmasked
from gpsvar.numerics.arrays import BoolArray

FILLING_NOTE = (
    'With missing="indicator" a gap in a number gets the median and a flag, and in a factor a level of its own. That '
    "assumes that a covariate confounds only where it was recorded. Otherwise those rows stay confounded by it."
)
CARRYING_NOTE = (
    "A value that is carried forward gets a flag, and before any is recorded it is the median or the commonest level. "
    "That assumes that treatment depends on a covariate only as it was last recorded."
)


def complete_rows(columns: Iterable[Any], n: int) -> BoolArray:
    """Which of `n` rows have a value in every one of some cleaned columns."""
    complete = np.ones(n, dtype=bool)
    for values in columns:
        complete &= ~np.asarray(pd.isna(values))
    return complete


def count_gaps(columns: Iterable[tuple[Hashable, Any]]) -> dict[Hashable, int]:
    """The number of gaps in each of the named columns that has any."""
    counts = {name: int(pd.isna(values).sum()) for name, values in columns}
    return {name: count for name, count in counts.items() if count}


def where(counts: Mapping[Hashable, int]) -> str:
    """Counts of gaps as they read in a message: 12 in 'age', 3 in 'sex'."""
    most_first = sorted(counts, key=counts.__getitem__, reverse=True)
    return ", ".join(f"{counts[name]:,} in {name!r}" for name in most_first)


def filling_notes(table: Table) -> tuple[str, ...]:
    """Where the gaps in a table are, and what filling them assumes."""
    counts = count_gaps(table.items())
    return (f"Gaps were filled: {where(counts)}.", FILLING_NOTE) if counts else ()


def carrying_notes(table: Table) -> tuple[str, ...]:
    """Where the gaps in a table of long data are, and what carrying values over them assumes."""
    counts = count_gaps(table.items())
    return (f"The last value was carried forward over gaps: {where(counts)}.", CARRYING_NOTE) if counts else ()


def typical(values: Any) -> Any:
    """The median; or the commonest value, for the likes of `smoker` in ``I(smoker * age)``."""
    column = pd.Series(values)
    if column.dtype.kind in "iu":  # too long for a float
        return column.dropna().sort_values().iloc[column.count() // 2]
    return column.median() if column.dtype.kind in "fmM" else column.mode().iloc[0]


def gap_level(levels: Collection[Any]) -> str:
    """The name of a factor's level for gaps. One that is taken gains an underscore."""
    level = "missing"
    while level in levels:
        level += "_"
    return level


def filled(values: Any, fill: Any) -> Any:
    """A cleaned column with no gaps left. In new data it may have no value at all, or none like `fill`."""
    column = pd.Series([fill] * len(values) if pd.isna(values).all() else values)
    if isinstance(column.dtype, pd.CategoricalDtype) and fill not in column.cat.categories:
        column = column.cat.add_categories([fill])
    return unmasked(clean(column.fillna(fill)))
