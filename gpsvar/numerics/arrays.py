"""Array types, and the blocks of rows in which large matrices are worked through."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[Any]  # of float64. numpy's stubs lose the precision in most arithmetic
IntArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]

BLOCK_ROWS = 8192


class RowBlocks(Protocol):
    """A matrix that hands out a block of rows at a time: an array, or something that computes them."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> FloatArray: ...


def blocks(n: int) -> Iterator[slice]:
    """Slices that cover n rows, each small enough for its temporaries to stay in cache."""
    return (slice(start, min(start + BLOCK_ROWS, n)) for start in range(0, n, BLOCK_ROWS))


def take_rows(x: FloatArray, rows: IntArray | BoolArray) -> FloatArray:
    """Rows of a matrix, kept in column-major order."""
    return np.take(x.T, np.flatnonzero(rows) if rows.dtype == bool else rows, axis=1).T
