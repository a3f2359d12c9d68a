"""Columns from SAS, Stata and polars, and formulas from R, are read as they are meant or refused."""

import io
import pickle
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.io.stata import StataMissingValue

import gpsvar as gv
from gpsvar.data.columns import snapshot
from gpsvar.data.sample import read_formula
from tests.analyses import assert_same, estimate, fit, numbers


def matrix(data, terms):
    return read_formula(f"dose ~ {terms}", data).mean


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_blank_text_is_missing(sample, dtype):
    data = sample.assign(region=sample.region.mask(sample.id < 20, "").mask(sample.id < 9, " ").astype(dtype))
    with pytest.warns(gv.GpsvarWarning, match="in 'region'"):
        assert_same(matrix(data, "region").values, matrix(sample[sample.id >= 20], "region").values)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_bytes_need_an_encoding(sample, dtype):
    data = sample.assign(raw=sample.region.astype(object).str.encode("ascii").astype(dtype))
    for options in ({"terms": "raw"}, {"terms": "I(raw == 'east')"}, {"cluster": "raw"}):
        with pytest.raises(gv.InputError, match="'raw' holds bytes.*encoding="):
            fit("binary", data, **options)


@pytest.mark.parametrize("labels", [{50: "50 or older"}, {99: "refused"}])
def test_a_number_with_stata_labels(sample, labels):
    file = io.BytesIO()
    data = sample[["dose"]].assign(age=20 + sample.id % 31, kids=sample.id % 4)
    data.to_stata(file, value_labels={"age": labels, "kids": {3: "3 or more"}}, write_index=False)
    read = pd.read_stata(io.BytesIO(file.getvalue()))
    for formula in ("dose ~ age", "age ~ dose"):
        with pytest.raises(gv.InputError, match="'age'.*convert_categoricals=False"):
            read_formula(formula, read)
    assert_same(matrix(read, "C(age) + kids").values, matrix(data, "C(age) + C(kids)").values)
    assert len(matrix(data.astype({"age": "category"}), "age").names) == 31


@pytest.mark.parametrize("name", ["x1", "region"])
def test_statas_missing_values(sample, name):
    gaps = sample.id < 9
    read = sample.assign(**{name: [StataMissingValue(102) if gap else v for gap, v in zip(gaps, sample[name])]})  # noqa: B905
    with pytest.warns(gv.GpsvarWarning, match=f"in '{name}'"):
        assert_same(matrix(read, name).values, matrix(sample[~gaps], name).values)
    with pytest.raises(gv.InputError, match=r"na_values=\['.a'\]"):
        matrix(sample.assign(**{name: sample[name].astype(str).mask(gaps, ".a")}), name)


@pytest.mark.parametrize("last", ["3+", ">=3", "3 or more", "3-5", "3b"])
def test_a_few_numbers_and_a_band_are_levels(sample, last):
    data = sample.assign(kids=(sample.id % 4).map({0: "0", 1: "1", 2: "2", 3: last}))
    assert_same(matrix(data, "kids").values, matrix(sample, "C(id % 4)").values)


def test_a_few_numbers_and_a_word_are_not(sample):
    with pytest.raises(gv.InputError, match="numbers as text, such as 'unknown'"):
        matrix(sample.assign(kids=(sample.id % 4).astype(str).replace("3", "unknown")), "kids")


def test_y_and_n_are_yes_and_no(sample):
    letters = sample.assign(a=sample.a.map({1: "Y", 0: "N"}), event=sample.event.map({1: "y", 0: "n"}))
    assert_same(*(numbers(estimate(fit("binary", data).weight(), "event")) for data in (letters, sample)))


@pytest.mark.parametrize(("yes", "no"), [(1, 2), (1, 5), (1, -1)])
def test_an_outcome_of_two_codes(sample, yes, no):
    design = fit("binary", sample.assign(died=np.where(sample.event, yes, no))).weight()
    with pytest.raises(gv.InputError, match=rf"I\(died == {yes}\)"):
        design.effect("died")
    assert_same(design.effect("died ~ 1", family="gaussian").estimate, (yes - no) * design.effect("event ~ 1").estimate)


@pytest.mark.parametrize("terms", ["year + I(year^2) + I(year^3)", "poly(year, 3, raw=True)", "year + square + cube"])
def test_a_cubed_year_is_not_left_out(sample, terms):
    year = 2010 + sample.id % 11
    with pytest.raises(gv.InputError, match=r"is not one.*poly\(year, 3\)"):
        matrix(sample.assign(year=year, square=year**2, cube=year**3), terms)


@pytest.mark.parametrize(
    "terms",
    ["year + born + age", "C(year) + I(year^3)", "year + I(year^2) + I((year - 15)^2)", "x1 + x2 + rounded"],
)
def test_a_true_combination_still_is(sample, terms):
    year, born = 2010 + sample.id % 11, 1950 + sample.id % 37
    data = sample.assign(year=year, born=born, age=year - born, rounded=(sample.x1 + sample.x2).astype("float32"))
    with pytest.warns(gv.GpsvarWarning, match="Left out"):
        assert matrix(data, terms).names == matrix(data, terms.rpartition(" + ")[0]).names


@pytest.mark.parametrize("n", [50, 200, 1000, 3000, 20_000])
@pytest.mark.parametrize("span", [1, 3, 10])
def test_a_centred_square_adds_nothing_to_a_raw_one(n, span):
    rng = np.random.default_rng(n)
    data = pd.DataFrame({"dose": rng.normal(size=n), "year": 2015 + rng.integers(-span, span + 1, n)})
    with pytest.warns(gv.GpsvarWarning, match="Left out"):
        names = matrix(data, "year + I(year^2) + I((year - 2015)^2)").names
    assert names == matrix(data, "year + I(year^2)").names


def test_a_centred_cube_does(sample):
    assert len(matrix(sample.assign(year=2010 + sample.id % 11), "year + I(year^2) + I((year - 2015)^3)").names) == 4


@pytest.mark.parametrize(
    ("terms", "remedy"),
    [
        ("I(x1 > 0 & flag)", "parentheses"),
        ("I(flag | x1 > 0)", "parentheses"),
        ("I(x1 > 0 and flag)", "parentheses"),
        ("I(x1 > 0 && flag)", "Write &"),
        ("x1 + (1 | site)", "random effects.*cluster="),
        ("x1 + (1 + x1 | site)", "random effects"),
        ("flag | flag", "fixed effects"),
        ("relevel(region, ref='west')", "Treatment"),
        ("cut(x1, c(-9, 0, 9))", "pd.cut"),
        ("I(region %in% c('east', 'west'))", "isin"),
        ("I(!flag)", r"I\(x == 0\)"),
        ("I(id %% 2)", r"I\(x % 2\)"),
        ("as.numeric(region)", "pd.to_numeric"),
        ("standardize(x1, center=50)", r"scale\(x, center=50"),
    ],
)
def test_rs_spelling_is_answered_with_ours(sample, terms, remedy):
    with pytest.raises(gv.InputError, match=remedy):
        matrix(sample.assign(flag=sample.x2 > 0), terms)


@pytest.mark.parametrize(
    ("terms", "wanted"),
    [
        ("I((x1 > 0) & (male == 1))", lambda d: (d.x1 > 0) & (d.male == 1)),
        ("I(((x1 > 0) | (x2 > 0)) == False)", lambda d: (d.x1 <= 0) & (d.x2 <= 0)),
        ("I(region.isin(['east', '!']))", lambda d: d.region == "east"),
        ("I(region != 'east')", lambda d: d.region != "east"),
        ("I(~(x1 > 0))", lambda d: d.x1 <= 0),
        ("pd.cut(x1, [-9, 0, np.inf])", lambda d: d.x1 > 0),
        ("ifelse(x1 > 0, x1, 0)", lambda d: d.x1.clip(0)),
        ("ifelse(male, 'm', 'f')", lambda d: d.male),
        ("log(x3, 2)", lambda d: np.log2(d.x3)),
        ("scale(x1, center=50, scale=10)", lambda d: (d.x1 - 50) / 10),
        ("scale(x1, 1, FALSE)", lambda d: d.x1 - 1),
        ("scale(x1)", lambda d: (d.x1 - d.x1.mean()) / d.x1.std()),
        ("scale(x3, center=FALSE)", lambda d: d.x3 / np.sqrt(d.x3 @ d.x3 / (len(d) - 1))),
        ("Intercept", lambda d: d.x1),
    ],
)
def test_terms_mean_what_they_do_in_r(sample, terms, wanted):
    assert_same(matrix(sample.assign(Intercept=sample.x1), terms).values[:, 1], 1.0 * wanted(sample))


@pytest.mark.parametrize("terms", ["I(year - year.min())", "I(year / max(year))", "I(year == year.min())"])
def test_an_extreme_is_not_recomputed_on_new_rows(sample, terms):
    data = sample.assign(year=2010 + sample.id % 8)
    fitted = matrix(data, terms)
    for new in (data[data.year == 2013], data.assign(year=2010 + 2 * (data.year - 2013))):
        with pytest.raises(gv.InputError, match="depends on all the rows"):
            fitted.transform(new)
    assert_same(fitted.transform(data[:16]), fitted.values[:16])  # these rows have both extremes


def test_new_rows_may_have_fewer_categories(sample):
    data = sample.assign(region=pd.Categorical(sample.region, ["west", "north", "east"], ordered=True))
    fitted, new = matrix(data, "I(region >= 'north') + C(male):I(x1 * (region == 'east'))"), data.region != "west"
    fewer = data[new].assign(region=lambda d: d.region.cat.remove_unused_categories())
    assert_same(fitted.transform(fewer), fitted.values[new])


def test_polars_is_read_without_pyarrow(monkeypatch):
    frame = pl.DataFrame(
        {
            "count": [1, None, 3],
            "flag": [True, None, False],
            "text": ["b", None, "a"],
            "grade": pl.Series(["low", None, "high"], dtype=pl.Enum(["low", "high"])),
            "code": pl.Series(["2", None, "1"], dtype=pl.Categorical),
            "day": [date(2020, 1, 1), None, date(2020, 3, 1)],
            "time": pl.Series([datetime(2020, 1, 1, 23)] * 3).dt.replace_time_zone("Asia/Tokyo"),
            "nested": [{"a": 1, "b": 2}] * 3,
        }
    )
    wanted = frame.to_pandas()
    for owner in (pl.DataFrame, pl.Series):
        monkeypatch.delattr(owner, "to_arrow")
        monkeypatch.setattr(owner, "to_pandas", None)
    found = snapshot(frame)
    pd.testing.assert_frame_equal(
        found.astype({"day": wanted.day.dtype}), wanted, check_dtype=False, check_categorical=False
    )
    assert found.grade.cat.categories.tolist() == ["low", "high"]
    assert (found.code.dtype, found.day.dtype.kind, found.time.dt.hour[0]) == ("category", "M", 23)
    x = pl.DataFrame({"one": [1.0] * 5, "x": [1.0, 2, 3, 4, 6]})
    assert gv.GPSModel(pl.Series("dose", [3.0, 1, 4, 1, 5]), x).exog_names == ["one", "x"]


@pytest.mark.slow
def test_copy_on_write_spares_the_copy_and_still_keeps_edits_out(sample, kind):
    data = sample.copy()
    assert np.shares_memory(snapshot(data).y.to_numpy(), data.y.to_numpy())
    design = fit(kind, data, cluster="site", sampling_weights="sw").weight()
    before = numbers(estimate(design))
    data.loc[:, ["y", "x1", "sw", "dose"]] = 1.0
    data.iloc[0, data.columns.get_loc("x2")] = 99.0
    assert_same(numbers(estimate(design)), before)
    assert_same(numbers(estimate(pickle.loads(pickle.dumps(design)))), before)
