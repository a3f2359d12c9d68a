import numpy as np
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpsvar.design.matching.nearest_score import match_scores

# Whole numbers, so that brute force is exact and candidates often lie equally far on both sides.
VALUES = st.sampled_from([3, 10, 1000]).flatmap(
    lambda top: st.tuples(*[st.lists(st.integers(-top, top), min_size=1, max_size=25).map(np.array)] * 2)
)
OPTIONS = {
    "k": st.sampled_from([1, 2, 3, 40]),
    "caliper": st.sampled_from([np.inf, 0, 1, 2, 150]),
    "unit": st.sampled_from([1.0, 0.1, 1e6 / 3]),
}


def shares_with_replacement(targets, candidates, k, caliper):
    shares = np.zeros((len(targets), len(candidates)))
    for share, gap in zip(shares, np.abs(targets[:, None] - candidates), strict=True):
        nearest = np.sort(gap[gap <= caliper])[:k]
        for distance in nearest:
            share += (gap == distance) / np.sum(gap == distance) / len(nearest)
    return shares


def shares_one_unit_at_a_time(targets, candidates, k, caliper):
    """Plain greedy matching, averaged over tied units afterwards. No gaps to the two sides may be equal."""
    picks, free = np.zeros((k, len(targets), len(candidates))), np.ones(len(candidates), dtype=bool)
    for picked in picks:
        for i in np.argsort(-targets, kind="stable"):
            gap = np.where(free, np.abs(targets[i] - candidates), np.inf)
            if free.any() and gap.min() <= caliper:
                picked[i, gap.argmin()], free[gap.argmin()] = 1, False
    left, right = ((x[:, None] == x) / (x[:, None] == x).sum(axis=0) for x in (targets, candidates))
    # Tied targets are interchangeable within a round, so its picks share what they hand out in it.
    found = picks.sum(axis=2)
    handed_out = (found / np.maximum(found.sum(axis=0), 1)) @ left
    per_pick = handed_out / np.where(found @ left > 0, found @ left, 1)
    return (per_pick[:, :, None] * (left @ picks)).sum(axis=0) @ right


def shares_by_pool(targets, candidates, caliper):
    """One round, in which tied targets draw together on what is left of the nearest candidates."""
    shares = np.zeros((len(targets), len(candidates)))
    for value in np.unique(targets)[::-1]:
        pool, gap = targets == value, np.abs(value - candidates)
        for distance in np.unique(gap[gap <= caliper]):
            left = (1 - shares.sum(axis=0)) * (gap == distance)
            if left.sum() > 1e-9:
                shares[pool] += left * min(1, (pool.sum() - shares[pool].sum()) / left.sum()) / pool.sum()
    return np.where(shares > 1e-9, shares, 0)


def check(targets, candidates, shares, unit, *, caliper, **options):
    weights = np.random.default_rng(0).uniform(0.1, 3, len(targets))
    found = match_scores(targets * unit, candidates * unit, weights, caliper=caliper * unit, **options)
    assert_allclose(found.uses, weights @ shares, rtol=1e-10)
    assert_allclose(found.matched, shares.sum(axis=1), rtol=1e-10)
    assert_array_equal(found.matched == 1, np.isclose(shares.sum(axis=1), 1, rtol=1e-9))
    target, candidate, share = found.pairs()
    assert_array_equal([target, candidate], shares.nonzero())
    assert found.count() == len(share)
    assert_allclose(share, shares[shares > 0], rtol=1e-10)


@settings(max_examples=200)
@given(values=VALUES, **OPTIONS)
def test_with_replacement_equals_brute_force(values, k, caliper, unit):
    check(*values, shares_with_replacement(*values, k, caliper), unit, k=k, caliper=caliper, replace=True)


@settings(max_examples=200)
@given(values=VALUES, **OPTIONS)
def test_greedy_equals_brute_force(values, k, caliper, unit):
    values = values[0] + 0.25, values[1]
    check(*values, shares_one_unit_at_a_time(*values, k, caliper), unit, k=k, caliper=caliper, replace=False)


@settings(max_examples=200)
@given(values=VALUES, caliper=OPTIONS["caliper"], unit=OPTIONS["unit"])
def test_greedy_shares_between_the_two_sides(values, caliper, unit):
    check(*values, shares_by_pool(*values, caliper), unit, k=1, caliper=caliper, replace=False)


def test_tied_targets_that_run_out_in_a_later_round():
    """Each has one of the two nearest, and either is as likely to have had the third as well."""
    found = match_scores(np.zeros(2), np.arange(1.0, 4), np.ones(2), k=2, replace=False, caliper=np.inf)
    assert_array_equal(found.uses, [0.75, 0.75, 0.5])
    assert_array_equal(found.matched, [1, 1])


@given(values=VALUES, k=OPTIONS["k"])
def test_greedy_rounds_use_no_candidate_twice(values, k):
    targets, candidates = (x.astype(float) for x in values)
    found = match_scores(targets, candidates, np.ones(len(targets)), k=k, replace=False, caliper=np.inf)
    assert found.uses.max() <= 1 + 1e-12
    assert found.uses.sum() == pytest.approx(min(len(targets), len(candidates)), rel=1e-12)


@pytest.mark.parametrize(("column", "width"), [("match_replace", np.inf), ("match_greedy", 0.2)])
def test_equals_matchit(sample, expected_rows, column, width):
    logit = smf.logit("a ~ x1 + x2 + x3 + male + region", sample).fit(disp=False).fittedvalues.to_numpy()
    treated, wanted = sample["a"].to_numpy() == 1, expected_rows[column].to_numpy()
    found = match_scores(
        logit[treated],
        logit[~treated],
        np.ones(treated.sum()),
        k=1,
        replace=column == "match_replace",
        caliper=width * logit.std(ddof=1),
    )
    assert_array_equal(found.matched, wanted[treated])
    assert_allclose(found.uses / found.uses[found.uses > 0].mean(), wanted[~treated], rtol=1e-13)


@pytest.mark.parametrize("replace", [True, False])
def test_last_digits_do_not_split_a_pool(replace):
    rng = np.random.default_rng(0)
    scores = rng.choice([-0.7, 0, 0.1, 0.2, 1.3], (2, 200))
    noisy = scores + 2e-16 * rng.integers(-3, 4, scores.shape)
    plain, found = (
        match_scores(x[0, :80], x[1], np.ones(80), k=2, replace=replace, caliper=0) for x in (scores, noisy)
    )
    assert_allclose(found.uses, plain.uses, rtol=1e-13)
