"""How often 95% intervals cover the truth in a stratified, clustered and weighted survey."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.studies.runner import Analysis, Row, Scenario, answer, evaluate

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


class Fits(NamedTuple):
    """The two treatment models and their weights, and the arms' weights with the strata ignored."""

    logit: Any
    gps: Any
    arms: Any
    doses: Any
    unstratified: Any


def _fits(data: pd.DataFrame) -> Fits:
    logit = gv.PropensityModel.from_formula("treated ~ x + old", data, **SURVEY).fit()
    gps = gv.GPSModel.from_formula("dose ~ x + old", data, variance="~ 1", **SURVEY).fit()
    naive = gv.PropensityModel.from_formula("treated ~ x + old", data, sampling_weights="weight", cluster="psu").fit()
    return Fits(logit, gps, logit.weight(), gps.weight(), naive.weight())


def _coefficient(fit: Any) -> Row:
    lower, upper = fit.conf_int().loc["x"]
    return {"estimate": fit.params["x"], "std_err": fit.bse["x"], "ci_lower": lower, "ci_upper": upper}


SCENARIO = Scenario(
    simulate=simulate,
    fit=_fits,
    analyses={
        "logit coefficient": Analysis(lambda fits: _coefficient(fits.logit), 0.5),
        "GPS coefficient": Analysis(lambda fits: _coefficient(fits.gps), 0.5),
        "effect": Analysis(lambda fits: answer(fits.arms.effect("y")), 1 + OLD),
        "effect, design alone": Analysis(lambda fits: answer(fits.arms.effect("y ~ 1")), 1 + OLD),
        "effect in a subgroup": Analysis(lambda fits: fits.arms.effect("y ~ x", by="old").contrast().loc[True], 2),
        "trend": Analysis(lambda fits: answer(fits.doses.trend("response ~ x + old")), SLOPE),
        "policy": Analysis(lambda fits: answer(fits.doses.policy("response ~ x + old", shift=0.5)), SLOPE / 2),
        "effect, strata ignored": Analysis(lambda fits: answer(fits.unstratified.effect("y ~ x + old")), 1 + OLD),
    },
)


def survey_coverage(*, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A row for each result: its bias, true spread and mean standard error, and its coverage and length."""
    return evaluate(SCENARIO, ["result"], reps, seed, n_jobs)[["bias", "sd", "std_err", "coverage", "length"]]
