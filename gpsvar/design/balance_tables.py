"""The numbers in a balance report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from gpsvar.data.estimands import Estimand
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import Sample
from gpsvar.design.balance import Tables
from gpsvar.design.dose_balance import DoseBalance
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.imbalance import describe, dose_correlations, ks_distances, two_valued
from gpsvar.numerics.moments import effective_sample_size


def arm_statistics(x: FloatArray, sample: Sample, weights: FloatArray, estimand: Estimand) -> dict[str, FloatArray]:
    """The means, spreads and standardized mean differences of two arms, each as two rows: before and after."""
    binary, treated = two_valued(x), sample.treatment
    (mean_1, sd_1), (mean_0, sd_0) = (
        np.stack([describe(x, w * arm, binary) for w in (sample.weights, weights)], axis=1)
        for arm in (treated, 1 - treated)
    )
    if estimand.follows_chances:
        scale = describe(x, weights, binary)[1]
    elif estimand.focal is None:
        scale = np.sqrt((sd_1[0] ** 2 + sd_0[0] ** 2) / 2)
    else:
        scale = (sd_0, sd_1)[estimand.focal][0]
    if not scale.all():  # such as a level that the focal arm never has
        scale = np.where(scale > 0, scale, describe(x, sample.weights, binary)[1])
    ratio = np.divide(sd_1**2, sd_0**2, out=np.full_like(sd_0, np.nan), where=~binary & (sd_0 > 0))
    return {
        "": (mean_1 - mean_0) / np.where(scale > 0, scale, np.inf),
        "mean_treated_": mean_1,
        "mean_control_": mean_0,
        "sd_treated_": sd_1,
        "sd_control_": sd_0,
        "variance_ratio_": ratio,
    }


def arm_tables(covariates: Matrix, sample: Sample, weights: FloatArray, estimand: Estimand) -> Tables:
    statistics = arm_statistics(covariates.values, sample, weights, estimand)
    statistics["ks_"] = ks_distances(covariates.values, sample.treatment == 1, sample.weights, weights)
    return Tables(_table(covariates, statistics), arm_counts(sample, weights))


def dose_tables(balance: DoseBalance) -> Tables:
    covariates, sample = balance.covariates, balance.sample
    before = dose_correlations(covariates.values, sample.treatment, sample.weights)
    plain, spread, whitened = np.stack([before, balance.correlations], axis=1)
    table = _table(covariates, {"": plain, "spread_correlation_": spread, "whitened_correlation_": whitened})
    names, rows, sign = _every_level(covariates)
    by_dose = pd.DataFrame(
        balance.along[:, rows] * sign, index=pd.Index(balance.doses, name=sample.name), columns=names
    )
    return Tables(table, dose_counts(sample, balance.shares), by_dose, balance.findings())


def arm_counts(sample: Sample, weights: FloatArray) -> pd.DataFrame:
    return _counts(sample, weights, {"treated": sample.treatment == 1, "control": sample.treatment == 0})


def dose_counts(sample: Sample, weights: FloatArray) -> pd.DataFrame:
    return _counts(sample, weights, {"all": np.ones(len(sample), dtype=bool)})


def _counts(sample: Sample, weights: FloatArray, groups: Mapping[str, BoolArray]) -> pd.DataFrame:
    rows = [
        (g.sum(), np.count_nonzero(weights * g), *(effective_sample_size(w * g) for w in (sample.weights, weights)))
        for g in groups.values()
    ]
    return pd.DataFrame(rows, index=list(groups), columns=["rows", "used", "ess_before", "ess_after"])


def _every_level(covariates: Matrix) -> tuple[pd.Index, list[int], FloatArray]:
    """Each row's name, the column behind it, and −1 if it is the other level of that column's factor."""
    rows = [
        (name, j, sign)
        for j, column in enumerate(covariates.columns)
        for name, sign in ((column.complement, -1.0), (column.name, 1.0))
        if name is not None
    ]
    return (pd.Index([r[0] for r in rows], name="covariate"), [r[1] for r in rows], np.array([r[2] for r in rows]))


def _table(covariates: Matrix, statistics: Mapping[str, FloatArray]) -> pd.DataFrame:
    names, rows, sign = _every_level(covariates)
    columns = {}
    for prefix, pair in statistics.items():
        values = pair[:, rows]
        if prefix.startswith("mean"):
            values = np.where(sign > 0, values, 1 - values)
        elif prefix == "" or "correlation" in prefix:
            values = values * sign
        columns[f"{prefix}before"], columns[f"{prefix}after"] = values
    return pd.DataFrame(columns, index=names)
