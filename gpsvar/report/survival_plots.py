"""Curves of risk or survival, over the numbers at risk."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.round_numbers import round_grid
from gpsvar.report.canvas import BLUE, GREY, ORANGE, PALETTE, literal, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = (ORANGE, BLUE, *PALETTE[2:])
STYLES = ("-", (0, (4, 1.5)), (0, (1, 1)), "-.")  # for print in grey
LINE = 13  # points between the rows of numbers


class Arm(NamedTuple):
    times: FloatArray
    risks: FloatArray  # three rows: the estimate, and its lower and upper limits
    exits: FloatArray  # every row's time, sorted


def curves(
    groups: Mapping[str | None, Mapping[str, Arm]],
    time: str,
    event: str,
    treatment: str,
    shading: str,
    survival: bool,
    ax: Any,
) -> "Figure":
    """A panel for each group, all on one scale."""
    count = len(next(iter(groups.values())))
    figure, axes = panels(ax, len(groups), columns=2, size=(6.0, 4.3 + 0.18 * count))
    top = min(1.05 * max(arm.risks.max() for arms in groups.values() for arm in arms.values()), 1)
    for ax, (title, arms) in zip(axes, groups.items(), strict=True):
        for (name, arm), colour, style in zip(arms.items(), cycle(COLOURS), cycle(STYLES)):
            times, risks = np.r_[0, arm.times], np.pad(arm.risks, ((0, 0), (1, 0)))
            estimate, lower, upper = 1 - risks if survival else risks
            ax.fill_between(times, lower, upper, step="post", color=colour, alpha=0.15, linewidth=0)
            ax.step(times, estimate, where="post", color=colour, linestyle=style, label=literal(name))
        ax.fill_between([], [], color=GREY, alpha=0.2, linewidth=0, label=shading)
        ticks = round_grid(0, times[-1], 8)
        ax.set(xlim=(0, times[-1]), xticks=ticks, ylim=(1 - top, 1) if survival else (0, top), xlabel=literal(time))
        ax.set(
            ylabel=literal(f"Free of {event} (%)" if survival else f"Risk of {event} (%)"), title=literal(title or "")
        )
        ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}")
        corner = "lower left" if survival else "upper left"
        ax.legend(frameon=False, fontsize="small", title=literal(treatment), alignment="left", loc=corner)
        _numbers_at_risk(ax, arms, ticks)
    return figure


def _numbers_at_risk(ax: "Axes", arms: Mapping[str, Arm], ticks: FloatArray) -> None:
    def write(text: str, time: float, line: int, shift: float = 0, **style: Any) -> None:
        place: dict[str, Any] = {
            "xycoords": ax.get_xaxis_transform(),
            "textcoords": "offset points",
            "annotation_clip": False,
        }
        ax.annotate(text, (time, 0), (shift, -46 - LINE * line), fontsize="small", **place, **style)

    margin = 6 + 2.6 * max(len(f"{len(arm.exits):,}") for arm in arms.values())
    write("At risk", 0, 0, -margin, ha="right", fontweight="bold")
    for line, ((name, arm), colour) in enumerate(zip(arms.items(), cycle(COLOURS)), start=1):
        write(literal(name), 0, line, -margin, ha="right", color=colour)
        for tick, count in zip(ticks, len(arm.exits) - np.searchsorted(arm.exits, ticks), strict=True):
            write(f"{count:,}", tick, line, ha="center")
