"""A fitted outcome model, with the residuals and variances that are computed from it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpsvar.data.records import Outcome
from gpsvar.effects.basis import Basis
from gpsvar.inference.estimates import add_by_cluster, from_influence
from gpsvar.numerics.arrays import FloatArray, IntArray, blocks
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import inverse, product

RIDGE = 0.25  # on each standardized column of a binomial or Poisson model, against separation
# A row that decides its own fit has a residual of zero, which no factor can restore.
MAX_LEVERAGE = 0.9


def inflation(leverage: FloatArray) -> FloatArray:
    """1 / (1 − h): how much larger a residual would be had its row been left out of the fit."""
    return 1 / (1 - np.minimum(leverage, MAX_LEVERAGE))


@dataclass(frozen=True, eq=False)
class Problem:
    """What stays the same while the outcome model's columns are chosen."""

    outcome: Outcome
    weights: FloatArray  # times person-time, and zero for the rows that are not fitted
    ridge: float
    clusters: IntArray | None
    offset: FloatArray | None

    def fit(self, basis: Basis, start: FloatArray, spline_ridge: FloatArray | None = None) -> "OutcomeModel":
        """Fit these columns. `start` holds the first few coefficients."""
        p, outcome = basis.shape[1], self.outcome
        ridge = np.where(np.arange(p) > 0, self.ridge, 0.0)
        if spline_ridge is not None:
            ridge[len(basis.terms) :] = spline_ridge
        start = np.concatenate([start, np.zeros(p - len(start))])
        fit = fit_glm(basis, outcome.values, self.weights, outcome.family, start=start, ridge=ridge, offset=self.offset)
        eta = product(basis, fit.coef) + (0 if self.offset is None else self.offset)
        return OutcomeModel(self, basis, fit.coef, fit.information, eta, np.zeros((p, p)), "")


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """A generalized linear model for the outcome."""

    problem: Problem
    basis: Basis  # over all rows, fitted or not
    coef: FloatArray
    information: FloatArray  # with the ridge; singular where columns are collinear
    eta: FloatArray
    bias: FloatArray  # the expected outer product of the error that smoothing leaves in the coefficients
    description: str

    @property
    def weights(self) -> FloatArray:
        """Those of the fit: the ones given, times person-time, and zero where the outcome is missing."""
        return self.problem.weights

    @cached_property
    def inverse_information(self) -> FloatArray:
        return inverse(self.information)

    @cached_property
    def precision(self) -> FloatArray:
        """Each row's weight in the information."""
        return self.weights * self.problem.outcome.family.slope(self.eta)

    @cached_property
    def residuals(self) -> FloatArray:
        outcome = self.problem.outcome
        return (outcome.values - outcome.family.mean(self.eta)) * (self.weights > 0)

    @cached_property
    def dispersion(self) -> float:
        """The variance of a typical score over its information: the residual variance, if unweighted."""
        scores, rows = self.weights * self.residuals, np.count_nonzero(self.weights)
        # After an exact fit the residuals are rounding error, in which no pattern must be found.
        rounding = 1e-22 * np.sum((self.weights * self.problem.outcome.values) ** 2) + 1e-100
        return float(max(scores @ scores, rounding) / self.precision.sum() * rows / max(rows - self.rank, 1))

    @cached_property
    def rank(self) -> int:
        """The number of independent coefficients."""
        return round(float(np.sum(self.inverse_information * self.information)))

    def enlarged_residuals(self, power: float) -> FloatArray:
        """r / (1 − h)^power, where h is the leverage.

        A cluster's mean residual takes the leverage of its mean row, and the rest each row's own. With a power
        of 1 that is the cluster jackknife for columns that are constant within clusters, at no solve for each.
        """
        clusters, (own, joint) = self.problem.clusters, self._leverages
        if clusters is None:
            return self.residuals * inflation(own) ** power
        shift = np.bincount(clusters, self.weights * self.residuals) / self._cluster_precision
        shared = shift[clusters] * self.problem.outcome.family.slope(self.eta) * (self.weights > 0)
        return shared * (inflation(joint) ** power)[clusters] + (self.residuals - shared) * inflation(own) ** power

    def score_covariance(self, columns: Basis, directions: FloatArray) -> FloatArray:
        """The robust covariance of the scores of some combinations of columns."""
        scores = self.weights * self.enlarged_residuals(0.5)  # whose squares are unbiased
        influence = ((rows, columns[rows] @ directions * scores[rows, None]) for rows in blocks(len(scores)))
        return from_influence(np.zeros(directions.shape[1]), influence, self.problem.clusters).covariance

    @cached_property
    def _cluster_precision(self) -> FloatArray:
        assert self.problem.clusters is not None
        return np.maximum(np.bincount(self.problem.clusters, self.precision), 1e-300)

    @cached_property
    def _leverages(self) -> tuple[FloatArray, FloatArray]:
        """Of each row, and of each cluster's mean row."""
        (n, p), clusters = self.basis.shape, self.problem.clusters
        own, sums = np.empty(n), np.zeros((0 if clusters is None else clusters.max() + 1, p))
        for rows in blocks(n):
            block = self.basis[rows]
            own[rows] = np.einsum("ji,ji->i", self.inverse_information @ block.T, block.T)
            if clusters is not None:
                add_by_cluster(sums, block * self.precision[rows, None], clusters[rows])
        joint = np.einsum("ij,ij->i", sums @ self.inverse_information, sums)
        return own * self.precision, joint if clusters is None else joint / self._cluster_precision
