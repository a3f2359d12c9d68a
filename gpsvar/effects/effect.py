"""The effect of a binary treatment."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpsvar.data.records import ArmWeighting
from gpsvar.effects.arm_means import arm_means
from gpsvar.effects.result import Part, Result, subgroup
from gpsvar.inference.contrasts import SCALES, contrast, report
from gpsvar.inference.estimates import Estimates, from_influence
from gpsvar.inference.hypothesis import HypothesisTest, wald_test
from gpsvar.numerics.threads import one_thread
from gpsvar.report import effect_plots
from gpsvar.report.summary import Summary, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Effect(Result[ArmWeighting]):
    """The effect of a binary treatment, from a design's ``effect``.

    `estimate`, `std_err` and `pvalue` are for the difference in means, treated minus control. With ``by=``
    each is a Series, with an entry for each subgroup.
    """

    @one_thread
    def __init__(self, parts: Sequence[Part[ArmWeighting]], by: Hashable | None) -> None:
        super().__init__(parts, by)
        means = []
        for part in parts:
            with subgroup(by, part.level):
                means.append(arm_means(part.design, part.outcome))
        self._notes, self._sizes = [mean.notes for mean in means], sum(mean.sizes for mean in means)
        # Subgroups share the treatment model, so every row can move every estimate.
        influence = np.hstack([mean.influence for mean in means])
        values = np.concatenate([mean.values for mean in means])
        clusters = parts[0].design.fit.chain.clusters
        self._means = from_influence(values, [(slice(None), influence)], clusters)
        if clusters is not None:  # a mean is only as well known as its own clusters allow
            df = np.concatenate([mean.clusters for mean in means]) - 1
            factor = np.sqrt((1 + 1 / df) / (1 + 1 / self._means.df))
            self._means = replace(self._means, covariance=self._means.covariance * np.outer(factor, factor), df=df)

    def _contrasts(self, scale: str) -> Estimates:
        return contrast(self._means, self._family, scale, np.kron(np.eye(len(self._parts)), [1, -1]))

    def _contrast_frame(self, scale: str = "difference", alpha: float = 0.05) -> pd.DataFrame:
        levels = pd.Index([part.level for part in self._parts], name=self._by)
        return report(self._contrasts(scale), self._family, scale, alpha).set_axis(levels)

    def _difference(self, column: str) -> float | pd.Series:
        values = self._contrast_frame()[column]
        return float(values.iloc[0]) if self._by is None else values

    @property
    def estimate(self) -> float | pd.Series:
        """The difference in means."""
        return self._difference("estimate")

    @property
    def std_err(self) -> float | pd.Series:
        """The standard error of the difference."""
        return self._difference("std_err")

    @property
    def pvalue(self) -> float | pd.Series:
        """The two-sided p-value for no difference."""
        return self._difference("pvalue")

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float] | pd.DataFrame:
        """The lower and upper limit of the difference; with ``by=``, a row of them for each subgroup."""
        limits = self._contrast_frame(alpha=alpha)[["ci_lower", "ci_upper"]]
        return (float(limits.iat[0, 0]), float(limits.iat[0, 1])) if self._by is None else limits

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The rows `treated`, `control` and `difference`, and `ratio` and `odds_ratio` where they apply.

        A ratio's `std_err` is that of its log. The arms' means have no `pvalue`.
        """
        scales, count = SCALES[self._family.name], len(self._parts)
        means = report(self._means, self._family, None, alpha)
        rows = pd.concat([means, *(report(self._contrasts(s), self._family, s, alpha) for s in scales)])
        positions = [[2 * k, 2 * k + 1, *range(2 * count + k, len(rows), count)] for k in range(count)]
        return self._joined([rows.iloc[at].set_axis(["treated", "control", *scales]) for at in positions])

    def test_interaction(self, *, scale: str = "difference") -> HypothesisTest:
        """A Wald test that the effect, on `scale`, is the same in every subgroup."""
        self._check_subgroups()
        steps = np.diff(np.kron(np.eye(len(self._parts)), [1, -1]), axis=0)
        gaps = contrast(self._means, self._family, scale, steps)
        title = f"Test that the {scale.replace('_', ' ')} is the same for every {self._by}"
        return wald_test(title, gaps.values, gaps.covariance, gaps.df.min())

    def summary(self, alpha: float = 0.05) -> Summary:
        """The estimates, with anything about overlap, balance or sample size that bears on them."""
        facts, notes = self._overview(self._notes)
        facts["Effective sizes"] = "{:,.0f} treated, {:,.0f} controls".format(*np.ravel(self._sizes))
        if len(self._parts) > 1:
            facts["Same difference in all"] = f"p = {number(self.test_interaction().pvalue)}"
        design = self._parts[0].design
        if self._outcome.covariates is None and design.fit.learned:
            notes.insert(
                0,
                "This interval cannot be trusted: noise in learned or imported scores biases an estimate that has "
                f'no outcome model, calibrated or not. Use effect("{self._outcome.name}"), which is doubly robust.',
            )
        if len(SCALES[self._family.name]) > 1:
            notes.append("A ratio's std_err is that of its log.")
        title = f"Effect of {self._treatment} on {self._outcome.name}"
        return Summary(title, facts, {f"{100 * (1 - alpha):g}% intervals": self.summary_frame(alpha)}, notes)

    def plot(self, *, scale: str = "difference", alpha: float = 0.05, ax: Any = None) -> "Figure":
        """A forest plot of the effect, with a line for each subgroup."""
        frame = self._contrast_frame(scale, alpha)
        if self._by is None:
            frame = frame.set_axis([self._treatment])
        return effect_plots.forest(frame, self._outcome.name, scale, ax)

    def _headline(self) -> str:
        what = f"{self._treatment} on {self._outcome.name}"
        if self._by is not None:
            return f"{what}, by {self._by}"
        lower, upper = self.conf_int()
        return f"{what}, {self.estimate:.4g} (95% interval {lower:.4g} to {upper:.4g})"
