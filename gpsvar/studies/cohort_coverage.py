"""The coverage of intervals for three arms, and for outcomes that are missing."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import gpsvar as gv
from gpsvar.data.errors import quietly, require
from gpsvar.studies.intervals import ANSWER, Row, answer, beside_truth, summarize
from gpsvar.studies.replicates import replicate

ROWS = 1000
LEVELS = ["A", "B", "C"]
TERMS = "x1 + x2 + x3"


def _covariates(rng: np.random.Generator, n: int) -> pd.DataFrame:
    return pd.DataFrame({"x1": rng.normal(size=n), "x2": rng.normal(size=n), "x3": rng.integers(2, size=n)})


def _arms(x: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each row's chance of each arm, and its mean outcomes in each."""
    x1, x2, x3 = x[["x1", "x2", "x3"]].to_numpy().T[..., None]
    chances = softmax([0, -0.2, -0.6] + x1 * [0, 0.5, -0.3] + x2 * [0, 0.2, 0.5] + x3 * [0, -0.4, 0.3], axis=1)
    base = x1 + 0.5 * x2 + 0.5 * x3 + 0.3 * x1 * x2
    return chances, {"y": base + [0, 1, 0.5] + x1 * [0, 0.5, 0], "event": expit(0.6 * base + [-1.2, -0.7, -1.2])}


@cache
def _true_means(outcome: str, estimand: str) -> pd.Series:
    chances, means = _arms(_covariates(np.random.default_rng(0), 2_000_000))
    target = {"ATE": None, "ATT": chances[:, 1], "ATO": 1 / (1 / chances).sum(axis=1)}[estimand]
    return pd.Series(np.average(means[outcome], axis=0, weights=target), LEVELS)


def _three_arms(rng: np.random.Generator) -> Iterator[Row]:
    data = _covariates(rng, ROWS)
    chances, means = _arms(data)
    arm = (rng.random((ROWS, 1)) > chances.cumsum(axis=1)[:, :2]).sum(axis=1)
    y, risk = (means[name][np.arange(ROWS), arm] for name in ("y", "event"))
    data = data.assign(arm=np.take(LEVELS, arm), y=rng.normal(y), event=rng.random(ROWS) < risk)
    data["null"] = data["y"] - _true_means("y", "ATE").to_numpy()[arm]
    logit = gv.MultinomialModel.from_formula(f"arm ~ {TERMS}", data).fit()
    shrunk = require("sklearn.linear_model", extra="ml").LogisticRegression(alpha=100)
    scores = {
        "multinomial logit": logit,
        "learner, calibrated": gv.cross_fit(f"arm ~ {TERMS}", data, shrunk, folds=5).calibrate(),
    }
    for name, estimand, outcome in [
        ("multinomial logit", "ATE", "y"),
        ("multinomial logit", "ATE", "y ~ 1"),
        ("multinomial logit", "ATT", f"y ~ {TERMS}"),
        ("multinomial logit", "ATO", "y ~ 1"),
        ("multinomial logit", "ATE", "event"),
        ("learner, calibrated", "ATE", "y"),
        ("learner, calibrated", "ATE", "y ~ 1"),
    ]:
        design = scores[name].weight(estimand=estimand, focal="B" if estimand == "ATT" else None)
        effect, true = design.effect(outcome), _true_means(outcome.split()[0], estimand)
        pairs = [(level, reference) for reference, level in combinations(LEVELS, 2)]
        table = pd.DataFrame([effect.contrast(*pair) for pair in pairs])
        for row in beside_truth(table, [true[level] - true[reference] for level, reference in pairs]):
            yield {"scores": name, "estimand": estimand, "outcome": outcome, **row}
    for name, each in scores.items():
        pvalue = each.weight().effect("null").test_equal().pvalue
        yield {"scores": name, "estimand": "ATE", "outcome": "y", "test_equal": pvalue < 0.05}


def _with_dropout(rng: np.random.Generator, data: pd.DataFrame, t: np.ndarray) -> pd.DataFrame:
    """A unit of t adds 1 on average. As t rises, a high x2 raises the outcome more, and drives more dropout."""
    x1, x2, x3 = data.to_numpy().T
    y = rng.normal(t + x1 + 0.5 * x3 + (0.5 + 0.5 * t) * x2)
    seen = rng.random(ROWS) < expit(1.3 - 0.3 * t + 0.3 * x1 - 0.8 * t * x2)
    return data.assign(t=t, y=np.where(seen, y, np.nan))


def _dropout(rng: np.random.Generator) -> Iterator[Row]:
    x = _covariates(rng, ROWS)
    arms = _with_dropout(rng, x, rng.random(ROWS) < expit(0.5 * x["x1"] - 0.3 * x["x3"]))
    doses = _with_dropout(rng, x, rng.normal(0.5 + 0.2 * x["x1"], 0.5))
    scores = gv.PropensityModel.from_formula(f"t ~ {TERMS}", arms).fit()
    weights, gps = scores.weight(), gv.GPSModel.from_formula(f"t ~ {TERMS}", doses, variance="~ 1").fit().weight()
    right, wrong = f"y ~ {TERMS}", "y ~ x1 + x3"
    with quietly():
        results: dict[tuple[str, str], Any] = {
            ("weights", "default"): weights.effect("y"),
            ("weights", "both right"): weights.effect(right),
            ("weights", "outcome model wrong"): weights.effect(wrong),
            ("weights", "dropout model wrong"): weights.effect(right, censoring="~ x1 + x3"),
            ("weights", "both wrong"): weights.effect(wrong, censoring="~ x1 + x3"),
            ("weights", "complete rows alone"): weights.effect("y ~ 1"),
            ("matching", "outcome model wrong"): scores.match().effect(wrong),
            ("trend", "outcome model wrong"): gps.trend(wrong),
            ("shift by 0.2", "outcome model wrong"): gps.policy(wrong, shift=0.2),
        }
        curve = gps.dose_response(wrong, doses=[0, 0.5, 1]).summary_frame()
    for (analysis, models), result in results.items():
        yield {"analysis": analysis, "models": models, "truth": 0.2 if "shift" in analysis else 1, **answer(result)}
    for row in beside_truth(curve[ANSWER], curve.index + 0.25):
        yield {"analysis": "curve", "models": "outcome model wrong", **row}


def _study(rows: Callable[[np.random.Generator], Iterator[Row]], by: list[str], *settings: Any) -> pd.DataFrame:
    runs = replicate(lambda rng: pd.DataFrame(rows(rng)), by[0], *settings)
    shares = runs.set_index(by).filter(["band", "test_equal"]).astype(float).groupby(by).mean()
    return summarize(runs, by)[["bias", "rmse", "std_err", "coverage"]].join(shares)


def arms_coverage(*, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A row for each analysis of three arms, averaged over the three pairs.

    `band` is how often the band holds all three differences, and `test_equal` how often that test rejects at 5% once
    the arms' true means are made equal.
    """
    return _study(_three_arms, ["scores", "estimand", "outcome"], reps, seed, n_jobs)


def dropout_coverage(*, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A row for each analysis and pair of models, where about a quarter of the outcomes are missing."""
    return _study(_dropout, ["analysis", "models"], reps, seed, n_jobs)
