"""A labelled model matrix, which can be rebuilt on new data and pickled.

Each column knows the factors that it is a product of. Where many columns are mostly one value, as a large factor's
dummies are, those are stored sparse.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from gpsvar.data.columns import Table, clean, find, snapshot, take
from gpsvar.data.formula.factor import Factor
from gpsvar.data.formula.history import Histories
from gpsvar.data.formula.limits import check_dense
from gpsvar.data.gaps import complete_rows
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, take_rows, to_array
from gpsvar.numerics.linalg import gram, independent_columns
from gpsvar.numerics.matrices import is_sparse, origins, side_by_side, take_columns, with_gaps
from gpsvar.numerics.partly_sparse import FILLED, Block, PartlySparse
from gpsvar.numerics.standardized import Standardized, constant_columns

FEWEST_SPARSE = 100  # columns. With fewer that could be sparse, none is
SCATTERED = np.arange(255) * (5**0.5 - 1) / 2 % 1  # places among the rows that follow no period

# A factor with the position of a numeric column or of a level's dummy; or with a contrast's number for each level.
type ColumnPart = tuple[Factor, int | FloatArray]


@dataclass(frozen=True, eq=False)
class Column:
    """A product of parts."""

    name: str
    term: str
    parts: tuple[ColumnPart, ...]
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

    @property
    def is_added(self) -> bool:
        """Whether it is a flag that the caller did not write."""
        return self.marks_gaps or any(factor.is_added for factor, _ in self.parts)

    @property
    def current(self) -> set[Hashable]:
        """The columns of the data whose values in a row's own period it uses."""
        return {name for factor, _ in self.parts for name in factor.expression.current}


@dataclass(frozen=True, eq=False)
class Matrix:
    """Model columns, with the rows of the frame from which their transforms learned."""

    values: Block
    columns: tuple[Column, ...]
    frame: pd.DataFrame
    training_rows: IntArray
    histories: Histories | None = None  # of those rows, in long data

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def plain(self) -> BoolArray:
        return np.array([column.plain for column in self.columns], dtype=bool)

    @cached_property
    def terms(self) -> dict[str, list[int]]:
        """The positions of each term's columns."""
        positions: dict[str, list[int]] = {}
        for position, column in enumerate(self.columns):
            positions.setdefault(column.term, []).append(position)
        return positions

    @cached_property
    def standardized(self) -> Standardized:
        return Standardized(self.values)

    def dense(self, use: str) -> FloatArray:
        """The values as a plain array, for a `use` that can take nothing else."""
        if not isinstance(self.values, np.ndarray):
            check_dense(use, *self.values.shape)
        return to_array(self.values)

    def narrow(self, kept: IntArray | None = None) -> Self:
        """The dense columns, and any sparse ones that are to be `kept` and made dense."""
        keep = ~is_sparse(self.values)
        if kept is not None:
            keep[kept] = True
        return self.as_dense(keep)

    def as_dense(self, keep: BoolArray) -> Self:
        """Some of the columns, as a plain array."""
        if isinstance(self.values, PartlySparse) and np.array_equal(keep, ~self.values.is_sparse):  # share the memory
            return replace(self, values=self.values.dense, columns=tuple(self.columns[j] for j in self.values.at))
        part = self.select(keep)
        return replace(part, values=to_array(part.values))

    def select(self, keep: BoolArray) -> Self:
        """Some of the columns."""
        if keep.all():
            return self
        columns = tuple(column for column, kept in zip(self.columns, keep, strict=True) if kept)
        return replace(self, values=take_columns(self.values, keep), columns=columns)

    def without_columns(self) -> Self:
        return self.select(np.zeros(len(self.columns), dtype=bool))

    def without(self, names: frozenset[Hashable]) -> Self:
        """Without whatever is computed from these columns of the data."""
        return self.select(np.array([not column.made_of & names for column in self.columns], dtype=bool))

    def beside(self, name: str, values: FloatArray) -> Self:
        """With one more column, which is not from the frame."""
        columns = (*self.columns, Column(name, name, ()))
        return replace(self, values=side_by_side(self.values, values), columns=columns)

    def varying(self) -> Self:
        """Without the constant columns."""
        return self.select(~constant_columns(self.values))

    def take(self, keep: BoolArray) -> Self:
        """Some of the rows, without the columns that are constant on them."""
        return self if keep.all() else replace(self, values=take_rows(self.values, keep)).varying()

    def estimable_on(self, keep: BoolArray) -> Self:
        """Some of the rows, without each column that the earlier ones then determine."""
        part = replace(self, values=take_rows(self.values, keep))
        return part.select(independent_columns(gram(part.standardized, np.ones(len(part.values)))))

    def recorded(self, rows: IntArray) -> list[tuple[list[int], BoolArray]]:
        """Each set of columns with the same gaps, and which of some rows of the frame have true values of them."""
        groups: dict[frozenset[Hashable], list[int]] = {}
        for position, column in enumerate(self.columns):
            if column.filled_from:
                groups.setdefault(column.filled_from, []).append(position)
        return [
            (positions, complete_rows((clean(self.frame[name])[rows] for name in names), len(rows)))
            for names, positions in groups.items()
        ]

    def transform(self, data: Any) -> Any:
        """The same columns for new data. A row is NaN if it has a gap in a column that had none in the fit."""
        frame = snapshot(data)
        factors = dict.fromkeys(factor for column in self.columns for factor, _ in column.parts)
        expressions = [factor.expression for factor in factors]
        if self.histories is not None and any(map(self.histories.is_needed_by, expressions)):
            histories = self.histories.of_new(frame)
            new = histories.table(expressions)
            complete = ~np.any([np.zeros(len(frame), dtype=bool), *histories.unfilled_gaps(expressions).values()], 0)
        else:
            new = {name: clean(find(frame, name)) for expression in expressions for name in expression.columns}
            needed = {name for factor in factors for name in factor.expression.columns if name not in factor.fills}
            complete = complete_rows((new[name] for name in needed), len(frame))
        rows = np.flatnonzero(complete)
        table = {name: take(values, rows) for name, values in new.items()}

        if rows.size:
            values = {factor: factor.code(table, self._training(factor)) for factor in factors}
        else:
            values = {factor: factor.no_rows for factor in factors}
        bases = origins(self.values, np.full(len(self.columns), np.nan))  # stored as in the fit
        return with_gaps(Assembler(values, len(rows)).matrix(self.columns, bases), complete)

    def with_changes(self, histories: Histories, changed: Table) -> Block:
        """The values on the rows of `histories`, had each row alone had these `changed` columns of the data."""
        moves = np.array([bool(column.current & set(changed)) for column in self.columns], dtype=bool)
        if not moves.any():
            return self.values
        stays_dense = isinstance(self.values, np.ndarray)
        columns = self.select(moves).columns if stays_dense else self.columns
        factors = dict.fromkeys(factor for column in columns for factor, _ in column.parts)
        table = histories.table((factor.expression for factor in factors), changed)
        assembler = Assembler(
            {factor: factor.code(table, self._training(factor)) for factor in factors}, len(self.values)
        )
        if not stays_dense:
            return assembler.matrix(columns, origins(self.values, np.full(len(columns), np.nan)))

        values = np.array(self.values, order="F")
        values[:, moves] = assembler.matrix(columns, np.full(len(columns), np.nan))
        return values

    def _training(self, factor: Factor) -> dict[Any, Any]:
        # patsy's learned transforms do not pickle, so they learn again, from the very rows of the fit.
        if self.histories is not None:
            return self.histories.table([factor.expression])
        names = () if factor.expression.bare else factor.expression.columns
        return {name: take(clean(self.frame[name]), self.training_rows) for name in names}


class Assembler:
    """Makes columns from each factor's `values` on n rows: a matrix of numbers, or positions among its levels."""

    def __init__(self, values: Mapping[Factor, Any], n: int) -> None:
        self._values = values
        self._n = n
        self._members: dict[Factor, list[IntArray]] = {}  # the rows at each level of a large factor

    def bases(self, columns: Sequence[Column]) -> FloatArray:
        """For each column that is to be sparse, the value in most of its rows; and NaN for the others."""
        if len(columns) >= FEWEST_SPARSE:
            bases = np.array([self._base(column) for column in columns])
            if np.isfinite(bases).sum() >= FEWEST_SPARSE:
                return bases
        return np.full(len(columns), np.nan)

    def matrix(self, columns: Sequence[Column], bases: FloatArray) -> Block:
        """The columns side by side. The dense ones are in column-major order."""
        at = np.flatnonzero(np.isnan(bases))
        dense = np.empty((self._n, len(at)), order="F")
        for out, j in zip(dense.T, at.tolist(), strict=True):
            out[:] = self._product(columns[j].parts)
        if len(at) == len(columns):
            return dense

        departures = [self._departures(column, base) for column, base in zip(columns, bases, strict=True)]
        rows, entries = zip(*departures, strict=True)
        starts = np.cumsum([0, *map(len, rows)])
        layout = np.concatenate(entries), np.concatenate(rows, dtype=np.int32), starts.astype(np.int32)
        by_column = sparse.csc_array(layout, shape=(self._n, len(columns)))
        return PartlySparse(dense, at, by_column.tocsr(), np.nan_to_num(bases))

    def _product(self, parts: Sequence[ColumnPart], rows: IntArray | slice = slice(None)) -> Any:
        """A column's values. The intercept has no parts, and is 1."""
        if not parts:
            return 1.0
        product = self._part_values(parts[0], rows)
        for part in parts[1:]:
            product = np.multiply(product, self._part_values(part, rows), dtype=float)
        return product

    def _part_values(self, part: ColumnPart, rows: IntArray | slice) -> Any:
        factor, which = part
        values = self._values[factor][rows]
        if factor.levels is None:  # one of its numeric columns
            return values[:, which]
        if isinstance(which, int):  # one level's dummy
            return values == which
        return which[values]  # a contrast

    def _base(self, column: Column) -> float:
        """The value in nearly all of a column's rows, or NaN if there is none."""
        if self._level_rows(column) is not None:
            return 0.0
        if not column.parts:
            return np.nan
        some = np.sort(self._product(column.parts, (SCATTERED * self._n).astype(np.intp)))
        base = float(some[len(some) // 2])
        if np.mean(some == base) < 0.6:  # which spares a pass over the rows
            return np.nan
        departures = np.count_nonzero(self._product(column.parts) != base)
        is_intercept = departures == 0 and base != 0
        return base if departures <= FILLED * self._n and not is_intercept else np.nan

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
        """The rows in which a sparse column differs from its base, and by how much."""
        if np.isnan(base):
            return np.empty(0, np.intp), np.empty(0)
        rows = self._level_rows(column)
        values = self._product(column.parts, slice(None) if rows is None else rows)
        differ = np.flatnonzero(values != base)
        return (differ if rows is None else rows[differ]), values[differ] - base
