"""missing="indicator", and balance on columns with gaps."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import gpsvar as gv

REFERENCE = Path(__file__).parents[1] / "reference"
FILL = {"missing": "indicator"}


@pytest.fixture
def data():
    """`x`, `g`, `b` and `k` have gaps. Those that end in `_` are filled here, with flags that end in `_flag`."""
    data = pd.read_csv(REFERENCE / "cohort.csv")
    gaps = np.random.default_rng(0).random((3, len(data))) < 0.15
    data = data.assign(
        x=data["x2_gaps"],
        g=data["region"].mask(gaps[0]),
        b=data["male"].astype("boolean").mask(gaps[1]),
        k=(data["stratum"] % 4).mask(gaps[2]),
    )
    return data.assign(
        x_=data["x"].fillna(data["x"].median()),
        x_flag=1 * data["x"].isna(),
        g_=data["g"].fillna("zz"),
        b_=data["b"].astype(object).fillna("zz").astype(str),
        b_no=data["b"].fillna(False).astype(bool),
        b_flag=1 * data["b"].isna(),
        k_=data["k"].fillna(9),
    )


def propensity(terms, data, **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def test_the_effect_is_weightit_s(data):
    effect = propensity("x1 + x2_gaps + male + region", data, **FILL).weight().effect("y ~ 1")
    expected = json.loads((REFERENCE / "cohort.json").read_text())["indicator"]
    assert_allclose([effect.estimate, effect.std_err], expected, 1e-6)
    text = " ".join(str(effect.summary()).split())
    assert f"{data['x'].isna().sum()} in 'x2_gaps'" in text and "confounds only where it was recorded" in text


@pytest.mark.parametrize(
    ("terms", "by_hand"),
    [
        ("log(x) + x1", "log(x_) + x1 + x_flag"),
        ("x + I(x**2) + x:x1", "x_ + I(x_**2) + x_:x1 + x_flag"),
        ("bs(x, df=5)", "bs(x_, knots=knots) + x_flag"),
        ("g * x + b + C(k)", "g_ * x_ + b_ + C(k_) + x_flag"),
        ("x + I(x > 4)", "x_ + I(x_ > 4) + x_flag"),
        ("I(b * x1)", "I(b_no * x1) + b_flag"),
        ("C(g, Treatment('north')) + C(b, Sum)", "g_ + b_"),
    ],
)
def test_terms_are_as_if_filled_by_hand_and_so_are_new_data(data, terms, by_hand):
    knots = tuple(data["x"].quantile([1 / 3, 2 / 3]))  # noqa: F841
    fit = propensity(terms, data, **FILL)
    assert_allclose(fit.scores, gv.PropensityModel.from_formula(f"a ~ {by_hand}", data).fit().scores, 1e-6)
    fit = pickle.loads(pickle.dumps(fit))
    assert_allclose(fit.predict(data[::7]), fit.scores[::7], 1e-6)
    for name in "xgbk":
        row = data[data[name].isna()][:1]
        assert_allclose(fit.predict(row.assign(**{name: np.nan})), fit.scores[row.index], 1e-6)


def test_a_new_gap_in_a_column_that_had_none_gives_nan(data):
    fit = propensity("x + x1", data, **FILL)
    assert list(fit.params.index) == ["Intercept", "x", "x1", "missing(x)"]
    assert fit.predict(pd.DataFrame({"x": [np.nan, 3], "x1": [0, np.nan]})).isna().tolist() == [False, True]


def test_columns_that_are_missing_together_share_a_flag_in_silence(data):
    data = data.assign(z=data["x1"].mask(data["x"].isna()), h=data["region"].mask(data["x"].isna()))
    fit = propensity("x + z + h", data, **FILL)
    assert len(fit.params) == 6
    assert {"missing(x)", "missing(z)", "h[missing]"} < set(fit.weight(rebalance=True).balance().table.index)


def test_a_level_called_missing_stays_apart(data):
    fit = propensity("g", data.assign(g=data["g"].replace("west", "missing")), **FILL)
    assert_allclose(fit.scores, propensity("g_", data).scores)


def test_other_gaps_are_still_dropped_and_an_empty_column_is_refused(data):
    data.loc[:2, "a"], data.loc[3, "sw"], data.loc[4, "stratum"] = np.nan, np.nan, np.nan
    with pytest.warns(gv.GpsvarWarning, match="Left out 5 of"):
        assert propensity("x", data, sampling_weights="sw", cluster="stratum", **FILL).nobs == 1195
    with pytest.raises(gv.InputError, match="'x' is missing in all"):
        propensity("x", data[5:].assign(x=np.nan), **FILL)


def test_the_other_models(data):
    arms = gv.MultinomialModel(data["drug"], data[["x"]].assign(const=1), **FILL).fit()
    assert_allclose(arms.scores, gv.MultinomialModel.from_formula("drug ~ x_ + x_flag", data).fit().scores, 1e-6)
    fit = gv.GPSModel.from_formula("y ~ x1 + g", data, variance="~ log(x)", **FILL).fit()
    by_hand = gv.GPSModel.from_formula("y ~ x1 + g_", data, variance="~ log(x_) + x_flag").fit()
    assert_allclose(fit.params, by_hand.params, 1e-6)
    assert_allclose(fit.predict(data[::9], which="sd"), by_hand.predict(data[::9], which="sd"), 1e-6)
    assert_allclose(fit.weight().trend("time").std_err, by_hand.weight().trend("time").std_err, 1e-6)


def test_a_few_gaps_get_no_variance_of_their_own(data):
    data.loc[0, "x1"] = np.nan
    fit = gv.GPSModel.from_formula("y ~ x1", data, variance="~ x1", **FILL).fit()
    assert "missing(x1)" in fit.beta and list(fit.theta.index) == ["x1"]


@pytest.mark.parametrize("name", ["x", "g", "b"])
def test_the_variance_is_plotted_against_a_column_with_gaps(data, name):
    figure = gv.GPSModel.from_formula("y ~ x + g + b", data, **FILL).fit().plot_variance(terms=name)
    assert all(np.isfinite(ax.dataLim.bounds).all() for ax in figure.axes)


def test_later_terms_are_filled_too(data):
    design = propensity("x1", data, **FILL).weight()
    with pytest.warns(gv.GpsvarWarning, match="'y_gaps' is missing"):
        effect = design.effect("y_gaps ~ log(x) + b", censoring="~ g")
        by_hand = design.effect("y_gaps ~ log(x_) + x_flag + b_", censoring="~ g_")
    pd.testing.assert_frame_equal(effect.summary_frame(), by_hand.summary_frame())
    assert all(f"in '{name}'" in " ".join(str(effect.summary()).split()) for name in "xbg")
    with pytest.raises(gv.InputError, match='missing="indicator"'):
        propensity("x1", data).weight().effect("y ~ x")


def test_a_learner_gets_gaps_only_if_it_takes_them(data):
    class Tree(DecisionTreeClassifier):
        def fit(self, x, y, sample_weight=None):
            seen.append(np.isnan(x).any(axis=0).tolist())
            return super().fit(x, y, sample_weight)

    seen = []
    gv.cross_fit("a ~ x + x1", data, Tree(max_depth=2), folds=2, **FILL).weight().effect("y")
    assert seen == [[True, False, False]] * 2
    filled = gv.cross_fit("a ~ x", data, LogisticRegression(), folds=2, **FILL)
    assert_allclose(filled.scores, gv.cross_fit("a ~ x_ + x_flag", data, LogisticRegression(), folds=2).scores)


@pytest.mark.parametrize("treatment", ["a", "drug", "y"])
def test_balance_is_among_the_rows_that_have_the_covariate(data, treatment):
    options = {"weights": data["sw"] * np.exp(data["x1"] / 3), "sampling_weights": "sw"}
    table = gv.balance(f"{treatment} ~ x + g + b + x1", data, **options, **FILL).table
    table = table.drop(columns=table.filter(like="whitened").columns)
    for name in ("x", "g", "b", "x1"):
        own = gv.balance(f"{treatment} ~ {name}", data.dropna(subset=name), **options).table
        assert_allclose(table.loc[own.index], own[table.columns], 1e-9)
    flags = gv.balance(f"{treatment} ~ x_flag + b_flag", data, **options).table
    assert_allclose(table.loc[["missing(x)", "b[missing]"]], flags[table.columns], 1e-9)


def test_balance_along_the_dose_is_among_those_rows_too():
    rng = np.random.default_rng(0)
    dose, noise = rng.normal(size=(2, 20_000))
    data = pd.DataFrame({"dose": dose, "z": dose + noise / 2}).assign(x=lambda d: d["z"].mask(rng.random(len(d)) < 0.5))
    along = gv.balance("dose ~ x + z", data, **FILL).by_dose
    assert_allclose(along["x"], along["z"], atol=0.06)
    assert along["x"].max() > 1


def test_balance_takes_later_terms_with_gaps_when_rows_were_dropped(data):
    design = propensity("x1", data).weight()
    report = design.balance(terms=["x", "g"])
    pd.testing.assert_frame_equal(report.table, gv.balance("a ~ x + g", data, weights=design.weights, **FILL).table)
    assert "among the rows that have it" in " ".join(str(report.summary()).split())
    part = data[data["male"] == 1]
    by = design.balance(terms=["x"], by="male").table.loc[1, "before"]
    assert_allclose(by, gv.balance("a ~ x", part, **FILL).table["before"])


def test_a_covariate_that_one_arm_never_has_is_nan_and_its_flag_is_not(data):
    report = gv.balance("a ~ x", data.assign(x=data["x"].mask(data["a"] == 1)), **FILL)
    assert np.isnan(report.table.loc["x", "after"]) and report.max_abs > 1 and not report.balanced
    assert report.plot().axes
