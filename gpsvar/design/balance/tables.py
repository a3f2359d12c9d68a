"""The numbers in a balance report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from gpsvar.data.estimands import Estimand
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import Labels
from gpsvar.data.sample import Sample
from gpsvar.description.design import BalanceDescription
from gpsvar.design.balance.along_dose import DoseBalance, Finding, sentences
from gpsvar.design.balance.covariate_names import CovariateNames
from gpsvar.design.balance.measures import (
    THRESHOLD,
    among_recorded,
    ks_distances,
    recorded_correlations,
    whitened_correlations,
)
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.moments import describe, effective_sample_size, two_valued
from gpsvar.numerics.partly_sparse import Block


@dataclass(frozen=True, eq=False)
class Tables:
    """One design's balance."""

    table: pd.DataFrame
    counts: pd.DataFrame
    names: CovariateNames
    by_dose: pd.DataFrame | None = None
    findings: Sequence[Finding] = ()

    @property
    def shown(self) -> pd.DataFrame:
        """The table with one row for a covariate of two levels."""
        return self.table[self.table.index.isin(list(self.names.shown))]

    @property
    def unforced(self) -> float:
        """The largest imbalance of a dose's that rebalancing does not force to zero."""
        if self.by_dose is None:
            return 0.0
        figures = np.append(self.by_dose, self.table["spread_correlation_after"])
        return float(np.nanmax(np.abs(figures), initial=0))

    def labelled(self, labels: Labels) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """The rows shown and their balance along any dose, in a reader's words."""
        shown, along = self.shown, self.by_dose
        words = list(self.names.words(shown.index, labels))
        if along is not None:
            along = along.loc[:, along.columns.isin(shown.index)]
            along = along.set_axis(list(self.names.words(along.columns, labels)), axis=1)
            along = along.rename_axis(labels.of(along.index.name))
        return shown.set_axis(words), along


def arm_statistics(x: Block, sample: Sample, weights: FloatArray, estimand: Estimand) -> dict[str, FloatArray]:
    """The arms' means, spreads and standardized mean differences, each as two rows: before and after.

    Among several arms, the difference and the variance ratio are the largest over all pairs.
    """
    binary = two_valued(x)
    means, sds = np.transpose(
        [
            [describe(x, w * (sample.treatment == arm), binary) for w in (sample.weights, weights)]
            for arm in sorted(sample.levels)
        ],
        (2, 0, 1, 3),
    )
    if estimand.follows_chances:
        scale = describe(x, weights, binary)[1]
    else:
        scale = np.sqrt(np.mean(sds[:, 0] ** 2, axis=0)) if estimand.focal is None else sds[estimand.focal, 0]
    if not scale.all():  # such as a level that the focal arm never has
        scale = np.where(scale > 0, scale, describe(x, sample.weights, binary)[1])
    gap = np.ptp(means, axis=0) if sample.several_arms else means[1] - means[0]
    top, bottom = (sds.max(axis=0), sds.min(axis=0)) if sample.several_arms else sds[::-1]
    return {
        "": gap / np.where(scale > 0, scale, np.inf),
        **{f"mean_{level}_": means[arm] for arm, level in sample.levels.items()},
        **{f"sd_{level}_": sds[arm] for arm, level in sample.levels.items()},
        "variance_ratio_": np.divide(top**2, bottom**2, out=np.full_like(top, np.nan), where=~binary & (bottom > 0)),
    }


def arm_tables(covariates: Matrix, sample: Sample, weights: FloatArray, estimand: Estimand) -> Tables:
    def measure(x: Block, rows: Sample, after: FloatArray) -> dict[str, FloatArray]:
        return arm_statistics(x, rows, after, estimand) | {"ks_": _largest_ks(x, rows, after)}

    statistics = among_recorded(measure, covariates, sample, weights)
    table = _table(covariates, statistics, signed=not sample.several_arms)
    return Tables(table, arm_counts(sample, weights), CovariateNames.of(covariates, sample))


def _largest_ks(x: Block, sample: Sample, weights: FloatArray) -> FloatArray:
    distances = []
    for first, second in combinations(sample.levels, 2):
        pair = (sample.treatment == first) | (sample.treatment == second)
        distances.append(ks_distances(x, sample.treatment == first, sample.weights * pair, weights * pair))
    return np.max(distances, axis=0)


def dose_tables(balance: DoseBalance) -> Tables:
    covariates, sample = balance.covariates, balance.sample
    before = recorded_correlations(covariates, sample, sample.weights)
    plain, spread = np.stack([before, balance.correlations], axis=1)
    # Whitening needs all the columns at once, so it takes them as filled.
    whitened = np.array(
        [whitened_correlations(covariates.values, sample.treatment, w) for w in (sample.weights, balance.shares)]
    )
    table = _table(covariates, {"": plain, "spread_correlation_": spread, "whitened_correlation_": whitened})
    names, rows, sign = _every_level(covariates)
    by_dose = pd.DataFrame(
        balance.along[:, rows] * sign, index=pd.Index(balance.doses, name=sample.name), columns=names
    )
    counts = dose_counts(sample, balance.shares)
    return Tables(table, counts, CovariateNames.of(covariates, sample), by_dose, balance.findings())


def arm_counts(sample: Sample, weights: FloatArray) -> pd.DataFrame:
    return _counts(sample, weights, {level: sample.treatment == arm for arm, level in sample.levels.items()})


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


def _table(covariates: Matrix, statistics: Mapping[str, FloatArray], signed: bool = True) -> pd.DataFrame:
    names, rows, sign = _every_level(covariates)
    columns = {}
    for prefix, pair in statistics.items():
        values = pair[:, rows]
        if prefix.startswith("mean"):
            values = np.where(sign > 0, values, 1 - values)
        elif signed and (prefix == "" or prefix.endswith("correlation_")):
            values = values * sign
        columns[f"{prefix}before"], columns[f"{prefix}after"] = values
    return pd.DataFrame(columns, index=names)


def arm_differences(sample: Sample, weights: FloatArray, estimand: Estimand) -> FloatArray:
    """The standardized differences before a design and after it, as two rows, with zero where there is none."""
    statistics = among_recorded(partial(arm_statistics, estimand=estimand), sample.covariates, sample, weights)
    return np.nan_to_num(statistics[""])


def describe_arm_balance(covariates: Matrix, differences: FloatArray) -> BalanceDescription:
    before, after = np.abs(differences[:, _every_level(covariates)[1]])
    return BalanceDescription(before, after, THRESHOLD, "not balanced" if after.max() > THRESHOLD else "balanced")


def describe_dose_balance(balance: DoseBalance) -> BalanceDescription:
    covariates, sample = balance.covariates, balance.sample
    correlations = np.array([recorded_correlations(covariates, sample, sample.weights)[0], *balance.correlations])
    before, after, spread = np.nan_to_num(np.abs(correlations[:, _every_level(covariates)[1]]))
    along = float(np.nan_to_num(np.abs(balance.along)).max(initial=0))
    if after.max() > THRESHOLD or sentences(balance.findings(), THRESHOLD):
        verdict = "not balanced"
    else:
        verdict = "cannot tell" if max(along, spread.max()) > THRESHOLD else "balanced"
    return BalanceDescription(before, after, THRESHOLD, verdict, along)
