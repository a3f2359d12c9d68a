"""A GPS from cross-fitted means."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import gpsvar as gv

FORMULA = "dose ~ x1 + x2 + x3 + male + region"


@pytest.mark.parametrize(
    ("variance", "g"),
    [
        ("~ x1", lambda mean, x1, theta: np.exp(theta * x1)),
        (gv.variance.Linear("~ I(x1**2)"), lambda mean, x1, theta: 1 + theta * x1**2),
        (gv.variance.Power(), lambda mean, x1, theta: mean**theta),
    ],
)
def test_the_variance_maximizes_the_likelihood_of_the_residuals(sample, variance, g):
    fit = gv.cross_fit(FORMULA, sample, LinearRegression(), variance=variance, sampling_weights="sw")

    def profile(theta):
        shape = g(fit.fittedvalues, sample["x1"], theta)
        return shape * np.sqrt(np.average((fit.resid / shape) ** 2, weights=sample["sw"]))

    best = optimize.minimize_scalar(lambda t: sample["sw"] @ np.log(profile(t)), bounds=(0, 3), options={"xatol": 1e-9})
    assert fit.theta.item() == pytest.approx(best.x, rel=1e-5)
    assert_allclose(fit.gps, stats.norm.pdf(sample["dose"], fit.fittedvalues, profile(best.x)), rtol=1e-4)


def test_means_are_out_of_fold(sample):
    # In sample, one neighbour would fit every dose exactly.
    assert gv.cross_fit(FORMULA, sample, KNeighborsRegressor(1)).resid.std() > 1.5


def test_chooses_its_variance_and_leads_to_designs(sample):
    fit = pickle.loads(pickle.dumps(gv.cross_fit(FORMULA, sample, LinearRegression(), cluster="site")))
    assert "x1" in fit.theta.index and "theta[x1]" in fit.summary().as_text()
    assert fit.test_variance().pvalue < 0.001
    assert len(fit.weight().weights) == 600 and len(fit.plot_diagnostics().axes) == 2
