"""A matrix with a few dense columns and many sparse ones, such as a large factor's dummies or thousands of flags.

It has the operators of an array, so most code takes either. The functions below take either too.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from gpsvar.numerics.arrays import (
    BLOCK_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowBlocks,
    blocks,
    group_totals,
    stored,
    take_rows,
    to_array,
)

FILLED = 0.1  # the largest share of its rows in which a sparse column departs from its base


@dataclass(frozen=True, eq=False)
class Mixed:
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
        rows, (n, p) = sparse.csr_array(matrix), matrix.shape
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
        if np.ndim(columns := np.arange(len(self.base))[key[1]]) == 0:
            return self._column(int(columns))
        at = np.flatnonzero(~self.is_sparse[columns])
        dense = self.dense.T[np.searchsorted(self.at, columns[at])].T
        return dense if len(at) == len(columns) else Mixed(dense, at, self.sparse[:, columns], self.base[columns])

    def _column(self, j: int) -> FloatArray:
        if not self.is_sparse[j]:
            return self.dense[:, np.searchsorted(self.at, j)]
        column, own = np.full(len(self), self.base[j]), slice(*self.by_column.indptr[j : j + 2])
        column[self.by_column.indices[own]] += self.by_column.data[own]
        return column

    def __sub__(self, center: FloatArray) -> Self:
        return replace(self, dense=self.dense - center[self.at], base=self.merged(0, self.base - center))

    def __mul__(self, factors: FloatArray) -> "Mixed":
        """By a row with a factor for each column, or by a column with one for each row."""
        if factors.ndim == 1:
            rest = with_entries(self.sparse, self.sparse.data * factors[self.sparse.indices])
            return Mixed(self.dense * factors[self.at], self.at, rest, self.base * factors)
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
        total, counts = np.einsum("ij,ij->i", x @ with_dense, x.dense), np.diff(x.sparse.indptr)
        rows, columns, entries = np.arange(len(x)).repeat(counts), x.sparse.indices, x.sparse.data
        for k in range(counts.max(initial=0)):  # each entry with the k-th of its row
            own = np.flatnonzero(counts[rows] > k)
            other = x.sparse.indptr[rows[own]] + k
            total += np.bincount(
                rows[own], entries[own] * entries[other] * matrix[columns[other], columns[own]], len(x)
            )
        return total

    def toarray(self) -> FloatArray:
        whole = self.sparse.toarray(order="F")
        whole += self.base
        return self.merged(self.dense, whole)

    def without_base(self) -> "Mixed":
        """The same values, with each column whose base is not zero made dense."""
        if not self.base.any():
            return self
        moved = self.base != 0
        at = np.flatnonzero(moved | ~self.is_sparse)
        rest = with_entries(self.sparse, self.sparse.data * ~moved[self.sparse.indices])
        return Mixed(to_array(self[:, at]), at, rest, np.zeros(len(moved)))

    def gram(self, weights: FloatArray) -> Any:
        """X'WX, as a sparse matrix."""
        x, p = self.without_base(), len(self.base)
        weighted = x * weights[:, None]
        border = x.sparse.T @ weighted.dense
        border[x.at] = x.dense.T @ weighted.dense / 2
        half = sparse.csr_array((border.ravel(), np.tile(x.at, p), len(x.at) * np.arange(p + 1)), shape=(p, p))
        return half + half.T + x.sparse.T.tocsr() @ weighted.sparse


@dataclass(frozen=True, eq=False)
class _Transposed:
    T: Mixed

    __array_ufunc__ = None

    def __len__(self) -> int:
        return self.T.shape[1]

    def __matmul__(self, y: FloatArray) -> FloatArray:
        return (y.T @ self.T).T

    def __mul__(self, factors: FloatArray) -> Any:
        return (self.T * factors[:, None]).T


Block = FloatArray | Mixed


def with_entries(matrix: Any, entries: FloatArray) -> Any:
    """A sparse matrix with other values in the same places."""
    return type(matrix)((entries, matrix.indices, matrix.indptr), shape=matrix.shape)


def is_sparse(x: Block) -> BoolArray:
    """Which columns are."""
    return x.is_sparse if isinstance(x, Mixed) else np.zeros(x.shape[1], dtype=bool)


def origins(x: Block, center: FloatArray) -> FloatArray:
    """A `center` for each column, but for a sparse one its base: any other would fill it."""
    return np.where(x.is_sparse, x.base, center) if isinstance(x, Mixed) else center


def take_columns(x: Block, columns: IntArray | BoolArray | list[int]) -> Block:
    """Columns of a matrix, kept in column-major order."""
    return x[:, columns] if isinstance(x, Mixed) else x.T[columns].T


def side_by_side(*parts: Block) -> Any:
    """One matrix from some others, and from single columns."""
    if not any(isinstance(part, Mixed) for part in parts):
        return np.vstack([part.T for part in parts]).T
    mixed = list(map(as_mixed, parts))
    starts = np.cumsum([0, *(part.shape[1] for part in mixed)])
    return Mixed(
        side_by_side(*(part.dense for part in mixed)),
        np.concatenate([start + part.at for start, part in zip(starts, mixed, strict=False)]),
        sparse.hstack([part.sparse for part in mixed], format="csr"),
        np.concatenate([part.base for part in mixed]),
    )


def as_mixed(x: Block) -> Mixed:
    if isinstance(x, Mixed):
        return x
    x = x[:, None] if x.ndim == 1 else x
    return Mixed(x, np.arange(x.shape[1]), sparse.csr_array(x.shape), np.zeros(x.shape[1]))


def with_gaps(x: Block, present: BoolArray) -> Block:
    """The rows of x in the places that are `present`, and between them rows with NaN."""
    if present.all():
        return x
    if not isinstance(x, Mixed):
        whole = np.full((len(present), x.shape[1]), np.nan)
        whole[present] = x
        return whole
    shape, gaps = (len(present), x.shape[1]), np.flatnonzero(~present)
    starts = x.sparse.indptr[np.r_[0, present.cumsum()]]
    marks = sparse.csr_array((np.full(len(gaps), np.nan), (gaps, np.full(len(gaps), x.is_sparse.argmax()))), shape)
    rest = sparse.csr_array((x.sparse.data, x.sparse.indices, starts), shape) + marks
    return replace(x, dense=to_array(with_gaps(x.dense, present)), sparse=rest)


def squares(x: Block, weights: FloatArray) -> FloatArray:
    """Each column's weighted sum of squares."""
    if not isinstance(x, Mixed):
        return weights @ x**2
    entries = x.sparse.data * (x.sparse.data + 2 * x.base[x.sparse.indices])
    return x.merged(weights @ x.dense**2, weights @ with_entries(x.sparse, entries) + weights.sum() * x.base**2)


def sparse_product(left: Any, x: Block) -> FloatArray:
    """left @ x, for a sparse matrix on the left."""
    if not isinstance(x, Mixed):
        return left @ x
    return x.merged(left @ x.dense, (left @ x.sparse).toarray() + np.outer(left.sum(axis=1), x.base))


def lone_columns(x: Mixed, groups: IntArray | None) -> BoolArray:
    """The sparse columns that depart from their base in one group of rows alone, or with no groups in one row."""
    pattern = abs(x.sparse) if groups is None else group_totals(abs(x.sparse), groups, groups.max() + 1)
    return np.diff(pattern.tocsc().indptr) == 1


def rows_beyond(x: Block, low: FloatArray, high: FloatArray) -> BoolArray:
    """The rows in which some column lies outside its limits."""
    if not isinstance(x, Mixed):
        return np.logical_or.reduce((x < low) | (x > high), axis=1)
    at_base, columns = (x.base < low) | (x.base > high), x.sparse.indices
    values = x.base[columns] + x.sparse.data
    change = 1.0 * ((values < low[columns]) | (values > high[columns])) - at_base[columns]
    count = at_base[x.is_sparse].sum() + with_entries(x.sparse, change).sum(axis=1)
    return (count > 0) | rows_beyond(x.dense, low[x.at], high[x.at])


def is_mixed(x: RowBlocks) -> bool:
    return isinstance(x[0:1], Mixed)


def blocks_of(x: RowBlocks) -> list[slice]:
    """Its rows, for sums of cross-products. A sparse one costs as much to lay out for few rows as for many."""
    n = x.shape[0]
    return list(blocks(n, 8 * BLOCK_ROWS if n > BLOCK_ROWS and is_mixed(x) else BLOCK_ROWS))


def at_hand(x: RowBlocks) -> RowBlocks:
    """For several passes: the matrix stored, if it is small and dense, and else as it is."""
    if isinstance(x, np.ndarray):
        return np.asfortranarray(x)
    return x if x.shape[0] * x.shape[1] > 2**22 or is_mixed(x) else stored(x)


class GroupTotals:
    """The sums of the rows in each of `size` groups, over blocks that come one at a time."""

    def __init__(self, size: int) -> None:
        self._size, self._dense, self._sparse, self._groups = size, np.empty(0), list[Any](), list[IntArray]()

    def add(self, block: Block, present: IntArray, codes: IntArray) -> None:
        """`codes` are the rows' places among the groups that are `present`."""
        if isinstance(block, Mixed):
            self._last = block = block.without_base()
            self._sparse.append(block.sparse)
            self._groups.append(present[codes])
            block = block.dense
        if self._dense.ndim == 1:
            self._dense = np.zeros((self._size, block.shape[1]))
        self._dense[present] += group_totals(block, codes, len(present))

    def matrix(self) -> Any:
        if not self._sparse:
            return self._dense
        rest = group_totals(sparse.vstack(self._sparse, format="csr"), np.concatenate(self._groups), self._size)
        return replace(self._last, dense=self._dense, sparse=rest.tocsr())
