"""Plots of a design for long data: its weights, followers and balance, by period."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gpsvar.report.plots.balance import CHARACTER, MOST_ROWS, ROW, draw_balance
from gpsvar.report.plots.canvas import ARM_COLOURS, BLUE, GREY, PALETTE, literal, log_axis, panels

NAMED = 3  # the least balanced covariates, which get a colour


def draw_weights(tables: Sequence[tuple[str, pd.DataFrame]], period: str, label: str, ax: Any) -> Figure:
    """A panel for each titled table of quantiles, with a box for each period."""
    figure, axes = panels(ax, len(tables), size=(4.8, 3.8) if len(tables) > 1 else (6.4, 4.2))
    for (title, table), own in zip(tables, axes, strict=True):
        own.set(title=literal(title), ylabel=label)
        _period_axis(own, period)
        if table.empty:
            own.text(0.5, 0.5, "No one follows it", color=GREY, ha="center", transform=own.transAxes)
            continue
        at = table.index
        own.vlines(at, table["5%"], table["95%"], color=BLUE, linewidth=1, label="5% to 95%")
        own.bar(at, table["75%"] - table["25%"], 0.5, table["25%"], color=BLUE, alpha=0.4, label="Middle half")
        own.plot(at, table["mean"], "o", color="black", markersize=3, label="Mean")
        own.plot(at, table["largest"], "v", color=ARM_COLOURS[0], markersize=4, label="Largest")
        log_axis(own, "y")
        own.set_ylim(table["5%"].min() / 1.3, table["largest"].max() * 1.3)

    drawn = next((own for own in axes if own.lines), None)
    if drawn is not None:
        _legend_below(drawn, 4)
    return figure


def draw_followers(lines: Sequence[tuple[str, pd.Series, pd.Series]], period: str, label: str, ax: Any) -> Figure:
    """For each name, the people by period, and dashed their effective size."""
    figure, (ax,) = panels(ax)
    for (name, people, ess), colour in zip(lines, cycle(ARM_COLOURS), strict=False):
        ax.plot(people.index, people, "o-", color=colour, markersize=3, label=literal(name or label))
        ax.plot(ess.index, ess, "--", color=colour)
    ax.plot([], [], "--", color=GREY, label="Effective size")
    ax.set(ylabel=label, ylim=(0, None))
    _period_axis(ax, period)
    ax.legend(frameon=False)
    return figure


def draw_period_balance(
    overall: pd.DataFrame, by_period: Mapping[str, pd.DataFrame], threshold: float, measure: str, period: str, ax: Any
) -> Figure:
    """The Love plot, and a panel for each titled table of `period`, `covariate`, `after` and `std_err`."""
    if ax is not None and np.size(ax) == 1:
        by_period = {}
    width = max(4.8, 4.2 + CHARACTER * max(map(len, overall.index)) / 3)
    figure, axes = panels(ax, 1 + len(by_period), size=(width, max(3.8, 1.4 + ROW * min(len(overall), MOST_ROWS))))
    draw_balance([("Over all periods", overall, None)], threshold, measure, [], axes[0])

    named = overall["after"].nlargest(NAMED).index
    reach = 1.1 * max([threshold, *(table["after"].abs().max() for table in by_period.values())])
    for (title, table), own in zip(by_period.items(), axes[1:], strict=True):
        chance = 2 * table.groupby("period")["std_err"].median()
        own.fill_between(chance.index, -chance, chance, color="0.92", linewidth=0, label="Two standard errors")
        for limit in (-threshold, threshold):
            own.axhline(limit, color=GREY, linestyle="--", linewidth=0.8)

        after = table.pivot_table("after", "period", "covariate")
        own.plot(after.index, after.to_numpy(), ".-", color="0.7", linewidth=0.6, markersize=2)
        for name, colour in zip(named, PALETTE, strict=False):
            if name in after:
                own.plot(after.index, after[name], ".-", color=colour, label=literal(name))
        own.set(title=literal(title), ylabel="After the weights", ylim=(-reach, reach))
        _period_axis(own, period)
    if by_period:
        _legend_below(axes[1], 2)
    return figure


def _legend_below(ax: Axes, columns: int) -> None:
    ax.legend(frameon=False, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=columns)


def _period_axis(ax: Axes, name: str) -> None:
    ax.set_xlabel(literal(name))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
