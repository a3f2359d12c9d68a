"""The size and power of the curve's tests, and the coverage of its slopes."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pandas as pd
import statsmodels.api as sm

from gpsvar.data.errors import check_count
from gpsvar.numerics.parallel import parallel_map
from gpsvar.studies.accuracy import Case, analyse
from gpsvar.studies.poster_data import NAMES
from gpsvar.studies.scenarios import population, simulate, truth

CASES = (
    Case("no effect", 200),
    *(Case(f"no effect, {kind}", 1000) for kind in ("tangled", "binary", "clusters", "smokers")),
    Case("no effect, rare", 2000),
    Case("no effect", 500, "linear terms only"),
    Case("no effect", 500, "no outcome model"),
    *(Case(name, 500) for name in ("faint line", "U shape", "modified line", "line of counts", "plain")),
    *(Case(name, 1000) for name in ("kink", "smokers", "binary outcome")),
    Case("plain", 1000, "linear terms only"),
    Case("plain", 1000, "no outcome model"),
)


@cache
def true_slopes(name: str) -> pd.Series:
    """At a dozen of the doses of `truth`, but for the lowest, which may be a heap."""
    doses, curve, step = truth(name).index.to_numpy()[1:], population(name).curve, 1e-4
    doses = doses[:: max(len(doses) // 12, 1)]
    return pd.Series((curve(doses + step) - curve(doses - step)) / (2 * step), index=doses)


def _replicate(case: Case, true: pd.Series, seed: int) -> dict[str, float]:
    data = simulate(case.scenario, case.n, seed)
    curve, true = analyse(case, data, true)
    slopes = curve.slopes().set_axis(true.index)
    line = sm.OLS(data["y"].astype(float), sm.add_constant(data[["w", *NAMES]])).fit()
    return {
        "flat": curve.test_flat().pvalue < 0.05,
        "least_squares": line.pvalues["w"] < 0.05,
        "linear": curve.test_linear().pvalue < 0.05,
        "coverage": true.between(slopes["ci_lower"], slopes["ci_upper"]).mean(),
        "band": true.between(slopes["band_lower"], slopes["band_upper"]).all(),
        "rmse": np.mean((slopes["estimate"] - true) ** 2),
        "std_err": slopes["std_err"].mean(),
    }


def shape_study(
    *, reps: int = 500, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case] = CASES
) -> pd.DataFrame:
    """A row for each case, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    `flat` and `linear` are how often those tests reject at 5%, and `least_squares` how often the dose's t test does
    in a linear regression. The other columns are of the slopes.
    """
    check_count("reps", reps, 1)
    rows = []
    for case in cases:
        run = partial(_replicate, case, true_slopes(case.scenario))
        runs = parallel_map(run, range(seed, seed + reps), n_jobs=n_jobs, label=case.scenario)
        rows.append(pd.DataFrame(runs).mean())
    table = pd.DataFrame(rows, index=pd.MultiIndex.from_tuples(cases, names=Case._fields))
    return table.assign(rmse=np.sqrt(table["rmse"]))
