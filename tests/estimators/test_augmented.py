"""The augmented estimator against its formula, and the rules around it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import gpsvar as gv
from tests.estimators.cohorts import said


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, z, latent, noise = rng.normal(size=(4, 1000))
    a = 1 * (0.5 * x + latent > 0)
    return pd.DataFrame({"x": x, "z": z, "a": a, "y": a + x + x**2 + noise})


def test_the_mean_is_the_plug_in_mean_plus_the_weighted_residuals(data):
    means = gv.PropensityModel.from_formula("a ~ x", data).fit().weight().effect("y ~ x").summary_frame().estimate
    scores = smf.logit("a ~ x", data).fit(disp=0).predict()
    for name, arm, chances in ("treated", 1, scores), ("control", 0, 1 - scores):
        predictions = smf.ols("y ~ x", data[data.a == arm]).fit().predict(data)
        residuals = np.average(data.y - predictions, weights=(data.a == arm) / chances)
        assert means[name] == pytest.approx(predictions.mean() + residuals, rel=1e-7)


def test_a_plug_in_mean_far_beyond_every_count_is_refused(data):
    data["visits"] = np.random.default_rng(1).poisson(np.exp(data.z))
    data.loc[data.a.idxmin(), "z"] = 16  # a control, to whom the treated rows' model is carried
    design = gv.PropensityModel.from_formula("a ~ x", data).fit().weight()
    with pytest.raises(ValueError, match="far beyond any outcome"):
        design.effect("visits ~ z", family="poisson")


@pytest.mark.parametrize("change", [0, 0.5])
def test_the_person_time_of_a_count_is_modelled_if_the_treatment_changes_it(data, change):
    rng = np.random.default_rng(1)
    data["years"] = np.exp(change * data.a + 0.3 * rng.normal(size=len(data)))
    data["visits"] = rng.poisson(data.years * np.exp(0.3 * data.x))
    effect = gv.PropensityModel.from_formula("a ~ x", data).fit().weight().effect("visits ~ x", person_time="years")
    assert ("The treatment may change person-time" in said(effect)) == bool(change)


@pytest.mark.slow
def test_errors_after_matching_on_covariates_leave_out_their_squares(data):
    """Close matches have about the same z², so a multiple of it must not pass for noise."""
    design = gv.PropensityModel.from_formula("a ~ x + z", data.eval("bent = y + 3 * z**2")).fit()
    matched = design.match(estimand="ATT", distance="mahalanobis")
    assert matched.effect("bent ~ 1").std_err == pytest.approx(matched.effect("y ~ 1").std_err, rel=0.1)


def test_errors_after_matching_in_small_cells_count_each_cells_one_treated_row():
    """With an intercept of its own it would have no residual, and the error would be 0.064."""
    rng = np.random.default_rng(0)
    cell, place = divmod(np.arange(600), 6)
    data = pd.DataFrame({"cell": cell, "a": 1 * (place == 0), "x": rng.normal(size=600)})
    data["y"] = rng.normal(size=100)[cell] + rng.normal(size=600)
    matched = gv.PropensityModel.from_formula("a ~ x", data).fit().match(exact="cell", estimand="ATE")
    assert matched.effect("y ~ 1").std_err == pytest.approx(np.sqrt(1 / 100 + 1 / 500), rel=0.2)
