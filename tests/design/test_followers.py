"""A design for long data: its weights, flow, balance and Table 1, against pandas and statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import gpsvar as gv
from gpsvar.studies.periods import simulate
from tests.estimators.test_msm import LONG, REFERENCE, TREATMENT, chance, design_of, measured

EVENT, REGISTRY = "Surv(period, event)", "a ~ lag(a) + w1 + w2 + l1 + l2"


@pytest.fixture(scope="module")
def cohort():
    data = pd.read_csv(REFERENCE / "periods.csv")
    data = data.assign(first=data.period == 0, last=data.groupby("id").a.shift(fill_value=0))
    return data.assign(own=chance("a ~ last + first + w1 + l1 + l2", data), lost=1 * data.event.isna())


def test_frame_has_the_weights_so_far_in_any_row_order(cohort):
    design = design_of(cohort.sample(frac=1, random_state=0))
    always = (cohort.a / cohort.own).groupby(cohort.id).cumprod()
    np.testing.assert_allclose(design.to_frame().sort_index().weights_always, always, rtol=1e-7)

    stays = ((1 - cohort.lost) / chance("lost ~ a + l1 + l2", cohort)).groupby(cohort.id).cumprod()
    with_losses = design.to_frame(EVENT, censoring="l1 + l2").sort_index()
    np.testing.assert_allclose(with_losses.weights_always, always * stays, rtol=1e-6)
    with pytest.raises(gv.InputError, match="need an outcome"):
        design.to_frame(censoring="l1")


def test_flow_accounts_for_everyone(cohort):
    design = design_of(cohort)
    table = design.flow(EVENT, censoring="l1 + l2").table.loc["never"]
    followers = cohort[cohort.groupby("id").a.cummax() == 0].groupby("period")
    assert table.followers.tolist() == followers.size().tolist()
    assert table.events.tolist() == followers.event.sum().tolist()
    assert table.lost.tolist() == followers.lost.sum().tolist()
    assert (table.at_risk - table.deviated).tolist() == table.followers.tolist()
    assert (table.followers - table.events - table.lost).tolist()[:-1] == table.at_risk.tolist()[1:]

    plain = design.flow().table.loc["never"]
    weights = ((1 - cohort.a) / cohort.own).groupby(cohort.id).cumprod()
    np.testing.assert_allclose(plain.ess, weights.groupby(cohort.period).agg(lambda w: w.sum() ** 2 / (w @ w)))
    assert plain.ended.tolist()[:-1] == (table.events + table.lost).tolist()[:-1]


def test_balance_is_that_of_one_time_point_within_a_period_and_last_treatment(cohort):
    data = cohort.assign(sw=(chance("a ~ last + first", cohort) / cohort.own).groupby(cohort.id).cumprod())
    expected = gv.balance("a ~ w1 + l1 + l2", data.query("period == 2 and last == 1"), weights="sw").table
    table = design_of(cohort).balance().table.xs((2, "treated", "treated - control"))
    np.testing.assert_allclose(table.loc[expected.index, ["before", "after"]], expected[["before", "after"]], atol=1e-7)


@pytest.mark.parametrize(
    ("name", "formula", "terms", "verdict"),
    [
        ("routine", REGISTRY, None, "balanced"),
        ("bent", REGISTRY, None, "not balanced"),
        ("routine", "a ~ lag(a) + w1 + w2 + l2", "l1", "not balanced"),
    ],
)
def test_verdict_for_arms(name, formula, terms, verdict):
    assert design_of(simulate(name, n=3000), formula).balance(terms=terms).verdict == verdict


def test_a_dose_whose_spread_follows_a_covariate_needs_a_variance_model():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(range(3000), 2), "period": [0, 1] * 3000, "x": rng.uniform(-1, 1, 6000)})
    data["a"] = 0.3 * data.x + np.exp(0.4 * data.x) * rng.normal(size=6000)
    right = design_of(data, "a ~ lag(a) + x", gv.GPSModel)
    wrong = design_of(data, "a ~ lag(a) + x", gv.GPSModel, variance="~ 1")
    assert right.balance().verdict == "balanced"
    assert wrong.balance().verdict == "not balanced"
    assert "(spread)" in wrong.summary().notes[0]
    assert right.to_frame().weights.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_a_right_model_is_seldom_failed():
    verdicts = [design_of(simulate("routine", 500, seed), REGISTRY).balance().verdict for seed in range(30)]
    assert verdicts.count("not balanced") <= 2


def test_table_one_is_that_of_the_first_period(cohort):
    table = design_of(cohort).table_one(["w1", "l2"]).summary_frame()
    start = gv.PropensityModel.from_formula("a ~ w1 + l2", cohort[cohort.period == 0]).fit().weight()
    pd.testing.assert_frame_equal(table["Before"], start.table_one().summary_frame()["Before"])
    with pytest.raises(gv.InputError, match="first period"):
        design_of(cohort.assign(a=cohort.a * (cohort.period > 0)), "a ~ w1").table_one()


def test_names_stay_text_and_a_strategy_may_have_no_followers(cohort):
    fit = gv.PropensityModel.from_formula(TREATMENT, cohort, **LONG).fit()
    design = pickle.loads(pickle.dumps(fit.weight(strategies={"<b>$\\x$": 1, "no one": "a == 0"})))
    design.flow().plot().canvas.draw()
    design.plot().canvas.draw()
    assert "<b>" not in design._repr_html_() + design.flow().as_html()
    assert repr(design) == f"<Strategies: weights for 2 strategies of a, {cohort.id.nunique():,} people, 4 periods>"
    plt.close("all")


def test_three_arms_are_compared_in_pairs_after_each():
    design = design_of(measured(np.random.default_rng(0), 1500, "arms"), "a ~ lag(a) + x", gv.MultinomialModel)
    balance = design.balance()
    assert len(balance.table.xs((1, "x"), level=["period", "covariate"])) == 9
    assert balance.overall.xs("x", level="covariate").before.abs().max() > 0.4
    assert balance.verdict != "not balanced"
