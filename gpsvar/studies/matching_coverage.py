"""How often the interval covers the true effect after exact and Mahalanobis matching."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import gpsvar as gv
from gpsvar.studies.intervals import Row, answer, collect, summarize

TERMS = "x1 + x2 + male + C(region)"
SITE_ROWS = 8


def draw(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Much of each outcome is explained by what the score does not reflect: x2, the region and curvature."""
    x1, x2 = rng.uniform(-1.7, 1.7, (2, n))
    male, region, site = rng.integers(2, size=n), rng.integers(3, size=n), np.arange(n) // SITE_ROWS
    a = rng.random(n) < expit(-1 + 0.4 * x1 - 0.1 * x2 + 0.3 * male + 0.2 * (region == 1))
    base = 0.5 * x1 + x2 + 0.3 * x2**2 + 0.3 * x1 * x2 - 0.5 * male + region
    gain, risks = 1 + 0.5 * x1 + 0.5 * (region == 2), (expit(base - 2), expit(base - 1.5))
    noise = rng.standard_normal(n) * (1 + 0.5 * a)
    outcomes = {
        "y": base + a * gain + noise,
        "event": rng.random(n) < np.where(a, *risks[::-1]),
        # Its effect is constant, and so the same whoever is left unmatched.
        "local": base + a + noise + 2 * rng.standard_normal(site[-1] + 1)[site],
    }
    truths = {"true y": gain, "true event": risks[1] - risks[0], "true local": 1.0}
    return pd.DataFrame({"x1": x1, "x2": x2, "male": male, "region": region, "site": site, "a": a} | outcomes | truths)


@dataclass(frozen=True)
class Case:
    options: dict[str, Any]
    outcome: str = "y"
    model: dict[str, Any] = field(default_factory=dict)


_COVARIATES = {"distance": "mahalanobis", "estimand": "ATT"}
CASES = {
    "exact, ATE": Case({"exact": "region"}),
    "exact, ATT": Case({"exact": ["region", "male"], "estimand": "ATT"}),
    "Mahalanobis, ATE": Case({"distance": "mahalanobis"}),
    "Mahalanobis, ATT": Case(_COVARIATES),
    "Mahalanobis and exact, ATT, k = 3": Case({**_COVARIATES, "exact": "region", "k": 3}),
    "Mahalanobis, ATT, no replacement": Case({**_COVARIATES, "replace": False}),
    "Mahalanobis, ATT, binary outcome": Case(_COVARIATES, "event"),
    "exact in sites of 8, ATT": Case({"exact": "site", "estimand": "ATT", "caliper": 0.5}, "local"),
    "the same, clustered by site": Case(
        {"exact": "site", "estimand": "ATT", "caliper": 0.5}, "local", {"cluster": "site"}
    ),
}


@cache
def true_effect(name: str) -> float:
    """From two million rows, which leaves an error far below that of any estimate."""
    case, data = CASES[name], draw(2_000_000, np.random.default_rng(0))
    weights = data["a"] if case.options.get("estimand") == "ATT" else None
    return float(np.average(data[f"true {case.outcome}"], weights=weights))


def _replicate(n: int, seed: int, name: str, number: int) -> list[Row]:
    case, data = CASES[name], draw(n, np.random.default_rng([seed, number]))
    design = gv.PropensityModel.from_formula(f"a ~ {TERMS}", data, **case.model).fit().match(**case.options)
    return [{"outcome": f"y{terms}", **answer(design.effect(case.outcome + terms))} for terms in ("", " ~ 1")]


def matching_coverage(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, n: int = 2000, cases: list[str] | None = None
) -> pd.DataFrame:
    """For each case, with the default outcome model and with none: the bias, spread, mean error and coverage."""
    runs = collect(partial(_replicate, n, seed), cases or list(CASES), reps, n_jobs)
    table = summarize(runs.assign(truth=runs["case"].map(true_effect)), ["case", "outcome"])
    return table[["bias", "sd", "std_err", "coverage"]]
