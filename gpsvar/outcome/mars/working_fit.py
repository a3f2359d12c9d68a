"""A penalized GLM as weighted least squares about its current fit, with ridges chosen by marginal likelihood."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from gpsvar.numerics.arrays import FloatArray, group_totals
from gpsvar.numerics.glm import Observations

ROWS_PER_COLUMN = 10  # below which a ridge's limit rises (test_ridges_shrink_harder_where_rows_are_few)
MOST_STEPS = 20  # of the fixed point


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
    """One scoring step from the linear predictor `eta`.

    The model's columns are the rows of `x`, of which the first is a constant. Here they and the `residuals` are times
    the `root` of each row's working weight, so that the fit is ordinary least squares.

    Each ridge's penalty follows MacKay's (1992) fixed point, from that in `penalty`. It has a limit, as a prior
    that the data cannot tell from zero would else claim to know that there is no bias.
    """

    def __init__(
        self, x: FloatArray, data: Observations, eta: FloatArray, penalty: FloatArray, ridges: list[Ridge]
    ) -> None:
        self.data = data
        slope = data.family.slope(eta)
        slope = np.maximum(slope, 1e-12 * slope.max())
        self.precision = data.weights * slope
        self.root = np.sqrt(self.precision)
        self.x = x * self.root

        response = eta - data.offset + (data.y - data.family.mean(eta)) / slope
        self._level = np.average(response, weights=self.precision)  # a far origin would cost the others their digits
        self._response = self.root * (response - self._level)
        self._products = self.x @ self.x.T
        self._score = self.x @ self._response
        self._solve(penalty)

        self._between = 0.0  # the variance of a cluster's own effect
        self._column_pairs = np.zeros(len(x))
        if data.clusters is not None:
            weighted = (self.x * self.root).T
            self._column_totals = self._totals(weighted)
            self._column_pairs = self._pairs(weighted).sum(axis=0).clip(0)

        self.prior = np.full(len(x), np.inf)  # each coefficient's prior variance
        for _ in range(MOST_STEPS):
            before = self.penalty
            self._tune(ridges)
            if np.allclose(self.penalty, before, rtol=0.05, atol=0):
                break

    def score_variances(self, columns: FloatArray, squares: FloatArray) -> FloatArray:
        """Of some columns that are orthogonal to the model, over their sums of `squares`.

        Each is the larger of the model's own and HC3 (MacKinnon and White 1985), so that neither uneven noise nor a
        few events or outlying rows pass for a term. The clusters' own effects add to it (Moulton 1986).
        """
        robust = np.empty(len(columns))
        for j, (column, size) in enumerate(zip(columns, squares, strict=True)):
            residuals = self.residuals - column * (column @ self.residuals / size)
            scores = column * residuals / np.maximum(1 - column**2 / size, 0.01)
            robust[j] = scores @ scores
        variances = np.maximum(robust / squares, self.dispersion)
        if not self._between:
            return variances
        return variances + self._between * self._pairs((columns * self.root).T).sum(axis=0).clip(0) / squares

    def _solve(self, penalty: FloatArray) -> None:
        # The small addition lets columns be collinear, as a factor's levels are.
        diagonal = penalty + 1e-11 * np.diag(self._products) + 1e-100
        factor = lapack.dpotrf(self._products + np.diag(diagonal), lower=True)[0]
        lower = lapack.dpotri(factor, lower=True)[0]
        self.penalty = penalty
        self.inverse = lower + np.tril(lower, -1).T

        self.coef = self.inverse @ self._score
        self.residuals = self._response - self.coef @ self.x
        self.coef[0] += self._level
        self.freedom = 1 - penalty * np.diag(self.inverse)  # how much of each coefficient the data decide
        self.dispersion = self.data.dispersion(self.root * self.residuals, self.precision, self.freedom.sum())

    def _tune(self, ridges: list[Ridge]) -> None:
        """One step of the fixed point: a prior variance is the sum of squared coefficients over their freedom."""
        self._between = self._between_clusters()
        squares = np.diag(self._products).clip(1e-100)
        design_effects = 1 + self._between * self._column_pairs / (self.dispersion * squares)
        information = self.precision.sum()

        penalty = self.penalty.copy()
        for ridge in ridges:
            coef = self.coef[ridge.columns]
            most = ridge.most(information, self.data.size)
            noise = design_effects[ridge.columns] * self.dispersion
            prior = max(coef @ coef / max(self.freedom[ridge.columns].sum(), 1e-100), self.dispersion / most)
            penalty[ridge.columns] = np.clip(noise / prior, 1e-11 * information, most)
            self.prior[ridge.columns] = np.maximum(noise / penalty[ridge.columns], prior)
        self._solve(penalty)

    def _between_clusters(self) -> float:
        """The variance by moments, as DerSimonian and Laird's (1986), allowing for what the fit takes of a cluster."""
        if self.data.clusters is None:
            return 0.0
        mass = self._totals(self.precision)
        totals = self._column_totals
        leverage = np.minimum(np.sum(totals @ self.inverse * totals, axis=1) / mass, 0.9)
        expected = self._pairs(self.precision) / mass @ (1 - leverage)
        observed = np.sum(self._pairs(self.root * self.residuals) / mass) + self.dispersion * leverage.sum()
        return float(max(observed, 0) / expected) if expected > 1e-9 * mass.sum() else 0.0

    def _totals(self, values: FloatArray) -> FloatArray:
        assert self.data.clusters is not None
        return group_totals(values, self.data.clusters, self.data.clusters.max() + 1)

    def _pairs(self, values: FloatArray) -> FloatArray:
        """In each cluster, the sum of the products of different rows' values."""
        return self._totals(values) ** 2 - self._totals(values**2)
