"""The columns of a model, from the values of their factors: dense, or sparse where many are mostly one value."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from gpsvar.data.factor import Factor
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.partly_sparse import FILLED, Block, PartlySparse

FEWEST_SPARSE = 100  # columns. With fewer that could be sparse, none is
SCATTERED = np.arange(255) * (5**0.5 - 1) / 2 % 1  # places among the rows that follow no period

# A factor with the position of a numeric column or of a level's dummy; or with a contrast's number for each level.
type Analysis = tuple[Factor, int | FloatArray]


@dataclass(frozen=True, eq=False)
class Column:
    """A product of parts."""

    name: str
    term: str
    parts: tuple[Analysis, ...]
    plain: bool = False  # a bare numeric column with more than two values, which may get a square or a log
    complement: str | None = None  # the name of 1 minus this, if it stands for a factor of two levels

    @property
    def made_of(self) -> set[Hashable]:
        """The columns of the data from which it is computed."""
        return {name for factor, _ in self.parts for name in factor.expression.columns}

    @property
    def filled_from(self) -> frozenset[Hashable]:
        """The columns of the data in whose gaps it has a stand-in, and no true value."""
        return frozenset(name for factor, part in self.parts if not factor.marks_gaps(part) for name in factor.fills)

    @property
    def marks_gaps(self) -> bool:
        return any(factor.marks_gaps(part) for factor, part in self.parts)


class Assembler:
    """Makes columns from each factor's `values` on n rows: a matrix of numbers, or positions among its levels."""

    def __init__(self, values: Mapping[Factor, Any], n: int) -> None:
        self._values, self._n = values, n
        self._members: dict[Factor, list[IntArray]] = {}

    def bases(self, columns: Sequence[Column]) -> FloatArray:
        """For each column that is to be sparse, the value in most of its rows; and NaN for the others."""
        bases = np.array([self._base(column) for column in columns] if len(columns) >= FEWEST_SPARSE else [])
        return bases if np.isfinite(bases).sum() >= FEWEST_SPARSE else np.full(len(columns), np.nan)

    def matrix(self, columns: Sequence[Column], bases: FloatArray) -> Block:
        """The columns side by side. The dense ones are in column-major order."""
        at = np.flatnonzero(np.isnan(bases))
        dense = np.empty((self._n, len(at)), order="F")
        for out, j in zip(dense.T, at.tolist(), strict=True):
            out[:] = self._product(columns[j].parts)
        if len(at) == len(columns):
            return dense
        rows, entries = zip(*map(self._departures, columns, bases, strict=True), strict=True)
        starts = np.cumsum([0, *map(len, rows)])
        layout = np.concatenate(entries), np.concatenate(rows, dtype=np.int32), starts.astype(np.int32)
        return PartlySparse(
            dense, at, sparse.csc_array(layout, shape=(self._n, len(columns))).tocsr(), np.nan_to_num(bases)
        )

    def _product(self, parts: Sequence[Analysis], rows: IntArray | slice = slice(None)) -> Any:
        product: Any = 1.0
        for k, (factor, part) in enumerate(parts):
            own = self._values[factor][rows]
            own = own[:, part] if factor.levels is None else own == part if isinstance(part, int) else part[own]
            product = np.multiply(product, own, dtype=float) if k else own
        return product

    def _base(self, column: Column) -> float:
        if self._level_rows(column) is not None:
            return 0.0
        if not column.parts:
            return np.nan
        some = np.sort(self._product(column.parts, (SCATTERED * self._n).astype(np.intp)))
        base = float(some[len(some) // 2])
        if np.mean(some == base) < 0.6:  # which spares a pass over the rows
            return np.nan
        departures = np.count_nonzero(self._product(column.parts) != base)
        return base if departures <= FILLED * self._n and (departures or not base) else np.nan  # the constant is dense

    def _level_rows(self, column: Column) -> IntArray | None:
        """If the column is zero outside one level of a large factor, that level's rows."""
        for factor, part in column.parts:
            if factor.levels is not None and factor.width >= FEWEST_SPARSE and isinstance(part, int):
                if factor not in self._members:
                    codes = self._values[factor]
                    ends = np.bincount(codes, minlength=factor.width).cumsum()
                    self._members[factor] = np.split(np.argsort(codes, kind="stable"), ends[:-1])
                return self._members[factor][part]
        return None

    def _departures(self, column: Column, base: float) -> tuple[IntArray, FloatArray]:
        if np.isnan(base):
            return np.empty(0, np.intp), np.empty(0)
        rows = self._level_rows(column)
        values = self._product(column.parts, slice(None) if rows is None else rows)
        own = np.flatnonzero(values != base)
        return own if rows is None else rows[own], values[own] - base
