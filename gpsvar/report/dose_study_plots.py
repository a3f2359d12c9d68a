"""Figures of the studies of a dose, from the frames that they return."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.report.plots.canvas import GREY, PALETTE, literal, panels

SHAPES = "os^vDPX"  # so that methods differ in more than colour


def metrics(table: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Each method's bias and RMSE in each setting, with bars of two Monte Carlo errors."""
    settings, methods = (table.index.unique(level) for level in ("setting", "method"))
    figure, axes = panels(ax, 2, size=(4.4, 1.8 + 0.075 * len(table)))
    for each, name, label in zip(axes, ("bias", "rmse"), ("Absolute bias", "Root mean squared error"), strict=True):
        rows = _dodged(each, settings, len(methods))
        for method, row, colour, shape in zip(methods, rows, cycle(PALETTE), cycle(SHAPES)):
            part = table.xs(method, level="method")
            errors = 2 * part[f"{name}_se"].fillna(0)
            each.errorbar(part[name], row, xerr=errors, fmt=shape, color=colour, ms=4, lw=1, label=_title(method))
        each.set(xlabel=label, xlim=(0, None))
    axes[0].set_ylabel("Setting (θ₁, θ₂, θ₃)")
    axes[1].set_yticklabels([])
    _legend(figure, axes[0])
    return figure


def balance(runs: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Each covariate's median absolute correlation under each method, with bars between the quartiles."""
    labels = {"correlation": "the dose", "spread_correlation": "its squared deviation"}
    covariates, methods = runs["covariate"].unique(), runs["method"].unique()
    figure, axes = panels(ax, 2, size=(4.4, 1.8 + 0.075 * len(covariates) * len(methods)))
    for each, (name, label) in zip(axes, labels.items(), strict=True):
        rows = _dodged(each, covariates, len(methods))
        for method, row, colour, shape in zip(methods, rows, cycle((GREY, *PALETTE)), cycle("*" + SHAPES)):
            groups = runs[runs["method"] == method].groupby("covariate", sort=False)[name]
            each.hlines(row, groups.quantile(0.25), groups.quantile(0.75), color=colour, linewidth=1)
            each.plot(groups.median(), row, shape, color=colour, ms=4, clip_on=False, label=_title(method))
        each.axvline(0.1, color=GREY, linestyle="--", linewidth=0.8)
        each.set(xlabel=f"Absolute correlation with {label}", xlim=(0, None))
    axes[1].set_yticklabels([])
    _legend(figure, axes[0])
    return figure


def applications(runs: pd.DataFrame, labels: Mapping[str, tuple[str, str]], *, ax: Any = None) -> Figure:
    """For each data set, the curve of each analysis in its 95% interval. `labels` are those of its two axes."""
    parts = runs.groupby("data", sort=False)
    figure, axes = panels(ax, parts.ngroups, size=(4.4, 4))
    for each, (name, part) in zip(axes, parts, strict=True):
        each.axhline(0, color=GREY, linewidth=0.8)
        for (analysis, curve), colour in zip(part.groupby("analysis", sort=False), cycle(PALETTE)):
            each.plot(curve["dose"], curve["estimate"], color=colour, linewidth=2, label=_title(analysis))
            each.plot(curve["dose"], curve[["ci_lower", "ci_upper"]], color=colour, linewidth=0.8, linestyle=":")
        each.set(title=name, xlabel=literal(labels[name][0]), ylabel=literal(labels[name][1]))
    axes[0].plot([], [], color=GREY, linewidth=0.8, linestyle=":", label="95% intervals")
    _legend(figure, axes[0])
    return figure


def _title(name: str) -> str:
    return (name[0].upper() + name[1:]).replace("_", " ")


def _dodged(ax: Axes, groups: Any, count: int) -> np.ndarray:
    """Lay out a band for each group, top down. Row k of the result has the height of member k in each."""
    bands = np.arange(len(groups))
    for band in bands[::2]:
        ax.axhspan(band - 0.5, band + 0.5, color="0.95", zorder=0, linewidth=0)
    ax.set_yticks(bands, list(groups))
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(len(groups) - 0.5, -0.5)
    return bands + np.linspace(-0.5, 0.5, count + 2)[1:-1, None]


def _legend(figure: Figure, ax: Axes) -> None:
    figure.legend(*ax.get_legend_handles_labels(), frameon=False, ncols=4, loc="outside upper center", fontsize="small")
