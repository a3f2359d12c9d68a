"""Censored times with known risks, for two arms or a dose.

There are five normal covariates, and a treatment `a`. Arms are 0 and 1, and a dose has a mean of ½ and a standard
deviation of about ½, so one hazard serves both. Each way for follow-up to end has a Weibull time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.special import expit, ndtr

from gpsvar.data.errors import check_option
from gpsvar.numerics.arrays import FloatArray
from gpsvar.studies.effect_scenarios import POPULATION, covariate_frame, stream

END = 10  # of follow-up, in years
HORIZON = 5  # of a dose's risks, and of the restricted mean
DOSES = np.linspace(-1, 2, 13)  # between which a dose's true risks are interpolated

# From the covariates, in rows, and the treatment: the log of the cumulative hazard at the horizon, and the shape.
type Weibull = Callable[[FloatArray, FloatArray], tuple[FloatArray, FloatArray | float]]


def _frailty(x: FloatArray) -> FloatArray:
    return np.array([0.5, -0.4, 0.3, 0, 0.3]) @ x


def _selection(x: FloatArray) -> FloatArray:
    return np.array([0.5, -0.4, 0.3, 0.3, 0]) @ x


def _bends(x: FloatArray) -> FloatArray:
    return 0.5 * x[0] * x[1] + 0.8 * np.abs(x[2]) - 0.64


@dataclass(frozen=True)
class Scenario:
    """`selection` is the logit of treatment, or shifts the dose. A site has one treatment, x4 and frailty."""

    event: Weibull = lambda x, a: (_frailty(x) - 0.4 * a - 0.6, 1)
    censoring: Weibull = lambda x, a: (0.3 * x[0] - 1.2, 1)
    competing: Weibull | None = None
    selection: Callable[[FloatArray], FloatArray] = _selection
    whole_years: bool = False
    site_size: int = 1
    closes: bool = False  # whether x4 sets the year of entry, and all are followed to one date


def _dropout(x: FloatArray, a: FloatArray) -> tuple[FloatArray, float]:
    return 0.5 * x[0] - 0.3 * x[1] + 0.3 * x[4] + 0.5 * a - 1.2, 1


SCENARIOS = {
    "no effect": Scenario(lambda x, a: (_frailty(x) - 0.8, 1), lambda x, a: (np.full(len(a), -1.2), 1)),
    "crossing hazards": Scenario(lambda x, a: (_frailty(x) - 0.7, 1.4 * 0.5**a)),
    "dependent censoring": Scenario(censoring=_dropout),
    "competing cause": Scenario(competing=lambda x, a: (0.4 * x[0] + 0.4 * x[3] + 0.3 * a - 1.2, 1.3)),
    "50 events": Scenario(lambda x, a: (_frailty(x) - 0.4 * a - 3.35, 1)),
    "curved hazard": Scenario(lambda x, a: (_frailty(x) + _bends(x) - 0.4 * a - 0.6, 1), _dropout),
    "curved treatment": Scenario(
        lambda x, a: (_frailty(x) + _bends(x) - 0.4 * a - 0.6, 1), selection=lambda x: _selection(x) + _bends(x)
    ),
    "whole years": Scenario(lambda x, a: (1.5 * _frailty(x) - 0.4 * a, 1), _dropout, whole_years=True),
    "few left": Scenario(censoring=lambda x, a: (0.3 * x[0] + 0.2, 1.5)),
    "40 sites": Scenario(site_size=25),
    "closing date": Scenario(censoring=_dropout, closes=True),
}


def _times(rng: Generator, hazard: Weibull, x: FloatArray, a: FloatArray, frailty: ArrayLike = 0) -> FloatArray:
    level, shape = hazard(x, a)
    return HORIZON * (rng.exponential(size=len(a)) * np.exp(-level - frailty)) ** (1 / shape)


def _uncensored(rng: Generator, scenario: Scenario, x: FloatArray, a: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The time of the first event, and its cause."""
    size = scenario.site_size
    time = _times(rng, scenario.event, x, a, rng.normal(0, 0.3 * (size > 1), len(a) // size).repeat(size))
    other = np.inf if scenario.competing is None else _times(rng, scenario.competing, x, a)
    first = np.minimum(time, other)
    return np.ceil(first) if scenario.whole_years else first, np.where(time <= other, 1, 2)


def simulate(name: str, seed: int, *, dose: bool = False, n: int = 1000) -> pd.DataFrame:
    """The columns x1 to x5, `a`, `time` and `status`, which is 0 for a censored row; and any `site`."""
    check_option("scenario", name, SCENARIOS)
    scenario, rng = SCENARIOS[name], stream(name, seed)
    size, x = scenario.site_size, rng.standard_normal((5, n))
    selection = scenario.selection(x[:, ::size] * (np.arange(5)[:, None] == 3) if size > 1 else x)
    x[3] = x[3, ::size].repeat(size)
    if dose:
        a = 0.5 + 0.25 * selection + rng.normal(0, 0.45, n // size)
    else:
        a = (rng.random(n // size) < expit(selection - 0.3)).astype(int)
    a = a.repeat(size)
    time, cause = _uncensored(rng, scenario, x, a)
    lost = np.minimum(_times(rng, scenario.censoring, x, a), END)
    if scenario.closes:
        lost = np.minimum(lost, np.floor(END * ndtr(x[3])) + rng.random(n))
    lost = np.ceil(lost) if scenario.whole_years else lost
    data = covariate_frame(x.T).assign(a=a, time=np.minimum(time, lost), status=cause * (time <= lost))
    return data.assign(site=np.arange(n) // size) if size > 1 else data


def _event_times(name: str, treatment: float) -> FloatArray:
    """In a large population, all given one treatment. The time is infinite after a competing event."""
    check_option("scenario", name, SCENARIOS)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, POPULATION))
    time, cause = _uncensored(rng, SCENARIOS[name], x, np.full(POPULATION, treatment))
    return np.where(cause == 1, time, np.inf)


@lru_cache(2)
def _sorted_times(name: str, arm: int) -> FloatArray:
    return np.sort(_event_times(name, arm))


def true_risks(name: str, arm: int, times: ArrayLike) -> FloatArray:
    return np.searchsorted(_sorted_times(name, arm), np.asarray(times), side="right") / POPULATION


@lru_cache
def true_time_lost(name: str, arm: int) -> float:
    """The mean time lost to the event before the horizon."""
    return float(np.mean((HORIZON - _sorted_times(name, arm)).clip(0)))


@lru_cache
def _dose_risks(name: str) -> list[float]:
    return [float(np.mean(_event_times(name, dose) <= HORIZON)) for dose in DOSES]


def true_curve(name: str, doses: ArrayLike) -> FloatArray:
    """The risk by the horizon."""
    return np.exp(np.interp(np.asarray(doses), DOSES, np.log(_dose_risks(name))))
