"""Cross-products and symmetric solves that make no n-by-p temporaries.

The cross-products of a `PartlySparse` matrix are sparse, and `elimination` solves with those.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, lapack, solve_triangular

from gpsvar.numerics.arrays import NARROW, WIDE, BoolArray, FloatArray, RowBlocks, blocks
from gpsvar.numerics.elimination import SparseFactors, SparseInverse, eliminate
from gpsvar.numerics.matrices import blocks_of
from gpsvar.numerics.partly_sparse import Block, PartlySparse

# A column is collinear when the others leave less than this share of its sum of squares unexplained.
COLLINEAR = 1e-11
PRODUCT_ROUNDING = 1e-13  # of a cross-product, relative to its columns' sizes, with room to spare
KRYLOV_STEPS = 100

Square = Any  # an array, a sparse array, or the inverse of one


def gram(x: RowBlocks, weights: FloatArray) -> Square:
    """X'WX, for weights that are not negative."""
    return sum(block_gram(x[rows], weights[rows]) for rows in blocks_of(x))


def block_gram(block: Block, weights: FloatArray) -> Square:
    """X'WX for one block, as a matrix times its own transpose, for which BLAS does half the work."""
    if isinstance(block, PartlySparse):
        return block.gram(weights)
    root = block.T * np.sqrt(weights)
    return root @ root.T


def with_ridge(matrix: Square, ridge: FloatArray) -> Square:
    """The matrix, with `ridge` added to its diagonal."""
    return matrix + (sparse.diags_array(ridge) if sparse.issparse(matrix) else np.diag(ridge))


def tiled(parts: Sequence[Sequence[Square]]) -> Square:
    """One matrix from rows of others, which is sparse if the first is."""
    if not sparse.issparse(parts[0][0]):
        return np.block(parts)
    return sparse.block_array([list(map(sparse.csr_array, row)) for row in parts], format="csr")


def on_diagonal(*parts: Square) -> Square:
    """A block-diagonal matrix, which is sparse if the first block is."""
    return sparse.csr_array(sparse.block_diag(parts)) if sparse.issparse(parts[0]) else block_diag(*parts)


def quadratic(block: Block, matrix: Square) -> FloatArray:
    """x'·matrix·x for each row x."""
    if isinstance(matrix, SparseInverse):
        return matrix.quadratic(block)
    if isinstance(block, PartlySparse):
        return block.quadratic(matrix)
    return np.einsum("ji,ji->i", matrix @ block.T, block.T)


def leverages(x: RowBlocks, inverse: Square) -> FloatArray:
    """Each row's leverage for a unit of weight, given the inverse of X'WX."""
    return np.concatenate([quadratic(x[rows], inverse) for rows in blocks(x.shape[0])])


def product(x: RowBlocks, coef: FloatArray) -> FloatArray:
    """X @ coef."""
    return np.concatenate([x[rows] @ coef for rows in blocks(x.shape[0])])


def combine(block: FloatArray, coef: FloatArray) -> FloatArray:
    """block @ coef, laid out along its longer side, as numpy is slow to run along a few columns."""
    return block @ coef if coef.shape[1] > NARROW or isinstance(block, PartlySparse) else (coef.T @ block.T).T


def outer(column: FloatArray, row: FloatArray) -> FloatArray:
    """Their outer product, laid out as `combine` does."""
    return np.outer(column, row) if len(row) > NARROW else np.outer(row, column).T


def rowwise_product(x: RowBlocks, coef: FloatArray) -> FloatArray:
    """X @ coef, with equal rows given equal results to the last bit. BLAS does not promise that."""
    return np.concatenate([(x[rows] * coef).sum(axis=1) for rows in blocks(x.shape[0])])


def cross(x: RowBlocks, y: RowBlocks) -> FloatArray:
    """X'y, for a vector or a matrix y."""
    return reduce(np.add, (x[rows].T @ y[rows] for rows in blocks(x.shape[0])))


def inverse_root(matrix: FloatArray) -> FloatArray:
    """The symmetric square root of the pseudo-inverse of a positive semi-definite matrix."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > COLLINEAR * values.max(initial=0)
    return (vectors[:, kept] / np.sqrt(values[kept])) @ vectors[:, kept].T


def root_solve(times: Callable[[FloatArray], FloatArray], y: FloatArray) -> FloatArray:
    """``inverse_root(A) @ y`` by Lanczos's method, for a matrix A that is known by what it gives `times` a vector."""
    basis = np.empty((0, len(y)))  # orthonormal rows that span y, Ay, A²y, …
    images = np.empty((0, len(y)))  # A times each
    new = y
    for _ in range(KRYLOV_STEPS):
        size = np.linalg.norm(new)
        for _ in range(2):  # once leaves the rounding
            new = new - basis @ new @ basis
        if not np.linalg.norm(new) > 1e-9 * size:
            break
        basis = np.vstack([basis, new / np.linalg.norm(new)])
        new = times(basis[-1])
        images = np.vstack([images, new])
    return inverse_root(images @ basis.T) @ (basis @ y) @ basis


def inverse(matrix: Square) -> Square:
    """A generalized inverse of a positive semi-definite matrix, whatever the units of its columns."""
    if sparse.issparse(matrix):
        return SparseInverse(matrix, COLLINEAR)
    scale = np.sqrt(np.diag(matrix).clip(0))
    scale[scale == 0] = 1
    scales = np.outer(scale, scale)
    unit = matrix / scales

    regular = _regular_inverse(unit) if len(unit) > WIDE else None
    if regular is not None:
        return regular / scales
    root = inverse_root(unit) / scale
    return root.T @ root


def rank(matrix: Square, inverse: Square) -> int:
    """The rank of a matrix: the trace of its product with its generalized inverse."""
    return inverse.rank if isinstance(inverse, SparseInverse) else round(float(np.sum(inverse * matrix)))


def _regular_inverse(matrix: FloatArray) -> FloatArray | None:
    """By Cholesky's factor, which is far quicker than eigenvectors. None unless the matrix is far from singular."""
    factor, failed = lapack.dpotrf(matrix)
    if failed or not lapack.dpocon(factor, np.linalg.norm(matrix, 1))[0] > 100 * COLLINEAR:
        return None
    upper = lapack.dpotri(factor, overwrite_c=True)[0]
    return upper + np.triu(upper, 1).T


def independent_columns(products: Square) -> BoolArray:
    """Which columns are no combination of those before them, given their cross-products.

    If those are sparse, a large factor's levels count as coming first.
    """
    if not sparse.issparse(products):
        return _independent(products, products.diagonal())
    parts = eliminate(products, COLLINEAR)
    kept = np.zeros(products.shape[0], dtype=bool)
    kept[parts.kept] = True
    kept[parts.rest] = _independent(parts.left, products.diagonal()[parts.rest])
    return kept


def _independent(products: FloatArray, sizes: FloatArray) -> BoolArray:
    """By Cholesky's method, a panel of columns at a time. `sizes` are their whole sums of squares."""
    p = len(products)
    factor = np.zeros((p, p))
    kept = np.zeros(p, dtype=bool)
    for panel in blocks(p, 128):
        first = panel.start
        left = products[first:, panel] - factor[first:, :first] @ factor[panel, :first].T
        for j in range(first, panel.stop):
            rest = left[j - first :, j - first] - factor[j:, first:j] @ factor[j, first:j]
            least = COLLINEAR * sizes[j]
            if least < rest[0] < 0.01 * sizes[j]:
                # Nearly collinear columns make up another with vast coefficients, which magnify the rounding.
                coef = solve_triangular(factor[np.ix_(kept, kept)], factor[j, kept], lower=True, trans="T")
                least = PRODUCT_ROUNDING * coef**2 @ sizes[kept]
            if rest[0] > least:
                factor[j:, j] = rest / np.sqrt(rest[0])
                kept[j] = True
    return kept


def solve(matrix: Square, y: FloatArray) -> FloatArray:
    """Solve a regular system, which need not be symmetric."""
    return SparseFactors(matrix) @ y if sparse.issparse(matrix) else np.linalg.solve(matrix, y)


def exact_inverse(matrix: Square) -> Square:
    """That of a regular matrix, which need not be symmetric."""
    return SparseFactors(matrix) if sparse.issparse(matrix) else np.linalg.inv(matrix)


def is_definite(matrix: Square, margin: float) -> bool:
    """Whether a symmetric matrix is positive definite, and with a unit diagonal is so by some `margin`."""
    if sparse.issparse(matrix):
        return SparseInverse(matrix, margin).rank == matrix.shape[0]
    scale = np.sqrt(matrix.diagonal().clip(1e-300))
    return bool(matrix.diagonal().min() > 0 and np.linalg.eigvalsh(matrix / np.outer(scale, scale))[0] > margin)


def solve_scaled(matrix: FloatArray, y: FloatArray) -> FloatArray:
    """Solve a square system whose equations are in very different units."""
    scale = np.abs(matrix).max(axis=1, initial=0)
    return np.linalg.solve(matrix / scale[:, None], (y.T / scale).T)
