"""How well the effect of a policy for a dose is found, when it applies in each of five periods.

The dose follows its own past and the covariates, which it changes in turn. Its spread grows with the covariate l1, and
so does its effect. So a GPS with a constant variance is wrong, and so are regressions on main effects. The truth is
the difference from the natural course, in the same process under the policy and with no one lost.
"""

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
from gpsvar.estimators.policy_rules import Rule
from gpsvar.studies.periods import POPULATION, Periods, Treat, long_data
from gpsvar.studies.runner import Analysis, Row, Scenario, answer, evaluate, stream

PEOPLE, PERIODS = 2000, 5


@dataclass(frozen=True)
class Cohort:
    """The dose is 10 + its mean's terms + exp(0.3·l1)·noise, as it is `recorded`."""

    bend: float = 0  # of the dose's mean in l1, which the GPS lacks
    skewed: bool = False  # whether the noise follows a gamma distribution
    recorded: Callable[[np.ndarray], np.ndarray] = lambda dose: dose
    lowest: float = -np.inf  # the dose at which a policy stops
    measured: bool = False  # whether the outcome is a measurement, and not an event

    def periods(self, rng: Generator, n: int, treat: Treat) -> Periods:
        """`expected` is the hazard, or the mean of the measurement."""
        w1, w2 = rng.normal(size=n), rng.random(n) < 0.5
        l1 = l2 = excess = np.zeros(n)
        for _ in range(PERIODS):
            l1 = 0.5 * l1 + 0.3 * w1 + 0.1 * excess + 0.8 * rng.normal(size=n)
            l2 = rng.random(n) < expit(-1 + 1.2 * l2 + 0.4 * l1 + 0.3 * w2)

            noise = rng.gamma(4, 0.5, n) - 2 if self.skewed else rng.normal(size=n)
            mean = 10 + 0.3 * excess + 0.2 * w1 + 0.4 * l1 + 0.3 * l2 + self.bend * np.abs(l1)
            dose = treat(self.recorded(mean + np.exp(0.3 * l1) * noise))
            excess = dose - 10

            harm = excess * (0.15 + 0.1 * l1) + 0.5 * l1 + 0.4 * l2 + 0.2 * w2
            columns = {"w1": w1, "w2": w2, "l1": l1, "l2": l2, "dose": dose}
            columns["lost_after"] = rng.random(n) < expit(-3.4 + 0.3 * l1 + 0.3 * l2)
            if self.measured:
                yield columns | {"y": harm + rng.normal(size=n), "expected": harm}
            else:
                hazard = expit(harm - 3.2)
                yield columns | {"event": rng.random(n) < hazard, "expected": hazard}


COHORTS = {
    "events": Cohort(),
    "bent dose": Cohort(bend=0.8),
    "measurement": Cohort(measured=True),
    "skewed dose": Cohort(skewed=True),
    "whole numbers": Cohort(recorded=lambda dose: dose.round().clip(8, 14), lowest=8),
    "heap": Cohort(recorded=lambda dose: dose.clip(9), lowest=9),
}


def simulate(cohort: str = "events", n: int = PEOPLE, seed: int | Generator = 0) -> pd.DataFrame:
    """Long data, with the `dose` and either an `event` or a measurement `y`.

    Examples
    --------
    >>> list(simulate(n=100).columns)
    ['id', 'period', 'w1', 'w2', 'l1', 'l2', 'dose', 'event']
    """
    check_option("cohort", cohort, COHORTS)
    periods = COHORTS[cohort].periods(np.random.default_rng(seed), n, lambda own: own)
    return long_data(periods, n).drop(columns="expected")


@cache
def mean_under(name: str, rule: Rule) -> float:
    """The true risk by the last period, or the mean measurement in it."""
    cohort = COHORTS[name]
    periods = cohort.periods(stream(name), POPULATION, lambda own: rule.apply(own).clip(cohort.lowest))
    expected = np.array([columns["expected"] for columns in periods])
    return float(np.mean(expected[-1] if cohort.measured else 1 - np.prod(1 - expected, axis=0)))


TERMS = "w1 + w2 + l1 + l2 + lag(dose)"
REGRESSIONS = {
    "default": "",
    "right": f" ~ {TERMS} + dose:l1",
    "main effects": f" ~ {TERMS}",
    "without l1": " ~ w1 + w2 + l2 + lag(dose)",
    "none": " ~ 1",
}


class Case(NamedTuple):
    """A key of `COHORTS`, the variance of the GPS, a policy, and the keys of the `REGRESSIONS` that estimate it."""

    cohort: str
    variance: str
    option: str
    amount: float
    regressions: Sequence[str]


CASES = (
    Case("events", "auto", "shift", -0.5, tuple(REGRESSIONS)),
    Case("events", "~ 1", "shift", -0.5, tuple(REGRESSIONS)),
    Case("measurement", "auto", "shift", -0.5, ("default", "main effects", "without l1", "none")),
    Case("measurement", "~ 1", "shift", -0.5, ("main effects", "without l1", "none")),
    Case("bent dose", "~ 1", "shift", -0.5, ("right",)),
    Case("skewed dose", "auto", "multiply", 0.95, ("without l1",)),
    Case("whole numbers", "auto", "at_most", 11, ("without l1",)),
    Case("heap", "auto", "shift", -0.5, ("without l1",)),
    Case("events", "auto", "at_most", 11, ("default", "right", "main effects", "without l1")),
)


def _design(variance: str, data: pd.DataFrame) -> Any:
    model = gv.GPSModel.from_formula(f"dose ~ {TERMS}", data, id="id", period="period", variance=variance)
    return model.fit().weight()


def _scenario(case: Case) -> Scenario:
    policy = {case.option: case.amount}
    outcome = "y" if COHORTS[case.cohort].measured else "Surv(period, event)"
    truth = mean_under(case.cohort, Rule(**policy)) - mean_under(case.cohort, Rule())

    def ask(regressions: str, design: Any) -> Row:
        return answer(design.policy(outcome + REGRESSIONS[regressions], horizon=PERIODS - 1, **policy))

    analyses = {name: Analysis(partial(ask, name), truth) for name in case.regressions}
    draw = partial(simulate, case.cohort, PEOPLE)
    return Scenario(draw, analyses, partial(_design, case.variance), key=(case.cohort,))


def period_doses(
    *, reps: int = 200, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case] = CASES
) -> pd.DataFrame:
    """The error and coverage of the difference from the natural course, over cohorts of 2,000 people."""
    scenarios = {(case.cohort, f"{case.option}={case.amount:g}", case.variance): _scenario(case) for case in cases}
    table = evaluate(scenarios, ["cohort", "policy", "variance", "regressions"], reps, seed, n_jobs)
    return table[["bias", "rmse", "std_err", "coverage"]]
