"""A modified treatment policy that is applied in every period (Díaz, Williams, Hoffman and Schenck 2023).

In each period the policy turns the dose A that a person would take unprompted into d(A). The natural course and each
policy are strategies of sequential.py, which needs two things of a row: d(A), which policy_rules.py has, and the
ratio r of the density of its own dose under the policy to that under the GPS. That is the ratio of policy.py, found
and calibrated on the rows of all the periods at once:

    r = 1{d(A) = A}  +  the row's weight as a donor / its own weight.

A policy may gather rows at a dose that has no chance of its own, as a limit on a continuous dose does. At one time
their donors lie in a kernel's window, but a product of such weights would be noise. So they are *unweighted*: each
keeps the weight of the natural course, which adds 1 to its r, and the effect on them rests on the regressions alone.
Every row is unweighted if many people keep their dose from one period to the next, which no density describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.periods import PeriodOutcome
from gpsvar.estimators.policy import PolicyContrasts, PolicyEffects
from gpsvar.estimators.policy_rules import ObservedDoses, Rule
from gpsvar.estimators.policy_weights import DonorSearch
from gpsvar.estimators.sequential import FEWEST_FOLLOWERS, StrategyMeans
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.doses import lowest_heap
from gpsvar.stages import DoseFit, PeriodWeighting

# The share of the rows that a policy moves which may be unweighted, before it is said to rest on the regressions.
# Any shift stops a few at the lowest or highest dose (test_a_few_rows_stopped_at_an_end_leave_the_ratio_sound).
MOST_UNWEIGHTED = 0.02
WHY_UNWEIGHTED = "as happens at a limit, at a dose that no one has, or if many keep their dose between periods"


@dataclass(frozen=True, eq=False)
class PolicyWeighting(PeriodWeighting):
    """Its strategies are the natural course, and then each rule."""

    policies: DosePolicies
    rules: Sequence[Rule]

    @classmethod
    def of(cls, fit: DoseFit, rules: Sequence[Rule]) -> Self:
        sample, policies = fit.sample, DosePolicies(fit)
        treatments = np.column_stack([sample.treatment, *map(policies.doses.under, rules)])
        ratios = np.column_stack([np.ones(len(sample)), *map(policies.ratios, rules)])
        return cls(sample, sample, treatments, ratios, fit.expected_treatment, policies, rules, heap=fit.heap)

    def take(self, keep: BoolArray) -> Self:
        """A policy stays among a subgroup's own doses. Its errors hold the GPS fixed, and so need no other rows."""
        return self if keep.all() else self.of(self.policies.fit.take(keep), self.rules)


@dataclass(frozen=True, eq=False)
class PeriodPolicyEffects(PolicyEffects):
    """Shares are of the rows up to the horizon. Each array has an entry for each policy."""

    unweighted: FloatArray  # the share of the rows moved for which no ratio stands
    effective_sizes: FloatArray  # of the weights at the horizon
    means: StrategyMeans


def period_policy_effects(design: PolicyWeighting, outcome: PeriodOutcome) -> PeriodPolicyEffects:
    """The risk or mean under each rule, and its contrasts with that under the natural course."""
    sample, policies, horizon = design.sample, design.policies, outcome.horizon
    assert horizon is not None
    _check_follow_up(design, outcome, horizon)

    target = sample.weights * (design.panel.period <= horizon)
    positivity = [policies.doses.positivity(rule, target) for rule in design.rules]
    unweighted = np.array([policies.unweighted_share(rule, target) for rule in design.rules])
    if outcome.covariates is None:
        _check_weights_alone(design, horizon, unweighted.max())

    means = StrategyMeans(design, outcome)
    at_horizon = means.at([horizon])
    moves_someone = np.array([each.moved > 0 for each in positivity])
    people = sample.people
    contrasts = PolicyContrasts(at_horizon.means, moves_someone, sampling_of(people), outcome.plain(design.panel))
    rows = contrasts.rows(outcome.family, contrasts.difference(times=people.weights.sum() * people.weight_scale))
    return PeriodPolicyEffects(rows, positivity, None, unweighted, at_horizon.sizes[1:], means)


def _check_follow_up(design: PolicyWeighting, outcome: PeriodOutcome, horizon: int) -> None:
    panel = design.panel
    when = f"{panel.period_name} = {panel.start + horizon}"
    known = np.count_nonzero(outcome.observed[panel.period == horizon])
    if known < FEWEST_FOLLOWERS:
        raise InputError(
            f"An estimate needs {FEWEST_FOLLOWERS} people whose outcome is known at {when}, and the data have {known}. "
            "Pass an earlier horizon=."
        )
    if outcome.is_event and not outcome.event[panel.period <= horizon].any():
        raise InputError(f"No one has the event {outcome.event_name!r} by {when}. Use more data, or a later horizon=.")


def _check_weights_alone(design: PolicyWeighting, horizon: int, unweighted: float) -> None:
    name, remedy = design.sample.name, 'Leave out "~ 1", for an outcome model.'
    if unweighted > MOST_UNWEIGHTED:
        raise InputError(
            f"The weights alone cannot estimate this policy. No ratio of densities stands for {unweighted:.0%} of the "
            f"rows that it moves, {WHY_UNWEIGHTED}. {remedy}"
        )
    if (followers := design.followers[horizon].min()) < FEWEST_FOLLOWERS:
        raise InputError(
            f"The weights alone need {FEWEST_FOLLOWERS} people whose {name!r} the policy could have given in every "
            f"period, and the data have {followers}. {remedy}"
        )


class DosePolicies:
    """The doses and the ratios of any rule, in the rows of one GPS."""

    def __init__(self, fit: DoseFit) -> None:
        self.fit, self.dose = fit, fit.sample.treatment
        self.weights = fit.sample.weights / fit.sample.weights.sum()
        self.doses = ObservedDoses(fit, used=self.weights > 0)

    def ratios(self, rule: Rule) -> FloatArray:
        """r."""
        search = self._search()
        is_weighted = (self.doses.under(rule) != self.dose) & ~self._unweighted(rule)
        ratios = 1.0 * ~is_weighted
        for donors in search.find(rule, among=is_weighted):
            ratios[donors.rows] += donors.weights / self.weights[donors.rows]
        return ratios

    def unweighted_share(self, rule: Rule, target: FloatArray) -> float:
        """Of the rows that a rule moves, in the `target` population."""
        moved = target * (self.doses.under(rule) != self.dose)
        return float(np.average(self._unweighted(rule), weights=moved)) if moved.any() else 0.0

    def _unweighted(self, rule: Rule) -> BoolArray:
        search = self._search()
        has_no_chance = search.gathered(rule) & ~np.isin(self.doses.under(rule), search.common_doses)
        return has_no_chance | self._is_often_kept

    def _search(self) -> DonorSearch:
        """It is not kept, as its cache cannot be pickled."""
        return DonorSearch(self.doses, self.weights, None, None)

    @cached_property
    def _is_often_kept(self) -> bool:
        """Whether the changes in a continuous dose have a heap at zero, beyond what rounding would give."""
        panel = self.fit.sample.layout
        later = (panel.period > 0) & ~self.doses.in_heap
        if self.doses.discrete is not None or not later.any():
            return False
        changes = np.abs(self.dose - panel.lag(self.dose))[later] / np.ptp(self.dose)
        return bool(np.median(changes) == 0 or lowest_heap(changes.round(9)) == 0)
