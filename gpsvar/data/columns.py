"""The columns of the caller's table: found, cleaned, checked and turned into numbers.

A cleaned column is one of floats, booleans, categories or dates, whatever dtype or library it came in. The rest of the
package meets no other kind.
"""

import datetime
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import pandas as pd
from pandas.io.stata import StataMissingValue

from gpsvar.data.errors import InputError, NoColumnError, counted, listed, suggestion
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray

type Table = Mapping[Hashable, Any]  # cleaned columns by name, all on the same rows

_NUMBER = re.compile(r"[<>≤≥=~]*[-+−($€£\s]*[.,]?\d[\d.,'\s]*(e[-+]?\d+)?[-)%$€£\s]*(?: [a-z/µ]+)?", re.IGNORECASE)
_DATE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?\b.*|\d\d?([-/.]\d\d?[-/.]|[- ]?[a-z]{3}[- ]?)(\d\d){1,2}\b.*", re.IGNORECASE
)
_YES_OR_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "1": 1.0, "no": 0.0, "n": 0.0, "false": 0.0, "0": 0.0}
_MISSING_CODE = re.compile(r"\.[a-z_]?", re.IGNORECASE)  # as Stata and SAS write them
FEW_LEVELS = 12  # so many numbers among a column's levels may still be labels
LONG = 2**53  # from here on, whole numbers that differ can be the same float


def snapshot(data: Any) -> pd.DataFrame:
    """A pandas copy of the caller's table, which their later edits cannot reach."""
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)  # pandas copies a column when it is written to
    if isinstance(data, Mapping):
        is_one_row = not any(np.ndim(values) for values in data.values())
        return pd.DataFrame([data] if is_one_row else data, copy=True)
    if hasattr(data, "get_columns"):  # polars, whose own to_pandas needs pyarrow
        return pd.DataFrame({column.name: _from_polars(column) for column in data.get_columns()})
    if hasattr(data, "to_pandas"):
        return data.to_pandas()
    raise InputError(f"The data must be a pandas or polars DataFrame, not a {type(data).__name__}.")


def _from_polars(column: Any) -> Any:
    """A polars column, in a form that pandas takes."""
    dtype = column.dtype
    if dtype.is_nested() or getattr(dtype, "time_zone", None):  # numpy has no place for either
        return pd.Series(column.to_list())
    if dtype.is_integer() and column.null_count():  # numpy would make floats of them
        return pd.array(column.to_list())
    kind = dtype.base_type().__name__
    if kind == "Enum":
        return pd.Categorical(column.to_numpy(), dtype.categories.to_list(), ordered=True)
    return pd.Categorical(column.to_numpy()) if kind == "Categorical" else column.to_numpy()


def find(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """One column, as the caller stored it."""
    if name not in frame.columns:
        hint = suggestion(name, frame.columns)
        separator = re.search(r"[;\t|]", str(frame.columns[0])) if frame.shape[1] == 1 else None
        if separator:
            hint = f"Their one column is {frame.columns[0][:60]!r}: read the file with sep={separator[0]!r}."
        raise NoColumnError(f"The data have no column {name!r}. {hint}")
    column = frame[name]
    if frame.columns.nlevels > 1:
        raise InputError("The data's columns have several levels of names. Flatten them to one first.")
    if column.ndim > 1:
        raise InputError(f"The data have {column.shape[1]} columns named {name!r}. Rename or drop the others.")
    return column


def aligned(frame: pd.DataFrame, values: Any, role: str) -> pd.Series:
    """One value for each row, from a column's name, a Series (aligned on its index) or an array."""
    if np.ndim(values) == 0:
        return find(frame, values)
    if not isinstance(values, pd.Series):
        if isinstance(values, list | tuple) and len(values) < len(frame) and set(values) <= set(frame.columns):
            raise InputError(f"{role} takes one column, not {listed(values)}. Combine them into one first.")
        if np.shape(values) not in ((len(frame),), (len(frame), 1)):
            raise InputError(f"{role} must have one value for each of {counted(len(frame))}, not {np.shape(values)}.")
        return pd.Series(np.ravel(values), name=role, copy=True)

    values = values.rename(role if values.name is None else values.name).copy()
    if values.index.equals(frame.index):
        return values
    if values.index.is_unique and frame.index.is_unique and values.index.nlevels == frame.index.nlevels:
        shared = values.index.isin(frame.index).sum()
        if shared == min(len(values), len(frame)):
            return values.reindex(frame.index)
    raise InputError(
        f"The index of {role} does not match the data's one to one, so it is ambiguous which value goes with which "
        "row. Give both the same unique index, or pass an array in the data's order."
    )


def clean(column: pd.Series) -> Any:
    """Floats, nullable booleans, a Categorical or dates; or nullable integers, for those too long to be floats.

    Blank text and Stata's missing values are missing.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = column.array.categories
        blank = _blank(column.name, levels)
        return column.array.set_categories(levels[~blank].infer_objects()) if blank.any() else column.array
    if column.dtype.kind in "iuf":
        return _clean_numbers(column)
    if column.dtype.kind in "mM":
        return column.array
    if column.dtype.kind == "b":
        return column.astype("boolean").array
    return _clean_objects(column)


def _clean_numbers(column: pd.Series) -> Any:
    values = column.to_numpy(dtype=float, na_value=np.nan)  # floats, so that no square overflows
    if column.dtype.kind == "f":
        return _decimals_of_float32(values) if column.dtype.itemsize == 4 else values
    if _has_long(values):
        return pd.array(column, dtype="UInt64" if column.dtype.kind == "u" else "Int64")
    return values


def _clean_objects(column: pd.Series) -> Any:
    """Text, or Python objects. Only the distinct values are looked at."""
    try:
        codes, uniques = pd.factorize(column)
    except TypeError:  # it cannot hash Stata's missing values either
        gaps = [isinstance(value, StataMissingValue) for value in column]
        if any(gaps):
            return clean(column.mask(gaps))
        raise InputError(f"{column.name!r} holds lists or the like. Each cell must hold one value.") from None

    levels = np.asarray(uniques, dtype=object)
    blank = _blank(column.name, levels)
    if blank.any():
        renumbered = np.where(blank, -1, np.cumsum(~blank) - 1)
        codes = np.append(renumbered, -1)[codes]  # the code of a gap is −1, and stays so
        levels = levels[~blank]
    return pd.api.extensions.take(_typed(levels), codes, allow_fill=True)


def _typed(objects: Any) -> Any:
    """Some distinct Python objects, as a cleaned column."""

    def are(*kinds: type) -> bool:
        return all(isinstance(value, kinds) for value in objects)

    if len(objects) and are(bool, np.bool):
        return pd.array(objects, dtype="boolean")
    if len(objects) and are(datetime.timedelta, np.timedelta64):
        return pd.to_timedelta(objects).array
    if are(Real, Decimal):
        floats = objects.astype(float)
        if not _has_long(floats) or not all(np.isfinite(floats)) or any(value != int(value) for value in objects):
            return floats
        if np.abs(floats).max() < 2**63:
            return pd.array([int(value) for value in objects], dtype="Int64")
        if any(isinstance(value, float) for value in objects):  # or else they are keys, which only text can hold
            return floats
    elif are(datetime.date, np.datetime64):
        zones = {getattr(value, "tzinfo", None) for value in objects}
        if len(zones) == 1 or None not in zones:
            return pd.to_datetime(objects, utc=len(zones) > 1).array
    return pd.Categorical([str(value) for value in objects])


def _blank(name: Hashable, levels: Any) -> BoolArray:
    """Which of a column's distinct values are blank text. Bytes are refused: they would pass for their repr."""
    raw = [level for level in levels if isinstance(level, bytes)]
    if raw:
        raise InputError(
            f"{name!r} holds bytes and not text, such as {listed(raw, 3)}. Give the file's encoding when you read it, "
            'as in pd.read_sas(path, encoding="latin-1"), or decode the column with .str.decode("latin-1").'
        )
    return np.array([isinstance(level, str) and not level.strip() for level in levels], dtype=bool)


def _decimals_of_float32(values: FloatArray) -> FloatArray:
    """The decimals that a float32 column stands for, if none has over six digits: its 0.3 is 0.30000001."""
    for part in (values[:100], values):  # the first rows usually settle it
        with np.errstate(all="ignore"):
            scale = 10 ** (5 - np.floor(np.log10(np.abs(part)))).clip(0, 22)
            decimals = np.round(part * scale) / scale
        if not np.array_equal(decimals.astype(np.float32), part, equal_nan=True):
            return values
    return decimals


def _has_long(values: FloatArray) -> bool:
    """Whether any value is so large that a float cannot hold every whole number near it."""
    return bool(np.fmax.reduce(values, initial=0) >= LONG or np.fmin.reduce(values, initial=0) <= -LONG)


class Cleaned(Mapping[Hashable, Any]):
    """A `Table` that keeps integer columns as they are stored, and makes floats of one only while it is in use.

    Thousands of one-byte flags would otherwise take eight times their memory.
    """

    def __init__(self, columns: dict[Hashable, Any]) -> None:
        self._columns = columns  # each is cleaned, or a Series of integers

    @classmethod
    def of(cls, frame: pd.DataFrame, names: Iterable[Hashable]) -> Self:
        """Some of a frame's columns, on all its rows."""
        stored = {name: find(frame, name) for name in names}
        return cls({name: column if column.dtype.kind in "iu" else clean(column) for name, column in stored.items()})

    def on(self, rows: IntArray) -> Cleaned:
        """The same columns on some of the rows, given in rising order."""

        def some(column: Any) -> Any:
            if not isinstance(column, pd.Series):
                return take(column, rows)
            return column.iloc[rows] if len(rows) < len(column) else column

        return Cleaned({name: some(column) for name, column in self._columns.items()})

    def __getitem__(self, name: Hashable) -> Any:
        column = self._columns[name]
        return unmasked(clean(column) if isinstance(column, pd.Series) else column)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def take(values: Any, rows: IntArray | BoolArray) -> Any:
    """Some rows of a cleaned column, by a mask or by rising positions."""
    if rows.dtype == bool or len(rows) < len(values):
        values = values[rows]
    return unmasked(values)


def unmasked(values: Any) -> Any:
    """Nullable booleans and integers that have no gaps as plain arrays, and any other cleaned column as it is."""
    is_nullable = isinstance(values, pd.arrays.BooleanArray | pd.arrays.IntegerArray)
    return values.to_numpy() if is_nullable and not values.isna().any() else values


def joined(first: Any, second: Any) -> Any:
    """One cleaned column after another, neither with gaps. Categories keep the order that the first gives them."""
    if isinstance(first, pd.Categorical) and isinstance(second, pd.Categorical):
        first = first.add_categories(second.categories.difference(first.categories, sort=False))
        second = second.set_categories(first.categories, ordered=first.ordered)
    mixed = first.dtype != second.dtype and {first.dtype.kind, second.dtype.kind} & set("iu")
    kind = object if mixed else None  # which keeps long keys whole
    both = pd.concat([pd.Series(first, dtype=kind), pd.Series(second, dtype=kind)], ignore_index=True)
    return unmasked(clean(both))


def categorize(values: Any) -> pd.Categorical:
    """The values as categories that all occur, with whole numbers written as such."""
    values = pd.Categorical(values)
    used = np.bincount(values.codes + 1, minlength=len(values.categories) + 1)[1:] > 0
    if not used.all():
        values = values.set_categories(values.categories[used])
    levels = values.categories
    if levels.dtype.kind == "f" and np.all(np.abs(levels) < LONG) and np.all(levels == levels.astype(int)):
        return values.rename_categories(levels.astype(int))
    return values


def as_binary(values: Any) -> FloatArray | None:
    """0 and 1 for a column of 0/1, booleans, yes/no or true/false, and otherwise None."""
    if isinstance(values, pd.Categorical):
        values = categorize(values)
        meaning = [_YES_OR_NO.get(str(level).strip().casefold()) for level in values.categories]
        return None if None in meaning else np.array(meaning, dtype=float)[values.codes]
    if values.dtype.kind in "bf" and np.all((values == 0) | (values == 1)):
        return np.asarray(values, dtype=float)
    return None


def as_numbers(name: Hashable, values: Any, role: str) -> FloatArray:
    """The values of something that must be numeric, or an error that says what they are instead."""
    remedy = f"The {role} must be numeric: convert the column, for example with pd.to_numeric."
    if isinstance(values, pd.Categorical):
        values = categorize(values)
        check_not_labelled(name, values, f"The {role} must be numeric.")
        if values.categories.dtype.kind not in "iuf":
            check_not_numbers(name, values, remedy)
        raise InputError(f"{name!r} holds text or categories: {listed(values.categories)}. {remedy}")
    if values.dtype.kind in "mM":
        raise InputError(
            f"{name!r} holds dates or durations, such as {values[0]}. The {role} must be a number: give it in a unit, "
            "such as (end - start).dt.days."
        )
    numbers = np.asarray(values, dtype=float)
    finite = np.isfinite(numbers)
    if not finite.all():
        count = np.count_nonzero(~finite.reshape(len(numbers), -1).all(axis=1))
        raise InputError(
            f"{name!r} is infinite or undefined in {counted(count)}, as the log of zero or less would be. "
            "Correct or drop those rows, or use another transformation."
        )
    return numbers


def check_not_rounded(name: Hashable, values: Any) -> None:
    """Refuse to group rows by floats so long that some keys may have merged before they came here."""
    if values.dtype.kind == "f" and _has_long(values[np.isfinite(values)]):
        raise InputError(
            f"Keys of over 15 digits cannot be held as floats, but {name!r} has floats as long as "
            f"{np.nanmax(np.abs(values)):.0f}, so some may have merged. pandas reads whole numbers so if they have a "
            f'gap. Read the column again, with dtype={{{name!r}: "Int64"}} or as text.'
        )


def check_not_numbers(name: Hashable, values: pd.Categorical, remedy: str) -> None:
    """Refuse text that is mostly numbers or dates, or has codes for gaps: each value would become a level."""
    levels = pd.Series(values.categories, dtype=object).astype(str).str.strip()
    codes = [level for level in levels if _MISSING_CODE.fullmatch(level)]
    if codes:
        raise InputError(
            f"{name!r} has {listed(codes)}, as Stata and SAS write a missing value. Read the file with "
            f"na_values={codes!r}, or replace them with NaN. {remedy}"
        )

    share = np.bincount(values.codes, minlength=len(levels)) / len(values)
    for pattern, what in ((_DATE, "dates"), (_NUMBER, "numbers")):
        fits = np.array([pattern.fullmatch(level) is not None for level in levels])
        mostly = fits.mean() > 0.5 or share[fits].sum() > 0.5  # of the levels, or of the rows
        if mostly and not _are_labels(levels[fits], levels[~fits]):
            blockers = levels[pd.to_numeric(levels, errors="coerce").isna()]
            raise InputError(
                f"{name!r} holds {what} as text, such as {listed(blockers if len(blockers) else levels, 3)}. {remedy}"
            )


def _are_labels(numbers: pd.Series, others: pd.Series) -> bool:
    """Whether levels that look like numbers are bands, such as "<65"; or a few, with the likes of "3+" or "2 kids"."""
    bands = [level[0] in "<>≤≥" for level in numbers]
    if len(numbers) + len(others) > FEW_LEVELS:
        return all(bands)
    have_units = all(level[-1].isalpha() for level in numbers)
    others_have_digits = any(re.search(r"\d", level) for level in others)
    return any(bands) or have_units or others_have_digits


def check_not_labelled(name: Hashable, values: pd.Categorical, remedy: str) -> None:
    """Refuse what read_stata makes of a number with value labels: ordered categories, most of them still numbers."""
    numbers = sum(isinstance(level, Real) for level in values.categories)
    if numbers > FEW_LEVELS and (values.ordered or numbers < len(values.categories)):
        raise InputError(
            f"{name!r} is a categorical with {numbers:,} numbers among its levels, as a number with value labels is "
            f"when it comes from Stata. For the numbers, use pd.read_stata(path, convert_categoricals=False). {remedy}"
        )


def check_spelling(name: Hashable, values: pd.Categorical, remedy: str) -> None:
    """Refuse levels that differ only in how they were typed."""
    words = (normalize("NFKC", str(level)).casefold().split() for level in values.categories)
    folded = pd.Index([" ".join(parts).removesuffix(".") for parts in words])
    if not folded.is_unique:
        raise InputError(
            f"{name!r} has levels that differ only by case, spacing, a final period or Unicode form: "
            f"{listed(values.categories[folded.duplicated(keep=False)])}. {remedy}"
        )


def check_not_negative(name: Hashable, values: FloatArray, role: str) -> None:
    if values.min() < 0:
        raise InputError(
            f"{role} cannot be negative, but {name!r} is in {counted(np.sum(values < 0))} "
            f"(down to {values.min():g}). Correct or drop those rows."
        )


def check_scores(name: Hashable, values: FloatArray) -> None:
    """Refuse scores that are not probabilities."""
    outside = values[(values < 0) | (values > 1)]
    if outside.size:
        raise InputError(
            f"Scores are probabilities from 0 to 1, but {name!r} is outside that in {counted(outside.size)}: "
            f"{listed(outside.tolist(), 3)}. Convert logits or percentages to probabilities."
        )
