"""Plots of covariate balance."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpsvar.report.canvas import BLUE, GREY, ORANGE, PALETTE, literal, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_ROWS = 40


def balance(
    tables: Mapping[str | None, tuple[pd.DataFrame, pd.DataFrame | None]], threshold: float, ax: Any
) -> "Figure":
    """For each titled table, its Love plot, and beside it any balance along the dose."""
    table, by_dose = next(iter(tables.values()))
    each = 1 if by_dose is None or (ax is not None and np.size(ax) == len(tables)) else 2
    height = max(3.6, 1.4 + 0.22 * min(len(table), MOST_ROWS))
    figure, axes = panels(ax, each * len(tables), columns=2, size=(5.6, height))
    for k, (title, (table, by_dose)) in enumerate(tables.items()):
        _love(
            axes[each * k],
            table,
            threshold,
            "standardized mean difference" if by_dose is None else "correlation with the dose",
        )
        if by_dose is not None and each == 2:
            _along_dose(axes[2 * k + 1], by_dose, threshold)
        if title is not None:
            axes[each * k].set_title(literal(title))
    return figure


def _love(ax: "Axes", table: pd.DataFrame, threshold: float, measure: str) -> None:
    sizes = table[["before", "after"]].abs()
    sizes = sizes.iloc[np.argsort(-sizes.max(axis=1).to_numpy(), kind="stable")[:MOST_ROWS]].sort_values("before")
    lines = np.arange(len(sizes))
    ax.axvline(threshold, color=GREY, linestyle="--", linewidth=0.8)
    ax.hlines(lines, sizes["before"], sizes["after"], color="0.85", zorder=1)
    ax.plot(sizes["before"], lines, "o", color=ORANGE, markerfacecolor="white", label="Before", clip_on=False)
    ax.plot(sizes["after"], lines, "o", color=BLUE, label="After", clip_on=False)
    ax.set_yticks(lines, [literal(name) for name in sizes.index])
    ax.set(xlim=(0, None), xlabel=f"Absolute {measure}")
    ax.legend(frameon=False, loc="lower right", fontsize="small")


def _along_dose(ax: "Axes", by_dose: pd.DataFrame, threshold: float) -> None:
    ax.axhspan(-threshold, threshold, color="0.93", zorder=0)
    ax.plot(by_dose.index, by_dose.to_numpy(), color="0.7", linewidth=0.6)
    for name, colour in zip(by_dose.abs().max().nlargest(3).index, PALETTE, strict=False):
        ax.plot(by_dose.index, by_dose[name], color=colour, label=literal(name))
    ax.set(xlabel=literal(by_dose.index.name), ylabel="Standardized difference near the dose, after")
    if by_dose.shape[1]:
        ax.legend(frameon=False, fontsize="small", title="Least balanced", title_fontsize="small")
