"""Residual plots, for choosing a variance function and checking it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.kernels import Smoother, reference_bandwidth
from gpsvar.numerics.moments import quantile
from gpsvar.report.plots.canvas import BLUE, GREY, ORANGE, literal, panels

MAX_PANELS = 12
MAX_POINTS = 3000  # drawn in a panel; the smooths use every row
MAX_LABELS = 12

type Covariate = FloatArray | pd.Categorical


def draw_variance(
    covariates: Mapping[str, Covariate],
    residuals: FloatArray,
    sd: FloatArray,
    weights: FloatArray,
    *,
    ax: Any,
) -> Figure:
    """Absolute residuals against each covariate. Of too many, the first and the most telling are shown."""
    size = np.abs(residuals)
    # The errors' own mean size, not the normal one, so that heavy tails do not look like a wrong g.
    expected = sd * np.average(size / sd, weights=weights)

    names = list(covariates)
    room = MAX_PANELS if ax is None else np.size(ax)
    if len(names) > room:
        ranked = sorted(names[1:], key=lambda name: -_association(covariates[name], size))
        names = [name for name in names if name not in ranked[max(room - 1, 0) :]]
    columns = 4 if len(names) > 9 else 2 if len(names) == 4 else 3
    figure, axes = panels(ax, len(names), columns=columns, size=(3.2, 2.6) if len(names) > 1 else (5.4, 3.8))

    shown = _thinned(len(size))
    top = 1.05 * max(np.quantile(size[shown], 0.995), np.quantile(expected[shown], 0.995))
    for k, (name, panel) in enumerate(zip(names, axes, strict=True)):
        x = covariates[name]
        draw = _by_level if isinstance(x, pd.Categorical) else _along
        draw(panel, x, size, expected, weights, shown)
        beyond = shown[size[shown] > top]  # one outlier would flatten every curve
        position = x.codes if isinstance(x, pd.Categorical) else x
        panel.plot(position[beyond], np.full(len(beyond), top), "^", color=GREY, ms=3, alpha=0.6, clip_on=False)
        panel.set(xlabel=literal(name), ylim=(0, top))
        if ax is not None or k % columns == 0:
            panel.set_ylabel("Absolute residual")

    if ax is None:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    else:
        axes[0].legend(frameon=False)
    return figure


def draw_diagnostics(mean: FloatArray, standardized: FloatArray, weights: FloatArray, name: str, *, ax: Any) -> Figure:
    """A normal QQ plot of the standardized residuals, and these against the mean. One axes gets the first."""
    figure, axes = panels(ax, 2 if ax is None else min(np.size(ax), 2), size=(4.2, 3.8))
    order = np.argsort(standardized)
    normal = special.ndtri((np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()).clip(-8, 8)
    # Evenly spaced quantiles keep every point of the tails, and thin only the middle.
    kept = np.arange(len(order))
    if len(order) > MAX_POINTS:
        kept = np.unique(np.searchsorted(normal, np.linspace(normal[0], normal[-1], MAX_POINTS)))
    axes[0].axline((0, 0), slope=1, color=GREY, lw=1)
    axes[0].plot(normal[kept], standardized[order[kept]], ".", color=BLUE, ms=4)
    axes[0].set(xlabel="Normal quantile", ylabel="Standardized residual")

    for panel in axes[1:]:
        shown = np.union1d(_thinned(len(mean)), np.r_[order[:5], order[-5:]])
        _points(panel, mean[shown], standardized[shown])
        grid, (center, square) = _smooths(mean, weights, standardized, standardized**2)
        spread = 2 * np.sqrt(np.maximum(square - center**2, 0))
        for level in (-2, 0, 2):
            panel.axhline(level, color=GREY, lw=0.8, ls=":")
        panel.plot(grid, center, color=BLUE, lw=1.8, label="Smoothed mean")
        panel.plot(grid, center + spread, color=ORANGE, lw=1.5, ls="--", label="± 2 smoothed sd")
        panel.plot(grid, center - spread, color=ORANGE, lw=1.5, ls="--")
        panel.set(xlabel=literal(f"Fitted mean of {name}"), ylabel="Standardized residual")
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, borderaxespad=0)
    return figure


def _thinned(n: int) -> IntArray:
    return np.arange(n) if n <= MAX_POINTS else np.random.default_rng(0).choice(n, MAX_POINTS, replace=False)


def _points(panel: Axes, x: FloatArray, y: FloatArray) -> None:
    alpha = float(np.clip(12 / np.sqrt(len(x)), 0.2, 0.7))
    panel.plot(x, y, ".", color=GREY, ms=3.5, mew=0, alpha=alpha, rasterized=True)


def _smooths(x: FloatArray, weights: FloatArray, *curves: FloatArray) -> tuple[FloatArray, list[FloatArray]]:
    """Local-linear smooths over the central 98% of x, beyond which they would rest on a few rows."""
    if np.ptp(x) <= 1e-12 * np.abs(x).max():
        return x[:1], [np.array([np.average(y, weights=weights)]) for y in curves]
    low, high = quantile(x, [0.01, 0.99], weights)
    grid = np.linspace(low, high, 80)
    smoother = Smoother.of(x, weights)
    bandwidth = max(2 * reference_bandwidth(x, weights), (high - low) / 2 * len(x) ** -0.2)
    table = smoother.tables(grid, bandwidth)[1]
    return grid, [smoother.totals(y) @ table for y in curves]


def _along(panel: Axes, x: Any, size: FloatArray, expected: FloatArray, weights: FloatArray, shown: IntArray) -> None:
    _points(panel, x[shown], size[shown])
    grid, (observed, fitted) = _smooths(x, weights, size, expected)
    panel.plot(grid, observed, color=BLUE, lw=2, label="Observed, smoothed")
    panel.plot(grid, fitted, color=ORANGE, lw=2, ls="--", label="Fitted variance function")


def _by_level(
    panel: Axes, x: Any, size: FloatArray, expected: FloatArray, weights: FloatArray, shown: IntArray
) -> None:
    levels = np.arange(len(x.categories))
    _points(panel, x.codes[shown] + np.random.default_rng(0).uniform(-0.25, 0.25, len(shown)), size[shown])
    observed, fitted = (np.bincount(x.codes, weights * y) / np.bincount(x.codes, weights) for y in (size, expected))
    ends = levels - 0.35, levels + 0.35
    panel.hlines(observed, *ends, color=BLUE, lw=2, zorder=3, label="Observed, smoothed")
    panel.hlines(fitted, *ends, color=ORANGE, lw=2, ls="--", zorder=4, label="Fitted variance function")

    ticks = levels[:: math.ceil(len(levels) / MAX_LABELS)]
    labels = [literal(f"{level:g}" if isinstance(level, float) else level) for level in x.categories[ticks]]
    crowded = len(labels) * max(map(len, labels)) > 30
    panel.set_xticks(ticks, labels, rotation=45 if crowded else 0, ha="right" if crowded else "center")


def _association(x: Covariate, size: FloatArray) -> float:
    """How much of the residuals' size ten equal groups of x, or its levels, explain beyond chance."""
    if isinstance(x, pd.Categorical):
        codes = x.codes
    else:
        codes = np.searchsorted(np.quantile(x[_thinned(len(x))], np.linspace(0.1, 0.9, 9)), x)
    counts = np.bincount(codes)
    between = np.sum(np.bincount(codes, size - size.mean()) ** 2 / counts.clip(1))
    df = max(int(np.count_nonzero(counts)) - 1, 1)
    return float((between - df * size.var()) / np.sqrt(df))
