"""Cross-products and symmetric solves that make no n-by-p temporaries."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from gpsvar.numerics.arrays import NARROW, WIDE, BoolArray, FloatArray, IntArray, RowBlocks, blocks

# A column is collinear when the others leave less than this share of its sum of squares unexplained.
COLLINEAR = 1e-11
PRODUCT_ROUNDING = 1e-13  # of a cross-product, relative to its columns' sizes, with room to spare


def gram(x: RowBlocks, weights: FloatArray) -> FloatArray:
    """X'WX, for weights that are not negative."""
    total = np.zeros((x.shape[1], x.shape[1]))
    for rows in blocks(x.shape[0]):
        total += block_gram(x[rows], weights[rows])
    return total


def block_gram(block: FloatArray, weights: FloatArray) -> FloatArray:
    """X'WX for one block, as a matrix times its own transpose, for which BLAS does half the work."""
    root = block.T * np.sqrt(weights)
    return root @ root.T


def product(x: RowBlocks, coef: FloatArray) -> FloatArray:
    """X @ coef."""
    return np.concatenate([x[rows] @ coef for rows in blocks(x.shape[0])])


def combine(block: FloatArray, coef: FloatArray) -> FloatArray:
    """block @ coef, laid out along its longer side, as numpy is slow to run along a few columns."""
    return block @ coef if coef.shape[1] > NARROW else (coef.T @ block.T).T


def outer(column: FloatArray, row: FloatArray) -> FloatArray:
    """Their outer product, laid out as `combine` does."""
    return np.outer(column, row) if len(row) > NARROW else np.outer(row, column).T


def rowwise_product(x: RowBlocks, coef: FloatArray) -> FloatArray:
    """X @ coef, with equal rows given equal results to the last bit. BLAS does not promise that."""
    return np.concatenate([(x[rows] * coef).sum(axis=1) for rows in blocks(x.shape[0])])


def cross(x: RowBlocks, y: RowBlocks) -> FloatArray:
    """X'y, for a vector or a matrix y."""
    return np.sum([x[rows].T @ y[rows] for rows in blocks(x.shape[0])], axis=0)


def inverse_root(matrix: FloatArray) -> FloatArray:
    """The symmetric square root of the pseudo-inverse of a positive semi-definite matrix."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > COLLINEAR * values.max(initial=0)
    return (vectors[:, kept] / np.sqrt(values[kept])) @ vectors[:, kept].T


def inverse(matrix: FloatArray) -> FloatArray:
    """A generalized inverse of a positive semi-definite matrix, whatever the units of its columns."""
    scale = np.sqrt(np.diag(matrix).clip(0))
    scale[scale == 0] = 1
    scales = np.outer(scale, scale)
    unit = matrix / scales
    if len(unit) > WIDE and (regular := _regular_inverse(unit)) is not None:
        return regular / scales
    root = inverse_root(unit) / scale
    return root.T @ root


def _regular_inverse(matrix: FloatArray) -> FloatArray | None:
    """By Cholesky's factor, which is far quicker than eigenvectors. None unless the matrix is far from singular."""
    factor, failed = lapack.dpotrf(matrix)
    if failed or not lapack.dpocon(factor, np.linalg.norm(matrix, 1))[0] > 100 * COLLINEAR:
        return None
    upper = lapack.dpotri(factor, overwrite_c=True)[0]
    return upper + np.triu(upper, 1).T


def independent_columns(products: FloatArray) -> BoolArray:
    """Which columns are no combination of those before them, given their cross-products."""
    p = len(products)
    factor, kept = np.zeros((p, p)), np.zeros(p, dtype=bool)
    for j in range(p):
        rest = products[j:, j] - factor[j:, :j] @ factor[j, :j]
        least = COLLINEAR * products[j, j]
        if least < rest[0] < 0.01 * products[j, j]:
            # Nearly collinear columns make up another with vast coefficients, which magnify the rounding.
            coef = solve_triangular(factor[np.ix_(kept, kept)], factor[j, kept], lower=True, trans="T")
            least = PRODUCT_ROUNDING * coef**2 @ np.diag(products)[kept]
        if rest[0] > least:
            factor[j:, j], kept[j] = rest / np.sqrt(rest[0]), True
    return kept


def constant_columns(x: FloatArray) -> BoolArray:
    """Which columns hold one value, but for rounding."""
    low, high = x.min(axis=0), x.max(axis=0)
    return high - low <= 1e-14 * np.abs(high)


class Centred:
    """(x − center) / scale, computed a block at a time."""

    def __init__(self, x: FloatArray, center: FloatArray, scale: FloatArray) -> None:
        self.x, self.shape, self.center, self.scale = x, x.shape, center, scale

    def __getitem__(self, rows: slice | IntArray) -> FloatArray:
        block = self.x[rows] - self.center
        block *= 1 / self.scale
        return block


class Standardized(Centred):
    """A model matrix with columns of unit spread, computed a block at a time.

    Solvers work on this, so that neither units nor origins affect them. Columns are centred only if
    there is a constant one to absorb the shift. ``to_raw @ coef`` gives the original columns' coefficients.
    """

    def __init__(self, x: FloatArray) -> None:
        self.x, self.shape = x, x.shape
        self.constant = constant_columns(x)
        intercept = np.flatnonzero(self.constant & (x[0] != 0))[:1]
        self.center = x.mean(axis=0) * bool(intercept.size)
        self.center[intercept] = 0
        squares = np.zeros(x.shape[1])
        for rows in blocks(len(x)):
            block = x[rows] - self.center
            squares += np.einsum("ij,ij->j", block, block)
        self.scale = np.where(squares > 0, np.sqrt(squares / len(x)), 1)
        self.to_raw = np.diag(1 / self.scale)
        self.to_raw[intercept] -= self.center / self.scale / x[0, intercept, None]


class Whitened:
    """A standardized matrix of full rank, rotated to be orthogonal if its columns are strongly correlated.

    Its cross-products stay invertible even under very unequal weights. ``products`` is its X'WX, and
    ``to_raw @ coef`` gives the original columns' coefficients.
    """

    def __init__(self, plain: Standardized, weights: FloatArray) -> None:
        self.x, self.shape, self.weights = plain.x, plain.shape, weights
        self.center, self.scale, self.to_raw = plain.center, plain.scale, plain.to_raw
        self.rotation: FloatArray | None = None
        self.products = gram(self, weights)
        values, vectors = np.linalg.eigh(self.products / weights.sum())
        if values.size and values[0] < 1e-4:
            self.rotation = vectors / np.sqrt(values.clip(1e-15))
            self.to_raw, self.products = self.to_raw @ self.rotation, gram(self, weights)

    def __getitem__(self, rows: slice | IntArray) -> FloatArray:
        return self.transform(self.x[rows])

    def transform(self, x: FloatArray) -> FloatArray:
        """Any rows of the original columns, in these coordinates."""
        block = x - self.center
        block *= 1 / self.scale
        return block if self.rotation is None else (self.rotation.T @ block.T).T

    def regress(self, y: FloatArray) -> FloatArray:
        """Weighted least-squares coefficients, in these coordinates."""
        return np.linalg.solve(self.products, cross(self, self.weights * y))


def solve_scaled(matrix: FloatArray, y: FloatArray) -> FloatArray:
    """Solve a square system whose equations are in very different units."""
    scale = np.abs(matrix).max(axis=1, initial=0)
    return np.linalg.solve(matrix / scale[:, None], (y.T / scale).T)
