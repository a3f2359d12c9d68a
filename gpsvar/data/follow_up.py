"""A time to an event, written ``Surv(time, event)`` as in R.

The event is 0 for a row that was censored. Other codes are causes, of which one counts and the rest compete with it.
"""

import ast
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import (
    as_binary,
    as_numbers,
    categorize,
    check_not_negative,
    check_not_numbers,
    clean,
    find,
    take,
)
from gpsvar.data.errors import InputError, check_number, counted, listed
from gpsvar.data.formula.expression import Expression, response_values
from gpsvar.data.formula.parsing import Formula
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray

MOST_CAUSES = 50  # a column with more codes is no event
SINGLE_PRECISION = ("float32", "Float32", "float[pyarrow]")
# The share of a time within which another is the same, much as in R's survival (test_round_off_breaks_no_tie).
ROUND_OFF = 1e-8


@dataclass(frozen=True, eq=False)
class FollowUp:
    """When and how each row's follow-up ended."""

    time_name: str
    event_name: str  # with its cause, if one was chosen
    time: FloatArray
    event: BoolArray  # the one that counts
    censored: BoolArray  # a row that is neither had a competing event
    by_cause: bool  # whether a cause was chosen
    horizon: float | None = None

    @cached_property
    def _distinct(self) -> tuple[FloatArray, IntArray]:
        times, place = np.unique(self.time, return_inverse=True)
        return times, 2 * place + self.censored

    @property
    def times(self) -> FloatArray:
        """The distinct times, of which rank r of `order` has number r // 2."""
        return self._distinct[0]

    @property
    def order(self) -> IntArray:
        """Ranks of the exits, in which an event comes just before a censoring at the same time."""
        return self._distinct[1]

    def rank_after(self, times: FloatArray) -> IntArray:
        """For each time, the first rank that follows its events. A censoring at that very time comes later."""
        return np.searchsorted(self.times, times) + np.searchsorted(self.times, times, side="right")

    def take(self, keep: BoolArray) -> Self:
        return replace(self, time=self.time[keep], event=self.event[keep], censored=self.censored[keep])


def surv_arguments(formula: Formula, frame: pd.DataFrame) -> tuple[Expression, Expression] | None:
    """The time and the event, if the left side is a call of Surv."""
    codes = [code for term in formula.response for code in term]
    if len(codes) != 1 or not codes[0].startswith("Surv("):
        return None
    try:
        call = ast.parse(codes[0], mode="eval").body
    except SyntaxError:
        call = None
    if not isinstance(call, ast.Call):
        raise InputError(f"Cannot read {codes[0]!r}. Write Surv(time, event), with two columns.")

    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    named = {str(keyword.arg): keyword.value for keyword in call.keywords}
    if len(given) > 2 and set(named) <= {"time", "time2", "event"}:
        raise InputError(
            "Delayed entry and start-stop rows are refused for now. Give one row for each person, with "
            "Surv(time, event) counted from the start of treatment."
        )
    unnamed = [name for name in ("time", "event") if name not in named]
    arguments = dict(zip(unnamed, call.args, strict=False)) | named
    if len(given) != 2 or set(arguments) != {"time", "event"}:
        raise InputError(
            f"Surv takes a time and an event, and nothing else, unlike {codes[0]!r}. Write Surv(time, event), where "
            "the event is 0 for a row that was censored."
        )
    time, event = (Expression(ast.unparse(arguments[name]), frame) for name in ("time", "event"))
    return time, event


def read_follow_up(
    sample: Sample, time: Expression, event: Expression, *, cause: Any, horizon: float | None
) -> tuple[FollowUp, list[str]]:
    """The follow-up on the sample's rows, and notes on its coding."""
    times = _times(time, _complete_values(sample, time))
    codes = _complete_values(sample, event)
    single = any(find(sample.frame, name).dtype in SINGLE_PRECISION for name in time.columns)
    times = _with_ties(times, single=single)

    looks_like_an_event = times.max() <= 2 and not np.any(times % 1)
    if looks_like_an_event and len(pd.unique(codes)) > 3:
        raise InputError(
            f"The time comes first, but {time.label!r} has only {listed(np.unique(times))}. "
            f"Write Surv({event.code}, {time.code})."
        )
    had_event, censored = read_events(time, event, codes, cause)
    if not had_event.any():
        raise InputError(f"No row has the event {event.label!r}, so there is no risk to estimate. Check its coding.")

    name = event_name(event, cause)
    notes = []
    competing = np.count_nonzero(~had_event & ~censored)
    if competing:
        notes.append(f"The risk is that of {name} before a competing event, which {counted(competing)} had.")
    if competing and not censored.any():
        notes.append(f"No row is censored, as {event.label!r} is never 0. If another code means that, recode it.")

    if horizon is not None:
        horizon = check_number("horizon", horizon, 0)
        times = np.where(np.abs(times - horizon) <= ROUND_OFF * horizon, horizon, times)
    follow_up = FollowUp(
        time_name=_readable(time),
        event_name=name,
        time=times,
        event=had_event,
        censored=censored,
        by_cause=cause is not None,
        horizon=horizon,
    )
    return follow_up, notes


def event_name(event: Expression, cause: Any) -> str:
    """The event as it reads in a result, with its cause if one was chosen."""
    return _readable(event) + ("" if cause is None else f" = {listed([cause])}")


def _readable(expression: Expression) -> str:
    """As it reads on an axis: without the Q('…') that stands for backticks."""
    return re.sub(r"\bQ\((['\"])(.*?)\1\)", r"\2", expression.label)


def _complete_values(sample: Sample, expression: Expression) -> Any:
    columns = {name: clean(find(sample.frame, name)) for name in expression.columns}
    for name, values in columns.items():
        gaps = int(pd.isna(values)[sample.rows].sum())
        if gaps:
            raise InputError(
                f"Surv needs a time and an event in every row, but {name!r} is missing in {counted(gaps)}. A row "
                "with no event takes the time when it was last seen, and the event 0. Drop any that were never "
                "followed before fitting the treatment model."
            )
    return response_values(expression, {name: take(values, sample.rows) for name, values in columns.items()})


def _times(time: Expression, values: Any) -> FloatArray:
    name = time.label
    rule = "The time must be a number, counted from the start of treatment"
    if values.dtype.kind in "mM":
        kind, code = ("dates", f"{time.code} - start") if values.dtype.kind == "M" else ("durations", time.code)
        raise InputError(
            f"{rule}, but {name!r} holds {kind}. Give it in the unit that horizon= will have, such as "
            f"({code}).dt.days / 365.25."
        )
    if isinstance(values, pd.Categorical) and values.categories.dtype.kind not in "iuf":
        remedy = f"{rule}. Convert numbers with pd.to_numeric, or dates with pd.to_datetime and subtract the start."
        check_not_numbers(name, categorize(values), remedy)
    times = as_numbers(name, values, "time")
    times = np.where(np.abs(times) < 1e-12 * np.median(times), 0.0, times)  # 0.3 − 0.1 − 0.2 is not negative
    check_not_negative(name, times, "A time")
    return times


def _with_ties(times: FloatArray, *, single: bool) -> FloatArray:
    """Times that differ by round-off alone made equal, and round if they nearly are.

    A difference of two ages that were stored in `single` precision has only five digits or so.
    """
    values, places = np.unique(times, return_inverse=True)
    slack = np.full(len(values), 1e-5 * np.median(values)) if single else ROUND_OFF * values

    # Runs of times, each within the slack of the one before.
    starts = np.r_[True, np.diff(values) > slack[1:]]
    ends = np.r_[starts[1:], True]
    run = np.cumsum(starts) - 1
    first, last = values[starts][run], values[ends][run]

    rounded = first.round(3)
    tied = np.where(np.abs(rounded - first) <= slack, rounded, first)
    return np.where(last - first <= slack, tied, values)[places]  # a longer run is of times that are merely dense


def read_events(time: Expression, event: Expression, values: Any, cause: Any) -> tuple[BoolArray, BoolArray]:
    """The rows that had the event that counts, and those that were censored."""
    codes = as_binary(values)
    if codes is None:
        codes = _event_codes(time, event, values)
    levels = np.unique(codes).tolist()
    if cause is None and set(levels) <= {0, 1}:
        return codes == 1, codes == 0
    if len(levels) > MOST_CAUSES or np.any(codes % 1) or levels[0] < 0:  # −9 is a gap, and no competing event
        raise InputError(
            f"An event is 0 for a censored row and 1, 2, … for each way that follow-up can end, but {event.label!r} "
            f"has {listed(levels)}. Recode it."
        )
    if 0 not in levels and cause is None:
        example = f"Surv({time.code}, {event.code} == {levels[-1]:g})" + (" for R's coding" if levels == [1, 2] else "")
        raise InputError(
            f"0 must mark a censored row, and {event.label!r} has only {listed(levels)}. Say which is the event, as "
            f"in {example}, or recode the censored rows as 0. If none is censored, pass cause=."
        )
    causes = [level for level in levels if level]
    if cause is None:
        raise InputError(
            f"{event.label!r} has the codes {listed(levels)}, where 0 is censored. Pass cause={causes[0]:g} for the "
            f"risk of that one with any others competing, or write Surv({time.code}, {event.code} != 0) for them all."
        )
    if not np.isscalar(cause) or cause not in causes:
        raise InputError(f"cause= must be one of the events in {event.label!r}, {listed(causes)}, not {cause!r}.")
    return codes == cause, codes == 0


def _event_codes(time: Expression, event: Expression, values: Any) -> FloatArray:
    if not isinstance(values, pd.Categorical):
        return as_numbers(event.label, values, "event")
    values = categorize(values)
    levels = pd.to_numeric(values.categories.astype(object), errors="coerce")
    if levels.isna().any():
        # One example would be copied, and is as likely as not the censored level.
        choices = " or ".join(f"Surv({time.code}, {event.code} == {level!r})" for level in values.categories[:3])
        raise InputError(
            f"The event {event.label!r} holds text: {listed(values.categories)}. Say which is the event, as in "
            f"{choices}. For competing events, recode them as numbers with 0 for censored, and pass cause=."
        )
    return levels.to_numpy(dtype=float)[values.codes]
