"""Summaries, paragraphs and plots agree with each other, and use a reader's words."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import gpsvar as gv

LABELS = {
    "a": "Drug",
    ("a", 1): "$1 & $2",
    ("a", 0): "_none",
    "y": "<b>Gain</b>",
    "dose": "50% & _",
    "sex": "Sex",
    ("sex", 1): "$x$",
    ("arm", "B"): "Beta",
    "dead": "Death",
    "t": "Years",
}


def scores(data):
    return gv.PropensityModel.from_formula("a ~ x + z", data).fit()


def arms(data):
    return gv.MultinomialModel.from_formula("arm ~ x + z", data).fit()


def gps(data):
    return gv.GPSModel.from_formula("dose ~ x + z", data, variance="~ 1").fit()


def said(summary):
    return " ".join(str(summary).split())


def matched(data):
    return gps(data).match(dose_caliper=0.5, gps_weight=1)


ROBUST = {
    "weights": (lambda d: scores(d).weight().effect("y ~ x"), True),
    "several arms": (lambda d: arms(d).weight().effect("y ~ x"), True),
    "no model": (lambda d: scores(d).weight().effect("y ~ 1"), False),
    "overlap": (lambda d: scores(d).weight(estimand="ATO").effect("y ~ x"), False),
    "matches": (lambda d: scores(d).match().effect("y ~ x", by="sex"), False),
    "strata": (lambda d: scores(d).stratify().effect("y ~ x"), False),
    "matched survival": (lambda d: scores(d).match().survival("Surv(t, dead) ~ x"), False),
    "curve": (lambda d: gps(d).weight().dose_response("y ~ x"), True),
    "matched curve": (lambda d: matched(d).dose_response("y"), False),
    "trend, which uses no matches": (lambda d: matched(d).trend("y ~ x"), True),
}


@pytest.mark.parametrize("name", ROBUST)
def test_a_summary_and_its_paragraph_agree_on_double_robustness(cohort, name):
    run, robust = ROBUST[name]
    result = run(cohort)
    assert ("doubly robust" in said(result.summary(notes="all"))) == robust
    assert ("doubly robust" in result.methods().split("\n")[0]) == robust


def test_the_paragraph_has_the_tests_that_the_summary_reports(cohort):
    design = scores(cohort).weight()
    assert "tested on the ratio scale and the difference scale by" in design.effect("sick ~ x", by="sex").methods()
    assert "tested on the difference scale by" in design.effect("y ~ x", by="sex").methods()
    assert "modification" not in design.effect("sick ~ x").methods()
    assert "modification" not in gps(cohort).weight().policy("y ~ x", shift=[1, 2], by="sex").methods()
    assert "test of a flat curve" in gps(cohort).weight().dose_response("y ~ x").methods()


def test_a_sensitivity_says_what_it_bounds(cohort):
    design = gps(cohort).weight()
    trend = said(design.trend("y ~ x", per=10).sensitivity().summary())
    assert "effect of 10 more dose on y" in trend
    assert "of the dose's variance" in trend
    policy = said(design.policy("y ~ x", at_most=11).sensitivity().summary())
    assert "effect of having dose held to at most 11 on y" in policy
    assert "of the variance of the weights" in policy


@pytest.mark.parametrize("ask", [lambda d: d.trend("y ~ x"), lambda d: d.policy("y ~ x", shift=0.2)])
def test_few_degrees_of_freedom_are_explained_for_a_dose(cohort, ask):
    few = gv.GPSModel.from_formula("dose ~ x + z", cohort, variance="~ 1", cluster="region").fit()
    assert "degrees of freedom" in said(ask(few.weight()).summary(notes="all"))
    assert "degrees of freedom" not in said(ask(gps(cohort).weight()).summary(notes="all"))


def test_balance_explains_a_figure_beyond_its_threshold(cohort):
    design = gps(cohort).weight()
    along = design.balance().by_dose.abs().max().max()
    tight = design.balance(threshold=0.99 * along)
    assert not tight.balanced
    assert "cannot tell" in said(tight.summary())
    assert "cannot tell" not in said(design.balance(threshold=0.5).summary())


def test_latex_has_no_empty_heading(cohort):
    latex = scores(cohort).weight().table_one().as_latex()
    assert r"\textbf{}" not in latex
    assert "After: SMD \\\\\n\\midrule\nRows" in latex


def test_a_category_order_chooses_the_level_in_table_one(cohort):
    sex = cohort["sex"].map({0: "Female", 1: "Male"})
    for column, shown in ((sex, "Male"), (pd.Categorical(sex, ["Male", "Female"]), "Female")):
        assert f"sex: {shown}," in said(scores(cohort.assign(sex=column)).weight().table_one(["sex"]))


# What is plotted, and pieces of its text, split at "|". A dollar sign is escaped so as not to start mathematics.
PLOTS = {
    "overlap": (lambda d: scores(d).weight(), r"score for Drug|\$1 & \$2 (| _none ("),
    "overlap of arms": (lambda d: arms(d).weight(), "arm = Beta"),
    "weights": (lambda d: gps(d).weight(), "50% & _"),
    "forest": (
        lambda d: scores(d).weight().effect("y ~ x", by="sex"),
        r"<b>Gain</b>: mean difference, \$1 & \$2 against _none|Sex|\$x\$|Overall",
    ),
    "forest of arms": (lambda d: arms(d).weight().effect("y ~ x", by="sex"), r"\$x\$: Beta against A|Overall: Beta"),
    "horizon": (lambda d: scores(d).weight().effect("Surv(t, dead) ~ x", horizon=3), "Death by Years = 3|Drug"),
    "survival": (lambda d: scores(d).weight().survival("Surv(t, dead) ~ 1"), r"\$1 & \$2|_none|Years"),
    "curve": (lambda d: gps(d).weight().dose_response("y ~ x", by="sex"), r"Mean <b>Gain</b>|50% & _|Sex = \$x\$"),
    "trend": (lambda d: gps(d).weight().trend("y ~ x"), "<b>Gain</b>: mean difference for 1 more 50% & _"),
    "policy": (lambda d: gps(d).weight().policy("y ~ x", shift=1), "50% & _ shifted by 1|<b>Gain</b>"),
    "policies": (lambda d: gps(d).weight().policy("y ~ x", shift=[1, 2], by="sex"), r"50% & _ shifted|Sex = \$x\$"),
}


@pytest.mark.parametrize("name", PLOTS)
def test_one_dict_of_labels_serves_the_plots(cohort, name):
    make, pieces = PLOTS[name]
    result = make(cohort)
    figure = result.plot(labels=LABELS)
    text = "\n".join(each.get_text() for each in figure.findobj(Text))
    plt.close(figure)
    assert [piece for piece in pieces.split("|") if piece not in text] == []
    with pytest.raises(ValueError, match="no column of the data"):
        result.plot(labels={"nothing": "Here"})


def test_labels_cannot_merge_two_curves_or_two_columns(cohort):
    with pytest.raises(ValueError, match="different names"):
        gps(cohort).weight().dose_response("y ~ x", by="sex").plot(labels={("sex", 0): "1"})
    with pytest.raises(ValueError, match="different names"):
        scores(cohort).weight().effect("y ~ x").plot(labels={"treated": "Control"})


def test_a_curve_says_why_its_intervals_are_long():
    x, spread, y = np.random.default_rng(0).standard_normal((3, 600))
    data = pd.DataFrame({"x": x, "dose": x / 10 + spread, "y": y, "site": np.arange(600) % 6})
    for cluster, few in [(None, False), ("site", True)]:
        curve = gv.GPSModel.from_formula("dose ~ x", data, cluster=cluster).fit().weight().dose_response("y")
        assert any("carry the curve" in note for note in curve.summary().notes) == few
