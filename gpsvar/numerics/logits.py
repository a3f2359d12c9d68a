"""Logits of scores that may be exactly 0 or 1, as a forest's are."""

import numpy as np
from scipy import special

from gpsvar.numerics.arrays import FloatArray


def inner_limits(scores: FloatArray) -> tuple[float, float]:
    """Where scores of 0 and 1 go: halfway to the nearest other score. A tiny clip would make them outliers."""
    low = scores.min(where=scores > 0, initial=0.5) / 2
    high = (1 + scores.max(where=scores < 1, initial=0.5)) / 2
    return max(low, 1e-300), min(high, 1 - 2**-53)


def safe_logit(scores: FloatArray, limits: tuple[float, float] | None = None) -> tuple[FloatArray, tuple[str, ...]]:
    """Finite logits, and a note that counts the scores moved."""
    ends = (scores == 0) | (scores == 1)
    if not ends.any():
        return special.logit(scores), ()
    moved = np.where(ends, scores.clip(*(limits or inner_limits(scores))), scores)
    note = f"Scores of exactly 0 or 1 ({ends.sum():,}) were moved halfway to the nearest other score for their logit."
    return special.logit(moved), (note,)
