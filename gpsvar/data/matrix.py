"""A labelled model matrix that can be rebuilt on new data, and pickled."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import clean, find, snapshot, take
from gpsvar.data.factor import Factor
from gpsvar.data.gaps import complete_rows
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, take_rows
from gpsvar.numerics.linalg import Standardized, constant_columns


@dataclass(frozen=True, eq=False)
class Column:
    """A product of parts, each one numeric column of a factor or a number for each of its levels."""

    name: str
    term: str
    parts: tuple[tuple[Factor, int | FloatArray], ...]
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


def assemble(columns: Sequence[Column], values: Mapping[Factor, Any], n: int) -> FloatArray:
    """The columns side by side, in column-major order."""
    matrix = np.empty((n, len(columns)), order="F")
    for out, column in zip(matrix.T, columns, strict=True):
        parts = [values[f][:, part] if isinstance(part, int) else part[values[f]] for f, part in column.parts]
        out[:] = parts[0] if parts else 1
        for other in parts[1:]:
            out *= other
    return matrix


@dataclass(frozen=True, eq=False)
class Matrix:
    """Model columns, with the rows of the frame from which their transforms learned."""

    values: FloatArray
    columns: tuple[Column, ...]
    frame: pd.DataFrame
    training_rows: IntArray

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def plain(self) -> BoolArray:
        return np.array([column.plain for column in self.columns], dtype=bool)

    @property
    def terms(self) -> dict[str, list[int]]:
        """The positions of each term's columns."""
        positions: dict[str, list[int]] = {}
        for position, column in enumerate(self.columns):
            positions.setdefault(column.term, []).append(position)
        return positions

    @cached_property
    def standardized(self) -> Standardized:
        return Standardized(self.values)

    def select(self, keep: BoolArray) -> Self:
        """Some of the columns."""
        if keep.all():
            return self
        columns = tuple(column for column, kept in zip(self.columns, keep, strict=True) if kept)
        return replace(self, values=self.values.T[keep].T, columns=columns)

    def without_columns(self) -> Self:
        return self.select(np.zeros(len(self.columns), dtype=bool))

    def without(self, names: frozenset[Hashable]) -> Self:
        """Without whatever is computed from these columns of the data."""
        return self.select(np.array([not column.made_of & names for column in self.columns], dtype=bool))

    def beside(self, name: str, values: FloatArray) -> Self:
        """With one more column, which is not from the frame."""
        columns = (*self.columns, Column(name, name, ()))
        return replace(self, values=np.vstack([self.values.T, values]).T, columns=columns)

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

    def transform(self, data: Any) -> FloatArray:
        """The same columns for new data. A row is NaN if it has a gap in a column that had none in the fit."""
        frame = snapshot(data)
        factors = {factor: None for column in self.columns for factor, _ in column.parts}
        new = {name: clean(find(frame, name)) for factor in factors for name in factor.expression.columns}
        needed = {name for factor in factors for name in factor.expression.columns if name not in factor.fills}
        rows = np.flatnonzero(complete_rows((new[name] for name in needed), len(frame)))
        matrix = np.full((len(frame), len(self.columns)), np.nan)
        if rows.size:
            table = {name: take(values, rows) for name, values in new.items()}
            values = {factor: factor.code(table, self._training(factor)) for factor in factors}
            matrix[rows] = assemble(self.columns, values, len(rows))
        return matrix

    def _training(self, factor: Factor) -> dict[Any, Any]:
        # patsy's learned transforms do not pickle, so they learn again, from the very rows of the fit.
        names = () if factor.expression.bare else factor.expression.columns
        return {name: take(clean(self.frame[name]), self.training_rows) for name in names}
