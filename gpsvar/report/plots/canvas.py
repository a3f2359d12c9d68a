"""What every plot shares. matplotlib is imported on the first one."""

import math
from typing import Any

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError
lazy from gpsvar.report.plots.ratio_ticks import RatioTicks, plain

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#7F7F7F"
PALETTE = (BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "#000000")
ARM_COLOURS = (ORANGE, BLUE, *PALETTE[2:])  # the treated come first


def literal(text: Any) -> str:
    """Users' text as a label that matplotlib neither reads as mathematics nor hides from a legend."""
    label = str(text).replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def panels(
    ax: Any, count: int = 1, *, columns: int = 3, size: tuple[float, float] = (6.4, 4.2)
) -> tuple[Figure, list[Axes]]:
    """A figure and `count` axes: the caller's, or new ones, each of the given size in inches."""
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) < count:
            raise InputError(f"This plot has {count} panels, but ax= has {len(axes)}. Pass {count} axes, or none.")
        return axes[0].figure, axes[:count]
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
    for new in axes:
        new.spines[["top", "right"]].set_visible(False)
    return figure, axes


def log_axis(ax: Axes, which: str) -> None:
    """Put "x" or "y" on a log scale, with plain numbers at its ticks."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_major_locator(RatioTicks())
    axis.set_major_formatter(plain)
    axis.set_ticks([], minor=True)
