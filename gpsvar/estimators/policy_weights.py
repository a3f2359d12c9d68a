"""Weights under which some rows stand in for those that a policy moves.

They start from the GPS's odds, and are calibrated (Deville and Särndal 1992): tilted until the stand-ins have the
moved rows' means of those log odds and of a few other variables. Under a right GPS the tilt tends to nothing. Under a
wrong one it tames the odds, and removes the confounding that is linear in those variables.

The odds are bounded. A moved row whose odds pass the bound has almost no one like it, and counts in those means only in
part. The rest of its weight is spread evenly, or the tilt would pile it on the few rows that come nearest. A searched
outcome model is trusted for such rows. Any other is not, so a linear step then makes the means agree exactly.
"""

from collections.abc import Sequence

import numpy as np

from gpsvar.inference.influence import most_weight
from gpsvar.inference.sampling import inflation
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.linalg import block_gram, gram, inverse, leverages
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.newton import maximize

type Variables = Sequence[FloatArray]


class StandIns:
    """The `weights` of some `rows`, which add up to the weight of the `moved` ones."""

    def __init__(
        self,
        weights: FloatArray,
        rows: IntArray,
        kernel: FloatArray | float,
        own: Variables,
        moved: IntArray,
        wanted: Variables,
        distance: FloatArray | None = None,
        *,
        exact: bool,
    ) -> None:
        """`own` and `wanted` describe the two sets of rows. The first variable is the GPS's log odds.

        Given each stand-in's `distance` from a dose, the weights are those of a local line's height at that dose.
        """
        self.rows, self.moved = rows, moved
        size, even = weights[moved].sum(), weights[rows] * kernel
        even, target = even / even.sum(), weights[moved] / size
        x, z = _standardized(own, wanted, even)

        level = np.log(even @ np.exp(own[0]))
        odds, matched = _calibrate(x, even, own[0] - level, z, target, wanted[0] - level)
        self._shares = even * (odds + max(1 - even @ odds, 0))
        self._shares /= self._shares.sum()
        reached, matched = (z @ target, np.ones(len(moved))) if exact else (x @ self._shares, matched)
        self._z, self._target, self._matched = z, target, matched

        if distance is not None and np.ptp(distance) > 0:
            x, reached = np.vstack([x, distance]), np.append(reached, 0)
        self._x, self._inverse = x, inverse(gram(x.T, self._shares))
        self.weights = size * self._shares * (reached @ self._inverse @ x)

    def regress(self, values: FloatArray, *, small_sample: bool) -> tuple[FloatArray, FloatArray]:
        """The moved rows' predictions from a regression among the stand-ins, and its residuals.

        A calibrated mean has the errors of that regression's estimate of it. In a `small_sample` they are HC2.
        """
        x, own = self._x, values[self.rows]
        coef = self._inverse @ (x @ (self._shares * own))
        leverage = self._shares * leverages(x.T, self._inverse)
        predicted = coef[: len(self._z)] @ self._z
        predicted -= np.average(predicted, weights=self._target * self._matched)
        predicted = self.weights @ own / self.weights.sum() + predicted * self._matched
        return predicted, (own - coef @ x) * np.sqrt(inflation(leverage * small_sample))


def _standardized(own: Variables, wanted: Variables, shares: FloatArray) -> tuple[FloatArray, FloatArray]:
    """A constant, and then the variables as the stand-ins' z-scores. One that does not vary among them is zero."""
    x, z = (np.ones((1 + len(each), len(each[0]))) for each in (own, wanted))
    for k, (values, others) in enumerate(zip(own, wanted, strict=True), 1):
        mean = values @ shares
        sd = np.sqrt((values - mean) ** 2 @ shares)
        scale = 1 / sd if sd > 1e-9 * abs(mean) + 1e-12 else 0
        x[k], z[k] = (values - mean) * scale, (others - mean) * scale
    return x, z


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
        far = np.flatnonzero(moved > 0)
        curvature = gram(x.T, used * (own < 0)) + block_gram(z[:, far].T, met[far]) + np.diag(ridge)
        return value, z @ met - x @ used - ridge * coef, curvature

    own, moved = logs(maximize(objective, np.zeros(len(x)), tolerance=1e-10).coef)
    return most * np.exp(own.clip(max=0)), np.exp(-moved.clip(0, 700))
