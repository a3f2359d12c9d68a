"""How often the default curve's band, and the default effect's interval, cover the means of a log-normal cost."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.studies.runner import Analysis, Scenario, along_doses, average, run

ROWS = 2000
SLOPE, EFFECT = 0.1, 0.3  # on the log of the cost: of a unit of dose, and of the treatment


def simulate(rng: Generator, log_sd: float, rows: int = ROWS) -> pd.DataFrame:
    """Two confounders, a `dose` with its `cost`, and a treatment `treated` with its `bill`."""
    x, z, spread, noise = rng.standard_normal((4, rows))
    dose, treated = 8 + 0.8 * x + 0.5 * z + 2 * spread, rng.random(rows) < expit(-1.5 + 0.8 * x + 0.5 * z)
    base = np.exp(0.3 * x + 0.2 * z + log_sd * noise)
    outcomes = {"cost": base * np.exp(SLOPE * (dose - 8)), "bill": base * np.exp(EFFECT * treated)}
    return pd.DataFrame({"x": x, "z": z, "dose": dose, "treated": treated, **outcomes})


def base_mean(log_sd: float) -> float:
    """The mean cost at a dose of 8, and the mean bill with no treatment."""
    return float(np.exp((0.3**2 + 0.2**2 + log_sd**2) / 2))


class Results(NamedTuple):
    curve: Any
    effect: Any


def _results(family: str | None, data: pd.DataFrame) -> Results:
    doses = gv.GPSModel.from_formula("dose ~ x + z", data).fit().weight()
    arms = gv.PropensityModel.from_formula("treated ~ x + z", data).fit().weight()
    return Results(doses.dose_response("cost", family=family), arms.effect("bill", family=family))


def _scenario(log_sd: float, family: str | None) -> Scenario:
    base = base_mean(log_sd)
    return Scenario(
        simulate=partial(simulate, log_sd=log_sd),
        fit=partial(_results, family),
        analyses={
            "curve": Analysis(lambda fit: along_doses(fit.curve), lambda doses: base * np.exp(SLOPE * (doses - 8))),
            "difference": Analysis(lambda fit: fit.effect.contrast(), base * np.expm1(EFFECT)),
            "ratio": Analysis(lambda fit: fit.effect.contrast(scale="ratio"), np.exp(EFFECT)),
        },
    )


def skewed_costs(
    *,
    reps: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    log_sds: Sequence[float] = (1, 1.5),
    family: str | None = None,
) -> pd.DataFrame:
    """A row for each standard deviation of the log cost, over data sets of 2,000 rows.

    `band` and `pointwise` are the curve's coverage, and `length` that of its pointwise intervals. `difference` and
    `ratio` are the coverage for two arms.
    """
    by = ["log_sd", "analysis"]
    runs = run({log_sd: _scenario(log_sd, family) for log_sd in log_sds}, by, reps, seed, n_jobs)
    table = average(runs, by, ["band", "covered", "length"])
    curve, difference, ratio = (table.xs(name, level="analysis") for name in ("curve", "difference", "ratio"))
    curve = curve.rename(columns={"covered": "pointwise"})
    return curve.assign(difference=difference["covered"], ratio=ratio["covered"])
