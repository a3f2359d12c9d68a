"""A labelled model matrix that can be rebuilt on new data, and pickled."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import clean, find, snapshot, take
from gpsvar.data.factor import Factor
from gpsvar.data.gaps import complete_rows
from gpsvar.data.limits import check_dense
from gpsvar.data.model_columns import Assembler, Column
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, take_rows, to_array
from gpsvar.numerics.matrices import all_sparse, is_sparse, origins, side_by_side, take_columns, with_gaps
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.numerics.standardized import Standardized, constant_columns


@dataclass(frozen=True, eq=False)
class Matrix:
    """Model columns, with the rows of the frame from which their transforms learned."""

    values: Block
    columns: tuple[Column, ...]
    frame: pd.DataFrame
    training_rows: IntArray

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
        keep[[] if kept is None else kept] = True
        return self.as_dense(keep)

    def as_dense(self, keep: BoolArray) -> Self:
        """Some of the columns, as a plain array."""
        if isinstance(self.values, PartlySparse) and np.array_equal(keep, ~self.values.is_sparse):  # share the memory
            return replace(self, values=self.values.dense, columns=tuple(self.columns[j] for j in self.values.at))
        part = self.select(keep)
        return replace(part, values=to_array(part.values))

    def as_sparse(self, keep: BoolArray) -> Self:
        """Some of the columns, each as its departures from its commonest value."""
        part = self.select(keep)
        return replace(part, values=all_sparse(part.values))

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
        factors = {factor: None for column in self.columns for factor, _ in column.parts}
        new = {name: clean(find(frame, name)) for factor in factors for name in factor.expression.columns}
        needed = {name for factor in factors for name in factor.expression.columns if name not in factor.fills}
        complete = complete_rows((new[name] for name in needed), len(frame))
        rows = np.flatnonzero(complete)
        table = {name: take(values, rows) for name, values in new.items()}
        values = {
            factor: factor.code(table, self._training(factor)) if rows.size else factor.none for factor in factors
        }
        bases = origins(self.values, np.full(len(self.columns), np.nan))
        return with_gaps(Assembler(values, len(rows)).matrix(self.columns, bases), complete)

    def _training(self, factor: Factor) -> dict[Any, Any]:
        # patsy's learned transforms do not pickle, so they learn again, from the very rows of the fit.
        names = () if factor.expression.bare else factor.expression.columns
        return {name: take(clean(self.frame[name]), self.training_rows) for name in names}
