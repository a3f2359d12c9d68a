import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.duration.hazard_regression import PHReg

from gpsvar.outcome.cox import RiskSets, fit_cox, product_limit_steps


@pytest.fixture(params=[4, 1000], ids=["tied", "distinct"])
def rows(request):
    """Ranks, failures, strata, whole weights and covariates."""
    rng, n = np.random.default_rng(request.param), 150
    x = rng.normal(size=(n, 2))
    order = (request.param * -np.expm1(-rng.exponential(np.exp(-0.5 * x[:, 0])))).astype(np.intp)
    return order, rng.random(n) < 0.7, rng.integers(2, size=n), rng.integers(1, 4, n).astype(float), x


def test_sums_by_brute_force(rows):
    order, fails, strata, weights, _ = rows
    sets = RiskSets(order, fails, strata, weights)
    assert list(sets.ranks) == sorted(set(order[fails]))
    for stratum in (0, 1):
        own = weights * (strata == stratum)
        assert_allclose(sets.at_risk(weights)[stratum, 1:], own @ (order[:, None] >= sets.ranks))
        assert_allclose(sets.failures[stratum, 1:], (own * fails) @ (order[:, None] == sets.ranks))


def test_cox_equals_statsmodels_on_repeated_rows(rows):
    order, fails, strata, weights, x = rows
    each = np.arange(len(order)).repeat(weights.astype(int))
    theirs = PHReg(order[each], x[each], fails[each], strata=strata[each], ties="breslow").fit().params
    assert_allclose(fit_cox(x, RiskSets(order, fails, strata, weights), np.zeros(2)), theirs, atol=1e-5)


@pytest.mark.parametrize("slope", [0, 1])
def test_steps_solve_kalbfleisch_and_prentices_equation(rows, slope):
    order, fails, strata, weights, x = rows
    fails = fails & (order < min(order[strata == 0].max(), order[strata == 1].max()))  # someone is always spared
    sets, risks = RiskSets(order, fails, strata, weights), np.exp(slope * x[:, 0])
    at_risk = sets.at_risk(weights * risks)
    steps = product_limit_steps(risks[fails], weights[fails], sets.cells[fails], at_risk)
    used = sets.failures > 0
    terms = (weights * risks)[fails] / -np.expm1(-(sets.last(steps) * risks)[fails])
    assert_allclose(np.bincount(sets.cells[fails], terms, steps.size).reshape(steps.shape)[used], at_risk[used], 1e-6)
    assert not steps[~used].any()
