"""The coverage of pooled intervals, when a confounder has gaps and is imputed as the manual shows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.imputation.mice import MICEData

import gpsvar as gv
from gpsvar.studies.replicates import replicate

ROWS, IMPUTATIONS = 400, 10
DOSES = np.linspace(-1.5, 1.5, 7)


def simulate(question: str, rng: np.random.Generator) -> pd.DataFrame:
    """A unit of treatment adds 1 to the outcome. The treatment and the outcome make about 30% of x missing."""
    x, z = rng.normal(size=(2, ROWS))
    lean = 0.6 * x + 0.3 * z
    a = 1.0 * (rng.random(ROWS) < special.expit(lean)) if question == "effect" else lean + rng.normal(size=ROWS)
    y = a + x + 0.5 * z + rng.normal(size=ROWS)
    gaps = rng.random(ROWS) < special.expit(-1 + 0.4 * (a - a.mean()) + 0.4 * (y - y.mean()))
    return pd.DataFrame({"a": a, "y": y, "x": np.where(gaps, np.nan, x), "z": z})


def analyse(question: str, data: pd.DataFrame) -> Any:
    if question == "effect":
        return gv.PropensityModel.from_formula("a ~ x + z", data).fit().weight().effect("y ~ x + z")
    design = gv.GPSModel.from_formula("a ~ x + z", data).fit().weight()
    return design.dose_response("y ~ x + z", doses=DOSES.clip(data["a"].min(), data["a"].max()))


def _errors(question: str, result: Any) -> pd.DataFrame:
    frame = result.summary_frame()
    frame, truth = (frame.loc[["difference"]], 1) if question == "effect" else (frame, result.doses)
    found = {
        "error": frame["estimate"] - truth,
        "std_err": frame["std_err"],
        "coverage": (frame["ci_lower"] <= truth) & (truth <= frame["ci_upper"]),
        "band": np.nan,
    }
    if question == "curve":
        found["band"] = float(((frame["band_lower"] <= truth) & (truth <= frame["band_upper"])).all())
    return pd.DataFrame(found)


def _run(question: str, rng: np.random.Generator) -> pd.DataFrame:
    data = simulate(question, rng)
    imputer, members = MICEData(data, k_pmm=5, rng=rng), []
    for _ in range(IMPUTATIONS):
        imputer.update_all(1)  # with gaps in one column, each round is a fresh draw
        members.append(analyse(question, imputer.data.copy()))
    results = {
        "pooled": gv.pool(members),
        "one imputation": members[0],
        "complete rows": analyse(question, data.dropna()),
    }
    return pd.concat([_errors(question, result).assign(analysis=name) for name, result in results.items()])


def imputation_study(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, questions: Sequence[str] = ("effect", "curve")
) -> pd.DataFrame:
    """A row for each question and analysis. A curve's figures are over its doses, and `band` for them all at once."""
    tables = {}
    for question in questions:
        runs = replicate(partial(_run, question), question, reps, seed, n_jobs)
        runs = runs.assign(rmse=runs["error"] ** 2).rename(columns={"error": "bias"})
        means = runs.groupby("analysis", sort=False)[["bias", "rmse", "std_err", "coverage", "band"]].mean()
        tables[question] = means.assign(rmse=np.sqrt(means["rmse"]))
    return pd.concat(tables, names=["question"])
