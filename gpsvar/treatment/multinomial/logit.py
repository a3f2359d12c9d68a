"""A multinomial logit of the arms, as the first stage of some scores or as their calibration."""

from functools import cached_property

import numpy as np

from gpsvar.data.errors import warn
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import Sample
from gpsvar.inference.chain import Regression
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import Computed, FloatArray
from gpsvar.numerics.linalg import inverse, rowwise_product
from gpsvar.numerics.multinomial import fit_multinomial, softmax
from gpsvar.numerics.threads import one_thread


class MultinomialLogit:
    """`coef` is of the standardized columns and `params` of the matrix's own. Each has a row for each later arm."""

    @one_thread
    def __init__(self, sample: Sample, matrix: Matrix) -> None:
        self.sample, self.x, arms = sample, matrix.standardized, sample.treatment.astype(np.intp)
        self.maximum = fit_multinomial(self.x, arms, sample.weights)
        self.coef = self.maximum.coef.reshape(-1, self.x.shape[1])
        self.params = self.coef @ self.x.to_raw.T
        self.chances = softmax(np.array([rowwise_product(self.x, coef) for coef in self.coef])).T
        residuals = (arms == np.arange(1, len(sample.levels))[:, None]) - self.chances.T[1:]
        self.regression = Regression(self.x, self.maximum.information, (sample.weights * residuals).T)
        failure = f"The model of {sample.name!r} did not converge, so its estimates cannot be trusted."
        self.notes = () if self.maximum.converged else (warn(failure),)

    @cached_property
    def covariance(self) -> FloatArray:
        """Of `params`, arm by arm, as the inverse information. A separated one has a vast error, and not none."""
        information = self.maximum.information
        return self._to_raw @ np.linalg.inv(information + 1e-14 * np.diag(np.diag(information))) @ self._to_raw.T

    @cached_property
    @one_thread
    def sandwich(self) -> FloatArray:
        bread, scores = inverse(self.maximum.information) @ self._to_raw.T, self.regression.scores

        def influence(rows: slice) -> FloatArray:
            return np.hstack([self.x[rows] * score[rows, None] for score in scores]) @ bread

        return sampling_of(self.sample).covariance(Computed(len(self.sample), len(bread), influence))

    @property
    def _to_raw(self) -> FloatArray:
        return np.kron(np.eye(len(self.coef)), self.x.to_raw)
