"""The distribution of the largest |t| among correlated estimates, for simultaneous bands and tests.

A band is the pointwise intervals at a stricter level, alpha / M. This is Bonferroni's rule, with the number of tests
replaced by the number M that they amount to, given their correlations.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from gpsvar.inference.contrasts import limits, report, unlink
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.families import Family

DRAWS = 2000
DEPTHS = 256  # the quantiles of a tail at which they lie


def banded(estimates: Estimates, family: Family, scale: str | None, alpha: float) -> pd.DataFrame:
    """The usual columns, and a band for all the rows at once."""
    frame = report(estimates, family, scale, alpha)
    frame["band_lower"], frame["band_upper"] = unlink(limits(estimates, band_alpha(estimates, alpha)), family, scale)
    return frame


def band_alpha(estimates: Estimates, alpha: float) -> float:
    """The stricter level at which pointwise intervals make a band, which lets each estimate keep its own df."""
    df = float(estimates.df.max())
    return float(min(alpha, 2 * special.stdtr(df, -critical_value(estimates.covariance, df, alpha))))


def critical_value(covariance: FloatArray, df: float, alpha: float) -> float:
    """The multiple of their standard errors that covers all the estimates at once, with chance 1 − alpha."""
    separate_tests = _separate_tests(covariance, df)
    tests = min(len(covariance), 8.0)
    for _ in range(3):  # the count changes so slowly with the level that this settles
        tests = separate_tests(alpha / tests)
    return float(-special.stdtrit(df, alpha / tests / 2))


def max_t_pvalue(values: FloatArray, covariance: FloatArray, df: float) -> float:
    """The p-value of the largest |t|, against all the values being zero. Those of no variance are skipped."""
    varies = _varies(covariance)
    largest = np.max(np.abs(values[varies]) / np.sqrt(np.diag(covariance)[varies]), initial=0)
    level = 2 * float(special.stdtr(df, -largest))
    return min(1.0, level * _separate_tests(covariance, df)(max(level, 1e-30)))


def _varies(covariance: FloatArray) -> BoolArray:
    variance = np.diag(covariance)
    return variance > 1e-24 * variance.max(initial=0)


def _separate_tests(covariance: FloatArray, df: float) -> Callable[[float], float]:
    """A function from a level to P(any test rejects at it) / level, which lies between 1 and m.

    It is m·E[1 / the number that reject], given that one chosen at random does. Drawing under that
    condition is as accurate for a tiny level as for a large one. The draws are fixed.
    """
    varies = _varies(covariance)
    m = int(varies.sum())
    if m < 2:
        return lambda level: 1.0

    sd = np.sqrt(np.diag(covariance)[varies])
    correlation = covariance[np.ix_(varies, varies)] / np.outer(sd, sd)
    # The symmetric root moves smoothly with the matrix, where eigenvectors alone can flip.
    values, vectors = np.linalg.eigh(correlation)
    root = (vectors * np.sqrt(np.maximum(values - 1e-10, 0))) @ vectors.T

    # Each draw chooses one estimate, and has the others' residuals from their regressions on it.
    rng = np.random.default_rng(0)
    draws = np.arange(m * -(-DRAWS // m))
    chosen = draws % m
    rest = rng.standard_normal((len(draws), m)) @ root
    slopes = correlation[chosen]
    rest -= slopes * rest[draws, chosen, None]

    # Each chosen estimate gets an even spread of depths into its tail.
    depths = (np.arange(DEPTHS) + 0.5) / DEPTHS
    depth = ((draws // m + rng.random(len(draws))) * DEPTHS * m) // len(draws)
    chi_square = rng.chisquare(df + 1, len(draws)) if np.isfinite(df) else None

    def count(level: float) -> float:
        limit = -special.stdtrit(df, level / 2)
        t = -special.stdtrit(df, depths * level / 2)[depth.astype(np.intp), None]
        spread = 1 if chi_square is None else np.sqrt((df + t**2) / chi_square[:, None])
        rejected = np.count_nonzero(np.abs(slopes * t + spread * rest) > limit, axis=1)
        return float(m * np.mean(1 / np.maximum(rejected, 1)))

    return count
