"""Solving with sparse cross-products.

No row has two levels of one factor, so their block is diagonal and is eliminated by division. So is the block of their
products with a treatment, after it. Only what is left is factored as a dense matrix.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular
from scipy.sparse.linalg import splu

from gpsvar.numerics.arrays import FloatArray, IntArray, blocks, over, to_array
from gpsvar.numerics.matrices import as_partly_sparse
from gpsvar.numerics.partly_sparse import FILLED, Block, PartlySparse

SHORTEST_RUN = 50  # columns that are worth a round of elimination
SMALL = 400  # columns, up to which plain arrays are quicker than scipy's sparse ones
PANEL = 64  # columns of a root that stay in cache while the rows pass


@dataclass(frozen=True, eq=False)
class Eliminated:
    """A matrix A, for which root'·A·root is the identity, basis'·A·basis is `left`, and root'·A·basis is zero."""

    kept: IntArray  # the eliminated columns that no others make up
    root: Any
    rest: IntArray  # the columns that were not eliminated
    basis: Any
    left: FloatArray


def eliminate(matrix: Any, tolerance: float) -> Eliminated:
    """Eliminate one diagonal block after another, each time going on with its Schur complement.

    A column of which the earlier ones leave no more than the share `tolerance` is passed over.
    """
    p = matrix.shape[0]
    least = tolerance * np.abs(matrix.diagonal())
    small = p <= SMALL
    if small:
        matrix = matrix.toarray()
    basis = np.eye(p) if small else sparse.eye_array(p, format="csc")
    rest = np.arange(p)
    kept = [rest[:0]]
    roots = [basis[:, :0]]

    while True:
        run = _diagonal_run(matrix)
        if len(run) < max(SHORTEST_RUN, len(rest) / 10):
            break
        others = np.delete(np.arange(len(rest)), run)
        pivots = matrix.diagonal()
        run = run[pivots[run] > least[rest[run]]]

        scale = pivots[run] ** -0.5
        if small:
            root = basis[:, run] * scale
            border = scale[:, None] * matrix[run][:, others]
            explained = border.T @ border
        else:
            root = basis[:, run] @ sparse.diags_array(scale)
            border = sparse.diags_array(scale) @ matrix[run][:, others]
            explained = PartlySparse.of(border, FILLED).gram(np.ones(len(run)))

        kept.append(rest[run])
        roots.append(root)
        rest = rest[others]
        basis = basis[:, others] - root @ border
        matrix = matrix[others][:, others] - explained

    root = sparse.csr_array(np.hstack(roots)) if small else sparse.hstack(roots, format="csr")
    return Eliminated(np.concatenate(kept), root, rest, basis, to_array(matrix))


def _diagonal_run(matrix: Any) -> IntArray:
    """The longest run of columns with no products among them, less its last.

    That one stays so that, where a factor's levels add up to the constant, it is the one to be passed over.
    """
    row, column = (matrix != 0).nonzero()
    columns = np.arange(matrix.shape[0])
    # For each column, where the longest such run that ends at it starts.
    first = np.zeros(len(columns), dtype=column.dtype)
    np.maximum.at(first, row, (column + 1) * (column < row))
    first = np.maximum.accumulate(first)
    last = np.argmax(columns - first)
    return columns[first[last] : last]


class SparseInverse:
    """A generalized inverse, held as a root times its own transpose. It has what an array's users need of it."""

    __array_ufunc__ = None  # so that numpy leaves `array @ self` to this class

    def __init__(self, matrix: Any, tolerance: float) -> None:
        parts = eliminate(sparse.csr_array(matrix), tolerance)

        # What is left gets a pivoted Cholesky factor, with its columns at unit size.
        scale = over(np.ones(len(parts.rest)), np.sqrt(matrix.diagonal()[parts.rest].clip(0)))
        factor, order, rank, _ = lapack.dpstrf((parts.left * scale * scale[:, None]).T, tol=tolerance, overwrite_a=True)
        rank *= factor[0, 0] ** 2 > tolerance  # LAPACK does not hold the first pivot to its tolerance
        order = order[:rank] - 1

        basis = parts.basis[:, order]
        basis = (basis.toarray(order="C") if sparse.issparse(basis) else basis) * scale[order]
        self._dense = solve_triangular(factor[:rank, :rank], basis.T, trans="T", overwrite_b=True, check_finite=False).T
        self._sparse = parts.root
        self.shape = matrix.shape
        self.rank = rank + len(parts.kept)

    def __matmul__(self, y: FloatArray) -> FloatArray:
        return self._dense @ (self._dense.T @ y) + self._sparse @ (self._sparse.T @ y)

    def __rmatmul__(self, y: FloatArray) -> FloatArray:
        return (self @ y.T).T

    def __getitem__(self, key: tuple[slice, Any]) -> FloatArray:
        """Some of the columns."""
        return self @ sparse.eye_array(self.shape[0], format="csc")[key].toarray()

    def diagonal(self) -> FloatArray:
        return np.einsum("ij,ij->i", self._dense, self._dense) + self._sparse.power(2).sum(axis=1)

    def quadratic(self, block: Block) -> FloatArray:
        """x'·self·x for each row x."""
        x = as_partly_sparse(block).without_base()
        reached = np.flatnonzero(np.diff(self._sparse.indptr)[x.at])  # dense columns seldom are
        own = x.sparse @ self._sparse + sparse.csr_array(x.dense[:, reached]) @ self._sparse[x.at[reached]]
        total = own.power(2).sum(axis=1)
        for some in blocks(self._dense.shape[1], PANEL):
            rotated = x @ np.ascontiguousarray(self._dense[:, some])
            total += np.einsum("ij,ij->i", rotated, rotated)
        return total


class SparseFactors:
    """The inverse of a regular matrix that need not be symmetric, for products with it."""

    __array_ufunc__ = None

    def __init__(self, matrix: Any) -> None:
        self._order = order = np.argsort(np.diff(matrix.tocsr().indptr), kind="stable")  # the factors then stay sparse
        try:
            self._factors = splu(matrix[order][:, order].tocsc(), "NATURAL", diag_pivot_thresh=0)
        except RuntimeError as error:
            raise np.linalg.LinAlgError(error) from None

    def __matmul__(self, y: FloatArray) -> FloatArray:
        return self._factors.solve(y[self._order])[np.argsort(self._order)]

    def __rmatmul__(self, y: FloatArray) -> FloatArray:
        return self._factors.solve(y.T[self._order], "T")[np.argsort(self._order)].T
