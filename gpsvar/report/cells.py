"""Numbers as a paper's table of characteristics writes them."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray


def decimals_for(spread: float) -> int:
    """Enough to show a thirtieth of a variable's spread."""
    return max(int(np.ceil(np.log10(30 / spread))), 0) if spread > 0 else 2


def figure(value: float, decimals: int) -> str:
    """A year has no comma, and a missing value is blank."""
    return "" if np.isnan(value) else f"{value:z{',' if abs(value) >= 1e4 else ''}.{decimals}f}"


def span(low: str, high: str) -> str:
    return f"{low} to {high}" if low.startswith("-") else f"{low}\N{EN DASH}{high}"


def mean_cells(numbers: FloatArray, spread: float) -> list[str]:
    """From rows of a mean and a standard deviation."""
    texts = [[figure(value, decimals_for(spread)) for value in row] for row in numbers]
    return [f"{mean} ({sd})" if sd else mean for mean, sd in texts]


def median_cells(numbers: FloatArray, spread: float) -> list[str]:
    """From rows of a median and two quartiles. If all are whole, they have no decimals."""
    decimals = decimals_for(spread) if np.nansum(np.abs(numbers - numbers.round())) > 1e-9 * spread else 0
    texts = [[figure(value, decimals) for value in row] for row in numbers]
    return [f"{median} ({span(low, high)})" if median else "" for median, low, high in texts]


def count_cell(count: float, percent: float, *, counted: bool) -> str:
    if np.isnan(percent):
        return ""
    share = "<0.1" if 0 < percent < 0.05 else ">99.9" if 99.95 <= percent < 100 - 1e-9 else f"{percent:.1f}"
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
