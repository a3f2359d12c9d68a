"""Every treatment model, through every design, for every outcome and option: what works, and what is refused."""

import functools

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpsvar as gv
from gpsvar.studies.periods import simulate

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


# A small table for each kind of treatment, with every kind of outcome.


@functools.cache
def small(kind):
    n, rng = 360, np.random.default_rng(2)
    x, z, time = rng.normal(size=n), rng.integers(2, size=n), rng.uniform(0.5, 2, n)
    latent = 0.4 * x + rng.logistic(size=n)
    t = {"binary": 1 * (latent > 0), "arms": np.digitize(latent, [-0.7, 0.7]), "dose": 0.3 * x + rng.normal(size=n)}[
        kind
    ]
    risk, death, loss = expit(0.3 * t + 0.4 * x - 0.5), rng.exponential(np.exp(-0.3 * x)), rng.uniform(0.5, 4, n)
    y, status = rng.normal(5 + t + x), (death < loss) * rng.choice([1, 1, 2], n)
    return pd.DataFrame(
        {"x": x, "z": z, "t": t, "time": time, "sw": 1.0 + z, "site": np.arange(n) % 30, "stratum": np.arange(n) % 3}
        | {"y": y, "event": rng.random(n) < risk, "count": rng.poisson(time * risk), "hits": rng.binomial(5, risk)}
        | {"tries": 5, "years": np.minimum(death, loss), "status": status, "died": status > 0}
        | {"gaps": np.where(rng.random(n) < expit(1.5 + x / 2), y, np.nan), "patchy": np.where(time > 0.7, x, np.nan)}
    )


def given(formula, data, **options):
    chances = expit(0.4 * data.x.to_numpy()[:, None] - [-0.7, 0.7])
    scores = -np.diff(chances, prepend=1, append=0) if data.t.max() == 2 else chances.mean(axis=1)
    return gv.from_scores(formula, data, scores, **options)


def fitted(model, **settings):
    return lambda *args, **options: model.from_formula(*args, **settings, **options).fit()


def calibrated(method):
    return lambda *args, **options: given(*args, **options).calibrate(method)


OF_ARMS = {
    "learner": functools.partial(gv.cross_fit, learner=LogisticRegression(), folds=2),
    "given": given,
    "calibrated": calibrated("logit"),
    "isotonic": calibrated("isotonic"),
}
MODELS = {
    "binary": {"model": fitted(gv.PropensityModel), **OF_ARMS},
    "arms": {"model": fitted(gv.MultinomialModel), **OF_ARMS},
    "dose": {
        "model": fitted(gv.GPSModel, variance="~ z"),
        "learner": functools.partial(gv.cross_fit, learner=LinearRegression(), folds=2),
    },
}
SAMPLINGS = {
    "plain": ("t ~ x + z", {}),
    "survey with gaps": ("t ~ patchy + z", {**OPTIONS, "survey_strata": "stratum", "missing": "indicator"}),
}
DESIGNS = {
    "weights": lambda scores: scores.weight(),
    "matching": lambda scores: scores.match(),
    "exact matching": lambda scores: scores.match(exact="z"),
    "Mahalanobis matching": lambda scores: scores.match(distance="mahalanobis"),
    "strata": lambda scores: scores.stratify(),
}
OFFERED = {"binary": list(DESIGNS), "arms": ["weights"], "dose": ["weights", "matching", "exact matching"]}
OUTCOMES = [
    ("y", {}),
    ("y ~ x", {"small_sample": False}),
    ("y", {"learner": LinearRegression(), "folds": 2}),
    ("event ~ 1", {}),
    ("count ~ x", {"person_time": "time"}),
    ("hits ~ x", {"trials": "tries"}),
    ("gaps ~ x", {}),
    ("gaps ~ 1", {"censoring": "~ x"}),
    ("Surv(years, died) ~ 1", {"horizon": 1}),
    ("Surv(years, status) ~ x", {"horizon": 1, "cause": 1, "censoring": "~ x"}),
]
EVERY_MODEL = [(kind, name) for kind, models in MODELS.items() for name in models]
EVERY_DESIGN = [(kind, design) for kind, designs in OFFERED.items() for design in designs]
expects_gaps = pytest.mark.filterwarnings("ignore:The outcome 'gaps' is missing", "ignore:.*'patchy'")


@functools.cache
def designed(kind, name="model", design="weights", sampling="plain"):
    formula, options = SAMPLINGS[sampling]
    return DESIGNS[design](MODELS[kind][name](formula, small(kind), **options))


def answers(design, outcome, **options):
    """The result of each question that the design takes."""
    if hasattr(design, "effect"):
        yield design.effect(outcome, **options)
        if options.pop("horizon", None):
            yield design.survival(outcome, times=[0.5, 1], **options)
    else:
        yield design.dose_response(outcome, doses=[-0.5, 0, 0.5], **options)
        yield design.trend(outcome, **options)
        yield design.policy(outcome, shift=-0.2, **options)


def assert_answers(design, outcomes):
    for outcome, options in outcomes:
        for result in answers(design, outcome, **options):
            table = result.summary_frame()
            assert list(table.columns[:4]) == COLUMNS
            assert np.isfinite(table[COLUMNS]).all(axis=None), outcome
            assert ((table.ci_lower < table.estimate) & (table.estimate < table.ci_upper)).all(), outcome


@pytest.mark.slow
@expects_gaps
@pytest.mark.parametrize(("kind", "name"), EVERY_MODEL)
def test_after_weights_every_outcome_works_with_every_model(kind, name):
    assert_answers(designed(kind, name), OUTCOMES)


@pytest.mark.slow
@expects_gaps
@pytest.mark.parametrize(("kind", "design"), EVERY_DESIGN)
def test_every_outcome_works_after_every_design_of_a_survey_with_gaps(kind, design):
    assert_answers(designed(kind, "model", design, "survey with gaps"), OUTCOMES)


@expects_gaps
@pytest.mark.parametrize(("kind", "name"), EVERY_MODEL)
def test_every_model_takes_a_survey_with_gaps_through_every_design(kind, name):
    for design in OFFERED[kind]:
        made = designed(kind, name, design, "survey with gaps")
        assert len(made.weights) == len(small(kind))
        assert_answers(made, [("gaps", {})])


@pytest.mark.parametrize("name", MODELS["arms"])
@pytest.mark.parametrize("design", list(DESIGNS)[1:])
def test_several_arms_refuse_matching_and_strata(name, design):
    with pytest.raises(gv.InputError, match="needs two arms and their one score.*Use weight"):
        designed("arms", name, design)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "design"), EVERY_DESIGN)
def test_every_result_has_a_summary_a_plot_and_subgroups(kind, design):
    for result in answers(designed(kind, "model", design), "Surv(years, died)", horizon=1, by="z"):
        assert list(result.summary_frame().index.unique("z")) == [0, 1]
        assert_reports(result)
        assert design != "weights" or isinstance(result.plot(), Figure)


# Long data: strategies for arms.


@functools.cache
def long(kind):
    data, rng = simulate("routine", n=500).query("period < 3"), np.random.default_rng(3)
    n, person = len(data), data["id"]
    t = data["a"] if kind == "binary" else data["a"] * rng.choice([1, 2], 500)[person]
    return data.assign(
        t=t,
        x=data["l1"],
        z=data["w2"],
        sw=1 + data["w2"],
        site=person % 30,
        stratum=person % 3,
        y=rng.normal(5 + t + data["l1"]),
        count=rng.poisson(1 + t),
        status=data["event"] * rng.choice([1, 1, 2], n),
        patchy=data["l1"].where(rng.random(n) < 0.9),
    )


LONG_OUTCOMES = [
    ("y", {}),
    ("y ~ x", {"horizon": 1, "small_sample": False}),
    ("y", {"learner": LinearRegression(), "folds": 2}),
    ("count ~ 1", {"family": "poisson"}),
    ("Surv(period, event)", {"horizon": 2}),
    ("Surv(period, event) ~ 1", {"horizon": 2}),
    ("Surv(period, status) ~ x", {"horizon": 2, "cause": 1, "censoring": "~ x"}),
]


@functools.cache
def long_model(kind, name="model", sampling="plain"):
    formula, options = SAMPLINGS[sampling]
    return MODELS[kind][name](f"{formula} + lag(t)", long(kind), id="id", period="period", **options)


def strategy_answers(design, outcome, **options):
    yield design.effect(outcome, **options)
    if outcome.startswith("Surv"):
        yield design.survival(outcome, times=[1, options.pop("horizon")], **options)


def assert_strategy_answers(design, outcomes):
    for outcome, options in outcomes:
        for result in strategy_answers(design, outcome, **options):
            table = result.summary_frame()
            assert list(table.columns[:4]) == COLUMNS
            assert ((table.ci_lower < table.estimate) & (table.estimate < table.ci_upper)).all(), outcome
            assert "people" in result.methods()


@expects_gaps
@pytest.mark.parametrize(("kind", "sampling"), [("binary", "survey with gaps"), ("arms", "plain")])
def test_every_outcome_works_under_strategies(kind, sampling):
    assert_strategy_answers(long_model(kind, "model", sampling).weight(), LONG_OUTCOMES)


@pytest.mark.slow
@expects_gaps
@pytest.mark.parametrize("name", OF_ARMS)
@pytest.mark.parametrize("kind", ["binary", "arms"])
def test_strategies_work_with_every_model(kind, name):
    assert_strategy_answers(long_model(kind, name, "survey with gaps").weight(), LONG_OUTCOMES[-2:])


@pytest.mark.slow
def test_every_result_of_strategies_has_a_summary_a_plot_and_subgroups():
    for result in strategy_answers(long_model("binary").weight(), "Surv(period, event)", horizon=2, by="z"):
        assert list(result.summary_frame().index.unique("z")) == [0, 1]
        assert_reports(result)
        assert isinstance(result.plot(), Figure)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda fit: fit.match(), "does not apply to long data"),
        (lambda fit: fit.stratify(), "does not apply to long data"),
        (lambda fit: fit.weight(estimand="ATT"), "estimand= is for a treatment at one time"),
        (lambda fit: fit.weight(score_range=np.array([0.1, 0.9])), "score_range= is for a treatment at one time"),
        (lambda fit: fit.weight().dose_response("y"), "sets a dose at one time"),
        (lambda fit: fit.weight().trend("y"), "slope in a dose at one time"),
        (lambda fit: fit.weight().effect("y ~ 1").sensitivity(), "does not hold over several periods"),
        (lambda fit: fit.weight().effect("y ~ x").outcome_model, "fitted anew in each period"),
        (lambda fit: fit.weight().survival("Surv(period, event) ~ 1").hazard_ratio(), "use design.msm"),
        (lambda fit: fit.weight().survival("y"), "survival takes an event"),
        (lambda fit: model("logit").weight(strategies={"on": 1, "off": 0}), "Give the treatment model id="),
    ],
)
def test_long_data_refuse_what_is_for_one_time(call, reason):
    with pytest.raises(gv.InputError, match=reason):
        call(long_model("binary"))
