"""The experiments of Kim and Kim's poster, and of its future study.

Those on curves return *runs*: a row for each `setting`, data set (`rep`), `method`, `outcome` formula and `dose`,
with the `estimate`, the `truth` and the dose's `weight` in the metrics. `metric_table` summarises them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gaussian_kde

import gpsvar as gv
from gpsvar.studies.dose_settings import POSTER, SETTINGS, Setting
from gpsvar.studies.replicates import replicate, stacked

MATCHING = ("standard", "variance_metric", "variance_caliper")

# From a data set to each method's name, design and outcome.
type Methods = Callable[[Setting, pd.DataFrame], Iterator[tuple[str, Any, str]]]


def _fit(data: pd.DataFrame, variance: Any) -> gv.GPSResults:
    terms = " + ".join(data.columns.drop(["w", "y"]))
    return gv.GPSModel.from_formula(f"w ~ {terms}", data, variance=variance).fit()


def _poster_methods(setting: Setting, data: pd.DataFrame) -> Iterator[tuple[str, Any, str]]:
    fit = _fit(data, setting.variance)
    for name, model, method in (
        ("Prev", _fit(data, "~ 1"), "standard"),
        ("Method 1", fit, "variance_metric"),
        ("Method 2", fit, "variance_caliper"),
        ("standard matching", fit, "standard"),
    ):
        yield name, model.match(method=method, gps_weight=(0.6, 1)), "y ~ 1"  # the poster searches λ
    yield "bias-corrected matching", fit.match(), "y"
    yield "doubly robust weighting", fit.weight(), "y"
    yield "default", _fit(data, "auto").weight(), "y"


def _matching_methods(setting: Setting, data: pd.DataFrame) -> Iterator[tuple[str, Any, str]]:
    fit, width = _fit(data, setting.variance), np.ptp(data["w"])
    designs = {method: fit.match(method=method) for method in MATCHING}
    designs["standard, other grid"] = fit.match(
        method="standard", dose_caliper=[width / (2 * levels) for levels in (10, 20, 40)], gps_weight=(0.2, 0.6, 1)
    )
    for name, design in designs.items():
        for outcome in ("y ~ 1", "y"):
            yield name, design, outcome


def _settings(names: Sequence[str]) -> dict[str, Setting]:
    if unknown := set(names) - set(SETTINGS):
        raise gv.InputError(f"settings must be among {list(SETTINGS)}, not {sorted(unknown)}.")
    return {name: SETTINGS[name] for name in names}


def _doses(setting: Setting, full_range: bool) -> pd.DataFrame:
    """The doses at which curves are judged, from a population that is the same for every seed."""
    population = setting.simulate(np.random.default_rng(0), 100_000)["w"]
    if full_range:
        doses = np.linspace(population.min(), population.max(), 200)
        weights = gaussian_kde(population)(doses)
    else:
        doses, weights = np.linspace(population.quantile(0.05), population.quantile(0.95), 50), np.ones(50)
    return pd.DataFrame({"dose": doses, "weight": weights / weights.sum(), "truth": setting.curve(doses)})


def _curves(methods: Methods, setting: Setting, doses: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    data = setting.simulate(rng, setting.n)
    doses = doses[doses["dose"].between(data["w"].min(), data["w"].max())]
    frames = []
    for name, design, outcome in methods(setting, data):
        curve = design.dose_response(outcome, doses=doses["dose"]).summary_frame()
        frames.append(doses.assign(method=name, outcome=outcome, estimate=curve["estimate"].to_numpy()))
    return pd.concat(frames)


def _study(
    methods: Methods, settings: Sequence[str], full_range: bool, reps: int, seed: int, n_jobs: int | None
) -> pd.DataFrame:
    runs = {
        name: replicate(partial(_curves, methods, s, _doses(s, full_range)), name, reps, seed, n_jobs)
        for name, s in _settings(settings).items()
    }
    return stacked(runs, "setting")


def poster_study(
    *,
    settings: Sequence[str] = tuple(POSTER),
    full_range: bool = False,
    reps: int = 100,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The poster's three methods, with this library's beside them.

    "Prev" assumes a constant variance, and "default" lets gpsvar choose one. The others are given its true form.

    Parameters
    ----------
    settings : sequence of str
        Values of θ, such as ``"(0.3, 1.2, 1.2)"``. All of them draw on the same random numbers.
    full_range : bool
        Judge curves over every dose that a data set reaches, weighted by the dose's density, as the poster's
        future study proposes. Otherwise, over 50 equally weighted doses in the central 90%.
    reps, seed, n_jobs : int
        Data sets for each setting, their seed, and the processes that analyse them.

    Examples
    --------
    >>> list(poster_study(settings=["(0.3, 1.2, 1.2)"], reps=1))
    ['setting', 'rep', 'dose', 'weight', 'truth', 'method', 'outcome', 'estimate']
    """
    return _study(_poster_methods, settings, full_range, reps, seed, n_jobs)


def matching_study(
    *, settings: Sequence[str] = tuple(SETTINGS), reps: int = 100, seed: int = 0, n_jobs: int | None = None
) -> pd.DataFrame:
    """The three methods of ``match``, alone and bias-corrected, on the poster's settings and two others.

    Beside them is "standard" with another grid: 10, 20 or 40 levels, and λ of 0.2, 0.6 or 1.
    """
    return _study(_matching_methods, settings, False, reps, seed, n_jobs)


def balance_study(
    *, setting: str = next(iter(POSTER)), reps: int = 100, seed: int = 0, n_jobs: int | None = None
) -> pd.DataFrame:
    """Each covariate's absolute `correlation` with the dose, and `spread_correlation` with its squared deviation.

    There is a row for each data set (`rep`), `method` of `poster_study` and `covariate`.
    """
    chosen = _settings([setting])[setting]

    def sizes(table: pd.DataFrame, stage: str) -> pd.DataFrame:
        names = {stage: "correlation", f"spread_correlation_{stage}": "spread_correlation"}
        return table[list(names)].rename(columns=names).abs().reset_index()

    def run(rng: np.random.Generator) -> pd.DataFrame:
        methods = _poster_methods(chosen, chosen.simulate(rng, chosen.n))
        tables = {name: design.balance().table for name, design, _ in methods}
        frames = {name: sizes(table, "after") for name, table in tables.items()}
        return stacked({"unadjusted": sizes(tables["Prev"], "before")} | frames, "method")

    return replicate(run, "Balance", reps, seed, n_jobs)
