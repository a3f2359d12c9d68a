"""The coverage of pooled intervals, when a confounder has gaps and is imputed as the manual shows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.imputation.mice import MICEData

import gpsvar as gv
from gpsvar.studies.intervals import Row, beside_truth, summarize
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


def _rows(question: str, result: Any) -> list[Row]:
    frame = result.summary_frame()
    return beside_truth(frame.loc[["difference"]], 1) if question == "effect" else beside_truth(frame, result.doses)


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
    return pd.DataFrame(
        {"analysis": name, "band": np.nan} | row for name, result in results.items() for row in _rows(question, result)
    )


def imputation_study(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, questions: Sequence[str] = ("effect", "curve")
) -> pd.DataFrame:
    """A row for each question and analysis. A curve's figures are over its doses, and `band` for them all at once."""
    tables = {}
    for question in questions:
        runs = replicate(partial(_run, question), question, reps, seed, n_jobs)
        table = summarize(runs, ["analysis"])[["bias", "rmse", "std_err", "coverage"]]
        tables[question] = table.join(runs.groupby("analysis")["band"].mean())
    return pd.concat(tables, names=["question"])
