"""From start-stop records to long data, with a row for each person and period."""

from collections.abc import Hashable
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import as_binary, as_numbers, clean, find, snapshot, take
from gpsvar.data.errors import InputError, check_number, listed
from gpsvar.data.follow_up import ROUND_OFF
from gpsvar.data.panel import People
from gpsvar.numerics.arrays import BoolArray, FloatArray

MOST_ROWS = 10**9  # more would come only from a width in the wrong unit


def to_periods(
    data: Any, *, id: Hashable, start: Hashable, stop: Hashable, event: Hashable, width: Any
) -> pd.DataFrame:
    """Cut start-stop records, as R's ``tmerge`` leaves them, into periods of equal length.

    Time counts from each person's first start. Period p runs from p·width to (p + 1)·width, and an event at its very
    end is within it. A change within a period shows from the next one on, so choose a width that is short beside the
    time between changes.

    Parameters
    ----------
    data : DataFrame
        A person's records follow each other without a gap, in any order of rows.
    id, start, stop : str
        Columns. The times are numbers or dates.
    event : str
        The column that says how a record ended: 0 for no event, and 1, 2, … for each cause.
    width : float, str or Timedelta
        The length of a period, in the unit of the times. For dates, a duration such as ``"30D"``.

    Returns
    -------
    DataFrame
        A row for each person and period. ``period``, from 0, stands in place of `start` and `stop`. The other columns
        have the values in force at the period's start. The event is missing if the person was censored within it.

    Examples
    --------
    >>> import gpsvar as gv
    >>> records = {"id": [1, 1, 2], "from": [0, 45, 0], "to": [45, 80, 40], "drug": [0, 1, 0], "died": [0, 1, 0]}
    >>> gv.to_periods(records, id="id", start="from", stop="to", event="died", width=30)
       id  period  drug  died
    0   1       0     0   0.0
    1   1       1     0   0.0
    2   1       2     1   1.0
    3   2       0     0   0.0
    4   2       1     0   NaN
    """
    frame = snapshot(data)
    _check_columns(frame, id=id, start=start, stop=stop, event=event)
    people = People.of(find(frame, id))
    starts, stops = _in_widths(frame, people, start, stop, width)

    # The records in order, with each person's time from 0.
    order = np.lexsort((stops, starts, people.person))
    people = replace(people, person=people.person[order])
    is_first = np.diff(people.person, prepend=-1) > 0
    is_last = np.append(is_first[1:], True)
    origin = starts[order][is_first][people.person]
    starts = _rounded(starts[order] - origin)
    stops = _rounded(stops[order] - origin)
    events = _event_codes(frame, event)[order]
    _check_records(people, starts, stops, events, is_last)

    # A record gives its values to the periods that start within it.
    ends = np.ceil(stops)
    counts = ends - np.where(is_first, 0, np.roll(ends, 1))
    if counts.sum() > MOST_ROWS:
        raise InputError(f"width={width!r} would make {counts.sum():,.0f} rows. Give it in the unit of {stop!r}.")
    long = frame.drop(columns=[start, stop]).take(np.repeat(order, counts.astype(np.intp))).reset_index(drop=True)

    lengths = ends[is_last].astype(np.intp)
    last_rows = np.cumsum(lengths) - 1
    period = np.arange(len(long)) - np.repeat(last_rows + 1 - lengths, lengths)
    long.insert(long.columns.get_loc(id) + 1, "period", period)

    censored_within = (events == 0) & (stops < ends)
    outcomes = np.zeros(len(long))
    outcomes[last_rows] = np.where(censored_within, np.nan, events)[is_last]
    long[event] = outcomes
    return long


def _check_columns(frame: pd.DataFrame, **names: Hashable) -> None:
    for option, name in names.items():
        if not np.isscalar(name):
            raise InputError(f"{option}= takes the name of one column. Add it to the data, and pass its name.")
        find(frame, name)
    if len(set(names.values())) < len(names):
        raise InputError(f"id=, start=, stop= and event= must be four different columns, not {listed(names.values())}.")
    if "period" in frame.columns and "period" not in (names["start"], names["stop"]):
        raise InputError("The result gets a column 'period', and the data have one already. Rename it.")
    if not len(frame):
        raise InputError("The data are empty: they have 0 rows. Check any filter that was applied to them.")


def _in_widths(
    frame: pd.DataFrame, people: People, start: Hashable, stop: Hashable, width: Any
) -> tuple[FloatArray, FloatArray]:
    """The starts and the stops, as numbers of periods."""
    times = {name: clean(frame[name]) for name in (start, stop)}
    for name, values in times.items():
        gaps = np.asarray(pd.isna(values))
        if gaps.any():
            raise InputError(
                f"Every record needs a start and a stop, but {name!r} is missing for {people.who(gaps)}. A last "
                "record stops at the event, or when the person was last seen."
            )

    kinds = {values.dtype.kind for values in times.values()}
    if kinds not in ({"M"}, {"m"}):
        unit = check_number("width", width, 0)
        starts, stops = (as_numbers(name, values, "time") for name, values in times.items())
        return starts / unit, stops / unit

    duration = _duration(width)
    earliest = times[start].min()
    starts, stops = (np.asarray((values - earliest) / duration) for values in times.values())
    return starts, stops


def _duration(width: Any) -> pd.Timedelta:
    has_unit = not isinstance(width, Number) and not (isinstance(width, str) and width.strip().isdigit())
    try:
        if (has_unit or isinstance(width, np.timedelta64)) and pd.Timedelta(width) > pd.Timedelta(0):
            return pd.Timedelta(width)
    except ValueError, TypeError:
        pass
    raise InputError(f'For dates, width must be a fixed duration with its unit, such as "30D", not {width!r}.')


def _rounded(times: FloatArray) -> FloatArray:
    """Without the round-off by which 0.3 is not three periods of 0.1."""
    whole = np.round(times)
    return np.where(np.abs(times - whole) <= ROUND_OFF * whole, whole, times)


def _event_codes(frame: pd.DataFrame, name: Hashable) -> FloatArray:
    values = clean(frame[name])
    known = ~np.asarray(pd.isna(values))
    recorded = take(values, known)
    binary = as_binary(recorded)
    codes = np.full(len(frame), np.nan)
    codes[known] = as_numbers(name, recorded, "event") if binary is None else binary
    return codes


def _check_records(
    people: People, starts: FloatArray, stops: FloatArray, events: FloatArray, is_last: BoolArray
) -> None:
    """Refuse records, given in order, that are not one spell of follow-up for each person."""
    to_next = np.where(is_last, 0, np.roll(starts, -1) - stops)
    slack = ROUND_OFF * np.abs(stops)
    faults = [
        (stops < starts, "A record stops before it starts", "Correct its times."),
        (to_next < -slack, "Records overlap", "Make each start where the one before it stops, and drop duplicates."),
        (to_next > slack, "There is a gap between records", "Add a record for that time, or drop the later ones."),
        (is_last & (stops == 0), "Follow-up has no length", "Give it some, such as half a day, or drop the person."),
        (
            ~is_last & (events != 0),
            "A record before the last has an event that is not 0",
            "Only the record that ends at the event has it: make the others 0, and drop any after the first event.",
        ),
    ]
    for records, fault, remedy in faults:
        if records.any():
            raise InputError(f"{fault} for {people.who(records)}. {remedy}")
