"""One design's balance: its tables, the verdict on them, and the description that a result keeps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpsvar.data.estimands import Estimand
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import Labels
from gpsvar.data.sample import Sample
from gpsvar.description.design import BalanceDescription
from gpsvar.design.balance.along_dose import DoseBalance, HiddenImbalance
from gpsvar.design.balance.covariate_names import CovariateNames
from gpsvar.design.balance.measures import (
    THRESHOLD,
    among_recorded,
    arm_statistics,
    largest_ks_distances,
    recorded_correlations,
    whitened_correlations,
)
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.partly_sparse import Block

VERDICTS = BALANCED, CANNOT_TELL, NOT_BALANCED = "balanced", "cannot tell", "not balanced"  # from best to worst


def verdict(threshold: float, largest: float, unforced: float = 0, hidden: Sequence[HiddenImbalance] = ()) -> str:
    """Whether a design is balanced, given its `largest` absolute difference or correlation.

    Rebalancing forces a dose's correlations to zero, so the largest `unforced` figure counts too. But that is noisy,
    and convicts only through what is `hidden` in it beyond chance.
    """
    if largest > threshold or any(each.excess > threshold for each in hidden):
        return NOT_BALANCED
    return CANNOT_TELL if unforced > threshold else BALANCED


def worst_verdict(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=VERDICTS.index)


@dataclass(frozen=True, eq=False)
class BalanceTables:
    """One design's balance."""

    table: pd.DataFrame
    counts: pd.DataFrame
    names: CovariateNames
    by_dose: pd.DataFrame | None = None
    hidden: Sequence[HiddenImbalance] = ()

    @property
    def shown(self) -> pd.DataFrame:
        """The table with one row for a covariate of two levels."""
        return self.table[self.table.index.isin(list(self.names.shown))]

    @property
    def largest(self) -> float:
        return _largest(self.table["after"].to_numpy())

    def verdict(self, threshold: float) -> str:
        if self.by_dose is None:
            return verdict(threshold, self.largest)
        unforced = _largest(np.append(self.by_dose, self.table["spread_correlation_after"]))
        return verdict(threshold, self.largest, unforced, self.hidden)

    def labelled(self, labels: Labels) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """The rows shown and their balance along any dose, in a reader's words."""
        shown, along = self.shown, self.by_dose
        words = list(self.names.words(shown.index, labels))
        if along is not None:
            along = along.loc[:, along.columns.isin(shown.index)]
            along = along.set_axis(list(self.names.words(along.columns, labels)), axis=1)
            along = along.rename_axis(labels.of(along.index.name))
        return shown.set_axis(words), along


def arm_tables(covariates: Matrix, sample: Sample, weights: FloatArray, estimand: Estimand) -> BalanceTables:
    def measure(x: Block, rows: Sample, after: FloatArray) -> dict[str, FloatArray]:
        return arm_statistics(x, rows, after, estimand) | {"ks_": largest_ks_distances(x, rows, after)}

    statistics = among_recorded(measure, covariates, sample, weights)
    table = _table(covariates, statistics, signed=not sample.several_arms)
    return BalanceTables(table, row_counts(sample, weights), CovariateNames.of(covariates, sample))


def dose_tables(balance: DoseBalance) -> BalanceTables:
    covariates, sample = balance.covariates, balance.sample
    before = recorded_correlations(covariates, sample, sample.weights)
    plain, spread = np.stack([before, balance.correlations], axis=1)
    # Whitening needs all the columns at once, so it takes them as filled.
    whitened = np.array(
        [whitened_correlations(covariates.values, sample.treatment, w) for w in (sample.weights, balance.shares)]
    )
    table = _table(covariates, {"": plain, "spread_correlation_": spread, "whitened_correlation_": whitened})

    rows = _every_level(covariates)
    doses = pd.Index(balance.doses, name=sample.name)
    by_dose = pd.DataFrame(balance.along[:, rows.columns] * rows.signs, index=doses, columns=rows.names)

    counts = row_counts(sample, balance.shares)
    return BalanceTables(table, counts, CovariateNames.of(covariates, sample), by_dose, balance.hidden_imbalances())


def row_counts(sample: Sample, weights: FloatArray) -> pd.DataFrame:
    """The rows, the rows used and the effective sizes: in each arm, or for a dose in all."""
    groups = {level: sample.treatment == arm for arm, level in sample.levels.items()}
    if not groups:
        groups = {"all": np.ones(len(sample), dtype=bool)}

    rows = []
    for own in groups.values():
        before, after = sample.weights * own, weights * own
        rows.append((own.sum(), np.count_nonzero(after), effective_sample_size(before), effective_sample_size(after)))
    return pd.DataFrame(rows, index=list(groups), columns=["rows", "used", "ess_before", "ess_after"])


class _TableRows(NamedTuple):
    names: pd.Index
    columns: list[int]  # of the covariates' matrix, behind each row
    signs: FloatArray  # −1 where the row is the other level of that column's factor


def _every_level(covariates: Matrix) -> _TableRows:
    """The rows of a balance table, where a factor of two levels has both."""
    names, columns, signs = [], [], []
    for j, column in enumerate(covariates.columns):
        for name, sign in ((column.complement, -1.0), (column.name, 1.0)):
            if name is not None:
                names.append(name)
                columns.append(j)
                signs.append(sign)
    return _TableRows(pd.Index(names, name="covariate"), columns, np.array(signs))


def _table(covariates: Matrix, statistics: Mapping[str, FloatArray], signed: bool = True) -> pd.DataFrame:
    rows = _every_level(covariates)
    columns = {}
    for prefix, pair in statistics.items():
        values = pair[:, rows.columns]
        if prefix.startswith("mean"):
            values = np.where(rows.signs > 0, values, 1 - values)
        elif signed and (prefix == "" or prefix.endswith("correlation_")):
            values = values * rows.signs
        columns[f"{prefix}before"], columns[f"{prefix}after"] = values
    return pd.DataFrame(columns, index=rows.names)


def _largest(values: FloatArray) -> float:
    """In absolute value, among those that are not NaN."""
    return float(np.nanmax(np.abs(values), initial=0))


# What a result keeps, which takes less work than the tables


def arm_differences(sample: Sample, weights: FloatArray, estimand: Estimand) -> FloatArray:
    """The standardized differences before a design and after it, as two rows, with zero where there is none."""
    statistics = among_recorded(partial(arm_statistics, estimand=estimand), sample.covariates, sample, weights)
    return np.nan_to_num(statistics[""])


def describe_arm_balance(covariates: Matrix, differences: FloatArray) -> BalanceDescription:
    before, after = np.abs(differences[:, _every_level(covariates).columns])
    return BalanceDescription(before, after, THRESHOLD, verdict(THRESHOLD, after.max()))


def describe_dose_balance(balance: DoseBalance) -> BalanceDescription:
    covariates, sample = balance.covariates, balance.sample
    unweighted = recorded_correlations(covariates, sample, sample.weights)[0]
    correlations = np.array([unweighted, *balance.correlations])[:, _every_level(covariates).columns]
    before, after, spread = np.nan_to_num(np.abs(correlations))

    along = _largest(balance.along)
    found = verdict(THRESHOLD, after.max(), max(along, spread.max()), balance.hidden_imbalances())
    return BalanceDescription(before, after, THRESHOLD, found, along)
