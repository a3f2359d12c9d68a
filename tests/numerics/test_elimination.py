"""Sparse solves against dense ones, on the cross-products of large factors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from gpsvar.numerics.elimination import SparseFactors, SparseInverse, eliminate
from gpsvar.numerics.linalg import COLLINEAR, independent_columns, is_definite, root_solve
from gpsvar.numerics.partly_sparse import PartlySparse

ROWS, LEVELS = 300, 60
few = settings(max_examples=15)


@pytest.fixture(scope="module", autouse=True, params=[0, 1000], ids=["as if large", "as if small"])
def storage(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpsvar.numerics.elimination.SMALL", request.param)
        yield


@st.composite
def designs(draw):
    """A factor with a constant, a number and some further parts, in any order and units. Most are collinear."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    codes, x = np.r_[:LEVELS, (LEVELS * rng.random(ROWS - LEVELS) ** 2).astype(int)], rng.normal(size=(ROWS, 1))
    levels = np.eye(LEVELS)[codes]
    further = {
        "slopes": levels * rng.choice([-1.0, 1, 2], (ROWS, 1)),
        "crossed": np.eye(LEVELS)[rng.integers(LEVELS, size=ROWS)],
        "nested": np.eye(4)[codes % 4],
        "again": levels,
        "flags": 1.0 * (rng.random((ROWS, 10)) < 0.05),
        "empty": np.zeros((ROWS, 2)),
    }
    names = draw(st.lists(st.sampled_from(sorted(further)), max_size=2, unique=True))
    parts = [np.ones((ROWS, 1)), x, levels, *(further[name] for name in names)]
    array = np.hstack([parts[k] for k in rng.permutation(len(parts))])
    return array, 10.0 ** rng.integers(-4, 5, array.shape[1]), rng


@few
@given(designs())
def test_elimination_splits_the_matrix(case):
    array, _, _ = case
    products = array.T @ array
    parts = eliminate(sparse.csr_array(products), COLLINEAR)
    root, basis = parts.root.toarray(), sparse.csr_array(parts.basis).toarray()
    assert len(parts.kept) >= 50
    assert_allclose(root.T @ products @ root, np.eye(len(parts.kept)), atol=1e-9)
    assert_allclose(root.T @ products @ basis, 0, atol=1e-9)
    assert_allclose(basis.T @ products @ basis, parts.left, atol=1e-9)


@few
@given(designs())
def test_the_inverse_gives_least_squares_whatever_the_units(case):
    array, units, rng = case
    x, y, hat = array * units, rng.normal(size=(ROWS, 2)), array @ np.linalg.pinv(array, 1e-9)
    products, rank = sparse.csr_array(x.T @ x), np.linalg.matrix_rank(array)
    inverse = SparseInverse(products, COLLINEAR)
    assert inverse.rank == rank
    assert_allclose(x @ (inverse @ (x.T @ y)), hat @ y, atol=1e-7)
    assert_allclose(y.T @ x @ inverse @ x.T, y.T @ hat, atol=1e-7)
    for block in (x, PartlySparse.of(sparse.csr_array(x), 0.1)):
        assert_allclose(inverse.quadratic(block), hat.diagonal(), atol=1e-7)
    assert_allclose(inverse.diagonal(), inverse[:, :].diagonal())
    kept = independent_columns(products)
    assert kept.sum() == np.linalg.matrix_rank(array[:, kept]) == rank
    assert is_definite(products, 1e-9) == kept.all()


@few
@given(designs())
def test_regular_matrices(case):
    array, _, rng = case
    p = array.shape[1]
    matrix, y = array.T @ array + np.eye(p), rng.normal(size=(p, 2))
    assert_allclose(SparseInverse(sparse.csr_array(matrix), COLLINEAR)[:, :], np.linalg.inv(matrix), atol=1e-9)
    values, vectors = np.linalg.eigh(matrix)
    assert_allclose(root_solve(matrix.__matmul__, y[:, 0]), vectors @ (y[:, 0] @ vectors / values**0.5), atol=1e-6)
    matrix[0, 1:] += 0.1 * rng.normal(size=p - 1)
    factors = SparseFactors(sparse.csr_array(matrix))
    assert_allclose(factors @ y, np.linalg.solve(matrix, y), atol=1e-8)
    assert_allclose(y.T @ factors, np.linalg.solve(matrix.T, y).T, atol=1e-8)


def test_a_singular_matrix_has_no_factors():
    with pytest.raises(np.linalg.LinAlgError):
        SparseFactors(sparse.csr_array(np.ones((3, 3))))


def test_a_matrix_of_zeros_has_an_inverse_of_zeros():
    inverse = SparseInverse(sparse.csr_array((80, 80)), COLLINEAR)
    assert inverse.rank == 0
    assert not (inverse @ np.ones(80)).any()
