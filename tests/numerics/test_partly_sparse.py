"""A mixed matrix against the array that it stands for."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpsvar.design.balance.measures import dose_correlations, ks_distances, whitened_correlations
from gpsvar.numerics import matrices as either
from gpsvar.numerics.arrays import to_array
from gpsvar.numerics.linalg import gram
from gpsvar.numerics.moments import mean_and_sd, two_valued
from gpsvar.numerics.partly_sparse import PartlySparse
from gpsvar.numerics.standardized import Standardized

few = settings(max_examples=25)


@st.composite
def matrices(draw):
    """A mixed matrix, its array and a generator. A sparse column may be empty or full, and have any base."""
    rng, n, p = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(4, 30)), draw(st.integers(1, 8))
    dense = rng.random(p) < 0.3
    dense[rng.integers(p)] = False
    base = ~dense * rng.choice([0.0, 0, 1, -2], p) * draw(st.booleans())
    entries = ~dense * rng.choice([1.0, 1, -1, 3], (n, p)) * (rng.random((n, p)) < rng.choice([0, 0.1, 0.4, 1], p))
    array = np.where(dense, rng.normal(size=(n, p)), base + entries)
    return PartlySparse(array[:, dense], np.flatnonzero(dense), sparse.csr_array(entries), base), array, rng


def same(found, expected):
    assert_allclose(to_array(found), expected, atol=1e-9, strict=True)


@few
@given(matrices())
def test_products(case):
    x, array, rng = case
    n, p = array.shape
    for shape in ((), (3,)):
        coef, y = rng.normal(size=(p, *shape)), rng.normal(size=(n, *shape))
        same(x @ coef, array @ coef)
        same(y.T @ x, y.T @ array)
        same(x.T @ y, array.T @ y)
    weights, square, left = rng.random(n), rng.normal(size=(p, p)), rng.integers(2, size=(3, n))
    same(x.gram(weights), (array.T * weights) @ array)
    same(x.quadratic(square), np.einsum("ij,jk,ik->i", array, square, array))
    same(either.squares(x, weights), weights @ array**2)
    same(either.sparse_product(sparse.csr_array(left), x), left @ array)


@few
@given(matrices())
def test_arithmetic_leaves_the_matrix_as_it_was(case):
    x, array, rng = case
    row, column = rng.normal(size=array.shape[1]), rng.normal(size=len(array))
    same(x - row, array - row)
    same(x * row, array * row)
    same(x * column[:, None], array * column[:, None])
    same((x.T * column).T, array * column[:, None])
    same(x.without_base(), array)
    same(x.min(), array.min(axis=0))
    same(x.max(), array.max(axis=0))
    same(x.sum(), array.sum(axis=1))
    same(x, array)


@few
@given(matrices(), st.sampled_from([0, 0.2, 1]))
def test_taking_and_joining(case, filled):
    x, array, rng = case
    n, p = array.shape
    for rows in (slice(1, 3), slice(None, None, 2), rng.integers(n, size=5), rng.random(n) < 0.5):
        same(x[rows], array[rows])
    for columns in (0, p - 1, slice(1, None), rng.permutation(p), rng.random(p) < 0.5):
        same(x[:, columns], array[:, columns])
    same(either.side_by_side(array[:, 0], x, array, x), np.column_stack([array[:, 0], array, array, array]))
    same(PartlySparse.of(sparse.csr_array(array), filled), array)


@few
@given(matrices())
def test_a_gap_spoils_its_own_row_alone(case):
    x, array, rng = case
    present, coef = rng.permutation(len(array) + 3) >= 3, rng.normal(size=array.shape[1])
    found = either.with_gaps(x, present) @ coef
    same(found[present], array @ coef)
    assert np.isnan(found[~present]).all()


@few
@given(matrices())
def test_rows_beyond_limits(case):
    x, array, rng = case
    some = array[rng.integers(len(array), size=4)]
    low, high = some.min(axis=0), some.max(axis=0)
    assert_array_equal(either.rows_beyond(x, low, high), ((array < low) | (array > high)).any(axis=1))


@few
@given(matrices())
def test_groups(case):
    x, array, rng = case
    groups, totals = rng.integers(4, size=len(array)), either.GroupTotals(5)
    for rows in (slice(2), slice(2, None)):
        totals.add(x[rows], *np.unique(groups[rows], return_inverse=True))
    same(totals.matrix(), (groups == np.arange(5)[:, None]) @ array)
    departs = (array != x.base) & x.is_sparse
    assert_array_equal(either.lone_columns(x, None), departs.sum(axis=0) == 1)
    assert_array_equal(either.lone_columns(x, groups), [len(set(groups[rows])) == 1 for rows in departs.T])


@few
@given(matrices())
def test_balance_statistics(case):
    x, array, rng = case
    n = len(array)
    (before, after), dose, arm = rng.uniform(0.5, 2, (2, n)), rng.normal(size=n), np.arange(n) % 2 == 0
    assert_array_equal(two_valued(x), [len(set(column)) <= 2 for column in array.T])
    same(np.array(mean_and_sd(x, before)), np.array(mean_and_sd(array, before)))
    same(ks_distances(x, arm, before, after), ks_distances(array, arm, before, after))
    same(dose_correlations(x, dose, after), dose_correlations(array, dose, after))
    assert_allclose(whitened_correlations(x, dose, after), whitened_correlations(array, dose, after), atol=1e-6)


@few
@given(matrices(), st.booleans())
def test_standardized_coefficients_go_back_to_the_columns_own(case, constant):
    x, array, rng = case
    if constant:
        x, array = either.side_by_side(np.full(len(x), 2.0), x), np.column_stack([np.full(len(x), 2.0), array])
    scaled, coef = Standardized(x), rng.normal(size=array.shape[1])
    same(scaled[:] @ coef, array @ (scaled.to_raw @ coef))
    raw = array @ scaled.to_raw.toarray()
    same(gram(scaled, np.ones(len(x))), raw.T @ raw)
