"""The default analysis on the 2016 Atlantic Causal Inference Conference competition, beside its entrants.

The data are those of Dorie, Hill, Shalit, Scott and Cervone (2019), which their R package aciccomp2016 makes.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.data.errors import listed, quietly
from gpsvar.studies.runner import ANSWER, answer, collect, main_effects, score, summarize

KEYS = ["setting", "replicate"]


def _table(path: Path, numbers: Sequence[str] = (), labels: Sequence[str] = ()) -> pd.DataFrame:
    try:
        table = pd.read_csv(path)
    except ValueError as error:
        raise gv.InputError(f"{path} cannot be read as CSV: {error}") from None
    if table.empty:
        raise gv.InputError(f"{path} has no rows.")
    if absent := [name for name in (*labels, *numbers) if name not in table]:
        raise gv.InputError(f"{path} must have the columns {listed([*labels, *numbers])}, but lacks {listed(absent)}.")
    if text := [name for name in numbers if not pd.api.types.is_numeric_dtype(table[name])]:
        raise gv.InputError(f"{path} must have only numbers in {listed(text)}.")
    return table


def _instances(path: Path, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(path) as arrays:
            a, y = arrays["a"].astype(float), arrays["y"].astype(float)
    except ValueError, KeyError, TypeError, EOFError, BadZipFile:
        raise gv.InputError(f"{path} must hold the numeric arrays 'a' and 'y', as numpy.savez writes them.") from None
    if not a.shape == y.shape == shape:
        raise gv.InputError(
            f"The arrays in {path} must have a row for each row of truth.csv and a column for each row of "
            f"covariates.csv. That is {shape}, but 'a' is {a.shape} and 'y' is {y.shape}."
        )
    if not (np.isin(a, (0, 1)).all() and np.isfinite(y).all() and y.std(axis=1).all()):
        raise gv.InputError(f"In {path}, 'a' must be 0 or 1, and 'y' must be finite and vary in each instance.")
    return a, y


def _truths(path: Path) -> pd.DataFrame:
    truths = _table(path, [*KEYS, "truth"])[[*KEYS, "truth"]]
    if truths.isna().any(axis=None) or truths.duplicated(KEYS).any():
        raise gv.InputError(f"{path} must have no gaps, and each setting and replicate only once.")
    return truths.assign(rep=range(len(truths)))


def _entrants(path: Path, truths: pd.DataFrame) -> pd.DataFrame:
    """Every entrant on every instance, with gaps where it gave no answer."""
    columns = [*KEYS, "estimate", "lower", "upper"]
    answers = _table(path, columns, ["method"])[["method", *columns]]
    if answers.duplicated(["method", *KEYS]).any():
        raise gv.InputError(f"{path} must have each method, setting and replicate only once.")
    every = answers[["method"]].drop_duplicates().merge(truths, how="cross")
    return every.merge(answers, how="left").rename(columns={"lower": "ci_lower", "upper": "ci_upper"})


def _instance(covariates: pd.DataFrame, a: np.ndarray, y: np.ndarray, method: str, k: int) -> pd.DataFrame:
    """The answer on the k-th instance, or gaps if it is refused."""
    formula, data = f"a ~ {main_effects(covariates)}", covariates.assign(a=a[k], y=y[k])
    try:
        with quietly():
            row = answer(gv.PropensityModel.from_formula(formula, data).fit().weight(estimand="ATT").effect("y"))
    except gv.InputError:
        row = dict.fromkeys(ANSWER, np.nan)
    return pd.DataFrame([row]).assign(method=method)


def acic_record(data: str | Path, *, n_jobs: int | None = None) -> pd.DataFrame:
    """Each method's ATT on each instance, with the `truth`, in standard deviations of that instance's outcome.

    The method "gpsvar" is the default ``effect`` after weighting by a GLM of main effects.

    Parameters
    ----------
    data : path
        A folder. ``covariates.csv`` has a row for each unit. ``truth.csv`` has a row for each instance, with its
        `setting`, `replicate` and `truth`, the sample's ATT. ``instances.npz`` has the arrays `a` and `y`, of
        instances by units. ``entrants.csv`` is optional, and has `method`, `setting`, `replicate`, `estimate`,
        `lower` and `upper`.
    """
    folder = Path(data)
    if not folder.is_dir():
        raise gv.InputError(f"There is no folder {folder}.")
    needed = ("covariates.csv", "instances.npz", "truth.csv")
    if absent := [name for name in needed if not (folder / name).is_file()]:
        raise gv.InputError(f"The folder must hold {listed(needed)}, but {folder} lacks {listed(absent)}.")
    covariates, truths = _table(folder / "covariates.csv"), _truths(folder / "truth.csv")
    covariates.columns = [f"x{j + 1}" for j in range(covariates.shape[1])]  # names that any formula can hold
    a, y = _instances(folder / "instances.npz", (len(truths), len(covariates)))
    entrants = [_entrants(path, truths)] if (path := folder / "entrants.csv").exists() else []

    ours = collect(partial(_instance, covariates, a, y), ["gpsvar"], len(truths), n_jobs)
    runs = pd.concat([ours[["method", "rep", *ANSWER]].merge(truths), *entrants], ignore_index=True)
    runs[[*ANSWER, "truth"]] /= y.std(axis=1, ddof=1)[runs["rep"], None]
    return runs


def record_table(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each method, from the lowest RMSE. All but `refused` are over the instances that it answered.

    gpsvar's intervals are for the population's ATT, so they are longer than those made for the sample's.
    """
    table = summarize(score(runs), ["method"]).assign(instances=runs["rep"].nunique())
    return table[["instances", "refused", "rmse", "worst", "coverage", "length"]].sort_values("rmse")
