"""The parts of the search for terms, against least squares on every candidate."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpsvar.outcome.mars.candidates import Knots
from gpsvar.outcome.mars.stepwise import Stepwise, entry_thresholds
from gpsvar.outcome.terms import ABOVE, LINE, RISE, Piece, canonical


def squares(y, *columns):
    x = np.column_stack([0 * y, *columns])
    return np.sum((y - x @ np.linalg.lstsq(x, y)[0]) ** 2)


@pytest.mark.parametrize("seed", range(3))
def test_a_scan_finds_the_best_knots(seed):
    rng, n = np.random.default_rng(seed), 90
    x = np.column_stack([rng.normal(size=n), rng.integers(6, size=n)])
    y, parent = np.abs(x[:, 0]) + (x[:, 1] > 2) + rng.normal(size=n), rng.normal(size=n) * (rng.random(n) < 0.8)
    variables = canonical(np.arange(n) % 2.0, x, y, np.ones(n))
    knots, y = Knots(variables), parent * y
    gains, places = knots.scan(parent, y, np.array([1, 2]))
    for j, gain, place in zip((1, 2), gains, places, strict=True):
        z = variables.evaluate([(Piece(j),)])[0]

        def taken(column, z=z):
            """Beside the parent alone, and beside its line too."""
            return [squares(y, *old) - squares(y, *old, parent * column) for old in ([parent], [parent, parent * z])]

        cuts = [cut for cut in np.unique(z) if 10 <= np.sum(z[parent != 0] > cut) <= np.count_nonzero(parent) - 10]
        step, hinge = (variables.evaluate([(knots.piece(j, shape, place[shape]),)])[0] for shape in (ABOVE, RISE))
        assert gain[LINE] == pytest.approx(taken(z)[0])
        assert_allclose([gain[ABOVE], max(taken(step))], max(max(taken(z > cut)) for cut in cuts))
        assert_allclose([gain[RISE], taken(hinge)[1]], max(taken(np.maximum(z - cut, 0))[1] for cut in cuts))


def stepped(x, y, threshold, room=99):
    p = len(x)
    steps = Stepwise(x @ x.T, x @ y, np.zeros(p, dtype=bool), np.full(p, 1e-9))
    steps.run(np.full(p, threshold), np.ones(p), 1e12, room)  # so vast a total holds the variances at 1
    return steps


@pytest.mark.parametrize("seed", range(5))
def test_no_single_move_improves_on_a_stepwise_fit(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(8, 60)) + rng.normal(size=60)
    y = rng.normal(0, 0.5, 8) @ x + rng.normal(size=60)
    steps = stepped(x, y, 6.0)
    chosen = set(np.flatnonzero(steps.chosen))

    def left(columns):
        return squares(y, *x[sorted(columns)])

    gains = np.abs([left(chosen ^ {j}) - left(chosen) for j in range(8)])
    assert_allclose(steps.gains(), gains)
    assert list(gains > 6) == list(steps.chosen)
    assert_allclose(steps.scores[steps.chosen], np.linalg.lstsq(x[steps.chosen].T, y)[0])
    swaps = [
        [-np.inf if j in chosen else left(chosen) - left(chosen ^ {i, j}) for j in range(8)] for i in sorted(chosen)
    ]
    assert_allclose(steps.swaps(gains, np.full(8, 6.0), np.ones(8)), swaps)
    assert np.max(swaps) <= 1


def test_a_column_is_swapped_for_a_better_one_that_could_not_enter_beside_it():
    u, v, w = np.eye(3)
    x, y = np.array([u, v, u + 0.2 * v + 0.15 * w]), 12 * u + 6 * v
    assert list(stepped(x, y, 5.0, room=1).chosen) == [False, False, True]
    assert list(stepped(x, y, 5.0).chosen) == [True, True, False]


def test_a_chosen_term_lowers_the_threshold_for_its_own_covariates_most():
    same, other, knots = (Piece(1), Piece(2)), (Piece(3), Piece(4)), np.full(21, 50)
    before, after = (
        entry_thresholds([same, other], chosen, knots) for chosen in ([], [(Piece(1, RISE),), (Piece(2, RISE),)])
    )
    assert before[0] == before[1]
    assert after[0] < min(after[1], before[0]) - 2
