"""Figures of the calibration study, from the frames that its experiments return."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D

from gpsvar.report.plots.canvas import BLUE, GREY, ORANGE, PALETTE, panels

LABELS = {
    "ici": "Calibration error (ICI)",
    "error": "Absolute error of the effect",
    "imbalance": "Largest standardized difference",
}
MOST_LINES = 10  # data sets drawn for each source of scores
MARKERS = {"before": "s", "after": "o"}


def error_plane(
    runs: pd.DataFrame, *, measure: str = "error", by: str | None = None, log: bool = False, ax: Any = None
) -> Figure:
    """The effect's "error", or the "imbalance", against calibration error, with a line from before to after.

    There is a panel for each value of the column `by`. `log` is for the vertical scale.
    """
    figure, parts, colours = _start(runs, by, ax)
    for axes, part in parts:
        for name, rows in part.groupby("scores", sort=False):
            x, y = (rows[[f"{m}_before", f"{m}_after"]].to_numpy().T for m in ("ici", measure))
            _join(axes, x, y, colours[name])
        axes.set(xlabel=LABELS["ici"], ylabel=LABELS[measure])
    parts[0][0].set(xlim=(0, None), **({"yscale": "log"} if log else {"ylim": (0, None)}))
    _legend(figure, {} if by == "scores" else colours)
    return figure


def slope_graph(runs: pd.DataFrame, *, by: str | None = None, ax: Any = None) -> Figure:
    """Each data set's error before and after calibration, with the sources of scores side by side."""
    figure, parts, colours = _start(runs, by, ax)
    for axes, part in parts:
        for place, (name, rows) in enumerate(part.groupby("scores", sort=False)):
            y = rows[["error_before", "error_after"]].to_numpy().T
            _join(axes, np.broadcast_to([[place - 0.3], [place + 0.3]], y.shape), y, colours[name])
        axes.set(xticks=[], xlabel="Before and after calibration", ylabel=LABELS["error"])
    parts[0][0].set_ylim(0, None)
    _legend(figure, colours)
    return figure


def calibration_curves(curves: pd.DataFrame, *, ax: Any = None) -> Figure:
    """For each source of scores, the share treated against the score, before and after calibration."""
    sources = curves.groupby("scores", sort=False)
    figure, axes = panels(ax, sources.ngroups, size=(2.9, 2.8))
    for each, (name, part) in zip(axes, sources, strict=True):
        each.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
        for stage, colour in (("before", ORANGE), ("after", BLUE)):
            rows = part[part["stage"] == stage]
            for _, line in rows.groupby("rep"):
                (drawn,) = each.plot(line["score"], line["treated"], color=colour)
            drawn.set_label(f"{stage.capitalize()}, ICI {rows.groupby('rep')['ici'].first().mean():.3f}")
        each.set(title=_title(name), xlabel="Score", ylabel="Share treated", xlim=(0, 1), ylim=(0, 1))
        each.legend(frameon=False, fontsize="small", loc="upper left", handlelength=1.2)
    return figure


def _title(name: Any) -> str:
    return name if name.startswith("γ") else name[0].upper() + name[1:]


def _start(
    runs: pd.DataFrame, by: str | None, ax: Any
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]], dict[str, Any]]:
    """The figure, each panel with its rows, and a colour for each source of scores."""
    runs = runs[runs["rep"] < MOST_LINES]
    parts = {"": runs} if by is None else dict(list(runs.groupby(by, sort=False)))
    columns = 2 if len(parts) == 4 else 3
    size = (6.4, 4.2) if len(parts) == 1 else (8.4 / columns + 0.4, 3.2)
    figure, axes = panels(ax, len(parts), columns=columns, size=size)
    for each, name in zip(axes, parts, strict=True):
        each.set_title(name and _title(name))
    for each in axes[1:]:
        each.sharex(axes[0])
        each.sharey(axes[0])
    return figure, list(zip(axes, parts.values(), strict=True)), _colours(runs["scores"].unique())


def _colours(names: Iterable[str]) -> dict[str, Any]:
    """Learners take the palette's. Deformations diverge from grey at γ = 1: blue below it, and orange above."""

    def shade(gamma: float) -> Any:
        if gamma == 1:
            return GREY
        return colormaps["Oranges"](gamma - 1.1) if gamma > 1 else colormaps["Blues"](1.25 - 1.1 * gamma)

    return {
        name: shade(float(name.removeprefix("γ = "))) if name.startswith("γ") else PALETTE[k % len(PALETTE)]
        for k, name in enumerate(names)
    }


def _join(ax: Axes, x: np.ndarray, y: np.ndarray, colour: Any) -> None:
    """Lines from the points in the first row, before, to those in the second, after."""
    ax.plot(x, y, color=colour, linewidth=0.7, alpha=0.6)
    for k, (marker, face) in enumerate(zip(MARKERS.values(), ("white", colour), strict=True)):
        ax.plot(x[k], y[k], marker, color=colour, markerfacecolor=face, markersize=4, clip_on=False, zorder=3)


def _legend(figure: Figure, colours: dict[str, Any]) -> None:
    keys = [Line2D([], [], color=colour, linewidth=3, label=_title(name)) for name, colour in colours.items()]
    keys += [
        Line2D([], [], color="black", linestyle="", marker=marker, markerfacecolor=face, label=stage.capitalize())
        for (stage, marker), face in zip(MARKERS.items(), ("white", "black"), strict=True)
    ]
    figure.legend(handles=keys, frameon=False, loc="outside right center")
