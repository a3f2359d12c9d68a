"""Two real data sets in which the dose's variance is not constant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.data.errors import require
from gpsvar.studies.replicates import stacked


@dataclass(frozen=True)
class Application:
    """A question about real data. Curves run between two doses, and are relative to the first."""

    load: Callable[[], pd.DataFrame]
    formula: str
    variance: Any
    outcome: str
    doses: tuple[float, float]
    labels: tuple[str, str]


def load_mroz() -> pd.DataFrame:
    """753 married women in the Panel Study of Income Dynamics (Mroz, 1987), as causaldata ships them.

    `inc` is the family's other income in thousands of dollars, and `lfp` whether the woman was in the labour force.
    """
    data = require("causaldata", extra="examples").Mroz.load_pandas().data
    return data[["lfp", "inc", "k5", "k618", "age", "wc", "hc"]]


APPLICATIONS = {
    "NHEFS": Application(
        lambda: gv.datasets.load_nhefs().query("qsmk == 0"),
        "smkintensity82_71 ~ sex + race + age + C(education) + smokeintensity + smokeyrs + C(exercise)"
        " + C(active) + wt71",
        "~ log(smokeintensity)",
        "wt82_71",
        (0, -15),
        ("Change in cigarettes a day", "Weight gain, against no change (kg)"),
    ),
    "Mroz": Application(
        load_mroz,
        "inc ~ k5 + k618 + age + wc + hc",
        gv.variance.Power(),
        "lfp",
        (10, 30),
        ("Family's other income ($1,000)", "Share in the labour force, against $10,000"),
    ),
}

# Whether the variance is fitted, and the design.
ANALYSES: dict[str, tuple[bool, Callable[[gv.GPSResults], Any]]] = {
    "weighting, constant variance": (False, gv.GPSResults.weight),
    "weighting, fitted variance": (True, gv.GPSResults.weight),
    "matching, fitted variance": (True, gv.GPSResults.match),
}


def _fit(application: Application, analysis: str, data: pd.DataFrame) -> tuple[gv.GPSResults, Any]:
    fitted, design = ANALYSES[analysis]
    variance = application.variance if fitted else "~ 1"
    fit = gv.GPSModel.from_formula(application.formula, data, variance=variance).fit()
    return fit, design(fit)


def _curve(application: Application, design: Any) -> pd.DataFrame:
    doses = np.linspace(*application.doses, 21)
    return design.dose_response(application.outcome, doses=doses, reference=doses[0]).summary_frame()


def _estimates(application: Application, analysis: str, data: pd.DataFrame) -> pd.Series:
    return _curve(application, _fit(application, analysis, data)[1])["estimate"]


def application_study(*, reps: int = 200, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """Doubly robust curves with a constant and a fitted variance, on NHEFS and on Mroz's data.

    There is a row for each `data` set, `analysis` and `dose`. Beside the curve's `std_err` is `bootstrap_se`, from
    `reps` repeats of the whole analysis. The other columns describe the treatment model and the design.
    """

    def analyse(application: Application, analysis: str) -> pd.DataFrame:
        data = application.load()
        fit, design = _fit(application, analysis, data)
        balance = design.balance()
        repeats = gv.bootstrap(partial(_estimates, application, analysis), data, reps=reps, seed=seed, n_jobs=n_jobs)
        curve = _curve(application, design)[["estimate", "std_err", "ci_lower", "ci_upper"]]
        return (
            curve.rename_axis("dose")
            .reset_index()
            .assign(
                bootstrap_se=repeats.summary_frame()["std_err"].to_numpy(),
                aic=fit.aic,
                variance_pvalue=fit.test_variance().pvalue,
                ess=design.ess,
                correlation=balance.max_abs,
                spread_correlation=balance.table["spread_correlation_after"].abs().max(),
            )
        )

    frames = {
        name: stacked({analysis: analyse(application, analysis) for analysis in ANALYSES}, "analysis")
        for name, application in APPLICATIONS.items()
    }
    return stacked(frames, "data")


def application_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each analysis at the dose furthest from its reference."""
    return runs.groupby(["data", "analysis"], sort=False).last().drop(columns=["ci_lower", "ci_upper"])
