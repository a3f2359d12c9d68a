"""What is done alike to an array and to a `PartlySparse` matrix, where no operator serves."""

from dataclasses import replace
from typing import Any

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
    to_array,
)
from gpsvar.numerics.partly_sparse import FILLED, Block, PartlySparse, with_entries

# From this many columns, a GPS model takes shortcuts in its robust errors, its choice of variance and its rebalancing.
# Such a matrix may be sparse, and the full methods would fill it in. They are taken however it is stored.
WIDE_MODEL = 100


def is_sparse(x: Block) -> BoolArray:
    """Which columns are stored sparse."""
    return x.is_sparse if isinstance(x, PartlySparse) else np.zeros(x.shape[1], dtype=bool)


def departures(x: Block) -> IntArray:
    """For each column, in how many rows it differs from its median."""
    x = about_medians(x)
    if isinstance(x, PartlySparse):
        return x.merged(departures(x.dense), _entry_counts(x))
    return np.array([np.count_nonzero(column != np.median(column)) for column in x.T], dtype=np.intp)


def _entry_counts(x: PartlySparse) -> IntArray:
    return np.bincount(x.sparse.indices[x.sparse.data != 0], minlength=x.shape[1])


def about_medians(x: Block) -> Block:
    """The same values, stored so that each sparse column's base is its median. In a subgroup it may not have been."""
    if not isinstance(x, PartlySparse):
        return x
    half_filled = x.is_sparse & (2 * _entry_counts(x) >= len(x))
    if not half_filled.any():
        return x
    at = np.flatnonzero(half_filled | ~x.is_sparse)
    rest = with_entries(x.sparse, x.sparse.data * ~half_filled[x.sparse.indices])
    return PartlySparse(to_array(x[:, at]), at, rest, x.base * ~half_filled)


def all_sparse(x: Block) -> PartlySparse:
    """The same values, with each column stored as its departures from its median."""
    x = as_partly_sparse(about_medians(x))
    medians = np.median(x.dense, axis=0)
    moved = sparse.csr_array(x.dense - medians) @ sparse.eye_array(x.shape[1], format="csr")[x.at]
    return replace(PartlySparse.of(x.sparse + moved), base=x.merged(medians, x.base.copy()))


def rare_columns(x: Block) -> BoolArray:
    """In a wide model, the columns that hold one value in nearly all rows, such as a large factor's levels."""
    n, width = x.shape
    if width < WIDE_MODEL:
        return np.zeros(width, dtype=bool)
    return departures(x) <= FILLED * n


def rare_as_sparse(x: Block) -> Block:
    """The same values, with the `rare_columns` sparse and no others. So the values alone decide the storage."""
    rare = rare_columns(x)
    if not rare.any():
        return to_array(x)
    x = about_medians(x)
    if np.array_equal(rare, is_sparse(x)):
        return x
    both = side_by_side(to_array(take_columns(x, ~rare)), all_sparse(take_columns(x, rare)))
    order = np.concatenate([np.flatnonzero(~rare), np.flatnonzero(rare)])
    return take_columns(both, np.argsort(order))


def origins(x: Block, center: FloatArray) -> FloatArray:
    """A `center` for each column, but for a sparse one its base: any other would fill it."""
    return np.where(x.is_sparse, x.base, center) if isinstance(x, PartlySparse) else center


def take_columns(x: Block, columns: IntArray | BoolArray | list[int]) -> Block:
    """Columns of a matrix, kept in column-major order."""
    return x[:, columns] if isinstance(x, PartlySparse) else x.T[columns].T


def side_by_side(*parts: Block) -> Any:
    """One matrix from some others, and from single columns."""
    if not any(isinstance(part, PartlySparse) for part in parts):
        return np.vstack([part.T for part in parts]).T
    matrices = list(map(as_partly_sparse, parts))
    starts = np.cumsum([0, *(part.shape[1] for part in matrices)])
    return PartlySparse(
        side_by_side(*(part.dense for part in matrices)),
        np.concatenate([start + part.at for start, part in zip(starts, matrices, strict=False)]),
        sparse.hstack([part.sparse for part in matrices], format="csr"),
        np.concatenate([part.base for part in matrices]),
    )


def as_partly_sparse(x: Block) -> PartlySparse:
    """The same values as a `PartlySparse` matrix, even if none of its columns is sparse."""
    if isinstance(x, PartlySparse):
        return x
    x = x[:, None] if x.ndim == 1 else x
    return PartlySparse(x, np.arange(x.shape[1]), sparse.csr_array(x.shape), np.zeros(x.shape[1]))


def with_gaps(x: Block, present: BoolArray) -> Block:
    """The rows of x in the places that are `present`, and between them rows with NaN."""
    if present.all():
        return x
    if not isinstance(x, PartlySparse):
        whole = np.full((len(present), x.shape[1]), np.nan)
        whole[present] = x
        return whole

    shape = len(present), x.shape[1]
    starts = x.sparse.indptr[np.r_[0, present.cumsum()]]
    spaced = sparse.csr_array((x.sparse.data, x.sparse.indices, starts), shape)
    # A NaN in one sparse column is enough to spoil the row.
    gaps = np.flatnonzero(~present)
    column = np.full(len(gaps), x.is_sparse.argmax())
    marks = sparse.csr_array((np.full(len(gaps), np.nan), (gaps, column)), shape)
    return replace(x, dense=to_array(with_gaps(x.dense, present)), sparse=spaced + marks)


def squares(x: Block, weights: FloatArray) -> FloatArray:
    """Each column's weighted sum of squares."""
    if not isinstance(x, PartlySparse):
        return weights @ x**2
    entries = x.sparse.data * (x.sparse.data + 2 * x.base[x.sparse.indices])
    return x.merged(weights @ x.dense**2, weights @ with_entries(x.sparse, entries) + weights.sum() * x.base**2)


def sparse_product(left: Any, x: Block) -> FloatArray:
    """left @ x, for a sparse matrix on the left."""
    if not isinstance(x, PartlySparse):
        return left @ x
    return x.merged(left @ x.dense, (left @ x.sparse).toarray() + np.outer(left.sum(axis=1), x.base))


def lone_columns(x: PartlySparse, groups: IntArray | None) -> BoolArray:
    """The sparse columns that depart from their base in one group of rows alone, or with no groups in one row."""
    pattern = abs(x.sparse) if groups is None else group_totals(abs(x.sparse), groups, groups.max() + 1)
    return np.diff(pattern.tocsc().indptr) == 1


def rows_beyond(x: Block, low: FloatArray, high: FloatArray) -> BoolArray:
    """The rows in which some column lies outside its limits."""
    if not isinstance(x, PartlySparse):
        return np.logical_or.reduce((x < low) | (x > high), axis=1)

    # Count the columns that are outside at their base, and correct that for each entry.
    at_base = (x.base < low) | (x.base > high)
    columns = x.sparse.indices
    values = x.base[columns] + x.sparse.data
    change = 1.0 * ((values < low[columns]) | (values > high[columns])) - at_base[columns]
    count = at_base[x.is_sparse].sum() + with_entries(x.sparse, change).sum(axis=1)
    return (count > 0) | rows_beyond(x.dense, low[x.at], high[x.at])


def is_partly_sparse(x: RowBlocks) -> bool:
    """Whether its blocks of rows are `PartlySparse`."""
    return isinstance(x[0:1], PartlySparse)


def blocks_of(x: RowBlocks) -> list[slice]:
    """Its rows, for sums of cross-products. A sparse one costs as much to lay out for few rows as for many."""
    n = x.shape[0]
    return list(blocks(n, 8 * BLOCK_ROWS if n > BLOCK_ROWS and is_partly_sparse(x) else BLOCK_ROWS))


def at_hand(x: RowBlocks) -> RowBlocks:
    """For several passes: the matrix stored, if it is small and dense, and else as it is."""
    if isinstance(x, np.ndarray):
        return np.asfortranarray(x)
    return x if x.shape[0] * x.shape[1] > 2**22 or is_partly_sparse(x) else stored(x)


class GroupTotals:
    """The sums of the rows in each of `size` groups, over blocks that come one at a time."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._dense = np.empty(0)  # the totals of the dense columns, once their number is known
        self._sparse: list[Any] = []  # the sparse part of each block, which is summed at the end
        self._groups: list[IntArray] = []  # of those blocks' rows

    def add(self, block: Block, present: IntArray, codes: IntArray) -> None:
        """`codes` are the rows' places among the groups that are `present`."""
        if isinstance(block, PartlySparse):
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
