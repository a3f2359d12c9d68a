"""The effect and the survival curves of strategies over time. They are those of arms, with followers for rows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Never

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, check_number
from gpsvar.data.notes import Note, Severity
from gpsvar.data.odd_values import heavy_person_notes
from gpsvar.description.design import StrategyWeights
from gpsvar.description.result import SurvivalQuestion
from gpsvar.estimators.arms import ArmMeans
from gpsvar.estimators.follow_up import read_times
from gpsvar.estimators.sequential import StrategyMeans, strategy_estimates
from gpsvar.estimators.strategy_risks import Followers, StrategyRisks
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.parallel import one_thread
from gpsvar.results.arms import MOST_RARE, RARE, SMALL_ARM, UNTRUSTED, Comparisons
from gpsvar.results.effect import ArmEffect, Effect, heaviest_row
from gpsvar.results.findings import Finding, Findings, PeriodFinding
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.survival import REPORTED, SubgroupRisks, Survival
from gpsvar.results.wording import FEW_DF, Overview, overview
from gpsvar.stages import PeriodAnalysis

NO_HAZARD_RATIO = (
    "A person may follow several strategies, and for only a while, so strategies have risks and no hazard ratio. For "
    'that of a marginal structural Cox model, use design.msm("Surv(period, event) ~ treatment").'
)


# One horizon.


@one_thread
def estimate_strategy_effect(
    analyses: Callable[[Hashable | None], Subgroups[PeriodAnalysis]], compared: Comparisons, by: Hashable | None
) -> StrategyEffect:
    fitted = analyses(by).map(_at_horizon)
    first, _, _ = fitted.found[0]
    of_all = strategy_estimates([arms for _, _, arms in fitted.found], first.design, first.period_outcome)

    findings: list[Finding[ArmEffect]] = []
    for place, (analysis, means, arms) in enumerate(fitted.found):
        person, share = heaviest_row(arms)
        heavy = heavy_person_notes(analysis.design.everyone, person, share)
        effect = ArmEffect(of_all, place, arms.sizes, share, bool(arms.means.dispersion.any()), heavy, ())
        findings.append(PeriodFinding.of(effect, analysis, means.estimator))
    for_everyone = None if by is None else partial(estimate_strategy_effect, analyses, compared, None)
    return StrategyEffect(Findings([fitted.holding(findings)]), compared, _for_everyone=for_everyone)


def _at_horizon(analysis: PeriodAnalysis) -> tuple[PeriodAnalysis, StrategyMeans, ArmMeans]:
    design, outcome = analysis.design, analysis.period_outcome
    assert outcome.horizon is not None
    followers = Followers(analysis)
    followers.check("horizon", design.panel.start + outcome.horizon)
    means = StrategyRisks(analysis, followers).means if outcome.is_event else StrategyMeans(design, outcome)
    return analysis, means, means.at([outcome.horizon])


@dataclass(eq=False, repr=False)
class StrategyEffect(Effect):
    """The effect of following one strategy rather than another, from the ``effect`` of a design for long data.

    It is an ``Effect`` whose rows have the strategies' names. Of two, the first is set against the second.
    """

    def _overview(self, least_df: Sequence[float], data_set: Subgroups[Finding[ArmEffect]]) -> Overview:
        effects = [finding.value for finding in data_set.found]
        horizon = self._outcome.last_period
        assert horizon is not None
        cautions = list(map(self._cautions, data_set.found, least_df, strict=True))
        sizes = [effect.effective_sizes for effect in effects]
        facts, notes = _overview(data_set, self._compared, cautions, [horizon] * len(effects), sizes)

        whose = "the" if self._by is None else "its subgroup's"
        facts["Largest person's share"] = f"{max(each.largest_share for each in effects):.1%} of {whose} variance"
        return facts, notes


# Every period.


@one_thread
def estimate_strategy_survival(
    analyses: Subgroups[PeriodAnalysis], compared: Comparisons, times: ArrayLike | None
) -> StrategySurvival:
    asked = None if times is None else read_times(times)

    def find(analysis: PeriodAnalysis) -> Finding[StrategyRisks]:
        followers = Followers(analysis)
        for period in [followers.end] if asked is None else asked[::-1]:
            followers.check("times", period)
        risks = StrategyRisks(analysis, followers)
        return PeriodFinding.of(risks, analysis, risks.means.estimator)

    return StrategySurvival(Findings([analyses.map(find)]), compared, asked)


class RisksByPeriod(SubgroupRisks[StrategyRisks]):
    """Those of strategies, by the ends of periods."""

    @property
    def end(self) -> float:
        return min(risks.followers.end for risks in self.risks) if self.asked is None else float(self.asked[-1])

    @property
    def round_times(self) -> FloatArray:
        """Every period, or if they are many some at even steps, with the last."""
        start = self.risks[0].design.panel.start
        count = int(self.end) - start + 1
        completed = np.unique(-(-count * np.arange(1, REPORTED + 1) // REPORTED))  # rounded up
        return start - 1 + completed

    @property
    def drawn_times(self) -> FloatArray:
        return self.round_times

    @property
    def has_competing_events(self) -> bool:
        return any(risks.outcome.competing.any() for risks in self.risks)

    def at_risk(self, times: FloatArray) -> IntArray:
        return np.mean([risks.followers.at(times) for risks in self.risks], axis=0).round().astype(np.intp)

    def check(self, option: str, time: float) -> None:
        for risks in sorted(self.risks, key=lambda risks: risks.followers.end):
            risks.followers.check(option, time)

    def cox_models(self) -> Never:
        raise InputError(NO_HAZARD_RATIO)


@dataclass(eq=False, repr=False)
class StrategySurvival(Survival):
    """Each strategy's risk by the end of each period, from the ``survival`` of a design for long data.

    It is a ``Survival`` whose rows have the strategies' names. `at_risk` counts a strategy's followers in a period, and
    for a contrast it adds those of the two. The restricted mean is the expected number of periods that are completed
    free of the event, up to and including its horizon.
    """

    _SUBGROUP = RisksByPeriod

    def hazard_ratio(self, alpha: float = 0.05) -> Never:
        """Refused, as strategies have none. See the design's ``msm``."""
        raise InputError(NO_HAZARD_RATIO)

    def _read_horizon(self, horizon: float) -> tuple[float, float]:
        horizon = check_number("horizon", horizon, -np.inf)
        return horizon, horizon - self._findings.first.analysis.design.panel.start + 1

    def _question(self) -> SurvivalQuestion:
        return replace(super()._question(), last_times=[times[-1] for times, _ in self._curves])

    def _hazard_notes(self, subgroup: SubgroupRisks[Any]) -> list[str]:
        return []

    def _overview(self, hazard_notes: Sequence[Sequence[str]], data_set: Subgroups[Finding[Any]]) -> Overview:
        periods = [int(times[-1]) for times, _ in self._curves]
        cautions, sizes = [], []
        for finding, period in zip(data_set.found, periods, strict=True):
            risks: StrategyRisks = finding.value
            cautions.append(finding.description.outcome.model_notes)
            sizes.append(risks.means.effective_sizes[period - risks.design.panel.start])
        facts, notes = _overview(data_set, self._compared, cautions, periods, sizes)
        return facts | {"Family": None}, notes


# What their summaries share.


def _overview(
    data_set: Subgroups[Finding[Any]],
    compared: Comparisons,
    cautions: Sequence[Sequence[str]],
    periods: Sequence[int],
    sizes: Sequence[FloatArray],
) -> Overview:
    """Of one data set, given each subgroup's own cautions, its last period, and the effective sizes in that."""
    settings = data_set.found[0].analysis.settings
    panel = settings.treatment.sample.panel
    assert panel is not None
    basis = "rests on the outcome model" if settings.outcome.modelled else "cannot be trusted"

    said, followers = [], []
    for finding, own, period, own_sizes in zip(data_set.found, cautions, periods, sizes, strict=True):
        weights = finding.description.design.strategies
        assert weights is not None
        when = f"{panel.period_name} = {period}"
        place = period - panel.first
        few = _follower_notes(compared.names, weights, place, own_sizes, when, basis)
        said.append([*few, *own])
        followers.append(weights.followers[place])

    facts, notes = overview(data_set, said)
    when = f"{panel.period_name} = {periods[0]}" if len(set(periods)) == 1 else "each subgroup's last period"
    facts["Followers"] = f"{compared.counted(np.sum(followers, axis=0))}, through {when}"
    facts["Effective sizes"] = compared.counted(np.sum(sizes, axis=0))
    if settings.treatment.learned and not settings.outcome.modelled:
        notes.insert(0, UNTRUSTED)
    return facts, notes


def _follower_notes(
    names: Sequence[Any], weights: StrategyWeights, place: int, sizes: FloatArray, when: str, basis: str
) -> list[Note]:
    """On each strategy that few follow through the period at this `place`, or that some could hardly follow."""
    notes = []
    for name, count, size, share in zip(names, weights.followers[place], sizes, weights.hindered[place], strict=True):
        if size < FEW_DF:
            words = (
                f"Poor overlap: only {count:,} people followed {name!r} through {when}, with an effective size of "
                f"{size:.0f}. Its estimate {basis}. Consider an earlier period, or a strategy that more people follow."
            )
            notes.append(Note(words, Severity.OVERLAP, 1 / max(size, 1)))
        elif size < SMALL_ARM:
            words = f"The effective sample size of the followers of {name!r} is small, {size:.0f} at {when}."
            notes.append(Note(words, Severity.SMALL, -size))
        if share > MOST_RARE:
            words = (
                f"Poor overlap: {share:.0%} of the population would reach a period in which it has under a {RARE:.0%} "
                f"chance of following {name!r}. For them the estimate {basis}."
            )
            notes.append(Note(words, Severity.OVERLAP, share))
    return notes
