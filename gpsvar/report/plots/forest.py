"""The forest plot: an estimate and its interval on each line, with the numbers beside them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.report.formats import LIMITS, interval_column
from gpsvar.report.plots.canvas import BLUE, GREY, literal, log_axis, panels

FONT, GAP = 9, 14  # points


def draw_forest(
    frame: pd.DataFrame,
    label: str,
    *,
    ratio: bool,
    alpha: float = 0.05,
    counts: Mapping[str, Sequence[str]] | None = None,
    overall: int = 0,
    footnote: str = "",
    ax: Any = None,
) -> Figure:
    """A line for each row of a frame that has the columns `LIMITS`, named by its index.

    `counts` are further columns of text, by their headings. The last `overall` lines stand apart, with diamonds. The
    `footnote` goes under the numbers.
    """
    count = len(frame)
    table = frame[LIMITS].to_numpy(float)
    columns = {**interval_column(table, float(ratio), alpha), **(counts or {})}
    widths = [
        GAP + max(_width(line) for text in (head, *cells) for line in text.split("\n"))
        for head, cells in columns.items()
    ]
    beside = max(sum(widths), GAP + _width(footnote)) / 72  # the inches that the numbers take

    given = ax is not None
    figure, (ax,) = panels(ax, size=(3.8 + max(map(_width, frame.index)) / 64 + beside, 1.3 + 0.3 * count))
    if given and ax.get_figure().get_layout_engine() is None:
        _make_room(ax, beside)

    summary = np.arange(count) >= count - overall
    lines = np.arange(count) + 0.4 * summary
    _intervals(ax, lines, table, summary, ratio)
    ax.set_yticks(lines, [literal(name) for name in frame.index])
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)
    ax.set(ylim=(lines[-1] + 0.6, -0.6), ylabel=literal(frame.index.name or ""), xlabel=literal(label))

    def write(text: str, line: float, offset: float, **style: Any) -> None:
        where = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points", "annotation_clip": False}
        ax.annotate(literal(text), (1, line), (offset, 0), fontsize=FONT, **where, **style)

    for (head, cells), edge in zip(columns.items(), np.cumsum(widths), strict=True):
        write(head, -0.6, edge, ha="right", va="bottom", fontweight="bold")
        for line, cell in zip(lines, cells, strict=True):
            write(cell, line, edge, ha="right", va="center")
    if footnote:
        write(footnote, lines[-1] + 0.9, 72 * beside, ha="right", va="top")
    return figure


class Forest(NamedTuple):
    """One of several forest plots."""

    title: str
    table: pd.DataFrame
    counts: Mapping[str, Sequence[str]]


def draw_forests(parts: Sequence[Forest], *, ratio: bool, alpha: float, ax: Any) -> Figure:
    """Forest plots one under another, for estimates that cannot share an axis."""
    if ax is None and len(parts) == 1:
        return draw_forest(parts[0].table, parts[0].title, ratio=ratio, alpha=alpha, counts=parts[0].counts)
    figure, axes = panels(ax, len(parts), columns=1)
    if ax is None:
        lines = [len(part.table) for part in parts]
        letters = max(len(name) for part in parts for name in part.table.index)
        width = 5.8 + 0.08 * letters + 1.1 * max(len(part.counts) for part in parts)
        figure.set_size_inches(width, 1.15 * len(parts) + 0.3 * sum(lines))
        axes[0].get_gridspec().set_height_ratios([count + 0.2 for count in lines])  # type: ignore[union-attr]
    for (title, table, counts), own in zip(parts, axes, strict=True):
        draw_forest(table, title, ratio=ratio, alpha=alpha, counts=counts, ax=own)
    return figure


def _intervals(ax: Axes, lines: FloatArray, table: FloatArray, summary: BoolArray, ratio: bool) -> None:
    """An arrow marks a limit beyond the view, such as the infinite one of a ratio to an arm with no events."""
    low, high = _view(table, ratio)
    estimate, lower, upper = table.clip(low, high).T
    ax.axvline(float(ratio), color=GREY, linewidth=0.8)
    ax.hlines(lines, lower, upper, color=BLUE)
    for values, rows, marker in (
        (upper, table[:, 2] > high, ">"),
        (estimate, (estimate == table[:, 0]) & ~summary, "o"),
        (estimate, (estimate == table[:, 0]) & summary, "D"),
        (lower, table[:, 1] < low, "<"),
    ):
        ax.plot(values[rows], lines[rows], marker, color=BLUE)
    if ratio:
        log_axis(ax, "x")
    else:
        ax.locator_params(axis="x", nbins=5)


def _view(table: FloatArray, ratio: bool) -> tuple[float, float]:
    """It holds the null, the estimates and their limits, but for any so far out that they would flatten the rest."""
    with np.errstate(divide="ignore"):
        scaled = np.log(table) if ratio else table
    scaled = np.where(np.isfinite(scaled), scaled, np.nan)
    widths = scaled[:, 2] - scaled[:, 1]
    centres = np.r_[scaled[:, 0], 0]

    room = 2 * np.nanquantile(widths, 0.5, method="higher") if np.isfinite(widths).any() else np.inf
    every = np.r_[scaled.ravel(), 0]
    margin = 0.4 if ratio else np.inf  # for an arrow's shaft
    low = max(np.nanmin(every) - margin, np.nanmin(centres) - room)
    high = min(np.nanmax(every) + margin, np.nanmax(centres) + room)
    # A line with only one limit keeps it in view.
    single = scaled[np.isnan(widths)].ravel()
    view = np.nanmin(np.r_[low, single - margin]), np.nanmax(np.r_[high, single + margin])
    return tuple(np.exp(view)) if ratio else view


def _width(text: Any) -> float:
    """In points, roughly."""
    return sum(0.38 if sign in " .,()/:-il" else 0.68 for sign in str(text)) * FONT


def _make_room(ax: Axes, inches: float) -> None:
    """Narrow the caller's axes, as a colour bar does, where no layout engine will."""
    box = ax.get_position()
    taken = inches * ax.figure.dpi / ax.figure.bbox.width
    ax.set_position((box.x0, box.y0, max(box.width - taken, box.width / 4), box.height))
