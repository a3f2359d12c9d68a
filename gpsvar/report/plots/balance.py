"""Plots of covariate balance."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.numerics.arrays import BoolArray
from gpsvar.report.plots.canvas import BLUE, GREY, ORANGE, PALETTE, literal, panels

MOST_ROWS = 120  # beyond this, covariates that the design balances may be left out
MOST_UNBALANCED = 200  # beyond this, so are the least unbalanced
POINTS, ROW, CHARACTER = 9, 0.18, 0.068  # the size of the names, and the inches that a row and a letter take


def draw_balance(
    tables: Sequence[tuple[str | None, pd.DataFrame, pd.DataFrame | None]],
    threshold: float,
    measure: str,
    notes: Sequence[str],
    ax: Any,
) -> Figure:
    """For each titled table, its Love plot, and beside it any balance along the dose."""
    has_dose = tables[0][2] is not None
    one_axes_each = ax is not None and np.size(ax) == len(tables)
    per_table = 2 if has_dose and not one_axes_each else 1

    chosen = [_chosen(table, threshold) for _, table, _ in tables]
    longest = max((len(name) for sizes, _ in chosen for name in sizes.index), default=0)
    width = max(5.6, 4.2 + CHARACTER * longest / per_table)
    height = max(3.6, 1.4 + ROW * max(len(sizes) for sizes, _ in chosen))
    figure, axes = panels(ax, per_table * len(tables), columns=2, size=(width, height))
    limit = 1.05 * max(np.nanmax(sizes.to_numpy(), initial=1.1 * threshold) for sizes, _ in chosen)

    for k, (title, _, by_dose) in enumerate(tables):
        sizes, omitted = chosen[k]
        love = axes[per_table * k]
        _love(love, sizes, threshold)
        lines = [f"Absolute {measure}", *omitted, *(notes if k == len(tables) - 1 else ())]
        love.set(xlim=(0, limit), xlabel=literal("\n".join(textwrap.fill(line, 50) for line in lines)))
        if title is not None:
            love.set_title(literal(title), pad=20)
        if ax is not None:  # the caller's axes cannot grow, so the names shrink
            room = love.get_position().height * figure.get_size_inches()[1] / (ROW * max(len(sizes), 1))
            love.tick_params(axis="y", labelsize=POINTS * min(1.2 * room, 1))

        if by_dose is not None and per_table == 2:
            beside = axes[2 * k + 1]
            _along_dose(beside, by_dose, threshold)
            if ax is None and height > 6:
                beside.set(box_aspect=1, anchor="N")
    return figure


def least_balanced(after: pd.Series, count: int) -> BoolArray:
    """Which rows are among the `count` with the largest absolute imbalance."""
    return (after.abs().rank(method="first", ascending=False, na_option="bottom") <= count).to_numpy()


def _chosen(table: pd.DataFrame, threshold: float) -> tuple[pd.DataFrame, list[str]]:
    """The absolute figures to draw, from the bottom up, and a line on any that are left out."""
    sizes = table.filter(["before", "after", "worst_after"]).abs()
    unbalanced = ~(sizes.iloc[:, -1] <= threshold).to_numpy()  # or not measured
    keep = unbalanced | (sizes.max(axis=1).rank(method="first", ascending=False) <= MOST_ROWS).to_numpy()
    after = f"all within {threshold:g}"
    if keep.sum() > MOST_UNBALANCED:
        keep = least_balanced(sizes.iloc[:, -1], MOST_ROWS)
        after = f"of which {np.sum(unbalanced & ~keep):,} are not within {threshold:g}"
    note = (
        f"Not shown: {np.sum(~keep):,} of {len(keep):,} covariates, {after} after the design, "
        f"and at most {sizes['before'][~keep].max():.3f} before it."
    )
    return sizes[keep].sort_values("before", kind="stable", na_position="first"), [] if keep.all() else [note]


def _love(ax: Axes, sizes: pd.DataFrame, threshold: float) -> None:
    """A line for each covariate, from its imbalance before the design to that after it."""
    lines = np.arange(len(sizes))
    ax.axvline(threshold, color=GREY, linestyle="--", linewidth=0.8)
    ax.hlines(lines, sizes["before"], sizes["after"], color="0.85", zorder=1)
    ax.plot(sizes["before"], lines, "o", color=ORANGE, markerfacecolor="white", label="Before", clip_on=False)
    ax.plot(sizes["after"], lines, "o", color=BLUE, label="After", clip_on=False)
    if "worst_after" in sizes:  # imbalances of opposite sign cancel in the mean over imputed data sets
        ax.plot(sizes["worst_after"], lines, "|", color="black", label="After, worst data set", clip_on=False)
    for line in lines[sizes["after"].isna()]:
        ax.text(0, line, "  too few values to compare", color=GREY, fontsize="small", va="center")
    ax.set_yticks(lines, [literal(name) for name in sizes.index], fontsize=POINTS)
    ax.set_ylim(-1, max(len(sizes), 1))
    ax.grid(axis="y", color="0.95", linewidth=0.5)
    ax.set_axisbelow(True)
    # Above the axes, where it can cover no point.
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize="small", borderaxespad=0)


def _along_dose(ax: Axes, by_dose: pd.DataFrame, threshold: float) -> None:
    """Each covariate's imbalance against the dose, with the worst three named."""
    ax.axhspan(-threshold, threshold, color="0.93", zorder=0)
    drawn = least_balanced(by_dose.abs().max(), MOST_UNBALANCED)
    ax.plot(by_dose.index, by_dose.loc[:, drawn].to_numpy(), color="0.7", linewidth=0.6)
    if not drawn.all():
        ax.set_title(f"The {drawn.sum()} least balanced of {len(drawn):,}", fontsize="small")

    worst = by_dose.abs().max().reset_index(drop=True).nlargest(3).index
    for j, colour in zip(worst, PALETTE, strict=False):
        ax.plot(by_dose.index, by_dose.iloc[:, j], color=colour, label=literal(by_dose.columns[j]))
    ax.set(xlabel=literal(by_dose.index.name), ylabel="Standardized difference near the dose, after")
    if by_dose.shape[1]:
        ax.legend(frameon=False, fontsize="small", title="Least balanced", title_fontsize="small")
