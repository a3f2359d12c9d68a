"""Residuals as large as they would be had their row, or their cluster, been left out of the fit."""

import numpy as np

from gpsvar.data.records import Outcome
from gpsvar.effects.outcome_model import OutcomeModel
from gpsvar.inference.estimates import cluster_totals
from gpsvar.numerics.arrays import FloatArray, IntArray, blocks
from gpsvar.numerics.linalg import inverse

# A row that decides its own fit has a residual of zero, which no factor can restore.
MAX_LEVERAGE = 0.9


def inflate(residuals: FloatArray, leverage: FloatArray) -> FloatArray:
    """r / (1 − h)."""
    return residuals / (1 - np.minimum(leverage, MAX_LEVERAGE))


def left_out_residuals(model: OutcomeModel, outcome: Outcome, clusters: IntArray | None) -> FloatArray:
    """The outcome model's residuals, corrected for leverage, and zero where the outcome is missing.

    A cluster's mean residual is corrected for the leverage of its mean row, and the rest for each row's own.
    That is the cluster jackknife when the columns are constant within clusters, and costs no solve for each.
    """
    n, p = model.basis.shape
    residuals = (outcome.values - outcome.family.mean(model.eta)) * outcome.observed
    precision = model.weights * outcome.family.slope(model.eta)
    covariance = inverse(model.information)
    leverage, sums = np.empty(n), np.zeros((0 if clusters is None else clusters.max() + 1, p))
    for rows in blocks(n):
        block = model.basis[rows]
        leverage[rows] = precision[rows] * np.einsum("ji,ji->i", covariance @ block.T, block.T)
        if clusters is not None:
            present, codes = np.unique(clusters[rows], return_inverse=True)
            sums[present] += cluster_totals(block * precision[rows, None], codes, len(present))
    if clusters is None:
        return inflate(residuals, leverage)
    totals = np.maximum(np.bincount(clusters, precision), 1e-300)
    shift = np.bincount(clusters, model.weights * residuals) / totals
    shared = shift[clusters] * outcome.family.slope(model.eta) * outcome.observed
    joint = np.einsum("ij,ij->i", sums @ covariance, sums) / totals
    return inflate(shared, joint[clusters]) + inflate(residuals - shared, leverage)
