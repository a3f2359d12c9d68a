"""How much to smooth a spline: an average over priors for its changes of slope, weighted by their evidence.

The priors are of two shapes, each at many scales. Under the rough one the changes of slope are independent,
and under the smooth one the curvature drifts slowly. Each may also have one break, and the smooth one three: a
sharp corner at any knot, or a jump between any two. Averaging, rather than choosing, carries the doubt about smoothness
and breaks into the intervals.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.splines import corners, jumps

# Prior variances, in units of the sampling variance of the best determined direction. Smaller ones would stake
# much on a straight line, and narrow the intervals around a curve that bends too little to be seen.
SCALES = np.exp(np.arange(1.0, 30))[:, None]
NEGLIGIBLE = 1e-4  # evidence, beside the best
MOST_BREAKS = 3  # test_two_corners_both_stay_sharp
FEW_KNOTS = 20  # that have rows. On so few heaps, two breaks could mimic any bend
JUMP_ODDS = 0.25  # against no break; those of a corner are even
# A posterior's intervals cover on average over the doses (Nychka 1988), and too seldom where the curve turns, which
# every average rounds off. So the two signs of such a place count this many times in the variance.
CAUTION = 4  # test_intervals_hold_at_a_corner


@dataclass(frozen=True, eq=False)
class Smoothing:
    """A ridge regression that reproduces the posterior mean."""

    heights: FloatArray  # of its columns, at the knots
    ridge: FloatArray
    bias: FloatArray  # the outer product to allow for its coefficients' errors, beyond what sampling explains
    jump_chances: FloatArray  # from each knot to the next


def average_priors(
    information: FloatArray,
    score: FloatArray,
    knots: FloatArray,
    corner: float,
    logs: FloatArray | None = None,
    heaped: tuple[bool, bool] = (False, False),
) -> Smoothing:
    """Smooth the heights h at the knots, whose log-likelihood is h'·score − h'·information·h/2.

    Straight lines must have been profiled out. `corner` is the prior variance of the turn at a sharp corner, and
    of the height of a jump. Given the `logs` of the knots, a third shape is smooth in those. An end that is `heaped`
    holds all that lay beyond it, so a jump there has even odds.
    """
    # Each shape of prior is a matrix of heights, whose coefficients are independent and of one variance.
    shapes = corners(knots)
    roots = _prior_roots(knots) + ([] if logs is None else [_log_root(knots, logs)])
    rough, smooth, *on_logs = (_unit_scale(shapes @ root, information) for root in roots)

    inner, cells = len(knots) - 2, len(knots) - 1
    breaks = np.sqrt(corner) * np.hstack([shapes, jumps(knots)])
    log_odds = np.log(np.repeat([1 / inner, JUMP_ODDS / cells], [inner, cells]))
    log_odds[np.compress(heaped, [inner, -1])] = 0  # the first jump, and the last
    fits = [_Fits(information, score, root, breaks, log_odds) for root in (rough, *on_logs, smooth)]

    knots_with_rows = np.sum(np.diag(information) > 1e-9 * information.max())
    if knots_with_rows > FEW_KNOTS:
        fits += _several_breaks(information, score, smooth, breaks, log_odds, first=fits[-1].likeliest)

    top = max(fit.log_evidence.max() for fit in fits)
    posteriors = [posterior for fit in fits for posterior in fit.posteriors(top)]
    evidences, means, covariances = zip(*posteriors, strict=True)
    evidence = np.concatenate(evidences)
    within = sum(covariances) / evidence.sum()
    jump_chances = np.sum(evidences, axis=0)[-cells:] / np.sum(evidences)
    heights, ridge, bias = _as_one_ridge(information, score, evidence / evidence.sum(), np.hstack(means), within)
    return Smoothing(heights, ridge, bias, jump_chances)


def _several_breaks(
    information: FloatArray, score: FloatArray, smooth: FloatArray, breaks: FloatArray, log_odds: FloatArray, first: int
) -> Iterator[_Fits]:
    """Sets of breaks are too many to try. Add one at a time, and let each range in its turn while the rest are held."""
    found = [first]
    for count in range(2, MOST_BREAKS + 1):
        for _ in range(count):
            held = found[1 - count :]
            fit = _Fits(information, score, np.c_[smooth, breaks[:, held] / np.sqrt(SCALES[0])], breaks, log_odds)
            fit.log_evidence[:, 0] = -np.inf  # the held ones alone have been counted
            fit.log_evidence += log_odds[held].sum()
            found.append(fit.likeliest)
            yield fit


def _as_one_ridge(
    information: FloatArray, score: FloatArray, chances: FloatArray, means: FloatArray, within: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The heights, ridge and bias of `Smoothing`, from the posteriors' chances and means and their mean covariance.

    Each posterior mean is its covariance times the score, so their average is that of a single ridge. In coordinates
    where `within` is the identity and the information is diagonal, so is that ridge.
    """
    values, vectors = np.linalg.eigh(within)
    is_positive = values > 1e-14 * values[-1]
    sd = np.sqrt(values[is_positive])
    vectors = vectors[:, is_positive]
    share, rotation = np.linalg.eigh((vectors * sd).T @ information @ (vectors * sd))
    heights = (vectors * sd) @ rotation

    # Most coordinates neither move with the data nor add to the doubt at any knot, and would only cost time.
    # Those with no information have one eigenvalue, so rounding picks their axes, and they are judged together.
    doubt = heights**2
    negligible = 0.01 * doubt.sum(axis=1, keepdims=True)
    is_unseen = share < 1e-12
    doubt[:, is_unseen] = doubt[:, is_unseen].sum(axis=1, keepdims=True)
    adds_doubt = np.any(doubt > negligible, axis=0)
    kept = (share > 1e-3) | adds_doubt
    ridge = 1 - share[kept].clip(0, 1)

    # The signs of a turn are that the priors disagree, and that smoothing the smooth again would move it.
    between = rotation[:, kept].T @ (vectors / sd).T @ (means - (means @ chances)[:, None])
    again = ridge * (score @ heights[:, kept])
    bias = np.diag(ridge) + CAUTION * ((between * chances) @ between.T + np.outer(again, again))
    return heights[:, kept], ridge, bias


def _unit_scale(root: FloatArray, information: FloatArray) -> FloatArray:
    """The same shape of prior, with the sampling variance of its best determined direction as its variance."""
    rounding = 1e-14 * information.max()  # all that is left of it if the doses tell nothing of a bend
    best = np.linalg.eigvalsh(root.T @ information @ root)[-1]
    return root / np.sqrt(max(best, rounding * np.sum(root**2)))


def _prior_roots(knots: FloatArray) -> list[FloatArray]:
    """Square roots of the rough and the smooth prior covariance."""
    inner = knots[1:-1]
    spacing = knots[2:] - knots[:-2]
    spacing[[0, -1]] = 2 * np.diff(knots)[[1, -2]]  # an outlying end must not make its knot a free corner
    # Curvature is a constant plus a random walk that starts from either end, to treat the two alike.
    span = np.ptp(inner) or 1.0
    correlation = 1 - np.abs(inner[:, None] - inner) / (5 * span)
    return [np.eye(len(inner)), spacing[:, None] * np.linalg.cholesky(correlation)]


def _log_root(knots: FloatArray, logs: FloatArray) -> FloatArray:
    """The smooth prior along the logs, around a line in them, as changes of slope along the knots."""
    bends = corners(logs) @ _prior_roots(logs)[1]
    line = logs - logs.mean()
    heights = np.column_stack([bends, 10 * np.linalg.norm(bends) / np.linalg.norm(line) * line])
    return np.diff(np.diff(heights, axis=0) / np.diff(knots)[:, None], axis=0)


class _Fits:
    """The posteriors under one shape of prior: a row for each scale, and a column for no break and for each one.

    The `breaks` are heights in columns, whose coefficients have a prior variance of 1.
    """

    def __init__(
        self, information: FloatArray, score: FloatArray, root: FloatArray, breaks: FloatArray, log_odds: FloatArray
    ) -> None:
        values, vectors = np.linalg.eigh(root.T @ information @ root)
        values = values.clip(0)
        self.root = root @ vectors
        self.breaks = breaks
        self.overlap = self.root.T @ information @ breaks

        projected = self.root.T @ score
        self.variance = SCALES / (1 + SCALES * values)
        self.mean = self.variance * projected
        plain = (self.mean @ projected - np.log1p(SCALES * values).sum(axis=1))[:, None] / 2

        # A break adds one direction to the prior, so its effect follows from what the smooth leaves over.
        left_information = (np.sum(breaks * (information @ breaks), axis=0) - self.variance @ self.overlap**2).clip(0)
        self.left_score = score @ breaks - self.mean @ self.overlap
        self.break_variance = 1 / (1 + left_information)
        gain = (self.break_variance * self.left_score**2 - np.log1p(left_information)) / 2
        self.log_evidence = np.hstack([plain, plain + gain + log_odds])

        # With few distinct doses the evidence fades so slowly that vast scales would swamp the variance.
        best = np.logaddexp.reduce(self.log_evidence, axis=1).argmax()
        self.log_evidence[best + 4 :] = -np.inf

    @property
    def likeliest(self) -> int:
        """The place of that break."""
        return int(np.logaddexp.reduce(self.log_evidence[:, 1:], axis=0).argmax())

    def posteriors(self, top: float) -> Iterator[tuple[FloatArray, FloatArray, FloatArray]]:
        """For each scale that counts: the evidence over exp(top), the means, and the covariances summed by it."""
        evidence = np.exp(self.log_evidence - top)
        for k in np.flatnonzero(evidence.sum(axis=1) > NEGLIGIBLE):
            mean = self.root @ self.mean[k, :, None]
            shrunk = self.root * self.variance[k]
            sharp = self.breaks - shrunk @ self.overlap  # each break less its own smooth
            added = sharp * self.break_variance[k]
            covariance = evidence[k].sum() * shrunk @ self.root.T + (added * evidence[k, 1:]) @ sharp.T
            yield evidence[k], np.hstack([mean, mean + added * self.left_score[k]]), covariance
