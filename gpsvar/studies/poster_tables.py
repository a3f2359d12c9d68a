"""Tables of the poster's runs, with Monte Carlo errors."""

import numpy as np
import pandas as pd


def metric_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The poster's two metrics, for each setting and method.

    `bias` is the mean over doses of the absolute bias, and `rmse` that of the root mean squared error, which the
    poster calls MSE. Each dose counts over the data sets that reach it. `rmse_gap` is the excess over the first
    method's, on the same data sets. The columns that end in ``_se`` are jackknife Monte Carlo errors.
    """
    rows = {}
    for setting, frame in runs.groupby("setting", sort=False):
        metrics = {method: _metrics(part) for method, part in frame.groupby("method", sort=False)}
        baseline = next(iter(metrics.values()))[1]
        for method, (bias, rmse) in metrics.items():
            row = {}
            for name, values in {"bias": bias, "rmse": rmse, "rmse_gap": rmse - baseline}.items():
                row[name], row[f"{name}_se"] = values[0], _jackknife_error(values[1:])
            rows[setting, method] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["setting", "method"])


def matching_table(runs: pd.DataFrame) -> pd.DataFrame:
    """`metric_table` for matching alone, and for bias-corrected matching."""
    outcomes = {"alone": "y ~ 1", "corrected": "y"}
    tables = {name: metric_table(runs[runs["outcome"] == outcome]) for name, outcome in outcomes.items()}
    return pd.concat(tables, names=["matching"])


def _metrics(runs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Bias and RMSE: first over all the data sets, then, if there are several, without each in turn."""
    errors = (runs["estimate"] - runs["truth"]).set_axis(pd.MultiIndex.from_frame(runs[["rep", "dose"]])).unstack()
    reached, values = errors.notna().to_numpy(float), errors.fillna(0).to_numpy()

    def sums(terms: np.ndarray) -> np.ndarray:
        total = terms.sum(axis=0, keepdims=True)
        return np.vstack([total, total - terms]) if len(terms) > 1 else total

    counts = sums(reached)
    weights = runs.groupby("dose")["weight"].first().to_numpy() * (counts > 0)
    mean, square = (sums(terms) / np.maximum(counts, 1) for terms in (values, values**2))
    return np.average(np.abs(mean), 1, weights), np.average(np.sqrt(square), 1, weights)


def _jackknife_error(left_out: np.ndarray) -> float:
    return float(np.sqrt((len(left_out) - 1) * left_out.var())) if len(left_out) else np.nan


def balance_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each method's mean absolute correlations, over covariates and data sets, with their Monte Carlo errors."""
    measures = ["correlation", "spread_correlation"]
    groups = runs.groupby(["method", "rep"], sort=False)[measures].mean().groupby("method", sort=False)
    return groups.mean().join(groups.sem().add_suffix("_se")).sort_index(axis=1)
