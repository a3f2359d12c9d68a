"""Every kind of score, through every design, for every family of outcome, against a known truth."""

import functools

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpsvar as gv

N = 3000
RNG = np.random.default_rng(1)
X, Z, TIME = RNG.normal(size=N), RNG.integers(2, size=N), RNG.uniform(0.5, 2, N)
SCORE = expit(-0.4 + 0.6 * X + 0.4 * Z)
MEANS = {
    "gaussian": lambda t: t + X + Z,
    "binomial": lambda t: expit(-0.5 + 0.4 * t + 0.5 * X),
    "poisson": lambda t: np.exp(0.3 * t + 0.3 * X),
}
OPTIONS = {"sampling_weights": "sw", "cluster": "site"}
COLUMNS = ["estimate", "std_err", "ci_lower", "ci_upper"]


def frame(t):
    data = {"x": X, "z": Z, "t": t, "time": TIME, "site": np.arange(N) % 150, "sw": 1.0 + Z, "score": SCORE**1.1}
    data["gaussian"] = RNG.normal(MEANS["gaussian"](t))
    data["binomial"] = RNG.random(N) < MEANS["binomial"](t)
    data["poisson"] = RNG.poisson(TIME * MEANS["poisson"](t))
    return pd.DataFrame(data)


BINARY, DOSE = frame(RNG.random(N) < SCORE), frame(0.3 * X + np.exp(0.1 * Z) * RNG.normal(size=N))
SCORES = {
    "logit": lambda: gv.PropensityModel.from_formula("t ~ x + z", BINARY, **OPTIONS).fit(),
    "probit": lambda: gv.PropensityModel.from_formula("t ~ x + z", BINARY, link="probit", **OPTIONS).fit(),
    "learner": lambda: gv.cross_fit("t ~ x + z", BINARY, LogisticRegression(), **OPTIONS),
    "given": lambda: gv.from_scores("t ~ x + z", BINARY, "score", **OPTIONS),
    "calibrated": lambda: model("given").calibrate(),
    "platt": lambda: model("logit").calibrate("platt"),
    "isotonic": lambda: model("learner").calibrate("isotonic"),
}
GPS = {
    "gps": lambda: gv.GPSModel.from_formula("t ~ x + z", DOSE, variance="~ z", **OPTIONS).fit(),
    "learned gps": lambda: gv.cross_fit("t ~ x + z", DOSE, LinearRegression(), **OPTIONS),
}


@functools.cache
def model(name):
    return (SCORES | GPS)[name]()


def truth(family, t, target=1):
    return np.average(MEANS[family](t), weights=target * (1 + Z) * (TIME if family == "poisson" else 1))


def results(estimator):
    for family in MEANS:
        for outcome in (family, f"{family} ~ 1", f"{family} ~ x"):
            yield family, estimator(outcome, person_time="time" if family == "poisson" else None)


def assert_reports(thing):
    assert len(repr(thing)) < 140
    assert "<table" in thing._repr_html_()
    assert r"\begin{tabular}" in thing.summary().as_latex()
    assert "nan" not in str(thing.summary()).split()


def assert_near(table, truths):
    assert list(table.columns[:4]) == COLUMNS
    assert ((table.ci_lower < table.estimate) & (table.estimate < table.ci_upper)).all()
    assert (np.abs(table.estimate - truths) < 4 * table.std_err).all()


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("weight", {}),
        ("weight", {"estimand": "ATT", "rebalance": True, "stabilize": True}),
        ("weight", {"estimand": "ATO", "cap": 0.999}),
        ("match", {"k": 2}),
        ("match", {"estimand": "ATC", "distance": "score", "caliper": 2}),
        ("stratify", {"estimand": "ATT", "strata": 20}),
    ],
)
def test_binary(name, method, options):
    design = getattr(model(name), method)(**options)
    assert design.weights.index.equals(BINARY.index)
    assert len(design.to_frame()) == design.balance().counts.used.sum() == (design.weights > 0).sum()
    target = {"ATE": 1, "ATT": BINARY.t, "ATC": ~BINARY.t, "ATO": SCORE * (1 - SCORE)}[options.get("estimand", "ATE")]
    for family, effect in results(design.effect):
        treated, control = truth(family, 1, target), truth(family, 0, target)
        table = effect.summary_frame()
        assert (
            list(table.index[3:]) == {"gaussian": [], "binomial": ["ratio", "odds_ratio"], "poisson": ["ratio"]}[family]
        )
        assert_near(table[:3], [treated, control, treated - control])
    for thing in (design, design.balance(), effect):
        assert_reports(thing)


@pytest.mark.parametrize("name", GPS)
@pytest.mark.parametrize("method", [None, "standard", "variance_metric", "variance_caliper"])
def test_dose(name, method):
    design = model(name).match(method=method, dose_caliper=0.2) if method else model(name).weight()
    for family, curve in results(functools.partial(design.dose_response, doses=[-1, 0, 1])):
        table = curve.summary_frame()
        assert list(table.columns[4:]) == ["band_lower", "band_upper", "ess", "unreachable"]
        assert_near(table, [truth(family, dose) for dose in table.index])
    for thing in (design, design.balance(), curve, curve.test_flat()):
        assert_reports(thing)


@pytest.mark.parametrize("name", SCORES)
def test_scores_share_one_interface(name):
    scores = model(name)
    assert scores.scores.index.equals(BINARY.index)
    assert scores.calibrate().check_calibration().slope == pytest.approx(1)
    assert isinstance(scores.plot_overlap(), Figure)
    assert isinstance(scores.check_calibration().plot(), Figure)
    assert_reports(scores)
    assert_reports(scores.check_calibration())
