"""A matrix in the coordinates that solvers work in, where neither units nor origins matter."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, blocks, to_array
from gpsvar.numerics.linalg import cross, gram, solve, with_ridge
from gpsvar.numerics.matrices import is_sparse, origins, squares
from gpsvar.numerics.partly_sparse import Block, PartlySparse


def constant_columns(x: Block) -> BoolArray:
    """Which columns hold one value, but for rounding."""
    low, high = x.min(axis=0), x.max(axis=0)
    return high - low <= 1e-14 * np.abs(high)


class Centred:
    """(x − center) / scale, computed a block at a time."""

    def __init__(self, x: Block, center: FloatArray, scale: FloatArray) -> None:
        self.x = x
        self.shape = x.shape
        self.center = center
        self.scale = scale

    def __getitem__(self, rows: slice | IntArray) -> Any:
        return self.transform(self.x[rows])

    def transform(self, x: Block) -> Any:
        """Any rows of the original columns, in these coordinates."""
        block = x - self.center
        block *= 1 / self.scale
        return block


class Standardized(Centred):
    """A model matrix with columns of unit spread, computed a block at a time.

    Solvers work on this, so that neither units nor origins affect them. Columns are centred only if
    there is a constant one to absorb the shift. ``to_raw @ coef`` gives the original columns' coefficients.
    """

    def __init__(self, x: Block) -> None:
        n, p = x.shape
        ones = np.ones(n)
        first_row = to_array(x[:1])[0]
        self.constant = constant_columns(x)
        intercept = np.flatnonzero(self.constant & (first_row != 0))[:1]

        center = origins(x, ones @ x / n) * bool(intercept.size)
        center[intercept] = 0
        sizes = sum(squares(x[rows] - center, ones[rows]) for rows in blocks(n))
        scale = np.where(sizes > 0, np.sqrt(sizes / n), 1)
        super().__init__(x, center, scale)

        # Each coefficient is divided by its scale, and the intercept takes up the centring.
        shift = np.zeros((p, 1))
        shift[intercept, 0] = -1 / first_row[intercept]
        layout = sparse.csr_array if isinstance(x, PartlySparse) else np.asarray
        self.to_raw = with_ridge(layout(shift) @ layout((center / scale)[None]), 1 / scale)


class Whitened(Centred):
    """A standardized matrix of full rank, whose dense columns are rotated to be orthogonal if strongly correlated.

    Its cross-products stay invertible even under very unequal weights. ``products`` is its X'WX, and
    ``to_raw @ coef`` gives the original columns' coefficients.
    """

    def __init__(self, plain: Standardized, weights: FloatArray) -> None:
        super().__init__(plain.x, plain.center, plain.scale)
        self.weights = weights
        self.rotation: FloatArray | None = None
        self.to_raw = plain.to_raw
        self.products = gram(plain, weights)

        dense = np.flatnonzero(~is_sparse(plain.x))
        values, vectors = np.linalg.eigh(to_array(self.products[dense][:, dense]) / weights.sum())
        if values.size and values[0] < 1e-4:
            self.rotation = vectors / np.sqrt(values.clip(1e-15))
            whole_rotation = sparse.lil_array(sparse.eye_array(self.shape[1]))
            whole_rotation[np.ix_(dense, dense)] = self.rotation
            self.to_raw = self.to_raw @ whole_rotation.tocsr()
            self.products = gram(self, weights)

    def transform(self, x: Block) -> Any:
        block = super().transform(x)
        if self.rotation is None:
            return block
        is_dense = not isinstance(block, PartlySparse)
        rotated = (self.rotation.T @ (block if is_dense else block.dense).T).T  # kept in column-major order
        return rotated if is_dense else replace(block, dense=rotated)

    def regress(self, y: FloatArray) -> FloatArray:
        """Weighted least-squares coefficients, in these coordinates."""
        return solve(self.products, cross(self, self.weights * y))
