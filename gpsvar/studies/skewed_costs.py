"""How often the default curve's band, and the default effect's interval, cover the means of a log-normal cost."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.studies.replicates import replicate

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


def _run(rng: Generator, log_sd: float, family: str | None) -> pd.DataFrame:
    data, base = simulate(rng, log_sd), base_mean(log_sd)
    curve = gv.GPSModel.from_formula("dose ~ x + z", data).fit().weight().dose_response("cost", family=family)
    frame = curve.summary_frame()
    truth = pd.Series(base * np.exp(SLOPE * (curve.doses - 8)), index=frame.index)
    effect = gv.PropensityModel.from_formula("treated ~ x + z", data).fit().weight().effect("bill", family=family)
    difference, ratio = effect.contrast(), effect.contrast(scale="ratio")
    scores = {
        "band": truth.between(frame["band_lower"], frame["band_upper"]).all(),
        "pointwise": truth.between(frame["ci_lower"], frame["ci_upper"]).mean(),
        "length": (frame["ci_upper"] - frame["ci_lower"]).mean(),
        "difference": difference["ci_lower"] <= base * np.expm1(EFFECT) <= difference["ci_upper"],
        "ratio": ratio["ci_lower"] <= np.exp(EFFECT) <= ratio["ci_upper"],
    }
    return pd.DataFrame([scores], dtype=float)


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

    def scores(log_sd: float) -> pd.Series:
        runs = replicate(lambda rng: _run(rng, log_sd, family), f"Log-sd {log_sd:g}", reps, seed, n_jobs)
        return runs.drop(columns="rep").mean()

    return pd.DataFrame([scores(log_sd) for log_sd in log_sds], index=pd.Index(log_sds, name="log_sd"))
