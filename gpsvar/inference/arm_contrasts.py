"""The table that compares two arms, with limits that hold on few events or on none."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import optimize, special

from gpsvar.inference.contrasts import SCALES, contrast, critical_t, linked, report
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.families import GAUSSIAN, LOGIT, Family

FIRST_LESS_SECOND = np.array([[1.0, -1.0]])


@dataclass(frozen=True, eq=False)
class TwoArms:
    """Two means. One that is `at_end` of its range has no variance of its own, and is known as by its `sizes` rows."""

    means: Estimates
    family: Family
    at_end: BoolArray
    sizes: FloatArray
    small_sample: bool

    def arms(self, alpha: float) -> pd.DataFrame:
        frame = report(linked(self.means, self.family), self.family, None, alpha)
        if self.at_end.any():
            limits = _wilson(self.means.values, self.sizes, critical_t(self.means.df, alpha), self.family)
            frame.loc[self.at_end] = np.transpose([self.means.values, self.means.std_err, *limits])[self.at_end]
        return frame

    def compared(self, scale: str, alpha: float) -> pd.DataFrame:
        """One row: the first arm against the second."""
        estimates = contrast(self.means, self.family, scale, FIRST_LESS_SECOND)
        frame = report(estimates, self.family, scale, alpha)
        if self.at_end.any() or (scale == "difference" and self.small_sample and self.family is not GAUSSIAN):
            difference = contrast(self.means, self.family, "difference", FIRST_LESS_SECOND)
            (df,), (gap,), sizes = difference.df, -np.diff(self.means.values), self._own_sizes()
            t = float(critical_t(df, alpha))
            row = (
                [gap, *difference.std_err, *self._newcombe(sizes, t)]
                if scale == "difference"
                else self._ratio(scale, sizes, t)
            )
            frame.iloc[0] = [*row, self._pvalue(scale, sizes, df)]
        return frame

    def _own_sizes(self) -> FloatArray:
        """For each arm, the independent rows that would give the part of its variance that the other does not share."""
        (first, shared), (_, second) = self.means.covariance
        own = np.maximum([first - shared, second - shared], 0)
        own *= max(first + second - 2 * shared, 0) / max(own.sum(), 1e-300)
        sizes = self.family.variance(self.means.values) / np.maximum(own, 1e-30 * self.means.values**2 + 1e-300)
        return np.where(self.at_end, self.sizes, sizes)

    def _newcombe(self, sizes: FloatArray, t: float) -> tuple[float, float]:
        """Newcombe's (1998) limits for the difference, from Wilson's for each arm."""
        values = self.means.values
        lower, upper = _wilson(values, sizes, t, self.family)
        below, above, gap = values - lower, upper - values, values[0] - values[1]
        return gap - np.hypot(below[0], above[1]), gap + np.hypot(above[0], below[1])

    def _pvalue(self, scale: str, sizes: FloatArray, df: float) -> float:
        """The level at which one limit is that of no effect."""
        first, second = self.means.values

        def margin(t: float) -> float:
            lower, upper = (
                self._newcombe(sizes, t) if scale == "difference" else np.subtract(self._ratio(scale, sizes, t)[2:], 1)
            )
            return min(lower if first > second else -upper, 1)

        t = 0 if margin(1e-4) <= 0 else 40 if margin(40) >= 0 else optimize.brentq(margin, 1e-4, 40)
        return float(2 * special.stdtr(df, -t))

    @np.errstate(divide="ignore", invalid="ignore")
    def _ratio(self, scale: str, sizes: FloatArray, t: float) -> list[float]:
        """Where an arm is at an end. The limits are Donner and Zou's (2012), which agree with Newcombe's."""
        table = np.array([self.means.values, *_wilson(self.means.values, sizes, t, self.family)])
        (top, bottom), (top_low, bottom_low), (top_high, bottom_high) = (
            table / (1 - table) if scale == SCALES[LOGIT.name][-1] else table
        )
        lower = _least_ratio(top, top_low, bottom, bottom_high)
        return [top / bottom, np.nan, lower, 1 / _least_ratio(bottom, bottom_low, top, top_high)]


def allow_for_ends(
    means: Estimates, family: Family, at_end: BoolArray, exposures: FloatArray, event_size: float
) -> tuple[Estimates, FloatArray]:
    """Pairs of means, with a variance for each that is at an end of its range; and the sizes that stand for them.

    The arrays have a row for each pair. Such an arm is taken to have the other's design effect, and the variance of
    two events (Agresti and Coull 1998).
    """
    if not at_end.any():
        return means, exposures
    own, plain = np.diag(means.covariance).reshape(-1, 2), family.variance(means.values).reshape(-1, 2) / exposures
    effects = np.divide(own, plain, out=np.zeros(own.shape), where=~at_end)
    sizes, kept = exposures / np.maximum(effects[:, ::-1], event_size), ~at_end.ravel()
    added = 2 / (sizes + 4 * (family is LOGIT)).ravel() ** 2 * ~kept
    return replace(means, covariance=means.covariance * np.outer(kept, kept) + np.diag(added)), sizes


def _least_ratio(top: np.float64, top_low: np.float64, bottom: np.float64, bottom_high: np.float64) -> np.float64:
    """The R at which Newcombe's lower limit for top − R·bottom is zero."""
    if top == 0 or bottom == np.inf:
        return np.float64(0)
    if top == np.inf:  # odds, whose inverses are then at zero
        return np.sqrt(2 * bottom_high / bottom - 1) * top_low / bottom_high if bottom else top_low / bottom_high
    room = top_low * (2 * top - top_low)
    return room / (top * bottom + np.sqrt((top * bottom) ** 2 - room * bottom_high * (2 * bottom - bottom_high)))


def _wilson(means: FloatArray, sizes: FloatArray, t: FloatArray | float, family: Family) -> FloatArray:
    """The lowest and highest risk or rate from which the estimates lie t of its own standard errors (Wilson 1927)."""
    k, bend = t**2 / sizes, family is LOGIT
    reach = np.sqrt(k * family.variance(means) + k**2 / 4)
    return ((means + k / 2 + np.array([-reach, reach])) / (1 + k * bend)).clip(family.lowest, family.highest)
