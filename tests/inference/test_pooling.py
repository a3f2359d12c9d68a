"""Rubin's rules against mice, and their invariances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import joint_test
from gpsvar.inference.pooling import rubin


@pytest.mark.parametrize(
    ("complete", "df", "fmi"),
    [
        (np.inf, 12.4291884878245, 0.557232547291599),
        (12, 3.7109692472404, 0.642896567629802),
        (200, 11.0641026771722, 0.563632898991255),
    ],
)
def test_agrees_with_mice(complete, df, fmi):
    """mice 3.19.0: pool.scalar(c(1.2, 0.7, 1.9, 1.1), c(0.30, 0.25, 0.41, 0.33), n = complete + 1, k = 1)."""
    pairs = zip([1.2, 0.7, 1.9, 1.1], [0.30, 0.25, 0.41, 0.33], strict=True)
    pool = rubin([Estimates(np.array([q]), np.array([[u]]), np.array([[1 / complete]])) for q, u in pairs])
    found = np.r_[pool.values, pool.covariance[0], pool.df, pool.missing_information]
    np.testing.assert_allclose(found, [1.225, 0.633958333333333, df, fmi], rtol=1e-12)


@given(st.integers(0, 10**6), st.integers(2, 8))
def test_commutes_with_linear_maps_and_ignores_order(seed, m):
    rng = np.random.default_rng(seed)
    members = [Estimates(rng.normal(size=3), root @ root.T, np.eye(3) / 9) for root in rng.normal(size=(m, 3, 3))]
    matrix, pool = rng.normal(size=(2, 3)), rubin(members)
    mapped = rubin([each.transformed(matrix @ each.values, matrix) for each in members[::-1]])
    np.testing.assert_allclose(mapped.values, matrix @ pool.values, atol=1e-12)
    np.testing.assert_allclose(mapped.covariance, matrix @ pool.covariance @ matrix.T, atol=1e-10)
    assert (pool.df < 9).all()


def test_a_missing_estimate_spoils_no_other():
    pool = rubin([Estimates(np.array(pair), np.eye(2), np.zeros((2, 2))) for pair in ([0, np.nan], [2.0, 1])])
    assert np.isnan(pool.values[1])
    assert (pool.values[0], pool.covariance[0, 0], pool.covariance[0, 1]) == (1, 4, 0)


def test_a_pooled_joint_test_keeps_its_size():
    """Half of the information is missing. The limit is three standard errors of a share of 1,000."""
    groups, m = 10, 5
    rng, steps, known = np.random.default_rng(0), np.diff(np.eye(groups), axis=0), np.zeros((groups, groups))
    draws = np.sqrt(2) * rng.normal(size=(1000, 1, groups)) + rng.normal(size=(1000, m, groups))
    tests = (joint_test("", [Estimates(each, np.eye(groups), known) for each in draw], steps) for draw in draws)
    assert np.mean([test.pvalue < 0.05 for test in tests]) == pytest.approx(0.05, abs=0.021)
