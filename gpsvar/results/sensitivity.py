"""Bounds on an effect under a hidden confounder of some strength, as the user reads them."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_number
from gpsvar.data.labels import GivenLabels, check_distinct
from gpsvar.estimators.sensitivity import bias_factor, bounds, robustness_value
from gpsvar.inference.contrasts import critical_t
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.formats import confidence
from gpsvar.report.plots.sensitivity import Surface, draw_sensitivity_contours
from gpsvar.report.summary import Reported, Summary

USUAL_SHARE = 0.03


def read_shares(outcome_share: float | None, treatment_share: float | None) -> FloatArray:
    given = {"outcome_share": outcome_share, "treatment_share": treatment_share}
    shares = [
        check_number(name, USUAL_SHARE if share is None else share, 0, np.inf, closed=True)
        for name, share in given.items()
    ]
    for name, share in zip(given, shares, strict=True):
        if share >= 1:
            raise InputError(f"{name} is a share of a variance, below 1, not {share:g}. For 3% pass 0.03.")
    return np.array(shares)


class SensitivityNames(NamedTuple):
    """What a result calls things."""

    title: str
    treatment_variance: str  # what `treatment_share` is a share of
    benchmark: Callable[[GivenLabels], str | None]
    rows: Callable[[GivenLabels], list[str]]  # a name for each difference, even one that has no estimate


class Sensitivity(Reported):
    """Bounds on a difference under a hidden confounder, from a result's ``sensitivity``.

    The attributes are numbers, or Series if the result has several differences.

    Attributes
    ----------
    outcome_share, treatment_share
        The confounder's strength: the share that it explains of what the covariates leave of the outcome's variance,
        and the share of the weights' variance that would be due to it.
    robustness_value
        The least strength, if equal in both, that could bring the estimate to zero.
    robustness_limit
        The same for its one-sided 95% limit.
    """

    def __init__(
        self,
        estimates: Sequence[Estimates],
        shares: FloatArray,
        labelled: Callable[[pd.DataFrame], pd.DataFrame] | None,
        names: SensitivityNames,
    ) -> None:
        """Each of `estimates` is a difference and its σν, and has a row of `shares`. `labelled` indexes such rows."""
        self._estimates, self._shares, self._names = estimates, shares, names
        table = pd.DataFrame(shares, columns=["outcome_share", "treatment_share"]).assign(
            estimate=[each.values[0] for each in estimates],
            robustness_value=[robustness_value(each, 0) for each in estimates],
            robustness_limit=[robustness_value(each, critical_t(each.df[0], 0.1)) for each in estimates],
            place=range(len(estimates)),
        )
        self._one, self._table = labelled is None, table if labelled is None else labelled(table)
        self._places = self._table.pop("place")
        self.outcome_share, self.treatment_share, _, self.robustness_value, self.robustness_limit = (
            float(column.iloc[0]) if self._one else column for _, column in self._table.items()
        )

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The rows `lower` and `upper`, which bound the difference.

        Each limit is one-sided. So the effect lies above the lower bound's `ci_lower` with confidence 1 − alpha, and
        below the upper bound's `ci_upper` with the same.
        """
        check_number("alpha", alpha, 0, 0.5)
        frames = []
        for each, shares in zip(self._estimates, self._shares, strict=True):
            values, errors = bounds(each, bias_factor(*shares) * np.array([-1, 1]))
            reach = critical_t(each.df[0], 2 * alpha) * errors
            columns = {"estimate": values, "std_err": errors, "ci_lower": values - reach, "ci_upper": values + reach}
            frames.append(pd.DataFrame(columns, index=["lower", "upper"]))
        if self._one:
            return frames[0]
        ordered = [frames[0] * np.nan if np.isnan(place) else frames[int(place)] for place in self._places]
        return pd.concat(ordered, keys=self._places.index)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The bounds, and how strong a confounder would have to be to explain the estimate away."""
        table, benchmark = self._table.dropna(), self._names.benchmark(None)
        shares = table.drop(columns="estimate").map("{:.1%}".format)
        tables = {f"Bounds, with one-sided {confidence(alpha)} limits": self.summary_frame(alpha).dropna()}
        facts: dict[str, Any] = {"Confounder": benchmark or "as strong as the shares given"}
        if self._one:
            outcome, treatment, value, limit = shares.iloc[0]
            facts["Its shares"] = f"{outcome} of the outcome, {treatment} of the treatment"
            facts["Difference"] = float(table["estimate"].iloc[0])
            facts["Robustness value"] = f"{value}, and {limit} for the one-sided 95% limit"
        else:
            tables["Strengths"] = shares.assign(estimate=table["estimate"])
        notes = [
            "A share is the part that the confounder explains of what the covariates leave: of the outcome's variance, "
            f"and of {self._names.treatment_variance}. The bounds take its worst possible form.",
            "A confounder whose two shares are both below the robustness value cannot bring the difference to zero.",
        ]
        if benchmark and not self._shares.all():
            notes.insert(
                0,
                "The benchmark adds nothing to one of the two models, so its bounds can be the estimate itself. That "
                "shows no robustness: choose a covariate that predicts both the treatment and the outcome.",
            )
        return Summary(f"Sensitivity of {self._names.title}", facts, tables, notes)

    def plot(self, *, alpha: float = 0.05, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """Contours of the bound that lies toward zero, over the confounder's two shares.

        `labels` renames the benchmark, subgroups and arms, as for ``table_one``.
        """
        check_number("alpha", alpha, 0, 0.5)
        panels, titles = {}, list(compress(self._names.rows(labels), self._places.notna()))
        check_distinct(titles)
        for title, place in zip(titles, self._places.dropna().astype(int), strict=True):
            each, shares = self._estimates[place], self._shares[place]
            grid = np.linspace(0, min(1.6 * max(*shares, robustness_value(each, 0), 0.02), 0.95), 120)
            side = np.copysign(1, each.values[0])
            values, errors = bounds(each, -side * bias_factor(grid[:, None], grid))
            limits = values - side * critical_t(each.df[0], 2 * alpha) * errors
            panels[title] = Surface(grid, values, limits, shares)
        return draw_sensitivity_contours(panels, self._names.benchmark(labels) or "The shares given", alpha, ax)

    def _headline(self) -> str:
        return self._names.title + (f", robustness value {self.robustness_value:.1%}" if self._one else "")
