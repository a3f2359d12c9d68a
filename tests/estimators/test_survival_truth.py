"""Every kind of score, design and option, and one wrong model at a time, against a known risk."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpsvar as gv

N, HORIZON = 4000, 2
RNG = np.random.default_rng(1)
X, Z = RNG.normal(size=N), RNG.integers(2, size=N)
SCORE, OTHER = expit(-0.3 + 0.7 * X + 0.3 * Z), 0.1
OPTIONS = {"sampling_weights": "sw", "cluster": "site"}


def rate(t):
    return 0.25 * np.exp(-0.4 * t + 0.8 * X + 0.2 * Z)


def risk(t, target=1, time=HORIZON):
    total = rate(t) + OTHER
    return np.average(rate(t) / total * -np.expm1(-total * time), weights=target * (1 + Z))


def frame(t):
    """Those at high risk are treated more, and leave sooner."""
    ends = RNG.exponential(1 / np.array([0.25 * np.exp(0.6 * X + 0.2 * t), rate(t), np.full(N, OTHER)]))
    data = {"x": X, "z": Z, "t": t, "noise": RNG.normal(size=N), "time": ends.min(axis=0), "status": ends.argmin(0)}
    return pd.DataFrame(data | {"site": np.arange(N) % 150, "sw": 1.0 + Z, "score": SCORE})


BINARY, DOSE = frame(RNG.random(N) < SCORE), frame(0.5 * X + RNG.normal(size=N))
MODELS = {
    "logit": lambda: gv.PropensityModel.from_formula("t ~ x + z", BINARY, **OPTIONS).fit(),
    "wrong": lambda: gv.PropensityModel.from_formula("t ~ noise", BINARY, **OPTIONS).fit(),
    "learner": lambda: gv.cross_fit("t ~ x + z", BINARY, LogisticRegression(), folds=2, **OPTIONS),
    "given": lambda: gv.from_scores("t ~ x + z", BINARY, "score", **OPTIONS),
    "calibrated": lambda: model("given").calibrate(),
    "gps": lambda: gv.GPSModel.from_formula("t ~ x + z", DOSE, **OPTIONS).fit(),
    "learned gps": lambda: gv.cross_fit("t ~ x + z", DOSE, LinearRegression(), folds=2, **OPTIONS),
}


@functools.cache
def model(name):
    return MODELS[name]()


def errors(table, truths):
    """In standard errors, which must be small enough for that to say something."""
    assert ((table.ci_lower < table.estimate) & (table.estimate < table.ci_upper) & (table.std_err < 0.07)).all()
    return np.abs(table.estimate - truths) / table.std_err


def assert_near(table, target=1):
    treated, control = risk(1, target), risk(0, target)
    assert (errors(table[:3], [treated, control, treated - control]) < 3.5).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("logit", "weight", {}),
        ("logit", "weight", {"estimand": "ATT", "rebalance": True}),
        ("logit", "match", {"k": 2}),
        ("logit", "stratify", {"estimand": "ATT", "strata": 20}),
        ("learner", "weight", {"estimand": "ATO", "cap": 0.999}),
        ("given", "match", {"estimand": "ATC", "caliper": 2}),
        ("calibrated", "weight", {"estimand": "ATC"}),
    ],
)
def test_scores_and_designs(name, method, options):
    design = getattr(model(name), method)(**options)
    target = {"ATE": 1, "ATT": BINARY.t, "ATC": ~BINARY.t, "ATO": SCORE * (1 - SCORE)}[options.get("estimand", "ATE")]
    for terms, censoring in [("", None), (" ~ x + z", None), (" ~ 1", "x")]:
        result = design.survival(f"Surv(time, status){terms}", [1, HORIZON], cause=1, censoring=censoring)
        assert_near(result.summary_frame().loc[HORIZON], target)
    summary = result.summary()
    assert "nan" not in str(summary).split() and "<table" in summary.as_html() and "tabular" in summary.as_latex()
    assert result.hazard_ratio().ci_upper < 1 and result.test_equal().pvalue < 0.05


@pytest.mark.parametrize(
    ("name", "terms", "censoring", "right"),
    [
        ("wrong", "x + z", "x", True),
        ("logit", "noise", "x", True),
        ("logit", "x + z", "1", True),
        ("wrong", "noise", "x", False),
    ],
)
def test_one_wrong_model_does_no_harm_and_two_do(name, terms, censoring, right):
    effect = model(name).weight().effect(f"Surv(time, status) ~ {terms}", horizon=HORIZON, cause=1, censoring=censoring)
    assert (errors(effect.summary_frame()[:2], [risk(1), risk(0)]).max() < 3) == right


@pytest.mark.parametrize(
    "options",
    [
        {"learner": LogisticRegression(), "folds": 2},
        {"learner": LinearRegression(), "folds": 2},
        {"censoring": "~ . - score"},
        {"small_sample": False},
    ],
)
def test_options(options):
    result = model("logit").weight().survival("Surv(time, status) ~ x + z", HORIZON, cause=1, **options)
    assert_near(pickle.loads(pickle.dumps(result)).summary_frame().loc[HORIZON])


def test_subgroups_and_time_lost():
    result = model("logit").weight().survival("Surv(time, status)", HORIZON, cause=1, by="z")
    lost, middles = result.restricted_mean(HORIZON), (np.arange(100) + 0.5) * HORIZON / 100
    assert lost.columns.name == "time lost to status = 1, up to 2"
    for z in (0, 1):
        assert_near(result.summary_frame().loc[z, HORIZON], z == Z)
        areas = [HORIZON * np.mean([risk(t, z == Z, time) for time in middles]) for t in (1, 0)]
        assert (errors(lost.loc[z][:2], areas) < 3.5).all()


@pytest.mark.parametrize(
    ("name", "method", "terms"),
    [
        ("gps", "weight", ""),
        ("gps", "weight", " ~ noise"),
        ("gps", "weight", " ~ 1"),
        ("gps", "match", " ~ x + z"),
        ("learned gps", "weight", ""),
    ],
)
def test_doses(name, method, terms):
    design, doses = getattr(model(name), method)(), [-1, 0, 1]
    curve = design.dose_response(f"Surv(time, status){terms}", doses=doses, horizon=HORIZON, cause=1, censoring="x")
    assert (errors(curve.summary_frame(), [risk(dose) for dose in doses]) < 3.5).all()


def test_crossing_hazards_are_found_by_the_test_and_named_in_the_summary():
    treated = BINARY.t.to_numpy()
    event = np.random.default_rng(2).weibull(np.where(treated, 2, 0.7))
    data = BINARY.assign(time=np.minimum(event, 1.5), died=event < 1.5)
    result = gv.PropensityModel.from_formula("t ~ x", data).fit().weight().survival("Surv(time, died)", [0.3, 1, 1.4])
    times = np.array([0.3, 1, 1.4])
    gaps = result.summary_frame().xs("difference", level=1)
    assert (errors(gaps, np.exp(-(times**0.7)) - np.exp(-(times**2))) < 3.5).all()
    assert result.test_equal().pvalue < 1e-6
    assert any("not proportional: their ratio rises" in note for note in result.summary().notes)


def staggered(seed):
    """Most enter early, and all are followed to one date. So the year of entry all but sets the time of censoring."""
    rng = np.random.default_rng(seed)
    year, x = np.minimum(rng.geometric(0.4, N) - 1, 8), rng.normal(size=N)
    event, end = rng.exponential(40 * np.exp(-x)), 14.3 - year - rng.uniform(0, 1, N)
    end = np.where(rng.random(N) < 0.05, end * rng.random(N), end)
    columns = {"t": rng.random(N) < 0.3, "time": np.minimum(event, end), "died": event < end}
    return pd.DataFrame(columns | {"year": year, "x": x})


def assert_staggered_risks(data, horizon):
    design = gv.PropensityModel.from_formula("t ~ x + year", data).fit().weight()
    arms = design.effect("Surv(time, died)", horizon=horizon).summary_frame()[:2]
    assert (errors(arms, np.mean(-np.expm1(-horizon / 40 * np.exp(data.x)))) < 3.5).all()
    assert (arms.ci_upper - arms.ci_lower < 1.5 * 2 * 1.96 * arms.std_err).all()


@pytest.mark.parametrize("seed", [1, 2, 6])
def test_staggered_entry(seed):
    assert_staggered_risks(staggered(seed), 11)


def test_one_row_that_outstays_its_cohort_does_not_take_the_interval_over():
    data = staggered(0)
    data.loc[data.year.idxmax(), ["time", "died"]] = 12, False
    assert_staggered_risks(data, 11)
