"""Numbers as a paper prints them."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Format = Callable[[float], str]
MOST_DECIMALS, HUGE = 8, 1e12  # beyond these, a column is in scientific notation throughout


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
    return "" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def p_equals(p: float) -> str:
    """For a sentence."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def format_for(values: Iterable[float], digits: int = 3) -> Format:
    """One format for all the values: it gives a typical one so many digits, and a small one two if that is cheap."""
    sizes = np.abs(np.fromiter(values, float))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return _fixed(0)
    typical = _decimals(np.quantile(sizes, 0.5, method="higher"), digits)
    if typical > MOST_DECIMALS or np.median(sizes) > HUGE:
        return lambda value: "" if np.isnan(value) else f"{value:.{digits - 1}e}"
    return _fixed(int(np.clip(_decimals(sizes.min(), 2), typical, typical + 3)))


def interval_format(rows: Iterable[Iterable[float]], null: float | None = None) -> Format:
    """One format for rows of an estimate and its two limits.

    It gives the narrowest interval's width two digits, and a ratio, whose `null` is 1, at least two decimals. No limit
    is rounded to the null if one more decimal shows its side.
    """
    table = np.array([[*row] for row in rows], dtype=float).reshape(-1, 3)
    with np.errstate(invalid="ignore"):
        widths = table[:, 2] - table[:, 1]
    widths = widths[np.isfinite(widths) & (widths > 0)]
    decimals = max(_decimals(widths.min(), 2) if widths.size else 2, 2 if null == 1 else 0)
    if decimals > MOST_DECIMALS:
        return format_for(table.ravel())
    limits = table[:, 1:]
    return _fixed(decimals + int(null is not None and np.any((limits.round(decimals) == null) & (limits != null))))


def _decimals(size: float, digits: int) -> int:
    return max(digits - 1 - int(np.floor(np.log10(size))), 0)


def _fixed(decimals: int) -> Format:
    def text(value: float) -> str:
        if np.isnan(value):
            return ""
        if HUGE * 1e3 < abs(value) < np.inf:
            return f"{'>' if value > 0 else '<-'}{HUGE * 1e3:,.0f}"
        return f"{value:z,.{decimals}f}"

    return text
