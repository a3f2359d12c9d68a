"""The layout of long data: one row for each person and period.

Everyone starts in the same period, and a person's rows run without a gap. They may come in any order.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import check_not_rounded, clean, find
from gpsvar.data.errors import InputError, counted, listed
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class People:
    """Whose each row is."""

    id_name: Hashable
    ids: pd.Index  # each person's, sorted
    person: IntArray  # positions among the `ids`

    @staticmethod
    def of(column: pd.Series) -> People:
        values = column if column.dtype.kind in "iu" else clean(column)
        check_not_rounded(column.name, values)
        person, ids = pd.Series(values).factorize(sort=True)
        if np.any(person < 0):
            raise InputError(
                f"Every row must be someone's, but {column.name!r} is missing in {counted(np.sum(person < 0))}: "
                f"{listed(column.index[person < 0], 3)}. Fill the gaps, or drop those rows."
            )
        return People(column.name, ids, person)

    def name_of(self, person: int) -> str:
        """A person as they read in a message: id 12."""
        label = self.ids[person]
        is_whole = isinstance(label, float) and label.is_integer()
        return f"{self.id_name} {listed([int(label) if is_whole else label])}"

    def who(self, rows: BoolArray) -> str:
        """The first person who has one of some rows, and how many others do."""
        people = np.unique(self.person[rows])
        return self.name_of(people[0]) + _others(len(people))


@dataclass(frozen=True, eq=False)
class Panel(People):
    """Whose each row is, and of which period. Its methods take a vector or a matrix with an entry for each row."""

    period_name: Hashable
    period: IntArray  # from 0
    start: int  # the first period, as the data number it
    count: int  # of periods. A subset shares it with the whole
    clustered: bool = False  # whether the caller gave cluster=

    @property
    def n_people(self) -> int:
        return len(self.ids)

    @cached_property
    def lengths(self) -> IntArray:
        """The number of rows that each person has."""
        return np.bincount(self.person, minlength=self.n_people)

    @cached_property
    def is_last(self) -> BoolArray:
        """Whether a row is its person's last."""
        return self.period == self.lengths[self.person] - 1

    @cached_property
    def by_period(self) -> list[IntArray]:
        """The positions of each period's rows, in the order of the people."""
        first = np.cumsum(self.lengths) - self.lengths
        in_order = np.empty(len(self.person), dtype=np.intp)
        in_order[first[self.person] + self.period] = np.arange(len(self.person))

        positions = []
        followed = np.arange(self.n_people)
        for period in range(self.count):
            followed = followed[self.lengths[followed] > period]
            positions.append(in_order[first[followed] + period])
        return positions

    @cached_property
    def previous(self) -> IntArray:
        """The position of the person's row before, or −1 in the first period."""
        previous = np.full(len(self.person), -1)
        for earlier, rows in zip(self.by_period, self.by_period[1:], strict=False):
            previous[rows] = earlier[~self.is_last[earlier]]
        return previous

    @cached_property
    def first(self) -> IntArray:
        """The position of the person's first row."""
        return self.by_period[0][self.person]

    def earlier(self, periods: int) -> IntArray:
        """The position of the person's row so many periods before, or −1 if there is none."""
        rows = self.previous
        for _ in range(min(periods, self.count) - 1):
            rows = self.previous[rows]
        return np.where(self.period >= periods, rows, -1)

    def lag(self, values: Any) -> Any:
        """The values of the period before, and 0 in the first."""
        lagged = np.take(values, self.previous, axis=0)
        lagged[self.by_period[0]] = 0
        return lagged

    def cumsum(self, values: Any) -> FloatArray:
        """A person's sum so far, with the row's own value."""
        return self.accumulate(np.add, np.asarray(values, dtype=float))

    def cumprod(self, values: Any) -> FloatArray:
        """A person's product so far, with the row's own value."""
        return self.accumulate(np.multiply, np.asarray(values, dtype=float))

    def ever(self, happened: BoolArray) -> BoolArray:
        """Whether something has happened to a person, in the row's own period or before."""
        return self.accumulate(np.logical_or, happened)

    def accumulate(self, combine: Any, values: Any) -> Any:
        """Run through each person's rows, with ``combine(result so far, own value)``."""
        result = np.array(values)
        for rows in self.by_period[1:]:
            result[rows] = combine(result[self.previous[rows]], result[rows])
        return result

    def take(self, keep: BoolArray) -> Self | None:
        """The layout of some rows. There is none if a row is kept without the one before it."""
        if np.any(keep & ~keep[self.previous] & (self.period > 0)):
            return None
        stays = keep[self.by_period[0]]
        renumbered = np.cumsum(stays) - 1
        return replace(self, ids=self.ids[stays], person=renumbered[self.person[keep]], period=self.period[keep])

    def changes(self, values: Any) -> BoolArray:
        """The rows in which a cleaned column is not as it was in the person's first. A gap counts as a value."""
        if isinstance(values, np.ndarray) and not pd.isna(values).any():
            return values != values[self.first]
        codes = pd.Series(values).factorize()[0]
        return codes != codes[self.first]

    def check_constant(self, option: str, name: Hashable, values: Any) -> None:
        """Refuse a cleaned column that varies within a person."""
        changes = self.changes(values)
        if changes.any():
            raise InputError(
                f"{option}= must be the same in all of a person's rows, but {name!r} changes for "
                f"{self.describe(changes)}. Give each person the value of their first period, in a column of its own."
            )

    def describe(self, rows: BoolArray) -> str:
        """The first of some rows as it reads in a message, and how many other people have one."""
        people = np.unique(self.person[rows])
        period = self.period[rows & (self.person == people[0])].min() + self.start
        return f"{self.name_of(people[0])} in {self.period_name} {period}{_others(len(people))}"


def _others(people: int) -> str:
    return "" if people == 1 else f" (and {people - 1:,} more {'person' if people == 2 else 'people'})"


_resampled = ContextVar("resampled", default=False)


@contextmanager
def resampled() -> Iterator[None]:
    """Read the data as a bootstrap's resample, in which a person who was drawn twice counts as two."""
    token = _resampled.set(True)
    try:
        yield
    finally:
        _resampled.reset(token)


def read_panel(frame: pd.DataFrame, id: Any, period: Any, *, clustered: bool = False) -> Panel | None:
    """The checked layout of all of a frame's rows, or None if the data are not long."""
    if id is None and period is None:
        return None
    if id is None or period is None:
        given, lacking = ("id", "period") if period is None else ("period", "id")
        raise InputError(
            f"Long data need both id= and period=, and only {given}= was given. Name the {lacking} column too. "
            "For rows that are only correlated, and are no history, use cluster= instead."
        )
    for option, name in (("id", id), ("period", period)):
        if not np.isscalar(name):
            raise InputError(f"{option}= takes the name of one column. Add it to the data, and pass its name.")
    if id == period:
        raise InputError(f"id= and period= must be different columns, but both are {id!r}.")

    people = People.of(find(frame, id))
    numbers = _period_numbers(people, find(frame, period))
    start = int(numbers.min())
    count = int(numbers.max()) - start + 1
    panel = Panel(id, people.ids, people.person, period, numbers - start, start, count, clustered)

    if _resampled.get():
        panel = _with_copies_apart(panel)
    if not _is_regular(panel):
        _refuse_layout(panel)
    return panel


def _period_numbers(people: People, column: pd.Series) -> IntArray:
    values = clean(column)
    name = column.name
    wrong = np.asarray(pd.isna(values))
    if wrong.any():
        problem, remedy = "is missing", "Fill it in, or drop the rows that belong to no period."
    elif values.dtype.kind in "mM":
        wrong = ~wrong
        problem = f"holds dates or durations, such as {values[0]}"
        remedy = "Count the periods from each person's start, as in (date - start).dt.days // 30, or use gv.to_periods."
    elif values.dtype.kind != "f":
        wrong = ~wrong
        problem = f"holds text, categories or the like, such as {listed([values[0]])}"
        remedy = "Number the periods in their order, with pd.to_numeric or .map()."
    else:
        wrong = ~np.isfinite(values) | (values != np.round(values))
        if not wrong.any():
            return values.astype(np.intp)
        problem = f"is {values[wrong][0]:g}"
        remedy = "Number the periods 0, 1, 2, …, or for visits at any time use gv.to_periods."
    who = people.name_of(people.person[wrong.argmax()])
    raise InputError(f"Periods must be whole numbers, but for {who}, {name!r} {problem}. {remedy}")


def _with_copies_apart(panel: Panel) -> Panel:
    """Make each copy of a person a person. They keep their id."""
    copy = pd.Series(panel.person).groupby([panel.person, panel.period]).cumcount().to_numpy()
    most = copy.max() + 1
    pairs, person = np.unique(panel.person * most + copy, return_inverse=True)
    return replace(panel, ids=panel.ids[pairs // most], person=person)


def _is_regular(panel: Panel) -> bool:
    """Whether a person with m rows has each of the first m periods."""
    if np.any(panel.period >= panel.lengths[panel.person]):
        return False
    first = np.cumsum(panel.lengths) - panel.lengths
    seen = np.zeros(len(panel.person), dtype=bool)
    seen[first[panel.person] + panel.period] = True
    return bool(seen.all())


def _refuse_layout(panel: Panel) -> NoReturn:
    """Say what is wrong: a duplicate, a late start or a gap."""
    if _resampled.get():
        raise InputError(f"Long data are resampled by person. Pass cluster={panel.id_name!r} to gv.bootstrap.")

    order = np.lexsort((panel.period, panel.person))
    panel = replace(panel, person=panel.person[order], period=panel.period[order])
    is_first = np.diff(panel.person, prepend=-1) > 0
    step = np.diff(panel.period, prepend=0)
    name = panel.period_name

    repeated = ~is_first & (step == 0)
    if repeated.any():
        raise InputError(
            f"Long data have one row for each person and period, but there are several for {panel.describe(repeated)}. "
            "Keep one, or combine them. If ids repeat between sites, make them unique."
        )
    late = is_first & (panel.period > 0)
    if late.any():
        raise InputError(
            f"Everyone must start in the same period, {name} {panel.start}, but the first row is later for "
            f"{panel.describe(late)}. Count the periods from each person's own start, as in data[{name!r}] - "
            f"data.groupby({panel.id_name!r})[{name!r}].transform('min'), or drop those who start late."
        )
    skips = ~is_first & (step > 1)
    spacing = np.gcd.reduce(step[~is_first])
    remedy = "Add the rows that are lacking, or drop each person's rows from the gap on, which makes it a loss."
    if spacing > 1:
        remedy = f"The periods go in steps of {spacing}: number them in steps of 1, as in data[{name!r}] // {spacing}."
    lacking = replace(panel, period=panel.period - step + 1).describe(skips)
    raise InputError(f"A person's periods must run without a gap, but there is no row for {lacking}. {remedy}")
