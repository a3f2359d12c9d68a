"""Plots of dose-response curves."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.canvas import BLUE, GREY, PALETTE, literal, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def curves(
    frames: Mapping[str, pd.DataFrame],
    observed: FloatArray,
    labels: tuple[str, str],
    reference: float | None,
    scale: str,
    alpha: float,
    ax: Any,
) -> "Figure":
    """Each curve in its interval and band, dashed where its column `poor` holds, over the observed doses.

    Its rows marked `heap` stand apart, and those marked `point` get a marker.
    """
    figure, (ax,) = panels(ax)
    for (name, whole), colour in zip(frames.items(), cycle(PALETTE)):
        frame, heap = whole[~whole["heap"]], whole[whole["heap"]]
        dose = frame.index.to_numpy()
        ax.fill_between(dose, frame["band_lower"], frame["band_upper"], color=colour, alpha=0.12, linewidth=0)
        ax.fill_between(dose, frame["ci_lower"], frame["ci_upper"], color=colour, alpha=0.2, linewidth=0)
        ax.plot(dose, frame["estimate"], color=colour, linestyle=(0, (2, 2)))
        ax.plot(dose, frame["estimate"].mask(frame["poor"]), color=colour, linewidth=2, label=literal(name))
        if len(heap):
            ax.vlines(heap.index, heap["band_lower"], heap["band_upper"], color=colour, alpha=0.12, linewidth=8)
            ax.vlines(heap.index, heap["ci_lower"], heap["ci_upper"], color=colour, alpha=0.2, linewidth=8)
        if len(points := whole[whole["heap"] | whole["point"] | (len(dose) < 3)]):
            ax.plot(points.index, points["estimate"], "o", color=colour, markersize=4)

    key = BLUE if len(frames) == 1 else GREY
    if any(frame["poor"].any() for frame in frames.values()):
        ax.plot([], [], color=key, linestyle=(0, (2, 2)), label="Poor overlap")
    for words, shade in (("interval", 0.3), ("simultaneous band", 0.12)):
        ax.fill_between([], [], color=key, alpha=shade, linewidth=0, label=f"{100 * (1 - alpha):g}% {words}")
    if reference is not None:
        ax.axhline(float(scale != "difference"), color=GREY, linewidth=0.8, zorder=0)
        labels = labels[0], f"{labels[1]}: {scale.replace('_', ' ')} against {reference:g}"

    # The doses stand along the foot of the axes, in room made for them.
    low, high = np.clip(ax.get_ylim(), *_widest_view(pd.concat(frames.values()), reference, scale))
    first, last = whole.index[[0, -1]]
    margin = (last - first) / 80  # so that a bar is centred on each end
    counts, edges = np.histogram(observed, bins=41, range=(first - margin, last + margin))
    # A heap's bar is cut short, or it would flatten all the others.
    tallest = max(counts[int(len(heap) > 0) :].max(), 1)
    heights = np.minimum(0.1 * counts / tallest, 0.12)
    ax.stairs(heights, edges, fill=True, color="0.8", transform=ax.get_xaxis_transform(), label="Observed doses")
    ax.set(ylim=(low - 0.12 * (high - low), high), xlabel=literal(labels[0]), ylabel=literal(labels[1]))
    ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def _widest_view(frame: pd.DataFrame, reference: float | None, scale: str) -> tuple[float, float]:
    """A dose that few rows carry has a vast band, which may leave the axes rather than flatten the curve."""
    room = 2 * (frame["band_upper"] - frame["band_lower"]).quantile(0.5, interpolation="higher")
    shown = np.r_[frame["estimate"], [] if reference is None else float(scale != "difference")]
    room += np.ptp(shown) / 2
    return (shown.min() - room, shown.max() + room) if room > 0 else (-np.inf, np.inf)
