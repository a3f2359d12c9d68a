"""Plots of scores and weights."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import counted
from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.plots.canvas import ARM_COLOURS, BLUE, GREY, ORANGE, literal, panels

MOST_POINTS = 4000
PILED = 0.1  # scores are piled if half of them lie this near 0 or 1
LEAST = 1e-6  # the nearest to 0 or 1 that a logit axis goes
LOW_TICKS = (0.00001, 0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.25)
TICKS = (*LOW_TICKS, 0.5, *(round(1 - tick, 5) for tick in reversed(LOW_TICKS)))


def draw_dose_weights(dose: FloatArray, weights: FloatArray, name: str, ax: Any) -> Figure:
    """Weights against the dose. Of very many, the largest and an even selection of the rest are drawn."""
    figure, (ax,) = panels(ax)
    shown = np.flatnonzero(weights > 0)
    if len(shown) > MOST_POINTS:
        largest = shown[np.argpartition(weights[shown], -500)[-500:]]
        shown = np.union1d(shown[:: len(shown) // (MOST_POINTS - 500) + 1], largest)
    ax.axhline(1, color=GREY, linewidth=0.8)
    ax.plot(dose[shown], weights[shown] / weights.mean(), ".", color=BLUE, alpha=0.4, markeredgewidth=0)
    ax.set(yscale="log", xlabel=literal(name), ylabel="Weight, over the mean weight")
    return figure


def draw_overlap(
    scores: FloatArray,
    treatment: FloatArray,
    before: FloatArray,
    after: FloatArray | None,
    name: str,
    ax: Any,
    arms: Sequence[str],
) -> Figure:
    """Mirrored histograms of the scores in each arm: as sampled, and if there is a design, after it."""
    figure, (ax,) = panels(ax)
    edges, scores, scale = _bins(ax, scores, treatment)
    for label, arm, sign, colour in ((literal(arms[0]), 1, 1, ORANGE), (literal(arms[1]), 0, -1, BLUE)):
        rows = treatment == arm
        shares = np.histogram(scores[rows], edges, weights=before[rows] / before[rows].sum())[0]
        ax.stairs(sign * shares, edges, fill=True, color=colour, alpha=0.35, label=f"{label} ({counted(rows.sum())})")
        if after is not None:
            shares = np.histogram(scores[rows], edges, weights=after[rows] / after[rows].sum())[0]
            ax.stairs(sign * shares, edges, color=colour, linewidth=1.5, label=f"{label}, after the design")
    ax.axhline(0, color="black", linewidth=0.6)
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * abs(share):.3g}%")
    ax.set(xlabel=literal(f"Propensity score for {name}{scale}"), ylabel="Share of the arm")
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def draw_arms_overlap(
    chances: FloatArray, arms: FloatArray, weights: FloatArray, name: str, levels: Mapping[int, Any], ax: Any
) -> Figure:
    """A panel for each arm's score, with its histogram among the rows of each arm."""
    figure, axes = panels(ax, len(levels), size=(4.2, 3.4))
    for own, scores, level in zip(axes, chances.T, levels.values(), strict=True):
        edges, scores, scale = _bins(own, scores, arms)
        for (arm, label), colour in zip(levels.items(), cycle(ARM_COLOURS)):
            shares = weights * (arms == arm)
            heights = np.histogram(scores, edges, weights=100 * shares / shares.sum())[0]
            own.stairs(heights, edges, color=colour, linewidth=1.5, label=literal(label))
        own.set(xlabel=literal(f"Propensity score for {name} = {level}{scale}"), ylabel="Share of the arm (%)")
    axes[0].legend(frameon=False, fontsize="small", title=literal(name))
    return figure


def draw_calibration(curve: pd.Series, tenths: FloatArray, ici: float, name: str, ax: Any) -> Figure:
    """A calibration curve, and the mean score and share treated in each tenth of the scores."""
    figure, (ax,) = panels(ax, size=(4.8, 4.6))
    ax.axline((0, 0), slope=1, color=GREY, linestyle="--", linewidth=0.8)
    (line,) = ax.plot(curve.index, curve, linewidth=2, label=f"Smooth, ICI = {ici:.3f}")
    ax.plot(*tenths, "o", color=line.get_color(), markerfacecolor="white", label="Tenths of the scores", clip_on=False)
    top = min(1, 1.1 * max(curve.index.max(), curve.max(), tenths.max()))
    ax.set(xlim=(0, top), ylim=(0, top), xlabel=literal(f"Propensity score for {name}"), ylabel="Share treated")
    ax.legend(frameon=False, loc="upper left")
    return figure


def _bins(ax: Axes, scores: FloatArray, arms: FloatArray) -> tuple[FloatArray, FloatArray, str]:
    """The edges of as many bins as the smallest arm can fill, the scores within them, and words for the scale.

    Scores that are piled at one end are spread on a logit axis, whose outer bins take any that lie far beyond the rest.
    """
    members = [arms == arm for arm in np.unique(arms)]
    count = int(np.clip(2 * np.sqrt(min(map(np.sum, members))), 12, 40))
    if np.median(np.minimum(scores, 1 - scores)) > PILED or not np.ptp(scores):
        return np.histogram_bin_edges(scores, count), scores, ""

    logits = logit(scores.clip(LEAST, 1 - LEAST))
    low, high = np.transpose([np.quantile(logits[rows], [0.25, 0.75]) for rows in members])
    reach = 2 * (high - low) + 1
    fenced = logits.clip((low - reach).min(), (high + reach).max())
    words = "logit scale" if np.array_equal(fenced, logits) else "logit scale; the end bins hold all beyond"

    edges = expit(np.histogram_bin_edges(fenced, count))
    _logit_axis(ax, edges)
    return edges, expit(fenced).clip(edges[0], edges[-1]), f"\n({words})"


def _logit_axis(ax: Axes, edges: FloatArray) -> None:
    """Ticks at round chances: of too many, only the powers of ten; and of too few, three of the bins' edges."""
    ax.set_xscale("logit")
    ticks = [tick for tick in TICKS if edges[0] <= tick <= edges[-1]]
    if len(ticks) > 7:
        ticks = [tick for tick in ticks if tick == 0.5 or np.isclose(np.log10(min(tick, 1 - tick)) % 1, [0, 1]).any()]
    elif len(ticks) < 3:
        middle = (len(edges) - 1) // 2
        ticks = [float(f"{edge:.3g}") for edge in edges[[1, middle, -2]]]
    ax.set_xticks(ticks, [np.format_float_positional(tick) for tick in ticks])
    ax.set_xticks([], minor=True)
