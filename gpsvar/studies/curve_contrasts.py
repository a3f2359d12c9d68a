"""How well the default curve compares one dose with another, when the outcome is not additive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.effect_scenarios import POPULATION, covariate_frame, friedman, stream
from gpsvar.studies.intervals import Row, attempt, beside_truth, collect, main_effects, summarize

REFERENCE = 10
DOSES = (7, 8, 9, 11, 12, 13)


@dataclass(frozen=True)
class Scenario:
    """The dose is normal about ``REFERENCE + shift(x)``, with a standard deviation of 2."""

    covariates: Callable[[Generator, int], np.ndarray]
    shift: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray | float, np.ndarray], np.ndarray]
    n: int = 2000
    binary: bool = False


def _steps(x: np.ndarray) -> np.ndarray:
    return 1.5 * ((x[:, 0] > 0.5) & (x[:, 1] > 0)) + 0.5 * x[:, 2] * x[:, 3] + np.abs(x[:, 4]) - 1


def _modified(w: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    """The dose levels off, and does more where x1 is positive and where x6 is high."""
    return 1.5 * _steps(x) + 0.5 * x[:, 5] + np.tanh((w - REFERENCE) / 2) * (0.5 + (x[:, 0] > 0) + 0.3 * x[:, 5])


def _bends(x: np.ndarray) -> np.ndarray:
    return np.sin(1.5 * x[:, 0]) + 0.6 * x[:, 1] * x[:, 2] + 0.8 * (x[:, 3] > 0.5) + 0.4 * x[:, 4]


def _risk(w: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    """The risk rises only above a dose of about 9, and faster where x5 is high."""
    return expit(-1.8 + _bends(x) + np.logaddexp(0, w - 9) * (0.25 + 0.08 * x[:, 4]))


SCENARIOS = {
    "smooth": Scenario(
        lambda rng, n: rng.random((n, 10)),
        lambda x: (friedman(x) - 14.4) / 5,
        lambda w, x: friedman(x) - 14.4 + np.sin(w / 2),
    ),
    "modified": Scenario(
        lambda rng, n: rng.standard_normal((n, 8)), lambda x: 0.7 * _steps(x) + 0.4 * x[:, 5], _modified
    ),
    "binary outcome": Scenario(
        lambda rng, n: rng.standard_normal((n, 6)), lambda x: 0.8 * _bends(x), _risk, n=4000, binary=True
    ),
}


def simulate(name: str, seed: int) -> pd.DataFrame:
    """One data set of a scenario in `SCENARIOS`: the covariates x1…, the dose `w` and the outcome `y`."""
    scenario, rng = SCENARIOS[name], stream(name, seed)
    x = scenario.covariates(rng, scenario.n)
    w = REFERENCE + scenario.shift(x) + 2 * rng.standard_normal(scenario.n)
    mean = scenario.mean(w, x)
    y = rng.random(scenario.n) < mean if scenario.binary else mean + rng.standard_normal(scenario.n)
    return covariate_frame(x).assign(w=w, y=y.astype(float))


@cache
def truth(name: str) -> dict[int, float]:
    """The mean outcome at each of `DOSES` less that at `REFERENCE`, from a million rows."""
    check_option("scenario", name, SCENARIOS)
    scenario = SCENARIOS[name]
    x = scenario.covariates(stream(f"population of {name}", 0), POPULATION)
    reference = scenario.mean(REFERENCE, x).mean()
    return {dose: float(scenario.mean(dose, x).mean() - reference) for dose in DOSES}


def _replicate(seed: int, truths: dict[str, dict[int, float]], name: str, rep: int) -> list[Row]:
    data = simulate(name, seed + rep)

    def analysis() -> list[Row]:
        design = gv.GPSModel.from_formula(f"w ~ {main_effects(data)}", data).fit().weight()
        frame = design.dose_response("y", doses=DOSES, reference=REFERENCE).summary_frame()
        return beside_truth(frame, list(truths[name].values()))

    return [{"truth": np.nan} | row for row in attempt(analysis)]


def curve_contrasts(
    *, reps: int = 200, seed: int = 0, n_jobs: int | None = None, cases: Sequence[str] = tuple(SCENARIOS)
) -> pd.DataFrame:
    """A row for each scenario, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    The figures pool the differences between a dose of 10 and each other whole dose from 7 to 13.
    """
    runs = collect(partial(_replicate, seed, {name: truth(name) for name in cases}), cases, reps, n_jobs)
    return summarize(runs, ["case"])[["rmse", "std_err", "coverage", "length", "refused"]]
