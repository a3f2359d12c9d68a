"""The effects of several policies."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.report.canvas import BLUE, GREY, PALETTE, literal, log_axis, panels
from gpsvar.report.formats import confidence


def curves(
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
    key, level = BLUE if len(frames) == 1 else GREY, confidence(alpha)
    ax.plot([], [], "|", color=key, markersize=10, label=f"{level} interval")
    if scale == "ratio":
        log_axis(ax, "y")
    if band:
        ax.fill_between([], [], color=key, alpha=0.12, linewidth=0, label=f"{level} simultaneous band")
    ax.set(xlabel=literal(labels[0]), ylabel=literal(labels[1]))
    ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure
