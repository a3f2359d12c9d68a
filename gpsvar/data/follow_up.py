"""A time to an event, written ``Surv(time, event)`` as in R."""

import ast
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import as_binary, as_numbers, categorize, check_not_negative, clean, find, take
from gpsvar.data.errors import InputError, check_number, counted, listed
from gpsvar.data.expression import Expression
from gpsvar.data.formula import Formula
from gpsvar.data.records import FollowUp, Sample
from gpsvar.data.response import response_values
from gpsvar.numerics.arrays import BoolArray, FloatArray

MOST_CAUSES = 50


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
    arguments = dict(zip([name for name in ("time", "event") if name not in named], call.args, strict=False)) | named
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
    times, codes = _times(time.label, _complete(sample, time)), _complete(sample, event)
    if as_binary(times) is not None and as_binary(codes) is None:
        raise InputError(
            f"The time comes first, but {time.label!r} is only 0 or 1. Write Surv({event.code}, {time.code})."
        )
    counts, censored = _events(time, event, codes, cause)
    if not counts.any():
        raise InputError(f"No row has the event {event.label!r}, so there is no risk to estimate. Check its coding.")
    name, notes = event.label if cause is None else f"{event.label} = {listed([cause])}", []
    if competing := np.count_nonzero(~counts & ~censored):
        notes.append(f"The risk is that of {name} before a competing event, which {counted(competing)} had.")
    horizon = None if horizon is None else check_number("horizon", horizon, 0)
    return FollowUp(time.label, name, times, counts, censored, cause is not None, horizon), notes


def _complete(sample: Sample, expression: Expression) -> Any:
    columns = {name: clean(find(sample.frame, name)) for name in expression.columns}
    for name, values in columns.items():
        if gaps := int(pd.isna(values)[sample.rows].sum()):
            raise InputError(
                f"Surv needs a time and an event in every row, but {name!r} is missing in {counted(gaps)}. A row "
                "with no event takes the time when it was last seen, and the event 0. Drop any that were never "
                "followed before fitting the treatment model."
            )
    return response_values(expression, {name: take(values, sample.rows) for name, values in columns.items()})


def _times(name: str, values: Any) -> FloatArray:
    if values.dtype.kind in "mM":
        dates = values.dtype.kind == "M"
        duration = f"(data[{name!r}] - data['start'])" if dates else f"data[{name!r}]"
        raise InputError(
            f"The time must be a number, counted from the start of treatment, but {name!r} holds "
            f"{'dates' if dates else 'durations'}. Make a column in the unit that horizon= will have, such as "
            f"{duration}.dt.days / 365.25."
        )
    times = as_numbers(name, values, "time")
    check_not_negative(name, times, "A time")
    return times


def _events(time: Expression, event: Expression, values: Any, cause: Any) -> tuple[BoolArray, BoolArray]:
    """The rows that had the event that counts, and those that were censored."""
    codes = as_binary(values)
    if codes is None:
        codes = _codes(time, event, values)
    levels = np.unique(codes).tolist()
    if cause is None and set(levels) <= {0, 1}:
        return codes == 1, codes == 0
    if len(levels) > MOST_CAUSES or np.any(codes % 1):
        raise InputError(
            f"An event is a whole number that codes how follow-up ended, but {event.label!r} has {listed(levels)}."
        )
    if 0 not in levels:
        last = f"{levels[-1]:g}"
        raise InputError(
            f"0 must mark a censored row, and {event.label!r} has only {listed(levels)}. Say which is the event, as "
            f"in Surv({time.code}, {event.code} == {last}) for R's coding, or recode the censored rows as 0."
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


def _codes(time: Expression, event: Expression, values: Any) -> FloatArray:
    if not isinstance(values, pd.Categorical):
        return as_numbers(event.label, values, "event")
    values = categorize(values)
    levels = pd.to_numeric(values.categories.astype(object), errors="coerce")
    if levels.isna().any():
        raise InputError(
            f"The event {event.label!r} holds text: {listed(values.categories)}. Say which is the event, as in "
            f"Surv({time.code}, {event.code} == {values.categories.tolist()[-1]!r}). For competing events, recode "
            "them as numbers with 0 for censored, and pass cause=."
        )
    return levels.to_numpy(dtype=float)[values.codes]
