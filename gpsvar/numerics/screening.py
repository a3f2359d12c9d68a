"""Screening of sparse columns by their scores, one at a time (Fan and Lv 2008)."""

from typing import Any

import numpy as np
from scipy import special

from gpsvar.numerics.arrays import FloatArray, IntArray, over


def strongest(x: Any, scores: FloatArray, most: int) -> IntArray:
    """Up to `most` of a sparse matrix's columns, whose products with some row of `scores` are beyond chance.

    A product's variance is the larger of those from its own rows and from all, and the level is Bonferroni's 5%.
    """
    squared = x.power(2)
    from_own_rows = scores**2 @ squared
    from_all_rows = np.outer(np.mean(scores**2, axis=1), squared.sum(axis=0))
    variances = np.maximum(from_own_rows, from_all_rows)
    statistics = over((scores @ x) ** 2, variances).max(axis=0).round(6)  # so that rounding does not order equals

    critical = special.chdtri(1, 0.05 / max(x.shape[1] * len(scores), 1))
    best = np.argsort(-statistics, kind="stable")[:most]
    return np.sort(best[statistics[best] > critical])
