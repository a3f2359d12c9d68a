"""Curves of risk or survival, over the numbers at risk."""

import math
import textwrap
from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.text import Text
lazy from matplotlib.transforms import Bbox

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.doses import round_grid
from gpsvar.report.plots.canvas import ARM_COLOURS, GREY, literal, panels

STYLES = ("-", (0, (4, 1.5)), (0, (1, 1)), "-.")  # for print in grey
LINE, DIGIT = 1.4, 0.64  # the height of a row of numbers and the width of a digit, in font sizes
NAME, LABEL = 16, 40  # the most characters in a line of an arm's name, and of any other label
MOST_TICKS = 8


class ArmCurve(NamedTuple):
    name: str
    times: FloatArray
    risks: FloatArray  # three rows: the estimate, and its lower and upper limits
    at_risk: Callable[[FloatArray], IntArray]  # at any times


def draw_survival_curves(
    groups: Mapping[str | None, list[ArmCurve]],
    time: str,
    event: str,
    treatment: str | None,
    shading: str,
    survival: bool,
    ax: Any,
    *,
    by_period: bool = False,
) -> Figure:
    """A panel for each group, all on one scale.

    Curves are steps from time 0. Those `by_period` are known only at the ends of some periods, which lines join.
    """
    every = [arm for arms in groups.values() for arm in arms]
    figure, axes = panels(ax, len(groups), columns=2, size=(6.0, 4.3 + 0.18 * len(every) / len(groups)))
    if ax is None:
        figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.1)
    top = min(1.05 * max(map(_height, every)), 1)
    end = max(arm.times[-1] for arm in every)
    start = min(arm.times[0] for arm in every) if by_period else 0
    margin = 0.02 * max(end - start, 1)
    span = (start - margin, end + margin) if by_period else (0, 1.01 * end)

    for ax, (title, arms) in zip(axes, groups.items(), strict=True):
        for arm, colour, style in zip(arms, cycle(ARM_COLOURS), cycle(STYLES)):
            draw = _draw_points if by_period else _draw_steps
            draw(ax, arm, survival, colour, style)
        ax.fill_between([], [], color=GREY, alpha=0.2, linewidth=0, label=shading)

        # The margins keep a curve that runs along an edge in sight.
        ax.set(xlim=span, ylim=(1 - top, 1 + top / 100) if survival else (-top / 100, top))
        width = int(np.clip(10 * min(ax.bbox.size) / figure.dpi, NAME, LABEL))  # ten characters to the inch
        ax.set_xlabel(_wrapped(f"End of {time}" if by_period else time, width))
        ax.set_ylabel(_wrapped(f"{'Free' if survival else 'Risk'} of {event} (%)", width))
        if title is not None:
            ax.set_title(_wrapped(title, width))
        ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}")

    axes[0].legend(
        frameon=False, fontsize="small", title=treatment and _wrapped(treatment), alignment="left", loc="best"
    )
    _numbers_at_risk(axes, list(groups.values()), start, end, by_period)
    return figure


def _draw_steps(ax: Axes, arm: ArmCurve, survival: bool, colour: str, style: Any) -> None:
    times = np.r_[0, arm.times]
    risks = np.pad(arm.risks, ((0, 0), (1, 0)))
    estimate, lower, upper = 1 - risks if survival else risks
    ax.fill_between(times, lower, upper, step="post", color=colour, alpha=0.15, linewidth=0)
    ax.step(times, estimate, where="post", color=colour, linestyle=style, label=_wrapped(arm.name))


def _draw_points(ax: Axes, arm: ArmCurve, survival: bool, colour: str, style: Any) -> None:
    estimate, lower, upper = 1 - arm.risks if survival else arm.risks
    alone = len(arm.times) == 1  # its limits are then a bar
    ax.fill_between(arm.times, lower, upper, color=colour, alpha=0.15, linewidth=8 if alone else 0)
    ax.plot(arm.times, estimate, color=colour, linestyle=style, marker="o", markersize=3, label=_wrapped(arm.name))


def _height(arm: ArmCurve) -> float:
    """The highest risk to show. Limits that flare as the last rows leave must not flatten the curves."""
    estimate, _, upper = arm.risks
    return float(min(upper.max(), 2 * max(estimate.max(), np.median(upper))))


def _wrapped(text: str, width: int = LABEL) -> str:
    return literal(textwrap.fill(text, width))


def _numbers_at_risk(axes: list[Axes], groups: list[list[ArmCurve]], start: float, end: float, by_period: bool) -> None:
    """A table under each panel. Its names go in first, since the room that they leave decides the ticks."""
    widest = DIGIT * max(len(f"{arm.at_risk(np.array([start]))[0]:,}") for arms in groups for arm in arms)
    margin = -widest / 2 - 0.8
    names = [_wrapped(arm.name, NAME) for arm in groups[0]]
    lines = np.cumsum([1, *(name.count("\n") + 1 for name in names[:-1])])
    figure: Any = axes[0].get_figure(root=True)
    engine = figure.get_layout_engine()
    is_laid_out = engine is not None and not type(engine).__name__.startswith("PlaceHolder")
    for ax in axes:
        texts = [
            _write(
                ax, "Followers at risk" if by_period else "No. at risk", start, 0, margin, ha="right", fontweight="bold"
            )
        ]
        for name, line, colour in zip(names, lines, cycle(ARM_COLOURS)):
            texts.append(_write(ax, name, start, line, margin, ha="right", color=colour))
        if not is_laid_out:
            _make_room(ax, texts)
    if engine is not None:
        engine.execute(figure)

    width_in_points = min(ax.bbox.width for ax in axes) * 72 / figure.dpi
    columns = width_in_points / float(texts[0].get_fontsize()) / (widest + 1.2)
    most = int(np.clip(columns, 2, MOST_TICKS))
    ticks = _period_ticks(groups, most) if by_period else round_grid(0, end, most)
    for ax, arms in zip(axes, groups, strict=True):
        ax.set_xticks(ticks, [f"{tick:.0f}" for tick in ticks] if by_period else None)
        for arm, line in zip(arms, lines, strict=True):
            for tick, count in zip(ticks, arm.at_risk(ticks), strict=True):
                _write(ax, f"{count:,}", tick, line, ha="center")


def _period_ticks(groups: list[list[ArmCurve]], most: int) -> FloatArray:
    """Some of the periods of the longest curve, with its last."""
    periods = max((arms[0].times for arms in groups), key=lambda times: times[-1])
    return periods[:: -math.ceil(len(periods) / most)][::-1]


def _write(ax: Axes, text: str, time: float, line: int, shift: float = 0, **style: Any) -> Text:
    """Text at a time, some lines below the axis's label."""
    place: dict[str, Any] = {"xycoords": ("data", ax.xaxis.label), "textcoords": "offset fontsize"}
    offset = shift, -0.4 - LINE * line
    return ax.annotate(text, (time, 0), offset, fontsize="small", va="top", annotation_clip=False, **place, **style)


def _make_room(ax: Axes, texts: list[Text]) -> None:
    """Where nothing lays the figure out, shrink the axes so that the table takes none of a neighbour's space."""
    box = ax.bbox
    labels = [axis.get_tightbbox() for axis in (ax.xaxis, ax.yaxis)]
    usual = Bbox.union([*filter(None, labels), box])
    table = Bbox.union([text.get_window_extent() for text in texts])

    # The table may reach as far as the ticks' labels would, but not past the edge of the figure.
    line = LINE * float(texts[0].get_fontsize()) * ax.figure.dpi / 72
    left = max(max(usual.x0, ax.figure.bbox.x0 + line / 2) - table.x0, 0)
    below = max(box.y0 - line, ax.figure.bbox.y0 + line / 2) - table.y0
    left, below = min(left, 0.7 * box.width), min(below, 0.7 * box.height)
    smaller = Bbox.from_extents(box.x0 + left, box.y0 + below, box.x1, box.y1)
    ax.set_position(smaller.transformed(ax.figure.transSubfigure.inverted()))
    ax.set_in_layout(True)  # so that a later tight_layout() still sees it
