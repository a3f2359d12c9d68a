"""Each arm's risk over time, as the user reads it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, check_number, warn
from gpsvar.data.labels import GivenLabels, labelled_arms
from gpsvar.data.notes import Note, Severity
from gpsvar.description.outcome import EventSettings
from gpsvar.description.result import SurvivalQuestion
from gpsvar.estimators.arm_risks import ArmRisks, arm_exits
from gpsvar.estimators.follow_up import Exits, read_times, round_times
from gpsvar.estimators.hazard_ratio import HazardRatio
from gpsvar.estimators.strategy_risks import StrategyRisks
from gpsvar.inference.contrasts import ArmEstimates, report
from gpsvar.inference.hypothesis import HypothesisTest, max_t_test
from gpsvar.inference.pooling import pooled
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.families import POISSON
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import COLUMNS, confidence, p_equals
from gpsvar.report.plots.survival import ArmCurve, draw_survival_curves
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary, answers, first_answers
from gpsvar.results.arms import Comparisons, arm_overview
from gpsvar.results.findings import Finding, Findings
from gpsvar.results.result import Result
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Overview
from gpsvar.stages import Analysis, ArmWeighting

CONTRASTS = ("difference", "ratio")
REPORTED, DRAWN, SHOWN = 12, 100, 5  # the most times of a frame by default, of a plot and of a summary
PLAINLY = 0.01  # the level at which hazards are said not to be proportional


@one_thread
def estimate_survival(
    analyses: Subgroups[Analysis[ArmWeighting]], compared: Comparisons, times: ArrayLike | None
) -> Survival:
    asked = None if times is None else read_times(times)

    def find(analysis: Analysis[ArmWeighting]) -> Finding[ArmRisks]:
        exits = arm_exits(analysis.design, analysis.outcome)
        if asked is not None:
            exits.check("times", asked[-1])
        risks = ArmRisks(analysis.design, analysis.outcome, exits)
        return Finding(risks, analysis, risks.model)

    return Survival(Findings([analyses.map(find)]), compared, asked)


@dataclass(frozen=True, eq=False)
class SubgroupRisks[Risks: ArmRisks | StrategyRisks]:
    """One subgroup's risks, pooled over any data sets. A subclass knows their times."""

    findings: Sequence[Finding[Risks]]
    asked: FloatArray | None  # times

    @property
    def risks(self) -> list[Risks]:
        return [finding.value for finding in self.findings]

    def at(self, times: FloatArray) -> ArmEstimates:
        return pooled([risks.curves(times) for risks in self.risks])

    def restricted_shares(self, horizon: float) -> ArmEstimates:
        self.check("horizon", horizon)
        return pooled([risks.restricted_shares(horizon) for risks in self.risks])

    @property
    def end(self) -> float:
        """Of the default times, the plot and the test."""
        raise NotImplementedError

    @property
    def round_times(self) -> FloatArray:
        raise NotImplementedError

    @property
    def drawn_times(self) -> FloatArray:
        raise NotImplementedError

    @property
    def has_competing_events(self) -> bool:
        raise NotImplementedError

    def at_risk(self, times: FloatArray) -> IntArray:
        """A row for each time, and a column for each arm by its number. A pool has the rounded means."""
        raise NotImplementedError

    def check(self, option: str, time: float) -> None:
        """Refuse a time past the follow-up of any data set."""
        raise NotImplementedError

    def cox_models(self) -> list[HazardRatio]:
        raise NotImplementedError


class RisksInTime(SubgroupRisks[ArmRisks]):
    """Those of arms, at any times."""

    @property
    def end(self) -> float:
        if self.asked is None or not self.asked[-1]:
            return min(risks.well_followed for risks in self.risks)
        return float(self.asked[-1])

    @property
    def round_times(self) -> FloatArray:
        return round_times(self.risks[0].follow_up, self.end, REPORTED)

    @property
    def drawn_times(self) -> FloatArray:
        """Every time of an event if they are few, and else some by rank and some evenly."""
        follow_up, end = self.risks[0].follow_up, self.end
        times = np.unique(follow_up.time[follow_up.event & (follow_up.time <= end)])
        if len(times) > DRAWN:
            shares = np.linspace(0, 1, DRAWN // 2)
            times = np.r_[np.quantile(times, shares, method="lower"), shares[1:] * end]
        return np.union1d(times, [end])

    @property
    def has_competing_events(self) -> bool:
        return not all((own.follow_up.event | own.follow_up.censored).all() for own in self.risks)

    def at_risk(self, times: FloatArray) -> IntArray:
        return self._exits.at_risk(times)

    @cached_property
    def _exits(self) -> Exits:
        """Of m data sets, every m-th exit of them all. The numbers at risk are then the rounded means."""
        exits, m = copy(self.risks[0].exits), len(self.risks)
        if m > 1:
            by_arm = zip(*(risks.exits.times for risks in self.risks), strict=True)
            exits.times = [np.sort(np.concatenate(times))[-1 - m // 2 :: -m][::-1] for times in by_arm]
        return exits

    def check(self, option: str, time: float) -> None:
        min((risks.exits for risks in self.risks), key=lambda exits: exits.end).check(option, time)

    def cox_models(self) -> list[HazardRatio]:
        return [HazardRatio(finding.analysis.original, finding.analysis.outcome) for finding in self.findings]


@dataclass(eq=False, repr=False)
class Survival(Result[Any]):
    """Each arm's risk of an event over time, from a design's ``survival``."""

    _compared: Comparisons
    _asked: FloatArray | None  # times

    _SUBGROUP: ClassVar[type[SubgroupRisks[Any]]] = RisksInTime

    @one_thread
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The risks and their `difference` and `ratio`, indexed by time and then by row.

        `ci_lower` and `ci_upper` hold at each time, and `band_lower` and `band_upper` at all these times at once.
        `at_risk` counts the rows in use that are still followed. A ratio's `std_err` is that of its log.
        """
        frames = []
        for subgroup, (times, estimates) in zip(self._subgroups.found, self._curves, strict=True):
            rows = self._compared.rows(estimates, CONTRASTS, alpha, band=True)
            frame = pd.concat(rows.values()).reindex(columns=[*COLUMNS, "band_lower", "band_upper"])
            in_arms = subgroup.at_risk(times).T[self._compared.arms]
            in_pairs = in_arms[np.array(self._compared.pairs)].sum(axis=1)
            frame["at_risk"] = np.r_[in_arms.ravel(), np.tile(in_pairs.ravel(), len(CONTRASTS))]

            places = np.arange(len(frame))
            time_by_time = frame.iloc[places.reshape(len(rows), -1).T.ravel()]
            levels, names = [times, pd.Index(list(rows))], [self._event.time_name, None]
            frames.append(time_by_time.set_axis(pd.MultiIndex(levels, np.divmod(places, len(rows)), names=names)))
        return self._groups.joined(frames)

    @one_thread
    def restricted_mean(self, horizon: float, alpha: float = 0.05) -> pd.DataFrame:
        """The mean time lived free of the event up to a horizon. With ``cause=``, the time lost to that cause.

        The name of the columns says which. A ratio's `std_err` is that of its log. A subgroup whose follow-up ends
        sooner gets empty cells and a warning.
        """
        event = self._event
        horizon, length = self._read_horizon(horizon)

        def table(subgroup: SubgroupRisks[Any]) -> pd.DataFrame:
            rows = self._compared.rows(subgroup.restricted_shares(horizon), CONTRASTS, alpha, band=False)
            frame = pd.concat(rows.values()).set_axis(list(rows))
            frame.iloc[: -len(self._compared.pairs), :4] *= length  # all but the ratios
            return frame

        tables = self._subgroups.map(table)
        for level, why in tables.failures.items():
            if level in self._groups.values:
                warn(f"There is no restricted mean where {self._by} is {level}. {why}")
        name = f"{event.time_name} {'lost to' if event.by_cause else 'free of'} {event.event_name}, up to {horizon:g}"
        return tables.joined(tables.found).rename_axis(columns=name)

    @one_thread
    def hazard_ratio(self, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The treated against controls, from a Cox model on the treatment alone under the design's weights.

        It is cause-specific, and uses neither the outcome model nor one of censoring. Its `std_err` is that of its
        log. With ``by=`` there is a row for each subgroup, and with three or more arms for each against the reference.
        """
        compared = self._compared

        def table(subgroup: SubgroupRisks[Any]) -> pd.DataFrame:
            ratios = [model.log_ratios(compared.pairs) for model in subgroup.cox_models()]
            frame = report(pooled([each.for_limits for each in ratios]), POISSON, "ratio", alpha)
            return frame.assign(std_err=pooled([each.reported for each in ratios]).std_err)

        tables = self._subgroups.map(table)
        if compared.several:
            labels = [compared.label(pair, "ratio") for pair in compared.pairs]
            return tables.joined([frame.set_axis(labels) for frame in tables.found])
        frame = pd.concat(tables.found)
        return frame.iloc[0].rename("hazard_ratio") if self._by is None else tables.rows(frame)

    def test_equal(self) -> HypothesisTest | pd.DataFrame:
        """Test that the arms have one curve. With ``by=``, a row each.

        It takes the largest |t| among the differences at round times and their mean, up to the last of any
        ``times=``. So it keeps its power where curves cross.
        """
        return self._tests(self._equality_tests())

    @one_thread
    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The risks at a few times and the hazard ratio, with anything that bears on them.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        words, event = self._words, self._event
        hazard_notes = list(map(self._hazard_notes, self._subgroups.found))
        chief = [estimates.contrast(self._compared.pairs, "difference") for _, estimates in self._curves]
        facts, said = words.over_data_sets(partial(self._overview, hazard_notes), chief)
        facts["Counts"] = f"of the {'followers' if words.strategies else 'rows in use'}, without their weights"

        tables = {f"Risks, with {confidence(alpha)} intervals{LOG_ERROR}": self._shown_risks(alpha)}
        answer = self._last_contrasts(alpha)
        with suppress(InputError):  # the notes say why
            ratio, kind = self.hazard_ratio(alpha), "Cause-specific hazard" if facts["Competing events"] else "Hazard"
            caption = f"{kind} ratio over all follow-up, from the design alone"
            tables[caption] = ratio.to_frame().T if ratio.ndim == 1 else ratio
            if ratio.ndim == 1:
                answer += answers(tables[caption], f"{kind.lower()} ratio", alpha, end=", from the design alone")
        answer += [*words.test_lines(self._equality_tests()), f"Over all follow-up, {words.count_line()}"]
        title = f"Risk of {self._outcome.name} over {event.time_name}, by {self._treatment.name}"
        return ResultSummary(title, answer, facts, tables, said, notes)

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
        compared, words, names = self._compared, self._words.labels(labels), self._words.arm_names(labels, capital=True)
        panels = {}
        for level, subgroup in self._subgroups.values.items():
            if survival and subgroup.has_competing_events:
                raise InputError("With competing events, one minus a risk is not survival. Leave out survival=True.")
            times = subgroup.drawn_times
            frames = compared.rows(subgroup.at(times), (), alpha, band=band).values()
            title = None if self._by is None else f"{words.of(self._by)}: {words.level(self._by, level)}"
            panels[title] = [
                ArmCurve(name, times, _drawn_limits(frame, band), partial(_at_risk_in, subgroup, arm))
                for arm, name, frame in zip(compared.arms, names, frames, strict=True)
            ]
        shading = f"{confidence(alpha)} {'simultaneous band' if band else 'pointwise interval'}"
        all_labelled = len(labelled_arms(self._findings.first.analysis.design.sample, words)) == len(names)
        legend = None if all_labelled else self._words.treatment_name(labels)
        time, event = words.of(self._event.time_name), words.of(self._event.event_name)
        by_period = self._treatment.is_long
        return draw_survival_curves(panels, time, event, legend, shading, survival, ax, by_period=by_period)

    # The estimates

    def _read_horizon(self, horizon: float) -> tuple[float, float]:
        """That of a restricted mean, and the length of time up to it."""
        horizon = check_number("horizon", horizon, 0)
        return horizon, horizon

    @property
    def _subgroups(self) -> Subgroups[SubgroupRisks[Any]]:
        findings = zip(*(data_set.found for data_set in self._findings.data_sets), strict=True)
        return self._groups.holding([self._SUBGROUP(each, self._asked) for each in findings])

    @cached_property
    @one_thread
    def _curves(self) -> list[tuple[FloatArray, ArmEstimates]]:
        """Each subgroup's times and risks. By default they share the round times of the one followed longest."""
        subgroups = self._subgroups.found
        if self._asked is not None:
            return [(self._asked, subgroup.at(self._asked)) for subgroup in subgroups]
        common = max(subgroups, key=lambda subgroup: subgroup.end).round_times
        grids = [common[common <= each.end] if np.any(common <= each.end) else each.round_times for each in subgroups]
        return [(times, subgroup.at(times)) for subgroup, times in zip(subgroups, grids, strict=True)]

    @one_thread
    def _equality_tests(self) -> list[HypothesisTest]:
        pairs, tests = self._compared.every_pair, []
        for subgroup, (shown, estimates) in zip(self._subgroups.found, self._curves, strict=True):
            times = subgroup.round_times if self._asked is None else np.union1d(subgroup.round_times, [subgroup.end])
            curves = estimates if np.array_equal(times, shown) else subgroup.at(times)
            differences = curves.contrast(pairs, "difference")
            each_time_and_mean = np.vstack([np.eye(len(times)), np.full(len(times), 1 / len(times))])
            matrix = np.kron(each_time_and_mean, np.eye(len(pairs)))
            title = f"Test that the {self._compared.noun}' risks are equal at all times up to {times[-1]:g}"
            tests.append(max_t_test(title, differences.transformed(matrix @ differences.values, matrix)))
        return tests

    def _pooled(self, members: Sequence[Self]) -> Self:
        """It takes all the times that were asked for. The default ones end where any data set's would."""
        pool = super()._pooled(members)
        if not (asked := [member._asked for member in members if member._asked is not None]):
            return pool
        times = read_times(np.unique(np.concatenate(asked)))
        for subgroup in pool._subgroups.found:
            subgroup.check("times", times[-1])
        return replace(pool, _asked=times)

    # The description

    @property
    def _event(self) -> EventSettings:
        assert self._outcome.event is not None
        return self._outcome.event

    def _options(self) -> dict[str, Any]:
        return {"reference": self._compared.reference_name}

    def _question(self) -> SurvivalQuestion:
        has_hazard_ratio = False
        with suppress(InputError):
            has_hazard_ratio = bool(self._subgroups.map(self._SUBGROUP.cox_models).found)
        return SurvivalQuestion(
            self._compared.reference_name,
            at_end=any(estimates.at_end.any() for _, estimates in self._curves),
            last_times=[subgroup.end for subgroup in self._subgroups.found],
            has_hazard_ratio=has_hazard_ratio,
        )

    def _overview(self, hazard_notes: Sequence[Sequence[str]], data_set: Subgroups[Finding[ArmRisks]]) -> Overview:
        cautions = []
        for finding, own, (times, _) in zip(data_set.found, hazard_notes, self._curves, strict=True):
            hazards = finding.value.hazards
            follow_up_notes = hazards.notes(times[-1]) if hazards else ()
            cautions.append([*own, *finding.description.outcome.model_notes, *follow_up_notes])
        facts, notes = arm_overview(data_set, self._compared, cautions, [each.value.sizes for each in data_set.found])

        follow_ups = filter(None, (finding.description.outcome.follow_up for finding in data_set.found))
        endings = np.sum([each.endings for each in follow_ups], axis=0)
        for ending, counts in zip(("Events", "Competing events", "Censored"), endings, strict=True):
            facts[ending] = self._compared.counted(counts) if counts.any() else None
        return facts | {"Family": None}, notes

    def _hazard_notes(self, subgroup: SubgroupRisks[Any]) -> list[str]:
        try:
            drifts = pooled([model.drifts(self._compared.pairs) for model in subgroup.cox_models()])
        except InputError as error:
            return [Note(str(error), Severity.NO_ESTIMATE)]
        return _drift_notes(report(drifts, POISSON, "difference", 0.05), self._compared)

    def _shown_risks(self, alpha: float) -> pd.DataFrame:
        """At all the times asked for. Else at a few, with the last, of which the answer speaks."""
        frame = self.summary_frame(alpha).dropna(how="all")[[*COLUMNS, "at_risk"]].astype({"at_risk": int})
        if self._asked is not None:
            return frame
        shown = np.concatenate([_few_of(len(times)) for times, _ in self._curves])
        return frame[shown.repeat(len(frame) // len(shown))]

    def _last_contrasts(self, alpha: float) -> list[str]:
        """In words, at each subgroup's last time."""
        words, lines = self._words, []
        openings = words.openings(self._compared.openings(self._treatment.name))
        contrasts = list(product(self._curves, self._compared.pairs))
        for scale in words.leading_scales:
            said = []
            for opening, ((times, estimates), pair) in zip(openings, contrasts, strict=True):
                row = estimates.take(slice(-1, None)).contrast_frame(pair, scale, alpha)
                when = f" by {self._event.time_name} = {times[-1]:g}"
                said += answers(row, words.measure(scale), alpha, [opening], when)
            lines += first_answers(said)
        return lines

    def _headline(self) -> str:
        what = f"{self._treatment.name} on the risk of {self._outcome.name} over {self._event.time_name}"
        return self._words.by_subgroup(what)


def _few_of(count: int) -> BoolArray:
    places = np.arange(1, count + 1)
    return (places % math.ceil(count / SHOWN) == 0) | (places == count)


def _at_risk_in(subgroup: SubgroupRisks[Any], arm: int, times: FloatArray) -> IntArray:
    return subgroup.at_risk(times)[:, arm]


def _drawn_limits(frame: pd.DataFrame, band: bool) -> FloatArray:
    """A risk never falls, so a band that holds it still does when made to rise, and is narrower."""
    if not band:
        return frame[["estimate", "ci_lower", "ci_upper"]].to_numpy().T
    return np.array([frame["estimate"], frame["band_lower"].cummax(), frame["band_upper"][::-1].cummin()[::-1]])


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
