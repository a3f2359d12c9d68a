"""How well the risks under "always treat" and "never treat" are found, when the treatment changes over time.

Each process yields one period's columns after another. It asks `treat` for each period's treatment, giving the one
that people would take. The truth comes from the same process with everyone treated or no one, and with no one lost.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.runner import Analysis, Scenario, answer, evaluate, stream

type Treat = Callable[[np.ndarray], np.ndarray]
# Beside the data's own, a period may have `lost_within` and `lost_after`. An `event` of 2 is a competing one.
type Periods = Iterator[dict[str, Any]]

POPULATION = 400_000  # people, from which a truth is found


def _coin(rng: Generator, logit: np.ndarray) -> np.ndarray:
    return 1.0 * (rng.random(len(logit)) < expit(logit))


def _tran(rng: Generator, n: int, treat: Treat) -> Periods:
    """Few people of some kinds stay untreated (Tran and others 2019, Int J Biostat 15)."""
    w1, w2 = rng.normal(size=n), _coin(rng, np.full(n, -1))
    l1 = l2 = a = np.zeros(n)
    for _ in range(6):
        l1, l2 = (
            0.1 + 0.4 * w1 + 0.6 * l1 - 0.7 * l2 - 0.45 * a + 0.5 * rng.normal(size=n),
            -0.55 + 0.5 * w1 + 0.75 * w2 + 0.1 * l1 + 0.3 * l2 - 0.75 * a + 0.5 * rng.normal(size=n),
        )
        a = treat(np.maximum(a, _coin(rng, -1 - 1.5 * w1 + 1.75 * w2 + 1.2 * l1 - 1.8 * l2 + 0.8 * l1 * l2)))
        event = _coin(rng, -1.9 + 1.2 * w1 - 2.4 * w2 - 1.8 * l1 - 1.6 * l2 + l1 * l2 - a)
        yield {"w1": w1, "w2": w2, "l1": l1, "l2": l2, "a": a, "event": event}


def _keogh(rng: Generator, n: int, treat: Treat) -> Periods:
    """A covariate all but decides the treatment (Keogh and others 2023, Stat Med 42, scenario 3)."""
    frailty = 0.1 * rng.normal(size=n)
    l1 = a = np.zeros(n)
    for period in range(5):
        l1 = 0.8 * l1 - a + 0.1 * period + frailty + rng.normal(size=n)
        a = treat(np.maximum(a, _coin(rng, -1 + 3 * l1)))
        event = rng.exponential(size=n) < 0.2 - 0.04 * a + 0.015 * l1 + 0.015 * frailty
        yield {"l1": l1, "a": a, "event": event}


def _no_effect(rng: Generator, n: int, treat: Treat) -> Periods:
    """Regressions alone find an effect where there is none (McGrath, Young and Hernán 2022, Epidemiology 33)."""
    hidden, a = rng.random(n), np.zeros(n)
    earlier = np.mean([_coin(rng, hidden) for _ in range(9)], axis=0)
    y = 350 + 300 * hidden + 50 * rng.normal(size=n)
    for period in range(6):
        l1 = _coin(rng, -2.5 * a + hidden + 2.5 * a * hidden)
        a = treat(_coin(rng, -1.25 + a + l1 + a * l1))
        yield {"earlier": earlier, "l1": l1, "a": a, "y": y if period == 5 else np.nan}


def _adherence(rng: Generator, n: int, treat: Treat) -> Periods:
    """Rare events, with switching and dropout (after Young and Tchetgen Tchetgen 2014, Stat Med 33)."""
    x3, x4, first_age, a = _coin(rng, np.zeros(n)), rng.normal(size=n), rng.normal(size=n), np.zeros(n)
    for period in range(8):
        age, last = first_age + period / 12, a
        x1, x2 = _coin(rng, -last), rng.normal(-0.3 * last)
        a = treat(_coin(rng, last + 0.5 * x1 + 0.5 * x2 - 0.2 * x3 + x4 - 0.3 * age))
        event = _coin(rng, -5 - 1.2 * a + 0.5 * x1 + 0.5 * x2 + x3 + x4 + 0.5 * age)
        lost = _coin(rng, -(2 + last + 0.5 * x1 - 0.5 * x2 + 0.2 * x3 - 0.2 * x4 + age))
        yield {"x1": x1, "x2": x2, "x3": x3, "x4": x4, "age": age, "a": a, "event": event, "lost_within": lost}


def _registry(
    rng: Generator, n: int, treat: Treat, *, periods: int = 10, level: float = -3.4, bent: bool = False
) -> Periods:
    """Illness brings both the treatment and the event. Unless it is `bent`, main effects are right for both."""
    w1, w2 = rng.normal(size=n), _coin(rng, np.zeros(n))
    l1 = l2 = a = np.zeros(n)
    habit = 2.5 + max(np.log(periods / 10), 0)
    for period in range(periods):
        l1 = 0.6 * l1 + 0.3 * w1 - 0.4 * a + 0.8 * rng.normal(size=n)
        l2 = _coin(rng, -1 + 1.2 * l2 + 0.4 * l1 + 0.3 * w2 - 0.3 * a)
        illness = 0.8 * np.abs(l1) + (w1 > 0.5) * l2 - 0.6 if bent else 0.5 * l1 + 0.5 * l2 + 0.2 * w1
        a = treat(_coin(rng, (-habit if period else -0.5) + (2 * habit - 0.5) * a + illness))
        lost = _coin(rng, level + 0.3 * l1 + 0.3 * l2)
        event = _coin(rng, level - 0.5 * a + illness + 0.2 * w2)
        yield {"w1": w1, "w2": w2, "l1": l1, "l2": l2, "a": a, "event": event, "lost_within": lost}


def _competing(rng: Generator, n: int, treat: Treat) -> Periods:
    """The registry with a competing event, in which the ill also leave between periods."""
    for columns in _registry(rng, n, treat, periods=6, level=-2.8):
        dies = _coin(rng, -3 + 0.5 * columns["l1"] + 0.4 * columns["a"])
        leaves = _coin(rng, -2.5 + 0.7 * columns["l1"])
        yield columns | {"event": np.where(columns["event"], 1, 2 * dies), "lost_after": leaves}


@dataclass(frozen=True)
class Cohort:
    process: Callable[[Generator, int, Treat], Periods]
    people: int
    terms: str  # of the treatment's model
    outcome: str = "Surv(period, event)"
    cause: int | None = None


REGISTRY = "lag(a) + w1 + w2 + l1 + l2"
COHORTS = {
    "tran": Cohort(_tran, 500, "lag(a) + w1 + w2 + l1 * l2"),
    "keogh": Cohort(_keogh, 1000, "lag(a) + l1"),
    "no effect": Cohort(_no_effect, 10_000, "lag(a) * l1 + earlier", "y"),
    "adherence": Cohort(_adherence, 5000, "lag(a) + x1 + x2 + x3 + x4 + age"),
    "routine": Cohort(_registry, 5000, REGISTRY),
    "bent": Cohort(partial(_registry, bent=True), 5000, REGISTRY),
    "monthly": Cohort(partial(_registry, periods=36, level=-6), 3000, REGISTRY),
    "competing": Cohort(_competing, 2000, REGISTRY, cause=1),
}


def simulate(cohort: str = "routine", n: int | None = None, seed: int | Generator = 0) -> pd.DataFrame:
    """Long data, with the columns `id`, `period`, the treatment `a`, an outcome and the covariates.

    Examples
    --------
    >>> list(simulate("routine", n=100).columns)
    ['id', 'period', 'w1', 'w2', 'l1', 'l2', 'a', 'event']
    """
    check_option("cohort", cohort, COHORTS)
    n = n or COHORTS[cohort].people
    return long_data(COHORTS[cohort].process(np.random.default_rng(seed), n, lambda own: own), n)


def long_data(periods: Periods, n: int) -> pd.DataFrame:
    """The rows of each of n people, up to an event or a loss."""
    frames, followed = [], np.ones(n, dtype=bool)
    for period, columns in enumerate(periods):
        within, after = (columns.pop(name, np.zeros(n)) > 0 for name in ("lost_within", "lost_after"))
        frame = pd.DataFrame({"id": np.arange(n), "period": period} | {k: 1.0 * v for k, v in columns.items()})
        if "event" in frame:
            frame["event"] = frame["event"].mask(within)
        frames.append(frame[followed])
        followed &= (columns.get("event", 0) == 0) & ~within & ~after
    return pd.concat(frames).sort_values(["id", "period"], ignore_index=True)


@cache
def truth(cohort: str) -> np.ndarray:
    """The risk by each period, or the mean measurement in it, under "always" less that under "never"."""
    curves = []
    for given in (1.0, 0.0):
        curve, risk, free = [], 0.0, np.ones(POPULATION, dtype=bool)
        for columns in COHORTS[cohort].process(stream(cohort), POPULATION, partial(np.full_like, fill_value=given)):
            risk += np.mean(free & (columns.get("event", 0) == 1))
            free &= columns.get("event", 0) == 0
            curve.append(np.mean(columns.get("y", risk)))
        curves.append(curve)
    return np.subtract(curves[0], curves[1])


def _weigh(cohort: Cohort, data: pd.DataFrame) -> Any:
    return gv.PropensityModel.from_formula(f"a ~ {cohort.terms}", data, id="id", period="period").fit().weight()


def _scenario(name: str, models: Sequence[str]) -> Scenario:
    cohort, differences = COHORTS[name], truth(name)
    outcomes = {"default": "", "written": f" ~ {cohort.terms}", "weights alone": " ~ 1"}

    def at_the_end(outcome: str, design: Any) -> dict[str, Any]:
        return answer(design.effect(outcome, horizon=len(differences) - 1, cause=cohort.cause))

    def over_time(design: Any) -> pd.DataFrame:
        return design.survival(cohort.outcome, cause=cohort.cause).summary_frame().xs("difference", level=-1)

    analyses = {
        model: Analysis(partial(at_the_end, cohort.outcome + outcomes[model]), differences[-1])
        for model in models
        if model in outcomes
    }
    if "curves" in models and cohort.outcome != "y":
        analyses["curves"] = Analysis(over_time, lambda periods: differences[periods.astype(int)])
    return Scenario(partial(simulate, name, None), analyses, partial(_weigh, cohort), may_refuse=True, key=(name,))


def period_accuracy(
    reps: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    *,
    cohorts: Sequence[str] = tuple(COHORTS),
    models: Sequence[str] = ("default", "written", "weights alone", "curves"),
) -> pd.DataFrame:
    """The error and coverage of "always" less "never": at the last period, and for "curves" at all, by default."""
    for name in cohorts:
        check_option("cohorts", name, COHORTS)
    return evaluate({name: _scenario(name, models) for name in cohorts}, ["cohort", "model"], reps, seed, n_jobs)
