"""The flow of rows as a diagram, in the manner of CONSORT."""

import textwrap
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.numerics.arrays import BoolArray
from gpsvar.report.plots.canvas import literal, panels

# Across, the unit is a character; down, a line. These are their sizes in inches, for type of 9 points.
POINTS, CHARACTER, LINE = 9, 0.075, 0.19
STAGE_WIDTH, LOSS_WIDTH, GAP = 34, 48, 1.2
ARROW = {"arrowstyle": "-|>", "color": "0.2", "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}

type Box = list[tuple[str, dict[str, Any]]]  # each line, with its style


def draw_flow(steps: pd.DataFrame, lost: BoolArray, ax: Any) -> Figure:
    """From a row for each stage or loss, and a column for each arm and then for all."""
    stages = np.flatnonzero(~lost)
    boxes = [_stage(steps.iloc[k]) for k in stages]
    sides = [_losses(steps.iloc[a + 1 : b]) for a, b in pairwise(stages)]

    middle = STAGE_WIDTH / 2
    edge = middle + 8  # where the boxes of losses start
    width = edge + LOSS_WIDTH if any(sides) else STAGE_WIDTH
    height = sum(len(box) + 1 for box in boxes) + sum(len(side) + 1 + 2 * GAP if side else 2 * GAP for side in sides)
    inches = CHARACTER * (width + 2), LINE * (height + 1)
    figure, (axes,) = panels(ax, size=(inches[0] + 0.1, inches[1] + 0.1))
    axes.set(xlim=(-1, width + 1), ylim=(height + 0.5, -0.5))
    axes.set_axis_off()
    room = figure.get_size_inches() * np.array(axes.get_position().size) / inches
    points = POINTS if ax is None else POINTS * min(room.min(), 1.3)

    top = _draw(axes, boxes[0], 0, 0, STAGE_WIDTH, points)
    for side, box in zip(sides, boxes[1:], strict=True):
        end = top + GAP
        if side:
            end = _draw(axes, side, edge, end, LOSS_WIDTH, points)
        end += GAP
        axes.annotate("", (middle, end), (middle, top), arrowprops=ARROW)
        if side:
            axes.annotate("", (edge, (top + end) / 2), (middle, (top + end) / 2), arrowprops=ARROW)
        top = _draw(axes, box, 0, end, STAGE_WIDTH, points)
    return figure


def _stage(counts: pd.Series) -> Box:
    lines = [line for arm in _by_arm(counts) for line in _lines(arm, STAGE_WIDTH)]
    return [*_lines(f"{counts.name}: {counts.iloc[-1]:,}", STAGE_WIDTH, weight="bold"), *lines]


def _losses(losses: pd.DataFrame) -> Box:
    box = _lines(f"Left out: {losses.iloc[:, -1].sum():,}", LOSS_WIDTH, weight="bold") if len(losses) else []
    for reason, counts in losses.iterrows():
        box += _lines(f"{reason[0].upper()}{reason[1:]}: {counts.iloc[-1]:,}", LOSS_WIDTH)
        box += _lines("; ".join(_by_arm(counts)), LOSS_WIDTH, indent="    ", color="0.35")
    return box


def _by_arm(counts: pd.Series) -> list[str]:
    return [f"{arm}: {count:,}" for arm, count in counts.iloc[:-1].items() if count]


def _lines(text: str, width: int, indent: str = "", **style: Any) -> Box:
    return [(line, style) for line in textwrap.wrap(text, width - 2, initial_indent=indent, subsequent_indent=indent)]


def _draw(ax: Axes, box: Box, left: float, top: float, width: float, points: float) -> float:
    """Draw a box, and return where it ends."""
    right, bottom = left + width, top + len(box) + 1
    ax.fill([left, right, right, left], [top, top, bottom, bottom], facecolor="white", edgecolor="0.2", linewidth=0.8)
    for k, (line, style) in enumerate(box, 1):
        ax.text(left + 1.5, top + k, literal(line), va="center", fontsize=points, **style)
    return bottom
