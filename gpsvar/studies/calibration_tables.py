"""Tables of the calibration study's runs, with Monte Carlo errors."""

import numpy as np
import pandas as pd


def slope_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The paper's eTable 1: quartiles of −(change in effect error) / (change in calibration error).

    A slope is negative where the two errors move together.
    """
    slopes = -(runs["error_after"] - runs["error_before"]) / (runs["ici_after"] - runs["ici_before"])
    groups = slopes.groupby(runs["scores"], sort=False)
    table = pd.DataFrame({"q1": groups.quantile(0.25), "median": groups.median(), "q3": groups.quantile(0.75)})
    return table.assign(median_se=groups.agg(_median_error))


def _median_error(values: pd.Series) -> float:
    """The share of values below the true median has a standard error of 1/(2√n). This is it in their units."""
    step = 0.5 / np.sqrt(len(values))
    return float(values.quantile(0.5 + step) - values.quantile(0.5 - step)) / 2


def change_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each measure's mean before and after calibration.

    `error_se` and `imbalance_se` are the Monte Carlo errors of the change. `helped` is the share of data sets
    in which the effect's error fell by more than rounding.
    """
    keys = [runs[name] for name in ("setting", "estimator", "calibration", "scores") if name in runs]
    columns = {}
    for measure in ("ici", "error", "imbalance"):
        before, after = runs[f"{measure}_before"], runs[f"{measure}_after"]
        for stage in (before, after):
            columns[stage.name] = stage.groupby(keys, sort=False).mean()
        if measure != "ici":
            columns[f"{measure}_se"] = (after - before).groupby(keys, sort=False).sem()
    helped = runs["error_after"] < runs["error_before"] - 1e-9
    table = pd.DataFrame(columns).assign(helped=helped.groupby(keys, sort=False).mean())
    # Rows of one setting, estimator and calibration stand together, in the order in which they were run.
    order = [pd.factorize(table.index.get_level_values(key.name))[0] for key in reversed(keys)]
    return table.iloc[np.lexsort(order)]


def curve_table(curves: pd.DataFrame) -> pd.DataFrame:
    """The mean calibration error of the curves of `curve_study`."""
    each = curves.drop_duplicates(["rep", "scores", "stage"])
    return each.pivot_table("ici", "scores", "stage", sort=False).add_prefix("ici_").rename_axis(columns=None)
