import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.nonparametric.smoothers_lowess import lowess as statsmodels_lowess

from gpsvar.numerics.lowess import lowess


def scores_and_treatment(n, intercept=0.0, slope=1.0):
    rng = np.random.default_rng(0)
    scores = expit(intercept + slope * rng.normal(size=n))
    return scores, (rng.random(n) < scores).astype(float)


def brute_force(x, y, weights, span):
    needed = min(max(int(span * len(x) + 1e-10), 2), len(x)) * weights.mean()
    fitted = np.empty(len(x))
    for i, dx in enumerate(x - x[:, None]):
        order = np.argsort(np.abs(dx))
        radius = np.abs(dx)[order][np.argmax(weights[order].cumsum() >= needed - 1e-9)]
        kernel = weights * ((1 - np.abs(dx / radius) ** 3).clip(0) ** 3 if radius else dx == 0)
        degree = int(dx[kernel > 0].any())
        fitted[i] = np.polyfit(dx if degree else dx + 1, y, degree, w=np.sqrt(kernel))[-1]
    return fitted


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    n=st.integers(1, 60),
    distinct=st.sampled_from([1, 2, 3, 8, 50]),
    span=st.sampled_from([0.05, 0.3, 2 / 3, 1]),
    weighted=st.booleans(),
    unit=st.sampled_from([1.0, 0.1, 1e-9, 1e7]),
)
def test_equals_brute_force_on_tied_values(seed, n, distinct, span, weighted, unit):
    rng = np.random.default_rng(seed)
    x, y = np.floor(distinct * rng.random(n) ** 2), rng.normal(size=n)
    weights = rng.uniform(0.1, 5, n) if weighted else np.ones(n)
    assert_allclose(lowess(x * unit, y, weights, span=span), brute_force(x, y, weights, span), atol=1e-9)


@pytest.mark.parametrize("heap", [0, 0.3, 0.8])
def test_is_close_to_brute_force_with_weights_and_a_long_tail(heap):
    rng = np.random.default_rng(1)
    x = np.where(rng.random(800) < heap, 1, np.exp(2 * rng.normal(size=800)))
    y, weights = (rng.random(800) < x / (1 + x)).astype(float), rng.uniform(0.1, 5, 800)
    assert_allclose(lowess(x, y, weights), brute_force(x, y, weights, 2 / 3), atol=1e-3)


@pytest.mark.parametrize(("intercept", "slope"), [(0, 1), (-1, 1), (-2, 1), (-0.5, 2), (-6, 3)])
@pytest.mark.parametrize(("span", "iterations"), [(2 / 3, 0), (0.1, 0), (2 / 3, 3)])
def test_is_close_to_statsmodels(intercept, slope, span, iterations):
    x, y = scores_and_treatment(1500, intercept, slope)
    wanted = statsmodels_lowess(y, x, frac=span, it=iterations, return_sorted=False)
    assert_allclose(lowess(x, y, np.ones(1500), span=span, robust_iterations=iterations), wanted, atol=1e-3)


@pytest.mark.parametrize("iterations", [0, 3])
def test_a_line_is_returned_as_it_is(iterations):
    x = np.random.default_rng(2).lognormal(size=5000)
    assert_allclose(lowess(x, 3 - 2 * x, 1 + x, robust_iterations=iterations), 3 - 2 * x, atol=1e-9)


@pytest.mark.parametrize("iterations", [0, 3])
def test_row_order_and_the_scale_of_weights_do_not_matter(iterations):
    x, y = scores_and_treatment(5000)
    x, rng = x.round(3), np.random.default_rng(3)
    order, weights = rng.permutation(5000), rng.uniform(0.1, 5, 5000)
    shuffled = lowess(x[order], y[order], 7 * weights[order], robust_iterations=iterations)
    assert_allclose(shuffled, lowess(x, y, weights, robust_iterations=iterations)[order], atol=1e-11)


def test_a_window_of_outliers_keeps_its_last_fit():
    x, y = np.repeat([0.0, 1], [8, 2]), np.repeat([0.0, 1], [9, 1])
    assert_allclose(lowess(x, y, np.ones(10), robust_iterations=3), x / 2)


def test_values_that_differ_only_by_rounding_are_one_value():
    x, y = np.array([0.3, 0.1 + 0.2] * 5), np.array([0.0, 1] * 5)
    assert_allclose(lowess(x, y, np.ones(10)), 0.5)
