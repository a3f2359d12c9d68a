"""A linear g that crosses zero."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

import gpsvar as gv


def simulate(n, intercept=0.0):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"u": rng.standard_normal(n), "v": rng.uniform(-3, 3, n)})
    sd = intercept + 1.2 * data["u"] - 1.4 * data["v"]
    return data.assign(dose=10 + data["u"] + sd * rng.standard_normal(n))


def fit_linear(terms, data, **options):
    return gv.GPSModel.from_formula("dose ~ u + v", data, variance=gv.variance.Linear(terms)).fit(**options)


def test_is_the_minimum_of_the_floored_objective_and_keeps_the_floor():
    data = simulate(400)
    fit, z = fit_linear("~ 0 + u + v", data), data[["u", "v"]].to_numpy()
    floor = 0.01 * np.mean(smf.ols("dose ~ u + v", data).fit().resid ** 2)

    def objective(params):
        variance = (z @ params[3:]) ** 2 + floor
        return np.sum(np.log(variance) + ((data["dose"] - fit.model.exog @ params[:3]) ** 2 + floor) / variance)

    # v contributes most, so its coefficient is the positive one.
    assert_allclose(fit.params, optimize.minimize(objective, [10, 1, 0, -1.2, 1.4]).x, atol=1e-5)
    assert_allclose(fit.fitted_sd**2, (z @ fit.theta) ** 2 + floor)
    assert fit.llf == pytest.approx(stats.norm.logpdf(fit.resid, 0, fit.fitted_sd).sum())
    assert_allclose(fit.predict(data, which="sd"), fit.fitted_sd)
    assert fit.sigma == 1 and "sigma" not in fit.params and "floor" in fit.summary().as_text()
    assert fit.test_variance().pvalue < 1e-6


@pytest.mark.parametrize("intercept", [1, -1])
def test_recovers_the_truth_with_a_positive_sigma(intercept):
    data = simulate(5000, intercept)
    fit = fit_linear("~ u + v", data)
    assert_allclose(fit.params.iloc[3:], [1.2 * intercept, -1.4 * intercept, 1], atol=0.06)
    # The errors are normal, so the two covariances estimate the same thing.
    assert_allclose(fit.bse, fit_linear("~ u + v", data, cov_type="nonrobust").bse, rtol=0.15)


def test_units_origins_and_order_do_not_matter():
    data = simulate(300, 1)
    other = data.assign(u=data["u"] * 1e6, v=data["v"] + 2000, dose=data["dose"] * 1e-6).iloc[::-1]
    assert_allclose(fit_linear("~ v + u", other).fitted_sd[::-1] * 1e6, fit_linear("~ u + v", data).fitted_sd, 1e-6)


def test_a_g_that_stays_positive_has_no_floor():
    fit = fit_linear("~ u + v", simulate(500, 12))
    assert "floor" not in fit.summary().as_text()
    assert fit.llf == pytest.approx(fit.model.loglike(fit.params))


def test_the_errors_of_theta_allow_for_how_few_rows_supply_them():
    """Against the jackknife's steps, each from a full matrix inverse."""
    fit = fit_linear("~ u + v", simulate(120, 1))
    solution = fit._solution
    equations, coef = solution.root.equations, solution.root.coef
    rows = [equations.of_rows(coef, slice(i, i + 1))[1] for i in range(120)]
    curvature = sum(row.total_curvature() for row in rows)
    steps = np.array(
        [solution.jacobian @ np.linalg.solve(curvature - r.total_curvature(), r.total_score()) for r in rows]
    )
    variance = (steps**2).sum(axis=0)
    widening = stats.t.ppf(0.975, variance**2 / (steps**4).sum(axis=0)) / stats.norm.ppf(0.975)
    assert_allclose(fit.bse, np.sqrt(variance) * np.r_[1, 1, 1, widening[3:]], rtol=1e-6)
