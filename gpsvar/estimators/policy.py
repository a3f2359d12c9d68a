"""The effect of a modified treatment policy (Díaz Muñoz and van der Laan 2012; Haneuse and Rotnitzky 2013).

A policy changes each row's own dose T to d(T). With m the outcome model, the mean outcome under it is

    ψ = mean of m(d(T), X)  +  mean of r(T, X)·(Y − m(T, X)),

where r is the density ratio: the density of d(T) over that of T, given X. The two sums are those of
`Estimator.means` in augmented.py, to which `Policies` gives d and r. ψ is consistent if either m or r is right. Rows
that a policy leaves alone stand for themselves, and those that it moves have *donors*, rows seen at the new doses:

    r = 1{d(T) = T}  +  the row's weight as a donor / its own weight.

policy_rules.py has d, and policy_weights.py finds the donors and their weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpsvar.data.outcome import Outcome
from gpsvar.estimators.augmented import Estimator, Interventions, with_half_event
from gpsvar.estimators.dose_response import dose_estimator
from gpsvar.estimators.policy_rules import ObservedDoses, Positivity, Rule
from gpsvar.estimators.policy_weights import DonorSearch
from gpsvar.inference.contrasts import linked
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.influence import Linearized
from gpsvar.inference.sampling import Sampling, sampling_of
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, RowBlocks, blocks, over
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.stages import DoseFit, DoseWeighting


class Policies(Interventions):
    """The doses as they are, and then under each rule."""

    def __init__(self, estimator: Estimator, fit: DoseFit, rules: Sequence[Rule]) -> None:
        super().__init__(estimator.weights / estimator.weights.sum(), 1 + len(rules))
        self.rules = [Rule(), *rules]
        self.outcome = estimator.outcome
        self.doses = ObservedDoses(fit, used=self.row_weights > 0)
        self._search = DonorSearch(self.doses, self.row_weights, estimator.outcome, estimator.model)

        self.density_ratios = np.empty(self.shape, order="F")
        self.bends = np.zeros(len(self.rules))  # see `Donors.bend`
        for k, rule in enumerate(self.rules):
            self.density_ratios[:, k] = self._stays(rule)
            for donors in self._search.donors(rule):
                self.density_ratios[donors.rows, k] += donors.weights / self.row_weights[donors.rows]
                self.bends[k] += donors.bend

    def treatments(self, rows: slice) -> FloatArray:
        """d(T)."""
        return np.transpose([self.doses.under(rule, rows) for rule in self.rules])

    def relevance(self, rows: slice) -> FloatArray:
        """r(T, X)."""
        return self.density_ratios[rows]

    def slopes(self, values: FloatArray) -> RowBlocks:
        """The errors carry the calibration: a row acts as one that stays or is moved, and as a donor."""
        slopes = np.empty(self.shape, order="F")
        for column, rule, mean in zip(slopes.T, self.rules, self.mean(values), strict=True):
            column[:] = self.row_weights * (values * self._stays(rule) - mean)
            for donors in self._search.donors(rule):
                predicted, residuals = donors.regress(values, small_sample=self.outcome.small_sample)
                column[donors.moved] += self.row_weights[donors.moved] * predicted
                column[donors.rows] += donors.weights * residuals
        return slopes

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """Donors may have no events, or weights below zero."""
        return means.clip(*self.allowed_range(outcome))

    def allowed_range(self, outcome: Outcome) -> FloatArray:
        """The least and the most that each correction's mean may be, as two rows: half an event from the range's ends.

        An event counts for no more than all that were seen, which leaves the observed mean as it is.
        """
        family = outcome.family
        ends = np.array([[family.lowest], [family.highest]])
        if family is GAUSSIAN:
            return ends
        all_events = np.abs(self.row_weights @ outcome.values - ends).min()
        return with_half_event(ends, np.minimum(outcome.event_size * self._one_event, all_events), family)

    def _stays(self, rule: Rule) -> BoolArray:
        return self.doses.under(rule) == self.doses.values

    @cached_property
    def _one_event(self) -> FloatArray:
        """What one event typically adds to each correction's mean."""
        time = self.outcome.person_time
        return np.sum([1 / time[rows] @ self.weights[rows] ** 2 for rows in blocks(len(time))], axis=0)


class PolicyRow(NamedTuple):
    """One quantity, with an estimate for each policy, and the family and scale by which it is reported."""

    estimates: Estimates
    family: Family
    scale: str | None


@dataclass(frozen=True, eq=False)
class PolicyEffects:
    """What some policies do to the mean outcome."""

    rows: dict[str, PolicyRow]  # the means "observed" and "policy", and their "difference", "ratio" and "total"
    positivity: list[Positivity]
    estimator: Estimator | None  # of a dose at one time, which a sensitivity analysis uses again


def policy_effects(design: DoseWeighting, outcome: Outcome, rules: Sequence[Rule]) -> PolicyEffects:
    """The mean under each rule, and its contrasts with the mean observed."""
    estimator = dose_estimator(design, outcome)
    policies = Policies(estimator, design.fit, rules)

    target = design.target * outcome.person_time
    positivity = [policies.doses.positivity(rule, target) for rule in rules]
    moves_someone = np.array([each.moved > 0 for each in positivity])

    def contrasted(means: Linearized, outcome: Outcome) -> PolicyContrasts:
        return PolicyContrasts(means, moves_someone, sampling_of(design.sample), outcome)

    means = _policy_means(estimator, policies)
    if estimator.denominator is not None:
        # Those who are spared are at risk for longer. So the means are of a row's events, and the total counts those.
        effects = contrasted(means.over(estimator.denominator.means(policies)), outcome)
        total = contrasted(means, estimator.outcome).difference(times=design.target.sum() * design.sample.weight_scale)
    else:
        effects = contrasted(means, outcome)
        total = effects.difference(times=target.sum() * design.sample.weight_scale)
    return PolicyEffects(effects.rows(outcome.family, total), positivity, estimator)


def _policy_means(estimator: Estimator, policies: Policies) -> Linearized:
    """ψ, for the doses as they are and then for each rule."""
    means = estimator.numerator.means(policies)
    family = estimator.outcome.family

    # The model's bend at a limit is taken out.
    values = np.clip(means.values - policies.bends, *family.half_way_to_ends(means.values))
    # Written terms may separate a few events, and predict none at all. Half an event of the whole sample's is kept.
    values = values.clip(*policies.allowed_range(estimator.outcome)[:, 0])
    # The data cannot tell a jump just beyond a limit from a bend just within it, so the errors allow for the latter.
    return replace(means, values=values, bias=means.bias + np.diag(policies.bends**2))


# Standard errors. A contrast rests on other rows than its means do, and needs small-sample corrections of its own. So
# the contrasts are formed row by row, before the sandwich, and all go through it together.


def _with_contrasts(means: Linearized, moves_someone: BoolArray) -> Linearized:
    """The means, then their differences from the first, then each policy's with the errors of ψ − ratio × observed.

    The contrasts of a policy which moves no one are exact, and not rounding errors with a p-value.
    """
    n, count = means.influence.shape
    identity = np.eye(count)
    observed, policy = identity[:, :1], identity[:, 1:]
    differences = (policy - observed) * moves_someone
    relative = (policy - observed * over(means.values[1:], means.values[:1])) * moves_someone
    matrix = np.hstack([identity, differences, relative])
    return Linearized(
        values=np.r_[means.values, means.values @ differences, means.values[1:]],
        influence=Computed(n, matrix.shape[1], lambda rows: means.influence[rows] @ matrix),
        loadings=Computed(n, matrix.shape[1], lambda rows: means.loadings[rows] @ matrix),
        dispersion=np.r_[means.dispersion, np.zeros(count - 1), means.dispersion[1:]],
        bias=matrix.T @ means.bias @ matrix,
        left_out=np.full(matrix.shape[1], means.left_out[0]),
        kurtosis=means.kurtosis,
        long_tailed=True,
    )


class PolicyContrasts:
    """The estimates of `_with_contrasts` by name, each with an entry for each policy."""

    def __init__(self, means: Linearized, moves_someone: BoolArray, sampling: Sampling, outcome: Outcome) -> None:
        self._joint = _with_contrasts(means, moves_someone).estimates(sampling, outcome)
        identity = np.eye(len(self._joint.values))
        self._policy, self._difference, self._relative = np.split(identity[1:], 3)
        self._observed = identity[[0] * len(self._policy)]

    def rows(self, family: Family, total: Estimates) -> dict[str, PolicyRow]:
        """Those of a result's table."""
        return {
            "observed": PolicyRow(linked(self._joint.combined(self._observed), family), family, None),
            "policy": PolicyRow(linked(self._joint.combined(self._policy), family), family, None),
            "difference": PolicyRow(self.difference(), GAUSSIAN, "difference"),
            "ratio": PolicyRow(self.log_ratio(), GAUSSIAN, "ratio"),
            "total": PolicyRow(total, GAUSSIAN, "difference"),
        }

    def difference(self, times: float = 1) -> Estimates:
        return self._joint.combined(self._difference * times)

    def log_ratio(self) -> Estimates:
        """NaN unless both means are positive."""
        values = self._joint.values
        positive = (values[0] > 0) & (self._policy @ values > 0)
        observed = values[0] if values[0] > 0 else 1
        policy = np.where(positive, self._policy @ values, 1)

        logs = np.log1p(self._difference @ values * positive / observed)
        ratios = self._joint.transformed(logs, self._relative / policy[:, None])
        return replace(ratios, values=np.where(positive, logs, np.nan))
