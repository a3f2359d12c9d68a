import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpsvar.numerics.arrays import WIDE
from gpsvar.numerics.linalg import inverse


@pytest.mark.parametrize("noise", [1, 1e-6, 0])
def test_a_wide_inverse_is_the_pseudo_inverse_in_any_units(noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2 * WIDE, WIDE + 1))
    x[:, -1] = x[:, 0] + noise * x[:, -1]
    x /= np.linalg.norm(x, axis=0)
    units = np.outer(*[rng.lognormal(0, 5, WIDE + 1)] * 2)
    assert_allclose(inverse(x.T @ x * units) * units, np.linalg.pinv(x.T @ x, 1e-11, hermitian=True), atol=1e-9)
