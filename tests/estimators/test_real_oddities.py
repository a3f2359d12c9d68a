"""Data that look like a fault and are none, and faults that look like data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import gpsvar as gv
from gpsvar.numerics.outliers import tame_range
from tests.analyses import fit


def cohort(n=2000):
    rng = np.random.default_rng(0)
    x, noise, spread = rng.standard_normal((3, n))
    a, dose, years = rng.random(n) < expit(0.6 * x), 10 + 0.3 * x + spread, rng.uniform(0.5, 2, n)
    count = rng.poisson(years * np.exp(-1 + 0.5 * a + 0.2 * (dose - 10) + 0.3 * x))
    return pd.DataFrame(
        {"x": x, "a": a, "dose": dose, "y": a + dose / 2 + x + noise, "years": years, "count": count}
    ), rng


def said(result):
    return " ".join(result.summary().notes)


def test_a_long_tail_of_costs_is_not_wild():
    rng = np.random.default_rng(0)
    costs = (rng.random((200, 1000)) < 0.1) * np.exp(1.5 * rng.standard_normal((200, 1000)))
    assert np.mean([tame_range(y)[1] < y.max() for y in costs]) < 0.03


@pytest.mark.parametrize(("column", "rows"), [("y", 8), ("y", 200), ("x", 60)])
def test_a_code_is_named_however_many_rows_have_it(kind, column, rows):
    data, _ = cohort()
    data.loc[: rows - 1, column] = 999
    design = fit(kind, data, "x").weight()
    assert f"{column} is 999" in said(design.effect("y") if kind == "binary" else design.dose_response("y"))


@pytest.mark.parametrize("column", ["years", "count"])
def test_a_wild_count_or_person_time_is_named_and_carries_no_ratio(kind, column):
    data, _ = cohort()
    data.loc[0, column] = 9999
    design = fit(kind, data, "x").weight()
    if kind == "binary":
        result, truth = design.effect("count", person_time="years"), np.exp(0.5)
        row = result.summary_frame().loc["ratio"]
    else:
        result, truth = design.dose_response("count", person_time="years"), np.exp(0.4)
        row = result.contrast(11, 9, scale="ratio")
    assert f"{column} is 9999 in row 0" in said(result)
    assert 1 < row.estimate < 1.2 * truth


def test_a_separate_group_of_high_doses_has_its_own_slope():
    data, rng = cohort()
    data.loc[:29, "dose"] = rng.uniform(25, 35, 30)
    data["y"] = data.dose / 2 + data.x + rng.standard_normal(2000)
    row = fit("dose", data, "x").weight().dose_response("y").contrast(33, 27)
    assert row.ci_lower < 3 < row.ci_upper
    assert row.estimate == pytest.approx(3, abs=1)


def test_person_time_follows_a_hazard_that_is_u_shaped_in_the_dose():
    data, rng = cohort(20_000)

    def hazard(dose):
        return np.exp(-2 + 1.2 * data.x + 0.5 * np.minimum((dose - 10) ** 2, 4))

    def rate(dose):
        risk = -np.expm1(-5 * hazard(dose))
        return risk.mean() / (risk / hazard(dose)).mean()

    time = rng.exponential(size=len(data)) / hazard(data.dose)
    design = fit("dose", data.assign(died=time < 5, years=time.clip(upper=5)), "x").weight()
    row = design.dose_response("died", person_time="years").contrast(11.5, 10, scale="ratio")
    assert row.ci_lower < rate(11.5) / rate(10) < row.ci_upper


@pytest.mark.parametrize("doses", [None, [9, 10, 11]])
def test_a_small_subgroup_does_not_narrow_the_others_doses(doses):
    data, _ = cohort()
    data["unit"] = np.where(data.dose.rank() > 1975, "top", np.where(data.index % 2, "odd", "even"))
    curve = fit("dose", data, "x").weight().dose_response("y", by="unit", doses=doses)
    frame = curve.summary_frame()
    assert curve.doses.min() <= 9
    assert frame.loc[["odd", "even"]].notna().all(axis=None)
    assert frame.loc["top"].isna().all(axis=None)
    assert "no estimate where unit is top" in said(curve)


def test_no_control_carries_much_of_a_small_treated_groups_correction():
    data, rng = cohort()
    data["a"] = data.index < 200
    scores = np.where(data.index == 500, 0.985, 0.1 + 0.01 * data.a)
    data["y"] = rng.standard_normal(2000)
    shifts = [
        gv.from_scores("a ~ x", data.assign(y=data.y.mask(data.index == 500, y)), scores)
        .weight(estimand="ATT")
        .effect("y")
        .estimate
        for y in (0, 2)
    ]
    assert abs(shifts[1] - shifts[0]) < 2 * 0.03  # its own weight is a quarter of the controls'


@given(st.lists(st.sampled_from([0, 1, 2, 3, 5, 8, 30, 999, -999]), min_size=10, max_size=120))
def test_the_tame_range_holds_most_values_and_mirrors(values):
    x = np.array(values, dtype=float)
    low, high = tame_range(x)
    assert max(np.sum(x < low), np.sum(x > high)) <= max(0.02 * len(x), 1)
    assert tame_range(-x) == (-high, -low)
