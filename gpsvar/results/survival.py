"""Each arm's risk over time, as the user reads it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, check_number, warn
from gpsvar.data.labels import GivenLabels, arm_names, labelled_arms, treatment_name
from gpsvar.data.notes import Note, Severity
from gpsvar.estimators.follow_up import Exits, read_times, round_times
from gpsvar.estimators.hazard_ratio import HazardRatio
from gpsvar.estimators.survival import ArmRisks
from gpsvar.inference.arm_contrasts import ArmEstimates, Pair
from gpsvar.inference.contrasts import report
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest, max_t_test
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.families import POISSON
from gpsvar.numerics.parallel import one_thread
from gpsvar.outcome.time_steps import RiskTimes
from gpsvar.report.formats import COLUMNS, confidence, p_equals
from gpsvar.report.plots.survival import ArmCurve, draw_survival_curves
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary, answers, first_answers
from gpsvar.results.arm_result import ArmResult
from gpsvar.results.comparisons import Comparisons
from gpsvar.results.poolable import Description
from gpsvar.results.subgroups import Subgroups
from gpsvar.stages import Analysis, ArmWeighting

SCALES = ("difference", "ratio")
REPORTED, DRAWN, SHOWN = 12, 100, 5  # the most times of a frame by default, of a plot and of a summary
PLAINLY = 0.01  # the level at which hazards are said not to be proportional


class Survival(ArmResult):
    """Each arm's risk of an event over time, from a design's ``survival``."""

    @one_thread
    def __init__(
        self, parts: Subgroups[Analysis[ArmWeighting]], times: ArrayLike | None, compared: Comparisons
    ) -> None:
        asked = None if times is None else read_times(times)
        latest = None if asked is None else ("times", asked[-1])
        fitted = parts.map(lambda part: ArmRisks(part.design, part.outcome, latest))
        super().__init__(parts, fitted.map(lambda risks: risks.model))
        self._risks, self._asked, self._compared = list(fitted.values.values()), asked, compared
        self._follow_up = self._risks[0].follow_up

    def _keep(self, places: IntArray) -> None:
        self._risks = [self._risks[k] for k in places]

    def _gather(self) -> None:
        """Take all the times that were asked for. The default ones end where any data set's would."""
        if asked := [source._asked for source in self._sources if source._asked is not None]:
            self._asked = read_times(np.unique(np.concatenate(asked)))
            for k in range(len(self._parts)):
                self._check(k, "times", self._asked[-1])

    def _chief(self) -> list[Estimates]:
        return [estimates.contrast(self._compared.pairs, "difference") for _, estimates in self._curves]

    def _in_each(self, k: int) -> list[ArmRisks]:
        """A subgroup's risks in each data set. Methods take a subgroup by its place, k."""
        return [source._risks[k] for source in self._sources]

    def _each_subgroup[Value](self, function: Callable[[int], Value]) -> Subgroups[Value]:
        return self._groups.holding(range(len(self._parts))).map(function)

    def _check(self, k: int, option: str, time: float) -> None:
        min((risks.exits for risks in self._in_each(k)), key=lambda exits: exits.end).check(option, time)

    def _exits(self, k: int) -> Exits:
        """Of m data sets, every m-th exit of them all. The numbers at risk are then the rounded means."""
        exits, each = copy(self._risks[k].exits), [risks.exits.times for risks in self._in_each(k)]
        if (m := len(each)) > 1:
            exits.times = [np.sort(np.concatenate(arm))[-1 - m // 2 :: -m][::-1] for arm in zip(*each, strict=True)]
        return exits

    def _curve(self, k: int, times: FloatArray) -> ArmEstimates:
        return self._read(lambda source: source._rising(k, times))

    def _rising(self, k: int, times: FloatArray) -> ArmEstimates:
        """The risks, with each arm's made to rise by isotonic regression (Westling and others 2020)."""
        arms = self._risks[k].at(RiskTimes(times))
        values = arms.means.values.reshape(len(times), -1)
        rising = np.transpose([isotonic_regression(column).x for column in values.T])
        return self._estimates([replace(arms, means=replace(arms.means, values=rising.ravel()))])

    def _end(self, k: int) -> float:
        """Of the default times, the plot and the test."""
        if self._asked is None or not self._asked[-1]:
            return min(risks.well_followed for risks in self._in_each(k))
        return float(self._asked[-1])

    def _round_times(self, k: int) -> FloatArray:
        return round_times(self._risks[k].follow_up, self._end(k), REPORTED)

    @cached_property
    @one_thread
    def _curves(self) -> list[tuple[FloatArray, ArmEstimates]]:
        places = range(len(self._parts))
        if self._asked is None:
            common = self._round_times(max(places, key=self._end))
            grids = [common[common <= self._end(k)] for k in places]
            grids = [grid if grid.size else self._round_times(k) for k, grid in enumerate(grids)]
        else:
            grids = [self._asked] * len(places)
        return [(times, self._curve(k, times)) for k, times in enumerate(grids)]

    @one_thread
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The risks and their `difference` and `ratio`, indexed by time and then by row.

        `ci_lower` and `ci_upper` hold at each time, and `band_lower` and `band_upper` at all these times at once.
        `at_risk` counts the rows in use that are still followed. A ratio's `std_err` is that of its log.
        """
        frames = []
        for k, (times, estimates) in enumerate(self._curves):
            rows = self._compared.rows(estimates, SCALES, alpha, band=True)
            counts = self._exits(k).at_risk(times).T[list(self._parts[k].design.sample.levels)]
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

        def table(k: int) -> pd.DataFrame:
            self._check(k, "horizon", horizon)
            shares = self._read(lambda source: source._shares(k, horizon))
            rows = self._compared.rows(shares, SCALES, alpha, band=False)
            frame = pd.concat(rows.values()).set_axis(list(rows))
            frame.iloc[: -len(self._compared.pairs), :4] *= horizon  # all but the ratios
            return frame

        tables, what = self._each_subgroup(table), "lost to" if follow_up.by_cause else "free of"
        for level in (level for level in tables.failures if level in self._groups.values):
            warn(f"There is no restricted mean where {self._by} is {level}. {tables.failures[level]}")
        name = f"{follow_up.time_name} {what} {follow_up.event_name}, up to {horizon:g}"
        return tables.joined(list(tables.values.values())).rename_axis(columns=name)

    def _shares(self, k: int, horizon: float) -> ArmEstimates:
        """The restricted means, as shares of the horizon."""
        lost = self._estimates([self._risks[k].at(RiskTimes(np.array([horizon]), lost=True))])
        return (
            lost if self._follow_up.by_cause else replace(lost, means=replace(lost.means, values=1 - lost.means.values))
        )

    def _of_cox(self, k: int, question: Callable[[HazardRatio, Sequence[Pair]], Estimates]) -> Estimates:
        def answer(source: Survival) -> Estimates:
            part = source._parts[k]
            return question(HazardRatio(part.original, part.outcome), self._compared.pairs)

        return self._read(answer)

    @one_thread
    def hazard_ratio(self, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The treated against controls, from a Cox model on the treatment alone under the design's weights.

        It is cause-specific, and uses neither the outcome model nor one of censoring. Its `std_err` is that of its
        log. With ``by=`` there is a row for each subgroup, and with three or more arms for each against the reference.
        """
        compared = self._compared
        ratios = self._each_subgroup(lambda k: self._of_cox(k, HazardRatio.log_ratios))
        both, count = (report(ratio, POISSON, "ratio", alpha) for ratio in ratios.values.values()), len(compared.pairs)
        frames = [frame[:count].assign(std_err=frame["std_err"].to_numpy()[count:]) for frame in both]
        if compared.several:
            return ratios.joined(
                [frame.set_axis([compared.label(p, "ratio") for p in compared.pairs]) for frame in frames]
            )
        return frames[0].iloc[0].rename("hazard_ratio") if self._by is None else ratios.rows(pd.concat(frames))

    @one_thread
    def _equality(self) -> list[HypothesisTest]:
        tests = []
        for k, (shown, estimates) in enumerate(self._curves):
            times = self._round_times(k)
            times = times if self._asked is None else np.union1d(times, [self._end(k)])
            curve, pairs = (
                estimates if np.array_equal(times, shown) else self._curve(k, times),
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
    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The risks at a few times and the hazard ratio, with anything that bears on them.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        own, ends = list(map(self._hazard_notes, range(len(self._parts)))), [times[-1] for times, _ in self._curves]
        facts, said = self._described(lambda source: source._description(own, ends))
        tables = {f"Risks, with {confidence(alpha)} intervals{LOG_ERROR}": self._table(alpha)}
        answer = self._last_contrasts(alpha)
        with suppress(InputError):  # the notes say why
            ratio, kind = self.hazard_ratio(alpha), "Cause-specific hazard" if facts["Competing events"] else "Hazard"
            caption = f"{kind} ratio over all follow-up, from the design alone"
            tables[caption] = ratio.to_frame().T if ratio.ndim == 1 else ratio
            if ratio.ndim == 1:
                answer += answers(tables[caption], f"{kind.lower()} ratio", alpha, end=", from the design alone")
        answer += [*self._test_lines(self._equality()), f"Over all follow-up, {self._counted()}"]
        facts["Counts"] = "of the rows in use, without their weights"
        title = f"Risk of {self._outcome.name} over {self._follow_up.time_name}, by {self._treatment}"
        return ResultSummary(title, answer, facts, tables, said, notes)

    def _table(self, alpha: float) -> pd.DataFrame:
        """At all the times asked for. Else at a few, with the last, of which the answer speaks."""
        frame = self.summary_frame(alpha).dropna(how="all")[[*COLUMNS, "at_risk"]].astype({"at_risk": int})
        if self._asked is not None:
            return frame
        shown = np.concatenate([_few_of(len(times)) for times, _ in self._curves])
        return frame[shown.repeat(len(frame) // len(shown))]

    def _last_contrasts(self, alpha: float) -> list[str]:
        """In words, at each subgroup's last time."""
        lines, pairs = [], self._compared.pairs
        whens = [f" by {self._follow_up.time_name} = {times[-1]:g}" for times, _ in self._curves for _ in pairs]
        for scale in self._leading_scales:
            rows = [
                own.take(slice(-1, None)).contrast_frame(pair, scale, alpha)
                for _, own in self._curves
                for pair in pairs
            ]
            lines += first_answers(
                [
                    line
                    for row, opening, when in zip(rows, self._openings(self._pair_names), whens, strict=True)
                    for line in answers(row, self._measure(scale), alpha, [opening], when)
                ]
            )
        return lines

    def _description(self, tests: Sequence[Sequence[str]], ends: Sequence[float]) -> Description:
        cautions = [
            [*own, *(risks.model.notes if risks.model else ()), *risks.cautions(end)]
            for own, risks, end in zip(tests, self._risks, ends, strict=True)
        ]
        facts, notes = self._arm_overview(cautions, [risks.sizes for risks in self._risks])
        counts = np.sum([_endings(risks) for risks in self._risks], axis=0)
        for ending, count in zip(("Events", "Competing events", "Censored"), counts, strict=True):
            facts[ending] = self._compared.counted(count) if count.any() else None
        return facts | {"Family": None}, notes

    def _hazard_notes(self, k: int) -> list[str]:
        try:
            return _drift_notes(
                report(self._of_cox(k, HazardRatio.drifts), POISSON, "difference", 0.05), self._compared
            )
        except InputError as error:
            return [Note(str(error), Severity.NO_ESTIMATE)]

    @one_thread
    def plot(
        self,
        *,
        alpha: float = 0.05,
        survival: bool = False,
        band: bool = True,
        labels: GivenLabels = None,
        ax: Any = None,
    ) -> Figure:
        """Each arm's curve over the numbers at risk, with a panel for each subgroup.

        Parameters
        ----------
        survival : bool
            Whether to draw one minus the risk. With competing events that is no one's survival, and is refused.
        band : bool
            Whether the shading holds at all the times drawn at once, or at each.
        labels : dict, optional
            Names for the arms and columns, such as ``{"treated": "Tamoxifen", "years": "Years since surgery"}``.
        """
        check_flag("survival", survival)
        check_flag("band", band)
        sample, words, follow_up, panels = self._parts[0].design.sample, self._words(labels), self._follow_up, {}
        names = dict(zip(self._compared.names, arm_names(sample, words, capital=True), strict=True))
        for k, level in enumerate(self._groups.values):
            if survival and not all((own.follow_up.event | own.follow_up.censored).all() for own in self._in_each(k)):
                raise InputError("With competing events, one minus a risk is not survival. Leave out survival=True.")
            times, exits = _drawn_times(self._risks[k], self._end(k)), self._exits(k)
            rows = self._compared.rows(self._curve(k, times), (), alpha, band=band)
            panels[None if self._by is None else f"{words.of(self._by)}: {words.level(self._by, level)}"] = [
                ArmCurve(names[name], times, _drawn_limits(rows[name], band), exits.times[arm])
                for arm, name in self._parts[k].design.sample.levels.items()
            ]
        shading = f"{confidence(alpha)} {'simultaneous band' if band else 'pointwise interval'}"
        treatment = None if len(labelled_arms(sample, words)) == len(names) else treatment_name(sample, words)
        return draw_survival_curves(
            panels, words.of(follow_up.time_name), words.of(follow_up.event_name), treatment, shading, survival, ax
        )

    def _headline(self) -> str:
        return self._by_subgroup(
            f"{self._treatment} on the risk of {self._outcome.name} over {self._follow_up.time_name}"
        )


def _few_of(count: int) -> BoolArray:
    places = np.arange(1, count + 1)
    return (places % math.ceil(count / SHOWN) == 0) | (places == count)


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


def _endings(risks: ArmRisks) -> IntArray:
    """The numbers with the event, with a competing event and censored, in a column for each arm."""
    design, follow_up = risks.design, risks.follow_up
    endings = np.array([follow_up.event, ~follow_up.event & ~follow_up.censored, follow_up.censored])
    return np.transpose(
        [endings[:, (design.arms == arm) & (design.weights > 0)].sum(axis=1) for arm in design.sample.levels]
    )


def _drift_notes(drifts: pd.DataFrame, compared: Comparisons) -> list[str]:
    ratios = [f"the ratio {compared.label(p, 'ratio')}" if compared.several else "their ratio" for p in compared.pairs]
    return [
        Note(
            f"The hazards are not proportional: {ratio} "
            f"{'rises' if drift.estimate > 0 else 'falls'} with time ({p_equals(drift.pvalue)}). Report the risks or "
            "the restricted mean, and not one hazard ratio.",
            Severity.CAUTION,
        )
        for ratio, drift in zip(ratios, drifts.itertuples(), strict=True)
        if drift.pvalue < PLAINLY / len(compared.pairs)
    ]
