import numpy as np
import pytest
from scipy import stats

from gpsvar.inference.bands import critical_value, max_t_pvalue


@pytest.mark.parametrize("alpha", [0.05, 1e-6])
def test_independent_estimates_get_sidaks_value(alpha):
    expected = stats.norm.isf((1 - (1 - alpha) ** (1 / 20)) / 2)
    assert critical_value(np.diag(np.arange(1.0, 21)), np.inf, alpha) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("df", [4, np.inf])
def test_one_estimate_repeated_is_one_test(df):
    scale = np.array([1.0, -2, 0, 3])
    covariance = np.outer(scale, scale)
    assert critical_value(covariance, df, 0.05) == pytest.approx(stats.t.isf(0.025, df))
    assert max_t_pvalue(2.5 * scale, covariance, df) == pytest.approx(2 * stats.t.sf(2.5, df))


@pytest.mark.parametrize("df", [6, np.inf])
def test_a_smooth_curve_agrees_with_simulation(df):
    rng, grid = np.random.default_rng(1), np.linspace(0, 1, 30)
    covariance = np.exp(-(((grid[:, None] - grid) / 0.25) ** 2))
    largest = np.abs(rng.multivariate_normal(0 * grid, covariance, 100_000, method="eigh")).max(axis=1)
    if df < np.inf:
        largest /= np.sqrt(rng.chisquare(df, len(largest)) / df)
    assert np.mean(largest > critical_value(covariance, df, 0.05)) == pytest.approx(0.05, abs=0.004)
    assert max_t_pvalue(grid * np.median(largest), covariance, df) == pytest.approx(0.5, abs=0.025)


def test_extremes():
    assert max_t_pvalue(np.zeros(3), np.zeros((3, 3)), np.inf) == 1
    assert max_t_pvalue(np.zeros(3), np.eye(3), np.inf) == pytest.approx(1)
    assert max_t_pvalue(np.array([0, 1e3]), np.eye(2), np.inf) == 0
    assert critical_value(np.zeros((3, 3)), np.inf, 0.05) == pytest.approx(stats.norm.isf(0.025))
