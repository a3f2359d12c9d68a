"""The one-step jackknife against a solve for every row or cluster."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpsvar.inference.jackknife import RowEquations, jackknife


def least_squares(x, y):
    residuals = y - x @ np.linalg.lstsq(x, y)[0]
    return lambda rows: RowEquations([x[rows].T], residuals[None, rows], np.ones((1, 1, len(residuals[rows]))))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.sampled_from([0, 3, 15, 50]), st.integers(0, 99))
def test_equals_brute_force(widths, groups, seed):
    rng, n, k = np.random.default_rng(seed), 60, len(widths)
    designs = [rng.standard_t(2, (width, n)) for width in widths]  # some rows have great leverage
    score, curvature = rng.normal(size=(k, n)), np.eye(k)[:, :, None] + rng.normal(0, 0.2, (k, k, n))
    labels = 2 * rng.integers(groups, size=n) if groups else np.arange(n)
    stacked, owner = np.concatenate(designs), np.repeat(np.arange(k), widths)
    u, parts = stacked * score[owner], stacked[:, None] * stacked * curvature[owner][:, owner]
    steps = np.array(
        [np.linalg.solve(parts[:, :, labels != g].sum(2), u[:, labels == g].sum(1)) for g in np.unique(labels)]
    )

    def equations(rows):
        return RowEquations([design[:, rows] for design in designs], score[:, rows], curvature[:, :, rows])

    assert_allclose(equations(slice(n)).total_curvature(), parts.sum(2), atol=1e-9)
    covariance, lost = jackknife(equations, n, parts.sum(2), labels if groups else None)
    assert_allclose(covariance, steps.T @ steps, atol=1e-5 * np.abs(covariance).max())
    assert not lost.any()


@pytest.mark.parametrize(("groups", "size"), [(2, 9000), (6, 30), (30, 3)])
def test_with_an_effect_for_each_cluster_the_slope_is_still_left_out_exactly(groups, size):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(groups), size)
    x, y = np.column_stack([rng.normal(size=len(labels)), np.eye(groups)[labels]]), rng.normal(size=len(labels))
    slopes = [np.linalg.lstsq(x[labels != g], y[labels != g])[0][0] for g in range(groups)]
    covariance, lost = jackknife(least_squares(x, y), len(y), x.T @ x, labels)
    assert covariance[0, 0] == pytest.approx(np.sum((slopes - np.linalg.lstsq(x, y)[0][0]) ** 2), rel=1e-6)
    assert list(np.diag(lost) > 1e-9 * np.trace(lost)) == [False] + [True] * groups


def test_for_least_squares_it_is_hc3_across_blocks_of_rows():
    rng = np.random.default_rng(0)
    x, y = rng.standard_t(2, (20_000, 20)), rng.normal(size=20_000)
    x[-1, 0] = 1e4
    assert_allclose(jackknife(least_squares(x, y), len(y), x.T @ x, None)[0], sm.OLS(y, x).fit().cov_HC3, 1e-5)
