"""From estimates on a link scale to the means, differences and ratios that are reported."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import linalg, special

from gpsvar.data.errors import InputError, check_number, check_option
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family

# Each contrast is a difference on one family's link scale.
_LINKS = {"difference": GAUSSIAN, "ratio": POISSON, "odds_ratio": LOGIT}
SCALES = {"gaussian": ("difference",), "poisson": ("difference", "ratio"), "binomial": tuple(_LINKS)}


def check_scale(scale: str, family: Family) -> None:
    check_option("scale", scale, _LINKS)
    if scale not in SCALES[family.name]:
        needs = 'a binary outcome, or family="poisson"' if scale == "ratio" else "a binary outcome"
        raise InputError(f'scale={scale!r} needs {needs}, and this one is {family.name}. Use scale="difference".')


def contrast(estimates: Estimates, family: Family, scale: str, matrix: FloatArray) -> Estimates:
    """Combinations of the means, or of their logs or logits, by the delta method."""
    check_scale(scale, family)
    link = _LINKS[scale]
    values = estimates.values if link is family else link.link(family.mean(estimates.values))
    jacobian = matrix * (family.slope(estimates.values) / link.slope(values))
    # The degrees of freedom are a harmonic mean of the parts', weighted by their shares of the variance.
    shares = jacobian**2 * np.diag(estimates.covariance)
    slack = shares @ (1 / estimates.df)
    df = np.divide(shares.sum(axis=1), slack, out=np.full(len(slack), float(estimates.df.max())), where=slack > 0)
    return Estimates(matrix @ values, jacobian @ estimates.covariance @ jacobian.T, df)


def stack(parts: Sequence[Estimates]) -> Estimates:
    """Estimates from separate rows, which covary only through shared clusters."""
    covariance = linalg.block_diag(*(part.covariance for part in parts))
    totals = [part.totals for part in parts if part.totals is not None]
    if totals:
        size = max(map(len, totals))
        padded = np.hstack([np.pad(t, ((0, size - len(t)), (0, 0))) for t in totals])
        own = linalg.block_diag(*(np.ones_like(part.covariance) for part in parts))
        covariance += padded.T @ padded * (1 - own)
    values, df = np.concatenate([p.values for p in parts]), np.concatenate([p.df for p in parts])
    return Estimates(values, covariance, df)


def std_err(estimates: Estimates) -> FloatArray:
    return np.sqrt(np.diag(estimates.covariance).clip(0))


def limits(estimates: Estimates, alpha: float) -> FloatArray:
    """Lower and upper confidence limits, as two rows."""
    reach = -special.stdtrit(estimates.df, check_number("alpha", alpha, 0, 1) / 2) * std_err(estimates)
    return np.array([estimates.values - reach, estimates.values + reach])


def unlink(values: FloatArray, family: Family, scale: str | None) -> FloatArray:
    """Values as they are reported: contrasts on `scale`, or with None the means themselves."""
    if scale is None:
        return family.mean(values)
    if scale != "difference":
        return POISSON.mean(values)
    return values.clip(-1, 1) if family is LOGIT else values


def report(estimates: Estimates, family: Family, scale: str | None, alpha: float) -> pd.DataFrame:
    """A row for each estimate. Limits are formed before unlinking, so they stay in range."""
    error = std_err(estimates)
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
        columns["pvalue"] = 2 * special.stdtr(estimates.df, -t)
    return pd.DataFrame(columns)
