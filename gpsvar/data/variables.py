"""The data's own variables behind some terms: age, and not the columns of its spline."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from gpsvar.data.columns import as_binary, categorize
from gpsvar.data.errors import InputError
from gpsvar.data.formula.expression import Expression, columns_of, expressions_of, subject
from gpsvar.data.formula.factor import Factor, read_factor
from gpsvar.data.formula.matrix import FEWEST_SPARSE, Column, Matrix
from gpsvar.data.formula.parsing import quote
from gpsvar.data.gaps import complete_rows
from gpsvar.data.later_columns import check_complete_histories, cleaned_columns, parse_terms
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, to_array
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.moments import more_than_two_values
from gpsvar.numerics.partly_sparse import FILLED, PartlySparse


@dataclass(frozen=True, eq=False)
class Variable:
    """A number, or a set of levels, on a sample's rows."""

    factor: Factor
    values: FloatArray  # the numbers, or positions among the levels
    present: BoolArray
    levels: tuple[Any, ...]  # none for a number. One of two values has levels

    @property
    def name(self) -> Hashable:
        return subject(self.factor.expression)

    @property
    def shown(self) -> list[int]:
        """The levels that get a row. Of two, one says it all."""
        return [telling_level(self.levels)] if len(self.levels) == 2 else list(range(len(self.levels)))

    @property
    def dummies(self) -> Any:
        """A sparse matrix with one for each level shown."""
        if len(self.levels) == 2:
            rows = np.flatnonzero(self.values == self.shown[0])
            places = np.zeros_like(rows)
        else:
            rows = np.flatnonzero(self.values < len(self.levels))  # a gap is coded after the last level
            places = self.values[rows]
        return sparse.csc_array((np.ones(len(rows)), (rows, places)), shape=(len(self.values), len(self.shown)))


def read_variables(sample: Sample, terms: str | Sequence[str] | None) -> list[Variable]:
    """The variables behind the treatment model, or else the factors of some terms as they are written."""
    found = _modelled_variables(sample) if terms is None else _written_variables(sample, terms)
    return list({variable.name: variable for variable in found}.values())


def _modelled_variables(sample: Sample) -> Iterator[Variable]:
    for name in columns_of(sample.expressions):
        if sample.roles.get(name) == "treatment":  # in long data, behind its own lag
            continue
        for variable in _behind(sample, name, sample.expressions):
            if np.ptp(variable.values) > 0 or not variable.present.all():  # not the constant of an exog
                yield variable


def _written_variables(sample: Sample, terms: str | Sequence[str]) -> Iterator[Variable]:
    formula = parse_terms(sample, terms)
    for expression in expressions_of([formula], sample.frame, long=sample.panel is not None).values():
        is_column = expression.bare and not expression.history
        variable = _read(sample, _as_modelled(sample, subject(expression)) if is_column else expression)
        if variable is not None:
            yield variable
        else:  # a spline, or the like
            for name in expression.sources:
                yield from _behind(sample, name, ())


def _as_modelled(sample: Sample, name: Hashable) -> Expression:
    """A column, as a factor if the treatment model declares it one."""
    declared = (own for own in sample.expressions if subject(own) == name and not own.bare)
    return next(declared, None) or Expression(quote(name), sample.frame)


def _behind(sample: Sample, name: Hashable, users: Sequence[Expression]) -> Iterator[Variable]:
    """A column. For the likes of a date, which cannot be described, the terms that use it."""
    try:
        found = [_read(sample, _as_modelled(sample, name))]
    except InputError:
        found = [_read(sample, user) for user in users if name in user.columns]
        if not found:
            raise
    return filter(None, found)


def _read(sample: Sample, expression: Expression) -> Variable | None:
    """None for a term of several columns, such as a spline."""
    table = cleaned_columns(sample, [name for name in expression.columns if name not in expression.history])
    present = complete_rows(table.values(), len(sample))
    histories = sample.histories()
    if expression.history and histories is not None:
        check_complete_histories(histories, [expression])
        table = histories.table([expression])
    factor, values, _ = read_factor(expression, table, sample.frame)
    if factor.levels is not None:
        return Variable(factor, values, present, factor.levels[:-1] if factor.fills else factor.levels)
    if factor.width > 1:
        return None
    values = values[:, 0]
    if as_binary(values[present]) is not None:
        return Variable(factor, values.astype(np.int8), present, (0, 1))
    if more_than_two_values(values[present]) or np.ptp(values[present]) == 0:
        return Variable(factor, values, present, ())
    levels = tuple(categorize(values[present]).categories.tolist())
    return Variable(factor, (values == levels[1]).astype(np.int8), present, levels)


def as_matrix(sample: Sample, variables: Sequence[Variable]) -> Matrix:
    """Each variable's columns, and after them a flag if it has gaps, for a balance table to measure."""
    parts: list[Any] = []
    columns: list[Column] = []
    for variable in variables:
        name = str(variable.name)
        # As a part of a numeric factor, a column is measured among the rows that have it.
        part = (replace(variable.factor, levels=None), 0)
        parts.append(variable.dummies if variable.levels else variable.values[:, None])
        columns += [Column(name, name, (part,))] * parts[-1].shape[1]
        if not variable.present.all():
            parts.append(sparse.csc_array(~variable.present[:, None], dtype=float))
            columns.append(Column(name, name, ()))

    if len(columns) >= FEWEST_SPARSE:
        matrix = PartlySparse.of(sparse.hstack(list(map(sparse.csc_array, parts)), format="csc"), FILLED)
    else:
        matrix = side_by_side(np.empty((len(sample), 0)), *map(to_array, parts))
    return Matrix(matrix, tuple(columns), sample.frame, sample.rows)


def is_yes_or_no(levels: Sequence[Any]) -> bool:
    return len(levels) == 2 and as_binary(categorize(list(levels))) is not None


def telling_level(levels: Sequence[Any]) -> int:
    """Which of two levels is shown: the yes, or else the second."""
    meaning = as_binary(categorize(list(levels)))
    return 1 if meaning is None else int(meaning.argmax())
