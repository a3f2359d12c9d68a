import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpsvar.design.matching.nearest_point import match_points, whitened
from gpsvar.design.matching.nearest_score import match_scores


@st.composite
def problems(draw):
    """Points on a lattice, which tie often and exactly; some are enough to fill a tree of several levels."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    top, axes = draw(st.sampled_from([2, 5, 1000])), draw(st.integers(1, 4))
    sizes = draw(st.sampled_from([(1, 1), (9, 4), (20, 30), (40, 700), (300, 270)]))
    points = [rng.integers(top, size=(1 + axes, size)).astype(float) for size in sizes]
    return *points, {"k": draw(st.sampled_from([1, 2, 5])), "caliper": draw(st.sampled_from([np.inf, 0, 1, 100]))}


def gaps(targets, candidates, caliper):
    distances = cdist(targets[1:].T, candidates[1:].T)
    return np.where(np.abs(targets[0, :, None] - candidates[0]) <= caliper, distances, np.inf)


def shares_of(targets, candidates, **options):
    weights = np.random.default_rng(0).uniform(0.1, 3, targets.shape[1])
    found, shares = match_points(targets, candidates, weights, **options), np.zeros((len(weights), len(candidates.T)))
    target, candidate, share = found.pairs()
    shares[target, candidate] = share
    assert_allclose(found.uses, weights @ shares, atol=1e-10)
    assert_allclose(found.matched, shares.sum(axis=1), atol=1e-8)
    whole = (shares > 0).sum(axis=1).max() <= options["k"] and (options["replace"] or (shares > 0).sum(0).max() <= 1)
    assert found.whole(options["k"], replace=options["replace"]) == whole
    return shares


@settings(max_examples=100)
@given(problems())
def test_with_replacement_equals_brute_force(problem):
    targets, candidates, options = problem
    shares = shares_of(targets, candidates, replace=True, **options)
    for share, gap in zip(shares, gaps(targets, candidates, options["caliper"]), strict=True):
        nearest = np.sort(gap[gap < np.inf])[: options["k"]]
        assert np.allclose(share, sum((gap == d) / np.sum(gap == d) / len(nearest) for d in nearest))


@settings(max_examples=60)
@given(problems(), st.sampled_from([None, 1]))
def test_greedy_equals_brute_force(problem, seed):
    targets, candidates, options = problem
    rng = np.random.default_rng(0)
    targets, candidates = (points + rng.random(points.shape) for points in (targets, candidates))
    gap = gaps(targets, candidates, options["caliper"])
    picks = np.zeros(gap.shape)
    for i in np.tile(np.argsort(-targets[0]), options["k"]):
        if gap[i].min() < np.inf:
            picks[i, gap[i].argmin()] = 1
            gap[:, gap[i].argmin()] = np.inf
    shares = shares_of(targets, candidates, replace=False, rng=seed and np.random.default_rng(seed), **options)
    assert_allclose(shares, picks / np.maximum(picks.sum(axis=1, keepdims=True), 1))


@settings(max_examples=100)
@given(problems(), st.booleans())
def test_on_a_line_ties_share_as_in_the_search_of_scores(problem, replace):
    targets, candidates, options = problem
    weights = np.ones(targets.shape[1])
    found = match_points(targets[[0, 0]], candidates[[0, 0]], weights, replace=replace, **options)
    wanted = match_scores(targets[0], candidates[0], weights, replace=replace, **options)
    assert_allclose(found.uses, wanted.uses, atol=1e-7)
    assert_allclose(found.matched, wanted.matched, atol=1e-7)


@settings(max_examples=100)
@given(problems(), st.booleans())
def test_drawn_matches_are_whole_and_nearest(problem, replace):
    targets, candidates, options = problem
    picks = shares_of(targets, candidates, replace=replace, rng=np.random.default_rng(0), **options) > 0
    gap, k = gaps(targets, candidates, options["caliper"]), options["k"]
    assert picks.sum(axis=1).max() <= k
    assert replace or picks.sum(axis=0).max() <= 1
    assert np.isfinite(gap[picks]).all()
    passed_over = np.where(picks if replace else picks.any(axis=0), np.inf, gap).min(axis=1)
    furthest = np.where(picks.sum(axis=1) < k, np.inf, np.where(picks, gap, 0).max(axis=1))
    assert np.all(passed_over >= furthest)


@pytest.mark.parametrize(("replace", "k"), [(True, 1), (True, 2), (False, 1)])
def test_draws_average_to_the_shares(replace, k):
    targets, candidates = np.zeros((2, 6)), np.array([[0.0] * 5, [0, 1, 1, -1, 3]])[:, int(k == 1) :]
    targets = targets[:, : 6 if replace else 2]
    options, rng = {"k": k, "replace": replace, "caliper": np.inf}, np.random.default_rng(0)
    mean = np.mean([shares_of(targets, candidates, rng=rng, **options) for _ in range(500)], axis=0)
    assert_allclose(mean, shares_of(targets, candidates, **options), atol=0.07)


def test_whitening_gives_mahalanobis_distances_whatever_the_coding():
    rng = np.random.default_rng(0)
    arms, level, weights = rng.integers(2, size=60), rng.integers(3, size=60), rng.integers(1, 4, size=60)
    x = np.column_stack([rng.standard_normal((60, 2)) + arms[:, None], np.eye(3)[level]])
    within = sum(
        np.cov(x[arms == a, :4].T, fweights=weights[arms == a], ddof=0) * weights[arms == a].sum() for a in (0, 1)
    )
    wanted = cdist(x[:, :4], x[:, :4], "mahalanobis", VI=np.linalg.inv(within / weights.sum()))
    points = whitened(x * [1e9, 1e-6, 1, 1, 1] + 5, arms, weights * 1.0).T
    assert_allclose(cdist(points, points), wanted, atol=1e-7)


def test_identical_points_make_one_pool_though_their_scores_differ():
    rng = np.random.default_rng(0)
    points = np.vstack([rng.random(200_000), rng.integers(2, size=200_000)])
    found = match_points(points, points, np.ones(200_000), k=1, replace=True, caliper=np.inf)
    assert_array_equal(found.uses.round(9), 1)
