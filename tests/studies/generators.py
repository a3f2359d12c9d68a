"""For checking that a paper's generator has the parameters that the paper gives."""

import numpy as np

N = 50_000


def recovers(fit, truth):
    """Whether each coefficient is within four standard errors of the truth."""
    return bool((np.abs(fit.params - truth) < 4 * fit.bse).all())
