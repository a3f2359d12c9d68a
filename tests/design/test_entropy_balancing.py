import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special

from gpsvar.design.entropy_balancing import tilt
from gpsvar.numerics.arrays import BLOCK_ROWS, WIDE


def test_agrees_with_a_general_optimizer_over_several_blocks():
    rng = np.random.default_rng(0)
    n = 2 * BLOCK_ROWS + 5
    columns, weights = rng.normal(0.3, 1, (n, 3)), rng.exponential(size=n)
    weights[:BLOCK_ROWS] = 0
    tilted, maximum = tilt(columns, weights, 0.01)
    coef = optimize.minimize(lambda c: special.logsumexp(columns @ c, b=weights) + 0.005 * c @ c, np.zeros(3)).x
    assert_allclose(maximum.coef, coef, atol=1e-4)
    assert_allclose(tilted @ columns / weights.sum(), -0.01 * maximum.coef, atol=1e-10)
    assert_allclose(tilted.sum(), weights.sum())
    assert not tilted[:BLOCK_ROWS].any()


def test_many_rare_levels_reach_their_shares():
    levels = WIDE + 1
    level = np.arange(2 * levels) % levels
    columns = (np.eye(levels)[level] - 1 / levels) * np.sqrt(levels)
    weights = np.random.default_rng(0).lognormal(0, 2, len(level))
    tilted, maximum = tilt(columns, weights, 1e-6)
    assert maximum.converged
    assert_allclose(tilted, weights / np.bincount(level, weights)[level] * weights.sum() / levels, rtol=1e-4)


def test_two_groups_get_equal_totals():
    tilted, _ = tilt(np.array([[1.0], [1], [-1]]), np.array([1.0, 3, 2]), 0)
    assert_allclose(tilted, [0.75, 2.25, 3])


def test_a_balance_out_of_reach_gives_finite_weights():
    columns = np.random.default_rng(0).uniform(1, 50, (100, 2))
    tilted, maximum = tilt(columns, np.ones(100), 1e-4)
    assert maximum.converged
    assert_allclose(tilted.sum(), 100)
