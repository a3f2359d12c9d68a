"""How often the interval for a binary treatment covers the true effect."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.errors import require
from gpsvar.studies.intervals import Row, answer, collect, summarize

TERMS = "x1 + x2 + x3 + x4 + x5"


@dataclass(frozen=True)
class World:
    """A process whose logit and outcome are in the default models, unless they have the term `x1·x2`."""

    product_in_logit: float = 0
    product_in_outcome: float = 0
    intercept: float = -0.5
    cluster_sd: float = 0

    def draw(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        site = np.arange(n) // 20
        shared = self.cluster_sd * rng.standard_normal((3, site[-1] + 1))[:, site]
        x1, x2, x3 = rng.standard_normal((3, n))
        x1 = (x1 + shared[0]) / np.hypot(1, self.cluster_sd)
        x4, x5 = rng.uniform(-1, 1, n), rng.integers(2, size=n)
        logit = self.intercept + 0.5 * x1 - 0.4 * x2 + 0.2 * x3 + 0.5 * x4 + 0.4 * x5 + self.product_in_logit * x1 * x2
        a = rng.random(n) < expit(logit)
        base = x1 + 0.5 * x2 + 0.3 * x3**2 + x4 - x5 + self.product_in_outcome * x1 * x2 + shared[1]
        gain = 1 + 0.5 * x1 + shared[2] / 2
        risks = expit(-1 + 0.5 * base), expit(-0.5 + 0.5 * base)
        columns = {
            "x1": x1,
            "x2": x2,
            "x3": x3,
            "x4": x4,
            "x5": x5,
            "a": a,
            "site": site,
            "sw": np.exp(0.5 * x4 + 0.5 * x5),
        }
        outcomes = {"y": base + a * gain + rng.standard_normal(n), "event": rng.random(n) < np.where(a, *risks[::-1])}
        return pd.DataFrame({**columns, **outcomes, "true y": gain, "true event": risks[1] - risks[0]})


def _glm(data: pd.DataFrame, terms: str = TERMS, **options: Any) -> Any:
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def _learner(data: pd.DataFrame, name: str, **settings: Any) -> Any:
    learner = getattr(require("sklearn.ensemble", extra="studies"), name)(**settings)
    return gv.cross_fit(f"a ~ {TERMS}", data, learner, folds=5).calibrate()


_boosting = partial(_learner, name="HistGradientBoostingClassifier", max_iter=30, max_depth=3)


@dataclass(frozen=True)
class Case:
    world: World = World()
    scores: Callable[[pd.DataFrame], Any] = _glm
    design: str = "weight"
    outcome: str = "y"
    weighted: bool = False  # whether the population is that of the sampling weights


CASES = {
    "GLM": Case(),
    "GLM, no outcome model": Case(outcome="y ~ 1"),
    "calibrated boosting": Case(scores=_boosting),
    "calibrated boosting, product in both": Case(World(0.5, 1), _boosting),
    "calibrated boosting, wrong outcome model": Case(World(0.5, 1), _boosting, outcome=f"y ~ {TERMS}"),
    "calibrated forest": Case(
        scores=partial(_learner, name="RandomForestClassifier", n_estimators=15, min_samples_leaf=10)
    ),
    "wrong propensity model": Case(World(product_in_logit=0.5)),
    "wrong outcome model": Case(World(0.5, 1), partial(_glm, terms=f"{TERMS} + x1:x2"), outcome=f"y ~ {TERMS}"),
    "100 clusters": Case(World(cluster_sd=1), partial(_glm, cluster="site")),
    "sampling weights": Case(scores=partial(_glm, sampling_weights="sw"), weighted=True),
    "binary outcome": Case(outcome="event"),
    "10% treated": Case(World(intercept=-2.7)),
    "2% treated": Case(World(intercept=-4.4)),
    "matching": Case(design="match"),
    "matching, no outcome model": Case(design="match", outcome="y ~ 1"),
    "strata": Case(design="stratify"),
}


@cache
def true_effect(name: str, estimand: str) -> float:
    """From two million rows, which leaves an error far below that of any estimate."""
    case = CASES[name]
    data = case.world.draw(2_000_000, np.random.default_rng(0))
    weights = (data["sw"] if case.weighted else np.ones(len(data))) * (data["a"] if estimand == "ATT" else 1)
    return float(np.average(data[f"true {case.outcome.split()[0]}"], weights=weights))


def _replicate(n: int, seed: int, name: str, number: int) -> list[Row]:
    case = CASES[name]
    scores = case.scores(case.world.draw(n, np.random.default_rng([seed, number])))
    effects = {e: getattr(scores, case.design)(estimand=e).effect(case.outcome) for e in ("ATE", "ATT")}
    return [{"estimand": estimand, **answer(effect)} for estimand, effect in effects.items()]


def binary_coverage(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, n: int = 2000, cases: list[str] | None = None
) -> pd.DataFrame:
    """For each case and estimand: the bias, the estimates' spread, the mean standard error, and the coverage."""
    runs = collect(partial(_replicate, n, seed), cases or list(CASES), reps, n_jobs)
    truth = [true_effect(*key) for key in zip(runs["case"], runs["estimand"], strict=True)]
    return summarize(runs.assign(truth=truth), ["case", "estimand"])[["bias", "sd", "std_err", "coverage"]]
