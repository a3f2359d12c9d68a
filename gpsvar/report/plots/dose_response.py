"""Plots of dose-response curves, and of the effects of policies that move the dose."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.formats import confidence
from gpsvar.report.plots.canvas import BLUE, GREY, PALETTE, literal, log_axis, panels

DASHES = (0, (2, 2))
FOOT = 0.12  # the share of the axes' height that the doses may take


def draw_dose_response(
    frames: Mapping[str, pd.DataFrame],
    omitted: FloatArray,
    observed: Sequence[FloatArray],
    labels: tuple[str, str],
    reference: float | None,
    scale: str,
    alpha: float,
    band: bool,
    ax: Any,
) -> Figure:
    """Each curve in its interval and any band, dashed where its column `poor` holds, over its observed doses.

    Its rows marked `heap` stand apart, and those marked `point` get a marker. It breaks at the `omitted` doses. Each
    curve has a panel, unless the caller's axes are too few.
    """
    count = len(frames)
    every = pd.concat(frames.values())
    ratio = scale != "difference"
    limits = ("ci", "band") if band else ("ci",)
    apart = count > 1 and (ax is None or np.size(ax) >= count)

    if apart:
        figure, axes = panels(ax, count, columns=2 if count == 4 else 3, size=(3.8, 3.3))
        for (name, frame), panel in zip(frames.items(), axes, strict=True):
            _curve(panel, frame, omitted, "Estimate", BLUE, limits)
            panel.set_title(literal(name), fontsize="medium")
    else:
        figure, axes = panels(ax)
        for (name, frame), colour in zip(frames.items(), cycle(PALETTE)):
            _curve(axes[0], frame, omitted, name, colour, limits)
        observed = [np.concatenate(observed)]

    xlabel, ylabel = labels
    null = None
    if reference is not None:
        null = float(ratio)
        ylabel += (":\n" if apart else ": ") + f"{scale.replace('_', ' ')} against {reference:g}"
    view = _view(every, limits[-1], null, ratio)
    for panel, doses in zip(axes, observed, strict=True):
        if null is not None:
            panel.axhline(null, color=GREY, linewidth=0.8, zorder=0)
        if ratio:
            log_axis(panel, "y")
        _doses(panel, doses, every)
        panel.set(ylim=view, xlabel=literal(xlabel))
        if ax is not None or panel.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            panel.set_ylabel(literal(ylabel))
        if ax is None and panel is not axes[0]:
            panel.sharex(axes[0])

    first = axes[0]
    _add_keys(first, BLUE if apart or count == 1 else GREY, alpha, poor=bool(every["poor"].any()), band=band)
    style: dict[str, Any] = {"frameon": False, "fontsize": "small"}
    if apart and ax is None:
        figure.legend(*first.get_legend_handles_labels(), ncols=5, loc="outside upper center", **style)
    elif apart:
        first.legend(**style)
    else:
        first.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), **style)
    return figure


def draw_policy_effects(
    frames: Mapping[str, pd.DataFrame], labels: tuple[str, str], scale: str, alpha: float, band: bool, ax: Any
) -> Figure:
    """Each policy's effect and interval, within any band for them all."""
    figure, (ax,) = panels(ax)
    ax.axhline(float(scale == "ratio"), color=GREY, linewidth=0.8, zorder=0)
    for (name, frame), colour in zip(frames.items(), cycle(PALETTE)):
        if band:
            ax.fill_between(
                frame.index, frame["band_lower"], frame["band_upper"], color=colour, alpha=0.12, linewidth=0
            )
        ax.vlines(frame.index, frame["ci_lower"], frame["ci_upper"], color=colour, linewidth=1)
        ax.plot(frame["estimate"], "o-", color=colour, markersize=4, label=literal(name))

    key = BLUE if len(frames) == 1 else GREY
    level = confidence(alpha)
    ax.plot([], [], "|", color=key, markersize=10, label=f"{level} interval")
    if scale == "ratio":
        log_axis(ax, "y")
    if band:
        ax.fill_between([], [], color=key, alpha=0.12, linewidth=0, label=f"{level} simultaneous band")
    ax.set(xlabel=literal(labels[0]), ylabel=literal(labels[1]))
    ax.yaxis.label.set_wrap(True)
    ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def _add_keys(ax: Axes, colour: str, alpha: float, *, poor: bool, band: bool) -> None:
    """Empty marks, which give the legend its entries for the dashes and the shades."""
    level = confidence(alpha)
    if poor:
        ax.plot([], [], color=colour, linestyle=DASHES, label="Poor overlap")
    ax.fill_between([], [], color=colour, alpha=0.3, linewidth=0, label=f"{level} interval")
    if band:
        ax.fill_between([], [], color=colour, alpha=0.12, linewidth=0, label=f"{level} simultaneous band")


def _curve(ax: Axes, whole: pd.DataFrame, omitted: FloatArray, name: str, colour: str, limits: Sequence[str]) -> None:
    """One curve. A heap, or a dose with no neighbour, gets a bar where the others get a ribbon."""
    gaps = pd.DataFrame({"heap": False, "poor": False, "point": False}, index=omitted)
    frame = pd.concat([whole[~whole["heap"]], gaps]).sort_index()
    dose = frame.index.to_numpy()
    estimate = frame["estimate"]
    lone = estimate.notna() & estimate.shift(1).isna() & estimate.shift(-1).isna()
    apart = pd.concat([whole[whole["heap"]], frame[lone]])

    for kind in reversed(limits):
        lower, upper = f"{kind}_lower", f"{kind}_upper"
        shade = 0.2 if kind == "ci" else 0.12
        ax.fill_between(dose, frame[lower], frame[upper], color=colour, alpha=shade, linewidth=0)
        if len(apart):
            ax.vlines(apart.index, apart[lower], apart[upper], color=colour, alpha=shade, linewidth=8)

    ax.plot(dose, estimate, color=colour, linestyle=DASHES)
    ax.plot(dose, estimate.mask(frame["poor"]), color=colour, linewidth=2, label=literal(name))
    points = whole[whole.index.isin(apart.index) | whole["point"] | (len(dose) < 3)]
    if len(points):
        ax.plot(points.index, points["estimate"], "o", color=colour, markersize=4)


def _doses(ax: Axes, observed: FloatArray, frame: pd.DataFrame) -> None:
    """A histogram along the foot of the axes."""
    first, last = frame.index.min(), frame.index.max()
    margin = (last - first) / 80  # so that a bar is centred on each end
    counts, edges = np.histogram(observed, bins=41, range=(first - margin, last + margin))
    # A heap's bar is cut short, or it would flatten all the others.
    tallest = counts[int(frame["heap"].any()) :].max(initial=1)
    heights = np.minimum(0.1 * counts / tallest, FOOT)
    ax.stairs(heights, edges, fill=True, color="0.8", transform=ax.get_xaxis_transform(), label="Observed doses")


def _view(frame: pd.DataFrame, kind: str, null: float | None, log: bool) -> tuple[float, float]:
    """The limits of the axis, with room for the doses.

    A dose that few rows carry has a vast band, which may leave the axes rather than flatten the curve.
    """
    table = frame[["estimate", f"{kind}_lower", f"{kind}_upper"]].to_numpy()
    estimate, lower, upper = (np.log(table.clip(1e-30, 1e30)) if log else table).T
    shown = np.r_[estimate, [] if null is None else 0]
    room = 2 * np.quantile(upper - lower, 0.5, method="higher") + np.ptp(shown) / 2 or np.inf
    low = max(min(lower.min(), shown.min()), shown.min() - room)
    high = min(max(upper.max(), shown.max()), shown.max() + room)

    span = high - low or 1
    view = np.array([low - (0.05 + 1.1 * FOOT) * span, high + 0.05 * span])
    return tuple(np.exp(view) if log else view)
