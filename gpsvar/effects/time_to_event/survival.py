"""Each arm's risk over time, as the user reads it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from gpsvar.data.errors import InputError, check_flag, check_number, warn
from gpsvar.effects.arm_result import ArmResult, as_in_r
from gpsvar.effects.comparisons import Comparisons
from gpsvar.effects.result import Part
from gpsvar.effects.subgroups import Subgroups
from gpsvar.effects.time_to_event.arm_risks import ArmRisks
from gpsvar.effects.time_to_event.hazard_ratio import HazardRatio
from gpsvar.effects.time_to_event.questions import Question
from gpsvar.effects.time_to_event.times import read_times, round_times
from gpsvar.inference.arm_contrasts import ArmEstimates
from gpsvar.inference.contrasts import report
from gpsvar.inference.hypothesis import HypothesisTest, max_t_test
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.families import POISSON
from gpsvar.numerics.threads import one_thread
from gpsvar.report import survival_plots
from gpsvar.report.summary import Summary, number
from gpsvar.stages import ArmWeighting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCALES = ("difference", "ratio")
COLUMNS = ["estimate", "std_err", "ci_lower", "ci_upper", "pvalue"]
REPORTED, DRAWN, SHOWN = 12, 100, 5  # the most times of a frame by default, of a plot and of a summary
PLAINLY = 0.01  # the level at which hazards are said not to be proportional


class Survival(ArmResult):
    """Each arm's risk of an event over time, from a design's ``survival``."""

    @one_thread
    def __init__(self, parts: Subgroups[Part[ArmWeighting]], times: ArrayLike | None, compared: Comparisons) -> None:
        parts, asked = parts.map(as_in_r), None if times is None else read_times(times)
        latest = None if asked is None else ("times", asked[-1])
        self._risks = parts.map(lambda part: ArmRisks(part.design, part.outcome, latest))
        super().__init__(parts, self._risks.map(lambda risks: risks.model))
        self._asked, self._compared = asked, compared
        self._follow_up = next(iter(self._risks.values.values())).follow_up

    def _curve(self, risks: ArmRisks, times: FloatArray) -> ArmEstimates:
        """The risks, with each arm's made to rise by isotonic regression (Westling and others 2020)."""
        arms = risks.at(Question(times))
        values = arms.means.values.reshape(len(times), -1)
        rising = np.transpose([isotonic_regression(column).x for column in values.T])
        return self._estimates([replace(arms, means=replace(arms.means, values=rising.ravel()))])

    def _end(self, risks: ArmRisks) -> float:
        """Of the plot and of the test."""
        return risks.exits.well_followed if self._asked is None or not self._asked[-1] else float(self._asked[-1])

    @cached_property
    @one_thread
    def _curves(self) -> list[tuple[FloatArray, ArmEstimates]]:
        risks = list(self._risks.values.values())
        if self._asked is None:
            longest = max(risks, key=lambda each: each.exits.well_followed)
            common = _round_times(longest)
            grids = [common[common <= each.exits.well_followed] for each in risks]
            grids = [grid if grid.size else _round_times(each) for grid, each in zip(grids, risks, strict=True)]
        else:
            grids = [self._asked] * len(risks)
        return [(times, self._curve(each, times)) for each, times in zip(risks, grids, strict=True)]

    @one_thread
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The risks and their `difference` and `ratio`, indexed by time and then by row.

        `ci_lower` and `ci_upper` hold at each time, and `band_lower` and `band_upper` at all these times at once.
        `at_risk` counts the rows in use that are still followed. A ratio's `std_err` is that of its log.
        """
        frames = []
        for risks, (times, estimates) in zip(self._risks.values.values(), self._curves, strict=True):
            rows = self._compared.rows(estimates, SCALES, alpha, band=True)
            counts = risks.exits.at_risk(times).T[list(risks.design.sample.levels)]
            frame = pd.concat(rows.values()).reindex(columns=[*COLUMNS, "band_lower", "band_upper"])
            frame["at_risk"] = np.r_[
                counts.ravel(), np.tile(counts[np.array(self._compared.pairs)].sum(axis=1).ravel(), len(SCALES))
            ]
            frame = frame.iloc[np.arange(len(frame)).reshape(len(rows), -1).T.ravel()]
            index = pd.MultiIndex(
                [times, pd.Index(list(rows))],
                np.divmod(np.arange(len(frame)), len(rows)),
                names=[self._follow_up.time_name, None],
            )
            frames.append(frame.set_axis(index))
        return self._groups.joined(frames)

    @one_thread
    def restricted_mean(self, horizon: float, alpha: float = 0.05) -> pd.DataFrame:
        """The mean time lived free of the event up to a horizon. With ``cause=``, the time lost to that cause.

        The name of the columns says which. A ratio's `std_err` is that of its log. A subgroup whose follow-up ends
        sooner gets empty cells and a warning.
        """
        horizon, follow_up = check_number("horizon", horizon, 0), self._follow_up

        def table(risks: ArmRisks) -> pd.DataFrame:
            risks.exits.check("horizon", horizon)
            shares = self._estimates([risks.at(Question(np.array([horizon]), lost=True))])
            if not follow_up.by_cause:
                shares = replace(shares, means=replace(shares.means, values=1 - shares.means.values))
            rows = self._compared.rows(shares, SCALES, alpha, band=False)
            frame = pd.concat(rows.values()).set_axis(list(rows))
            frame.iloc[: -len(self._compared.pairs), :4] *= horizon  # all but the ratios
            return frame

        tables, what = self._risks.map(table), "lost to" if follow_up.by_cause else "free of"
        for level in (level for level in tables.failures if level in self._risks.values):
            warn(f"There is no restricted mean where {self._by} is {level}. {tables.failures[level]}")
        name = f"{follow_up.time_name} {what} {follow_up.event_name}, up to {horizon:g}"
        return tables.joined(list(tables.values.values())).rename_axis(columns=name)

    @one_thread
    def hazard_ratio(self, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The treated against controls, from a Cox model on the treatment alone under the design's weights.

        It is cause-specific, and uses neither the outcome model nor one of censoring. Its `std_err` is that of its
        log. With ``by=`` there is a row for each subgroup, and with three or more arms for each against the reference.
        """
        compared = self._compared
        ratios = self._groups.holding(self._parts).map(lambda part: HazardRatio(part.original, part.outcome))
        frames = [report(ratio.log_ratios(compared.pairs), POISSON, "ratio", alpha) for ratio in ratios.values.values()]
        if compared.several:
            return ratios.joined(
                [frame.set_axis([compared.label(p, "ratio") for p in compared.pairs]) for frame in frames]
            )
        return frames[0].iloc[0].rename("hazard_ratio") if self._by is None else ratios.rows(pd.concat(frames))

    @one_thread
    def _equality(self) -> list[HypothesisTest]:
        tests = []
        for risks, (shown, estimates) in zip(self._risks.values.values(), self._curves, strict=True):
            times = round_times(risks.follow_up, self._end(risks), REPORTED)
            times = times if self._asked is None else np.union1d(times, [self._end(risks)])
            curve, pairs = (
                estimates if np.array_equal(times, shown) else self._curve(risks, times),
                self._compared.every_pair,
            )
            gaps = curve.contrast(pairs, "difference")
            matrix = np.kron(np.vstack([np.eye(len(times)), np.full(len(times), 1 / len(times))]), np.eye(len(pairs)))
            title = f"Test that the arms' risks are equal at all times up to {times[-1]:g}"
            tests.append(max_t_test(title, gaps.transformed(matrix @ gaps.values, matrix)))
        return tests

    def test_equal(self) -> HypothesisTest | pd.DataFrame:
        """Test that the arms have one curve. With ``by=``, a row each.

        It takes the largest |t| among the differences at round times and their mean, up to the last of any
        ``times=``. So it keeps its power where curves cross.
        """
        return self._tests(self._equality())

    @one_thread
    def summary(self, alpha: float = 0.05) -> Summary:
        """The risks at a few times and the hazard ratio, with anything that bears on them."""
        frame, own, shown, tables = self.summary_frame(alpha).dropna(how="all"), [], [], {}
        for part, risks, (times, _), test in zip(
            self._parts, self._risks.values.values(), self._curves, self._equality(), strict=True
        ):
            notes = [f"{test.title}: p = {number(test.pvalue)}.", *_hazard_notes(part, self._compared)]
            own.append([*notes, *(risks.model.notes if risks.model else ()), *risks.cautions(times[-1])])
            step = -(-len(times) // SHOWN) if self._asked is None else 1
            shown.append(
                np.repeat(
                    np.arange(1, len(times) + 1) % step == 0,
                    len(self._compared.names) + len(SCALES) * len(self._compared.pairs),
                )
            )
        facts, notes = self._arm_overview(own, [risks.sizes for risks in self._risks.values.values()])
        counts = np.sum([_endings(risks) for risks in self._risks.values.values()], axis=0)
        for ending, count in zip(("Events", "Competing events", "Censored"), counts, strict=True):
            facts[ending] = self._compared.counted(count) if count.any() else None
        facts["Family"] = None
        frame = frame.loc[np.concatenate(shown), [*COLUMNS, "at_risk"]]
        tables[f"Risks, with {100 * (1 - alpha):g}% intervals"] = frame.astype({"at_risk": int})
        with suppress(InputError):  # the notes say why
            ratio, kind = self.hazard_ratio(alpha), "Cause-specific hazard" if counts[1].any() else "Hazard"
            caption = f"{kind} ratio over all follow-up, from the design alone"
            tables[caption] = ratio.to_frame().T if ratio.ndim == 1 else ratio
        notes.append("A ratio's std_err is that of its log. Counts are of the rows in use, without their weights.")
        return Summary(
            f"Risk of {self._outcome.name} over {self._follow_up.time_name}, by {self._treatment}", facts, tables, notes
        )

    @one_thread
    def plot(
        self,
        *,
        alpha: float = 0.05,
        survival: bool = False,
        band: bool = True,
        labels: Mapping[Any, str] | None = None,
        ax: Any = None,
    ) -> "Figure":
        """Each arm's curve over the numbers at risk, with a panel for each subgroup.

        Parameters
        ----------
        survival : bool
            Whether to draw one minus the risk. With competing events that is no one's survival, and is refused.
        band : bool
            Whether the shading holds at all the times drawn at once, or at each.
        labels : dict, optional
            Names for the arms, such as ``{"treated": "Tamoxifen", "control": "None"}``.
        """
        check_flag("survival", survival)
        check_flag("band", band)
        follow_up, names, panels = self._follow_up, _arm_names(self._compared, labels), {}
        for level, risks in self._risks.values.items():
            if survival and not (risks.follow_up.event | risks.follow_up.censored).all():
                raise InputError("With competing events, one minus a risk is not survival. Leave out survival=True.")
            times = _drawn_times(risks, self._end(risks))
            rows = self._compared.rows(self._curve(risks, times), (), alpha, band=band)
            panels[None if self._by is None else f"{self._by}: {level}"] = [
                survival_plots.Arm(names[name], times, _drawn_limits(rows[name], band), risks.exits.times[arm])
                for arm, name in risks.design.sample.levels.items()
            ]
        shading = f"{100 * (1 - alpha):g}% {'simultaneous band' if band else 'pointwise interval'}"
        treatment = None if labels else self._treatment
        return survival_plots.curves(
            panels, follow_up.time_name, follow_up.event_name, treatment, shading, survival, ax
        )

    def _headline(self) -> str:
        groups = "" if self._by is None else f", by {self._by}"
        return f"{self._treatment} on the risk of {self._outcome.name} over {self._follow_up.time_name}{groups}"


def _round_times(risks: ArmRisks) -> FloatArray:
    return round_times(risks.follow_up, risks.exits.well_followed, REPORTED)


def _drawn_times(risks: ArmRisks, end: float) -> FloatArray:
    """Every time of an event if they are few, and else some by rank and some evenly."""
    follow_up = risks.follow_up
    times = np.unique(follow_up.time[follow_up.event & (follow_up.time <= end)])
    if len(times) > DRAWN:
        shares = np.linspace(0, 1, DRAWN // 2)
        times = np.r_[np.quantile(times, shares, method="lower"), shares[1:] * end]
    return np.union1d(times, [end])


def _drawn_limits(frame: pd.DataFrame, band: bool) -> FloatArray:
    """A risk never falls, so a band that holds it still does when made to rise, and is narrower."""
    if not band:
        return frame[["estimate", "ci_lower", "ci_upper"]].to_numpy().T
    return np.array([frame["estimate"], frame["band_lower"].cummax(), frame["band_upper"][::-1].cummin()[::-1]])


def _arm_names(compared: Comparisons, labels: Mapping[Any, str] | None) -> dict[Any, str]:
    if not isinstance(labels, Mapping | None):
        raise InputError(f'labels must be a dict, such as {{"treated": "Drug", "control": "Placebo"}}, not {labels!r}.')
    given = {compared.names[compared.place("A key of labels", key)]: str(text) for key, text in (labels or {}).items()}
    return {name: str(name) if compared.several else name.capitalize() for name in compared.names} | given


def _endings(risks: ArmRisks) -> IntArray:
    """The numbers with the event, with a competing event and censored, in a column for each arm."""
    design, follow_up = risks.design, risks.follow_up
    endings = np.array([follow_up.event, ~follow_up.event & ~follow_up.censored, follow_up.censored])
    return np.transpose(
        [endings[:, (design.arms == arm) & (design.weights > 0)].sum(axis=1) for arm in design.sample.levels]
    )


def _hazard_notes(part: Part[ArmWeighting], compared: Comparisons) -> list[str]:
    try:
        drifts = report(HazardRatio(part.original, part.outcome).drifts(compared.pairs), POISSON, "difference", 0.05)
    except InputError as error:
        return [str(error)]
    ratios = [f"the ratio {compared.label(p, 'ratio')}" if compared.several else "their ratio" for p in compared.pairs]
    return [
        f"The hazards are plainly not proportional: {ratio} "
        f"{'rises' if drift.estimate > 0 else 'falls'} with time (p = {number(drift.pvalue)}). Report the risks or "
        "the restricted mean, and not one hazard ratio."
        for ratio, drift in zip(ratios, drifts.itertuples(), strict=True)
        if drift.pvalue < PLAINLY / len(compared.pairs)
    ]
