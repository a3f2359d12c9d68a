"""How often 95% intervals cover the truth in a stratified, clustered and weighted survey."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.errors import quietly
from gpsvar.studies.intervals import summarize
from gpsvar.studies.replicates import replicate

STRATA, CLUSTERS, ROWS = 15, 2, 50  # as in a cycle of NHANES; the rows are those of each cluster
SURVEY = {"sampling_weights": "weight", "cluster": "psu", "survey_strata": "stratum"}
OLD, OLD_SAMPLED = 0.25, 0.5  # their share of the population, and of the sample
SLOPE = 0.5


def simulate(rng: Generator) -> pd.DataFrame:
    """Strata and clusters shift a confounder and the effects. The old, who gain more, are oversampled."""
    cluster = np.arange(STRATA * CLUSTERS).repeat(ROWS)
    stratum, n = cluster // CLUSTERS, len(cluster)
    place = np.linspace(-1, 1, STRATA)[stratum]
    shift, level, gain = rng.standard_normal((3, STRATA * CLUSTERS))[:, cluster]
    own, spread, noise = rng.standard_normal((3, n))
    x, old = place / 2 + 0.3 * shift + own, rng.random(n) < OLD_SAMPLED
    treated, dose = rng.random(n) < expit(-0.5 + 0.5 * x + 0.5 * old), 0.5 * x + 0.5 * old + spread
    base, departure = x + old + place + 0.3 * level + noise, 0.5 * place + 0.2 * gain
    return pd.DataFrame(
        {
            "stratum": stratum,
            "psu": cluster % CLUSTERS,
            "weight": np.where(old, OLD / OLD_SAMPLED, (1 - OLD) / (1 - OLD_SAMPLED)),
            "x": x,
            "old": old,
            "treated": treated,
            "dose": dose,
            "y": base + treated * (1 + old + departure),
            "response": base + dose * (SLOPE + departure / 2),
        }
    )


def _run(rng: Generator) -> pd.DataFrame:
    data = simulate(rng)
    fit = gv.PropensityModel.from_formula("treated ~ x + old", data, **SURVEY).fit()
    gps = gv.GPSModel.from_formula("dose ~ x + old", data, variance="~ 1", **SURVEY).fit()
    with quietly():
        naive = gv.PropensityModel.from_formula(
            "treated ~ x + old", data, sampling_weights="weight", cluster="psu"
        ).fit()
    arms, doses, written = fit.weight(), gps.weight(), "response ~ x + old"
    results = {
        "logit coefficient": (0.5, _coefficient(fit)),
        "GPS coefficient": (0.5, _coefficient(gps)),
        "effect": (1 + OLD, arms.effect("y").contrast()),
        "effect, design alone": (1 + OLD, arms.effect("y ~ 1").contrast()),
        "effect in a subgroup": (2, arms.effect("y ~ x", by="old").contrast().loc[True]),
        "trend": (SLOPE, doses.trend(written).summary_frame().loc["difference"]),
        "policy": (SLOPE / 2, doses.policy(written, shift=0.5).summary_frame().loc["difference"]),
        "effect, strata ignored": (1 + OLD, naive.weight().effect("y ~ x + old").contrast()),
    }
    return pd.DataFrame({"result": name, "truth": truth, **row} for name, (truth, row) in results.items())


def _coefficient(fit: Any) -> dict[str, float]:
    lower, upper = fit.conf_int().loc["x"]
    return {"estimate": fit.params["x"], "std_err": fit.bse["x"], "ci_lower": lower, "ci_upper": upper}


def survey_coverage(*, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A row for each result: its bias, true spread and mean standard error, and its coverage and length."""
    table = summarize(replicate(_run, "Surveys", reps, seed, n_jobs), ["result"])
    return table[["bias", "sd", "std_err", "coverage", "length"]]
