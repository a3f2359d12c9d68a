"""The treatment as numbers: a dose, 1 and 0 for the treated and the controls, or the number of each row's arm."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpsvar.data.columns import as_binary, as_numbers, categorize, check_spelling
from gpsvar.data.errors import InputError, listed
from gpsvar.data.notes import Note, Severity
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.moments import more_than_two_values

MAX_ARMS = 20
TWO_ARMS = {1: "treated", 0: "control"}


class Treatment(NamedTuple):
    """A treatment as it is coded, with a note on any coding that is not self-evident."""

    values: FloatArray
    levels: Mapping[int, Any]  # the arms' names by number. A dose has none
    notes: tuple[str, ...] = ()


def read_treatment(name: str, values: Any, kinds: tuple[str, ...], treated: Any) -> Treatment:
    """Code a cleaned column as one of the `kinds` that the model takes: "binary", "arms" or "dose"."""
    kind = _kind_of(values, kinds, treated)
    if kind == "dose":
        return Treatment(_as_dose(name, values), {})
    if kind == "binary":
        return _as_two_arms(name, values, treated)
    if treated is not None:
        raise InputError(
            "treated= is for two arms with one score. Leave it out, and name an arm as focal= or reference=."
        )
    return _as_several_arms(name, values)


def _kind_of(values: Any, kinds: tuple[str, ...], treated: Any) -> str:
    """Given a choice, more than two numbers are a dose, and more than two levels are arms."""
    if len(kinds) == 1:
        return kinds[0]
    if treated is not None:
        return "binary"
    if "dose" in kinds and values.dtype.kind in "fiu" and more_than_two_values(values):
        return "dose"
    if "arms" in kinds and as_binary(values) is None and len(categorize(values).categories) > 2:
        return "arms"
    return "binary"


def _as_dose(name: str, values: Any) -> FloatArray:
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


def _as_two_arms(name: str, values: Any, treated: Any) -> Treatment:
    """1 for the treated and 0 for controls. Unless the values say which is which, `treated` must."""
    evident = as_binary(values)
    if evident is not None and treated is None and 0 < evident.mean() < 1:
        return Treatment(evident, TWO_ARMS)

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

    arms = values.codes if evident is None else evident  # "Yes" and "yes" are one arm
    a_treated_row = np.argmax(values.codes == chosen[0])
    is_treated = arms == arms[a_treated_row]
    note = Note(f"The treated are the rows where {name} is {listed([levels[chosen[0]]])}.", Severity.DESCRIPTION)
    return Treatment(is_treated.astype(float), TWO_ARMS, (note,))


def _as_several_arms(name: str, values: Any) -> Treatment:
    """Each row's arm, and the arms' names: in the order of any categories, and else sorted."""
    values = categorize(values)
    levels = values.categories.tolist()
    if not 2 <= len(levels) <= MAX_ARMS:
        remedy = "Check the rows kept." if len(levels) < 2 else "Merge some, or for a dose use GPSModel."
        raise InputError(
            f"A treatment may have from 2 to {MAX_ARMS} arms, but {name!r} has {len(levels):,}: "
            f"{listed(levels)}. {remedy}"
        )
    check_spelling(name, values, "Clean them first.")

    counts = np.bincount(values.codes)
    if counts.min() < 2:
        raise InputError(
            f"Each arm needs at least two rows, but {name!r} is {listed([levels[counts.argmin()]])} in only one. "
            "Drop that row, or merge its arm with another."
        )
    return Treatment(values.codes.astype(float), dict(enumerate(levels)))
