"""How often the intervals and bands for a time to an event hold, for arms and for doses."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.intervals import Row, attempt, beside_truth, collect, main_effects, summarize
from gpsvar.studies.survival_scenarios import HORIZON, SCENARIOS, simulate, true_curve, true_risks, true_time_lost


class Case(NamedTuple):
    """A key of `SCENARIOS`, one of `DESIGNS`, and the outcome's right side. ``"~ ."`` writes out every covariate."""

    scenario: str
    design: str = "weights"
    terms: str = ""


DESIGNS = ("weights", "matching", "dose")
CASES = (
    *(
        Case(name, design, "~ ." if name == "curved hazard" else "")
        for design in ("weights", "dose")
        for name in SCENARIOS
    ),
    *(Case("closing date", design, "~ .") for design in ("weights", "dose")),
    Case("50 events", terms="~ 1"),
    *(Case("no effect", design, "~ 1") for design in ("weights", "matching")),
)


def _rows(quantity: str, frame: pd.DataFrame, truth: Any) -> list[Row]:
    return [{"quantity": quantity, **row} for row in beside_truth(frame, truth)]


def _arms(name: str, curves: Any, by_cause: bool) -> list[Row]:
    frame = curves.summary_frame()
    treated, control = (true_risks(name, arm, frame.index.unique(0)) for arm in (1, 0))
    truths = {"treated": treated, "control": control, "difference": treated - control}
    rows = [row for key, truth in truths.items() for row in _rows(key, frame.xs(key, level=1), truth)]
    rows.append(rows[-1] | {"quantity": "last difference", "band": np.nan})
    lost = true_time_lost(name, 1) - true_time_lost(name, 0)
    rows += _rows("restricted mean", curves.restricted_mean(HORIZON).loc[["difference"]], lost if by_cause else -lost)
    if name == "no effect":
        rows += _rows("hazard ratio", curves.hazard_ratio().to_frame().T, 1)
    rejects = float(curves.test_equal().pvalue < 0.05)
    return [row | {"rejects": rejects} if row["quantity"] == "difference" else row for row in rows]


def _replicate(seed: int, case: Case, rep: int) -> list[Row]:
    check_option("design", case.design, DESIGNS)
    data = simulate(case.scenario, seed + rep, dose=case.design == "dose")
    terms, site = main_effects(data), "site" if "site" in data else None
    outcome = f"Surv(time, status) {case.terms.replace('~ .', f'~ {terms}')}".strip()
    cause = None if SCENARIOS[case.scenario].competing is None else 1
    # The default times would stop at the median follow-up, and the trouble comes later.
    times = np.arange(1, 9) if SCENARIOS[case.scenario].closes else None

    def analysis() -> list[Row]:
        if case.design == "dose":
            weights = gv.GPSModel.from_formula(f"a ~ {terms}", data, cluster=site).fit().weight()
            curve = weights.dose_response(outcome, horizon=HORIZON, cause=cause).summary_frame()
            return _rows("curve", curve, true_curve(case.scenario, curve.index))
        fit = gv.PropensityModel.from_formula(f"a ~ {terms}", data, cluster=site).fit()
        design = fit.match() if case.design == "matching" else fit.weight()
        return _arms(case.scenario, design.survival(outcome, times, cause=cause), cause is not None)

    blank = {"quantity": "refused", "truth": np.nan, "band": np.nan, "rejects": np.nan}
    return [case._asdict() | blank | row for row in attempt(analysis)]


def survival_accuracy(
    *, reps: int = 400, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case | str] = CASES
) -> pd.DataFrame:
    """A row for each case and quantity, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    The treatment model has main effects, and a scenario's name stands for its default case. Figures are averaged
    over the default times or doses. `band` is the coverage of the band, and `rejects` how often ``test_equal`` does
    at 5%. Data sets with no estimate are counted in a row of their own.
    """
    chosen = [Case(case) if isinstance(case, str) else case for case in cases]
    runs, by = collect(partial(_replicate, seed), chosen, reps, n_jobs), [*Case._fields, "quantity"]
    whole = runs.drop_duplicates([*by, "rep"]).groupby(by, sort=False)[["band", "rejects"]].mean()
    return summarize(runs, by)[["bias", "rmse", "std_err", "coverage", "refused"]].join(whole)
