"""The numbers in a balance report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from gpsvar.data.estimands import Estimand
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import Sample
from gpsvar.design.balance import THRESHOLD, Tables
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.imbalance import describe, dose_correlations, ks_distances, two_valued
from gpsvar.numerics.kernels import Smoother, reference_bandwidth
from gpsvar.numerics.moments import effective_sample_size, mean_and_sd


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


def dose_tables(covariates: Matrix, sample: Sample, weights: FloatArray, doses: FloatArray) -> Tables:
    x, dose = covariates.values, sample.treatment
    plain, spread, whitened = np.stack([dose_correlations(x, dose, w) for w in (sample.weights, weights)], axis=1)
    table = _table(covariates, {"": plain, "spread_correlation_": spread, "whitened_correlation_": whitened})
    by_dose, notes = along_dose(covariates, sample, weights, doses)
    return Tables(table, dose_counts(sample, weights), by_dose, notes)


def along_dose(
    covariates: Matrix, sample: Sample, weights: FloatArray, doses: FloatArray
) -> tuple[pd.DataFrame, list[str]]:
    """Standardized differences near each dose, and a note if one exceeds the threshold by more than chance."""
    x, smoother = covariates.values, Smoother.of(sample.treatment, weights / weights.sum())
    kernel = smoother.tables(doses, 2 * reference_bandwidth(sample.treatment, sample.weights))[0]
    totals = np.reshape([smoother.totals(column) for column in x.T], (x.shape[1], len(kernel)))
    mean, sd = mean_and_sd(x, sample.weights)
    along, notes = ((totals @ kernel).T - mean) / sd, []
    excess = np.abs(along) - 3 * np.sqrt(smoother.totals(smoother.weights) @ kernel**2)[:, None]
    if excess.max(initial=0) > THRESHOLD:
        at, j = np.unravel_index(excess.argmax(), excess.shape)
        notes.append(
            f"The design is not balanced along the dose: near {doses[at]:.4g}, {covariates.names[j]} is "
            f"{abs(along[at, j]):.2f} standard deviations from its mean. Only an outcome model can correct that."
        )
    names, rows, sign = _every_level(covariates)
    return pd.DataFrame(along[:, rows] * sign, index=pd.Index(doses, name=sample.name), columns=names), notes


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
