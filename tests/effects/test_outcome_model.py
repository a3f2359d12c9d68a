import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import gpsvar as gv
from gpsvar.effects.outcome_model import fit_outcome_model
from tests.effects.records import records


def table(n=600, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 4)), columns=["a", "b", "w", "noise"])
    data["g"], data["years"] = rng.choice(list("pqr"), n), rng.uniform(1, 3, n)
    data["y"] = data.a - data.b + (data.g == "q") + data.noise
    data["event"], data["count"] = rng.random(n) < expit(data.y), rng.poisson(data.years * np.exp(0.3 * data.y))
    return data


def test_an_arm_is_least_squares_on_covariates_and_squares():
    data = table()
    weights = data.years * (data.w > 0)
    model = fit_outcome_model(records(data, terms="a + b + g")[1], weights.to_numpy())
    expected = smf.wls("y ~ a + b + g + I(a**2) + I(b**2)", data[data.w > 0], weights=weights[data.w > 0]).fit()
    assert_allclose(model.eta, expected.predict(data), atol=1e-10)
    assert model.description == "the covariates and their squares"


def test_a_binary_outcome_solves_its_penalized_equations():
    data = table()
    model = fit_outcome_model(records(data, "event ~ a + b")[1], np.ones(600))
    z = ((data[["a", "b"]] - data[["a", "b"]].mean()) / data[["a", "b"]].std(ddof=0)).to_numpy()
    residual = (data.event - expit(model.eta)).to_numpy()
    assert_allclose([residual.sum(), *(residual @ z)], [0, *(0.25 * model.coef[1:])], atol=1e-8)


@pytest.mark.parametrize(("outcome", "person_time"), [("y", None), ("event", None), ("count", "years")])
def test_predictions_ignore_units_and_reference_levels_when_an_arm_is_collinear(outcome, person_time):
    data = table()
    arm = (data.w > 0) & (data.g != "p")
    data["c"], data["d"] = np.where(arm, 2 * data.a, data.noise), np.where(arm, 0.1, data.years)
    other = data.assign(
        a=1e3 - 1e4 * data.a, c=data.c / 7 + 3, g=data.g.map({"p": "z", "q": "y", "r": "x"}), years=data.years * 365
    )
    first, second = (
        fit_outcome_model(records(frame, outcome, "a + b + c + d + g", person_time=person_time)[1], arm * 1.0).eta
        for frame, arm in ((data, arm.to_numpy()), (other, arm.to_numpy()))
    )
    assert_allclose(first, second + np.log(365) * bool(person_time), atol=1e-7)


def test_the_data_add_the_terms_that_are_there_unless_the_formula_is_written():
    data = table(2000)
    data["y"] += data.a * data.b + 2 * (data.b - data.b.mean()).abs()
    found = fit_outcome_model(records(data)[1], np.ones(2000))
    assert set(found.description.partition("the data added ")[2].split(", ")) == {"a × b", "a bend in b"}
    assert fit_outcome_model(records(data, "y ~ a + b")[1], np.ones(2000)).description == "the covariates"


def test_noise_shared_by_a_cluster_is_not_taken_for_a_term():
    data = table(30).loc[np.arange(30).repeat(100)].assign(site=np.arange(30).repeat(100))
    sample, outcome = records(data, cluster="site")
    assert "added" in fit_outcome_model(outcome, sample.weights).description
    assert "added" not in fit_outcome_model(outcome, sample.weights, clusters=sample.clusters).description


def test_residuals_are_those_of_leaving_out_a_row_or_a_cluster():
    rows = table(40)
    data = rows.loc[rows.index.repeat(3)].assign(site=rows.index.repeat(3)).reset_index(drop=True)
    data["y"] += table(120, seed=1).noise
    sample, outcome = records(data, "y ~ a + b", cluster="site")
    for clusters, unit in ((None, data.index), (sample.clusters, data.site)):
        residuals = fit_outcome_model(outcome, sample.weights, clusters=clusters).enlarged_residuals(1)
        without = smf.ols("y ~ a + b", data[unit != 7]).fit()
        assert residuals[unit == 7].sum() == pytest.approx((data.y - without.predict(data))[unit == 7].sum())


def test_an_arm_with_no_events_predicts_none():
    data = table()
    model = fit_outcome_model(records(data, "event")[1], 1.0 * ~data.event.to_numpy())
    assert expit(model.eta).max() < 1e-12


def test_too_few_rows_are_refused():
    with pytest.raises(gv.InputError, match="more rows than parameters, but has 3 rows for 3"):
        fit_outcome_model(records(table())[1], 1.0 * (np.arange(600) < 3))
