"""How close trends and policies come to the truth, and what the GPS's nonconstant variance adds."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.numerics.arrays import FloatArray
from gpsvar.studies.intervals import Row, answer, attempt, beside_truth, collect, summarize
from gpsvar.studies.policy_scenarios import SCENARIOS, Scenario

N = 1000
TERMS = "x0 + x1 + x2 + x3"
POLICIES: dict[str, tuple[float, Callable[[FloatArray], FloatArray]]] = {
    "shift": (-1, lambda dose: dose - 1),
    "multiply": (0.9, lambda dose: 0.9 * dose),
    "at_most": (11, lambda dose: np.minimum(dose, 11)),
}
SPREADS, DOSES = (0.0, 0.2, 0.4), np.arange(8.0, 13.0)


class Case(NamedTuple):
    """A key of `SCENARIOS`, the outcome's formula, and the variance of the GPS."""

    scenario: str
    outcome: str = "y"
    variance: str = "auto"


CASES = (
    *(Case(name) for name in SCENARIOS),
    Case("varying effects", "y ~ x3"),  # a wrong outcome model
    Case("bent dose", "y ~ x0 + x1 + I(x1**2)", "~ 1"),  # a wrong GPS
)


@cache
def _truth(scenario: Scenario, question: str) -> float:
    return scenario.trend() if question == "trend" else scenario.change(POLICIES[question][1], N)


def _design(data: pd.DataFrame, variance: str) -> Any:
    site = "site" if "site" in data else None
    return gv.GPSModel.from_formula(f"dose ~ {TERMS}", data, variance=variance, cluster=site).fit().weight()


def _replicate(seed: int, questions: Sequence[str], case: Case, rep: int) -> list[Row]:
    scenario = SCENARIOS[case.scenario]
    data = scenario.simulate(N, seed + rep)
    design, years = _design(data, case.variance), "years" if "years" in data else None

    def ask(question: str) -> list[Row]:
        if question == "trend":
            return [answer(design.trend(case.outcome, person_time=years))]
        return [answer(design.policy(case.outcome, person_time=years, **{question: POLICIES[question][0]}))]

    return [
        case._asdict() | {"question": question, "truth": _truth(scenario, question)} | row
        for question in questions
        for row in attempt(partial(ask, question))
    ]


def policy_accuracy(
    *,
    reps: int = 400,
    seed: int = 0,
    n_jobs: int | None = None,
    cases: Sequence[Case] = CASES,
    questions: Sequence[str] = ("trend", *POLICIES),
) -> pd.DataFrame:
    """A row for each case and question, over data sets of 1,000 rows."""
    runs = collect(partial(_replicate, seed, questions), cases, reps, n_jobs)
    table = summarize(runs, [*Case._fields, "question"])
    return table[["bias", "rmse", "std_err", "coverage", "refused"]]


def _with_and_without(seed: int, spread: float, rep: int) -> list[Row]:
    scenario = Scenario(spread=spread)
    data, rows = scenario.simulate(N, seed + rep), []
    for variance in ("auto", "~ 1"):
        design = _design(data, variance)
        for outcome in ("y", f"y ~ {TERMS}"):
            keys = {"spread": spread, "outcome": "searched" if outcome == "y" else "wrong", "variance": variance}
            shift = answer(design.policy(outcome, shift=-1))
            rows.append(keys | {"question": "shift", "truth": _truth(scenario, "shift")} | shift)
            curve = design.dose_response(outcome, doses=DOSES).summary_frame()
            rows += [keys | {"question": "curve"} | row for row in beside_truth(curve, _curve(scenario))]
    return rows


@cache
def _curve(scenario: Scenario) -> list[float]:
    x = np.random.default_rng(0).standard_normal((4, 10**6))
    return [float(scenario.mean(np.array(dose), x).mean()) for dose in DOSES]


def variance_gain(*, reps: int = 200, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A shift and the curve, with the GPS's variance chosen or constant, as the dose's spread follows a covariate more.

    The wrong outcome model has main effects, where the dose's effect in truth varies with that covariate.
    """
    runs = collect(partial(_with_and_without, seed), SPREADS, reps, n_jobs)
    table = summarize(runs, ["question", "outcome", "spread", "variance"])
    return table[["bias", "rmse", "coverage"]].sort_index().unstack("variance")
