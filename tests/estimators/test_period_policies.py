"""A dose's policy over time: its ratios against scipy's densities, and its estimates against lmtp and known truths."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpsvar as gv
from gpsvar.estimators.period_policies import DosePolicies
from gpsvar.estimators.policy_rules import Rule
from gpsvar.studies.period_doses import CASES, TERMS, mean_under, period_doses, simulate

EVENT = "Surv(period, event)"
REFERENCE = pd.read_csv(Path(__file__).parents[1] / "reference" / "periods.csv")


def fitted(data, formula=f"dose ~ {TERMS}", **options):
    return gv.GPSModel.from_formula(formula, data, id="id", period="period", **options).fit()


def panel_of(dose_of, n=4000):
    """Two periods of a dose that depends on x, which is new in each."""
    rng = np.random.default_rng(0)
    x, noise, y = rng.normal(size=(3, 2 * n))
    dose = dose_of(x, noise)
    return pd.DataFrame({"id": np.arange(2 * n) // 2, "period": np.arange(2 * n) % 2, "x": x, "dose": dose, "y": y})


def policies_of(data, formula="dose ~ x", **options):
    return DosePolicies(fitted(data, formula, **options)._dose_fit)


def assert_close(ratios, expected):
    """Under a right GPS the calibration is noise, of about 1/√rows in each of seven variables."""
    assert np.mean(np.abs(ratios - expected)) < np.sqrt(7 / len(ratios))


# Ratios


@pytest.mark.parametrize("rule", [Rule(shift=-0.3), Rule(multiply=0.97)])
def test_a_ratio_is_that_of_the_densities_of_the_new_dose_and_the_old(rule):
    data = panel_of(lambda x, noise: 10 + x + np.exp(0.2 * x) * noise)
    policies = policies_of(data)
    mean, sd, dose = policies.fit.mean, policies.fit.sd, policies.dose
    expected = stats.norm.pdf(dose, rule.apply(mean), rule.multiply * sd) / stats.norm.pdf(dose, mean, sd)
    assert_close(policies.ratios(rule), expected)
    assert policies.ratios(rule)[dose.argmax()] == 0  # no dose that was seen leads there


def test_the_ratio_for_a_multiple_of_a_log_dose_is_that_of_two_lognormals():
    data = panel_of(lambda x, noise: np.exp(0.3 * x + 0.5 * noise))
    policies = policies_of(data, transform="log")
    median, sd, dose = np.exp(policies.fit.mean), policies.fit.sd, policies.dose
    expected = stats.lognorm.pdf(dose, sd, scale=0.9 * median) / stats.lognorm.pdf(dose, sd, scale=median)
    assert_close(policies.ratios(Rule(multiply=0.9)), expected)


DOSES = {
    "skewed": lambda x, noise: 10 + x + 2 * np.exp(0.3 * noise),
    "count": lambda x, noise: stats.poisson.ppf(stats.norm.cdf(noise), np.exp(1.3 + 0.2 * x)),
    "scale": lambda x, noise: (3 + 0.5 * x + noise).round().clip(1, 5),
    "heap": lambda x, noise: (1 + 0.5 * x + noise).clip(0),
}


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("skewed", Rule(shift=0.2)),
        ("count", Rule(shift=-1)),
        ("count", Rule(at_most=4)),
        ("scale", Rule(shift=1)),
        ("scale", Rule(at_least=3)),
        ("heap", Rule(shift=-0.4)),
        ("heap", Rule(multiply=0.8)),
        ("heap", Rule(at_most=0)),
    ],
)
def test_the_rows_weighted_by_their_ratios_are_like_the_rows_under_the_policy(kind, rule):
    data = panel_of(DOSES[kind])
    policies = policies_of(data)
    ratios, new, x = policies.ratios(rule), policies.doses.under(rule), data["x"].to_numpy()
    assert policies.unweighted_share(rule, np.ones(len(x))) < 0.002
    assert ratios.min() >= 0 and ratios.mean() == pytest.approx(1)
    for gaps in (ratios * policies.dose**2 - new**2, (ratios - 1) * x**2, (ratios * policies.dose - new) * x):
        assert abs(gaps.mean()) <= 3.5 * stats.sem(gaps) + 1e-12


@pytest.mark.parametrize(
    ("kind", "rule"), [("skewed", Rule(at_most=12)), ("heap", Rule(at_least=1)), ("scale", Rule(multiply=0.9))]
)
def test_rows_that_are_gathered_at_a_dose_with_no_chance_keep_the_natural_weight(kind, rule):
    policies = policies_of(panel_of(DOSES[kind]))
    np.testing.assert_allclose(policies.ratios(rule), 1)
    assert policies.unweighted_share(rule, np.ones(8000)) == pytest.approx(1)


def test_a_few_rows_stopped_at_an_end_leave_the_ratio_sound():
    design = fitted(panel_of(lambda x, noise: x + noise), "dose ~ x").weight()
    assert "stops at the lowest" in str(design.policy("y ~ 1", shift=-1).summary(notes="all"))

    design = fitted(panel_of(lambda x, noise: stats.norm.cdf(0.3 * x + noise)), "dose ~ x").weight()
    with pytest.raises(gv.InputError, match="No ratio of densities stands for 2.% of the rows"):
        design.policy("y ~ 1", shift=-0.22)


def test_a_dose_that_people_keep_has_no_ratio_and_one_that_is_rounded_has():
    data = panel_of(lambda x, noise: (8 * x + 4 * noise).round() / 10)
    data.loc[1::2, "dose"] = (data["dose"][::2].to_numpy() + np.random.default_rng(1).normal(0, 0.3, 4000)).round(1)
    assert policies_of(data, "dose ~ x + lag(dose)").unweighted_share(Rule(shift=0.1), np.ones(8000)) < 0.01

    data.loc[1::6, "dose"] = data["dose"][::6].to_numpy()
    assert policies_of(data, "dose ~ x + lag(dose)").unweighted_share(Rule(shift=0.1), np.ones(8000)) == pytest.approx(
        1
    )


# Estimates


@pytest.mark.parametrize(
    ("policy", "risk", "error"), [({"shift": -0.5}, 0.2575, 0.0115), ({"at_most": 11}, 0.266, 0.011)]
)
def test_written_terms_are_within_half_a_standard_error_of_lmtp(policy, risk, error):
    """The figures are those of lmtp 1.5.3 on the same table."""
    found = fitted(REFERENCE).weight().policy(f"{EVENT} ~ {TERMS}", horizon=3, **policy).summary_frame().loc["policy"]
    assert found["estimate"] == pytest.approx(risk, abs=error / 2)
    assert found["std_err"] == pytest.approx(error, rel=0.1)


def test_the_weights_alone_give_the_weighted_product_limit():
    data = REFERENCE.assign(weight=DosePolicies(fitted(REFERENCE)._dose_fit).ratios(Rule(shift=-0.5)))
    data["weight"] = data.groupby("id")["weight"].cumprod()
    seen = data.dropna(subset="event")
    hazards = (seen["event"] * seen["weight"]).groupby(seen["period"]).sum() / seen.groupby("period")["weight"].sum()
    natural = seen.groupby("period")["event"].mean()

    found = fitted(REFERENCE).weight().policy(f"{EVENT} ~ 1", horizon=3, shift=-0.5).summary_frame()["estimate"]
    assert found["policy"] == pytest.approx(1 - np.prod(1 - hazards))
    assert found["observed"] == pytest.approx(1 - np.prod(1 - natural))
    assert found["total"] == pytest.approx(2000 * found["difference"])


@pytest.mark.parametrize("terms", ["", " ~ w1 + w2 + l1 + l2", " ~ 1"])
def test_one_period_is_close_to_a_policy_at_one_time(terms):
    """The errors of the weights alone are longer, as they hold the calibration fixed."""
    data = simulate("measurement").query("period == 0")
    once = gv.GPSModel.from_formula("dose ~ w1 + w2 + l1 + l2", data).fit().weight().policy(f"y{terms}", shift=-0.5)
    over_time = fitted(data, "dose ~ w1 + w2 + l1 + l2").weight().policy(f"y{terms}", shift=-0.5)
    assert over_time.estimate == pytest.approx(once.estimate, abs=once.std_err / 5)
    assert over_time.std_err == pytest.approx(once.std_err, rel=0.35 if terms == " ~ 1" else 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("variance", "terms"), [("auto", "w2"), ("~ 1", f"{TERMS} + dose:l1")])
def test_a_shift_is_found_when_either_model_is_right(variance, terms):
    design = fitted(simulate("measurement", n=50_000), variance=variance).weight()
    found = design.policy(f"y ~ {terms}", shift=-0.3)
    truth = mean_under("measurement", Rule(shift=-0.3)) - mean_under("measurement", Rule())
    assert found.estimate == pytest.approx(truth, abs=3 * found.std_err)
    assert found.std_err < abs(truth) / 10


@pytest.mark.slow
def test_the_study_runs():
    table = period_doses(reps=1, cases=CASES[4:6])
    assert (table["bias"].abs() < 5 * table["std_err"]).all()
