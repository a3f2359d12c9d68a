"""Cleveland's (1979) locally weighted regression, with sampling weights and in about the time of a sort."""

from bisect import bisect_left

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.moments import quantile
from gpsvar.numerics.ties import TIE, pool_starts, rounding

# Lines are fitted this many times in each window's radius, and joined. For a 0/1 outcome, the result is then
# within about 1e-3 of a line fitted at every x.
RESOLUTION = 128
BLOCK_KNOTS = 32


def lowess(
    x: FloatArray, y: FloatArray, weights: FloatArray, *, span: float = 2 / 3, robust_iterations: int = 0
) -> FloatArray:
    """The smooth of y at each x, from local lines under a tricube kernel that holds `span` of the weight.

    The weights are positive. Where a window holds one value of x, the fit is the mean of y there.
    """
    order = np.argsort(x)
    x, y, weights = x[order], y[order], weights[order] / weights.mean()
    smoother = _Smoother(x, weights, span)
    at_knots = smoother.fit(y, weights, otherwise=0.0)

    # Cleveland's bisquare weights, which fall to zero at six times the median absolute residual.
    for _ in range(robust_iterations):
        residual = np.abs(y - smoother.join(at_knots))
        # Once most rows are fitted exactly, rounding must not pass for the spread of the residuals.
        limit = max(6 * float(quantile(residual, 0.5, weights)), TIE * np.abs(y).max())
        robustness = (1 - np.minimum(residual / (limit or 1), 1) ** 2) ** 2
        at_knots = smoother.fit(y, weights * robustness, otherwise=at_knots)

    fitted = np.empty(len(x))
    fitted[order] = smoother.join(at_knots)
    return fitted


class _Smoother:
    """Local lines at some of the sorted x, the knots.

    The rows at a knot form one bin, and those between two knots another. The kernel is taken as constant
    within a bin, so a fit needs only the bins' sums.
    """

    def __init__(self, x: FloatArray, weights: FloatArray, span: float) -> None:
        starts = pool_starts(x, rounding(x[0], x[-1]))
        values = x[starts[:-1]]
        needed = max(int(span * len(x) + 1e-10), 2)
        knots, self.radii = _knots(values, np.add.reduceat(weights, starts[:-1]), needed)
        self.knots = values[knots]
        self.x = np.repeat(values, np.diff(starts))  # with ties that differ by rounding made equal

        edges = np.union1d(starts[knots], starts[knots + 1])
        self.starts = edges[:-1]
        self.origins = x[self.starts]
        # Measured from each bin's own origin, sums of squares lose no digits.
        self.offsets = self.x - np.repeat(self.origins, np.diff(edges))

    def join(self, at_knots: FloatArray) -> FloatArray:
        """The fit at every x."""
        return np.interp(self.x, self.knots, at_knots)

    def fit(self, y: FloatArray, weights: FloatArray, otherwise: FloatArray | float) -> FloatArray:
        """The fit at each knot, or `otherwise` where its window has no weight."""
        bins = self._bin_sums(y, weights)
        centers = bins[0]
        fitted = np.empty(len(self.knots))
        for first in range(0, len(fitted), BLOCK_KNOTS):
            block = slice(first, first + BLOCK_KNOTS)
            at, radii = self.knots[block, None], self.radii[block, None]
            near = slice(centers.searchsorted((at - radii).min()), centers.searchsorted((at + radii).max(), "right"))
            fitted[block] = _local_lines(at, radii, *bins[:, near])
        return np.where(np.isnan(fitted), otherwise, fitted)

    def _bin_sums(self, y: FloatArray, weights: FloatArray) -> FloatArray:
        """Five rows: each bin's mean x, its weight, its sum of y, and its sums of x² and of xy about that mean."""

        def total(values: FloatArray) -> FloatArray:
            return np.add.reduceat(values, self.starts)

        weighted_x = weights * self.offsets
        weight = total(weights)
        x_sum = total(weighted_x)
        y_sum = total(weights * y)
        shift = x_sum / np.where(weight > 0, weight, 1)
        xx_within = total(weighted_x * self.offsets) - shift * x_sum
        xy_within = total(weighted_x * y) - shift * y_sum
        return np.array([self.origins + shift, weight, y_sum, xx_within, xy_within])


def _knots(values: FloatArray, mass: FloatArray, needed: int) -> tuple[IntArray, FloatArray]:
    """Which of the distinct values are knots, and the least radius around each that holds `needed` mass."""
    total = np.concatenate([[0], mass.cumsum()])
    least = min(needed, total[-1]) * (1 - 1e-10)
    # The narrowest window that starts at each value, for as long as there is one.
    ends = total.searchsorted(total[total <= total[-1] - least] + least).clip(max=len(values)) - 1
    low, high = values[: len(ends)], values[ends]
    middles = (low + high) / 2

    knots, radii = [0], []
    while True:
        at = values[knots[-1]]
        i = bisect_left(middles, at)
        leftward = at - low[i - 1] if i else np.inf
        rightward = high[i] - at if i < len(ends) else np.inf
        radii.append(min(leftward, rightward))
        if knots[-1] == len(values) - 1:
            return np.array(knots), np.array(radii)
        knots.append(max(knots[-1] + 1, values.searchsorted(at + radii[-1] / RESOLUTION, "right") - 1))


def _local_lines(
    at: FloatArray,
    radii: FloatArray,
    centers: FloatArray,
    weight: FloatArray,
    y_sum: FloatArray,
    xx_within: FloatArray,
    xy_within: FloatArray,
) -> FloatArray:
    """The height of the local line at each point of a column, from the sums of bins. NaN with no weight."""
    dx = centers - at
    scaled = np.minimum(np.abs(dx) * (1 + TIE), radii) / np.where(radii > 0, radii, 1)
    kernel = 1 - scaled * scaled * scaled
    kernel = np.where(radii > 0, kernel * kernel * kernel, dx == 0)
    total = kernel @ weight
    kernel /= np.where(total > 0, total, np.nan)[:, None]

    mean_dx = (kernel * dx) @ weight
    dx -= mean_dx[:, None]
    moment = kernel * dx
    variance = (moment * dx) @ weight + kernel @ xx_within
    covariance = moment @ y_sum + kernel @ xy_within
    slope = covariance / np.where(variance > TIE * radii[:, 0] ** 2, variance, np.inf)
    return kernel @ y_sum - slope * mean_dx
