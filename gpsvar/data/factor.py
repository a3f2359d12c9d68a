"""A factor as a model saw it: numeric columns or a set of levels, and how new data are coded to match."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import as_numbers, categorize, check_not_numbers, check_spelling
from gpsvar.data.errors import InputError, counted, listed
from gpsvar.data.expression import Expression, Table
from gpsvar.data.functions import Categories


@dataclass(frozen=True, eq=False)
class Factor:
    expression: Expression
    levels: tuple[Any, ...] | None  # None if numeric
    width: int  # the number of levels, or of numeric columns

    def code(self, table: Table, training: Table) -> Any:
        """New rows, as numbers or as positions among the levels."""
        self._check_rowwise(training)
        values = _values(self.expression.evaluate(table, training))
        if self.levels is None:
            return _numeric(self.expression, values)
        return _recode(self.expression, categorize(values), self.levels)

    def _check_rowwise(self, training: Table) -> None:
        """Refuse a term like ``I(x - x.mean())``, which would use the new data's mean."""
        if self.expression.bare:
            return
        part = {name: values[: (len(values) + 1) // 2] for name, values in training.items()}
        some, whole = (np.asarray(_values(self.expression.evaluate(rows, training))) for rows in (part, training))
        same = np.allclose if self.levels is None else np.array_equal
        if not same(some, whole[: len(some)]):
            raise InputError(
                f"The term {self.expression.code!r} depends on all the rows that it is given, so it would mean "
                "something else on new data. Use center() or standardize(), or make it a column first."
            )


def read_factor(expression: Expression, table: Table, frame: pd.DataFrame) -> tuple[Factor, Any, Any]:
    """A factor, its values (a matrix of numbers, or positions among the levels) and any contrast asked for."""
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
    values = categorize(values)
    if not declared and expression.bare and values.categories.dtype.kind == "O":
        _check_text(expression, values, frame)
    levels, codes = tuple(values.categories.tolist()), values.codes
    if len(levels) > max(0.8 * len(values), 10):
        raise InputError(
            f"{expression.label!r} has {len(levels):,} levels in {counted(len(values))}, so it looks like an "
            "identifier. Leave it out of the formula."
        )
    if declared and declared.levels is not None:
        _recode(expression, values, tuple(declared.levels))  # refuses a value that is not among them
        levels = tuple(level for level in declared.levels if level in levels)
        codes = _recode(expression, values, levels)
    return Factor(expression, levels, len(levels)), codes, declared.contrast if declared else None


def _values(result: Any) -> Any:
    return result.values if isinstance(result, Categories) else result


def _numeric(expression: Expression, values: Any) -> Any:
    numbers = as_numbers(expression.label, values, "term")
    return numbers[:, None] if numbers.ndim == 1 else numbers


def _check_text(expression: Expression, values: pd.Categorical, frame: pd.DataFrame) -> None:
    if not isinstance(frame[expression.columns[0]].dtype, pd.CategoricalDtype):  # that is taken at its word
        wrap = f"write C({expression.code}) to keep a level for each value."
        check_not_numbers(expression.label, values, f"Convert the column to numbers, or {wrap}")
        check_spelling(expression.label, values, f"Clean them, or {wrap}")


def _recode(expression: Expression, values: pd.Categorical, levels: tuple[Any, ...]) -> Any:
    position = {level: i for i, level in enumerate(levels)}
    found = values.categories.tolist()
    if unseen := [level for level in found if level not in position]:
        raise InputError(
            f"The term {expression.code!r} has no level {listed(unseen)}. Its levels are {listed(levels)}: "
            "recode those rows, or drop them."
        )
    return np.array([position[level] for level in found], dtype=int)[values.codes]
