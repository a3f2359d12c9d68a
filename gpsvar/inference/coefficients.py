"""The covariance of a treatment model's own coefficients, from the solver's coordinates to the user's."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from gpsvar.data.formula.limits import check_covariance
from gpsvar.inference.sampling import Sampling
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks, blocks, to_array
from gpsvar.numerics.elimination import SparseInverse
from gpsvar.numerics.linalg import Square, quadratic, with_ridge
from gpsvar.numerics.partly_sparse import PartlySparse


def in_raw_terms(to_raw: Square, times: Callable[[FloatArray], FloatArray]) -> FloatArray:
    """to_raw·V·to_raw', for a covariance V that is known by what it gives `times` some columns."""
    size = to_raw.shape[0]
    check_covariance(size)
    covariance = np.empty((size, size))
    for some in blocks(size, 256):
        covariance[some] = (to_raw @ times(to_array(to_raw[some]).T)).T
    return covariance


def variances(to_raw: Square, inverse: Square) -> FloatArray:
    """The diagonal of to_raw·inverse·to_raw'."""
    return quadratic(PartlySparse.of(to_raw) if sparse.issparse(to_raw) else to_raw, inverse)


def whole_inverse(information: Square) -> Square:
    """The inverse, in which a separated coefficient has a vast variance. A generalized one would give it none."""
    if sparse.issparse(information):
        return SparseInverse(with_ridge(information, 1e-12 * information.diagonal()), 0)
    return np.linalg.inv(with_ridge(information, 1e-14 * information.diagonal()))


def around(meat: Square, bread: Square, to_raw: Square) -> FloatArray:
    """bread·meat·bread', in raw terms."""
    return in_raw_terms(to_raw, lambda columns: bread @ (meat @ (columns.T @ bread).T))


def sandwich(sampling: Sampling, scores: RowBlocks, bread: Square, to_raw: Square) -> FloatArray:
    """The robust covariance, from each row's estimating equations and the inverse of their derivative."""
    if sparse.issparse(to_raw):
        check_covariance(to_raw.shape[0])
        return around(sampling.products(scores), bread, to_raw)
    directions = (to_raw @ bread).T  # before squaring, or an ill-conditioned bread could give a negative variance
    return sampling.covariance(Computed(scores.shape[0], len(to_raw), lambda rows: scores[rows] @ directions))
