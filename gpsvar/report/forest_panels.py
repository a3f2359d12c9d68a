"""Forest plots one under another, for estimates that cannot share an axis."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.report.canvas import panels
from gpsvar.report.forest import forest


class Panel(NamedTuple):
    title: str
    table: pd.DataFrame
    counts: Mapping[str, Sequence[str]]


def forests(parts: Sequence[Panel], *, ratio: bool, alpha: float, ax: Any) -> Figure:
    if ax is None and len(parts) == 1:
        return forest(parts[0].table, parts[0].title, ratio=ratio, alpha=alpha, counts=parts[0].counts)
    figure, axes = panels(ax, len(parts), columns=1)
    if ax is None:
        lines = [len(part.table) for part in parts]
        letters = max(len(name) for part in parts for name in part.table.index)
        width = 5.8 + 0.08 * letters + 1.1 * max(len(part.counts) for part in parts)
        figure.set_size_inches(width, 1.15 * len(parts) + 0.3 * sum(lines))
        axes[0].get_gridspec().set_height_ratios([count + 0.2 for count in lines])  # type: ignore[union-attr]
    for (title, table, counts), own in zip(parts, axes, strict=True):
        forest(table, title, ratio=ratio, alpha=alpha, counts=counts, ax=own)
    return figure
