"""Screening against a test of each column in turn."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from gpsvar.numerics.screening import strongest


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 2))
def test_it_takes_the_largest_statistics_beyond_bonferronis_bar_in_any_units(seed, most, kinds):
    rng = np.random.default_rng(seed)
    x = 1.0 * (rng.random((400, 12)) < 0.08)
    scores = rng.normal(size=(kinds, 400)) + (rng.normal(size=(kinds, 12)) * (rng.random((kinds, 12)) < 0.4)) @ x.T
    z = np.array(
        [
            max(abs(s[rows].sum()) / max(s[rows] @ s[rows], rows.sum() * np.mean(s**2)) ** 0.5 for s in scores)
            for rows in x.T > 0
        ]
    )
    expected = sorted(j for j in np.argsort(-z)[:most] if z[j] > stats.norm.isf(0.025 / (12 * kinds)))
    assert strongest(sparse.csr_array(x), scores, most).tolist() == expected
    assert strongest(sparse.csr_array(x * rng.choice([-1e-3, 50], 12)), 1e4 * scores, most).tolist() == expected


def test_skewed_noise_seldom_passes():
    rng = np.random.default_rng(0)
    x = sparse.csr_array(1.0 * (rng.random((1000, 200)) < 0.01))
    passed = [strongest(x, rng.chisquare(1, (1, 1000)) - 1, 5).size > 0 for _ in range(200)]
    assert np.mean(passed) <= 0.05


def test_one_wild_row_and_an_empty_column_do_not_pass():
    scores = np.r_[1e6, np.random.default_rng(0).normal(size=99)][None]
    assert not strongest(sparse.csr_array(np.eye(100, 3) * [1, 1, 0]), scores, 3).size
    assert not strongest(sparse.csr_array((100, 0)), scores, 3).size
