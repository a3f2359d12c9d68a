"""The effect of a binary treatment."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.effects.arm_means import ARMS, ArmMeans, arm_means
from gpsvar.effects.odd_values import heavy_row_notes
from gpsvar.effects.result import Part, Result
from gpsvar.effects.subgroups import Subgroups
from gpsvar.inference.contrasts import SCALES, check_scale, contrast
from gpsvar.inference.hypothesis import HypothesisTest, wald_test
from gpsvar.inference.linearized import side_by_side
from gpsvar.inference.sampling import sampling_of
from gpsvar.inference.two_arms import FIRST_LESS_SECOND, TwoArms, allow_for_ends
from gpsvar.numerics.threads import one_thread
from gpsvar.report import effect_plots
from gpsvar.report.summary import Summary, number
from gpsvar.stages import ArmWeighting

if TYPE_CHECKING:
    from matplotlib.figure import Figure


SMALL_ARM = 100  # an effective size below which the plain sandwich runs short
FEW_DF = 30


class Effect(Result[ArmWeighting]):
    """The effect of a binary treatment, from a design's ``effect``.

    `estimate`, `std_err` and `pvalue` are for the difference in means, treated minus control. With ``by=``
    each is a Series, with an entry for each subgroup.
    """

    @one_thread
    def __init__(self, parts: Subgroups[Part[ArmWeighting]]) -> None:
        parts = parts.map(_as_in_r)
        fitted = parts.map(lambda part: arm_means(part.design, part.outcome))
        super().__init__(parts, fitted.map(lambda arms: arms.model))
        arms = list(fitted.values.values())
        # Subgroups share the treatment model, so every row can move every estimate.
        sampling = sampling_of(self._parts[0].design.fitted_sample)
        means = side_by_side([each.means for each in arms]).estimates(sampling, self._outcome)
        at_end, exposures = np.array([each.at_end for each in arms]), np.array([each.exposures for each in arms])
        # Follow-up that ends at an event makes counts seem less variable than they are.
        event_size = max(self._outcome.event_size, float(self._outcome.is_rate))
        self._means, sizes = allow_for_ends(means, self._family, at_end, exposures, event_size)
        self._pairs = [
            TwoArms(self._means.take([2 * k, 2 * k + 1]), self._family, at_end[k], sizes[k], self._outcome.small_sample)
            for k in range(len(arms))
        ]
        self._sizes, self._heaviest = [each.sizes for each in arms], [_heaviest_row(each) for each in arms]

    def _contrast_frame(self, scale: str = "difference", alpha: float = 0.05) -> pd.DataFrame:
        check_scale(scale, self._family)
        frames = [pair.compared(scale, alpha) for pair in self._pairs]
        return frames[0] if self._by is None else self._groups.rows(pd.concat(frames))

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
        scales = SCALES[self._family.name]
        frames = [pd.concat([pair.arms(alpha), *(pair.compared(s, alpha) for s in scales)]) for pair in self._pairs]
        return self._groups.joined([frame.set_axis([*ARMS.values(), *scales]) for frame in frames])

    def test_interaction(self, *, scale: str = "difference") -> HypothesisTest:
        """A Wald test that the effect, on `scale`, is the same in every subgroup."""
        self._check_subgroups()
        if scale != "difference" and any(pair.at_end.any() for pair in self._pairs):
            raise InputError(
                f'An arm of a subgroup has no {scale}, as its outcome does not vary. Use scale="difference".'
            )
        steps = np.diff(np.kron(np.eye(len(self._parts)), [1, -1]), axis=0)
        gaps = contrast(self._means, self._family, scale, steps)
        title = f"Test that the {scale.replace('_', ' ')} is the same for every {self._by}"
        return wald_test(title, gaps.values, gaps.covariance, gaps.df.min())

    def summary(self, alpha: float = 0.05) -> Summary:
        """The estimates, with anything about overlap, balance or sample size that bears on them."""
        facts, notes = self._overview([self._cautions(k) for k in range(len(self._parts))])
        facts["Effective sizes"] = "{:,.0f} treated, {:,.0f} controls".format(*np.sum(self._sizes, axis=0))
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

    def _cautions(self, k: int) -> list[str]:
        part, pair, model, notes = self._parts[k], self._pairs[k], list(self._groups.values.values())[k], []
        for name, mean, at_end, size in zip(ARMS.values(), pair.means.values, pair.at_end, self._sizes[k], strict=True):
            if at_end:
                notes.append(
                    f"{self._outcome.name} is {mean:g} throughout the {name} arm. The limits are Wilson's on its "
                    "effective size, combined as by Newcombe, and a ratio has only one."
                )
            if size < SMALL_ARM:
                narrow = "" if self._outcome.small_sample else ", so these plain intervals may be too narrow"
                notes.append(f"The effective sample size of the {name} arm is small, {size:.0f}{narrow}.")
        (df,) = contrast(pair.means, self._family, "difference", FIRST_LESS_SECOND).df
        if df < FEW_DF:
            notes.append(
                f"Few rows or clusters carry the difference, so its t quantile has {df:.1f} degrees of freedom."
            )
        place, share = self._heaviest[k]
        notes += heavy_row_notes(part.design, part.outcome, part.design.fitted_sample.rows[place], share)
        return notes + list(() if model is None else model.notes)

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


def _as_in_r(part: Part[ArmWeighting]) -> Part[ArmWeighting]:
    """The design alone, on independent rows, keeps the plain errors that users can check against WeightIt's."""
    plain = part.outcome.covariates is None and part.design.sample.clusters is None
    return replace(part, outcome=replace(part.outcome, small_sample=False)) if plain else part


def _heaviest_row(arms: ArmMeans) -> tuple[int, float]:
    """The place of the row with the largest influence on the difference, and its share of the squares."""
    squares = (arms.means.influence[:] @ FIRST_LESS_SECOND[0]) ** 2
    return int(squares.argmax()), float(squares.max() / (squares.sum() or 1))
