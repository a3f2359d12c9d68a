"""Three or more arms, against R, statsmodels, the binary model and numerical derivatives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression

import gpsvar as gv
from tests.analyses import assert_same, nudged_errors, numbers

TERMS = "x1 + x2 + male + region"


def fit(data, terms=TERMS, treatment="drug", **options):
    return gv.MultinomialModel.from_formula(f"{treatment} ~ {terms}", data, **options).fit()


def weight(scores, estimand, **options):
    return scores.weight(estimand=estimand, focal="B" if estimand == "ATT" else None, **options)


def simulate(n, seed=0):
    """Three arms whose means are 0, 1 and 3, and their true scores."""
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, n))
    odds = np.outer(x, [0, 0.6, -0.4]) + np.outer(z, [0, 0.3, 0.5])
    arm = (odds + rng.gumbel(size=(n, 3))).argmax(axis=1)
    data = {"x": x, "z": z, "drug": np.take(list("ABC"), arm), "y": np.take([0, 1, 3], arm) + x + z + noise}
    return pd.DataFrame(data | {"site": np.arange(n) % 5, "sw": rng.uniform(1, 2, n)}), softmax(odds, axis=1)


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "ATO"])
def test_effects_errors_and_balance_equal_weightit_and_cobalt(cohort, in_r, estimand):
    design, expected = weight(fit(cohort), estimand), in_r["arms"][estimand]
    effect = design.effect("y ~ 1", small_sample=False)
    assert_same(numbers(effect)[3:], [expected["B_minus_A"], expected["C_minus_A"]])
    assert_same(design.balance().table.after["x1"], expected["x1_largest_smd"])


@pytest.mark.parametrize(("ours", "theirs"), [("nonrobust", "nonrobust"), ("robust", "HC0")])
def test_the_fit_equals_statsmodels(cohort, ours, theirs):
    result = gv.MultinomialModel.from_formula("drug ~ x1 + x2 + male", cohort).fit(cov_type=ours)
    stock = sm.MNLogit(cohort.drug, sm.add_constant(cohort[["x1", "x2", "male"]])).fit(disp=0, cov_type=theirs)
    for name in ("params", "bse", "pvalues", "llf", "aic"):
        assert_same(getattr(result, name), getattr(stock, name))
    assert_same(result.scores, stock.predict())
    assert_same(result.predict(cohort[:5]), stock.predict()[:5])


def test_a_fit_to_many_rows_solves_its_equations_even_for_a_rare_level():
    data = simulate(70_000)[0].assign(rare=np.arange(70_000) < 20)
    residuals = fit(data, "x + z + rare").resid_response
    assert np.abs(residuals.T @ data[["x", "z", "rare"]].astype(float)).max(axis=None) < 1e-6


@pytest.mark.parametrize(
    ("calibrations", "estimand", "rebalance", "outcome"),
    [
        ([], "ATE", False, "y ~ 1"),
        ([], "ATT", True, "y ~ x"),
        (["logit"], "ATO", False, "y ~ x"),
        (["platt"], "ATT", False, "y ~ 1"),
        (["platt", "logit"], "ATE", False, "y ~ 1"),
    ],
)
def test_errors_equal_the_derivatives_in_the_sampling_weights(calibrations, estimand, rebalance, outcome):
    def analysis(data):
        scores = fit(data, "x + z", sampling_weights="sw", cluster="site")
        for method in calibrations:
            scores = scores.calibrate(method)
        return numbers(weight(scores, estimand, rebalance=rebalance).effect(outcome, small_sample=False))

    assert_same(*nudged_errors(analysis, simulate(400)[0]), rtol=1e-4)


@pytest.mark.parametrize("estimand", ["ATE", "ATO"])
@pytest.mark.parametrize("outcome", ["y", "y ~ x1", "died ~ 1"])
def test_two_levels_equal_the_binary_model(cohort, estimand, outcome):
    scores = fit(cohort, treatment="a"), gv.PropensityModel.from_formula(f"a ~ {TERMS}", cohort).fit()
    several, binary = (each.weight(estimand=estimand).effect(outcome).summary_frame() for each in scores)
    assert_same(several.loc[[1, 0, "1 - 0"]].iloc[:, :4], binary.iloc[:3, :4], 1e-6)


@settings(max_examples=12)
@given(st.permutations("ABC"), st.sampled_from(["ATE", "ATT", "ATO"]), st.sampled_from(["y", "y ~ x", "y ~ 1"]))
def test_the_order_of_the_levels_changes_nothing(order, estimand, outcome):
    data = simulate(400)[0]
    reordered = data.assign(drug=pd.Categorical(data.drug, [*order, "unused"], ordered=True))
    first, second = (
        weight(fit(each, "x + z").calibrate(), estimand).effect(outcome).contrast("C", "A")[:5]
        for each in (data, reordered)
    )
    assert_same(first, second, rtol=1e-5)


def test_calibration_mends_scores_that_are_too_sure():
    data, true = simulate(20_000)
    wrong = gv.from_scores("drug ~ x + z", data, true**2 / (true**2).sum(axis=1, keepdims=True))
    assert wrong.check_calibration().ici > 0.05
    for method in ("logit", "platt", "isotonic"):
        mended = wrong.calibrate(method)
        assert np.abs(mended.scores - true).mean(axis=None) < 0.025
        assert_same(mended.transform(wrong.scores.iloc[:, ::-1]), mended.scores)
    estimates = pickle.loads(pickle.dumps(wrong.calibrate().weight().effect("y ~ 1"))).estimate
    assert list(estimates) == pytest.approx([1, 3], abs=0.07)


def test_an_isotonic_calibration_counts_the_blocks_of_every_arm():
    data, true = simulate(300)
    calibrated = gv.from_scores("drug ~ x + z", data, true).calibrate("isotonic")
    text = " ".join(str(calibrated.summary()).split())

    arms = pd.get_dummies(data.drug).to_numpy(float)
    fits = [IsotonicRegression().fit_transform(*each) for each in zip(np.asarray(true).T, arms.T, strict=True)]
    ends = [int(each.min() == 0) + int(each.max() == 1) for each in fits]
    assert sum(ends) > ends[0]
    assert f"End blocks of 0 or 1 ({sum(ends)})" in text


def test_the_band_for_all_pairs_is_tukeys_when_the_arms_are_alike():
    data = pd.DataFrame(
        {"drug": np.repeat(list("ABCD"), 500), "y": np.tile(stats.norm.rvs(size=500, random_state=0), 4)}
    )
    row = fit(data, "1").weight().effect("y ~ 1").contrast("B", "D")
    assert row.band_upper / row.std_err == pytest.approx(stats.studentized_range.ppf(0.95, 4, 1996) / 2**0.5, rel=0.005)


def test_scores_of_zero_are_refused_for_the_ate_until_calibrated():
    data, true = simulate(600)
    coarse = np.where(true < 0.2, 0, true)
    scores = gv.from_scores("drug ~ x + z", data, coarse / coarse.sum(axis=1, keepdims=True))
    with pytest.raises(gv.InputError, match="infinite.*Calibrate"):
        scores.weight()
    effect = scores.calibrate().weight().effect("y")
    assert (np.abs(effect.estimate - [1, 3]) < 3 * effect.std_err).all()


def test_hazard_ratios_equal_coxs(cohort):
    cox = sm.PHReg(cohort.time, pd.get_dummies(cohort.drug, dtype=float)[["A", "C"]], cohort.died, ties="breslow").fit()
    ratios = fit(cohort, "1").weight(stabilize=True).survival("Surv(time, died) ~ 1", reference="B").hazard_ratio()
    assert list(ratios.index) == ["A / B", "C / B"]
    assert_same(ratios.estimate, np.exp(cox.params))


def test_errors_over_time_equal_the_derivatives_in_the_sampling_weights(cohort):
    def analysis(data):
        options = {"sampling_weights": "sw", "cluster": "site"}
        fitted, fixed = fit(data, "x1", **options), gv.from_scores("drug ~ x1", data, known, **options)
        survival, held = (
            each.weight().survival("Surv(time, died) ~ 1", times=[3], small_sample=False) for each in (fitted, fixed)
        )
        ratios = held.hazard_ratio()  # it carries a fitted score as WeightIt does, which is not quite the derivative
        return np.vstack([numbers(survival)[:5], np.c_[np.log(ratios.estimate), ratios.std_err]])

    known = fit(cohort[:400], "x1").scores
    assert_same(*nudged_errors(analysis, cohort[:400].assign(site=np.arange(400) % 5)), rtol=1e-4)


def test_overlap_weights_take_scores_of_zero():
    data, true = simulate(600)
    coarse = np.where(true < 0.1, 0, true)
    scores = gv.from_scores("drug ~ x + z", data, coarse / coarse.sum(axis=1, keepdims=True))
    effect = scores.weight(estimand="ATO").effect("y")
    assert (np.abs(effect.estimate - [1, 3]) < 3 * effect.std_err).all()


def test_a_ratio_to_an_arm_with_no_events_has_a_band_wider_than_its_interval(cohort):
    effect = fit(cohort.assign(died=cohort.died * (cohort.drug != "A"))).weight().effect("died")
    row = effect.contrast("B", scale="ratio")
    assert row.band_lower < 0.8 * row.ci_lower
