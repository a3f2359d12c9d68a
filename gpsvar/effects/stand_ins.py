"""Weights under which some rows stand in for those that a policy moves.

They start from the GPS's odds, and are calibrated (Deville and Särndal 1992): tilted until the stand-ins have the
moved rows' means of those log odds and of a few other variables. Under a right GPS the tilt tends to nothing. Under a
wrong one it tames the odds, and removes the confounding that is linear in those variables.

The odds are bounded. A moved row whose odds pass the bound has almost no one like it, and counts in those means only in
part. The rest of its weight is spread evenly, or the tilt would pile it on the few rows that come nearest. A searched
outcome model is trusted for such rows. Any other is not, so a linear step then makes the means agree exactly.
"""

import numpy as np
from scipy.special import logsumexp

from gpsvar.inference.factors import most_weight
from gpsvar.inference.sampling import inflation
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.linalg import inverse
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.newton import maximize


class StandIns:
    """The `weights` of some `rows`, which add up to the weight of the `moved` ones."""

    def __init__(
        self,
        weights: FloatArray,
        rows: IntArray,
        kernel: FloatArray | float,
        own: FloatArray,
        moved: IntArray,
        wanted: FloatArray,
        distance: FloatArray | None = None,
        *,
        exact: bool,
    ) -> None:
        """`own` and `wanted` describe the two sets of rows, a variable to a line. The first is the GPS's log odds.

        Given each stand-in's `distance` from a dose, the weights are those of a local line's height at that dose.
        """
        self.rows, self.moved = rows, moved
        size, even = weights[moved].sum(), weights[rows] * kernel
        even, target = even / even.sum(), weights[moved] / size
        mean = own @ even
        sd = np.sqrt((own - mean[:, None]) ** 2 @ even)
        scale = np.where(sd > 1e-9 * np.abs(mean) + 1e-12, sd, np.inf)
        x, z = (np.vstack([np.ones(v.shape[1]), (v - mean[:, None]) / scale[:, None]]) for v in (own, wanted))

        level = logsumexp(own[0], b=even)
        odds, matched = _calibrate(x, even, own[0] - level, z, target, wanted[0] - level)
        self._shares = even * (odds + max(1 - even @ odds, 0))
        self._shares /= self._shares.sum()
        reached, matched = (z @ target, np.ones(len(moved))) if exact else (x @ self._shares, matched)
        self._wanted = (z - (z @ (target * matched) / (target @ matched))[:, None]) * matched

        if distance is not None and np.ptp(distance) > 0:
            x, reached = np.vstack([x, distance]), np.append(reached, 0)
        self._x, self._inverse = x, inverse(x * self._shares @ x.T)
        self.weights = size * self._shares * (reached @ self._inverse @ x)

    def regress(self, values: FloatArray, *, small_sample: bool) -> tuple[FloatArray, FloatArray]:
        """The moved rows' predictions from a regression among the stand-ins, and its residuals.

        A calibrated mean has the errors of that regression's estimate of it. In a `small_sample` they are HC2.
        """
        x, own = self._x, values[self.rows]
        coef = self._inverse @ (x @ (self._shares * own))
        leverage = self._shares * np.einsum("ji,ji->i", self._inverse @ x, x)
        predicted = self.weights @ own / self.weights.sum() + coef[: len(self._wanted)] @ self._wanted
        return predicted, (own - coef @ x) * np.sqrt(inflation(leverage * small_sample))


def _calibrate(
    x: FloatArray, shares: FloatArray, start: FloatArray, z: FloatArray, target: FloatArray, moved_start: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """The stand-ins' odds, min(r, most), and the part of each moved row that is matched, min(1, most / r).

    With log r = start + λ'x, λ solves Σ shares·odds·x = Σ target·matched·z. It has a prior standard deviation of 1.
    """
    count = effective_sample_size(shares)
    most, ridge = most_weight(round(count), bounded=True), (np.arange(len(x)) > 0) / count

    def logs(coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Of r / most."""
        return start + coef @ x - np.log(most), moved_start + coef @ z - np.log(most)

    def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        own, moved = logs(coef)
        used, met = most * shares * np.exp(own.clip(max=0)), target * np.exp(-moved.clip(0))
        value = target @ moved.clip(max=0) - met.sum() - used.sum() - most * shares @ own.clip(0) - ridge @ coef**2 / 2
        curvature = x * (used * (own < 0)) @ x.T + z * (met * (moved > 0)) @ z.T + np.diag(ridge)
        return value, z @ met - x @ used - ridge * coef, curvature

    own, moved = logs(maximize(objective, np.zeros(len(x)), tolerance=1e-10).coef)
    return most * np.exp(own.clip(max=0)), np.exp(-moved.clip(0, 700))
