"""Contours of a bound over the strength of a hidden confounder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

lazy from matplotlib.figure import Figure

from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.formats import confidence
from gpsvar.report.plots.canvas import BLUE, GREY, ORANGE, literal, panels


class Surface(NamedTuple):
    """A bound and its confidence limit, for each pair of a confounder's shares."""

    grid: FloatArray  # the outcome's shares down the rows, and the treatment's along the columns
    bounds: FloatArray
    limits: FloatArray
    shares: FloatArray  # of the confounder in question


def draw_sensitivity_contours(surfaces: Mapping[str, Surface], confounder: str, alpha: float, ax: Any) -> Figure:
    """A panel for each surface. Heavy lines mark where the bound, and its confidence limit, reach zero."""
    figure, axes = panels(ax, len(surfaces), size=(5.2, 5.0))
    for panel, (title, (grid, bounds, limits, shares)) in zip(axes, surfaces.items(), strict=True):
        percent = 100 * grid
        lines = panel.contour(percent, percent, bounds, 7, colors=GREY, linewidths=0.7, linestyles="solid")
        panel.clabel(
            lines,
            [level for level in lines.levels if level],
            fontsize="small",
            fmt=lambda x: f"{x:.3g}".replace("-", "−"),
        )
        for values, style, label in (
            (bounds, "-", "Bound at zero"),
            (limits, "--", f"One-sided {confidence(alpha)} limit at zero"),
        ):
            if values.min() < 0 < values.max():
                panel.contour(percent, percent, values, [0], colors=ORANGE, linewidths=1.8, linestyles=style)
                panel.plot([], [], style, color=ORANGE, linewidth=1.8, label=label)
        panel.plot(*100 * shares[::-1], "D", color=BLUE, clip_on=False, label=literal(confounder))
        panel.set(xlabel="Confounder's share of the treatment (%)", ylabel="Confounder's share of the outcome (%)")
        panel.set_title(literal(title))
        panel.legend(frameon=False, fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.13))
    return figure
