"""A matrix with a few dense columns and many sparse ones, such as a large factor's dummies or thousands of flags.

It has the operators of an array, so most code takes either. So does `matrices.py`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from gpsvar.numerics.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    take_rows,
    to_array,
)

FILLED = 0.1  # the largest share of its rows in which a sparse column departs from its base


@dataclass(frozen=True, eq=False)
class PartlySparse:
    """The columns `at` some positions are `dense`. Each other is its `base` plus its column of `sparse`."""

    dense: FloatArray
    at: IntArray  # rising
    sparse: Any  # in rows, and as wide as the whole
    base: FloatArray

    __array_ufunc__ = None  # so that numpy leaves `array @ self` to this class
    ndim = 2

    @classmethod
    def of(cls, matrix: Any, filled: float = 1) -> Self:
        """From a sparse matrix. Columns with more than a share of their rows `filled` become dense."""
        n, p = matrix.shape
        rows = sparse.csr_array(matrix)
        full = np.bincount(rows.indices, minlength=p) > filled * n
        if not full.any():
            return cls(np.empty((n, 0)), np.empty(0, np.intp), rows, np.zeros(p))
        rest = with_entries(rows, rows.data * ~full[rows.indices]).copy()
        rest.eliminate_zeros()
        return cls(rows[:, np.flatnonzero(full)].toarray(), np.flatnonzero(full), rest, np.zeros(p))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.dense), len(self.base)

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def T(self) -> Any:
        return _Transposed(self)

    @cached_property
    def is_sparse(self) -> BoolArray:
        return self.merged(False, np.ones(len(self.base), dtype=bool))

    @cached_property
    def by_column(self) -> Any:
        return self.sparse.tocsc()

    def merged(self, of_dense: Any, of_sparse: Any) -> Any:
        """An entry for each column along the last axis. `of_sparse` is as wide as the whole, and is overwritten."""
        of_sparse[..., self.at] = of_dense
        return of_sparse

    def __getitem__(self, key: Any) -> Any:
        """``[rows]``, ``[:, j]``, or ``[:, columns]``, which is an array if none of them is sparse."""
        if not isinstance(key, tuple):
            return replace(self, dense=take_rows(self.dense, key), sparse=self.sparse[key])
        columns = np.arange(len(self.base))[key[1]]
        if np.ndim(columns) == 0:
            return self._column(int(columns))
        at = np.flatnonzero(~self.is_sparse[columns])
        dense = self.dense.T[np.searchsorted(self.at, columns[at])].T
        if len(at) == len(columns):
            return dense
        return PartlySparse(dense, at, self.sparse[:, columns], self.base[columns])

    def _column(self, j: int) -> FloatArray:
        if not self.is_sparse[j]:
            return self.dense[:, np.searchsorted(self.at, j)]
        column = np.full(len(self), self.base[j])
        own = slice(*self.by_column.indptr[j : j + 2])
        column[self.by_column.indices[own]] += self.by_column.data[own]
        return column

    def __sub__(self, center: FloatArray) -> Self:
        return replace(self, dense=self.dense - center[self.at], base=self.merged(0, self.base - center))

    def __mul__(self, factors: FloatArray) -> PartlySparse:
        """By a row with a factor for each column, or by a column with one for each row."""
        if factors.ndim == 1:
            rest = with_entries(self.sparse, self.sparse.data * factors[self.sparse.indices])
            return PartlySparse(self.dense * factors[self.at], self.at, rest, self.base * factors)
        x = self.without_base()
        rest = with_entries(x.sparse, x.sparse.data * factors[:, 0].repeat(np.diff(x.sparse.indptr)))
        return replace(x, dense=x.dense * factors, sparse=rest)

    def __matmul__(self, coef: FloatArray) -> FloatArray:
        total = self.sparse @ coef
        total += self.dense @ coef[self.at]
        return total + self.base @ coef if self.base.any() else total

    def __rmatmul__(self, y: FloatArray) -> FloatArray:
        total = self.merged(y @ self.dense, y @ self.sparse)
        return total + np.multiply.outer(y.sum(axis=-1), self.base) if self.base.any() else total

    def min(self, axis: int = 0) -> FloatArray:
        return self.merged(self.dense.min(axis), self.base + self.by_column.min(axis).toarray().ravel())

    def max(self, axis: int = 0) -> FloatArray:
        return self.merged(self.dense.max(axis), self.base + self.by_column.max(axis).toarray().ravel())

    def sum(self, axis: int = 1) -> FloatArray:
        return self.dense.sum(axis) + self.sparse.sum(axis) + self.base.sum()

    def quadratic(self, matrix: FloatArray) -> FloatArray:
        """x'·matrix·x for each row x."""
        x = self.without_base()
        with_dense = matrix[:, x.at] + np.where(x.is_sparse[:, None], matrix[x.at].T, 0)
        total = np.einsum("ij,ij->i", x @ with_dense, x.dense)

        # What is left is the products of a row's sparse entries with each other.
        counts = np.diff(x.sparse.indptr)
        rows = np.arange(len(x)).repeat(counts)
        columns = x.sparse.indices
        entries = x.sparse.data
        for k in range(counts.max(initial=0)):  # each entry with the k-th of its row
            own = np.flatnonzero(counts[rows] > k)
            other = x.sparse.indptr[rows[own]] + k
            products = entries[own] * entries[other] * matrix[columns[other], columns[own]]
            total += np.bincount(rows[own], products, len(x))
        return total

    def toarray(self) -> FloatArray:
        whole = self.sparse.toarray(order="F")
        whole += self.base
        return self.merged(self.dense, whole)

    def without_base(self) -> PartlySparse:
        """The same values, with each column whose base is not zero made dense."""
        if not self.base.any():
            return self
        moved = self.base != 0
        at = np.flatnonzero(moved | ~self.is_sparse)
        rest = with_entries(self.sparse, self.sparse.data * ~moved[self.sparse.indices])
        return PartlySparse(to_array(self[:, at]), at, rest, np.zeros(len(moved)))

    def gram(self, weights: FloatArray) -> Any:
        """X'WX, as a sparse matrix."""
        x = self.without_base()
        p = len(self.base)
        weighted = x * weights[:, None]
        columns = x.sparse.T

        # Every column's products with the dense ones. Those among the dense ones are halved, as they are added twice.
        border = np.empty((p, len(x.at)))
        for j, column in enumerate(weighted.dense.T):  # all at once, scipy would first copy them to row-major order
            border[:, j] = columns @ column
        border[x.at] = x.dense.T @ weighted.dense / 2
        half = sparse.csr_array((border.ravel(), np.tile(x.at, p), len(x.at) * np.arange(p + 1)), shape=(p, p))
        return half + half.T + columns.tocsr() @ weighted.sparse


@dataclass(frozen=True, eq=False)
class _Transposed:
    T: PartlySparse

    __array_ufunc__ = None

    def __len__(self) -> int:
        return self.T.shape[1]

    def __matmul__(self, y: FloatArray) -> FloatArray:
        return (y.T @ self.T).T

    def __mul__(self, factors: FloatArray) -> Any:
        return (self.T * factors[:, None]).T


type Block = FloatArray | PartlySparse


def with_entries(matrix: Any, entries: FloatArray) -> Any:
    """A sparse matrix with other values in the same places."""
    return type(matrix)((entries, matrix.indices, matrix.indptr), shape=matrix.shape)
