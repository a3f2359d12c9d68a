"""How often the intervals and bands for a time to an event hold, for two arms or a dose.

There are five normal covariates, and a treatment `a`. Arms are 0 and 1, and a dose has a mean of ½ and a standard
deviation of about ½, so one hazard serves both. Each way for follow-up to end has a Weibull time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.special import expit, ndtr

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.runner import (
    ANSWER,
    POPULATION,
    Analysis,
    Scenario,
    covariate_frame,
    evaluate,
    main_effects,
    stream,
)

END = 10  # of follow-up, in years
HORIZON = 5  # of a dose's risks, and of the restricted mean
DOSES = np.linspace(-1, 2, 13)  # between which a dose's true risks are interpolated

# From the covariates, in rows, and the treatment: the log of the cumulative hazard at the horizon, and the shape.
type Weibull = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | float]]


def _frailty(x: np.ndarray) -> np.ndarray:
    return np.array([0.5, -0.4, 0.3, 0, 0.3]) @ x


def _selection(x: np.ndarray) -> np.ndarray:
    return np.array([0.5, -0.4, 0.3, 0.3, 0]) @ x


def _bends(x: np.ndarray) -> np.ndarray:
    return 0.5 * x[0] * x[1] + 0.8 * np.abs(x[2]) - 0.64


@dataclass(frozen=True)
class Process:
    """`selection` is the logit of treatment, or shifts the dose. A site has one treatment, x4 and frailty."""

    event: Weibull = lambda x, a: (_frailty(x) - 0.4 * a - 0.6, 1)
    censoring: Weibull = lambda x, a: (0.3 * x[0] - 1.2, 1)
    competing: Weibull | None = None
    selection: Callable[[np.ndarray], np.ndarray] = _selection
    whole_years: bool = False
    site_size: int = 1
    closes: bool = False  # whether x4 sets the year of entry, and all are followed to one date


def _dropout(x: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, float]:
    return 0.5 * x[0] - 0.3 * x[1] + 0.3 * x[4] + 0.5 * a - 1.2, 1


PROCESSES = {
    "no effect": Process(lambda x, a: (_frailty(x) - 0.8, 1), lambda x, a: (np.full(len(a), -1.2), 1)),
    "crossing hazards": Process(lambda x, a: (_frailty(x) - 0.7, 1.4 * 0.5**a)),
    "dependent censoring": Process(censoring=_dropout),
    "competing cause": Process(competing=lambda x, a: (0.4 * x[0] + 0.4 * x[3] + 0.3 * a - 1.2, 1.3)),
    "50 events": Process(lambda x, a: (_frailty(x) - 0.4 * a - 3.35, 1)),
    "curved hazard": Process(lambda x, a: (_frailty(x) + _bends(x) - 0.4 * a - 0.6, 1), _dropout),
    "curved treatment": Process(
        lambda x, a: (_frailty(x) + _bends(x) - 0.4 * a - 0.6, 1), selection=lambda x: _selection(x) + _bends(x)
    ),
    "whole years": Process(lambda x, a: (1.5 * _frailty(x) - 0.4 * a, 1), _dropout, whole_years=True),
    "few left": Process(censoring=lambda x, a: (0.3 * x[0] + 0.2, 1.5)),
    "40 sites": Process(site_size=25),
    "closing date": Process(censoring=_dropout, closes=True),
}


def _times(rng: Generator, hazard: Weibull, x: np.ndarray, a: np.ndarray, frailty: ArrayLike = 0) -> np.ndarray:
    level, shape = hazard(x, a)
    return HORIZON * (rng.exponential(size=len(a)) * np.exp(-level - frailty)) ** (1 / shape)


def _uncensored(rng: Generator, process: Process, x: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The time of the first event, and its cause."""
    size = process.site_size
    time = _times(rng, process.event, x, a, rng.normal(0, 0.3 * (size > 1), len(a) // size).repeat(size))
    other = np.inf if process.competing is None else _times(rng, process.competing, x, a)
    first = np.minimum(time, other)
    return np.ceil(first) if process.whole_years else first, np.where(time <= other, 1, 2)


def simulate(name: str, seed: int, *, dose: bool = False, n: int = 1000) -> pd.DataFrame:
    """The columns x1 to x5, `a`, `time` and `status`, which is 0 for a censored row; and any `site`."""
    check_option("scenario", name, PROCESSES)
    return _draw(PROCESSES[name], stream(seed, name), dose=dose, n=n)


def _draw(process: Process, rng: Generator, *, dose: bool, n: int = 1000) -> pd.DataFrame:
    size, x = process.site_size, rng.standard_normal((5, n))
    selection = process.selection(x[:, ::size] * (np.arange(5)[:, None] == 3) if size > 1 else x)
    x[3] = x[3, ::size].repeat(size)
    if dose:
        a = 0.5 + 0.25 * selection + rng.normal(0, 0.45, n // size)
    else:
        a = (rng.random(n // size) < expit(selection - 0.3)).astype(int)
    a = a.repeat(size)
    time, cause = _uncensored(rng, process, x, a)
    lost = np.minimum(_times(rng, process.censoring, x, a), END)
    if process.closes:
        lost = np.minimum(lost, np.floor(END * ndtr(x[3])) + rng.random(n))
    lost = np.ceil(lost) if process.whole_years else lost
    data = covariate_frame(x.T).assign(a=a, time=np.minimum(time, lost), status=cause * (time <= lost))
    return data.assign(site=np.arange(n) // size) if size > 1 else data


# The truths


def _event_times(name: str, treatment: float) -> np.ndarray:
    """In a large population, all given one treatment. The time is infinite after a competing event."""
    check_option("scenario", name, PROCESSES)
    rng = stream(0)
    x = rng.standard_normal((5, POPULATION))
    time, cause = _uncensored(rng, PROCESSES[name], x, np.full(POPULATION, treatment))
    return np.where(cause == 1, time, np.inf)


@lru_cache(2)
def _sorted_times(name: str, arm: int) -> np.ndarray:
    return np.sort(_event_times(name, arm))


def true_risks(name: str, arm: int, times: ArrayLike) -> np.ndarray:
    return np.searchsorted(_sorted_times(name, arm), np.asarray(times), side="right") / POPULATION


@lru_cache
def true_time_lost(name: str, arm: int) -> float:
    """The mean time lost to the event before the horizon."""
    return float(np.mean((HORIZON - _sorted_times(name, arm)).clip(0)))


@lru_cache
def _dose_risks(name: str) -> list[float]:
    return [float(np.mean(_event_times(name, dose) <= HORIZON)) for dose in DOSES]


def true_curve(name: str, doses: ArrayLike) -> np.ndarray:
    """The risk by the horizon."""
    return np.exp(np.interp(np.asarray(doses), DOSES, np.log(_dose_risks(name))))


# The analyses


class Case(NamedTuple):
    """A key of `PROCESSES`, one of `DESIGNS`, and the outcome's right side. ``"~ ."`` writes out every covariate."""

    scenario: str
    design: str = "weights"
    terms: str = ""


DESIGNS = ("weights", "matching", "dose")
CASES = (
    *(
        Case(name, design, "~ ." if name == "curved hazard" else "")
        for design in ("weights", "dose")
        for name in PROCESSES
    ),
    *(Case("closing date", design, "~ .") for design in ("weights", "dose")),
    Case("50 events", terms="~ 1"),
    *(Case("no effect", design, "~ 1") for design in ("weights", "matching")),
)


class Curves(NamedTuple):
    """The arms' survival curves, and their table by time and arm."""

    result: Any
    risks: pd.DataFrame

    def of(self, row: str) -> pd.DataFrame:
        return self.risks.xs(row, level=1)


def _fit(case: Case, data: pd.DataFrame) -> Curves | pd.DataFrame:
    """The arms' curves, or for a dose the table of risks by the horizon."""
    process, terms = PROCESSES[case.scenario], main_effects(data)
    site = "site" if "site" in data else None
    outcome = f"Surv(time, status) {case.terms.replace('~ .', f'~ {terms}')}".strip()
    cause = None if process.competing is None else 1

    if case.design == "dose":
        weights = gv.GPSModel.from_formula(f"a ~ {terms}", data, cluster=site).fit().weight()
        return weights.dose_response(outcome, horizon=HORIZON, cause=cause).summary_frame()

    fit = gv.PropensityModel.from_formula(f"a ~ {terms}", data, cluster=site).fit()
    design = fit.match() if case.design == "matching" else fit.weight()
    # The default times would stop at the median follow-up, and the trouble comes later.
    times = np.arange(1, 9) if process.closes else None
    result = design.survival(outcome, times, cause=cause)
    return Curves(result, result.summary_frame())


def _arm_analyses(name: str) -> dict[str, Analysis]:
    def difference_and_test(curves: Curves) -> pd.DataFrame:
        return curves.of("difference").assign(rejects=float(curves.result.test_equal().pvalue < 0.05))

    def true_difference(times: pd.Index) -> np.ndarray:
        return true_risks(name, 1, times) - true_risks(name, 0, times)

    def true_restricted_mean(_: pd.Index) -> float:
        """With a competing cause it is the time lost to the event, and otherwise the time survived."""
        lost = true_time_lost(name, 1) - true_time_lost(name, 0)
        return -lost if PROCESSES[name].competing is None else lost

    analyses = {
        "treated": Analysis(lambda curves: curves.of("treated"), partial(true_risks, name, 1)),
        "control": Analysis(lambda curves: curves.of("control"), partial(true_risks, name, 0)),
        "difference": Analysis(difference_and_test, true_difference),
        "last difference": Analysis(lambda curves: curves.of("difference")[ANSWER].tail(1), true_difference),
        "restricted mean": Analysis(
            lambda curves: curves.result.restricted_mean(HORIZON).loc[["difference"]], true_restricted_mean
        ),
    }
    if name == "no effect":
        analyses["hazard ratio"] = Analysis(lambda curves: curves.result.hazard_ratio(), truth=1)
    return analyses


def _scenario(case: Case) -> Scenario:
    check_option("scenario", case.scenario, PROCESSES)
    check_option("design", case.design, DESIGNS)
    if case.design == "dose":
        analyses = {"curve": Analysis(lambda risks: risks, partial(true_curve, case.scenario))}
    else:
        analyses = _arm_analyses(case.scenario)
    return Scenario(
        simulate=partial(_draw, PROCESSES[case.scenario], dose=case.design == "dose"),
        fit=partial(_fit, case),
        analyses=analyses,
        may_refuse=True,
        key=(case.scenario,),
        consecutive_seeds=True,
    )


def survival_accuracy(
    *, reps: int = 400, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case | str] = CASES
) -> pd.DataFrame:
    """A row for each case and quantity, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    The treatment model has main effects, and a scenario's name stands for its default case. Figures are averaged
    over the default times or doses. `band` is the coverage of the band, and `rejects` how often ``test_equal`` does
    at 5%. `refused` counts the data sets with no estimate.
    """
    chosen = [Case(case) if isinstance(case, str) else case for case in cases]
    table = evaluate({case: _scenario(case) for case in chosen}, [*Case._fields, "quantity"], reps, seed, n_jobs)
    return table[["bias", "rmse", "std_err", "coverage", "refused", "band", "rejects"]]
