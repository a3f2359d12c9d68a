import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gpsvar.numerics.kernels import Smoother, kernel_density


def local_line(x, y, weights, point, bandwidth):
    return np.polyfit(x - point, y, 1, w=np.sqrt(weights * stats.norm.pdf(x, point, bandwidth)))[1]


def smooth(x, y, weights, points, bandwidth):
    smoother = Smoother.of(x, weights)
    return smoother.totals(y) @ smoother.tables(np.asarray(points, dtype=float), bandwidth)[1]


@pytest.mark.parametrize("outlier", [0, 1e9])
def test_density_is_the_sum_of_kernels(outlier):
    rng = np.random.default_rng(0)
    x, weights = np.append(rng.standard_t(3, 500), outlier), rng.exponential(size=501)
    exact = stats.norm.pdf(x[:, None], x, 0.3) @ weights / weights.sum()
    assert_allclose(kernel_density(x, weights, 0.3), exact, rtol=2e-3)


@pytest.mark.parametrize(("n", "tolerance"), [(500, 1e-10), (30_000, 5e-4)])
def test_smooth_is_the_weighted_local_line_exactly_or_when_binned(n, tolerance):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=n), rng.poisson(1, n).astype(float)
    y, points = np.sin(2 * x) + rng.normal(size=n), np.linspace(-1.5, 1.5, 7)
    expected = [local_line(x, y, weights, point, 0.3) for point in points]
    assert_allclose(smooth(x, y, weights, points, 0.3), expected, atol=tolerance)


def test_heaps_are_joined_by_straight_lines():
    x, points = np.repeat([0.0, 1, 5], 20), [0, 0.1, 1, 2, 5]
    assert_allclose(smooth(x, x**2, np.ones(60), points, 0.05), [0, 0.1, 1, 7, 25], atol=1e-9)


def test_a_window_with_no_data_stays_near_the_outcomes():
    rng = np.random.default_rng(0)
    x, y = np.append(rng.normal(0, 1e-3, 50), rng.normal(10, 1e-3, 50)), rng.uniform(-1, 1, 100)
    assert np.abs(smooth(x, y, np.ones(100), [-5, 0, 3, 10, 20], 1e-9)).max() < 3


def test_leverage_gives_the_leave_one_out_residual():
    rng = np.random.default_rng(0)
    x, weights = np.repeat(np.arange(6.0), 10), rng.exponential(size=60)
    y = x + rng.normal(size=60)
    fitted, leverage = Smoother.of(x, weights).fitted(y, 1.5)
    left_out = [y[i] - local_line(x, y, weights * (np.arange(60) != i), x[i], 1.5) for i in range(60)]
    assert_allclose((y - fitted) / (1 - leverage), left_out)
