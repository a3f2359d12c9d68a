"""The search in a plane against every distance, on enough points for it to halve them many times."""

import numpy as np
import pytest

from gpsvar.design.matching.nearest_in_plane import Plane


def shares(plane):
    """Targets by candidates. The points are on a binary grid, so that distances are exact."""
    across = np.abs(plane.u[:, None] - plane.y)
    distance = np.abs(plane.t[:, None] - plane.x) + plane.slope * across + plane.cost
    distance[across > plane.reach] = np.inf
    nearest = (distance == distance.min(axis=1, keepdims=True)) & np.isfinite(distance)
    return nearest / np.maximum(nearest.sum(axis=1, keepdims=True), 1)


@pytest.mark.parametrize("steps", [4, 64, 2**20])
@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.parametrize(
    ("slope", "reach"), [(1.0, np.inf), (1 / 16, np.inf), (0.0, 0.25), (0.0, 2**-10), (0.5, 2**-5)]
)
def test_the_matches_are_those_of_brute_force(steps, costly, slope, reach):
    rng, n, m = np.random.default_rng(steps), 2000, 300
    t, u, x, y, cost = (np.floor(rng.random(size) ** 2 * steps) / steps for size in (n, n, m, m, m))
    plane, weights = Plane(t, u, x, y, cost * costly / 8, slope, reach), rng.random(n)
    expected, found = shares(plane), np.zeros((n, m))
    target, candidate, share = plane.pairs(n)
    np.add.at(found, (target, candidate), share)
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    candidates, uses, unmatched, pairs = plane.uses(weights)
    assert pairs == np.count_nonzero(expected)
    np.testing.assert_allclose(uses, (weights @ expected)[candidates], rtol=1e-12)
    assert unmatched == np.count_nonzero(~expected.any(axis=1))


def test_a_far_target_tells_tiny_densities_apart():
    rng = np.random.default_rng(0)
    x = 10.0 ** -rng.permutation(np.arange(20, 120))
    plane = Plane(rng.uniform(0.1, 0.4, 1000), rng.random(1000), x, rng.random(100), np.zeros(100), 0.0, 1.0)
    candidates, uses, *_ = plane.uses(np.ones(1000))
    assert dict(zip(candidates[uses > 0], uses[uses > 0], strict=True)) == {x.argmax(): 1000}
