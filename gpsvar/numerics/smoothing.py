"""How much to smooth a spline: an average over priors for its changes of slope, weighted by their evidence.

The priors are of two shapes, each at many scales. Under the rough one the changes of slope are independent,
and under the smooth one the curvature drifts slowly. Each may also have one sharp corner, at any knot.
Averaging, rather than choosing, carries the doubt about smoothness and corners into the intervals.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpsvar.numerics.arrays import FloatArray

# Prior variances, in units of the sampling variance of the best determined direction. Smaller ones would stake
# much on a straight line, and narrow the intervals around a curve that bends too little to be seen.
SCALES = np.exp(np.arange(1.0, 30))[:, None]
# A direction is left out when the data would move it by less than this share of its least-squares value.
NEGLIGIBLE = 1e-3


@dataclass(frozen=True, eq=False)
class Smoothing:
    """A ridge regression that reproduces the posterior mean."""

    directions: FloatArray  # changes of slope, by the regression's coefficients
    ridge: FloatArray
    bias: FloatArray  # the coefficients' posterior covariance, less what sampling explains


def average_priors(information: FloatArray, score: FloatArray, knots: FloatArray, corner: float) -> Smoothing:
    """Smooth the changes of slope u at the inner knots, whose log-likelihood is u'·score − u'·information·u/2.

    `corner` is the prior variance of the change of slope at a sharp corner.
    """
    fits = [_Fits(information, score, root, corner) for root in _prior_roots(knots)]
    top = max(fit.log_evidence.max() for fit in fits)
    total = sum(np.exp(fit.log_evidence - top).sum() for fit in fits)
    within, squares = np.zeros_like(information), np.zeros_like(information)
    for fit in fits:
        for covariance, second_moment in fit.moments(np.exp(fit.log_evidence - top) / total):
            within += covariance
            squares += second_moment
    # Each prior's posterior mean is its covariance times the score, so the average is that of one ridge.
    mean = within @ score
    values, vectors = np.linalg.eigh(within)
    root = vectors * np.sqrt(values.clip(0))
    share, rotation = np.linalg.eigh(root.T @ information @ root)
    kept = share > NEGLIGIBLE
    share, directions = np.minimum(share[kept], 1), root @ rotation[:, kept]
    coordinates = information @ directions / share
    between = coordinates.T @ (squares - np.outer(mean, mean)) @ coordinates
    values, vectors = np.linalg.eigh(between)  # rounding must not leave a negative variance
    return Smoothing(directions, 1 - share, np.diag(1 - share) + (vectors * values.clip(0)) @ vectors.T)


def _prior_roots(knots: FloatArray) -> list[FloatArray]:
    """Square roots of the rough and the smooth prior covariance."""
    inner, spacing = knots[1:-1], knots[2:] - knots[:-2]
    spacing[[0, -1]] = 2 * np.diff(knots)[[1, -2]]  # an outlying end must not make its knot a free corner
    # Curvature is a constant plus a random walk that starts from either end, to treat the two alike.
    span = np.ptp(inner) or 1.0
    correlation = 1 - np.abs(inner[:, None] - inner) / (5 * span)
    return [np.eye(len(inner)), spacing[:, None] * np.linalg.cholesky(correlation)]


class _Fits:
    """The posteriors under one shape of prior: a row for each scale, and a column for no corner and each knot."""

    def __init__(self, information: FloatArray, score: FloatArray, root: FloatArray, corner: float) -> None:
        values, vectors = np.linalg.eigh(root.T @ information @ root)
        largest = max(values[-1], 1e-200)
        self.root, values = root @ vectors / np.sqrt(largest), values.clip(0) / largest
        self.overlap, projected = self.root.T @ information, self.root.T @ score
        self.variance = SCALES / (1 + SCALES * values)
        self.mean = self.variance * projected
        plain = (self.mean @ projected - np.log1p(SCALES * values).sum(axis=1))[:, None] / 2
        # A corner adds one direction to the prior, so its effect follows from what the smooth leaves over.
        left_information = (np.diag(information) - self.variance @ self.overlap**2).clip(0)
        self.left_score = score - self.mean @ self.overlap
        self.corner_variance = corner / (1 + corner * left_information)
        gain = (self.corner_variance * self.left_score**2 - np.log1p(corner * left_information)) / 2
        self.log_evidence = np.hstack([plain, plain + gain - np.log(len(score))])  # even odds of a corner

    def moments(self, chances: FloatArray) -> Iterator[tuple[FloatArray, FloatArray]]:
        """For each scale that counts, the weighted sums of the posterior covariances and of mean·mean'."""
        for k in np.flatnonzero(chances.sum(axis=1) > 1e-9):
            plain, cornered = chances[k, 0], chances[k, 1:]
            mean, shrunk = self.root @ self.mean[k], self.root * self.variance[k]
            corners = np.eye(len(mean)) - shrunk @ self.overlap  # each corner less its own smooth
            means = mean[:, None] + corners * (self.corner_variance[k] * self.left_score[k])
            yield (
                chances[k].sum() * shrunk @ self.root.T + (corners * (cornered * self.corner_variance[k])) @ corners.T,
                plain * np.outer(mean, mean) + (means * cornered) @ means.T,
            )
