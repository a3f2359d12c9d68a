import numpy as np
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline, make_interp_spline

from gpsvar.numerics.smoothing import average_priors
from gpsvar.numerics.splines import LinearSpline, choose_knots, corners, hat_functions, natural_spline

KNOTS = np.linspace(-2, 2, 41)


def test_evaluation_and_basis_agree_with_scipy():
    rng = np.random.default_rng(0)
    knots, heights, x = np.sort(rng.normal(size=8)), rng.normal(size=(8, 3)), rng.normal(0, 2, 100)
    expected = make_interp_spline(knots, heights, k=1)(x)
    assert_allclose(LinearSpline(knots, heights)(x), expected)
    assert_allclose(hat_functions(x, knots) @ heights, expected)


def test_each_corner_turns_once():
    knots = np.array([0, 1, 1.5, 4, 7])
    slopes = np.diff(corners(knots), axis=0) / np.diff(knots)[:, None]
    assert_allclose(np.diff(slopes, axis=0), np.eye(3), atol=1e-12)


def test_knots_sit_on_heaps_and_between_them_and_ignore_unweighted_rows():
    x = np.repeat([0.0, 1, 3, 50], 100)
    knots = choose_knots(x, 1.0 * (x < 50), 30)
    assert {0, 1, 3} <= set(knots)
    assert knots[-1] == 3
    assert 0.1 < np.diff(knots).min() <= np.diff(knots).max() < 0.16


def posterior(heights, noise, seed=0):
    """The smooth of noisy heights less their straight line, as an error, and a bound on its standard deviation."""
    line = np.vander(KNOTS, 2)
    bends = np.eye(41) - line @ np.linalg.pinv(line)
    information = bends / noise**2
    score = information @ (heights + np.random.default_rng(seed).normal(0, noise, 41))
    fit = average_priors(information, score, KNOTS, corner=1.0)
    seen = fit.heights.T @ information @ fit.heights
    assert_allclose(seen + np.diag(fit.ridge), np.eye(len(seen)), atol=1e-8)
    error = fit.heights @ fit.heights.T @ score - bends @ heights
    return error, np.sqrt(np.diag(fit.heights @ (seen + fit.bias) @ fit.heights.T))


def test_smoothing_removes_noise_but_keeps_a_corner_sharp():
    for heights in (0 * KNOTS, KNOTS**2, np.abs(KNOTS - 0.5)):
        error, sd = posterior(heights, 0.05)
        assert np.sqrt(np.mean(error**2)) < 0.025
        assert np.all(np.abs(error) < 3 * sd)


def test_rounding_does_not_choose_the_columns_where_knots_have_no_rows():
    """Only every fourth knot has rows, as with whole doses. The doubt between them must ignore the last digit."""
    seen = np.eye(41)[::4]
    line = seen @ np.vander(KNOTS, 2)
    information = seen.T @ (np.eye(11) - line @ np.linalg.pinv(line)) @ seen / 0.3**2
    score = information @ np.sin(2 * KNOTS)

    fits = [average_priors(information * (1 + k * 1e-15), score, KNOTS, corner=1.0) for k in range(6)]
    doubts = [np.diag(fit.heights @ fit.bias @ fit.heights.T) for fit in fits]
    assert len({fit.heights.shape for fit in fits}) == 1
    assert_allclose(doubts[1:], [doubts[0]] * 5, rtol=1e-6)


def test_intervals_hold_at_a_corner():
    """The posterior's own cover about 80% there. The limit is two standard errors under 93%, on 100 draws."""
    heights = np.maximum(KNOTS - 0.3, 0)
    found = [posterior(heights, 0.15, seed) for seed in range(100)]
    assert np.mean([np.abs(error) < 1.96 * sd for error, sd in found], axis=0).min() >= 0.88


def test_the_natural_spline_is_scipys():
    x = np.random.default_rng(0).lognormal(size=200)
    spline, at = natural_spline(x, np.ones(200), 5), np.r_[x, -1, 100]
    expected = CubicSpline(spline.knots, np.eye(6)[:, 1:-1], bc_type="natural")(at)
    np.testing.assert_allclose(spline(at), expected, atol=1e-12)
