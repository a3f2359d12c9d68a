"""Periods from start-stop records, against a loop over people and periods."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpsvar as gv

NAMES = {"id": "id", "start": "start", "stop": "stop", "event": "event"}
RECORDS = pd.DataFrame(
    {"id": [1, 1, 2], "start": [0, 45, 0], "stop": [45, 80, 60], "x": ["a", "b", "c"], "event": [0, 1, 0]}
)
PERSON = st.tuples(st.integers(0, 5), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 2))


@given(st.lists(PERSON, min_size=1, max_size=5), st.integers(1, 7), st.sampled_from([1, 0.1, 1 / 365.25]))
def test_the_values_in_force_at_each_start(people, width, unit):
    records, expected = [], []
    for person, (origin, lengths, event) in enumerate(people):
        cuts = np.cumsum([0, *lengths])
        for x in range(len(lengths)):
            ends_in = event * (x == len(lengths) - 1)
            records.append((person, (origin + cuts[x]) * unit, (origin + cuts[x + 1]) * unit, x, ends_in))
        for period, time in enumerate(range(0, cuts[-1], width)):
            ends_in = 0 if time + width < cuts[-1] else event or (0 if time + width == cuts[-1] else np.nan)
            expected.append((person, period, np.sum(cuts <= time) - 1, float(ends_in)))

    data = pd.DataFrame(records, columns=list(RECORDS)).sample(frac=1, random_state=0)
    found = gv.to_periods(data, **NAMES, width=width * unit)
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected, columns=["id", "period", "x", "event"]))


def test_dates_take_a_duration():
    dated = RECORDS.assign(
        **{name: pd.to_datetime(RECORDS[name] + 99 * RECORDS.id, unit="D") for name in ("start", "stop")}
    )
    pd.testing.assert_frame_equal(gv.to_periods(dated, **NAMES, width="30D"), gv.to_periods(RECORDS, **NAMES, width=30))
    for width in (30, "30", "a month"):
        with pytest.raises(gv.InputError, match="with its unit"):
            gv.to_periods(dated, **NAMES, width=width)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [0, 40, 0]}, "Records overlap for id 1"),
        ({"start": [0, 50, 0]}, "gap between records for id 1"),
        ({"stop": [45, 80, -1]}, "stops before it starts for id 2"),
        ({"stop": [45, 80, 0]}, "no length for id 2"),
        ({"stop": [45, 80, np.nan]}, "'stop' is missing for id 2"),
        ({"event": [1, 1, 0]}, "not 0 for id 1"),
        ({"event": ["alive", "dead", "alive"]}, "must be numeric"),
        ({"period": 1}, "have one already"),
    ],
)
def test_records_that_are_refused(change, message):
    with pytest.raises(gv.InputError, match=message):
        gv.to_periods(RECORDS.assign(**change), **NAMES, width=30)


@pytest.mark.parametrize(("width", "message"), [(0, "above 0"), ("30D", "must be a number"), (1e-9, "in the unit")])
def test_widths_that_are_refused(width, message):
    with pytest.raises(gv.InputError, match=message):
        gv.to_periods(RECORDS, **NAMES, width=width)
