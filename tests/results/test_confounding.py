"""E-values and bounds, against closed forms, least squares and a jackknife."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge

import gpsvar as gv
from gpsvar.studies.missing_data import hidden_confounder
from tests.estimators.cohorts import cohort, said

DATA = cohort(500)[0].assign(
    died=lambda d: d.y > 1,
    years=lambda d: np.exp(-d.y / 2).clip(upper=2),
    ended=lambda d: d.years < 2,
    site=np.arange(500) % 40,
    sw=1 + np.arange(500) % 3,
    old=lambda d: d.z > 0,
    drug=lambda d: np.where(d.a == 1, "A", np.where(d.dose > 10, "B", "C")),
)


def scores(terms="x + z", data=DATA, **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def gps(**options):
    return gv.GPSModel.from_formula("dose ~ x + z", DATA, **options).fit()


def e_value(ratio):
    ratio = max(ratio, 1 / ratio)
    return ratio + np.sqrt(ratio * (ratio - 1))


def by_hand(data, terms, estimand="ATE"):
    """The effect, σ², and ν² as the scores imply it and as DoubleML defines it."""
    x, a, y = np.column_stack([np.ones(len(data)), data[terms]]), data.a.to_numpy(), data.y.to_numpy()
    coef = np.zeros(x.shape[1])
    for _ in range(7):
        e = 1 / (1 + np.exp(-x @ coef))
        coef += np.linalg.solve(x.T * (e * (1 - e)) @ x, (a - e) @ x)
    control, treated = (x @ np.linalg.lstsq(x[a == arm], y[a == arm])[0] for arm in (0, 1))
    residuals = y - np.where(a, treated, control)
    own, tilt = (1, 1) if estimand == "ATE" else (a / a.mean(), e / a.mean())
    alpha = tilt * (a / e - (1 - a) / (1 - e))
    effect = np.mean(own * (treated - control) + alpha * residuals)
    implied = np.mean(own * tilt / (e * (1 - e)))
    return effect, np.mean(residuals**2), implied, 2 * implied - np.mean(alpha**2)


def test_e_values_have_the_closed_form():
    design = scores().weight()
    risk, protective, amount = design.effect("died"), design.effect("I(y < 1)"), design.effect("y")
    for effect, limit in ((risk, "ci_lower"), (protective, "ci_upper")):
        np.testing.assert_allclose(
            effect.e_value(), effect.summary_frame().loc["ratio", ["estimate", limit]].map(e_value)
        )
    ratios = np.exp(0.91 * np.array([amount.estimate, amount.conf_int()[0]]) / DATA.y.std())
    np.testing.assert_allclose(amount.e_value(), list(map(e_value, ratios)))
    assert design.effect("noise").e_value(alpha=0.001)["limit"] == 1


def test_a_curve_has_the_e_value_of_a_contrast():
    curve = gps().weight().dose_response("I(along > 10)")
    assert curve.e_value(12, 9)["estimate"] == pytest.approx(e_value(curve.contrast(12, 9, scale="ratio").estimate))


def test_a_linear_trend_has_cinelli_and_hazletts_values():
    ols = smf.ols("along ~ dose + x + z", DATA).fit()
    f = ols.tvalues.dose / np.sqrt(ols.df_resid)
    found = gps().weight().trend("along ~ x + z", per=-3).sensitivity(0.2, 0.1)
    assert found.robustness_value == pytest.approx((np.sqrt(f**4 + 4 * f**2) - f**2) / 2)
    bias = ols.bse.dose * np.sqrt(0.2 * 0.1 / 0.9 * ols.df_resid)
    np.testing.assert_allclose(found.summary_frame().estimate, -3 * ols.params.dose + np.array([-3, 3]) * bias)


@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
def test_bounds_and_their_errors(estimand):
    def bounds(data):
        effect, sigma, *nu = by_hand(data, ["x", "z"], estimand)
        return effect + np.array([-1, 1]) * np.sqrt(sigma * max(nu) * 0.5 * 0.4 / 0.6)

    effect = scores().weight(estimand=estimand).effect("y ~ x + z")
    found = effect.sensitivity(0.5, 0.4).summary_frame()
    assert np.ptp(found.estimate) == pytest.approx(np.ptp(bounds(DATA)))
    assert found.estimate.mean() == pytest.approx(effect.estimate)
    if estimand == "ATE":  # a few controls carry the ATT's ν, and on so few rows the jackknife's error is 10% larger
        left_out = np.array([bounds(DATA.drop(i)) for i in DATA.index])
        np.testing.assert_allclose(found.std_err, left_out.std(axis=0) * np.sqrt(499), rtol=0.07)


def test_a_benchmark_refits_both_models():
    (_, sigma, nu, _), (_, short_sigma, short_nu, _) = by_hand(DATA, ["x", "z"]), by_hand(DATA, ["x"])
    found = scores().weight().effect("y ~ x + z").sensitivity(benchmark="z", multiple=0.5)
    expected = [(short_sigma / sigma - 1) / 2, (nu / short_nu - 1) / 2]
    np.testing.assert_allclose([found.outcome_share, found.treatment_share], expected, rtol=1e-6)


@pytest.mark.parametrize("terms", ["x", "x + z"])
@pytest.mark.parametrize("treatment", ["a", "dose"])
def test_a_benchmark_leaves_the_default_model_with_the_predictions_that_it_gave(treatment, terms):
    """The outcome is linear, so the default model's residuals are about those of least squares."""
    data = DATA.assign(y=DATA.x + np.random.default_rng(5).normal(size=len(DATA)))
    model = gv.PropensityModel if treatment == "a" else gv.GPSModel
    design = model.from_formula(f"{treatment} ~ {terms}", data).fit().weight()
    result = design.effect("y") if treatment == "a" else design.trend("y")
    short, full = (smf.ols(f"y ~ {treatment} + {terms}{less}", data).fit().ssr for less in (" - x", ""))
    found = result.sensitivity(benchmark="x", multiple=0.1).outcome_share
    assert found == pytest.approx(0.1 * (short / full - 1), rel=0.1)


def test_one_large_weight_does_not_take_away_a_benchmarks_strength():
    rng = np.random.default_rng(6)
    x, z = rng.normal(size=(2, 1000))
    a = rng.random(1000) < 1 / (1 + np.exp(-1.2 * x - 0.3 * z))
    data = pd.DataFrame({"x": x, "z": z, "a": 1 * a, "y": 0.7 * x + rng.normal(size=1000)})
    assert by_hand(data, ["x", "z"])[3] < 4  # the least that ν² can be
    found = scores(data=data).weight().effect("y ~ x + z").sensitivity(benchmark="x")
    # For a normal logit of variance v, ν² = 2 + 2·exp(v/2). Over data sets this share has a deviation of 0.13.
    assert found.treatment_share == pytest.approx((1 + np.exp(1.53 / 2)) / (1 + np.exp(0.09 / 2)) - 1, abs=0.13)


@pytest.mark.parametrize("kind", ["common", "periods", "rare", "recurrent"])
def test_the_rate_of_a_common_first_event_is_a_hazard(kind):
    data = DATA.assign(person=DATA.index, ended=DATA.ended * 1)
    if kind == "periods":  # each person's follow-up in ten rows, with any event in the last
        data = data.loc[data.index.repeat(10)].reset_index(drop=True)
        data = data.assign(years=data.years / 10, ended=data.ended * (data.index % 10 == 9))
    data["ended"] *= {"rare": data.index % 8 == 0, "recurrent": 1 + data.index % 2}.get(kind, 1)
    effect = scores(data=data, cluster="person").weight().effect("ended ~ x", person_time="years")
    ratio = effect.summary_frame().at["ratio", "estimate"]
    if kind in ("common", "periods"):
        ratio = (1 - 0.5**ratio**0.5) / (1 - 0.5**ratio**-0.5)
    assert effect.e_value()["estimate"] == pytest.approx(e_value(ratio))


def test_a_shifts_scale_is_that_of_the_normal_density_ratio():
    data, _ = cohort(20_000)
    policy = gv.GPSModel.from_formula("dose ~ x", data).fit().weight().policy("along ~ x + z", shift=1)
    assert np.ptp(policy.sensitivity(0.5, 0.5).summary_frame().estimate) == pytest.approx(
        np.sqrt(2 * np.expm1(0.25)), rel=0.03
    )


@settings(max_examples=5)
@given(st.floats(0.01, 100))
def test_the_robustness_values_are_where_the_bound_and_its_limit_reach_zero(unit):
    effect = scores(data=DATA.assign(y=-unit * DATA.y), cluster="site").weight().effect("y ~ x")
    found = effect.sensitivity()
    for share, column in ((found.robustness_value, "estimate"), (found.robustness_limit, "ci_upper")):
        assert effect.sensitivity(share, share).summary_frame().at["upper", column] == pytest.approx(0, abs=1e-8 * unit)
    np.testing.assert_allclose(effect.sensitivity(0, 0).summary_frame().iloc[0, 2:], effect.conf_int(0.1))


def test_sampling_weights_count_as_copies():
    copies = DATA.loc[DATA.index.repeat(DATA.sw)]
    first, second = (
        fit.weight(estimand="ATO").effect("y ~ x + z").sensitivity(benchmark="z", multiple=0.2).summary_frame().estimate
        for fit in (scores(sampling_weights="sw"), scores(data=copies))
    )
    np.testing.assert_allclose(first, second)


RESULTS = {
    "matched": lambda: scores().match(caliper=0.2).effect("y ~ 1"),
    "strata": lambda: scores().calibrate().stratify(estimand="ATT").effect("died"),
    "horizon": lambda: scores(cluster="site").weight(score_range=(0.2, 0.8)).effect("Surv(years, ended)", horizon=1),
    "rate": lambda: scores().weight().effect("ended", person_time="years"),
    "learners": lambda: gv.cross_fit("a ~ x + z", DATA, LogisticRegression()).weight().effect("y", learner=Ridge()),
    "arms": lambda: gv.MultinomialModel.from_formula("drug ~ x + z", DATA).fit().weight().effect("y", by="old"),
    "trend": lambda: gv.cross_fit("dose ~ x + z", DATA, Ridge()).weight().trend("along", by="old"),
    "limit": lambda: gps(variance="~ x").match().policy("along ~ 1", at_most=11),
    "pool": lambda: gv.pool([scores(data=DATA[k:]).weight().effect("y ~ x + z") for k in (0, 9)]),
}


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_has_bounds_about_its_estimate(name):
    result = pickle.loads(pickle.dumps(RESULTS[name]()))
    found = result.sensitivity(benchmark="x", multiple=0.2)
    bounds = found.summary_frame().estimate.to_numpy().reshape(-1, 2)
    np.testing.assert_allclose(bounds.mean(axis=1), np.ravel(result.estimate))
    assert np.ptp(bounds, axis=1).max() > 0
    assert "0.2 times as strong as x" in said(found)
    assert len(found.plot().axes) == len(bounds) == len(pd.DataFrame(np.atleast_2d(result.e_value())))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outcome_share": 3}, "0.03"),
        ({"treatment_share": -0.1}, "treatment_share"),
        ({"benchmark": "xx"}, "Did you mean 'x'"),
        ({"benchmark": "x", "outcome_share": 0.1}, "one way"),
        ({"multiple": 2}, "one way"),
        ({"benchmark": "x", "multiple": 5}, "multiple= below"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(gv.InputError, match=words):
        scores().weight().effect("y ~ x + z").sensitivity(**options)


def test_imported_scores_cannot_be_refitted():
    with pytest.raises(gv.InputError, match="made elsewhere"):
        gv.from_scores("a ~ x + z", DATA, scores().scores).weight().effect("y").sensitivity(benchmark="x")


def test_the_bound_on_a_trend_is_the_bias_of_a_linear_confounder():
    table = hidden_confounder(reps=6)
    assert table.at["trend", "bound"] == pytest.approx(0.4 * 0.5 / 1.16, rel=0.03)
    assert (table["limits cover"] > 0.6).all()
