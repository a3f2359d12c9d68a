"""Studies of trends and policies, for doses whose effects vary between rows, and of what a fitted variance adds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.runner import Analysis, Row, Scenario, answer, evaluate, stream

POPULATION = 400_000
type Surface = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of the dose less 10, and the covariates in rows


def _varying(t: np.ndarray, x: np.ndarray) -> np.ndarray:
    return t * (0.5 + 0.3 * x[0]) + 0.04 * t**2 + x[0] + x[1] + 0.5 * x[1] * x[2]


def _linear(t: np.ndarray, x: np.ndarray) -> np.ndarray:
    return 0.5 * t + x[0] + x[1] + x[1] ** 2


def _jumps_at_the_top(t: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _varying(t, x) + (t == 2)


@dataclass(frozen=True)
class Process:
    """The dose has the mean 10 + x0 + x1/2 + `bend`·x1², and the standard deviation 1.5·exp(`spread`·x0)."""

    surface: Surface = _varying
    spread: float = 0.3
    bend: float = 0
    family: str = "gaussian"
    sites: int = 0  # clusters, which share half of the dose's variance and a fifth of the outcome's
    skew: float = 0  # of the dose's errors, which then follow a gamma distribution
    recorded: Callable[[np.ndarray], np.ndarray] | None = None  # what rounds or caps the dose
    logit: float = -1.5  # of a typical risk

    def draw(self, rng: Generator, n: int, sites: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The covariates, the mean doses and the doses."""
        x, noise = rng.standard_normal((4, n)), rng.standard_normal(n)
        if self.skew:
            noise = rng.gamma(4 / self.skew**2, self.skew / 2, n) - 2 / self.skew
        if sites:
            noise = (noise + rng.standard_normal(sites)[np.arange(n) % sites]) / np.sqrt(2)
        mean = 10 + x[0] + x[1] / 2 + self.bend * x[1] ** 2
        dose = mean + 1.5 * np.exp(self.spread * x[0]) * noise
        return x, mean, dose if self.recorded is None else self.recorded(dose)

    def mean(self, dose: np.ndarray, x: np.ndarray) -> np.ndarray:
        value = self.surface(dose - 10, x)
        if self.family == "gaussian":
            return value
        return expit(value / 3 + self.logit if self.family == "binomial" else value / 4 - 4)

    def simulate(self, n: int, rng: Generator) -> pd.DataFrame:
        x, _, dose = self.draw(rng, n, self.sites)
        data, mean = pd.DataFrame(x.T).add_prefix("x").assign(dose=dose), self.mean(dose, x)
        if self.family == "binomial":
            return data.assign(y=rng.random(n) < mean)
        if self.family == "poisson":
            years = rng.lognormal(5, 0.5, n)
            return data.assign(years=years, y=rng.poisson(years * mean * rng.gamma(10, 0.1, n)))
        if self.sites:
            data["site"] = np.arange(n) % self.sites
            mean = mean + rng.standard_normal(self.sites)[data["site"]] / 2
        return data.assign(y=mean + rng.standard_normal(n))

    def trend(self) -> float:
        x, mean, dose = _population(self)
        if self.recorded is not None:  # its mean is bent, and the trend takes the nearest line
            columns = np.vstack([np.ones(len(dose)), x]).T
            mean = columns @ np.linalg.lstsq(columns, dose)[0]
        return float((dose - mean) @ (self.mean(dose, x) - self.mean(mean, x)) / np.sum((dose - mean) ** 2))

    def change(self, policy: Callable[[np.ndarray], np.ndarray], n: int) -> float:
        """The change in the mean, under a policy that stops at the usual extremes of n doses."""
        x, _, dose = _population(self)
        low, high = np.quantile(dose, [1 / n, 1 - 1 / n])
        new = policy(dose).clip(np.minimum(dose, low), np.maximum(dose, high))
        return float(np.mean(self.mean(new, x) - self.mean(dose, x)))


@cache
def _population(process: Process) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return process.draw(stream(12345), POPULATION, 0)


PROCESSES = {
    "varying effects": Process(),
    "50 clusters": Process(sites=50),
    "skewed dose": Process(skew=1),
    "risks": Process(family="binomial"),
    "rates": Process(family="poisson"),
    "bent dose": Process(_linear, bend=0.5),
    "15 events": Process(_linear, spread=0, family="binomial", skew=2, logit=-4.9),
    "short scale": Process(recorded=lambda dose: dose.round().clip(8, 12)),
    "top heap": Process(_jumps_at_the_top, recorded=lambda dose: dose.clip(max=12)),
}


# policy-accuracy

N = 1000
TERMS = "x0 + x1 + x2 + x3"
POLICIES: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "shift": (-1, lambda dose: dose - 1),
    "multiply": (0.9, lambda dose: 0.9 * dose),
    "at_most": (11, lambda dose: np.minimum(dose, 11)),
}


class Case(NamedTuple):
    """A key of `PROCESSES`, the outcome's formula, and the variance of the GPS."""

    scenario: str
    outcome: str = "y"
    variance: str = "auto"


CASES = (
    *(Case(name) for name in PROCESSES),
    Case("varying effects", "y ~ x3"),  # a wrong outcome model
    Case("bent dose", "y ~ x0 + x1 + I(x1**2)", "~ 1"),  # a wrong GPS
)


@cache
def _truth(process: Process, question: str) -> float:
    return process.trend() if question == "trend" else process.change(POLICIES[question][1], N)


def _design(data: pd.DataFrame, variance: str) -> Any:
    site = "site" if "site" in data else None
    return gv.GPSModel.from_formula(f"dose ~ {TERMS}", data, variance=variance, cluster=site).fit().weight()


def _policy_scenario(case: Case, questions: Sequence[str]) -> Scenario:
    check_option("scenario", case.scenario, PROCESSES)
    process = PROCESSES[case.scenario]
    years = "years" if process.family == "poisson" else None

    def ask(question: str, design: Any) -> Row:
        if question == "trend":
            return answer(design.trend(case.outcome, person_time=years))
        amount, _ = POLICIES[question]
        return answer(design.policy(case.outcome, person_time=years, **{question: amount}))

    return Scenario(
        simulate=partial(process.simulate, N),
        fit=partial(_design, variance=case.variance),
        analyses={question: Analysis(partial(ask, question), _truth(process, question)) for question in questions},
        may_refuse=True,
        consecutive_seeds=True,
    )


def policy_accuracy(
    *,
    reps: int = 400,
    seed: int = 0,
    n_jobs: int | None = None,
    cases: Sequence[Case] = CASES,
    questions: Sequence[str] = ("trend", *POLICIES),
) -> pd.DataFrame:
    """A row for each case and question, over data sets of 1,000 rows."""
    scenarios = {case: _policy_scenario(case, questions) for case in cases}
    table = evaluate(scenarios, [*Case._fields, "question"], reps, seed, n_jobs)
    return table[["bias", "rmse", "std_err", "coverage", "refused"]]


# variance-gain

SPREADS = (0.0, 0.2, 0.4)
DOSES = np.arange(8.0, 13.0)
OUTCOMES = {"searched": "y", "wrong": f"y ~ {TERMS}"}


@cache
def _true_curve(process: Process) -> list[float]:
    x = stream(0).standard_normal((4, 10**6))
    return [float(process.mean(np.array(dose), x).mean()) for dose in DOSES]


def _shift(outcome: str, design: Any) -> Row:
    return answer(design.policy(outcome, shift=-1))


def _curve(outcome: str, design: Any) -> pd.DataFrame:
    return design.dose_response(outcome, doses=DOSES).summary_frame()


def _gain_scenario(spread: float, variance: str) -> Scenario:
    process, analyses = Process(spread=spread), {}
    for name, outcome in OUTCOMES.items():
        analyses["shift", name] = Analysis(partial(_shift, outcome), _truth(process, "shift"))
        analyses["curve", name] = Analysis(partial(_curve, outcome), _true_curve(process))
    return Scenario(
        simulate=partial(process.simulate, N),
        fit=partial(_design, variance=variance),
        analyses=analyses,
        consecutive_seeds=True,
    )


def variance_gain(*, reps: int = 200, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A shift and the curve, with the GPS's variance chosen or constant, as the dose's spread follows a covariate more.

    The wrong outcome model has main effects, where the dose's effect in truth varies with that covariate.
    """
    scenarios = {
        (spread, variance): _gain_scenario(spread, variance) for spread in SPREADS for variance in ("auto", "~ 1")
    }
    table = evaluate(scenarios, ["spread", "variance", "question", "outcome"], reps, seed, n_jobs)
    table = table.reorder_levels(["question", "outcome", "spread", "variance"]).sort_index()
    return table[["bias", "rmse", "coverage"]].unstack("variance")
