"""A penalized GLM as weighted least squares about its current fit, with ridges chosen by marginal likelihood."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from gpsvar.numerics.arrays import FloatArray, group_totals
from gpsvar.numerics.glm import Observations

ROWS_PER_COLUMN = 10
MOST_STEPS = 20


@dataclass(frozen=True, eq=False)
class Ridge:
    """Columns whose coefficients share a normal prior."""

    columns: slice
    strongest: float  # the penalty's limit, in units of the information in a standardized column

    def most(self, information: float, size: float) -> float:
        """The limit rises where the data are too few for so many columns."""
        columns = self.columns.stop - self.columns.start
        return information * self.strongest * max(ROWS_PER_COLUMN * columns / size, 1)


class WorkingFit:
    """One scoring step from `eta`. Columns are rows of `x`, the first a constant. All is times the weights' `root`.

    Each ridge's penalty follows MacKay's (1992) fixed point, from that in `penalty`. It has a limit, as a prior
    that the data cannot tell from zero would else claim to know that there is no bias.
    """

    def __init__(
        self, x: FloatArray, data: Observations, eta: FloatArray, penalty: FloatArray, ridges: list[Ridge]
    ) -> None:
        self.data, slope = data, data.family.slope(eta)
        slope = np.maximum(slope, 1e-12 * slope.max())
        self.precision = data.weights * slope
        self.root = np.sqrt(self.precision)
        self.x = x * self.root
        working = eta - data.offset + (data.y - data.family.mean(eta)) / slope
        self._level = np.average(working, weights=self.precision)  # a far origin would cost the others their digits
        self._working = self.root * (working - self._level)
        self._products, self._score = self.x @ self.x.T, self.x @ self._working
        self._solve(penalty)
        self.shared, self._own_pairs = 0.0, np.zeros(len(x))  # the first is the variance of a cluster's own effect
        if data.clusters is not None:
            weighted = (self.x * self.root).T
            self._sums, self._own_pairs = self._totals(weighted), self._pairs(weighted).sum(axis=0).clip(0)
        self.prior = np.full(len(x), np.inf)  # each coefficient's prior variance
        for _ in range(MOST_STEPS):
            before = self.penalty
            self._solve(self._tuned(ridges))
            if np.allclose(self.penalty, before, rtol=0.05, atol=0):
                break

    def _solve(self, penalty: FloatArray) -> None:
        size = np.diag(self._products)
        # The small addition lets columns be collinear, as a factor's levels are.
        factor = lapack.dpotrf(self._products + np.diag(penalty + 1e-11 * size + 1e-100), lower=True)[0]
        inverse = lapack.dpotri(factor, lower=True)[0]
        self.penalty, self.inverse = penalty, inverse + np.tril(inverse, -1).T
        self.coef = self.inverse @ self._score
        self.residuals = self._working - self.coef @ self.x
        self.coef[0] += self._level
        self.freedom = 1 - penalty * np.diag(self.inverse)  # how much of each coefficient the data decide
        self.dispersion = self.data.dispersion(self.root * self.residuals, self.precision, self.freedom.sum())

    def _tuned(self, ridges: list[Ridge]) -> FloatArray:
        penalty, information = self.penalty.copy(), self.precision.sum()
        self.shared = self._shared_variance()
        effects = 1 + self.shared * self._own_pairs / (self.dispersion * np.diag(self._products).clip(1e-100))
        for ridge in ridges:
            coef = self.coef[ridge.columns]
            most, own = ridge.most(information, self.data.size), effects[ridge.columns] * self.dispersion
            prior = max(coef @ coef / max(self.freedom[ridge.columns].sum(), 1e-100), self.dispersion / most)
            penalty[ridge.columns] = np.clip(own / prior, 1e-11 * information, most)
            self.prior[ridge.columns] = np.maximum(own / penalty[ridge.columns], prior)
        return penalty

    def cluster_variance(self, x: FloatArray) -> FloatArray:
        """What the clusters' own effects add to the variance of some columns' scores (Moulton 1986)."""
        if not self.shared:
            return np.zeros(len(x))
        return self.shared * self._pairs((x * self.root).T).sum(axis=0).clip(0)

    def _shared_variance(self) -> float:
        """By moments, as DerSimonian and Laird's (1986), allowing for what the fit takes of each cluster."""
        if self.data.clusters is None:
            return 0.0
        mass, sums = self._totals(self.precision), self._sums
        leverage = np.minimum(np.sum(sums @ self.inverse * sums, axis=1) / mass, 0.9)
        expected = self._pairs(self.precision) / mass @ (1 - leverage)
        observed = np.sum(self._pairs(self.root * self.residuals) / mass) + self.dispersion * leverage.sum()
        return float(max(observed, 0) / expected) if expected > 1e-9 * mass.sum() else 0.0

    def _totals(self, values: FloatArray) -> FloatArray:
        assert self.data.clusters is not None
        return group_totals(values, self.data.clusters, self.data.clusters.max() + 1)

    def _pairs(self, values: FloatArray) -> FloatArray:
        """In each cluster, the sum of the products of different rows' values."""
        return self._totals(values) ** 2 - self._totals(values**2)
