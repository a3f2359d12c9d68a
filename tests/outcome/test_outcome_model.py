"""The outcome model as the user reads it, and what the search finds."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import gpsvar as gv
from tests.analyses import estimate, fit, numbers
from tests.estimators.cohorts import added, cohort, even, predicted, rms, said, trial


@pytest.mark.parametrize(("family", "mean"), [("gaussian", np.array), ("binomial", expit), ("poisson", np.exp)])
def test_the_labelled_coefficients_reproduce_the_fit(family, mean):
    data, rng = trial(2000, 3)
    eta = 0.5 * data.a + (data.x0 > 0.5) - 0.7 * data.x1.abs() + 0.4 * data.x1 * data.x2 - 0.3 * data.x2
    y = {"gaussian": eta + data.noise, "binomial": rng.random(2000) < expit(eta), "poisson": rng.poisson(np.exp(eta))}
    data = data.assign(y=y[family], x0=2000 - 5 * data.x0, x1=data.x1 / 100)
    effect = even(data).effect("y", family=family)
    model = effect.outcome_model
    assert added(effect) >= 2
    # Labels round their knots, which may move a row across a step.
    assert np.quantile(np.abs(mean(predicted(model, data)) - model.fittedvalues), 0.98) < 5e-3


def test_the_default_is_its_model_plus_the_weighted_residuals():
    data, _ = cohort()
    design = fit("binary", data, "x + z").weight(estimand="ATO")
    effect, scores = design.effect("y"), fit("binary", data, "x + z").scores
    model = effect.outcome_model
    gains = predicted(model, data.assign(a=1)) - predicted(model, data.assign(a=0))
    treated, control = (
        np.average(data.y - model.fittedvalues, weights=design.weights * (data.a == arm)) for arm in (1, 0)
    )
    assert effect.estimate == pytest.approx(np.average(gains, weights=scores * (1 - scores)) + treated - control, 1e-4)


def test_written_terms_are_least_squares_in_each_arm(sample):
    model = fit("binary", sample, sampling_weights="sw").weight().effect("y ~ x1 + I(x2**2) + male").outcome_model
    for arm, name in enumerate(["control", "treated"]):
        rows = sample[sample.a == arm]
        expected = smf.wls("y ~ x1 + I(x2**2) + male", rows, weights=rows.sw).fit()
        assert_allclose(model.params[name], expected.params)
        assert_allclose(model.fittedvalues[rows.index], expected.fittedvalues)
    assert not model.summary_frame().shrunk.any()


def test_written_terms_of_a_binary_outcome_have_no_ridge(sample):
    model = fit("binary", sample).weight().effect("event ~ x1 + x2").outcome_model
    assert_allclose(model.params["treated"], smf.logit("event ~ x1 + x2", sample[sample.a == 1]).fit(disp=0).params)


def test_written_terms_that_separate_get_a_weak_ridge():
    data, rng = trial(200, 12)
    effect = even(data.assign(event=rng.random(200) < 0.04)).effect(f"event ~ {' + '.join(data.columns[:12])}")
    assert effect.outcome_model.params.abs().max() < 20
    assert "weak ridge" in said(effect)


def test_the_design_alone_has_no_model(sample, kind):
    assert estimate(fit(kind, sample).weight(), "y ~ 1").outcome_model is None


@pytest.mark.parametrize(("outcome", "person_time"), [("y", None), ("event", None), ("count", "years")])
def test_estimates_ignore_units_and_reference_levels_when_an_arm_is_collinear(outcome, person_time):
    data, rng = trial(600, 3)
    data["g"], data["years"] = np.where(data.a, rng.choice(list("qr"), 600), rng.choice(list("pqr"), 600)), 2.0
    data["y"] = data.x0 - data.x1 + (data.g == "q") + data.noise
    data["event"], data["count"] = rng.random(600) < expit(data.y), rng.poisson(2 * np.exp(0.3 * data.y))
    data["c"], data["d"] = np.where(data.a, 2 * data.x0, data.x2), np.where(data.a, 0.1, rng.random(600))
    levels = data.g.map({"p": "z", "q": "y", "r": "x"})
    other = data.assign(x0=1e3 - 1e4 * data.x0, c=data.c / 7 + 3, g=levels, years=730.0)
    first, second = (
        numbers(even(frame).effect(f"{outcome} ~ x0 + x1 + c + d + g", person_time=person_time))[:2]
        for frame in (data, other)
    )
    assert_allclose(first, second * (365 if person_time else 1), atol=1e-7)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        (lambda d: 1.0 * (d.x > 0.5), r"1 term: \(x [<>] 0\.55\) Family"),
        (lambda d: 2 * (d.x - 0.5).clip(0), r"1 term: max\((x − 0\.5|0\.5 − x), 0\) Family"),
        (lambda d: d.x * d.z, r"1 term: \([xz] . [\d.e-]+\) × \([xz] . [\d.e-]+\) Family"),
    ],
    ids=["step", "hinge", "product"],
)
def test_the_search_finds_what_is_there_unless_the_terms_are_written(kind, shape, pattern):
    data = cohort(2000)[0].round({"x": 1})  # so that every value can be a knot
    design = fit(kind, data.assign(y=data.z + shape(data) + 0.3 * data.noise), "x + z").weight()
    result = estimate(design)
    assert re.search(pattern, said(result))
    assert rms(result.outcome_model.fittedvalues - data.z - shape(data)) < 0.06
    assert "search" not in said(estimate(design, "y ~ x + z"))


def test_the_search_adds_nothing_to_noise(kind):
    data, rng = cohort(500)
    design = fit(kind, data, "x + z + noise").weight()
    outcomes = [*rng.normal(size=(5, 500)), *(rng.random((5, 500)) < 0.2)]
    assert sum(added(estimate(design, pd.Series(y))) for y in outcomes) <= 1


def test_an_outcome_without_noise_is_fitted_exactly():
    data, _ = trial(300, 3)
    data["y"] = 2 * data.a + data.x0 - 3 * data.x1
    effect = even(data).effect("y")
    assert (effect.estimate, effect.std_err, added(effect)) == pytest.approx((2, 0, 0), abs=1e-6)
    assert_allclose(effect.outcome_model.fittedvalues, data.y, atol=1e-6)


@pytest.mark.parametrize("outcome", ["y", "event"])
def test_rows_beyond_the_searchs_stages_are_fitted_in_any_order(monkeypatch, kind, outcome):
    monkeypatch.setattr("gpsvar.outcome.mars.search.STAGES", (300, 900))
    data, rng = cohort(3000)
    data["y"] += 2 * data.x * data.z
    data["event"] = rng.random(3000) < expit(data.y - 4)
    first, second = (
        estimate(fit(kind, rows, "x + z").weight(), outcome) for rows in (data, data.sample(frac=1, random_state=0))
    )
    assert added(first)
    assert_allclose(numbers(second), numbers(first), rtol=1e-5)
    assert first.outcome_model.fittedvalues.mean() == pytest.approx(data[outcome].mean())


def test_an_arm_with_no_events_predicts_none():
    data, _ = trial(200, 2)
    model = even(data.assign(event=(data.noise > 0) & (data.a == 1))).effect("event").outcome_model
    assert not model.fittedvalues[data.a == 0].any()


def test_too_few_rows_are_refused():
    with pytest.raises(gv.InputError, match="more rows than parameters, but has 3 rows for 3"):
        even(trial(6, 2)[0]).effect("noise ~ x0 + x1")


@pytest.mark.parametrize("options", [{}, {"person_time": "years"}])
@pytest.mark.parametrize("empty", [0, 1])
def test_subgroups_models_are_listed_though_one_has_an_arm_with_no_events(options, empty):
    data, rng = cohort(400)
    data = data.assign(g=np.arange(400) % 2, years=rng.uniform(1, 2, 400))
    data["event"] = 1 * (rng.random(400) < 0.3) * ((data.g != empty) | (data.a == 0))
    table = gv.PropensityModel.from_formula("a ~ x", data).fit().weight().effect("event", by="g", **options)
    table = table.outcome_model.summary_frame()
    assert table.index.names == ["g", *(["model"] if options else []), "arm", "term"]
    assert set(table.loc[1 - empty].index.get_level_values("arm")) == {""}
    assert set(table.loc[empty].index.get_level_values("arm")) - {""} == {"control"}
