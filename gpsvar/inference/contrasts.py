"""From estimated means to the differences and ratios that are reported, with their limits and p-values.

A contrast is a difference on a link's scale: of the means, of their logs, or of their logits. Its covariance is the
delta method's. Its limits are estimate ± t·(standard error) on that scale, and are then transformed back. Arms with few
events or none get score limits instead, in `ArmEstimates`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from gpsvar.data.errors import InputError, check_number, check_option
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, over
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family

# Each contrast is a difference on one family's link scale.
LINKS = {"difference": GAUSSIAN, "ratio": POISSON, "odds_ratio": LOGIT}
# Those that a table shows unasked. The last is the family's own.
SCALES = {"gaussian": ("difference",), "poisson": ("difference", "ratio"), "binomial": tuple(LINKS)}


def check_scale(scale: str, family: Family) -> None:
    check_option("scale", scale, LINKS)
    if scale == "odds_ratio" and family is not LOGIT:
        raise InputError(
            f'scale={scale!r} needs a binary outcome, and this one is {family.name}. Use "difference" or "ratio".'
        )


def contrast(means: Estimates, family: Family, scale: str, matrix: FloatArray) -> Estimates:
    """Combinations of the means, or of their logs or logits."""
    check_scale(scale, family)
    least = means.values[matrix.any(axis=0)].min(initial=1)
    if scale == "ratio" and family is GAUSSIAN and least <= 0:
        raise InputError(
            f'scale="ratio" needs positive means, and one of these is {least:.4g}. Use scale="difference", or for '
            'an outcome that is never negative family="poisson", whose means are positive.'
        )
    link = LINKS[scale]
    values = link.link(link.inside(means.values))
    return means.transformed(matrix @ values, matrix / link.slope(values))


def linked(means: Estimates, family: Family) -> Estimates:
    """The means on the family's link scale, where their limits are formed so as to stay in range."""
    return contrast(means, family, SCALES[family.name][-1], np.eye(len(means.values)))


def critical_t(df: FloatArray | float, alpha: float) -> FloatArray:
    return -special.stdtrit(df, check_number("alpha", alpha, 0, 1) / 2)


def limits(estimates: Estimates, alpha: float) -> FloatArray:
    """Lower and upper confidence limits, as two rows.

    On the side of a skew, the limit is a score test's if that is further: it takes the variance there (Wilson 1927).
    """
    reach = critical_t(estimates.df, alpha) * estimates.std_err
    if not np.any(estimates.skew):
        return np.array([estimates.values - reach, estimates.values + reach])

    z = critical_t(np.inf, alpha)
    half = z**2 * np.abs(estimates.skew) / 2
    further = np.maximum(reach, half + np.hypot(half, z * estimates.std_err))
    below = np.where(estimates.skew < 0, further, reach)
    above = np.where(estimates.skew > 0, further, reach)
    return np.array([estimates.values - below, estimates.values + above])


def unlink(values: FloatArray, family: Family, scale: str | None) -> FloatArray:
    """Values as they are reported: contrasts on `scale`, or with None the means themselves."""
    if scale is None:
        return family.mean(values)
    if scale != "difference":
        return POISSON.mean(values)
    return values.clip(-1, 1) if family is LOGIT else values


def report(estimates: Estimates, family: Family, scale: str | None, alpha: float) -> pd.DataFrame:
    """A row for each contrast on `scale`, or with None for each linked mean."""
    error = estimates.std_err
    lower, upper = unlink(limits(estimates, alpha), family, scale)
    columns = {
        "estimate": unlink(estimates.values, family, scale),
        "std_err": error * family.slope(estimates.values) if scale is None else error,
        "ci_lower": lower,
        "ci_upper": upper,
    }
    if scale is not None:
        columns["pvalue"] = _pvalues(estimates)
    return pd.DataFrame(columns)


def _pvalues(estimates: Estimates) -> FloatArray:
    """The level at which the `limits` reach zero."""
    size, error = np.abs(estimates.values), estimates.std_err
    exact = np.where(size == 0, 0, np.inf)  # a dose against itself has no error
    t = np.divide(size, error, out=exact, where=error > 0)

    growth = np.maximum(-estimates.values * estimates.skew, 0)  # of the variance, from the estimate to zero
    score = np.where(growth > 0, over(size, np.sqrt(error**2 + growth)), np.inf)
    return 2 * np.maximum(special.stdtr(estimates.df, -t), special.ndtr(-score))


# Arms' means and their contrasts, with limits that hold on few events or on none.


type Pair = tuple[int, int]  # the places of an arm and of its reference


@dataclass(frozen=True, eq=False)
class ArmEstimates:
    """Sets of arms, such as a set for each subgroup or time. Each array has a row for a set and a column for an arm.

    A mean that is `at_end` of its range has no variance of its own, and is known as by its `sizes` rows.
    """

    means: Estimates  # set by set
    family: Family
    at_end: BoolArray
    sizes: FloatArray
    small_sample: bool
    # The same with the plain sandwich, if that is to be the `std_err` beside limits that allow for a small sample.
    plain: ArmEstimates | None = field(default=None, kw_only=True)

    def allowing_for_ends(self, event_size: float) -> Self:
        """With a variance for each mean at an end, where `sizes` is still the effective person-time.

        Such an arm is taken to have the largest design effect of the others, and the variance of two events
        (Agresti and Coull 1998).
        """
        if not self.at_end.any():
            return self
        means, shape = self.means, self.at_end.shape
        variances = np.diag(means.covariance).reshape(shape)
        if_independent = self.family.variance(self._values) / self.sizes
        design_effects = np.divide(variances, if_independent, out=np.zeros(shape), where=~self.at_end)
        sizes = self.sizes / np.maximum(design_effects.max(axis=1, keepdims=True), event_size)

        kept = ~self.at_end.ravel()
        added = 2 / (sizes + 4 * (self.family is LOGIT)).ravel() ** 2 * ~kept
        covariance = means.covariance * np.outer(kept, kept) + np.diag(added)
        expected = np.where(kept, means.expected_variance, added)
        return replace(self, means=replace(means, covariance=covariance, expected=expected), sizes=sizes)

    def take(self, sets: slice | IntArray) -> Self:
        means = self.means.take(self._places[sets].ravel())
        plain = self.plain and self.plain.take(sets)
        return replace(self, means=means, at_end=self.at_end[sets], sizes=self.sizes[sets], plain=plain)

    def complement(self) -> Self:
        """One minus each risk."""
        return replace(self, means=replace(self.means, values=1 - self.means.values))

    def arm(self, k: int) -> Estimates:
        return self.means.take(self._places[:, k])

    def linked_arm(self, k: int) -> Estimates:
        """On the scale where its limits are formed."""
        return linked(self.arm(k), self.family)

    def arm_frame(self, k: int, alpha: float) -> pd.DataFrame:
        """A row for each set."""
        means, at_end = self.arm(k), self.at_end[:, k]
        frame = report(self.linked_arm(k), self.family, None, alpha)
        if at_end.any():
            lower, upper = _wilson(means.values, self.sizes[:, k], critical_t(means.df, alpha), self.family)
            frame.loc[at_end] = np.transpose([means.values, means.std_err, lower, upper])[at_end]
        if self.plain:
            frame["std_err"] = self.plain.arm_frame(k, alpha)["std_err"]
        return frame

    def contrast(self, pairs: Sequence[Pair], scale: str) -> Estimates:
        """Of each pair, set by set."""
        first, second = np.eye(self.at_end.shape[1])[np.transpose(pairs)]
        return contrast(self.means, self.family, scale, np.kron(np.eye(len(self.at_end)), first - second))

    def contrast_frame(self, pair: Pair, scale: str, alpha: float) -> pd.DataFrame:
        """A row for each set."""
        estimates = self.contrast([pair], scale)
        frame = report(estimates, self.family, scale, alpha)

        by_score = self.at_end[:, pair].any(axis=1)
        by_score |= scale == "difference" and self.small_sample and self.family is not GAUSSIAN
        if by_score.any():
            difference = estimates if scale == "difference" else self.contrast([pair], "difference")
            score = _ScoreLimits(self._values[:, pair].T, self._own_sizes(pair), self.family, scale)
            error = difference.std_err if scale == "difference" else np.full(len(frame), np.nan)
            lower, upper = score.at(critical_t(difference.df, alpha))
            pvalue = 2 * special.stdtr(difference.df, -score.statistic())
            columns = [score.estimate, error, lower, upper, pvalue]
            frame = pd.DataFrame(np.where(by_score, columns, frame.to_numpy().T).T, columns=frame.columns)

        if self.plain:
            frame["std_err"] = self.plain.contrast_frame(pair, scale, alpha)["std_err"]
        return frame

    @property
    def _values(self) -> FloatArray:
        return self.means.values.reshape(self.at_end.shape)

    @property
    def _places(self) -> FloatArray:
        return np.arange(self.at_end.size).reshape(self.at_end.shape)

    def _own_sizes(self, pair: Pair) -> FloatArray:
        """For each arm, the independent rows that would give the part of its variance that the other does not share."""
        places, values = self._places[:, pair].T, self._values[:, pair].T
        own = self.means.covariance[places, places] - self.means.covariance[places[0], places[1]]
        own = own.clip(0) * own.sum(axis=0).clip(0) / own.clip(0).sum(axis=0).clip(1e-300)
        sizes = self.family.variance(values) / np.maximum(own, 1e-30 * values**2 + 1e-300)
        return np.where(self.at_end[:, pair].T, self.sizes[:, pair].T, sizes)


@dataclass(frozen=True, eq=False)
class _ScoreLimits:
    """Limits for a contrast, from Wilson's for each arm. The arrays have a row for each of the two.

    They are Newcombe's (1998) for a difference, and Donner and Zou's (2012) for a ratio.
    """

    values: FloatArray
    sizes: FloatArray
    family: Family
    scale: str

    @property
    @np.errstate(divide="ignore", invalid="ignore")
    def estimate(self) -> FloatArray:
        first, second = self._scaled(self.values)
        return first - second if self.scale == "difference" else first / second

    @np.errstate(divide="ignore", invalid="ignore")
    def at(self, t: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The lower and upper limits for a critical value."""
        values = self._scaled(self.values)
        lower, upper = self._scaled(_wilson(self.values, self.sizes, t, self.family))
        if self.scale == "difference":
            gap = values[0] - values[1]
            below, above = values - lower, upper - values
            return gap - np.hypot(below[0], above[1]), gap + np.hypot(above[0], below[1])
        least, inverse = _least_ratio(values, lower, values[::-1], upper[::-1])
        return least, 1 / inverse

    def statistic(self) -> FloatArray:
        """The critical value at which one limit is that of no effect, by bisection."""
        null = 0.0 if self.scale == "difference" else 1.0
        t = np.full(self.values.shape[1], 20.0)
        for step in 10 / 2.0 ** np.arange(32):
            lower, upper = self.at(t)
            t += np.where((lower > null) | (upper < null), step, -step)
        return np.where(t < 1e-8, 0, t)

    def _scaled(self, means: FloatArray) -> FloatArray:
        return means / (1 - means) if self.scale == "odds_ratio" else means


def _least_ratio(top: FloatArray, top_low: FloatArray, bottom: FloatArray, bottom_high: FloatArray) -> FloatArray:
    """The R at which Newcombe's lower limit for top − R·bottom is zero."""
    room = top_low * (2 * top - top_low)
    usual = room / (top * bottom + np.sqrt((top * bottom) ** 2 - room * bottom_high * (2 * bottom - bottom_high)))
    # Infinite odds have their inverses at zero.
    endless = np.where(bottom > 0, np.sqrt(2 * bottom_high / bottom - 1), 1) * top_low / bottom_high
    return np.select([(top == 0) | (bottom == np.inf), top == np.inf], [0, endless], usual)


def _wilson(means: FloatArray, sizes: FloatArray, t: FloatArray | float, family: Family) -> FloatArray:
    """The lowest and highest risk or rate from which the estimates lie t of its own standard errors (Wilson 1927)."""
    k = t**2 / sizes
    reach = np.sqrt(k * family.variance(means) + k**2 / 4)
    divisor = 1 + k if family is LOGIT else 1
    return ((means + k / 2 + np.array([-reach, reach])) / divisor).clip(family.lowest, family.highest)
