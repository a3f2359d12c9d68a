"""The columns that a formula makes from a person's history: ``lag``, ``cumsum``, ``cummean`` and ``baseline``.

An `Expression` takes each such call for a column, and `Histories` computes it. Where a lag reaches before the first
period its column has a gap, and a factor that is computed from it is then 0 as a whole. Gaps in the data never get so
far: they end follow-up, are carried over, or are refused.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import Table, as_binary, as_numbers, categorize, clean, find, take, unmasked
from gpsvar.data.errors import InputError
from gpsvar.data.formula.expression import Expression, HistoryCall
from gpsvar.data.formula.functions import Categories
from gpsvar.data.gaps import complete_rows, filled, typical
from gpsvar.data.panel import Panel, read_panel
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray

FIRST_PERIOD = "first_period"


@dataclass(frozen=True, eq=False)
class Histories:
    """Some rows of a long frame, and their layout."""

    frame: pd.DataFrame
    rows: IntArray
    panel: Panel
    carried: Collection[Hashable] = ()  # the columns in whose gaps the last value is carried forward
    training: Histories | None = None  # the rows of the fit, from which transforms learn, if these are others
    _computed: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def table(self, expressions: Iterable[Expression], changed: Table | None = None) -> dict[Hashable, Any]:
        """The columns that some expressions take.

        With `changed` columns of the data, each row is as it would be had it alone had those values.
        """
        calls = {name: expression.history.get(name) for expression in expressions for name in expression.columns}
        return {name: self._column(name, call, changed or {}) for name, call in calls.items()}

    def gaps(self, expressions: Iterable[Expression]) -> dict[Hashable, BoolArray]:
        """For each of those columns that needs a value which the data lack, the rows in which it does."""
        calls = {name: expression.history.get(name) for expression in expressions for name in expression.columns}
        found = {name: self._gaps(name, call) for name, call in calls.items()}
        return {name: rows for name, rows in found.items() if rows.any()}

    def unfilled_gaps(self, expressions: Iterable[Expression]) -> dict[Hashable, BoolArray]:
        """The same, without the gaps that are carried over."""
        return self.gaps(part for each in expressions for part in each.parts() if not self._is_carried(part))

    def is_needed_by(self, expression: Expression) -> bool:
        """Whether an expression takes anything but the data's columns as they are."""
        return bool(expression.history) or any(name in self.carried for name in expression.columns)

    def flags(self, expression: Expression) -> list[Expression]:
        """What joins a formula that has this factor: a flag for the first period, and one for each carried column."""
        flags = [Expression.of_column(FIRST_PERIOD, HistoryCall(FIRST_PERIOD))] if expression.has_lag else []
        for part in expression.parts():
            if self._is_carried(part) and self.gaps([part]):
                flags.append(Expression.of_column(f"missing({part.code})", HistoryCall("missing", part)))
        return flags

    def of_new(self, frame: pd.DataFrame) -> Self:
        """The same for new long data."""
        names = self.panel.id_name, self.panel.period_name
        if not all(name in frame.columns for name in names) or not len(frame):
            raise InputError(
                f"The terms use a person's history, so new data must be long too: with the columns {names[0]!r} and "
                f"{names[1]!r}, and each person's rows from the first period on."
            )
        panel = read_panel(frame, *names)
        assert panel is not None
        if panel.start != self.panel.start:
            raise InputError(
                f"The terms use a person's history, so new data must start in {names[1]} {self.panel.start} as those "
                f"of the fit did, and not in {panel.start}. Add the earlier rows."
            )
        return self.on(frame, np.arange(len(frame)), panel)

    def on(self, frame: pd.DataFrame, rows: IntArray, panel: Panel) -> Self:
        """Other rows, whose terms are to mean what they do here."""
        if frame is self.frame and rows is self.rows:
            return self
        return replace(self, frame=frame, rows=rows, panel=panel, training=self.training or self)

    def _is_carried(self, expression: Expression) -> bool:
        return all(name in self.carried for name in expression.sources)

    def _recorded(self, name: Hashable) -> Any:
        return take(clean(find(self.frame, name)), self.rows)

    def _gaps(self, name: Hashable, call: HistoryCall | None) -> BoolArray:
        if call is None:
            return np.asarray(pd.isna(self._recorded(name)))
        lacking = self._lacks(call.argument)
        if not lacking.any():
            return lacking
        if call.function == "lag":
            earlier = self.panel.earlier(call.periods)
            return lacking[earlier] & (earlier >= 0)
        return lacking[self.panel.first] if call.function == "baseline" else self.panel.ever(lacking)

    def _lacks(self, expression: Expression | None) -> BoolArray:
        """The rows in which an expression needs a value that the data lack."""
        gaps = self.gaps([] if expression is None else [expression])
        return np.any([np.zeros(len(self.rows), dtype=bool), *gaps.values()], axis=0)

    def _column(self, name: Hashable, call: HistoryCall | None, changed: Table) -> Any:
        if call is None:
            return changed[name] if name in changed else self._of_data(name)
        if call.argument is not None and call.function != "lag" and set(call.argument.current) & set(changed):
            return self._of_history(call, changed)
        if name not in self._computed:
            self._computed[name] = self._of_history(call, {})
        return self._computed[name]

    def _of_data(self, name: Hashable) -> Any:
        values = self._recorded(name)
        if name not in self.carried:
            return values
        present = ~np.asarray(pd.isna(values))
        if present.all():
            return values

        own = np.where(present, np.arange(len(present)), -1)
        latest = self.panel.accumulate(lambda before, row: np.where(row < 0, before, row), own)
        fitted = (self.training or self)._recorded(name)
        if pd.isna(fitted).all():
            raise InputError(f"{name!r} is missing in all the rows in use. Leave it out.")
        return filled(_at(values, latest), typical(fitted))

    def _of_history(self, call: HistoryCall, changed: Table) -> Any:
        panel, argument = self.panel, call.argument
        if argument is None:
            return 1.0 * (panel.period == 0)
        if call.function == "missing":
            return 1.0 * self._lacks(argument)

        observed = self._evaluate(argument, {})
        if call.function == "lag":
            return _at(observed, panel.earlier(call.periods))

        own = self._evaluate(argument, changed) if changed else observed
        if call.function == "baseline":
            both = clean(pd.concat([pd.Series(observed), pd.Series(own)], ignore_index=True))
            return _at(both, np.where(panel.period == 0, panel.first + len(observed), panel.first))

        total = panel.cumsum(_addends(call, observed))
        if changed:
            total = panel.lag(total) + _addends(call, own)
        return total if call.function == "cumsum" else total / (panel.period + 1)

    def _evaluate(self, expression: Expression, changed: Table) -> Any:
        """The argument of a call, with a gap wherever one of its columns has one."""
        table: Table = self.table([expression], changed)
        if expression.bare:
            return table[expression.columns[0]]
        present, table = _complete(table)
        if not present.any():
            return np.full(len(present), np.nan)

        is_the_fit = self.training is None and not changed
        training = table if is_the_fit else _complete((self.training or self).table([expression]))[1]
        values = expression.evaluate(table, training)
        if isinstance(values, Categories) and values.contrast is None and values.levels is None:
            values = categorize(values.values)
        if isinstance(values, Categories) or values.ndim > 1:
            raise InputError(
                f"A history is of one plain column, unlike {expression.code!r}. Turn the term inside out, as in "
                "bs(lag(x), df=4) or C(lag(x), Sum)."
            )
        if values.dtype.kind == "f":
            as_numbers(expression.label, values, "term")  # or an undefined value would pass for the time before
        return values if present.all() else _at(values, np.where(present, np.cumsum(present) - 1, -1))


def _complete(table: Table) -> tuple[BoolArray, Table]:
    """The rows that have every column, and the table on them."""
    present = complete_rows(table.values(), len(next(iter(table.values()))))
    return present, table if present.all() else {name: take(values, present) for name, values in table.items()}


def _at(values: Any, positions: IntArray) -> Any:
    """A cleaned column's values at some positions, and a gap for −1."""
    if isinstance(values, np.ndarray) and values.dtype.kind != "f":
        values = pd.array(values)
    return unmasked(pd.api.extensions.take(values, positions, allow_fill=True))


def _addends(call: HistoryCall, values: Any) -> FloatArray:
    """What a sum or a mean runs over: numbers, or 1 for yes. The time before the first period adds nothing."""
    assert call.argument is not None
    present = ~np.asarray(pd.isna(values))
    known = values if present.all() else take(values, present)
    numbers = as_binary(known)
    if numbers is None and isinstance(known, pd.Categorical):
        code, level = call.argument.code, categorize(known).categories.tolist()[-1]
        raise InputError(
            f"{call.function} takes numbers, but {code!r} holds text or categories. Say which level counts, as in "
            f"{call.function}({code} == {level!r})."
        )
    addends = np.zeros(len(present))
    addends[present] = as_numbers(call.argument.label, known, "term") if numbers is None else numbers
    return addends
