"""The chance of a heap at the lowest dose: the first part of a two-part model (Cragg 1971)."""

from typing import Any

import numpy as np
from scipy import special

from gpsvar.data.records import Sample
from gpsvar.numerics.arrays import Computed, FloatArray, blocks
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import gram, inverse_root
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.partly_sparse import PartlySparse
from gpsvar.numerics.standardized import Standardized
from gpsvar.numerics.threads import one_thread

# On orthonormal columns. It only keeps the fit finite where some covariates occur on one side alone.
RIDGE = 1e-4
LARGEST_LOGIT = 30


class HeapModel:
    """A logit model of being at the heap, on all the covariates."""

    @one_thread
    def __init__(self, sample: Sample, dose: float) -> None:
        self._covariates, n = sample.covariates, len(sample)
        x = Standardized(side_by_side(np.ones(n), sample.covariates.values))
        heaped = (sample.treatment == dose).astype(float)
        if isinstance(x.x, PartlySparse):  # such columns are nearly orthogonal as they are
            coef = fit_glm(x, heaped, sample.weights, LOGIT, ridge=np.full(x.shape[1], RIDGE)).coef
        else:
            root = inverse_root(gram(x, sample.weights) / n)
            white = Computed(n, len(root), lambda rows: x[rows] @ root)
            coef = root @ fit_glm(white, heaped, sample.weights, LOGIT, ridge=np.full(len(root), RIDGE)).coef
        self._intercept, self._center, self._slopes = coef[0], x.center[1:], coef[1:] / x.scale[1:]

    def chance(self, data: Any = None) -> FloatArray:
        """For the sample's rows, or for new data."""
        x = self._covariates.values if data is None else self._covariates.transform(data)
        logits = np.concatenate([np.empty(0), *((x[rows] - self._center) @ self._slopes for rows in blocks(len(x)))])
        return special.expit((self._intercept + logits).clip(-LARGEST_LOGIT, LARGEST_LOGIT))
