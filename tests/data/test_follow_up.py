"""Surv(time, event), however it is written and coded."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpsvar as gv
from tests.analyses import assert_same, numbers

RNG = np.random.default_rng(0)
X, DAYS, DIED = RNG.normal(size=200), RNG.integers(1, 400, 200), RNG.integers(2, size=200)
START = pd.Timestamp("2020-01-01")
END = pd.Series(START + pd.to_timedelta(DAYS, "D"))
FIRST = np.arange(200) < 3


def analyse(surv="Surv(time, died)", cause=None, kind=pd.DataFrame, **columns):
    data = kind({"x": X, "a": np.arange(200) % 2, "time": DAYS, "died": DIED} | columns)
    return gv.PropensityModel.from_formula("a ~ x", data).fit().weight().survival(f"{surv} ~ 1", [90, 300], cause=cause)


@pytest.mark.parametrize(
    "case",
    [
        {"died": DIED == 1},
        {"died": np.where(DIED, "Yes", "no")},
        {"died": DIED.astype(str)},
        {"died": pd.Categorical(DIED)},
        {"died": pd.array(DIED, "Int8"), "time": pd.array(DAYS, "Float64")},
        {"died": 3 * DIED, "cause": 3},
        {"kind": pl.DataFrame},
        {"time": DAYS + 0.1 * np.arange(200) - 0.1 * np.arange(200)},
        {"surv": "Surv(event=died, time=time)"},
        {"surv": "Surv(time, died == 2)", "died": DIED + 1},
        {"surv": "Surv(time, died == 'dead')", "died": np.where(DIED, "dead", "lost")},
        {"surv": "Surv((end - start).dt.days, died)", "end": END, "start": START},
        {"surv": "Surv(`days seen`, `is.dead`)", "days seen": DAYS, "is.dead": DIED},
    ],
)
def test_codings_agree(case):
    assert_same(numbers(analyse(**case)), numbers(analyse()))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"time": np.where(FIRST, -1, DAYS)}, "cannot be negative, but 'time' is in 3 rows"),
        ({"time": np.where(FIRST, np.nan, DAYS)}, "'time' is missing in 3 rows"),
        ({"time": np.where(FIRST, np.inf, DAYS)}, "infinite or undefined in 3 rows"),
        ({"died": np.where(FIRST, np.nan, DIED)}, "'died' is missing in 3 rows"),
        ({"time": END}, "holds dates. Give it in the unit that horizon= will have, such as (time - start).dt.days"),
        ({"time": END - START}, "holds durations"),
        ({"surv": "Surv(end - start, died)", "end": END, "start": START}, "(end - start).dt.days"),
        ({"time": END.dt.date}, "holds dates"),
        ({"time": DAYS.astype(str)}, "pd.to_numeric"),
        ({"time": 0 * DAYS}, "leaves no follow-up"),
        ({"died": DIED + 1}, "Surv(time, died == 2) for R's coding"),
        ({"died": np.where(DIED, "Dead", "censored")}, "Surv(time, died == 'Dead') or Surv(time, died == 'censored')"),
        ({"died": DIED + FIRST * DIED + (np.arange(200) > 190)}, "Pass cause=1"),
        ({"died": np.where(FIRST, -9, DIED), "cause": 1}, "has -9, 0, 1. Recode it"),
        ({"died": DIED / 2}, "has 0, 0.5. Recode it"),
        ({"died": 0 * DIED}, "No row has the event"),
        ({"cause": 0}, "cause= must be one of the events"),
        ({"cause": [1]}, "cause= must be one of the events"),
        ({"surv": "Surv(died, time)"}, "Write Surv(time, died)"),
        ({"surv": "Surv(died, time)", "died": DIED + 1}, "Write Surv(time, died)"),
        ({"surv": "Surv(entry, time, died)", "entry": 0}, "Delayed entry and start-stop rows are refused for now"),
        ({"surv": "Surv(time)"}, "Surv takes a time and an event"),
        ({"surv": "Surv(time, died, type='left')"}, "Surv takes a time and an event"),
    ],
)
def test_refusals(case, words):
    with pytest.raises(gv.InputError, match=re.escape(words)):
        analyse(**case)


@pytest.mark.parametrize("cause", [1, 2])
def test_with_a_cause_no_row_need_be_censored(cause):
    result, treated = analyse(cause=cause, died=DIED + 1, x=np.arange(200) // 2), np.arange(200) % 2 == 1
    expected = np.mean(((cause == DIED + 1) & (DAYS <= 90))[treated])
    assert result.summary_frame().loc[(90, "treated"), "estimate"] == pytest.approx(expected)
    assert "No row is censored" in str(result.summary(notes="all"))


VISITS, AGES = DAYS % 6, RNG.uniform(50, 80, 200).round(1)


@pytest.mark.parametrize(
    ("time", "unit"),
    [
        (VISITS * 0.1, 0.1),
        (np.where(FIRST, VISITS / 12, VISITS * (1 / 12)), 1 / 12),
        (VISITS + 0.3 - 0.1 - 0.2, 1),
        ((AGES + VISITS).round(1) - AGES, 1),
        (np.float32(AGES + VISITS * 0.7) - np.float32(AGES), 0.7),
    ],
)
def test_round_off_breaks_no_tie(time, unit):
    def risks(time, times):
        data = pd.DataFrame({"x": X, "a": np.arange(200) % 2, "time": time, "died": DIED})
        design = gv.PropensityModel.from_formula("a ~ x", data).fit().weight()
        curves, effect = (
            design.survival("Surv(time, died) ~ 1", times),
            design.effect("Surv(time, died) ~ x", horizon=times[0]),
        )
        return np.r_[curves.summary_frame()[["estimate", "at_risk"]].stack(), effect.estimate]

    times = np.array([3, 5])
    for asked in times * unit, (times * unit).round(12):
        assert_same(risks(time, asked), risks(VISITS, times))


def test_backticks_do_not_show_in_names():
    result = analyse("Surv(`days seen` * 2, `vital status` == 1)", **{"days seen": DAYS, "vital status": DIED})
    assert result.summary().title == "Risk of vital status == 1 over days seen * 2, by a"
