"""Terms over a person's history, against pandas' groupby."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from gpsvar.data.later_columns import read_terms
from gpsvar.data.variables import read_variables
from tests.data.long_data import columns, model, periods, shift

DATA = periods(300)
BY = DATA.groupby("id")
LATER = DATA.period > 0


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("lag(l1)", shift(DATA, DATA.l1)),
        ("lag(l1, k=2)", shift(DATA, DATA.l1, 2)),
        ("lag(lag(l1), 2)", shift(DATA, DATA.l1, 3)),
        ("cumsum(l1)", BY.l1.cumsum()),
        ("cummean(l1)", BY.l1.cumsum() / (DATA.period + 1)),
        ("baseline(l1)", BY.l1.transform("first")),
        ("lag(cumsum(a))", BY.a.cumsum() - DATA.a),
        ("cumsum(lag(a))", BY.a.cumsum() - DATA.a),
        ("lag(cummean(a))", shift(DATA, BY.a.cumsum() / (DATA.period + 1))),
        ("lag(baseline(a))", BY.a.transform("first") * LATER),
        ("cumsum(g == 'p')", (DATA.g == "p").groupby(DATA.id).cumsum()),
        ("log(lag(dose))", shift(DATA, np.log(DATA.dose))),
        ("lag(log(dose))", shift(DATA, np.log(DATA.dose))),
        ("I(l1 - lag(l1))", BY.l1.diff().fillna(0)),
        ("I(l1 - baseline(l1))", DATA.l1 - BY.l1.transform("first")),
        ("center(lag(l1))", (BY.l1.shift() - BY.l1.shift().mean()).fillna(0)),
        ("lag(center(l1))", shift(DATA, DATA.l1 - DATA.l1.mean())),
        ("lag(a):l1", shift(DATA, DATA.a) * DATA.l1),
    ],
)
def test_a_term_in_the_fit_and_in_new_data(term, expected):
    mixed = DATA.sample(frac=1, random_state=0)
    matrix = model(f"a ~ {term}", mixed).matrix
    assert matrix.names == ["Intercept", term, *["first_period"] * ("lag" in term)]
    np.testing.assert_allclose(matrix.values[:, 1], expected[mixed.index], atol=1e-12)

    some = (mixed.id < 9).to_numpy()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(matrix)).transform(mixed[some]), matrix.values[some])


@pytest.mark.parametrize(
    ("term", "reference"), [("lag(g)", "p"), ("C(lag(g), Treatment('q'))", "q"), ("lag(C(g))", "p")]
)
def test_a_factor_starts_at_its_reference_level(term, reference):
    found = columns(model(f"a ~ {term}", DATA).matrix)
    for level in {"p", "q", "r"} - {reference}:
        np.testing.assert_array_equal(found[f"{term}[T.{level}]"], shift(DATA, DATA.g, fill=reference) == level)


def test_a_spline_of_a_lag_learns_from_the_periods_that_have_one():
    found = model("a ~ bs(lag(dose), df=4)", DATA).matrix.values[:, 1:5]
    plain = gv.PropensityModel.from_formula("a ~ bs(last, df=4)", DATA.assign(last=BY.dose.shift())[LATER])
    np.testing.assert_allclose(found[LATER], plain.matrix.values[:, 1:])
    assert not found[~LATER].any()


def test_the_first_periods_flag_gives_way_in_silence():
    assert "first_period" not in model("a ~ lag(a) + C(period)", DATA).matrix.names


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("a ~ cumsum(a)", r"Write lag\(cumsum\(a\)\)"),
        ("a ~ baseline(a)", r"Write lag\(baseline\(a\)\)"),
        ("a ~ a + lag(a)", "cannot also be a covariate"),
        ("lag(a) ~ l1", "own period"),
        ("a ~ lag(l1, 0)", "at least 1"),
        ("a ~ lag(l1, -1)", "at least 1"),
        ("a ~ lag(l1, 1.5)", "whole number"),
        ("a ~ lag(l1, n=2)", r"Write lag\(x\) or"),
        ("a ~ cumsum(l1, id)", "by itself"),
        ("a ~ lag(l3)", "no column 'l3'"),
        ("a ~ l1.shift(1)", "from one person's rows into the next's"),
        ("a ~ np.cumsum(l1)", "from one person's rows into the next's"),
        ("a ~ cumsum(g)", "Say which level counts"),
        ("a ~ lag(log(l1))", "infinite or undefined"),
        ("a ~ lag(bs(l1, df=4))", "inside out"),
    ],
)
def test_terms_that_are_refused(formula, message):
    with pytest.raises(gv.InputError, match=message):
        model(formula, DATA)


def test_the_callers_own_lag_is_not_used():
    def lag(x):
        return x.shift(fill_value=0)

    found = gv.PropensityModel.from_formula("a ~ lag(l1)", DATA, id="id", period="period").matrix.values[:, 1]
    np.testing.assert_allclose(found, shift(DATA, DATA.l1))
    assert not np.allclose(found, lag(DATA.l1))


def test_a_gap_counts_only_where_a_term_meets_it():
    is_last = BY.cumcount(ascending=False) == 0
    data = DATA.assign(l1=DATA.l1.mask(is_last), l2=DATA.l2.mask(LATER))
    assert len(model("a ~ lag(l1) + baseline(l2) + lag(cumsum(l1))", data).sample) == len(DATA)

    data.loc[(data.id == 2) & (data.period == 1), "l1"] = np.nan
    with pytest.warns(gv.GpsvarWarning, match="left out 2 rows"):
        fit = model("a ~ lag(l1)", data).fit()
    assert fit.predict(data[data.id == 2]).isna().tolist() == [False, False, True, False]


def test_the_last_value_is_carried_forward_with_a_flag():
    rng = np.random.default_rng(1)
    data = DATA.assign(l1=DATA.l1.mask(rng.random(len(DATA)) < 0.2), g=DATA.g.mask(rng.random(len(DATA)) < 0.2))
    built = model("a ~ l1 + lag(l1) + g", data, missing="indicator")
    found = columns(built.matrix)

    carried = data.groupby("id").l1.ffill().fillna(data.l1.median())
    np.testing.assert_allclose(found["l1"], carried)
    np.testing.assert_allclose(found["lag(l1)"], shift(data, carried))
    np.testing.assert_array_equal(found["g[T.q]"], data.groupby("id").g.ffill().fillna(data.g.mode()[0]) == "q")
    np.testing.assert_array_equal(found["missing(l1)"], data.l1.isna())
    np.testing.assert_array_equal(found["missing(lag(l1))"], shift(data, data.l1.isna(), fill=False))
    np.testing.assert_array_equal(found["missing(g)"], data.g.isna())
    assert "carried forward" in built.sample.notes[0]
    np.testing.assert_allclose(built.matrix.transform(data[data.id < 30]), found[(data.id < 30).to_numpy()])


def test_terms_that_are_written_later():
    sample = model("a ~ lag(a) + lag(l1)", DATA.assign(y=DATA.y.mask(DATA.index == 2))).sample
    np.testing.assert_allclose(read_terms(sample, "cumsum(l2)").values[:, 0], BY.l2.cumsum())
    assert [variable.name for variable in read_variables(sample.people, None)] == ["l1"]
    np.testing.assert_allclose(read_variables(sample, "lag(dose)")[0].values, shift(DATA, DATA.dose))
    with pytest.raises(gv.InputError, match="as for id 2 in period 2. Fill the gaps"):
        read_terms(sample, "lag(y)")


@pytest.mark.parametrize(
    ("new", "message"), [(pd.DataFrame({"l1": [0.0]}), "must be long too"), (DATA[LATER], "must start in period 0")]
)
def test_new_data_need_their_history(new, message):
    with pytest.raises(gv.InputError, match=message):
        model("a ~ lag(l1)", DATA).fit().predict(new)
