"""Array types, and the blocks of rows in which large matrices are worked through."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type FloatArray = NDArray[Any]  # of float64. numpy's stubs lose the precision in most arithmetic
type IntArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]

BLOCK_ROWS = 8192
NARROW = 4  # columns of a matrix that is worth storing
WIDE = 500  # columns beyond which work on their cross-products takes most of the time

# glibc keeps freed memory for reuse up to the size of the largest array yet freed, at most 32 MB (see mallopt(3)).
# Without this one, which is never touched, each block's temporaries are paged in afresh: a fifth of the time.
np.empty(31 * 2**20, np.uint8)


class RowBlocks(Protocol):
    """A matrix that hands out a block of rows at a time: an array, or something that computes them.

    A block may be a `PartlySparse` matrix, which has the same operators.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> FloatArray: ...


class Computed:
    """A matrix whose blocks come from a function of the rows. The last is kept, so do not change one in place."""

    def __init__(self, rows: int, columns: int, block: Callable[[slice], Any]) -> None:
        self.shape = rows, columns
        self._block = block
        self._last: tuple[slice | None, FloatArray] = None, np.empty(0)

    def __getitem__(self, rows: slice) -> FloatArray:
        if rows != self._last[0]:
            self._last = rows, self._block(rows)
        return self._last[1]


def computed(rows: int, columns: int, block: Callable[[slice], FloatArray]) -> RowBlocks:
    """A matrix that is stored if it is narrow, and else computed again at each pass over its rows."""
    matrix = Computed(rows, columns, block)
    return matrix if columns > NARROW else stored(matrix)


def to_array(x: Any) -> FloatArray:
    """An array as it is, or a sparse or partly sparse matrix filled in."""
    return x if isinstance(x, np.ndarray) else x.toarray()


def stored(x: RowBlocks) -> FloatArray:
    """All the blocks of rows, as one array in column-major order."""
    whole = np.empty(x.shape, order="F")
    for rows in blocks(x.shape[0]):
        whole[rows] = to_array(x[rows])
    return whole


def group_totals(values: Any, groups: IntArray, size: int | np.integer) -> Any:
    """The sum of the rows in each of `size` groups."""
    # A sparse product would first copy a column-major array to row-major order.
    if not sparse.issparse(values) and values.flags.f_contiguous:
        columns = [np.bincount(groups, column, size) for column in np.atleast_2d(values.T)]
        return np.transpose(columns).reshape(size, *values.shape[1:])
    n = len(groups)
    return sparse.csc_array((np.ones(n), groups, np.arange(n + 1)), shape=(size, n)) @ values


def blocks(n: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    """Slices that cover n rows, each small enough for its temporaries to stay in cache."""
    return (slice(start, min(start + size, n)) for start in range(0, n, size))


def take_rows(x: Any, rows: IntArray | BoolArray | slice) -> Any:
    """Rows of a matrix, kept in column-major order."""
    if isinstance(rows, slice) or not isinstance(x, np.ndarray):
        return x[rows]
    return np.take(x.T, np.flatnonzero(rows) if rows.dtype == bool else rows, axis=1).T


def over(top: FloatArray, bottom: FloatArray) -> FloatArray:
    """A ratio that is zero where there is nothing to divide by."""
    return np.divide(top, bottom, out=np.zeros(top.shape), where=bottom > 0)
