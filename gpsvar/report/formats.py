"""Numbers as a paper prints them: alone, in a column of estimates, and in a table of characteristics."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpsvar.numerics.arrays import FloatArray

type Format = Callable[[float], str]
LIMITS = ["estimate", "ci_lower", "ci_upper"]
COLUMNS = ["estimate", "std_err", "ci_lower", "ci_upper", "pvalue"]  # of every result
MOST_DECIMALS, HUGE = 9, 1e12  # beyond these, a column is in scientific notation throughout
NOISE = 1e-5  # of an interval's last decimal place, below which a value is taken for a zero with a rounding error
MOST_NAMED = 100  # in a list that is printed whole
FIRST_NAMED = 20  # of a longer one


def number(value: Any) -> str:
    """A value that stands alone: four decimals, or four digits where those would hide it."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def capital(text: str) -> str:
    """With its first letter raised, and users' names left as they are."""
    return text[:1].upper() + text[1:]


def p_value(p: float) -> str:
    """For a table."""
    if np.isnan(p):
        return ""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def p_equals(p: float) -> str:
    """For a sentence."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def confidence(alpha: float) -> str:
    """Such as "95%"."""
    return f"{100 * (1 - alpha):g}%"


def abridged(names: Iterable[Any]) -> list[str]:
    """All the names; or of very many, such as thousands of flags, the first few and a count of the others."""
    own = list(map(str, names))
    if len(own) <= MOST_NAMED:
        return own
    return [*own[:FIRST_NAMED], f"{len(own) - FIRST_NAMED:,} others"]


def format_for(values: Iterable[float], errors: Iterable[float] = ()) -> Format:
    """One format for all the values.

    A typical one gets three digits, a smaller one shows if three more decimals are enough, and each of the standard
    `errors` that go with them would get two.
    """
    sizes, errors = _sizes(values), _sizes(errors)
    if not sizes.size:
        return _fixed(0)

    typical = _decimals(np.quantile(sizes, 0.5, method="higher"), 3)
    most = max(typical, min(typical + 3, MOST_DECIMALS))
    decimals = int(np.clip(_decimals(sizes.min(), 1), typical, most))
    # An error that is only rounding, as of a dose against itself, asks for nothing.
    errors = errors[errors > 1e-10 * np.median(sizes)]
    if errors.size:
        decimals = max(decimals, _decimals(errors.min(), 2))

    if decimals > MOST_DECIMALS or np.median(sizes) > HUGE:
        return lambda value: "" if np.isnan(value) else f"{value:.3e}"
    return _fixed(decimals)


def interval_format(rows: Iterable[Iterable[float]], null: float) -> Format:
    """One format for rows of an estimate and its two limits.

    It gives the narrowest interval's width two digits, and a ratio, whose `null` is 1, at least two decimals. No limit
    is rounded to the null if one more decimal shows its side. A difference that would round to 0 gets one digit.
    """
    table = np.array([[*row] for row in rows], dtype=float).reshape(-1, 3)
    with np.errstate(invalid="ignore"):
        widths = table[:, 2] - table[:, 1]
    widths = _sizes(widths)
    decimals = _decimals(widths.min(), 2) if widths.size else 2
    if null == 1:
        decimals = max(decimals, 2)
    if decimals > MOST_DECIMALS:
        return format_for(table.ravel())

    limits = table[:, 1:]
    if np.any((limits.round(decimals) == null) & (limits != null)):
        decimals += 1
    show = _fixed(decimals)
    least = 10.0**-decimals

    def text(value: float) -> str:
        if not 0 < abs(value) < least / 2:
            return show(value)
        if null == 1:
            return f"<{show(least)}"
        noise = abs(value) < NOISE * least
        return show(value) if noise else np.format_float_positional(value, 1, fractional=False)

    return text


def interval_column(rows: FloatArray, null: float, alpha: float) -> dict[str, list[str]]:
    """Under a heading, a cell such as "0.77 (0.64 to 0.91)" for each row of an estimate and its two limits."""
    show = interval_format(rows, null)
    cells = ["no estimate" if np.isnan(row[1:]).all() else "{} ({} to {})".format(*map(show, row)) for row in rows]
    return {f"Estimate ({confidence(alpha)} CI)": [cell.strip() for cell in cells]}


def _sizes(values: Iterable[float]) -> FloatArray:
    """The absolute values that are finite and not zero."""
    sizes = np.abs(np.fromiter(values, float))
    return sizes[np.isfinite(sizes) & (sizes > 0)]


def _decimals(size: float, digits: int) -> int:
    """The decimals that show so many significant digits of a number of this size."""
    return max(digits - 1 - int(np.floor(np.log10(size))), 0)


def _fixed(decimals: int) -> Format:
    def text(value: float) -> str:
        if np.isnan(value):
            return ""
        if HUGE * 1e3 < abs(value) < np.inf:
            return f"{'>' if value > 0 else '<-'}{HUGE * 1e3:,.0f}"
        return f"{value:z,.{decimals}f}"

    return text


def decimals_for(spread: float) -> int:
    """Enough to show a thirtieth of a variable's spread."""
    return max(int(np.ceil(np.log10(30 / spread))), 0) if spread > 0 else 2


def figure(value: float, decimals: int) -> str:
    """A year has no comma, and a missing value is blank."""
    return "" if np.isnan(value) else f"{value:z{',' if abs(value) >= 1e4 else ''}.{decimals}f}"


def span(low: str, high: str) -> str:
    """A range. A dash would be hard to tell from a minus sign."""
    return f"{low} to {high}" if low.startswith("-") else f"{low}\N{EN DASH}{high}"


def mean_cells(numbers: FloatArray, spread: float) -> list[str]:
    """From rows of a mean and a standard deviation."""
    texts = [[figure(value, decimals_for(spread)) for value in row] for row in numbers]
    return [f"{mean} ({sd})" if sd else mean for mean, sd in texts]


def median_cells(numbers: FloatArray, spread: float) -> list[str]:
    """From rows of a median and two quartiles. If all are whole, they have no decimals."""
    has_fractions = np.nansum(np.abs(numbers - numbers.round())) > 1e-9 * spread
    decimals = decimals_for(spread) if has_fractions else 0
    texts = [[figure(value, decimals) for value in row] for row in numbers]
    return [f"{median} ({span(low, high)})" if median else "" for median, low, high in texts]


def count_cell(count: float, percent: float, *, counted: bool) -> str:
    """Such as "12 (3.4)", or the percentage alone. Only none and all read as 0.0 and 100.0."""
    if np.isnan(percent):
        return ""
    if 0 < percent < 0.05:
        share = "<0.1"
    elif 99.95 <= percent < 100 - 1e-9:
        share = ">99.9"
    else:
        share = f"{percent:.1f}"
    return f"{count:,.0f} ({share})" if counted else f"{share}%"


def range_names(limits: FloatArray) -> list[str]:
    """From rows of a lowest and a highest value, with the decimals that it takes to tell the ranges apart."""
    first = decimals_for(np.ptp(limits, axis=1).min() or np.diff(limits[:, 0]).min())
    for decimals in range(first, first + 17):
        texts = [[figure(value, decimals) for value in row] for row in limits]
        texts = [[text.rstrip("0").rstrip(".") if decimals else text for text in row] for row in texts]
        names = [low if low == high else span(low, high) for low, high in texts]
        if len(set(names)) == len(names):
            break
    return names
