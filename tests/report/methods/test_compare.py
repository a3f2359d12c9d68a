"""A comparison has each result's own numbers, and keeps units apart."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import gpsvar as gv

USUAL = ["estimate", "std_err", "ci_lower", "ci_upper", "pvalue"]


@pytest.fixture(scope="module")
def design(cohort):
    return gv.PropensityModel.from_formula("a ~ x + z", cohort).fit().weight()


@pytest.fixture(scope="module")
def doses(cohort):
    return gv.GPSModel.from_formula("dose ~ x + z", cohort, variance="~ z").fit().weight()


@pytest.fixture(scope="module")
def results(cohort, design, doses):
    shifted = gv.PropensityModel.from_formula("a ~ x + z", cohort.assign(z=cohort.z.round(1))).fit().weight()
    return {
        "risk": design.effect("sick ~ x"),
        "by 3": design.effect("Surv(t, dead) ~ 1", horizon=3),
        "rate": design.effect("dead ~ 1", person_time="t"),
        "trend": doses.trend("sick ~ x", per=2),
        "policy": doses.policy("sick ~ x", shift=-1),
        "pool": gv.pool([design.effect("sick ~ x"), shifted.effect("sick ~ x")]),
    }


@pytest.mark.parametrize("scale", ["difference", "ratio"])
def test_the_numbers_are_each_results_own(results, scale):
    frame = gv.compare(results).summary_frame(0.1, scale=scale)
    assert list(frame.index) == list(results) and list(frame.columns[:5]) == USUAL
    for label, result in results.items():
        np.testing.assert_array_equal(frame.loc[label, USUAL], result.summary_frame(0.1).loc[scale, USUAL])


def test_the_counts_are_those_of_the_data(cohort, results):
    frame, treated = gv.compare(results).summary_frame(), cohort[cohort["a"] == 1]
    assert frame.loc["risk", ["events_treated", "rows_treated"]].tolist() == [treated["sick"].sum(), len(treated)]
    assert frame.loc["by 3", "events"] == (cohort["dead"] * (cohort["t"] <= 3)).sum()
    assert frame.loc["rate", "person_time_treated"] == pytest.approx(treated["t"].sum())
    assert frame.loc["trend", ["events", "rows"]].tolist() == [cohort["sick"].sum(), len(cohort)]
    assert np.isnan(frame.loc["trend", "rows_treated"])


def test_subgroups_and_arms_get_a_row_each(cohort, design):
    several = gv.MultinomialModel.from_formula("arm ~ x", cohort).fit().weight().effect("sick ~ 1", by="sex")
    frame = gv.compare({"one": design.effect("y ~ 1"), "several": several}).summary_frame()
    assert len(frame) == 5 and np.isnan(frame.loc[("one", ""), "events"])
    row = frame.loc[("several", "sex = 1: C against A")]
    np.testing.assert_array_equal(row[USUAL], several.summary_frame().loc[(1, "C - A"), USUAL])
    assert row[["rows_treated", "rows_control"]].tolist() == cohort.value_counts(["sex", "arm"])[1][["C", "A"]].tolist()


def test_a_subgroup_with_no_estimate_keeps_its_line(cohort):
    data = cohort.assign(group=np.where((cohort["a"] == 1) & (cohort.index < 20), "lone", "rest"))
    table = gv.compare({1: gv.PropensityModel.from_formula("a ~ x", data).fit().weight().effect("y ~ 1", by="group")})
    assert table.summary_frame()["rows"].isna().tolist() == [True, False]
    assert "no estimate" in str(table.summary())
    assert len(table.plot().axes[0].get_yticklabels()) == 2


def test_units_never_share_an_axis(design, results):
    table = gv.compare(results | {"mean": design.effect("y ~ 1"), "other mean": design.effect("visits ~ 1")})
    assert [ax.get_xlabel() for ax in table.plot().axes] == [
        "Risk difference",
        "Rate difference per unit of t",
        "Risk difference for 2 more dose",
        "Mean difference in y",
        "Mean difference in visits",
    ]
    with pytest.raises(gv.InputError, match="5 panels"):
        table.plot(ax=plt.subplots()[1])
    ratios = gv.compare(results).plot(scale="ratio").axes
    assert [ax.get_xscale() for ax in ratios] == ["log", "log"]
    assert {"risk ratio", "rate ratio"} <= {text.get_text() for text in ratios[0].texts}


def test_it_draws_on_the_callers_axes(results):
    figure, ax = plt.subplots()
    assert gv.compare({"a": results["risk"], "b": results["pool"]}).plot(ax=ax) is figure
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b"]


def test_labels_stay_text(results):
    label = r"<b>$\oops$ & 5%_</b>"
    table = gv.compare({label: results["risk"], ("a", 1): results["trend"]})
    assert list(table.summary_frame().index) == [label, ("a", 1)]
    assert label in str(table.summary()) and "<b>" not in table._repr_html_()
    assert r"\& 5\%\_" in table.summary().as_latex()
    table.plot().canvas.draw()  # it would raise if that were read as mathematics


def test_refusals_give_the_remedy(design, doses, results):
    for given, words in [
        ([results["risk"]], "dict from labels"),
        ({}, "empty"),
        ({"k": pd.DataFrame()}, "'k' is of type DataFrame"),
        ({"k": design.survival("Surv(t, dead) ~ 1")}, "horizon="),
        ({"k": doses.dose_response("y ~ 1")}, "trend"),
        ({"k": doses.policy("y ~ 1", shift=[1, 2])}, "one shift="),
    ]:
        with pytest.raises(gv.InputError, match=words):
            gv.compare(given)
    signed = {"a": design.effect("I(y - 5) ~ 1"), "b": doses.trend("y ~ 1"), "c": doses.policy("I(y - 5) ~ 1", shift=1)}
    with pytest.raises(gv.InputError, match="none for 'a', 'b', 'c'"):
        gv.compare(results | signed).summary_frame(scale="ratio")
    with pytest.raises(gv.InputError, match="none for 'rate', 'trend', 'policy'"):
        gv.compare(results).plot(scale="odds_ratio")


def test_a_label_reaches_the_results_that_know_it(cohort, design, doses):
    other = gv.PropensityModel.from_formula("a ~ x", cohort[["a", "x"]].assign(kg=cohort["y"])).fit().weight()
    table = gv.compare(
        {
            "here": design.effect("dead ~ 1", person_time="t", by="sex"),
            "there": other.effect("kg ~ 1"),
            "trend": doses.trend("sick ~ x"),
        }
    )
    labels = {"t": "years", "sex": "Sex", ("sex", 1): "Female", "kg": "weight", "dose": "PM2.5", "treated": "Quit"}
    axes = table.plot(labels=labels).axes
    assert [ax.get_xlabel() for ax in axes] == [
        "Rate difference per unit of years",
        "Mean difference in weight",
        "Risk difference for 1 more PM2.5",
    ]
    assert [label.get_text() for label in axes[0].get_yticklabels()] == ["here, Sex = 0", "here, Sex = Female"]
    assert {"Quit\nevents/years", "Quit\nrows"} <= {text.get_text() for ax in axes for text in ax.texts}
    with pytest.raises(gv.InputError, match="'dosage', which is no column"):
        table.plot(labels={"dosage": "PM2.5"})
