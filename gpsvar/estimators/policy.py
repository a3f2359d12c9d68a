"""Policies that change each row's own dose (Díaz and van der Laan 2012; Haneuse and Rotnitzky 2013).

Rows that a policy leaves alone stand for themselves in the correction. Those that it moves have stand-ins: rows that
were seen at the new doses, weighted by the GPS's odds of a moved row against one seen there. Those odds are a ratio of
densities where the new doses are spread out, and of chances where the policy heaps rows on one dose.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.data.outcome import Outcome
from gpsvar.estimators.augmented import Estimator, Interventions, with_half_event
from gpsvar.estimators.dose_response import check_data
from gpsvar.estimators.policy_weights import StandIns
from gpsvar.estimators.rates import estimator_for
from gpsvar.inference.contrasts import linked
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.influence import Linearized
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, IntArray, RowBlocks, blocks, over
from gpsvar.numerics.dose_distribution import TAIL
from gpsvar.numerics.doses import LEAST_ROWS, DiscreteDose, above_heap, lowest_heap
from gpsvar.numerics.error_shapes import NORMAL
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.numerics.kernels import reference_bandwidth
from gpsvar.numerics.outliers import FEW
from gpsvar.outcome.choice import dose_model
from gpsvar.outcome.model import OutcomeModel
from gpsvar.stages import DoseFit, DoseWeighting

MAX_POLICIES = 100
ENOUGH_ROWS = 20  # a correction at one dose takes in neighbours until it has so many
MOST_MOVED = 0.9  # the share of the moved rows that must land among such values, to be corrected value by value
SHORT_SCALE = 10  # values, up to which they always are
WIDTHS = (16, 4, 2, 1)  # the bandwidths tried at a limit, as multiples of the usual one
KEPT = 10**6  # rows times policies, up to which stand-ins are kept and not found again
NEVER = 1e-9  # the chance of a normal dose six standard deviations out
REACH = 3  # bandwidths, at which a kernel is cut off


@dataclass(frozen=True)
class Rule:
    """The dose t becomes multiply·t + shift, held within two limits."""

    shift: float = 0
    multiply: float = 1
    at_least: float = -np.inf
    at_most: float = np.inf

    def wanted(self, dose: FloatArray) -> FloatArray:
        return (self.multiply * dose + self.shift).clip(self.at_least, self.at_most)

    def origin[Dose: (float, FloatArray)](self, dose: Dose) -> Dose:
        return (dose - self.shift) / self.multiply


class PolicyOption(NamedTuple):
    """The one option that was given."""

    name: str
    values: FloatArray
    listed: bool  # whether they came as a list

    @property
    def rules(self) -> list[Rule]:
        return [Rule(**{self.name: value}) for value in self.values]


def read_policy(**options: ArrayLike | None) -> PolicyOption:
    given = {name: value for name, value in options.items() if value is not None}
    if len(given) != 1:
        found = f"has {' and '.join(given)}" if given else "has none"
        raise InputError(f"A policy takes one of {', '.join(f'{name}=' for name in options)}, and this {found}.")
    ((name, value),) = given.items()
    values = np.atleast_1d(value)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not 1 <= len(values) <= MAX_POLICIES:
        raise InputError(f"{name} must be a number, or a list of up to {MAX_POLICIES} of them, not {value!r}.")
    if not np.isfinite(values).all():
        raise InputError(f"{name} must be finite, but has {listed(values[~np.isfinite(values)].tolist(), 3)}.")
    if name == "multiply" and values.min() <= 0:
        raise InputError(f"multiply must be above 0, not {values.min():g}. To take the dose away, pass at_most=0.")
    distinct = values[np.sort(np.unique(values, return_index=True)[1])]
    return PolicyOption(name, distinct.astype(float), np.ndim(value) > 0)


class Reach(NamedTuple):
    """What a policy does to the rows."""

    moved: float  # the share of the target population
    unlikely: float  # the share that it moves to a dose that almost no one like them has
    stopped: int  # the rows that it would take beyond the doses seen


class _Part(NamedTuple):
    """Rows that a policy moves alike."""

    stand_ins: StandIns
    bend: float = 0  # what the outcome model's bend at their new dose adds to the mean, where it is not to be trusted


class Policies(Interventions):
    """The doses as they are, and then under each rule."""

    def __init__(self, estimator: Estimator, fit: DoseFit, rules: Sequence[Rule]) -> None:
        super().__init__(estimator.weights / estimator.weights.sum(), 1 + len(rules))
        self.fit, self.rules = fit, [Rule(), *rules]
        self.model, self.outcome = estimator.model, estimator.outcome
        self.dose, self.used = fit.sample.treatment, self.row_weights > 0
        self.span, self.steps = (self.dose.min(), self.dose.max()), DiscreteDose.of(self.dose, fit.heap)
        self.top = None if lowest_heap(-self.dose) is None else self.span[1]
        heaps = [heap for heap in (fit.heap, self.top) if heap is not None]
        self.heaps = [heap for heap in heaps if np.sum(self.used & (self.dose == heap)) >= LEAST_ROWS]
        self.heaped = np.isin(self.dose, self.heaps)
        if not np.any(self.used & ~self.heaped):
            self.heaps, self.heaped = [], np.zeros_like(self.used)
        self.parts = lru_cache(max(2, KEPT // len(self.dose)))(self._parts)
        self.ratios, self.bends = np.empty(self.shape, order="F"), np.zeros(len(self.rules))
        for k, rule in enumerate(self.rules):
            self.ratios[:, k] = self._new(rule) == self.dose  # how many rows each one stands for
            for part, bend in self.parts(rule):
                self.ratios[part.rows, k] += part.weights / self.row_weights[part.rows]
                self.bends[k] += bend

    def treatments(self, rows: slice) -> FloatArray:
        return np.transpose([self._new(rule, rows) for rule in self.rules])

    def relevance(self, rows: slice) -> FloatArray:
        return self.ratios[rows]

    def slopes(self, values: FloatArray) -> RowBlocks:
        """A row acts as one that stays or is moved, and as a stand-in."""
        slopes = np.empty(self.shape, order="F")
        for column, rule, mean in zip(slopes.T, self.rules, self.mean(values), strict=True):
            column[:] = self.row_weights * (values * (self._new(rule) == self.dose) - mean)
            for part, _ in self.parts(rule):
                expected, unexplained = part.regress(values, small_sample=self.outcome.small_sample)
                column[part.moved] += self.row_weights[part.moved] * expected
                column[part.rows] += part.weights * unexplained
        return slopes

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """Stand-ins may have no events, or weights below zero."""
        return means.clip(*self.limits(outcome))

    def limits(self, outcome: Outcome) -> FloatArray:
        """The least and the most that each correction's mean may be, as two rows: half an event from the range's ends.

        An event counts for no more than all that were seen, which leaves the observed mean as it is.
        """
        family = outcome.family
        ends = np.array([[family.lowest], [family.highest]])
        if family is GAUSSIAN:
            return ends
        seen = np.abs(self.row_weights @ outcome.values - ends).min()
        return with_half_event(ends, np.minimum(outcome.event_size * self._event, seen), family)

    def reach(self, rule: Rule, target: FloatArray) -> Reach:
        wanted = self._wanted(rule, self.dose)
        new = wanted.clip(*self.span)
        down, moved = new < self.dose, new != self.dose
        start, stop = (new, new) if self.steps is None else self.steps.around(new)
        below = self.fit.chance_below(np.where(down, stop, start))
        in_gap = above_heap(new, self.fit.heap) & (new < self.dose[~self.heaped].min())  # between a heap and the rest
        chance = np.where(down, below, 1 - below)
        if target @ (moved & (chance < NEVER)) > max((1 - FEW) * target @ moved, target.sum() / 2):
            raise InputError(
                f"The covariates all but decide {self.fit.sample.name!r}, so no one has a dose like those that this "
                "policy would give them. Choose a smaller change, or leave out any term that is computed from the dose."
            )
        unlikely = moved & (in_gap | (chance < TAIL))
        return Reach(target @ moved / target.sum(), target @ unlikely / target.sum(), int(np.sum(new != wanted)))

    def _wanted(self, rule: Rule, doses: FloatArray) -> FloatArray:
        return rule.wanted(doses) if self.steps is None else self.steps.snapped(rule.wanted(doses))

    def _new(self, rule: Rule, rows: slice = slice(None)) -> FloatArray:
        return self._wanted(rule, self.dose[rows]).clip(*self.span)

    def _parts(self, rule: Rule) -> list[_Part]:
        """For the rows that the rule heaps on each dose, and then for all the others that it moves."""
        new = self._new(rule)
        moved = self.used & (new != self.dose)
        if not moved.any():
            return []
        heaped = moved
        if not self._by_value(new, moved):
            heaped = moved & (np.isin(new, [*self.span, rule.at_least, rule.at_most]) | self.heaped)
        parts = [self._heaped_on(dose, np.flatnonzero(heaped & (new == dose)), rule) for dose in np.unique(new[heaped])]
        if (spread := np.flatnonzero(moved & ~heaped)).size:
            parts.append(_Part(self._spread(new[spread], spread, rule)))
        return parts

    def _by_value(self, new: FloatArray, moved: BoolArray) -> bool:
        """Value by value is exact in their shares, but far noisier than a density where they are many and rare."""
        if self.steps is None:
            return False
        values, weights = self.steps.values, self.row_weights * moved
        counts = np.bincount(np.searchsorted(values, self.dose), self.used)
        landed = weights @ np.isin(new, values[counts >= ENOUGH_ROWS])
        return len(values) <= SHORT_SCALE or landed >= MOST_MOVED * weights.sum()

    def _spread(self, new: FloatArray, moved: IntArray, rule: Rule) -> StandIns:
        """Every row whose dose the rule could have given stands in, by the ratio of densities e(origin) / e(dose)."""
        origin, (least, most) = rule.origin(self.dose), self.span
        possible = (origin >= least) & (origin <= most) & ~np.isin(origin, self.heaps)
        rows = np.flatnonzero(self.used & ~self.heaped & possible)
        if not rows.size:
            raise InputError(
                f"No row with an outcome has a dose like those that this policy gives: {self.fit.sample.name!r} runs "
                f"from {least:.4g} to {most:.4g}. Choose a smaller change."
            )

        def log_ratio(rows: IntArray, before: FloatArray, after: FloatArray) -> FloatArray:
            law = self.fit.of_rows(rows)
            return law.log_density(before).clip(-1e3) - law.log_density(after).clip(-1e3)

        own, wanted = _bounded(log_ratio(rows, origin[rows], self.dose[rows]), log_ratio(moved, self.dose[moved], new))
        # A density is least to be trusted in its tails, so the highest ratios get a slope of their own.
        high, knots = np.quantile(own, 0.9), np.quantile(self.dose[rows], [0.1, 0.5, 0.9])

        def described(rows: IntArray, odds: FloatArray, dose: FloatArray) -> list[FloatArray]:
            return [odds, (odds - high).clip(0), self._expected[rows], dose, *(np.abs(dose - knot) for knot in knots)]

        x, z = described(rows, own, self.dose[rows]), described(moved, wanted, new)
        return StandIns(self.row_weights, rows, 1.0, x, moved, z, exact=not self.outcome.searched)

    def _heaped_on(self, dose: float, moved: IntArray, rule: Rule) -> _Part:
        """A value that many rows have is corrected by those alone, and any other dose by a local line."""
        there = self.used & (self.dose == dose)
        if dose in self.heaps or (self.steps is not None and there.sum() >= ENOUGH_ROWS):
            return _Part(self._near(dose, moved, np.flatnonzero(there), 1.0, line=False))
        rows = np.flatnonzero(self.used & ~self.heaped)
        doses, bandwidth = self.dose[rows], self._bandwidth if self.steps is None else 0.0
        allowed = (doses >= rule.at_least) & (doses <= rule.at_most)
        if ENOUGH_ROWS <= allowed.sum() < len(rows) and np.abs(doses[allowed] - dose).min() < bandwidth:
            return self._apart(dose, moved, rows[allowed])
        inside = doses.min() < dose < doses.max()
        if inside and self.steps is None and self.top in self.heaps:
            return self._apart(dose, moved, rows)
        return _Part(
            self._near(dose, moved, rows, bandwidth, line=True)
            if inside
            else self._at_end(dose, moved, rows, bandwidth)
        )

    def _at_end(self, dose: float, moved: IntArray, rows: IntArray, bandwidth: float) -> StandIns:
        """A line's end is mostly noise, so the outcome model gives the slope, unless that matters more than the noise.

        A steep end is often steeper than any model draws it. It gets a line, on no more rows than those moved need.
        """
        if self.model is not None:
            level = self._near(dose, moved, rows, bandwidth, line=False)
            if abs(level.weights @ self._gaps(dose)[level.rows]) <= self._noise(level):
                return level
        distance = self.dose[rows] - dose
        bandwidth = min(bandwidth, _nearest(distance, round(len(moved) ** 0.8)) / 2)
        return self._near(dose, moved, rows, bandwidth, line=bool(distance.min() <= 0 <= distance.max()))

    def _apart(self, dose: float, moved: IntArray, rows: IntArray) -> _Part:
        """The outcome may jump just beyond these rows, and a model would smooth over that. So a line alone gives the
        height at the dose, and the model sets the bandwidth: the widest at which its bend is within half the noise.
        """
        if self.model is None:
            return _Part(self._near(dose, moved, rows, self._bandwidth, line=True))
        gaps = self._gaps(dose)
        for width in WIDTHS:
            line = self._near(dose, moved, rows, width * self._bandwidth, line=True)
            if abs(bend := line.weights @ gaps[line.rows]) <= self._noise(line) / 2:
                break
        return _Part(line, bend)

    def _gaps(self, dose: float) -> FloatArray:
        """Each row's prediction at a dose, less that at its own."""
        assert self.model is not None
        at_dose = [self.model.predict(np.array([[dose]]), some)[:, 0] for some in blocks(len(self.dose))]
        return np.concatenate(at_dose) - self.model.fitted

    def _noise(self, stand_ins: StandIns) -> float:
        """About the standard error of their weighted residuals."""
        return float(np.sqrt(self._residual_variance * stand_ins.weights @ stand_ins.weights))

    def _near(self, dose: float, moved: IntArray, rows: IntArray, bandwidth: float, *, line: bool) -> StandIns:
        """Those of some rows that lie near a dose, by their chance of being moved over that of being there."""
        distance = self.dose[rows] - dose
        # Within two bandwidths lie enough rows, and where the dose falls in a gap, both its ends.
        ends = [np.abs(distance[side]).min() for side in (distance <= 0, distance >= 0) if side.any()]
        distance /= max(bandwidth, max(_nearest(distance, ENOUGH_ROWS), *ends) / 2) or 1
        rows, distance = rows[np.abs(distance) <= REACH], distance[np.abs(distance) <= REACH]

        closest = rows[np.abs(distance) <= max(1, np.median(np.abs(distance)))]
        origins, there = self._edges(self.dose[moved]), self._edges(self.dose[closest])
        odds = _bounded(*(self._log_chance(each, *origins) - self._log_chance(each, *there) for each in (rows, moved)))
        own, wanted = ([each, self._expected[at]] for each, at in zip(odds, (rows, moved), strict=True))
        kernel, exact = np.exp(-0.5 * distance**2), not self.outcome.searched
        return StandIns(self.row_weights, rows, kernel, own, moved, wanted, distance * line, exact=exact)

    def _edges(self, doses: FloatArray) -> tuple[float, float]:
        """The interval that some doses fill: halfway to their neighbours, or for the lowest and highest without end."""
        low, high = doses.min(), doses.max()
        below, above = self.dose[self.dose < low].max(initial=-np.inf), self.dose[self.dose > high].min(initial=np.inf)
        return (low + below) / 2, high if high == self.fit.heap else (high + above) / 2

    def _log_chance(self, rows: IntArray, low: float, high: float) -> FloatArray:
        """A short scale is a normal dose that was rounded: the shape of its residuals shows only that rounding."""
        law = self.fit.of_rows(rows)
        return np.log(law.chance_between(low, high, law.errors if self.steps is None else NORMAL).clip(1e-300))

    @cached_property
    def _residual_variance(self) -> float:
        assert self.model is not None
        return float(np.average((self.outcome.values - self.model.fitted) ** 2, weights=self.row_weights**2))

    @cached_property
    def _event(self) -> FloatArray:
        """What one event typically adds to each correction's mean."""
        return np.sum([1 / self.outcome.person_time[r] @ self.weights[r] ** 2 for r in blocks(len(self.dose))], axis=0)

    @cached_property
    def _expected(self) -> FloatArray:
        return self.fit.expected

    @cached_property
    def _bandwidth(self) -> float:
        return reference_bandwidth(self.dose[~self.heaped], self.fit.sample.weights[~self.heaped])


def _nearest(distance: FloatArray, count: int) -> float:
    """The distance within which lie so many rows, or all of them."""
    return float(np.partition(np.abs(distance), last := min(count, len(distance)) - 1)[last])


def _bounded(own: FloatArray, wanted: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The log odds of stand-ins and of moved rows. Those that no sample could bear out must not decide a mean."""
    middle, reach = np.median(own), np.log(10 * len(own))
    return (own - middle).clip(-reach, reach), (wanted - middle).clip(-reach, reach)


class PolicyRow(NamedTuple):
    """An estimate for each policy, with the family and scale by which it is reported."""

    estimates: Estimates
    family: Family
    scale: str | None


@dataclass(frozen=True, eq=False)
class PolicyEffects:
    """The observed mean, then the means under some policies, then their contrasts with it."""

    estimates: Estimates
    counted: Estimates  # the same, or where a policy may change person-time, those of a row's events
    size: float  # the rows, or their person-time, by which those are multiplied to give totals
    family: Family
    reach: list[Reach]
    model: OutcomeModel | None

    def row(self, name: str) -> PolicyRow:
        count, every = len(self.reach), self.counted if name == "total" else self.estimates
        picks = np.eye(1 + 3 * count)
        observed, (policy, difference, relative) = picks[[0] * count], np.split(picks[1:], 3)
        if name in ("observed", "policy"):
            picked = observed if name == "observed" else policy
            return PolicyRow(linked(every.transformed(picked @ every.values, picked), self.family), self.family, None)
        if name != "ratio":
            matrix = difference * (self.size if name == "total" else 1)
            return PolicyRow(every.transformed(matrix @ every.values, matrix), GAUSSIAN, "difference")
        before, after = every.values[0], policy @ every.values
        positive = (before > 0) & (after > 0)
        before, after = before if before > 0 else 1, np.where(positive, after, 1)
        ratios = every.transformed(np.log1p(difference @ every.values * positive / before), relative / after[:, None])
        return PolicyRow(replace(ratios, values=np.where(positive, ratios.values, np.nan)), GAUSSIAN, "ratio")


def policy_effects(design: DoseWeighting, outcome: Outcome, rules: list[Rule]) -> PolicyEffects:
    sample, target = design.sample, design.target * outcome.person_time
    estimator, policies = policy_estimator(design, outcome, rules)
    reach = [policies.reach(rule, target) for rule in rules]
    acts, sampling = np.array([each.moved > 0 for each in reach]), sampling_of(sample)
    means, events = _means(estimator, policies)
    estimates = counts = _with_contrasts(means, acts).estimates(sampling, outcome)
    if events is not None:  # those who are spared are at risk for longer
        counts, target = _with_contrasts(events, acts).estimates(sampling, estimator.outcome), design.target
    return PolicyEffects(estimates, counts, target.sum() * sample.weight_scale, outcome.family, reach, estimator.model)


def policy_estimator(design: DoseWeighting, outcome: Outcome, rules: list[Rule]) -> tuple[Estimator, Policies]:
    sample = design.sample
    check_data(sample, outcome, design.weights * outcome.observed)
    estimator = estimator_for(design, outcome, lambda outcome: dose_model(design, outcome))
    return estimator, Policies(estimator, design.fit, rules)


def _means(estimator: Estimator, policies: Policies) -> tuple[Linearized, Linearized | None]:
    """The mean outcomes; and where person-time may change, the mean events, of which they are the rates."""
    means, family, bends = estimator.numerator.means(policies), estimator.outcome.family, policies.bends
    # The data cannot tell a jump just beyond a limit from a bend just within it, so the errors allow for the latter.
    ends = (family.lowest + means.values) / 2, (family.highest + means.values) / 2
    # Written terms may separate a few events, and predict none at all. Half an event of the whole sample's is kept.
    values = np.clip(means.values - bends, *ends).clip(*policies.limits(estimator.outcome)[:, 0])
    means = replace(means, values=values, bias=means.bias + np.diag(bends**2))
    if estimator.denominator is None:
        return means, None
    return means.over(estimator.denominator.means(policies)), means


def _with_contrasts(means: Linearized, acts: BoolArray) -> Linearized:
    """Contrasts rest on other rows than the means do, and so need small-sample corrections of their own.

    After the differences come the policies' means again, with the errors of policy − ratio × observed. The contrasts of
    a policy which moves no one are exact, and not rounding errors with a p-value.
    """
    (n, count), same = means.influence.shape, np.eye(len(means.values))
    differences = (same[:, 1:] - same[:, :1]) * acts
    relative = (same[:, 1:] - same[:, :1] * over(means.values[1:], means.values[:1])) * acts
    matrix = np.hstack([same, differences, relative])
    return Linearized(
        np.r_[means.values, means.values @ differences, means.values[1:]],
        Computed(n, matrix.shape[1], lambda rows: means.influence[rows] @ matrix),
        Computed(n, matrix.shape[1], lambda rows: means.loadings[rows] @ matrix),
        np.r_[means.dispersion, np.zeros(count - 1), means.dispersion[1:]],
        matrix.T @ means.bias @ matrix,
        np.full(matrix.shape[1], means.left_out[0]),
        means.kurtosis,
        long_tailed=True,
    )
