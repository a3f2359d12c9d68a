"""From estimated means to the differences and ratios that are reported."""

import numpy as np
import pandas as pd
from scipy import special

from gpsvar.data.errors import InputError, check_number, check_option
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import FloatArray, over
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
    if scale == "ratio" and family is GAUSSIAN and (least := means.values[matrix.any(axis=0)].min(initial=1)) <= 0:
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
    reach, z = critical_t(estimates.df, alpha) * estimates.std_err, critical_t(np.inf, alpha)
    if not np.any(estimates.skew):
        return np.array([estimates.values - reach, estimates.values + reach])
    half = z**2 * np.abs(estimates.skew) / 2
    further = np.maximum(reach, half + np.hypot(half, z * estimates.std_err))
    below, above = (np.where(side * estimates.skew > 0, further, reach) for side in (-1, 1))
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
        exact = np.where(estimates.values == 0, 0, np.inf)  # a dose against itself has no error
        t = np.divide(np.abs(estimates.values), error, out=exact, where=error > 0)
        growth = np.maximum(-estimates.values * estimates.skew, 0)  # of the variance, from the estimate to zero
        score = np.where(growth > 0, over(np.abs(estimates.values), np.sqrt(error**2 + growth)), np.inf)
        columns["pvalue"] = 2 * np.maximum(special.stdtr(estimates.df, -t), special.ndtr(-score))
    return pd.DataFrame(columns)
