"""Policies, against closed forms and known truths."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpsvar as gv
from gpsvar.estimators.policy_weights import Group, calibrate
from tests.estimators.cohorts import cohort, said

RULES = [
    ({"shift": -1}, lambda t: t - 1),
    ({"multiply": 1.1}, lambda t: 1.1 * t),
    ({"at_most": 11}, lambda t: t.clip(upper=11)),
    ({"at_least": 9}, lambda t: t.clip(lower=9)),
]


def fit(data, terms="x + z", **options):
    return gv.GPSModel.from_formula(f"dose ~ {terms}", data, **options).fit()


def surface(dose, x):
    return (dose - 10) * (0.5 + 0.5 * x) + x


@pytest.fixture(scope="module")
def varying():
    data, rng = cohort(20_000)
    data["dose"] = 10 + data.x + 1.5 * np.exp(0.3 * data.x) * rng.standard_normal(len(data))
    return data.assign(y=surface(data.dose, data.x) + data.noise)


@pytest.mark.parametrize(("rule", "change"), RULES)
@pytest.mark.parametrize(("variance", "outcome"), [("~ x", "y ~ z"), ("~ x", "y ~ 1"), ("~ 1", "y")])
def test_either_model_may_be_wrong(varying, rule, change, variance, outcome):
    data, design = varying, fit(varying, variance=variance).weight()
    truth = (surface(change(data.dose), data.x) - surface(data.dose, data.x)).mean()
    policy = design.policy(outcome, **rule)
    assert abs(policy.estimate - truth) < 3.5 * policy.std_err < 0.12


@pytest.mark.parametrize(("rule", "change"), [*RULES, ({"shift": 5}, lambda t: t + 5)])
def test_an_exact_outcome_gives_the_exact_change_and_stops_at_the_extremes(rule, change):
    data, _ = cohort(300)
    data["y"] = 2 * data.dose + data.x
    new = change(data.dose)
    held = new.clip(data.dose.min(), data.dose.max())
    policy = fit(data).weight().policy("y ~ x", **rule)
    observed, gain = data.y.mean(), 2 * (held - data.dose).mean()
    expected = [observed, observed + gain, gain, 1 + gain / observed, 300 * gain]
    np.testing.assert_allclose(policy.summary_frame().estimate, expected)
    assert (f"For {np.sum(new != held)} row" in said(policy)) == (new != held).any()


def test_the_total_counts_events_over_person_time_and_sampling_weights():
    data, rng = cohort(2000)
    data["years"], data["sw"] = rng.uniform(500, 1500, 2000), rng.uniform(5, 10, 2000)
    data["deaths"] = rng.poisson(data.years * np.exp(-4 + 0.1 * data.dose))
    table = fit(data, sampling_weights="sw").weight().policy("deaths", person_time="years", at_most=9).summary_frame()
    saved = data.sw * data.years * (np.exp(-4 + 0.1 * data.dose.clip(upper=9)) - np.exp(-4 + 0.1 * data.dose))
    assert table.estimate["observed"] == pytest.approx(data.sw @ data.deaths / (data.sw @ data.years))
    assert abs(table.estimate["total"] - saved.sum()) < 3 * table.std_err["total"] < -0.3 * saved.sum()


def test_a_list_gives_each_policy_and_a_band():
    design = fit(cohort(500)[0]).weight()
    several = pickle.loads(pickle.dumps(design.policy("along", at_most=[12, 9, 100])))
    table = several.summary_frame()
    pd.testing.assert_frame_equal(
        table.loc[9].iloc[:, :5], design.policy("along", at_most=9).summary_frame(), rtol=1e-6
    )
    row = table.loc[12].loc["difference"]
    assert row.band_lower < row.ci_lower < row.ci_upper < row.band_upper
    assert table.loc[100].loc["difference", ["estimate", "std_err", "pvalue"]].tolist() == [0, 0, 1]
    assert several.plot(scale="total").axes[0].get_xlabel() == "dose held to at most"
    with pytest.raises(gv.InputError, match="summary_frame"):
        several.conf_int()


def test_it_is_the_same_after_weights_and_matching():
    model = fit(cohort(400)[0])
    first, second = (design.policy("along", shift=1).summary_frame() for design in (model.weight(), model.match()))
    assert first.equals(second)


@settings(max_examples=10)
@given(st.floats(0.1, 10), st.floats(-2, 2).filter(lambda shift: abs(shift) > 0.01))
def test_a_shift_follows_the_unit_and_the_sign_of_the_dose(unit, shift):
    data, _ = cohort(200)
    first = fit(data).weight().policy("along ~ x", shift=shift)
    second = fit(data.assign(dose=-unit * data.dose)).weight().policy("along ~ x", shift=-unit * shift)
    np.testing.assert_allclose([first.estimate, first.std_err], [second.estimate, second.std_err], rtol=1e-4)


def test_it_says_who_is_moved_to_a_dose_that_no_one_like_them_has():
    data, _ = cohort(2000)
    data["dose"] = 10 + 3 * data.x + data.z
    policy = fit(data, "x").weight().policy("y", at_most=10)
    share = float(said(policy).split("and gives ")[1].split("%")[0])
    assert share == pytest.approx(100 * np.mean(data.x > 1), abs=1)
    assert "rests on the outcome model" in said(policy)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "has none"),
        ({"shift": 1, "at_most": 9}, "shift and at_most"),
        ({"multiply": 0}, "at_most=0"),
        ({"shift": "1"}, "number"),
        ({"at_least": [1, np.nan]}, "finite"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(gv.InputError, match=words):
        fit(cohort(100)[0]).weight().policy("along", **options)


@pytest.mark.parametrize("outcome", ["y", "y ~ z", "y ~ 1"])
@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ({"at_most": 0}, lambda t: 0 * t),
        ({"shift": -2}, lambda t: (t - 2).clip(lower=0)),
        ({"multiply": 0.5}, lambda t: t / 2),
        ({"at_least": 3}, lambda t: t.clip(lower=3)),
    ],
)
def test_a_heap_at_zero_and_a_skewed_dose(outcome, rule, change):
    data, rng = cohort(10_000)
    smokes = rng.random(len(data)) < 1 / (1 + np.exp(-0.7 * data.x))
    data["dose"] = smokes * np.exp(1.5 + 0.2 * data.x + 0.5 * rng.standard_normal(len(data)))

    def mean(dose):
        return (dose > 0) + 0.2 * dose + 2 * data.x

    data["y"] = mean(data.dose) + data.noise
    policy = fit(data, transform="log").weight().policy(outcome, **rule)
    assert abs(policy.estimate - (mean(change(data.dose)) - mean(data.dose)).mean()) < 3.5 * policy.std_err < 0.35


@pytest.mark.parametrize("rule", [{"shift": -1}, {"shift": 1}, {"at_most": 2}, {"at_least": 2}])
def test_whole_numbers_are_moved_by_their_own_shares(rule):
    """With no confounding and no outcome model, the answer is known whatever the shape of the counts."""
    data, rng = cohort(4000)
    data["dose"] = rng.choice(6, len(data), p=[0.1, 0.4, 0.05, 0.25, 0.05, 0.15]).astype(float)
    data["y"] = data.dose**2
    new = (data.dose + rule.get("shift", 0)).clip(rule.get("at_least", 0), rule.get("at_most", 5))
    for parts in (1, 10):
        design = fit(data.assign(dose=data.dose / parts)).weight()
        policy = design.policy("y ~ 1", **{name: value / parts for name, value in rule.items()})
        assert policy.estimate == pytest.approx((new**2 - data.y).mean())


@pytest.mark.parametrize(
    ("rule", "change"), [({"shift": 1}, lambda t: t + 1), ({"at_most": 0}, lambda t: t.clip(upper=0))]
)
def test_the_gps_corrects_a_wrong_model_of_a_rounded_dose(rule, change):
    data, rng = cohort(40_000)
    data["dose"] = np.round(data.x / 2 + rng.standard_normal(len(data)))
    data["y"] = data.dose + 2 * data.x + data.noise / 10
    policy = fit(data, variance="~ 1").weight().policy("y ~ z", **rule)
    assert abs(policy.estimate - (change(data.dose) - data.dose).mean()) < 3 * policy.std_err < 0.06


@pytest.mark.parametrize("decimals", [0, 6])
def test_no_one_has_a_dose_between_a_heap_and_the_rest(decimals):
    data, rng = cohort(1000)
    data["dose"] = (rng.random(len(data)) < 0.4) * rng.uniform(10, 15, len(data)).round(decimals)
    design, exposed = fit(data).weight(), np.mean(data.dose > 0)
    assert f"gives {exposed:.1%} a dose" in said(design.policy("along", at_most=5))
    assert f"gives {1 - exposed:.1%} a dose" in said(design.policy("along", at_least=5))
    assert "gives 0.0% a dose" in said(design.policy("along", at_most=0))


@pytest.mark.parametrize("outcome", ["y", "y ~ 1"])
@pytest.mark.parametrize("rule", [{"shift": -1}, {"shift": 1}, {"at_most": 2}, {"multiply": 0.5}])
def test_a_short_scale_has_chances_and_no_wild_ends(outcome, rule):
    data, rng = cohort(3000)
    data["dose"] = np.clip(np.round(1.5 + 0.6 * data.x + rng.standard_normal(3000)), 0, 3)
    data["y"] = 0.5 * data.dose + data.x + data.noise
    new = (rule.get("multiply", 1) * data.dose + rule.get("shift", 0)).clip(0, rule.get("at_most", 3))
    policy = fit(data).weight().policy(outcome, **rule)
    assert abs(policy.estimate - 0.5 * (new - data.dose).mean()) < 3 * policy.std_err < 0.12


@pytest.mark.parametrize("side", [1, -1])
def test_a_limit_borrows_nothing_from_the_doses_that_it_rules_out(side):
    data, _ = cohort(2000)
    beyond = side * (data.dose - 10) > 0
    data["y"] = beyond + data.x + data.noise / 10
    policy = fit(data).weight().policy("y", **{"at_most" if side > 0 else "at_least": 10})
    assert policy.estimate == pytest.approx(-beyond.mean(), abs=0.04)  # a smooth curve gives half of it


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_heap_at_the_top_is_a_state_of_its_own(shift):
    data, rng = cohort(5000)
    data["dose"] = (10 + data.x + 1.5 * rng.standard_normal(5000)).clip(upper=11)

    def mean(dose):
        return 0.5 * dose + 2 * (dose == 11) + data.x

    data["y"] = mean(data.dose) + data.noise / 2
    policy = fit(data).weight().policy("y ~ z", shift=shift)
    truth = (mean((data.dose + shift).clip(data.dose.min(), 11)) - mean(data.dose)).mean()
    assert policy.estimate == pytest.approx(truth, abs=0.04)


def test_no_row_carries_a_shift_of_a_skewed_dose_that_was_not_logged():
    """Such a GPS is far too low near zero, where the rows that it least expects get a large outcome."""
    data, rng = cohort(3000)
    data["dose"] = np.exp(2 + 0.6 * data.x) * rng.exponential(size=3000)
    model = fit(data)
    data["y"] = 1.0 * (data.index == model.resid_pearson[data.dose < 1].idxmin())
    weight = fit(data).weight().policy("y ~ 1", shift=-3, family="gaussian").summary_frame().estimate["policy"]
    assert 0 < weight < 0.01


@pytest.mark.parametrize("outcome", ["y ~ x", "y ~ 1"])
def test_a_shift_follows_a_steep_curve_down_to_the_lowest_dose(outcome):
    data, rng = cohort(4000)
    data["dose"] = np.exp(1 + 0.3 * data.x) * rng.exponential(size=4000)
    data["y"] = np.sqrt(data.dose)
    truth = (np.sqrt((data.dose - 1).clip(data.dose.min())) - data.y).mean()
    assert fit(data).weight().policy(outcome, shift=-1).estimate == pytest.approx(truth, rel=0.08)


def test_a_flat_curve_is_spared_the_noise_of_a_line_at_the_lowest_dose():
    """The outcome is pure noise, so the model has nothing else to add."""
    data, rng = cohort(2000)
    data["dose"] = np.exp(0.5 + 0.3 * data.x + 0.5 * rng.standard_normal(2000))
    design = fit(data).weight()
    assert design.policy("noise", shift=-1).std_err < 0.8 * design.policy("noise ~ 1", shift=-1).std_err


def test_the_errors_carry_the_calibration():
    """The slopes are the derivatives of the weighted mean."""
    rng = np.random.default_rng(0)
    weights, x, noise = rng.uniform(1, 2, 4000), *rng.standard_normal((2, 4000))
    moved, rows = np.flatnonzero(x + noise > 0), np.flatnonzero(x + noise <= 0)
    values = x + x**2 + rng.standard_normal(4000)

    def donors(weights):
        return calibrate(weights, Group(rows, [x[rows] / 2]), Group(moved, [x[moved] / 4]), exact=True)

    part, nudge = donors(weights), 1e-5 * rng.standard_normal(4000)
    assert part.weights.sum() == pytest.approx(weights[moved].sum())
    assert part.weights @ x[rows] == pytest.approx(weights[moved] @ x[moved] / 2)
    expected, unexplained = part.regress(values, small_sample=False)
    change = (donors(weights * np.exp(nudge)).weights - part.weights) @ values[rows]
    terms = np.r_[(weights * nudge)[moved] * expected, part.weights * nudge[rows] * unexplained]
    assert change == pytest.approx(terms.sum(), abs=0.15 * np.linalg.norm(terms))


@pytest.mark.parametrize("rule", [{"at_most": 9}, {"multiply": 0.8}])
@pytest.mark.parametrize("terms", ["", "~ x + z", "~ 1"])
@pytest.mark.parametrize(("name", "options"), [("event", {}), ("spared", {}), ("event", {"person_time": "years"})])
def test_two_events_cannot_show_that_a_policy_abolishes_them(rule, terms, name, options):
    """They are at the highest doses, where no donor is."""
    data, rng = cohort(150)
    event = 1 * (data.dose.rank() > 148)
    data = data.assign(event=event, spared=1 - event, years=rng.uniform(0.5, 1.5, 150))
    table = fit(data, variance="~ 1").weight().policy(name + terms, **rule, **options).summary_frame()
    size = data.years.sum() if options else 150
    assert table.estimate["observed"] == pytest.approx(data[name].sum() / size, rel=0.02)
    assert 0.4 / size < table.estimate["policy"] < 1 - 0.4 / size
    assert table.ci_lower["ratio"] < 1 < table.ci_upper["ratio"]


def test_a_ratio_of_a_few_events_keeps_its_level():
    """At a level of 5%, seven rejections or more in 50 have a chance of 1.2%."""
    nhefs, rejected = gv.datasets.load_nhefs()[["ht", "age", "sex"]], 0
    for seed in range(50):
        data = nhefs.sample(300, random_state=seed).assign(y=1 * (np.random.default_rng(seed).random(300) < 0.02))
        if data.y.any():
            design = gv.GPSModel.from_formula("ht ~ age + sex", data, variance="~ 1").fit().weight()
            rejected += design.policy("y ~ 1", shift=-5).summary_frame().pvalue["ratio"] < 0.05
    assert rejected < 7


@pytest.mark.parametrize("strays", [[], [8], [40], [-30, 30], [25, 25, 50]])
@pytest.mark.parametrize("side", [1, -1])
def test_stray_doses_bring_no_other_dose_within_reach(strays, side):
    """But for them, the dose is within three of its normal errors of 10·x."""
    data, rng = cohort(400)
    errors = np.r_[side * np.array(strays), rng.standard_normal(400 - len(strays))]
    data = data.assign(dose=10 * data.x + errors, y=data.noise)
    design = fit(data, "x", variance="~ 1").weight()
    share = float(said(design.policy("y ~ x", shift=4 * side)).split("and gives ")[1].split("%")[0])
    assert share > 60  # 84% of normal errors are above −1
    curve = design.dose_response("y ~ x", doses=[0]).summary_frame()
    assert curve.unreachable.iloc[0] == pytest.approx(np.mean(data.x.abs() > 0.3), abs=0.06)


@pytest.mark.parametrize("shift", [1, -1])
@pytest.mark.parametrize("outcome", ["y", "y ~ x", "y ~ 1"])
def test_a_dose_that_the_covariates_decide_in_all_rows_but_one_cannot_be_shifted(outcome, shift):
    data, rng = cohort(500)
    data["x"] = rng.integers(6, 19, 500)
    design = fit(data.assign(dose=data.x + 4 * (data.index == 0))).weight()
    with pytest.raises(gv.InputError, match="all but decide 'dose'"):
        design.policy(outcome, shift=shift)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(0, 1.5, 500),
        lambda rng: rng.standard_t(2, 500),
        lambda rng: rng.binomial(3, 0.3, 500),
        lambda rng: rng.poisson(0.5, 500),
    ],
)
def test_skewed_long_tailed_and_short_doses_can_be_shifted(draw):
    data, rng = cohort(500)
    policy = fit(data.assign(dose=draw(rng))).weight().policy("noise ~ x", shift=1)
    assert abs(policy.estimate) < 3.5 * policy.std_err
    assert "rests on the outcome model" not in said(policy)


def test_the_total_counts_the_events_avoided():
    rng = np.random.default_rng(0)
    x, spread = rng.standard_normal((2, 10_000))
    dose = x / 2 + spread

    def rate(dose):
        return np.exp(0.6 * dose + x / 2)

    time = rng.exponential(1 / rate(dose))
    data = pd.DataFrame({"x": x, "dose": dose, "died": 1 * (time < 1), "years": time.clip(max=1)})
    policy = gv.GPSModel.from_formula("dose ~ x", data).fit().weight().policy("died", person_time="years", shift=-0.5)
    total, truth = policy.summary_frame().loc["total"], np.sum(np.exp(-rate(dose)) - np.exp(-rate(dose - 0.5)))
    assert abs(total.estimate - truth) < 3 * total.std_err < 0.15 * abs(truth)


def test_many_rare_whole_numbers_are_shifted_by_their_density():
    """Value by value, the error would be 0.025."""
    x, spread, noise = np.random.default_rng(0).normal(size=(3, 500))
    dose = np.round(20 + 4 * x + 6 * spread)
    data = pd.DataFrame({"x": x, "dose": dose, "y": dose / 5 + x + noise})
    policy = fit(data, "x").weight().policy("y", shift=1)
    assert policy.estimate == pytest.approx(0.2, abs=0.03)
    assert policy.std_err < 0.015


def test_a_straight_curve_gets_a_wide_window_at_a_limit():
    """The narrowest has an error of 0.08."""
    x, spread, noise = np.random.default_rng(0).normal(size=(3, 1000))
    dose = 0.5 * x + spread
    data = pd.DataFrame({"x": x, "dose": dose, "y": dose + x + noise})
    policy = fit(data, "x").weight().policy("y", at_most=0)
    assert policy.estimate == pytest.approx(-dose.clip(0).mean(), abs=0.12)
    assert policy.std_err < 0.065


def test_a_limit_in_a_thin_tail_takes_in_enough_donors():
    """The nearest few alone would be off by up to 0.25, though only one row in forty is moved."""
    for rng in map(np.random.default_rng, range(10)):
        x, spread, noise = rng.normal(size=(3, 300))
        data = pd.DataFrame({"x": x, "dose": np.exp(0.3 * x + spread), "y": x + noise})
        assert abs(fit(data, "x").weight().policy("y ~ 1", at_most=8).estimate) < 0.05


def test_a_favourite_dose_puts_no_spike_in_the_density():
    """A component as narrow as its rows would raise the error by half."""
    errors = []
    for rng in map(np.random.default_rng, range(3)):
        x, spread = rng.normal(size=(2, 2000))
        dose = np.where(rng.random(2000) < 0.4, 20, 20 + 6 * spread)
        data = pd.DataFrame({"x": x, "dose": dose, "y": dose / 5 + x + rng.normal(size=2000)})
        errors.append(fit(data, "x").weight().policy("y", shift=2).std_err)
    assert np.mean(errors) < 0.067
