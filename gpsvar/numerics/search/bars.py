"""The χ² that a term must reach: about −2 log of its prior odds, as in Chen and Chen's extended BIC (2008)."""

from collections.abc import Sequence

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.products import CURVE, LINE, TREATMENT, Product

TERM, PIECE, KNOT, WITH_TREATMENT = 6.0, 2.0, 4.0, 1.0
NOVELTY = 4.0  # as many terms' worth of belief that all covariates are as likely
LOWEST = 4.0


def bars(terms: Sequence[Product], chosen: Sequence[Product], knots: IntArray) -> FloatArray:
    """Each term's bar, given the others that are chosen and each variable's count of knots.

    The prior learns from the chosen terms: each of them lowers the bar for all, and for its own covariates more.
    """
    present = set(chosen)
    uses = np.bincount([j for term in chosen for j in _covariates(term)], minlength=len(knots)).tolist()
    total, share, result = sum(uses), NOVELTY / max(len(knots) - 1, 1), []
    for term in terms:
        covariates, own = _covariates(term), term in present
        odds, bar = 1.0 + len(chosen) - own, TERM
        for j in covariates:
            odds *= (uses[j] - own + share) / (total - own * len(covariates) + NOVELTY)
        for variable, shape, _ in term:
            bar += WITH_TREATMENT if variable == TREATMENT else PIECE
            bar += KNOT if shape not in (LINE, CURVE) and knots[variable] > 1 else 0
        result.append((bar, odds))
    fixed, chances = np.reshape(result, (-1, 2)).T
    return np.maximum(fixed - 2 * np.log(chances), LOWEST)


def _covariates(term: Product) -> set[int]:
    return {piece.variable for piece in term} - {TREATMENT}
