"""What real cohorts have: stray rows, wild values, unequal clusters, few events and person-time."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from tests.analyses import estimate, fit, numbers
from tests.estimators.cohorts import cohort, said, trial

OUTCOME = {"binary": "y", "dose": "along"}


def unit_effect(result, scale="difference"):
    """The row for the treatment, or for one more unit of the dose."""
    return result.contrast(10.5, 9.5, scale=scale) if hasattr(result, "doses") else result.summary_frame().loc[scale]


@pytest.mark.filterwarnings("ignore:Because of 'rare:gpsvar.GpsvarWarning")
@pytest.mark.parametrize("terms", ["", " ~ x + z + rare"])
@pytest.mark.parametrize("rare", [lambda i: i == 0, lambda i: np.where(i < 1, "stray", np.where(i % 2, "p", "q"))])
def test_a_stray_row_does_not_block_the_analysis(kind, rare, terms):
    data, _ = cohort()
    clean = unit_effect(estimate(fit(kind, data, "x + z").weight(), OUTCOME[kind] + terms.removesuffix(" + rare")))
    result = estimate(fit(kind, data.assign(rare=rare(data.index)), "x + z + rare").weight(), OUTCOME[kind] + terms)
    assert unit_effect(result).estimate == pytest.approx(clean.estimate, abs=clean.std_err / 2)
    assert kind == "dose" or "rare" in said(result)


@pytest.mark.parametrize("code", [999, -9999])
@pytest.mark.parametrize(
    ("kind", "column"), [("binary", "x"), ("binary", "y"), ("dose", "x"), ("dose", "dose"), ("dose", "along")]
)
def test_a_wild_value_is_named_and_does_not_carry_the_estimate(kind, column, code):
    data, _ = cohort()
    clean = unit_effect(estimate(fit(kind, data, "x + z").weight(), OUTCOME[kind]))
    data.loc[7, column] = code
    result = estimate(fit(kind, data, "x + z").weight(), OUTCOME[kind])
    assert unit_effect(result).estimate == pytest.approx(clean.estimate, abs=2 * clean.std_err)
    assert column == OUTCOME[kind] or unit_effect(result).std_err < 2 * clean.std_err
    assert f"{column} is {code}" in said(result)
    assert "in row 7" in said(result)


def test_a_row_that_supplies_much_of_the_variance_is_named():
    data, _ = cohort(300)
    assert "alone supplies" not in said(fit("binary", data, "x + z").weight().effect("y"))
    data = data.assign(y=data.y.mask(data.index == 5, 40)).set_axis(data.index + 100)
    text = said(fit("binary", data, "x + z").weight().effect("y ~ x + z"))
    assert "Row 105 alone supplies" in text
    assert "its y, 40" in text


@pytest.mark.slow
def test_unequal_clusters_keep_their_error_rate(kind):
    rng = np.random.default_rng(0)
    site = np.r_[np.zeros(200, int), np.ones(100, int), 2 + np.arange(200) % 28]
    data = {"site": site, "x": rng.normal(size=500), "a": site % 2, "dose": rng.normal(11, 2, 30)[site]}
    design = fit(kind, data, "x", cluster="site").weight()
    outcomes = (pd.Series(0.5 * rng.normal(size=30)[site] + rng.normal(size=500)) for _ in range(40))
    assert sum(unit_effect(estimate(design, y)).pvalue < 0.05 for y in outcomes) <= 4


@pytest.mark.slow
def test_rare_outcomes_with_many_covariates_keep_their_error_rate(kind):
    data, rng = trial(1000, 15)
    data["a"], data["dose"] = rng.random(1000) < expit(data.x0 + data.x1), 10 + data.x0 + 1.5 * data.noise
    design = fit(kind, data, " + ".join(data.columns[:15])).weight()
    outcomes = (rng.random(1000) < 0.015 * np.exp(0.5 * data.x0) for _ in range(30))
    assert sum(unit_effect(estimate(design, y), "ratio").pvalue < 0.05 for y in outcomes) <= 3


@pytest.mark.parametrize("method", ["weight", "match", "stratify"])
@pytest.mark.parametrize("outcome", ["bleed", "bleed ~ x", "bleed ~ 1"])
def test_an_arm_with_no_events_gets_an_interval(method, outcome):
    data, _ = cohort()
    design = getattr(fit("binary", data.assign(bleed=(data.a == 0) & (data.index < 24)), "x + z"), method)()
    effect = design.effect(outcome)
    low, high = effect.conf_int()
    assert -0.08 < low < effect.estimate < min(high, 0)
    assert high < 0.01


@pytest.mark.parametrize("terms", ["", " ~ x", " ~ 1"])
def test_one_tiny_subgroup_does_not_sink_the_others(kind, terms):
    data, _ = cohort(400)
    data["unit"] = np.where(data.index == 0, "burns", np.where(data.z > 0, "medical", "surgical"))
    result = estimate(fit(kind, data, "x + z").weight(), OUTCOME[kind] + terms, by="unit")
    frame = result.summary_frame()
    assert frame.loc["burns"].isna().all(axis=None)
    assert np.isfinite(frame.loc[["medical", "surgical"], ["estimate", "std_err"]]).all(axis=None)
    assert "no estimate where unit is burns" in said(result)
    assert 0 <= result.test_interaction().pvalue <= 1
    result.plot()


@pytest.mark.slow
@pytest.mark.parametrize("terms", ["", " ~ x"])
def test_rates_whose_person_time_ends_at_the_first_event(kind, terms):
    data, rng = cohort(20_000)
    data["a"], data["dose"] = rng.integers(2, size=20_000), rng.uniform(8, 12.6, 20_000)
    hazard = 0.2 * np.exp(data.x)
    time = rng.exponential(size=20_000) / (hazard * 0.5 ** (data.a if kind == "binary" else data.dose - 9.5))
    design = fit(kind, data.assign(years=time.clip(upper=10), died=time < 10), "x + z").weight()
    result = estimate(design, f"died{terms}", person_time="years")
    risks = [1 - np.exp(-10 * h) for h in (hazard / 2, hazard)]
    truth = risks[0].mean() / (risks[0] / (hazard / 2)).mean() / (risks[1].mean() / (risks[1] / hazard).mean())
    row = unit_effect(result, "ratio")
    assert abs(np.log(row.estimate / truth)) < 3 * row.std_err < np.log(truth / 0.5)  # the hazards' ratio is 0.5
    assert "The treatment may change person-time" in said(result)


@pytest.mark.parametrize("terms", ["", " ~ x + z"])
def test_person_time_that_is_a_populations_size_is_taken_as_it_is(kind, terms):
    data, rng = cohort()
    data["people"] = np.exp(8 + 0.5 * data.x + 1.5 * rng.normal(size=1000))
    level = data.a if kind == "binary" else data.dose - 10
    data["deaths"] = rng.poisson(data.people * np.exp(-4 + 0.1 * level + 0.3 * data.x + 0.3 * data.z))
    result = estimate(fit(kind, data, "x + z").weight(), f"deaths{terms}", person_time="people")
    row = unit_effect(result, "ratio")
    assert abs(np.log(row.estimate) - 0.1) < 3 * row.std_err < 0.04
    assert "The treatment may change person-time" not in said(result)


def test_the_summary_says_which_terms_were_written(kind):
    data = cohort(300)[0].rename(columns={"x": "albumin"})
    result = estimate(fit(kind, data, "albumin + z").weight(), "y ~ albumin + I(z > 0)")
    assert "written, albumin + I(z > 0)" in said(result)


@pytest.mark.parametrize("terms", ["", " ~ x", " ~ 1"])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_nothing_switches_on_whole_numbers(kind, family, terms):
    data, rng = cohort(300)
    whole = rng.poisson(np.exp(0.3 * data.x - 1)).clip(max=1 if family == "binomial" else 1000)
    design = fit(kind, data.assign(whole=whole, nudged=whole + 1e-9 * (whole == 0)), "x + z").weight()
    first, second = (numbers(estimate(design, name + terms, family=family)) for name in ("whole", "nudged"))
    assert_allclose(first, second, atol=1e-6)
