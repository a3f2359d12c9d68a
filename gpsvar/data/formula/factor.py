"""A factor as a model saw it: numeric columns or a set of levels, and how new data are coded to match."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import (
    Table,
    as_numbers,
    categorize,
    check_not_labelled,
    check_not_numbers,
    check_not_rounded,
    check_spelling,
    joined,
    take,
)
from gpsvar.data.errors import InputError, counted, listed
from gpsvar.data.formula.expression import Expression
from gpsvar.data.formula.functions import Categories
from gpsvar.data.formula.parsing import quote
from gpsvar.data.gaps import complete_rows, count_gaps, filled, gap_level, typical
from gpsvar.numerics.arrays import BoolArray


@dataclass(frozen=True, eq=False)
class Factor:
    """Its values are a matrix of numbers, or each row's position among the levels."""

    expression: Expression
    levels: tuple[Any, ...] | None  # None if numeric
    width: int  # the number of levels, or of numeric columns
    # The data's columns that had gaps, each with the value that fills them. Among levels the last stands for a gap.
    fills: Mapping[Hashable, Any] = field(default_factory=dict)
    reference: int = 0  # the level that it has where it reaches before the first period of long data

    is_added = False  # whether it joined the formula unasked

    def marks_gaps(self, part: Any) -> bool:
        """Whether a part of a column that this factor gives says only which rows have a gap."""
        if not self.fills or self.levels is None:
            return False
        return part == self.width - 1 if isinstance(part, int) else not part[:-1].any()

    @property
    def no_rows(self) -> Any:
        """The values of no rows."""
        return np.empty((0, self.width)) if self.levels is None else np.empty(0, np.intp)

    def code(self, table: Table, training: Table) -> Any:
        """New rows, as numbers or as positions among the levels."""
        if not self.expression.has_lag:
            return self._code(table, training)
        defined, table = _within_history(self.expression, table)
        values = self._code(table, _within_history(self.expression, training)[1]) if defined.any() else self.no_rows
        return self.from_the_start(values, defined)

    def from_the_start(self, values: Any, defined: BoolArray) -> Any:
        """The values of the rows in which a lag is `defined`, and in the others 0 or the reference level."""
        whole = np.zeros((len(defined), self.width)) if self.levels is None else np.full(len(defined), self.reference)
        whole[defined] = values
        return whole

    def _code(self, table: Table, training: Table) -> Any:
        if not self.expression.bare:
            _, fitted = self._usable(training)
            _, training = _recorded(self.expression, training)
            present, new = self._usable(table)
            if present.any():
                self._check_rowwise(fitted, new, training)
        return self.values(table, training)

    def values(self, table: Table, training: Table) -> Any:
        """The values on a table.

        Transforms learn from `training`, which has no gaps: filled ones would draw a spline's knots together.
        """
        expression = self.expression
        present, table = self._usable(table)
        if self.levels is None:
            return _numeric(expression, _values(expression.evaluate(table, training)))
        codes = np.full(len(present), len(self.levels) - 1)
        if present.any():
            values = categorize(_values(expression.evaluate(table, training)))
            codes[present] = _recode(expression, values, self.levels)
        return codes

    def _usable(self, table: Table) -> tuple[BoolArray, Table]:
        """The rows on which the expression is computed, and its columns there: for a number, all rows, filled."""
        if self.levels is None:
            own = {name: table[name] for name in self.expression.columns}
            table = own | {name: filled(own[name], fill) for name, fill in self.fills.items()}
        return _recorded(self.expression, table)

    def _check_rowwise(self, fitted: Table, new: Table, training: Table) -> None:
        """Refuse a term like ``I(x - x.min())``, if the fit's rows and the new ones change each other's values."""
        both = {name: joined(fitted[name], new[name]) for name in fitted}

        def computed(table: Table) -> Any:
            return np.asarray(_values(self.expression.evaluate(table, training)))

        after = computed(new)
        before = computed(fitted)
        together = computed(both)
        if self.levels is None:
            after = _numeric(self.expression, after).reshape(after.shape)
            same = np.allclose(together, np.concatenate([before, after]), rtol=1e-9, atol=1e-9 * before.std())
        else:
            same = np.array_equal(together[: len(before)], before) and np.array_equal(together[len(before) :], after)
        if not same:
            raise InputError(
                f"The term {self.expression.code!r} depends on all the rows that it is given, so it would mean "
                "something else on new data. Use center() or standardize(), or make it a column first."
            )


class Flag(Factor):
    """1 in the rows where one column of the data has a gap."""

    @classmethod
    def of(cls, name: Hashable, frame: pd.DataFrame) -> Flag:
        expression = Expression(quote(name), frame)
        expression.code = f"missing({expression.code})"
        return cls(expression, None, 1, {name: None})

    def marks_gaps(self, part: Any) -> bool:
        return True

    def values(self, table: Table, training: Table) -> Any:
        return 1.0 * pd.isna(table[self.expression.columns[0]])[:, None]


class HistoryFlag(Factor):
    """1 in the first period of long data, or where a column was carried forward."""

    is_added = True

    def marks_gaps(self, part: Any) -> bool:
        return bool(self.expression.sources)


def read_factor(expression: Expression, table: Table, frame: pd.DataFrame) -> tuple[Factor, Any, Any]:
    """A factor, its values (a matrix of numbers, or positions among the levels) and any contrast asked for."""
    if not expression.has_lag:
        return _read_with_gaps(expression, table, frame)

    defined, table = _within_history(expression, table)
    if not defined.any():
        return Factor(expression, None, 1), np.zeros((len(defined), 1)), None
    factor, values, contrast = _read_with_gaps(expression, table, frame)
    reference = getattr(contrast, "reference", None)
    if factor.levels is not None and reference in factor.levels:
        factor = replace(factor, reference=factor.levels.index(reference))
    elif isinstance(reference, int):
        factor = replace(factor, reference=reference % factor.width)
    return factor, factor.from_the_start(values, defined), contrast


def _within_history(expression: Expression, table: Table) -> tuple[BoolArray, Table]:
    """The rows in which an expression does not reach before the first period, and its columns on them."""
    defined = complete_rows((table[name] for name in expression.history), len(table[expression.columns[0]]))
    return defined, {name: take(table[name], defined) for name in expression.columns}


def _read_with_gaps(expression: Expression, table: Table, frame: pd.DataFrame) -> tuple[Factor, Any, Any]:
    present, recorded = _recorded(expression, table)
    if not present.any():
        raise InputError(f"{expression.label!r} is missing in all {counted(len(present))} in use. Leave it out.")
    factor, values, contrast = _read_complete(expression, recorded, frame)
    if present.all():
        return factor, values, contrast

    gaps = count_gaps((name, table[name]) for name in expression.columns)
    fills = {name: typical(table[name]) for name in gaps}
    factor = replace(factor, fills=fills)
    if factor.levels is not None:
        factor = replace(factor, levels=(*factor.levels, gap_level(factor.levels)), width=factor.width + 1)
    return factor, factor.values(table, recorded), contrast


def _recorded(expression: Expression, table: Table) -> tuple[BoolArray, Table]:
    """The rows that have all of an expression's columns, and those columns on them."""
    own = {name: table[name] for name in expression.columns}
    present = complete_rows(own.values(), len(own[expression.columns[0]]))
    return present, own if present.all() else {name: take(values, present) for name, values in own.items()}


def _read_complete(expression: Expression, table: Table, frame: pd.DataFrame) -> tuple[Factor, Any, Any]:
    """As `read_factor`, on a table with no gaps."""
    result = expression.evaluate(table)
    declared = result if isinstance(result, Categories) else None
    values = _values(result)
    if not declared and values.dtype.kind in "mM":
        raise InputError(
            f"{expression.label!r} holds dates or durations, such as {values[0]}. Convert it to a number, such "
            f"as days from a start, or write C({expression.code}) for a level for each value."
        )
    if not declared and values.dtype.kind not in "bO":
        numbers = _numeric(expression, values)
        return Factor(expression, None, numbers.shape[1]), numbers, None

    check_not_rounded(expression.columns[0], values)
    values = categorize(values)
    if not declared and expression.bare and not _declares_levels(expression):
        _check_text(expression, values, frame)
    levels = tuple(values.categories.tolist())
    if len(levels) > max(0.8 * len(values), 10):
        raise InputError(
            f"{expression.label!r} has {len(levels):,} levels in {counted(len(values))}, so it looks like an "
            "identifier. Leave it out of the formula."
        )

    codes = values.codes
    if declared and declared.levels is not None:
        _recode(expression, values, tuple(declared.levels))  # refuses a value that is not among them
        levels = tuple(level for level in declared.levels if level in levels)
        codes = _recode(expression, values, levels)
    return Factor(expression, levels, len(levels)), codes, declared.contrast if declared else None


def _declares_levels(expression: Expression) -> bool:
    """Whether it is the history of a term, as ``lag(C(x))`` is, and not of a column as it is stored."""
    arguments = [call.argument for call in expression.history.values() if call.argument is not None]
    return any(not argument.bare or _declares_levels(argument) for argument in arguments)


def _values(result: Any) -> Any:
    return result.values if isinstance(result, Categories) else result


def _numeric(expression: Expression, values: Any) -> Any:
    numbers = as_numbers(expression.label, values, "term")
    return numbers[:, None] if numbers.ndim == 1 else numbers


def _check_text(expression: Expression, values: pd.Categorical, frame: pd.DataFrame) -> None:
    """Refuse a bare column of text whose levels were probably not meant as such."""
    wrap = f"write C({expression.code}) to keep a level for each value."
    if isinstance(frame[expression.sources[0]].dtype, pd.CategoricalDtype):  # that is otherwise taken at its word
        check_not_labelled(expression.label, values, f"Or {wrap}")
    elif values.categories.dtype.kind == "O":
        check_not_numbers(expression.label, values, f"Convert the column to numbers, or {wrap}")
        check_spelling(expression.label, values, f"Clean them, or {wrap}")


def _recode(expression: Expression, values: pd.Categorical, levels: tuple[Any, ...]) -> Any:
    """Each value's position among the levels."""
    position = {level: i for i, level in enumerate(levels)}
    found = values.categories.tolist()
    unseen = [level for level in found if level not in position]
    if unseen:
        raise InputError(
            f"The term {expression.code!r} has no level {listed(unseen)}. Its levels are {listed(levels)}: "
            "recode those rows, or drop them."
        )
    return np.array([position[level] for level in found], dtype=int)[values.codes]
