"""The weights of a modified treatment policy: which rows stand for those that it moves, and for how many.

The *donors* of some moved rows are rows that were seen at their new doses. A donor's weight starts as the odds, by the
GPS e, of a moved row against one seen there:

    the new doses             the donors                           the odds
    spread out                all that the rule could have given   e(d⁻¹(T) | X) / e(T | X)
    a heap, or a common value the rows at that value               P(moved there | X) / P(there | X)
    any other single dose     a kernel's window around it          the same

`DonorSearch` chooses among these. `calibrate` then tilts the weights (Deville and Särndal 1992), until the donors have
the moved rows' means of the log odds and of a few other variables. Under a right GPS the tilt tends to nothing. Under
a wrong one it tames the odds, and removes the confounding that is linear in those variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.outcome import Outcome
from gpsvar.estimators.dose_response import dose_bandwidth
from gpsvar.estimators.policy_rules import ObservedDoses, Rule
from gpsvar.inference.influence import most_weight
from gpsvar.inference.sampling import inflation
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, blocks
from gpsvar.numerics.error_shapes import NORMAL
from gpsvar.numerics.linalg import Square, block_gram, gram, inverse, leverages
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.newton import maximize
from gpsvar.outcome.model import OutcomeModel

# A correction at one dose takes in neighbours until it has so many
# (test_a_limit_in_a_thin_tail_takes_in_enough_donors).
ENOUGH_ROWS = 20
# A dose of up to so many values is corrected value by value, as no density describes it
# (test_rows_that_are_gathered_at_a_dose_with_no_chance_keep_the_natural_weight).
SHORT_SCALE = 10
# So is a longer discrete one, if this share of the moved rows land on values that have enough rows
# (test_many_rare_whole_numbers_are_shifted_by_their_density).
MOST_MOVED = 0.9
# The bandwidths tried at a limit, as multiples of the usual one (test_a_straight_curve_gets_a_wide_window_at_a_limit).
WIDTHS = (16, 4, 2, 1)
KERNEL_CUTOFF = 3  # bandwidths
CACHED = 10**6  # rows times policies, up to which donors are kept and not found again


class DonorSearch:
    """Finds the donors of any rule, in one sample. `weights` are the rows' own, and sum to 1.

    Weights that are multiplied over periods must be positive. They have no `outcome`, and so no linear step.
    """

    def __init__(
        self, doses: ObservedDoses, weights: FloatArray, outcome: Outcome | None, model: OutcomeModel | None
    ) -> None:
        self.doses, self.weights, self.outcome, self.model = doses, weights, outcome, model
        self.exact = outcome is not None and outcome.settings.calibrates_policies_exactly
        self.dose = doses.values
        self.used = weights > 0
        self.donors = lru_cache(max(2, CACHED // len(weights)))(self.find)

    def find(self, rule: Rule, among: BoolArray | bool = True) -> list[Donors]:
        """For the rows that the rule gathers at each single dose, and then for all the others that it moves."""
        new, gathered = self.doses.under(rule), self.gathered(rule)
        destinations = np.unique(new[gathered & among])
        groups = [self._at(dose, np.flatnonzero(gathered & (new == dose)), rule) for dose in destinations]

        spread = np.flatnonzero(self.used & (new != self.dose) & ~gathered & among)
        if spread.size:
            groups.append(self._by_density_ratio(new[spread], spread, rule))
        return groups

    def gathered(self, rule: Rule) -> BoolArray:
        """The rows that a rule moves to single doses, where a density does not describe them."""
        new = self.doses.under(rule)
        moved = self.used & (new != self.dose)
        if self._goes_value_by_value(new, moved):
            return moved
        stops = [*self.doses.span, rule.at_least, rule.at_most]
        return moved & (np.isin(new, stops) | self.doses.in_heap)

    @cached_property
    def common_doses(self) -> FloatArray:
        """Those that so many rows have that they need no neighbours: the heaps, and some of a few values."""
        if self.doses.discrete is None:
            return np.array(self.doses.heaps)
        return np.union1d(self.doses.heaps, self._common_values)

    @cached_property
    def _common_values(self) -> FloatArray:
        values, counts = np.unique(self.dose[self.used], return_counts=True)
        return values[counts >= ENOUGH_ROWS]

    def _goes_value_by_value(self, new: FloatArray, moved: BoolArray) -> bool:
        """Value by value is exact in their shares, but far noisier than a density where they are many and rare."""
        if self.doses.discrete is None:
            return False
        weights = self.weights * moved
        on_common_values = weights @ np.isin(new, self._common_values)
        return len(self.doses.discrete.values) <= SHORT_SCALE or on_common_values >= MOST_MOVED * weights.sum()

    # New doses that are spread out

    def _by_density_ratio(self, new: FloatArray, moved: IntArray, rule: Rule) -> Donors:
        """Every row whose dose the rule could have given is a donor, with the odds e(d⁻¹(T) | X) / e(T | X)."""
        lowest, highest = self.doses.span
        origin = rule.invert(self.dose)
        possible = (origin >= lowest) & (origin <= highest) & ~np.isin(origin, self.doses.heaps)
        rows = np.flatnonzero(self.used & ~self.doses.in_heap & possible)
        if not rows.size:
            raise InputError(
                f"No row with an outcome has a dose like those that this policy gives: {self.doses.fit.sample.name!r} "
                f"runs from {lowest:.4g} to {highest:.4g}. Choose a smaller change."
            )

        donor_odds, moved_odds = _bounded(
            self._log_density_ratio(rows, origin[rows], self.dose[rows]),
            self._log_density_ratio(moved, self.dose[moved], new),
        )
        # A density is least to be trusted in its tails, so the highest ratios get a slope of their own
        # (test_few_degrees_of_freedom_are_explained_for_a_dose).
        high = np.quantile(donor_odds, 0.9)
        knots = np.quantile(self.dose[rows], [0.1, 0.5, 0.9])

        def described(rows: IntArray, log_odds: FloatArray, dose: FloatArray) -> Group:
            spline = [dose, *(np.abs(dose - knot) for knot in knots)]
            return Group(rows, [log_odds, (log_odds - high).clip(0), self._expected_dose[rows], *spline])

        donors = described(rows, donor_odds, self.dose[rows])
        return calibrate(self.weights, donors, described(moved, moved_odds, new), exact=self.exact)

    def _log_density_ratio(self, rows: IntArray, before: FloatArray, after: FloatArray) -> FloatArray:
        gps = self.doses.fit.of_rows(rows)
        return gps.log_density(before).clip(-1e3) - gps.log_density(after).clip(-1e3)

    # Rows that are moved to a single dose

    def _at(self, dose: float, moved: IntArray, rule: Rule) -> Donors:
        """A value that many rows have is corrected by those alone, and any other dose by a local line."""
        continuous = self.doses.discrete is None
        if dose in self.common_doses:
            return self._window(dose, moved, np.flatnonzero(self.used & (self.dose == dose)), 1.0, line=False)

        rows = np.flatnonzero(self.used & ~self.doses.in_heap)
        doses = self.dose[rows]
        bandwidth = self._bandwidth if continuous else 0.0

        allowed = (doses >= rule.at_least) & (doses <= rule.at_most)
        if ENOUGH_ROWS <= allowed.sum() < len(rows) and np.abs(doses[allowed] - dose).min() < bandwidth:
            return self._at_limit(dose, moved, rows[allowed])
        if not doses.min() < dose < doses.max():
            return self._at_end(dose, moved, rows, bandwidth)
        if continuous and self.doses.span[1] in self.doses.heaps:  # the outcome may jump at a heap at the top
            return self._at_limit(dose, moved, rows)
        return self._window(dose, moved, rows, bandwidth, line=True)

    def _at_limit(self, dose: float, moved: IntArray, rows: IntArray) -> Donors:
        """At a dose where the outcome may jump just beyond these rows, which a model would smooth over.

        So a line alone gives the height at the dose. The model sets the bandwidth: the widest at which its bend is
        within half the line's standard error.
        """
        if self.model is None:
            return self._window(dose, moved, rows, self._bandwidth, line=True)

        changes = self._predicted_changes(dose)
        for width in WIDTHS:
            line = self._window(dose, moved, rows, width * self._bandwidth, line=True)
            bend = line.weights @ changes[line.rows]
            if abs(bend) <= self._standard_error(line) / 2:
                break
        return replace(line, bend=float(bend))

    def _at_end(self, dose: float, moved: IntArray, rows: IntArray, bandwidth: float) -> Donors:
        """At the lowest or highest dose, where a line is mostly noise.

        So the outcome model gives the slope, unless that matters more than the noise. A steep end is often steeper
        than any model draws it. It gets a line through the nearest m^0.8 rows, for m rows moved.
        """
        if self.model is not None:
            level = self._window(dose, moved, rows, bandwidth, line=False)
            if abs(level.weights @ self._predicted_changes(dose)[level.rows]) <= self._standard_error(level):
                return level

        distance = self.dose[rows] - dose
        bandwidth = min(bandwidth, _radius(distance, round(len(moved) ** 0.8)) / 2)
        return self._window(dose, moved, rows, bandwidth, line=bool(distance.min() <= 0 <= distance.max()))

    def _window(self, dose: float, moved: IntArray, rows: IntArray, bandwidth: float, *, line: bool) -> Donors:
        """Those of some rows that lie near a dose, with a Gaussian kernel's weights: a local `line`, or a local mean.

        The odds are a row's chance of having the moved rows' doses, over that of having the nearest donors'.
        """
        distance = self.dose[rows] - dose
        # Within two bandwidths lie enough rows, and where the dose falls in a gap, both its ends.
        nearest_each_side = [np.abs(distance[side]).min() for side in (distance <= 0, distance >= 0) if side.any()]
        bandwidth = max(bandwidth, max(_radius(distance, ENOUGH_ROWS), *nearest_each_side) / 2)
        distance /= bandwidth or 1
        within = np.abs(distance) <= KERNEL_CUTOFF
        rows, distance = rows[within], distance[within]

        nearest = rows[np.abs(distance) <= max(1, np.median(np.abs(distance)))]
        origin, destination = self._interval(moved), self._interval(nearest)
        donor_odds, moved_odds = _bounded(
            self._log_chance(rows, origin) - self._log_chance(rows, destination),
            self._log_chance(moved, origin) - self._log_chance(moved, destination),
        )
        return calibrate(
            self.weights,
            Group(rows, [donor_odds, self._expected_dose[rows]]),
            Group(moved, [moved_odds, self._expected_dose[moved]]),
            exact=self.exact,
            kernel=np.exp(-0.5 * distance**2),
            distance=distance if line else None,
        )

    def _interval(self, rows: IntArray) -> tuple[float, float]:
        """The interval that some rows' doses fill: halfway to their neighbours, or at the extremes without end."""
        low, high = self.dose[rows].min(), self.dose[rows].max()
        below = self.dose[self.dose < low].max(initial=-np.inf)
        above = self.dose[self.dose > high].min(initial=np.inf)
        return (low + below) / 2, high if high == self.doses.fit.heap else (high + above) / 2

    def _log_chance(self, rows: IntArray, interval: tuple[float, float]) -> FloatArray:
        gps = self.doses.fit.of_rows(rows)
        # A short scale is a normal dose that was rounded: the shape of its residuals shows only that rounding.
        errors = gps.errors if self.doses.discrete is None else NORMAL
        return np.log(gps.chance_between(*interval, errors).clip(1e-300))

    def _predicted_changes(self, dose: float) -> FloatArray:
        """Each row's prediction at a dose, less that at its own."""
        assert self.model is not None
        at_dose = [self.model.predict(np.array([[dose]]), some)[:, 0] for some in blocks(len(self.dose))]
        return np.concatenate(at_dose) - self.model.fitted

    def _standard_error(self, donors: Donors) -> float:
        """About that of their weighted residuals."""
        return float(np.sqrt(self._residual_variance * donors.weights @ donors.weights))

    @cached_property
    def _residual_variance(self) -> float:
        assert self.model is not None and self.outcome is not None
        return float(np.average((self.outcome.values - self.model.fitted) ** 2, weights=self.weights**2))

    @cached_property
    def _expected_dose(self) -> FloatArray:
        return self.doses.fit.expected

    @cached_property
    def _bandwidth(self) -> float:
        return dose_bandwidth(self.doses.fit.sample, ~self.doses.in_heap)


def _radius(distance: FloatArray, count: int) -> float:
    """The distance within which lie so many rows, or all of them."""
    last = min(count, len(distance)) - 1
    return float(np.partition(np.abs(distance), last)[last])


def _bounded(donors: FloatArray, moved: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The log odds of donors and of moved rows. Those that no sample could bear out must not decide a mean."""
    middle = np.median(donors)
    bound = np.log(10 * len(donors))  # needed by test_a_heap_at_zero_and_a_skewed_dose
    return (donors - middle).clip(-bound, bound), (moved - middle).clip(-bound, bound)


# Calibration


class Group(NamedTuple):
    """Some rows, and the variables whose means are calibrated. The first is the GPS's log odds."""

    rows: IntArray
    variables: Sequence[FloatArray]


@dataclass(frozen=True, eq=False)
class Donors:
    """The `weights` of some `rows`, which add up to the weight of the `moved` ones."""

    rows: IntArray
    weights: FloatArray
    moved: IntArray

    # The regression that the calibration amounts to. Its matrices have a row for each variable.
    x: FloatArray
    shares: FloatArray  # the donors' weights in it
    inverse: Square
    moved_x: FloatArray
    moved_shares: FloatArray
    matched: FloatArray  # the part of each moved row that counts in the calibration

    bend: float = 0  # at a limit, what the outcome model's bend adds to the mean, and is to be taken out again

    def regress(self, values: FloatArray, *, small_sample: bool) -> tuple[FloatArray, FloatArray]:
        """The moved rows' predictions from a regression among the donors, and its residuals.

        A calibrated mean has the errors of that regression's estimate of it. In a `small_sample` they are HC2.
        """
        own = values[self.rows]
        coef = self.inverse @ (self.x @ (self.shares * own))

        predicted = coef[: len(self.moved_x)] @ self.moved_x
        predicted -= np.average(predicted, weights=self.moved_shares * self.matched)
        predicted = self.weights @ own / self.weights.sum() + predicted * self.matched

        residuals = own - coef @ self.x
        if small_sample:
            residuals *= np.sqrt(inflation(self.shares * leverages(self.x.T, self.inverse)))
        return predicted, residuals


def calibrate(
    weights: FloatArray,
    donors: Group,
    moved: Group,
    *,
    exact: bool,
    kernel: FloatArray | float = 1.0,
    distance: FloatArray | None = None,
) -> Donors:
    """Weights under which the donors have the moved rows' means. `weights` are those of all the rows.

    The odds are bounded. A moved row whose odds pass the bound has almost no one like it, and counts in those means
    only in part. The rest of its weight is spread evenly, or the tilt would pile it on the few rows that come nearest.
    That leaves such rows to the outcome model, unless `exact`: a linear step then makes the means agree exactly.

    Given each donor's `distance` from a dose, the weights are those of a local line's height at that dose.
    """
    total = weights[moved.rows].sum()
    moved_shares = weights[moved.rows] / total
    start = weights[donors.rows] * kernel
    start = start / start.sum()
    x, moved_x = _standardized(donors, moved, start)

    # The exponential tilt
    log_odds, moved_log_odds = donors.variables[0], moved.variables[0]
    level = np.log(start @ np.exp(log_odds))
    odds, matched = _tilt(x, start, log_odds - level, moved_x, moved_shares, moved_log_odds - level)
    unmatched = max(1 - start @ odds, 0)
    shares = start * (odds + unmatched)
    shares /= shares.sum()

    # The linear step, to these means
    if exact:
        means, matched = moved_x @ moved_shares, np.ones(len(moved.rows))
    else:
        means = x @ shares
    if distance is not None and np.ptp(distance) > 0:
        x, means = np.vstack([x, distance]), np.append(means, 0)
    bread = inverse(gram(x.T, shares))
    calibrated = total * shares * (means @ bread @ x)

    return Donors(donors.rows, calibrated, moved.rows, x, shares, bread, moved_x, moved_shares, matched)


def _standardized(donors: Group, moved: Group, shares: FloatArray) -> tuple[FloatArray, FloatArray]:
    """A constant, and then the variables as the donors' z-scores. One that does not vary among them is zero."""
    x = np.ones((1 + len(donors.variables), len(donors.rows)))
    moved_x = np.ones((len(x), len(moved.rows)))
    for k, (values, moved_values) in enumerate(zip(donors.variables, moved.variables, strict=True), 1):
        mean = values @ shares
        sd = np.sqrt((values - mean) ** 2 @ shares)
        scale = 1 / sd if sd > 1e-9 * abs(mean) + 1e-12 else 0
        x[k] = (values - mean) * scale
        moved_x[k] = (moved_values - mean) * scale
    return x, moved_x


def _tilt(
    x: FloatArray,
    shares: FloatArray,
    log_odds: FloatArray,
    moved_x: FloatArray,
    moved_shares: FloatArray,
    moved_log_odds: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """The donors' odds, min(r, most), and the part of each moved row that is matched, min(1, most / r).

    With log r = log_odds + λ'x, λ solves Σ shares·odds·x = Σ moved_shares·matched·moved_x. It has a prior standard
    deviation of 1.
    """
    count = effective_sample_size(shares)
    most = most_weight(round(count), bounded=True)
    ridge = (np.arange(len(x)) > 0) / count

    def excesses(coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        """log(r / most), for the donors and for the moved rows."""
        return log_odds + coef @ x - np.log(most), moved_log_odds + coef @ moved_x - np.log(most)

    def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        """The concave function whose gradient is that equation, with the gradient and the curvature."""
        excess, moved_excess = excesses(coef)
        given = most * shares * np.exp(excess.clip(max=0))
        taken = moved_shares * np.exp(-moved_excess.clip(0))

        value = moved_shares @ moved_excess.clip(max=0) - taken.sum()
        value = value - given.sum() - most * shares @ excess.clip(0) - ridge @ coef**2 / 2
        gradient = moved_x @ taken - x @ given - ridge * coef
        beyond = np.flatnonzero(moved_excess > 0)
        curvature = gram(x.T, given * (excess < 0)) + block_gram(moved_x[:, beyond].T, taken[beyond]) + np.diag(ridge)
        return value, gradient, curvature

    excess, moved_excess = excesses(maximize(objective, np.zeros(len(x)), tolerance=1e-10).coef)
    return most * np.exp(excess.clip(max=0)), np.exp(-moved_excess.clip(0, 700))
