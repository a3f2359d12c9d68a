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
        self.x, self.shape, self.center, self.scale = x, x.shape, center, scale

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
        (n, p), first, ones = x.shape, to_array(x[:1])[0], np.ones(len(x))
        self.x, self.shape, self.constant = x, x.shape, constant_columns(x)
        intercept = np.flatnonzero(self.constant & (first != 0))[:1]
        self.center = origins(x, ones @ x / n) * bool(intercept.size)
        self.center[intercept] = 0
        sizes = sum(squares(x[rows] - self.center, ones[rows]) for rows in blocks(n))
        self.scale = np.where(sizes > 0, np.sqrt(sizes / n), 1)
        shift = np.zeros((p, 1))
        shift[intercept, 0] = -1 / first[intercept]
        layout = sparse.csr_array if isinstance(x, PartlySparse) else np.asarray
        self.to_raw = with_ridge(layout(shift) @ layout((self.center / self.scale)[None]), 1 / self.scale)


class Whitened(Centred):
    """A standardized matrix of full rank, whose dense columns are rotated to be orthogonal if strongly correlated.

    Its cross-products stay invertible even under very unequal weights. ``products`` is its X'WX, and
    ``to_raw @ coef`` gives the original columns' coefficients.
    """

    def __init__(self, plain: Standardized, weights: FloatArray) -> None:
        super().__init__(plain.x, plain.center, plain.scale)
        self.weights, self.to_raw = weights, plain.to_raw
        self.rotation: FloatArray | None = None
        self.products = gram(self, weights)
        at = np.flatnonzero(~is_sparse(plain.x))
        values, vectors = np.linalg.eigh(to_array(self.products[at][:, at]) / weights.sum())
        if values.size and values[0] < 1e-4:
            self.rotation = vectors / np.sqrt(values.clip(1e-15))
            rotation = sparse.lil_array(sparse.eye_array(self.shape[1]))
            rotation[np.ix_(at, at)] = self.rotation
            self.to_raw, self.products = self.to_raw @ rotation.tocsr(), gram(self, weights)

    def transform(self, x: Block) -> Any:
        block = super().transform(x)
        if self.rotation is None:
            return block
        if isinstance(block, PartlySparse):
            return replace(block, dense=(self.rotation.T @ block.dense.T).T)
        return (self.rotation.T @ block.T).T

    def regress(self, y: FloatArray) -> FloatArray:
        """Weighted least-squares coefficients, in these coordinates."""
        return solve(self.products, cross(self, self.weights * y))
