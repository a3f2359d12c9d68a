"""How much to smooth a spline: an average over priors for its changes of slope, weighted by their evidence.

The priors are of two shapes, each at many scales. Under the rough one the changes of slope are independent,
and under the smooth one the curvature drifts slowly. Each may also have a sharp corner at any knot, and the smooth
one two. Averaging, rather than choosing, carries the doubt about smoothness and corners into the intervals.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.splines import corners

# Prior variances, in units of the sampling variance of the best determined direction. Smaller ones would stake
# much on a straight line, and narrow the intervals around a curve that bends too little to be seen.
SCALES = np.exp(np.arange(1.0, 30))[:, None]


@dataclass(frozen=True, eq=False)
class Smoothing:
    """A ridge regression that reproduces the posterior mean."""

    heights: FloatArray  # of its columns, at the knots
    ridge: FloatArray
    bias: FloatArray  # its coefficients' posterior covariance, less what sampling explains


def average_priors(
    information: FloatArray, score: FloatArray, knots: FloatArray, corner: float, logs: FloatArray | None = None
) -> Smoothing:
    """Smooth the heights h at the knots, whose log-likelihood is h'·score − h'·information·h/2.

    Straight lines must have been profiled out. `corner` is the prior variance of the turn at a sharp corner.
    Given the `logs` of the knots, a third shape is smooth in those.
    """
    shapes, observed = corners(knots), np.sum(np.diag(information) > 1e-9 * information.max())
    rounding = 1e-14 * information.max()  # all that is left of it if the doses tell nothing of a bend
    information, score = shapes.T @ information @ shapes, shapes.T @ score
    roots = _prior_roots(knots) + ([] if logs is None else [_log_root(knots, logs)])
    rough, smooth, *on_logs = (
        root / np.sqrt(max(np.linalg.eigvalsh(root.T @ information @ root)[-1], rounding * np.sum(root**2)))
        for root in roots
    )
    fits = [_Fits(information, score, root, corner) for root in (rough, *on_logs, smooth)]
    # Pairs of corners are too many to try. Hold the likeliest one and let another range, and then swap their parts.
    # On a few heaps, two corners could mimic any bend.
    for _ in range(2 if observed > 20 else 0):
        held = np.arange(len(score)) == np.logaddexp.reduce(fits[-1].log_evidence[:, 1:], axis=0).argmax()
        pairs = _Fits(information, score, np.column_stack([smooth, held * np.sqrt(corner / SCALES[0])]), corner)
        pairs.log_evidence[:, 0] = -np.inf  # the held corner alone has been counted
        pairs.log_evidence -= np.log(len(score))
        fits.append(pairs)
    top = max(fit.log_evidence.max() for fit in fits)
    posteriors = [posterior for fit in fits for posterior in fit.posteriors(top)]
    chances, means, covariances = zip(*posteriors, strict=True)
    chance, mean = np.concatenate(chances), np.hstack(means)
    within, chance = sum(covariances) / chance.sum(), chance / chance.sum()

    # Each posterior mean is its covariance times the score, so their average is that of a single ridge.
    # In coordinates where `within` is the identity and the information is diagonal, so is that ridge.
    values, vectors = np.linalg.eigh(within)
    sd, vectors = np.sqrt(values[values > 1e-14 * values[-1]]), vectors[:, values > 1e-14 * values[-1]]
    share, rotation = np.linalg.eigh((vectors * sd).T @ information @ (vectors * sd))
    heights = shapes @ (vectors * sd) @ rotation
    # Most coordinates neither move with the data nor add to the doubt at any knot, and would only cost time.
    kept = (share > 1e-3) | np.any(heights**2 > 0.01 * np.sum(heights**2, axis=1, keepdims=True), axis=0)
    between = rotation[:, kept].T @ (vectors / sd).T @ (mean - (mean @ chance)[:, None])
    ridge = 1 - share[kept].clip(0, 1)
    return Smoothing(heights[:, kept], ridge, np.diag(ridge) + (between * chance) @ between.T)


def _prior_roots(knots: FloatArray) -> list[FloatArray]:
    """Square roots of the rough and the smooth prior covariance."""
    inner, spacing = knots[1:-1], knots[2:] - knots[:-2]
    spacing[[0, -1]] = 2 * np.diff(knots)[[1, -2]]  # an outlying end must not make its knot a free corner
    # Curvature is a constant plus a random walk that starts from either end, to treat the two alike.
    span = np.ptp(inner) or 1.0
    correlation = 1 - np.abs(inner[:, None] - inner) / (5 * span)
    return [np.eye(len(inner)), spacing[:, None] * np.linalg.cholesky(correlation)]


def _log_root(knots: FloatArray, logs: FloatArray) -> FloatArray:
    """The smooth prior along the logs, around a line in them, as changes of slope along the knots."""
    bends, line = corners(logs) @ _prior_roots(logs)[1], logs - logs.mean()
    heights = np.column_stack([bends, 10 * np.linalg.norm(bends) / np.linalg.norm(line) * line])
    return np.diff(np.diff(heights, axis=0) / np.diff(knots)[:, None], axis=0)


class _Fits:
    """The posteriors under one shape of prior: a row for each scale, and a column for no corner and each knot."""

    def __init__(self, information: FloatArray, score: FloatArray, root: FloatArray, corner: float) -> None:
        values, vectors = np.linalg.eigh(root.T @ information @ root)
        self.root, values = root @ vectors, values.clip(0)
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
        # With few distinct doses the evidence fades so slowly that vast scales would swamp the variance.
        best = np.logaddexp.reduce(self.log_evidence, axis=1).argmax()
        self.log_evidence[best + 4 :] = -np.inf

    def posteriors(self, top: float) -> Iterator[tuple[FloatArray, FloatArray, FloatArray]]:
        """For each scale that counts: the evidence over exp(top), the means, and the covariances summed by it."""
        evidence = np.exp(self.log_evidence - top)
        for k in np.flatnonzero(evidence.sum(axis=1) > 1e-7):
            mean, shrunk = self.root @ self.mean[k, :, None], self.root * self.variance[k]
            sharp = np.eye(len(mean)) - shrunk @ self.overlap  # each corner less its own smooth
            added = sharp * self.corner_variance[k]
            covariance = evidence[k].sum() * shrunk @ self.root.T + (added * evidence[k, 1:]) @ sharp.T
            yield evidence[k], np.hstack([mean, mean + added * self.left_score[k]]), covariance
