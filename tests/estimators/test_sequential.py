"""The sequential estimator, against the g-formula by brute force and against numerical derivatives."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpsvar as gv
from gpsvar.data.outcome import OutcomeOptions
from gpsvar.data.periods import read_period_outcome, read_strategies
from gpsvar.estimators.sequential import StrategyMeans, _bounded
from gpsvar.stages import StrategyWeighting
from gpsvar.studies.periods import simulate

TERMS = "lag(a) + w1 + l1 + l2"
STRATEGIES = {"always": 1, "grace": "(a == 1) | (lag(a) == 1) | (period >= 2)"}


def weigh(data, terms=TERMS, strategies=STRATEGIES, **options):
    fit = gv.PropensityModel.from_formula(f"a ~ {terms}", data, id="id", period="period", **options).fit()._usable
    return StrategyWeighting.of(fit, list(read_strategies(fit.sample, strategies).values()))


def means(design, outcome, horizons, time_lost=False, **options):
    options = {
        "cause": None,
        "censoring": None,
        "learner": None,
        "folds": 2,
        "seed": 0,
        "small_sample": False,
    } | options
    read = read_period_outcome(design.sample, outcome, OutcomeOptions(horizon=max(horizons), **options))
    return StrategyMeans(design, read).at(horizons, time_lost=time_lost).means


def numerical_influence(estimates, people, step=1e-3):
    return np.array([(estimates(i, step) - estimates(i, -step)) / (2 * step) for i in people])


@pytest.fixture(scope="module")
def cohort():
    data = simulate("competing", n=1500).query("period < 4")
    return data.assign(y=data["l1"] + data["a"] * data["w1"] + np.sin(np.arange(len(data))))


@pytest.mark.filterwarnings("ignore:Left out")
def test_saturated_models_give_the_g_formula():
    rng, n = np.random.default_rng(0), 4000
    l0 = rng.integers(2, size=n)
    a0 = 1 * (rng.random(n) < 0.3 + 0.4 * l0)
    l1 = 1 * (rng.random(n) < 0.3 + 0.3 * l0 - 0.2 * a0)
    a1 = 1 * (rng.random(n) < 0.2 + 0.3 * l1 + 0.3 * a0)
    wide = pd.DataFrame({"l0": l0, "a0": a0, "l1": l1, "a1": a1, "y": l0 * a1 + 2 * l1 - a0 + rng.normal(size=n)})
    first = pd.DataFrame({"id": wide.index, "period": 0, "l": l0, "a": a0, "y": np.nan})
    data = pd.concat([first, first.assign(period=1, l=l1, a=a1, y=wide["y"])])

    cell_means, cell_rows = wide.groupby(["l0", "a0", "l1", "a1"])["y"].mean(), wide.groupby(["l0", "a0", "l1"]).size()
    expected = [
        sum(
            np.mean(l0 == u) * cell_rows[u, a, v] / cell_rows[u, a].sum() * cell_means[u, a, v, a]
            for u, v in product((0, 1), repeat=2)
        )
        for a in (1, 0)
    ]
    wrong_weights = weigh(data, "lag(a) + l", None)
    assert_allclose(means(wrong_weights, "y ~ a * l * lag(a) * lag(l)", [1]).values, expected, atol=0.01)
    saturated = weigh(data, "C(period) * l * lag(a) * lag(l)", None)
    assert_allclose(means(saturated, "y ~ 1", [1]).values, expected, rtol=1e-6)
    assert_allclose(means(saturated, "y ~ l", [1]).values, expected, rtol=1e-6)  # the weights mend a wrong model


@pytest.mark.parametrize("outcome", ["Surv(period, event)", "y"])
def test_the_weights_alone_carry_every_model_in_their_influence(cohort, outcome):
    options = {"censoring": "l1", "cause": 1} if outcome != "y" else {"censoring": "l1"}
    horizons = [3] if outcome == "y" else [1, 3]

    def fitted(person=0, step=0.0):
        data = cohort.assign(w=np.exp(step * (cohort["id"] == person)))
        return means(weigh(data, sampling_weights="w"), f"{outcome} ~ 1", horizons, **options)

    people = np.arange(6)
    slopes = numerical_influence(lambda *move: fitted(*move).values, people)
    assert_allclose(fitted().influence[:][people], slopes, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize(
    ("outcome", "time_lost"), [("Surv(period, event)", False), ("Surv(period, event)", True), ("y", False)]
)
def test_the_influence_carries_every_regression(cohort, outcome, time_lost):
    """The weights are held fixed, and so are their bound and the weak priors, which leave a gap of a few percent."""
    design, options = weigh(cohort), {"censoring": "1"} | ({} if outcome == "y" else {"cause": 1})

    def fitted(person=0, step=0.0):
        sample = design.sample
        moved = replace(design, sample=replace(sample, weights=np.exp(step * (sample.panel.person == person))))
        return means(moved, f"{outcome} ~ {TERMS} + a:l1", [3], time_lost, **options)

    people = np.arange(8)
    slopes, influence = numerical_influence(lambda *move: fitted(*move).values, people), fitted().influence[:][people]
    assert np.linalg.norm(influence - slopes) < 0.03 * np.linalg.norm(slopes)


def test_the_time_lost_is_the_mean_of_the_risks(cohort):
    design = weigh(cohort)
    for terms, tolerance in (("1", 1e-12), (TERMS, 2e-3)):
        outcome = f"Surv(period, event) ~ {terms}"
        risks = means(design, outcome, [0, 1, 2, 3], cause=1).values.reshape(4, -1)
        assert_allclose(means(design, outcome, [3], True, cause=1).values, risks.mean(axis=0), atol=tolerance)


def test_the_default_does_not_depend_on_the_order_or_the_units_of_the_rows(cohort):
    changed = cohort.assign(l1=100 - 7 * cohort["l1"]).sample(frac=1, random_state=0)
    first, second = (means(weigh(data), "Surv(period, event)", [1, 3], cause=1) for data in (cohort, changed))
    assert_allclose(first.values, second.values, rtol=1e-4)


def test_a_bound_is_a_share_of_the_bounded_total():
    weights = _bounded(np.r_[np.ones(500), 1000, 4000, np.zeros(20)])
    share = np.log(1004) / (5 * np.sqrt(1004))
    assert_allclose(weights[500:502] / weights.sum(), share)
    assert np.ptp(weights[:500]) == 0
    assert weights.sum() == pytest.approx(weights.sum() ** 2 / (weights @ weights))
