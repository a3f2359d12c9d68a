"""Estimates and their intervals, set against a known truth."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.data.errors import check_count, quietly
from gpsvar.numerics.parallel import parallel_map

Row = dict[str, Any]
ANSWER = ["estimate", "std_err", "ci_lower", "ci_upper"]


def main_effects(data: pd.DataFrame) -> str:
    """The right side of a formula with every simulated covariate: those whose names start with x."""
    return " + ".join(name for name in data if name.startswith("x"))


def answer(effect: Any) -> Row:
    """An effect's difference in means, under the names in `ANSWER`."""
    return dict(zip(ANSWER, (effect.estimate, effect.std_err, *effect.conf_int()), strict=True))


def beside_truth(frame: pd.DataFrame, truth: Any) -> list[Row]:
    """A frame's estimates, each with its `truth`. `band` is whether any band of the frame holds it throughout."""
    rows = frame[ANSWER].assign(truth=np.broadcast_to(truth, len(frame)))
    if "band_lower" in frame:
        rows["band"] = float(rows["truth"].between(frame["band_lower"], frame["band_upper"]).all())
    return rows.to_dict("records")


def attempt(analysis: Callable[[], list[Row]]) -> list[Row]:
    """The rows of an analysis, or one row of gaps if gpsvar refuses it. Any other error is a fault, and is raised."""
    try:
        with quietly():
            return analysis()
    except gv.InputError:
        return [dict.fromkeys(ANSWER, np.nan)]


def collect[Case](
    run: Callable[[Case, int], list[Row]], cases: Sequence[Case], reps: int, n_jobs: int | None
) -> pd.DataFrame:
    """The rows of ``run(case, rep)`` for every case and replicate, with the columns `case` and `rep`."""
    check_count("reps", reps, 1)
    if not cases:
        raise gv.InputError("cases is empty. Name at least one.")
    tasks = [(case, rep) for case in cases for rep in range(reps)]
    results = parallel_map(lambda task: run(*task), tasks, n_jobs=n_jobs, label="Replicates")
    return pd.DataFrame(
        {"case": case, "rep": rep, **row} for (case, rep), rows in zip(tasks, results, strict=True) for row in rows
    )


def summarize(runs: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """A row for each group of `runs`, which has the columns `rep`, `truth` and those of `ANSWER`.

    `refused` counts the replicates with no estimate, and the other figures are over the rest: the errors' mean
    (`bias`), `sd`, `rmse` and `worst`, the mean `std_err`, and the intervals' `coverage` and mean `length`.
    An estimate with no interval counts as not covered.
    """
    error, refused = runs["estimate"] - runs["truth"], runs["estimate"].isna()
    scored = runs.assign(
        refused=runs["rep"].where(refused),
        error=error,
        size=error.abs(),
        square=error**2,
        covered=runs["truth"].between(runs["ci_lower"], runs["ci_upper"]).astype(float).mask(refused),
        length=runs["ci_upper"] - runs["ci_lower"],
    )
    table = scored.groupby(by, sort=False).agg(
        refused=("refused", "nunique"),
        bias=("error", "mean"),
        sd=("error", "std"),
        rmse=("square", "mean"),
        worst=("size", "max"),
        std_err=("std_err", "mean"),
        coverage=("covered", "mean"),
        length=("length", "mean"),
    )
    return table.assign(rmse=np.sqrt(table["rmse"]))
