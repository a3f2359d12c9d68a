"""The balance report: of a design, of weights made elsewhere, and pooled over imputed data sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.columns import check_not_negative
from gpsvar.data.errors import InputError, check_number
from gpsvar.data.estimands import Everyone, read_estimand
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels, Labels
from gpsvar.data.sample import RowOptions, read_formula
from gpsvar.description.design import DesignSettings
from gpsvar.description.treatment import TreatmentDescription
from gpsvar.design.balance.along_dose import DoseBalance, imbalance_notes
from gpsvar.design.balance.covariate_names import CovariateNames
from gpsvar.design.balance.measures import THRESHOLD
from gpsvar.design.balance.tables import (
    BALANCED,
    CANNOT_TELL,
    NOT_BALANCED,
    BalanceTables,
    arm_tables,
    dose_tables,
    worst_verdict,
)
from gpsvar.numerics.doses import lowest_heap
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.merging import merged_notes
from gpsvar.report.plots.balance import draw_balance, least_balanced
from gpsvar.report.summary import Reported, Summary
from gpsvar.results.agreement import check_alike, design_settings
from gpsvar.results.subgroups import Subgroups, in_common

PRINTED = ["before", "after", "worst_after", "variance_ratio_after", "ks_after", "spread_correlation_after"]
MOST_PRINTED, LEAST_BALANCED = 500, 50  # rows. Of a longer table, a summary has only the latter


@dataclass(frozen=True, eq=False)
class Measurements:
    """All that a balance report is made from."""

    treatment: str
    tables: Subgroups[BalanceTables]
    notes: Sequence[str]
    # What made the weights, unless they were made elsewhere.
    model: TreatmentDescription | None = None
    design: DesignSettings | None = None


class Balance(Reported):
    """How far the covariates are related to the treatment, before and after a design.

    Attributes
    ----------
    table : DataFrame
        A row for each covariate and each level of a factor. `before` and `after` are standardized mean
        differences, or for a dose correlations. The other columns end in ``_before`` or ``_after``: for a
        binary treatment `mean_treated`, `mean_control`, `sd_treated`, `sd_control`, `variance_ratio` (NaN for a
        two-valued covariate) and `ks`; for a dose `spread_correlation` and `whitened_correlation`. Three or more
        arms have a mean and a spread for each level, and the largest absolute figures over all pairs.
        A covariate with gaps is described among the rows that have it, and is NaN if an arm has none of them.
    by_dose : DataFrame or None
        For a dose: how far each covariate's weighted mean near each dose is from the population's, in standard
        deviations. Rebalanced weights have no correlation by construction, and this shows what is left.
    counts : DataFrame
        The rows, the rows used, and the effective sample size before and after.
    max_abs : float
        The largest absolute value in the column `after`.
    balanced : bool
        Whether that is within the threshold. For a dose, so must be the correlations with its spread, and `by_dose`.
    verdict : str
        "balanced" or "not balanced". Or for a dose "cannot tell", if what passes the threshold does so by less than
        three standard errors. `balanced` is then False: noise is no evidence of balance.
    """

    def __init__(self, measurements: Measurements, threshold: float) -> None:
        tables = measurements.tables
        parts = tables.found
        hidden = tables.merged([imbalance_notes(part.hidden, threshold) for part in parts])
        self.measurements = replace(measurements, notes=[*hidden, *measurements.notes])
        self.threshold = threshold

        self.table = tables.stacked([part.table for part in parts])
        self.counts = tables.stacked([part.counts for part in parts])
        self.by_dose = None if parts[0].by_dose is None else tables.stacked([part.by_dose for part in parts])
        self._shown = tables.stacked([part.shown for part in parts])

        self.max_abs = max(part.largest for part in parts)
        self.verdict = worst_verdict(part.verdict(threshold) for part in parts)

    @property
    def balanced(self) -> bool:
        return self.verdict == BALANCED

    def summary(self) -> Summary:
        """The main columns of the table, with one row for a covariate of two levels, and the counts.

        Of more than 500 rows, it has the 50 least balanced.
        """
        table = self._shown
        if len(table) > MOST_PRINTED:
            table = table[least_balanced(table.get("worst_after", table["after"]), LEAST_BALANCED)]
        table = table.filter(PRINTED).map("{:z.3f}".format).replace("nan", "")

        notes = list(self.measurements.notes)
        if len(table) < len(self._shown):
            notes.append(f"These are the {len(table)} least balanced of {len(self._shown):,} rows. `table` has all.")
        if self.verdict == CANNOT_TELL:
            notes.append(
                f"The data cannot tell whether the design is balanced: along the dose or in its spread a figure passes "
                f"{self.threshold:g}, but by less than three standard errors. Keep an outcome model."
            )
        tables = {"": table, "Rows": self.counts.round().astype(int)}
        return Summary(f"Covariate balance for {self.measurements.treatment}", self._facts(), tables, notes)

    def plot(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """The Love plot. For a dose, also balance along it.

        Past 120 covariates the best balanced are left out, and a line says how many. One that is beyond the
        threshold after the design is drawn, unless that would make over 200.

        Parameters
        ----------
        labels : dict, optional
            Words for columns and their levels, as for a design's ``table_one``, or for rows of `table`.
        ax : Axes or array of Axes, optional
            Given a single one, a dose's report draws the Love plot alone.
        """
        tables = self.measurements.tables
        by = tables.by
        names = CovariateNames.joined([part.names for part in tables.found])
        words = Labels(labels, names.frame, {by: tables.levels, **names.vocabulary} if by else names.vocabulary)

        def title(level: Any) -> str | None:
            return None if by is None else words.group(by, level)

        panels = [(title(level), *part.labelled(words)) for level, part in tables.values.items()]
        notes = [f"There is no design where {title(level)}." for level in tables.failures]
        return draw_balance(panels, self.threshold, self._measure, notes, ax)

    @property
    def _measure(self) -> str:
        if self.by_dose is not None:
            return "correlation with the dose"
        pairs = "" if "mean_control_after" in self.table else ", the largest over all pairs of arms"
        return f"standardized mean difference{pairs}"

    def _facts(self) -> dict[str, Any]:
        return {
            "Measure": self._measure,
            "Largest after": f"{self.max_abs:.3f}",
            "Largest along the dose": None if self.by_dose is None else f"{self.by_dose.abs().max().max():.3f}",
            f"Balanced, to {self.threshold:g}": CANNOT_TELL if self.verdict == CANNOT_TELL else self.balanced,
        }

    def _headline(self) -> str:
        verdict = self.verdict
        if not self.balanced and self.max_abs <= self.threshold:
            doubt = "not" if verdict == NOT_BALANCED else "cannot tell if"
            verdict = f"but {doubt} balanced along the dose or in its spread"
        return f"{self.measurements.treatment}, largest imbalance {self.max_abs:.3f}, {verdict}"


def gap_notes(covariates: Matrix) -> list[str]:
    if not any(column.filled_from for column in covariates.columns):
        return []
    return ["A covariate with gaps is described among the rows that have it. The gaps have a row of their own."]


# Weights that were made elsewhere


@one_thread
def balance(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    estimand: str = "ATE",
    focal: Any = None,
    treated: Any = None,
    threshold: float = THRESHOLD,
    sampling_weights: Any = None,
    missing: str = "drop",
) -> Balance:
    """Covariate balance under any weights, for two or more arms or for a dose.

    Parameters
    ----------
    formula : str
        ``"treatment ~ covariates"``.
    data : DataFrame
    weights : str, Series or array, optional
        The final weights, with any sampling weights included, as a design's ``weights`` are.
    estimand : {"ATE", "ATT", "ATC", "ATO"}
        For a binary treatment, whose standard deviation the differences are measured in.
    focal : optional
        Among three or more arms, that of the ATT. Write ``C(arm)`` for arms that are numbered, or they are a dose.
    treated : optional
        The treated level, where the column is not 0/1, boolean or yes/no.
    threshold : float
        The largest absolute imbalance that counts as balanced.
    sampling_weights : str, optional
        A column that weights the "before" figures.
    missing : {"drop", "indicator", "raise"}
        With "indicator", a covariate is checked among the rows that have it, and its gaps get a row of their own.

    Examples
    --------
    >>> import gpsvar as gv
    >>> report = gv.balance("qsmk ~ age + sex", gv.datasets.load_nhefs())
    >>> report.table["before"].round(2).to_dict()
    {'age': 0.28, 'sex': -0.16}
    """
    check_number("threshold", threshold, 0)
    options = RowOptions(sampling_weights, missing=missing, treated=treated)
    model_data = read_formula(formula, data, options, kinds=("binary", "arms", "dose"), extras={"weights": weights})
    sample = model_data.sample
    population = read_estimand(estimand, sample, focal)
    after = model_data.extras.get("weights", sample.weights)
    name = weights if isinstance(weights, str) else "weights"
    check_not_negative(name, after, "Weights")
    kept = sample.treatment[after > 0]
    if len(np.unique(kept)) < max(len(sample.levels), 2):
        raise InputError(f"The rows where {name!r} is above zero must differ in {sample.name!r}. Check the weights.")
    if sample.levels:
        tables = arm_tables(sample.covariates, sample, after, population)
    elif isinstance(population, Everyone):
        span, heap = (kept.min(), kept.max()), lowest_heap(sample.treatment)
        tables = dose_tables(DoseBalance(sample.covariates, sample, after, span, heap))
    else:
        raise InputError(
            f"estimand={estimand!r} is for a binary treatment, and {sample.name!r} is a dose. Leave it out."
        )
    notes = [*sample.notes, *gap_notes(sample.covariates)]
    return Balance(Measurements(sample.name, Subgroups(None, [None], {None: tables}), notes), threshold)


# Imputed data sets


class PooledBalance(Balance):
    """Balance over imputed data sets, from :func:`pool`. Every figure of a single report is here its mean.

    Attributes
    ----------
    table : DataFrame
        It gains `worst_before` and `worst_after`, the largest absolute values in any data set.
    balanced : bool
        Whether every data set is balanced, since imbalances of opposite sign cancel in a mean.
    members : tuple of Balance
    """

    def __init__(self, members: Sequence[Balance]) -> None:
        _check_one_analysis(members)
        groups = [_subgroups(member) for member in members]
        common = in_common(groups)[0]
        parts = [[own.values[level] for own in groups] for level in common.values]

        notes = merged_notes([member.measurements.notes for member in members], common.by)
        if any(set(own.table.index) != set(part[0].table.index) for part in parts for own in part):
            notes.append("A row that some data sets lack is the mean over the others.")

        first = members[0]
        means = common.holding([_mean_tables(part) for part in parts])
        super().__init__(Measurements(first.measurements.treatment, means, notes), first.threshold)
        self.members = tuple(members)
        self.verdict = worst_verdict(member.verdict for member in members)

    def _facts(self) -> dict[str, Any]:
        return {
            "Pooled": f"the mean over {len(self.members)} imputed data sets",
            **super()._facts(),
            "Largest in any data set": float(self.table["worst_after"].max()),
            "Data sets that are balanced": sum(member.balanced for member in self.members),
        }

    def _headline(self) -> str:
        count = sum(member.balanced for member in self.members)
        return (
            f"{self.measurements.treatment}, largest mean imbalance {self.max_abs:.3f}, "
            f"balanced in {count} of {len(self.members)} data sets"
        )


def _check_one_analysis(members: Sequence[Balance]) -> None:
    questions: list[dict[str, Any]] = []
    designs = []
    for member in members:
        measured = member.measurements
        arms = list(member.counts.index.unique(-1))
        by = measured.tables.by
        questions.append({"treatment": measured.treatment, "arms": arms, "by": by, "threshold": member.threshold})
        if measured.model is not None and measured.design is not None:
            designs.append(design_settings(measured.model, measured.design))
    check_alike(questions)
    check_alike(designs)


def _subgroups(balance: Balance) -> Subgroups[BalanceTables]:
    """The subgroups that have a design, under their names in the report's tables."""
    tables = balance.measurements.tables
    levels = [None] if tables.by is None else list(balance.counts.index.unique(0))
    return Subgroups(tables.by, levels, dict(zip(levels, tables.found, strict=True)))


def _mean_tables(parts: Sequence[BalanceTables]) -> BalanceTables:
    tables = [part.table for part in parts]
    worst = pd.concat(tables)[["before", "after"]].abs().groupby(level=0).max().add_prefix("worst_")
    along = [part.by_dose for part in parts if part.by_dose is not None]
    by_dose = _mean([_at(frame, along[0].index) for frame in along]) if along else None
    names = CovariateNames.joined([part.names for part in parts])
    return BalanceTables(_mean(tables).join(worst), _mean([part.counts for part in parts]), names, by_dose)


def _mean(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames).groupby(level=0, sort=False).mean()


def _at(frame: pd.DataFrame, doses: pd.Index) -> pd.DataFrame:
    """Balance along the dose is smooth, so it can be read between its own doses."""
    return pd.DataFrame({name: np.interp(doses, frame.index, column) for name, column in frame.items()}, index=doses)
