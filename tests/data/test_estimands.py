"""Each estimand against its closed form, and its slopes against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from gpsvar.data.estimands import ESTIMANDS
from gpsvar.stages import two_arms


@pytest.mark.parametrize(
    ("name", "controls", "treated"),
    [
        ("ATE", [1, 1.25, np.inf], [np.inf, 5, 1]),
        ("ATT", [0, 0.25, np.inf], [1, 1, 1]),
        ("ATC", [1, 1, 1], [np.inf, 4, 0]),
        ("ATO", [0, 0.2, 1], [1, 0.8, 0]),
    ],
)
def test_weights_and_their_limits(name, controls, treated):
    chances = two_arms(np.array([0, 0.2, 1]))
    assert_allclose([ESTIMANDS[name].weights(chances, np.full(3, arm)) for arm in (0, 1)], [controls, treated])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", ESTIMANDS)
def test_slopes_equal_finite_differences(name, count):
    rng, estimand = np.random.default_rng(0), ESTIMANDS[name]
    odds, arms = rng.normal(size=(20, count)), rng.integers(count, size=20)
    chances = softmax(odds, axis=1)
    for k, step in enumerate(1e-6 * np.eye(count)[1:]):
        up, down = softmax(odds + step, axis=1), softmax(odds - step, axis=1)
        tilt = np.log(estimand.tilt(up) / estimand.tilt(down)) / 2e-6
        weight = np.log(estimand.weights(up, arms) / estimand.weights(down, arms)) / 2e-6
        assert_allclose(estimand.tilt_slope(chances)[:, k], tilt, atol=1e-8)
        assert_allclose(estimand.weight_slope(chances, arms)[:, k], weight, atol=1e-8)
