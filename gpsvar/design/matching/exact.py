"""The cells of exact matching: rows that agree in some columns."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from gpsvar.data.columns import categorize, check_spelling
from gpsvar.data.errors import InputError, listed
from gpsvar.data.later_columns import complete_column
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import IntArray

type Exact = Hashable | Sequence[Hashable] | None


def exact_names(exact: Exact) -> list[Hashable]:
    """The option as a list of its own, which the caller can no longer change."""
    names = list(exact) if isinstance(exact, list | tuple | pd.Index) else [] if exact is None else [exact]
    for name in names:
        if not pd.api.types.is_scalar(name):
            raise InputError(
                f"exact= takes the name of a column or a list of names, not a {type(name).__name__}. "
                "Add the values to the data before fitting the treatment model."
            )
    return list(dict.fromkeys(names))


def read_cells(sample: Sample, names: Sequence[Hashable]) -> IntArray | None:
    """Each row's cell, numbered from 0 in the order of the columns' values. None if no column is named."""
    cells = None
    for given in names:
        name, column = complete_column(sample, given, "exact")
        if sample.roles.get(name) == "treatment":
            raise InputError(f"exact= cannot be the treatment, {name!r}. Name a column that was fixed before it.")
        levels = categorize(column)
        check_spelling(name, levels, "Clean them first.")
        codes = levels.codes.astype(np.intp)
        cells = codes if cells is None else np.unique(cells * len(levels.categories) + codes, return_inverse=True)[1]
    return cells


def exact_facts(names: Sequence[Hashable]) -> dict[str, str | None]:
    return {"Exact on": ", ".join(map(str, names)) or None}


def coarser_cells(names: Sequence[Hashable]) -> str:
    """The remedy for cells that are too small."""
    return f"Match exactly on fewer columns than {listed(names)}, or group their values, for example with pd.cut."
