"""The trend, against least squares, closed forms and known truths."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from scipy.special import expit

import gpsvar as gv
from tests.estimators.cohorts import cohort, said


def fit(data, terms="x + z", **options):
    return gv.GPSModel.from_formula(f"dose ~ {terms}", data, **options).fit()


@pytest.mark.parametrize(("small_sample", "cov_type"), [(True, "HC2"), (False, "HC0")])
@pytest.mark.parametrize("outcome", ["along ~ x + z", "along ~ 1"])
def test_written_terms_give_least_squares(outcome, small_sample, cov_type):
    data, _ = cohort(300)
    trend = fit(data, variance="~ x").weight().trend(outcome, per=10, small_sample=small_sample)
    ols = smf.ols("along ~ dose + x + z", data).fit(cov_type=cov_type)
    np.testing.assert_allclose([trend.estimate, trend.std_err], [10 * ols.params.dose, 10 * ols.bse.dose], rtol=1e-8)


def test_the_ratio_solves_its_equation_and_its_error_is_the_jackknifes():
    data, rng = cohort(400)
    data["died"] = 1.0 * (rng.random(400) < expit(0.3 * (data.dose - 12) + data.x))
    x, dose, died = np.c_[np.ones(400), data.x, data.z], data.dose.to_numpy(), data.died.to_numpy()

    def solve(weights):
        u = dose - x @ np.linalg.solve(x.T * weights @ x, x.T * weights @ dose)
        return optimize.brentq(lambda b: np.sum(weights * u * died * np.exp(-b * u)), -2, 2, xtol=1e-13)

    row = fit(data).weight().trend("died ~ 1", small_sample=False).summary_frame().loc["ratio"]
    assert np.log(row.estimate) == pytest.approx(solve(np.ones(400)))
    slopes = [(solve(1 + 1e-5 * (data.index == i)) - np.log(row.estimate)) / 1e-5 for i in range(400)]
    assert row.std_err == pytest.approx(np.linalg.norm(slopes), rel=1e-3)


@pytest.mark.parametrize(("gps", "outcome"), [("x + I(x**2)", "y ~ z"), ("x", "y ~ x + I(x**2)"), ("x", "y")])
def test_either_model_may_be_wrong(gps, outcome):
    data, rng = cohort(20_000)
    data["dose"] += data.x**2
    data["y"] = rng.poisson(np.exp(0.1 * (data.dose - 10) - 0.3 * data.x**2))
    row = fit(data, gps).weight().trend(outcome, family="poisson").summary_frame().loc["ratio"]
    assert abs(np.log(row.estimate) - 0.1) < 3 * row.std_err < 0.02


def test_a_range_takes_the_mean_dose_of_its_own_rows():
    data, _ = cohort(500)
    trend = fit(data).weight(dose_range=(9, None)).trend("along ~ x + z")
    assert trend.estimate == pytest.approx(smf.ols("along ~ dose + x + z", data[data.dose >= 9]).fit().params.dose)
    assert f"leaves out {np.sum(data.dose < 9)} rows" in said(trend)


def test_it_is_the_same_after_weights_and_matching():
    model = fit(cohort(400)[0])
    first, second = (design.trend("along").summary_frame() for design in (model.weight(), model.match()))
    assert first.equals(second)


@settings(max_examples=10)
@given(st.floats(0.01, 100), st.floats(-50, 50))
def test_the_unit_and_origin_of_the_dose_do_not_matter(unit, origin):
    data, _ = cohort(200)
    data["died"] = data.along > 10
    first = fit(data).weight().trend("died ~ x").summary_frame()
    second = fit(data.assign(dose=origin + unit * data.dose)).weight().trend("died ~ x", per=unit).summary_frame()
    np.testing.assert_allclose(first, second, rtol=1e-5)


def test_subgroups_are_compared_and_a_ratio_may_not_exist():
    data, rng = cohort(2000)
    data["old"] = data.z > 0
    data["y"] = data.dose * data.old + data.noise
    data["rare"] = np.where(data.old, rng.random(2000) < 0.1, data.dose - data.x > 15)
    design = fit(data).weight()
    trend = pickle.loads(pickle.dumps(design.trend("y", by="old")))
    np.testing.assert_allclose(trend.estimate, [0, 1], atol=0.06)
    assert trend.test_interaction().pvalue < 1e-9
    assert len(trend.plot().axes[0].get_yticks()) == 3  # with the overall line
    rare = design.trend("rare ~ x", by="old")
    assert rare.summary_frame().estimate.isna().tolist() == [False, True, False, False]
    assert "no finite ratio" in said(rare)


@pytest.mark.parametrize("per", [0, "10", np.nan, [1, 2]])
def test_per_is_one_number(per):
    with pytest.raises(gv.InputError, match="per"):
        fit(cohort(100)[0]).weight().trend("along", per=per)


@pytest.mark.slow
def test_intervals_allow_for_the_large_costs_that_a_sample_missed():
    """HC2's upper limit often lies below the truth, since a low estimate comes with a small error."""
    too_low = []
    for seed in range(200):
        x, z, spread, noise = np.random.default_rng(seed).standard_normal((4, 300))
        dose = x / 2 + spread
        data = pd.DataFrame({"x": x, "z": z, "dose": dose, "cost": np.exp(0.3 * dose + x / 2 + 1.2 * noise - 0.72)})
        upper = fit(data, variance="~ 1").weight(rebalance=False).trend("cost ~ x + z").conf_int()[1]
        ols = smf.ols("cost ~ dose + x + z", data).fit(cov_type="HC2")
        too_low.append(np.array([upper, ols.conf_int().at["dose", 1]]) < 0.3 * np.exp((0.3**2 + 0.65**2) / 2))
    ours, plain = np.mean(too_low, axis=0)
    assert ours < min(0.07, plain - 0.02)


def test_a_trend_that_few_rows_carry_has_few_degrees_of_freedom():
    x, z, spread, noise = np.random.default_rng(0).standard_normal((4, 1000))
    dose = x / 2 + spread
    design = fit(pd.DataFrame({"x": x, "z": z, "dose": dose, "even": noise, "few": noise + 30 * (z > 2.4) * dose}))
    rows = [design.weight().trend(f"{name} ~ x + z").summary_frame().loc["difference"] for name in ("even", "few")]
    even, few = ((row.ci_upper - row.estimate) / row.std_err for row in rows)
    assert even < 2 < 2.1 < few


def test_few_events_along_a_skewed_dose_reach_further_up():
    """A sample with no event at the far doses has a low estimate and a small error."""
    too_low = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        x, dose = rng.standard_normal(600), rng.lognormal(1, 0.7, 600)
        data = pd.DataFrame({"x": x, "dose": dose, "y": rng.random(600) < 0.011 + 0.004 * dose})
        trend = fit(data, "x", variance="~ 1").weight(rebalance=False).trend("y ~ 1")
        too_low.append([upper < 0.004 for upper in (trend.conf_int()[1], trend.estimate + 2.5 * trend.std_err)])
    ours, plain = np.sum(too_low, axis=0)
    assert ours <= 3 < plain  # 1.5 are expected


@pytest.mark.parametrize("per", [1, -10])
def test_a_skewed_interval_ends_at_zero_at_the_level_of_its_p_value(per):
    rng = np.random.default_rng(0)
    x, dose = rng.standard_normal(600), rng.lognormal(1, 0.7, 600)
    data = pd.DataFrame({"x": x, "dose": dose, "y": rng.random(600) < 0.1 / dose})
    trend = fit(data, "x").weight().trend("y ~ 1", per=per)
    low, high = trend.conf_int(trend.pvalue)
    assert min(abs(low), abs(high)) < 1e-6 * (high - low) < 1e-6 * 1.9 * abs(trend.estimate)
    assert gv.pool([trend, trend]).conf_int()[per > 0] == pytest.approx(trend.conf_int()[per > 0])
