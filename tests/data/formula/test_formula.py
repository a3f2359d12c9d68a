import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpsvar as gv
from gpsvar.data.formula.parsing import quote, respell
from gpsvar.data.sample import read_formula

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"t": RNG.normal(size=40), "x": RNG.uniform(1, 2, 40), "g": list("ab") * 20})


@pytest.mark.parametrize(
    "terms",
    [
        "x1 + x2 + region",
        "0 + region + x1",
        "region * C(male) * x1",
        "region / x1 + C(site, Sum)",
        "C(region, Treatment('west')) + C(site % 3, Poly):x2",
        "bs(x1, df=6) + bs(x2, knots=[0], degree=2) + center(x3) + standardize(sw)",
        "cr(x1, df=3, constraints='center'):I(x2 > 0)",
    ],
)
def test_matrices_equal_patsys(sample, terms):
    matrix, wanted = read_formula(f"dose ~ {terms}", sample).mean, patsy.dmatrix(terms, sample)
    assert matrix.names == wanted.design_info.column_names
    np.testing.assert_allclose(matrix.values, wanted, atol=1e-12)
    np.testing.assert_allclose(matrix.transform(sample[5:7]), wanted[5:7], atol=1e-12)


def test_poly_equals_rs():
    # poly(1:5, 2) in R
    values = read_formula("t ~ poly(x, 2)", {"t": [3, 1, 4, 1, 5], "x": [1, 2, 3, 4, 5]}).mean.values
    np.testing.assert_allclose(values[:, 1], np.array([-2, -1, 0, 1, 2]) / 10**0.5, atol=1e-12)
    np.testing.assert_allclose(values[:, 2], np.array([2, -1, -2, -1, 2]) / 14**0.5, atol=1e-12)


def test_ns_spans_the_natural_splines(sample):
    ours = read_formula("dose ~ ns(x1, df=4)", sample).mean.values
    theirs = np.asarray(patsy.dmatrix("0 + cr(x1, df=5)", sample))
    np.testing.assert_allclose(ours @ np.linalg.lstsq(ours, theirs)[0], theirs, atol=1e-10)


def test_spline_on_a_covariate_heaped_at_its_ends(sample):
    with pytest.warns(gv.GpsvarWarning, match="Left out"):
        values = read_formula("dose ~ bs(z, df=8)", sample.assign(z=sample.x1.clip(-0.3, 0.3))).mean.values
    cubic = sample.x1.clip(-0.3, 0.3) ** 3
    np.testing.assert_allclose(values @ np.linalg.lstsq(values, cubic)[0], cubic, atol=1e-12)


def test_strings_are_left_alone():
    assert respell("t ~ I(g == 'a^b . `c`') + I(x^2.5)", ["t", "g", "x"]) == "t ~ I(g == 'a^b . `c`') + I(x**2.5)"


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=8).filter(lambda s: s not in "tg"))
@example("Inf")
@settings(max_examples=200)
def test_any_name_can_be_quoted(name):
    frame = FRAME.rename(columns={"x": name})
    for term in {quote(name), ". - g", quote(name) if "`" in name else f"`{name}`"}:
        np.testing.assert_array_equal(read_formula(f"t ~ {term}", frame).mean.values[:, 1], FRAME.x)


PIECES = [
    *"txg.+-*:/^()~`'\"012,[]= ",
    "**",
    "I(",
    "C(",
    "log(",
    "bs(",
    "poly(",
    "Q(",
    "np.",
    "df=4",
    "%in%",
    "#",
    "\\",
]


@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
@given(st.sampled_from(["", "t ~ ", "t ~ x + ", "t ~ I(x"]), st.lists(st.sampled_from(PIECES), max_size=7))
@settings(max_examples=1500)
def test_any_formula_gives_finite_columns_or_our_error(start, pieces):
    try:
        model_data = read_formula(start + "".join(pieces), FRAME)
    except gv.InputError:
        return
    assert np.isfinite(model_data.mean.values).all()
