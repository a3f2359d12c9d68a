"""Data as people have it gives the same result as the clean frame."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpsvar as gv
from tests.analyses import TERMS, analyse, assert_same, estimate, fit, numbers

YES_NO = {1: "Yes", 0: "no"}

FRAMES = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "polars": pl.from_pandas,
    "dict": lambda d: d.to_dict("list"),
    "int8": lambda d: d.astype({"male": "int8", "a": "int8"}),
    "categorical": lambda d: d.astype({"region": "category", "male": "category", "a": "category"}),
    "unused levels": lambda d: d.assign(region=pd.Categorical(d.region, ["moon", "west", "north", "east"])),
    "boolean": lambda d: d.astype({"male": bool, "a": bool}),
    "text": lambda d: d.assign(male=d.male.map({1: "man", 0: "woman"})),
    "yes and no": lambda d: d.assign(a=d.a.map(YES_NO).mask(d.x1 > 0, d.a.map(YES_NO).str.upper())),
    "true and false": lambda d: d.assign(a=d.a.map({1: "TRUE", 0: "false"})),
    "shuffled": lambda d: d.sample(frac=1, random_state=1),
    "repeated index": lambda d: d.set_index("site", drop=False),
    "text index": lambda d: d.set_axis([f"p{i}" for i in d.id]),
    "two-level index": lambda d: d.set_index(["site", "id"]),
    "taken names": lambda d: d.assign(weights=-1, score="x", C=np.nan, log=0, gps=None, Q=1, I=2),
    "other units": lambda d: d.assign(x1=d.x1 * 1e7, x2=d.x2 / 1e7),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", FRAMES.values(), ids=FRAMES)
def test_frame(sample, kind, change):
    assert_same(analyse(kind, change(sample)), analyse(kind, sample))


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("x1 + I(x1^2)", "x1 + I(x1**2)"),
        ("x1 + I(2*x1^2 + 1)", "x1 + I(x1**2)"),
        ("(x1 + x2)^2", "x1 * x2"),
        ("log(x3) + factor(site % 5) + as.factor(male)", "np.log(x3) + C(site % 5) + male"),
        ("sqrt(x3) + exp(x1)", "I(x3**0.5) + np.exp(x1)"),
        ("`body mass` + pm2.5 + âge + class", "x1 + x2 + x3 + male"),
        ('Q("body mass") + Q("pm2.5")', "x1 + x2"),
        ("x1 + \n x2", "x1 + x2"),
        ("I((x1 > 0) + (x2 > 0))", "I(1.0 * (x1 > 0) + 1.0 * (x2 > 0))"),
        ("log(log) + C(C)", "log(x3) + male"),
    ],
)
def test_spelling(sample, kind, written, plain):
    names = {"body mass": "x1", "pm2.5": "x2", "âge": "x3", "class": "male", "log": "x3", "C": "male"}
    odd = sample.assign(**{name: sample[column] for name, column in names.items()})
    assert_same(analyse(kind, odd, written), analyse(kind, sample, plain))


def test_dot_leaves_out_the_treatment_clusters_and_weights(sample, kind):
    data = sample[["id", "x1", "region", "site", "sw", "y", "a" if kind == "binary" else "dose"]]
    options = {"cluster": "site", "sampling_weights": "sw"}
    assert_same(analyse(kind, data, ". - y - id", **options), analyse(kind, data, "x1 + region", **options))


def test_dot_over_many_columns():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(700, 501))).add_prefix("v")
    assert len(gv.GPSModel.from_formula("v0 ~ .", data, variance="~ 1").fit().beta) == 501


def test_callers_own_function_and_constant(sample, kind):
    C, power = 5.0, 3  # noqa: F841  A variable named C must not hide the function.

    def bend(x):
        return np.abs(x) ** 1.5

    model = gv.PropensityModel if kind == "binary" else gv.GPSModel
    name = "a" if kind == "binary" else "dose"
    own = model.from_formula(f"{name} ~ bend(x1) + I(x2**power) + C(male)", sample).fit()
    plain = fit(kind, sample, "I(abs(x1)**1.5) + I(x2**3) + C(male)")
    assert_same(pickle.loads(pickle.dumps(own)).predict(sample[:9]), plain.predict(sample[:9]))


def test_small_integers_do_not_overflow(sample, kind):
    cents = sample.assign(income=(sample.x3 * 5e6).round())
    terms = "x1 + income + I(income**2)"
    in_units = cents.assign(income=cents.income / 5e6)
    assert_same(analyse(kind, cents.astype({"income": "int32"}), terms), analyse(kind, in_units, terms))


def test_float32(sample, kind):
    small = sample.astype(dict.fromkeys(["x1", "x2", "x3", "dose", "y"], "float32"))
    assert_same(analyse(kind, small), analyse(kind, small.astype(dict.fromkeys(["x1", "x3", "dose", "y"], float))))


@pytest.mark.parametrize(("factor", "shift"), [(1e6, 0), (1, 1e6), (1e-6, 0)])
@pytest.mark.parametrize("design", ["weight", "match"])
def test_units_of_the_dose(sample, factor, shift, design):
    def curve(factor, shift):
        made = getattr(fit("dose", sample.assign(dose=sample.dose * factor + shift)), design)()
        return numbers(made.dose_response("y"))

    assert_same(curve(factor, shift), curve(1, 0))


def test_transformed_left_sides_are_labelled(sample):
    data = sample.assign(pm25=np.exp(sample.dose), cost=np.exp(sample.y))
    curve = estimate(fit("dose", data, treatment="log(pm25)").weight(), "log(cost)")
    assert_same(numbers(curve), numbers(estimate(fit("dose", sample).weight())))
    assert curve.summary_frame().index.name == "log(pm25)"
    assert "log(cost)" in str(curve.summary())


@pytest.mark.parametrize("outcome", ["weight gain", "`weight gain`", 'Q("weight gain")'])
def test_outcome_with_a_space(sample, kind, outcome):
    design = fit(kind, sample.assign(**{"weight gain": sample.y})).weight()
    assert_same(numbers(estimate(design, outcome)), numbers(estimate(design)))


@pytest.mark.parametrize("values", [{1: True, 0: False}, YES_NO, {1: "True", 0: "FALSE"}])
def test_binary_outcome(sample, kind, values):
    recoded = sample.assign(event=sample.event.map(values))
    assert_same(analyse(kind, recoded, outcome="event"), analyse(kind, sample, outcome="event"))


@pytest.mark.parametrize("extra", ["one", "twice", "country", "I(x1 + x2)"])
def test_redundant_covariate_is_left_out_by_name(sample, kind, extra):
    data = sample.assign(one=0.1, twice=2 * sample.x1, country="here")
    with pytest.warns(gv.GpsvarWarning, match=extra[:2].replace("(", r"\(")):
        result = analyse(kind, data, f"{TERMS} + {extra}")
    assert_same(result, analyse(kind, sample))


def test_series_are_aligned_on_the_index(sample):
    shuffled = sample.sample(frac=1, random_state=0)
    by_name = gv.from_scores(f"a ~ {TERMS}", sample, "risk", sampling_weights="sw").weight()
    by_series = gv.from_scores(f"a ~ {TERMS}", sample, shuffled.risk, sampling_weights=shuffled.sw).weight()
    assert_same(by_series.weights, by_name.weights)


def test_tied_scores_match_alike_in_any_order(sample):
    def weights(data, **options):
        return fit("binary", data, "male + region").match(**options).weights.sort_index()

    for options in ({}, {"estimand": "ATT", "replace": False}, {"k": 3}):
        assert_same(weights(sample.sample(frac=1, random_state=2), **options), weights(sample, **options))


@pytest.mark.parametrize(
    "terms", ["bs(x1, df=5) + center(x2)", "ns(x1, 3) + poly(x2, 2) + scale(x3)", "C(site) * male"]
)
def test_pickled_results_predict_the_same(sample, kind, terms):
    data = sample.assign(site=sample.site % 3, x2=sample.x2.mask(sample.x1 > 1), male=sample.male.mask(sample.x1 > 1))
    with pytest.warns(gv.GpsvarWarning, match="missing"):
        results = fit(kind, data, terms)
    new = data.dropna().iloc[10:20]
    loaded = pickle.loads(pickle.dumps(results))
    assert_same(loaded.predict(new), results.fittedvalues[new.index])
    for made in (loaded.weight(), loaded.match()):
        assert_same(
            numbers(pickle.loads(pickle.dumps(estimate(made)))), numbers(estimate(pickle.loads(pickle.dumps(made))))
        )


def test_the_callers_frame_is_neither_changed_nor_watched(sample, kind):
    before = sample.copy()
    design = fit(kind, sample, cluster="site", sampling_weights="sw").match()
    first = numbers(estimate(design, by="male"))
    frame, weights = design.to_frame(), design.weights
    frame.loc[:, "y"], weights.iloc[:] = 0.0, 0.0
    pd.testing.assert_frame_equal(sample, before)
    sample.loc[:, ["y", "x1", "sw"]] = 1.0
    assert_same(numbers(estimate(design, by="male")), first)


def test_added_columns_overwrite_none(sample, kind):
    frame = fit(kind, sample.assign(weights="mine", score="mine", gps="mine")).weight().to_frame()
    assert (frame[["weights", "score", "gps"]] == "mine").all(axis=None)
    assert (frame["weights_"] > 0).all()


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float[pyarrow]"])
def test_float32_decimals_compare_as_typed(sample, kind, dtype):
    data, terms = sample.assign(x2=sample.x2.round(1)), "x1 + I(x2 > 0.3) + I(x2 == -0.7)"
    assert_same(analyse(kind, data.astype({"x2": dtype}), terms), analyse(kind, data, terms))


def test_arithmetic_on_dates_and_text(sample, kind):
    start = pd.Timestamp("2020-01-01")
    data = sample.assign(
        start=start, end=start + pd.to_timedelta(sample.site, "D"), sex=sample.male.map({0: "f", 1: "m"})
    )
    wanted = analyse(kind, data.assign(cell=data.sex + data.region), "I(site) + cell")
    assert_same(analyse(kind, data, "I((end - start).dt.days) + C(sex + region)"), wanted)
