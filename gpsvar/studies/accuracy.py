"""How close the dose-response curve comes to the truth, and how often its intervals and band hold."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.data.errors import check_count
from gpsvar.numerics.parallel import parallel_map
from gpsvar.studies.scenarios import FOR_TESTS, TERMS, WORLDS, World, simulate, truth


class Case(NamedTuple):
    """A scenario at one size, and a key of `ANALYSES`."""

    scenario: str
    n: int
    analysis: str = "default"


# The design and the outcome.
ANALYSES = {
    "default": ("weight", "y"),
    "matching": ("match", "y"),
    "linear terms only": ("weight", f"y ~ {TERMS}"),
    "x2 left out": ("weight", "y ~ x1 + x3 + x4 + x5 + x6"),
    "no outcome model": ("weight", "y ~ 1"),
}

BENCHMARK_CASES = (Case("poster", 200), *(Case(name, 1000) for name in ("poster", "spread", "wu", "misfit")))
SIZES = {
    "plain": (100, 1000, 10_000),
    "kink": (1000, 5000),
    "two kinks": (5000,),
    "rare outcome": (2000,),
    "dose by cluster": (400, 2000),
    "clustered counts": (2000,),
    "sampling weights": (2000,),
    "no effect": (200, 1000),
    "no effect, sampled": (2000,),
}
CASES = (
    *BENCHMARK_CASES,
    Case("misfit", 5000),
    *(Case(name, n) for name in WORLDS if name not in FOR_TESTS for n in SIZES.get(name, (1000,))),
    *(Case(name, 1000, "matching") for name in ("misfit", "plain", "binary outcome", "clusters", "no effect")),
    Case("misfit", 1000, "linear terms only"),
    Case("plain", 1000, "x2 left out"),
    *(Case(name, 1000, "no outcome model") for name in ("plain", "binary outcome", "clusters", "no effect")),
    *(Case("smokers", 1000, analysis) for analysis in ("matching", "linear terms only", "no outcome model")),
)


def analyse(case: Case, data: pd.DataFrame, true: pd.Series) -> tuple[Any, pd.Series]:
    """The case's curve at those doses of `true` that lie within the data, and the truth there."""
    world = WORLDS.get(case.scenario, World())
    design, outcome = ANALYSES[case.analysis]
    fit = gv.GPSModel.from_formula(
        f"w ~ {TERMS}",
        data,
        cluster="site" if world.cluster_size > 1 else None,
        sampling_weights="weight" if world.sampled else None,
    ).fit()
    true = true[(true.index >= data["w"].min()) & (true.index <= data["w"].max())]
    curve = getattr(fit, design)().dose_response(
        outcome, doses=true.index, person_time="years" if world.family == "poisson" else None
    )
    return curve, true


def _replicate(case: Case, true: pd.Series, seed: int) -> pd.DataFrame:
    curve, true = analyse(case, simulate(case.scenario, case.n, seed), true)
    frame = curve.summary_frame().set_axis(true.index)
    inside, overlap = true.between(frame["band_lower"], frame["band_upper"]), frame["unreachable"] < 0.01
    return pd.DataFrame(
        {
            "error": frame["estimate"] - true,
            "covered": true.between(frame["ci_lower"], frame["ci_upper"]),
            "band": inside.all(),
            "band_overlap": inside[overlap].all() if overlap.any() else np.nan,
            "overlap": overlap,
        }
    )


def _summarize(runs: list[pd.DataFrame]) -> dict[str, float]:
    every = pd.concat(runs).astype(float)
    by_dose = every.assign(square=every["error"] ** 2).groupby(level=0).mean()
    by_run = pd.DataFrame([run.iloc[0] for run in runs]).astype(float)
    return {
        "rmse": np.sqrt(by_dose["square"]).mean(),
        "bias": by_dose["error"].abs().mean(),
        "coverage": by_dose["covered"].mean(),
        "lowest": by_dose["covered"].min(),
        "band": by_run["band"].mean(),
        "band_overlap": by_run["band_overlap"].mean(),
        "overlap": by_dose["overlap"].mean(),
    }


def accuracy_study(
    *, reps: int = 500, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case] = CASES
) -> pd.DataFrame:
    """A row for each case, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    `rmse`, the absolute `bias` and the pointwise `coverage` are averaged over doses, and `lowest` is the coverage
    at the worst dose. `overlap` is the share of doses that under 1% of the population cannot reach. `band` is how
    often the band covers the whole curve, and `band_overlap` how often it covers those doses.
    """
    check_count("reps", reps, 1)
    rows = []
    for case in cases:
        run = partial(_replicate, case, truth(case.scenario))
        rows.append(_summarize(parallel_map(run, range(seed, seed + reps), n_jobs=n_jobs, label=case.scenario)))
    return pd.DataFrame(rows, index=pd.MultiIndex.from_tuples(cases, names=Case._fields))
