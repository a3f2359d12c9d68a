"""A multinomial logit of the arms, as the first stage of some scores or as their calibration."""

from functools import cached_property

import numpy as np

from gpsvar.data.errors import warn
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import Sample
from gpsvar.inference.chain import Regression
from gpsvar.inference.coefficients import in_raw_terms, sandwich, variances, whole_inverse
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.linalg import Square, on_diagonal, rowwise_product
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
        self.regression = Regression(self.x, self.maximum.inverse, (sample.weights * residuals).T)
        failure = f"The model of {sample.name!r} did not converge, so its estimates cannot be trusted."
        self.notes = () if self.maximum.converged else (warn(failure),)

    @cached_property
    def covariance(self) -> FloatArray:
        """Of `params`, arm by arm, as the inverse information."""
        return in_raw_terms(self._to_raw, self._inverse.__matmul__)

    @cached_property
    def variances(self) -> FloatArray:
        """The diagonal of that."""
        return variances(self._to_raw, self._inverse)

    @cached_property
    def _inverse(self) -> Square:
        return whole_inverse(self.maximum.information)

    @cached_property
    @one_thread
    def sandwich(self) -> FloatArray:
        return sandwich(sampling_of(self.sample), self.regression.equations, self.maximum.inverse, self._to_raw)

    @property
    def _to_raw(self) -> Square:
        return on_diagonal(*[self.x.to_raw] * len(self.coef))
