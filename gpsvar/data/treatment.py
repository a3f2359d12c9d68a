"""The left side of a formula: a dose, a binary treatment or an outcome."""

from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import as_binary, as_numbers, categorize, check_spelling
from gpsvar.data.errors import InputError, listed
from gpsvar.data.notes import Note, Severity
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.imbalance import more_than_two_values

MAX_ARMS = 20


def as_dose(name: str, values: Any) -> FloatArray:
    if isinstance(values, pd.Categorical) and len(categorize(values).categories) == 2:
        dose = values.codes.astype(float)
    else:
        dose = as_numbers(name, values, "dose")
    if more_than_two_values(dose):
        return dose
    levels = categorize(values).categories
    if len(levels) == 1:
        raise InputError(f"A dose must vary, but {name!r} has only one value: {listed(levels)}. Check the rows kept.")
    raise InputError(
        f"A dose must have more than two values, but {name!r} has two: {listed(levels)}. "
        "For a binary treatment use PropensityModel, or cross_fit with a classifier."
    )


def as_treatment(name: str, values: Any, treated: Any) -> tuple[FloatArray, tuple[str, ...]]:
    """1 for the treated and 0 for controls, and a note on any coding that is not self-evident."""
    evident = as_binary(values)
    if evident is not None and treated is None and 0 < evident.mean() < 1:
        return evident, ()
    values = categorize(values)
    levels = values.categories.tolist()
    if len(levels) == 1 or (evident is not None and np.ptp(evident) == 0):
        raise InputError(
            f"The treatment must have two values, but {name!r} has only one: {listed(levels)}. "
            "The rows in use must include both the treated and controls."
        )
    if evident is None and len(levels) > 2:
        check_spelling(name, values, "Clean them first.")
        count = "three" if len(levels) == 3 else f"{len(levels):,}"
        raise InputError(
            f"The treatment must have two values, but {name!r} has {count}: {listed(levels)}. Keep two of them, "
            f"for example data[data[{name!r}].isin({levels[:2]!r})]. To compare them all use MultinomialModel, and for "
            "a dose GPSModel."
        )
    chosen = [i for i, level in enumerate(levels) if level == treated or str(level) == str(treated)]
    if treated is None or not chosen:
        problem = "it is not clear which is treated" if treated is None else f"treated={treated!r} is neither"
        raise InputError(
            f"{name!r} has the values {listed(levels)}, and {problem}. Pass treated={levels[0]!r} or "
            f"treated={levels[-1]!r}."
        )
    arms = values.codes if evident is None else evident
    arm = arms == arms[np.argmax(values.codes == chosen[0])]
    return arm.astype(float), (
        Note(f"The treated are the rows where {name} is {listed([levels[chosen[0]]])}.", Severity.DESCRIPTION),
    )


def as_arms(name: str, values: Any) -> tuple[FloatArray, dict[int, Any]]:
    """Each row's arm, and the arms' names: in the order of any categories, and else sorted."""
    values = categorize(values)
    levels, counts = values.categories.tolist(), np.bincount(values.codes)
    if not 2 <= len(levels) <= MAX_ARMS:
        remedy = "Check the rows kept." if len(levels) < 2 else "Merge some, or for a dose use GPSModel."
        raise InputError(
            f"A treatment may have from 2 to {MAX_ARMS} arms, but {name!r} has {len(levels):,}: "
            f"{listed(levels)}. {remedy}"
        )
    check_spelling(name, values, "Clean them first.")
    if counts.min() < 2:
        raise InputError(
            f"Each arm needs at least two rows, but {name!r} is {listed([levels[counts.argmin()]])} in only one. "
            "Drop that row, or merge its arm with another."
        )
    return values.codes.astype(float), dict(enumerate(levels))
