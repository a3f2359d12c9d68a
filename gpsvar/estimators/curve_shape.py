"""The shape of a curve θ(t): its trend, its slopes, and whether it is flat or straight.

The tests read the curve at some typical doses, each weighted by the share of the rows that it stands for. They are
linear combinations of those means:

    the slope   that of the least-squares line through them
    a bend      the score for adding a corner |t − c| or a step 1{t > c} to the best line on the link scale

The curve is straight if no bend has a large |t|, and flat if the slope has none either.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.estimators.dose_grid import neighbours, typical_doses
from gpsvar.estimators.dose_response import Curve
from gpsvar.estimators.trend import Slope
from gpsvar.inference.contrasts import contrast
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest, max_t_test
from gpsvar.inference.influence import Linearized
from gpsvar.inference.pooling import pooled
from gpsvar.numerics.arrays import Computed, FloatArray
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import fit_glm
from gpsvar.outcome.choice import dose_model
from gpsvar.outcome.model import Events

SLOPE_SHARE = 0.7  # of the level of the test of flatness; the bends get the rest
EDGE = 0.1  # the least share of the rows off a heap that lies on each side of a bend that is tested


class FlatnessTest(NamedTuple):
    combined: HypothesisTest
    parts: dict[str, HypothesisTest]  # of the "slope" and of the "bends", if the curve has them


class CurveShape:
    """Of one curve, or of one from each imputed data set.

    Each part is computed on first use, and none depends on the doses at which the curve is reported.
    """

    def __init__(self, *curves: Curve) -> None:
        self.curves = curves
        self.heap = max((curve.heap for curve in curves if curve.heap is not None), default=None)

    @cached_property
    def trends(self) -> dict[str, Estimates]:
        """The slope for one unit of dose, on each scale that it has. It is empty if the covariates fix the dose."""
        found = [_trends(curve) for curve in self.curves]
        scales = [scale for scale in found[0] if all(scale in own for own in found)]
        return {scale: pooled([own[scale] for own in found]) for scale in scales}

    def slopes(self, doses: FloatArray, scale: str) -> Estimates:
        return pooled([_slopes(curve, doses, scale) for curve in self.curves])

    def _typical(self, tail: float) -> tuple[FloatArray, FloatArray]:
        """The doses at which the shape is tested, and their shares of the rows."""
        first = self.curves[0]
        lows, highs = np.transpose([curve.span for curve in self.curves])
        return typical_doses(first.design.sample, first.outcome, first.heap, (lows.max(), highs.min()), tail)

    @cached_property
    def linear(self) -> HypothesisTest | None:
        """The largest |t| among the scores for adding a corner or a step to the best line. None with two doses."""
        doses, shares = self._typical(tail=0.05)
        if len(doses) < 3:
            return None
        bends = _bends(doses, shares, self.curves[0].heap)
        return max_t_test("", pooled([_scores(curve, doses, shares, bends) for curve in self.curves]))

    @cached_property
    def flat(self) -> FlatnessTest:
        """A flat curve has no slope and no bend. The two tests share the level, by a weighted Bonferroni rule.

        The slope is that of the best line through the curve. The trend would not do: it counts each row by how far its
        dose could vary, so it is not zero where the dose helps some and harms others.
        """
        tests = {}
        if self.trends:
            doses, shares = self._typical(tail=0.02)  # the ends tell most of a slope
            tests["slope"] = max_t_test("", pooled([_line_slope(curve, doses, shares) for curve in self.curves]))
        if self.linear is not None:
            tests["bends"] = self.linear
        if not tests:
            raise InputError("The covariates fix the dose, so there is no test. Use fewer, or merge subgroups.")

        levels = {"slope": SLOPE_SHARE, "bends": 1 - SLOPE_SHARE}
        total = sum(levels[name] for name in tests)
        best = min(tests, key=lambda name: tests[name].pvalue / levels[name])
        pvalue = min(tests[best].pvalue * total / levels[best], 1.0)
        return FlatnessTest(replace(tests[best], pvalue=pvalue), tests)


def _trends(curve: Curve) -> dict[str, Estimates]:
    design, outcome, model = curve.design, curve.outcome, curve.model
    if model is not None and outcome.as_written:
        model = dose_model(design, outcome, straight=True)
    try:
        slope = Slope(design, outcome, model.rate if isinstance(model, Events) else model)
    except InputError:
        return {}
    found = {"difference": slope.difference(), "ratio": None if outcome.family is GAUSSIAN else slope.log_ratio()}
    return {scale: each.estimates(curve.sampling, outcome) for scale, each in found.items() if each is not None}


def _line_slope(curve: Curve, doses: FloatArray, shares: FloatArray) -> Estimates:
    """That of the least-squares line through the curve."""
    means = curve.means(doses, curve.share)
    centered = doses - shares @ doses
    matrix = (shares * centered)[:, None] / (shares @ centered**2)
    slope = replace(_under_null(curve, means, matrix), values=means.values @ matrix)
    return slope.plus(matrix.T @ means.bias @ matrix)  # shrinking the covariates' terms can tilt even a flat curve


def _slopes(curve: Curve, doses: FloatArray, scale: str) -> Estimates:
    """Central differences over the curve's finest detail, or over the gap between the doses on either side."""
    low, high = max(curve.seen[0], curve.span[0]), min(curve.seen[-1], curve.span[1])
    if low >= high:
        raise InputError(f"A slope needs outcomes at two doses beside the heap, and all are at {low:g}.")

    doses = doses.clip(low, high)
    before, after = neighbours(doses, curve.seen)
    ends = np.array([np.minimum(doses - curve.detail / 2, before), np.maximum(doses + curve.detail / 2, after)])
    ends = ends.clip(low, high)
    steps = np.diag(1 / (ends[1] - ends[0]))
    return contrast(curve.at(ends.ravel()), curve.outcome.family, scale, np.hstack([-steps, steps]))


def _scores(curve: Curve, doses: FloatArray, shares: FloatArray, bends: FloatArray) -> Estimates:
    """For adding each bend. The curve takes its whole correction, which undoes the smoothing that would hide one."""
    family = curve.outcome.family
    means = curve.means(doses, share=1)

    line = np.vander((doses - doses[0]) / np.ptp(doses), 2)
    start = np.r_[0, family.link(family.inside(shares[None] @ means.values))]
    fitted = family.mean(line @ fit_glm(line, means.values, shares, family, start=start).coef)

    # A score has the variance of what the line leaves of its bend.
    weighted = line.T * shares * family.variance(fitted)
    matrix = shares[:, None] * (bends - line @ np.linalg.lstsq(weighted @ line, weighted @ bends)[0])
    return replace(_under_null(curve, means, matrix), values=(means.values - fitted) @ matrix)


def _bends(doses: FloatArray, shares: FloatArray, heap: float | None) -> FloatArray:
    """A column for a corner at each dose and for a step after it, but not near the ends; and for a heap's jump."""
    corners = np.abs(doses[:, None] - doses[1:-1]) / np.ptp(doses)
    steps = doses[:, None] > doses[:-1]
    bends = np.hstack([corners, steps])

    # The share of the rows on each one's smaller side
    rest = shares * above_heap(doses, heap)
    upto = np.cumsum(rest) / rest.sum()
    beside_corners = np.minimum(upto - rest / rest.sum(), 1 - upto)[1:-1]
    beside_steps = np.where(above_heap(doses, heap), np.minimum(upto, 1 - upto), 1)[:-1]
    sides = np.r_[beside_corners, beside_steps]
    return bends[:, sides >= min(EDGE, sides.max())]


def _under_null(curve: Curve, means: Linearized, matrix: FloatArray) -> Estimates:
    """Combinations of the means that are truly zero, and so owe nothing to smoothing.

    Their values are the sums of their terms' sizes, from which the small-sample rules count the events behind them.
    """
    n, m = means.influence.shape[0], matrix.shape[1]
    has_model_variance = bool(means.dispersion.any())
    scaled = matrix * np.sqrt(means.dispersion)[:, None] if has_model_variance else matrix
    estimates = Linearized(
        values=np.minimum(means.values, curve.outcome.family.highest - means.values) @ np.abs(matrix),
        influence=Computed(n, m, lambda rows: means.influence[rows] @ matrix),
        loadings=Computed(n, m, lambda rows: means.loadings[rows] @ scaled),
        dispersion=np.full(m, float(has_model_variance)),
        bias=np.zeros((m, m)),
        left_out=np.full(m, means.left_out.all()),
    ).estimates(curve.sampling, curve.outcome)
    # If the model is exact they are rounding error, which must not pass for an effect.
    return estimates.plus(np.diag((1e-9 * np.abs(means.values) @ np.abs(matrix)) ** 2))
