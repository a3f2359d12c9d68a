"""Risks over time against R, brute force, derivatives and what cannot matter."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.duration.hazard_regression import PHReg

import gpsvar as gv
from tests.analyses import assert_same, numbers

TERMS = "x1 + x2 + male + region"
MODELS = ["", " ~ 1", " ~ x1 + male"]
TIMES = [2, 5, 7]


def scores(data, terms=TERMS, **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def row(result, name):
    return result.summary_frame().xs(name, level=-1)


def aalen_johansen(time, status, weights, t):
    """The risk of cause 1, one time at a time."""
    risk, alive = 0, 1
    for u in np.unique(time[time <= t]):
        at_risk = weights[time >= u].sum()
        risk += alive * weights[(time == u) & (status == 1)].sum() / at_risk
        alive *= 1 - weights[(time == u) & (status > 0)].sum() / at_risk
    return risk


@pytest.mark.parametrize(
    ("name", "outcome", "cause"),
    [
        ("kaplan_meier", "Surv(time, died) ~ 1", None),
        ("kaplan_meier_whole_years", "Surv(years, died) ~ 1", None),
        ("aalen_johansen_cause_1", "Surv(years, status) ~ 1", 1),
    ],
)
def test_curves_equal_rs(cohort, in_r, name, outcome, cause):
    result = scores(cohort).weight().survival(outcome, in_r["times"], cause=cause)
    for arm, risks in in_r[name].items():
        assert_allclose(row(result, arm).estimate, risks, atol=1e-6, rtol=0)


def test_restricted_mean_and_hazard_ratio_equal_rs(cohort, in_r):
    result = scores(cohort).weight().survival("Surv(time, died) ~ 1")
    means, ratio = result.restricted_mean(7).estimate, result.hazard_ratio()
    for arm, mean in in_r["restricted_mean_7"].items():
        assert means[arm] == pytest.approx(mean, abs=1e-6)
    assert_allclose([np.log(ratio.estimate), ratio.std_err], in_r["log_hazard_ratio"], atol=1e-6, rtol=0)


def test_written_terms_agree_with_riskregression(cohort, in_r):
    ours = row(scores(cohort).weight().survival(f"Surv(time, died) ~ {TERMS}", in_r["times"]), "difference")
    theirs = pd.DataFrame(in_r["doubly_robust_risk_difference"], index=ours.index)
    assert ((ours.estimate - theirs.estimate).abs() < theirs.std_err / 4).all()
    assert_allclose(ours.std_err, theirs.std_err, rtol=0.1)


def test_written_terms_have_coxs_coefficients(cohort):
    ours = scores(cohort).weight().survival("Surv(years, died) ~ x1 + x2").outcome_model.params
    theirs = PHReg(cohort.years, cohort[["x1", "x2"]], cohort.died, strata=cohort.a, ties="breslow").fit()
    assert np.all(np.abs(ours.to_numpy() - theirs.params) < theirs.bse / 100)  # ours has a faint ridge


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "ATO"])
def test_errors_of_the_design_alone_are_derivatives_in_the_sampling_weights(cohort, estimand):
    """The infinitesimal jackknife, which carries the treatment model. A kind of row stands for its copies."""
    kinds = cohort.assign(years=cohort.years.clip(upper=3))[["a", "male", "years", "status"]]
    table = kinds.value_counts().reset_index()

    def estimates(weights):
        """Written out, as the scores of one binary covariate are shares."""
        a, status = table.a.to_numpy(), table.status.to_numpy()
        e = (np.bincount(table.male, weights * a) / np.bincount(table.male, weights))[table.male]
        weights = weights * {"ATE": 1, "ATT": e, "ATO": e * (1 - e)}[estimand] / np.where(a, e, 1 - e)
        risks = np.array(
            [[aalen_johansen(table.years.to_numpy(), status, weights * (a == k), t) for k in (1, 0)] for t in (1, 2, 3)]
        )
        risks = np.vstack([risks, risks[0] + risks[1]])  # the time lost by 3
        return np.column_stack([risks, risks[:, 0] - risks[:, 1]])

    counts = table["count"].to_numpy(float)
    slopes = np.array([estimates(counts + h) - estimates(counts - h) for h in 1e-3 * np.eye(len(counts))]) / 2e-3
    result = scores(kinds, "male").weight(estimand=estimand).survival("Surv(years, status) ~ 1", [1, 2, 3], cause=1)
    ours = pd.concat([result.summary_frame().drop(index="ratio", level=1), result.restricted_mean(3)[:3]])
    assert_allclose(ours.estimate, estimates(counts).ravel(), atol=1e-8)
    assert_allclose(ours.std_err, np.sqrt(np.tensordot(counts, slopes**2, 1)).ravel(), rtol=1e-5)


@pytest.mark.parametrize("cause", [None, 1])
def test_the_doubly_robust_estimate_by_brute_force(cohort, cause):
    """Each row's pseudo-outcome from its definition, with statsmodels' Cox models at every distinct time."""
    data, horizon = cohort[:500], 5
    time, a, x = data.time.to_numpy(), data.a.to_numpy(), data[["x1", "x2"]].to_numpy()
    status, grid = (data.status if cause else data.died).to_numpy(), np.unique(time[time <= horizon])

    def steps(fails, arm):
        """Of the hazard, with a row for each row and a column for each time."""
        if not fails.any():
            return np.zeros((len(time), len(grid)))
        rates = np.exp(x @ PHReg(time, x, fails, strata=a).fit().params)
        baseline = (fails * (a == arm)) @ (time[:, None] == grid) / ((rates * (a == arm)) @ (time[:, None] >= grid))
        return np.outer(rates, baseline)

    design, expected = scores(data).weight(), []
    for arm in (1, 0):
        event, other, lost = (steps(status == code, arm) for code in (1, 2, 0))
        alive, followed = np.cumprod(1 - event - other, axis=1), np.cumprod(1 - lost, axis=1)
        risk = np.cumsum(alive / (1 - event - other) * event, axis=1)
        ends = time[:, None] == grid
        martingale = ends * (status == 0)[:, None] - (time[:, None] >= grid) * lost
        z = (status == 1) * (ends / followed).sum(axis=1)
        z += ((risk[:, -1:] - risk) / alive * martingale / followed).sum(axis=1)
        expected.append(risk[:, -1].mean() + np.average(z - risk[:, -1], weights=design.weights * (a == arm)))
    outcome = f"Surv(time, {'status' if cause else 'died'}) ~ x1 + x2"
    ours = design.effect(outcome, horizon=horizon, cause=cause, censoring="x1 + x2").summary_frame()[:2]
    assert (np.abs(ours.estimate - expected) < ours.std_err / 20).all()  # ours takes the sum over bins of time


@pytest.mark.slow
@settings(max_examples=12)
@given(seed=st.integers(0, 10**6), distinct=st.integers(2, 30), n=st.integers(40, 120))
def test_small_tied_cohorts_give_the_product_limit_and_rising_curves(seed, distinct, n):
    rng = np.random.default_rng(seed)
    columns = {"x": rng.normal(size=n), "a": np.arange(n) % 2, "w": rng.uniform(1, 3, n)}
    data = pd.DataFrame(columns | {"time": rng.integers(distinct + 1, size=n), "status": np.arange(n) % 3})
    design = scores(data, "x", sampling_weights="w").weight()
    times = np.arange(data.groupby("a").time.apply(lambda own: own.nlargest(5).min()).min() + 1)
    for model in ("", " ~ 1", " ~ x"):
        result = design.survival(f"Surv(time, status){model}", times, cause=1)
        for arm, name in enumerate(["control", "treated"]):
            curve = row(result, name)
            nested = curve[["band_lower", "ci_lower", "estimate", "ci_upper", "band_upper"]].to_numpy()
            assert (np.diff(nested, prepend=0, append=1) >= -1e-12).all()
            assert (np.diff(curve.estimate) >= -1e-12).all()
            assert list(curve.at_risk) == [np.sum((data.a == arm) & (data.time >= t)) for t in times]
            if model == " ~ 1":
                own = [column[data.a == arm].to_numpy() for column in (data.time, data.status, design.weights)]
                assert_allclose(curve.estimate, [aalen_johansen(*own, t) for t in times], atol=1e-8)


@pytest.mark.parametrize("model", MODELS)
def test_the_effect_at_a_horizon_is_the_curve_at_that_time(cohort, model):
    design, outcome = scores(cohort).weight(estimand="ATT"), f"Surv(time, status){model}"
    curve = design.survival(outcome, TIMES, cause=1).summary_frame().loc[5].iloc[:, :5]
    assert_allclose(design.effect(outcome, horizon=5, cause=1).summary_frame()[:4], curve, rtol=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_order_and_units_do_not_matter(cohort, model):
    def analyse(data, unit):
        design = scores(data.assign(time=data.time * unit), sampling_weights="sw").weight()
        result = design.survival(f"Surv(time, status){model}", np.multiply(TIMES, unit), cause=1)
        lost = result.restricted_mean(7 * unit).iloc[:3, :2] / unit
        return np.vstack([numbers(result), lost, result.hazard_ratio()[:2]])

    other = cohort.sample(frac=1, random_state=0).assign(sw=lambda data: 1000 * data.sw)
    assert_same(analyse(cohort, 1), analyse(other, 365.25), rtol=1e-5)


def test_the_causes_add_up(cohort):
    design = scores(cohort).weight()
    first, second = (design.survival("Surv(years, status) ~ 1", TIMES, cause=cause) for cause in (1, 2))
    either = design.survival("Surv(years, status != 0) ~ 1", TIMES)
    assert_allclose(row(first, "treated").estimate + row(second, "treated").estimate, row(either, "treated").estimate)
    assert_allclose(sum(each.restricted_mean(7).estimate[:2] for each in (first, second, either)), 7)


def test_with_no_one_censored_sooner_the_risk_is_a_plain_mean(cohort):
    data = cohort.assign(dead=cohort.time < 4, time=cohort.time.clip(upper=4))
    design = scores(data).weight()
    assert_same(numbers(design.effect("Surv(time, dead) ~ 1", horizon=4)), numbers(design.effect("dead ~ 1")))


def test_the_hazard_ratio_after_matching_is_that_of_the_matched_rows(cohort):
    design = scores(cohort).match(estimand="ATT", replace=False, caliper=0.2)
    used = cohort[design.weights > 0]
    cox = PHReg(used.years, used[["a"]], used.died, ties="breslow").fit()
    assert np.log(design.survival("Surv(years, died) ~ 1").hazard_ratio().estimate) == pytest.approx(cox.params[0])


@pytest.mark.parametrize("options", [{"exact": "site"}, {"distance": "mahalanobis"}])
def test_errors_leave_out_all_that_matching_balances(options):
    """With no censoring the risk is a share, whose error comes by least squares. The score alone gives a fifth more."""
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=2000), np.arange(2000) % 40
    data = pd.DataFrame({"x": x, "site": site, "z": site / 40, "a": 1 * (x + 3 * rng.normal(size=2000) > 1), "d": 1})
    data = data.assign(time=rng.exponential(np.exp(6 * data.z - 3))).eval("y = 1 * (time <= 1)")
    design = gv.PropensityModel.from_formula("a ~ x + z", data).fit().match(estimand="ATT", **options)
    share = design.effect("y ~ 1").std_err
    assert design.effect("Surv(time, d) ~ 1", horizon=1).std_err == pytest.approx(share, rel=0.07)
