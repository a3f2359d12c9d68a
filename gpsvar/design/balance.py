"""The balance report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels, Labels
from gpsvar.data.notes import Note, Severity
from gpsvar.description.design import DesignSettings
from gpsvar.description.treatment import TreatmentDescription
from gpsvar.design.covariate_names import CovariateNames
from gpsvar.report.plots.balance import draw_balance, least_balanced
from gpsvar.report.summary import Reported, Summary
from gpsvar.results.subgroups import Subgroups

type MadeBy = tuple[TreatmentDescription, DesignSettings]

THRESHOLD = 0.1
MOST_PRINTED, LEAST_BALANCED = 500, 50  # rows. Of a longer table, a summary has only the latter


@dataclass(frozen=True)
class Finding:
    """An imbalance that the column `after` does not show."""

    excess: float  # its size, less what chance could explain
    words: str  # they follow "The design is"


def sentences(findings: Sequence[Finding], threshold: float, opening: str = "The design is") -> list[str]:
    """A note for each finding beyond the threshold."""
    return [
        Note(f"{opening} {finding.words}", Severity.IMBALANCE, finding.excess)
        for finding in findings
        if finding.excess > threshold
    ]


def gap_notes(covariates: Matrix) -> list[str]:
    if not any(column.filled_from for column in covariates.columns):
        return []
    return ["A covariate with gaps is described among the rows that have it. The gaps have a row of their own."]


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

    def __init__(
        self,
        tables: Subgroups[Tables],
        treatment: str,
        threshold: float,
        notes: Sequence[str],
        made_by: MadeBy | None = None,
    ) -> None:
        self._made_by = made_by
        parts = list(tables.values.values())
        self._treatment, self.threshold = treatment, threshold
        found = [sentences(part.findings, threshold) for part in parts]
        self._notes = [*tables.merged(found), *notes]
        self.table = tables.stacked([part.table for part in parts])
        self.counts = tables.stacked([part.counts for part in parts])
        self.by_dose = None if parts[0].by_dose is None else tables.stacked([part.by_dose for part in parts])
        self.max_abs = float(np.nanmax(np.abs(self.table["after"].to_numpy()), initial=0))
        self._imbalanced = self.max_abs > threshold or any(found)
        self.balanced = not self._imbalanced and all(part.unforced <= threshold for part in parts)
        self._tables, self._shown = tables, tables.stacked([part.shown for part in parts])

    @property
    def verdict(self) -> str:
        return "balanced" if self.balanced else "not balanced" if self._imbalanced else "cannot tell"

    @property
    def _measure(self) -> str:
        pairs = "" if "mean_control_after" in self.table else ", the largest over all pairs of arms"
        return f"standardized mean difference{pairs}" if self.by_dose is None else "correlation with the dose"

    def summary(self) -> Summary:
        """The main columns of the table, with one row for a covariate of two levels, and the counts.

        Of more than 500 rows, it has the 50 least balanced.
        """
        binary = self.by_dose is None
        others = ["variance_ratio_after", "ks_after"] if binary else ["spread_correlation_after"]
        along = None if self.by_dose is None else self.by_dose.abs().max().max()
        facts = {
            "Measure": self._measure,
            "Largest after": f"{self.max_abs:.3f}",
            "Largest along the dose": None if along is None else f"{along:.3f}",
            f"Balanced, to {self.threshold:g}": self.verdict if self.verdict == "cannot tell" else self.balanced,
        }
        table, notes = self._printed(["before", "after", *others]), list(self._notes)
        if len(table) < len(self._shown):
            notes.append(f"These are the {len(table)} least balanced of {len(self._shown):,} rows. `table` has all.")
        if self.verdict == "cannot tell":
            notes.append(
                f"The data cannot tell whether the design is balanced: along the dose or in its spread a figure passes "
                f"{self.threshold:g}, but by less than three standard errors. Keep an outcome model."
            )
        return Summary(
            f"Covariate balance for {self._treatment}",
            facts,
            {"": table, "Rows": self.counts.round().astype(int)},
            notes,
        )

    def _printed(self, columns: Sequence[str]) -> pd.DataFrame:
        table = self._shown
        if len(table) > MOST_PRINTED:
            table = table[least_balanced(table.get("worst_after", table["after"]), LEAST_BALANCED)]
        return table.filter(columns).map("{:z.3f}".format).replace("nan", "")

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
        by, parts = self._tables.by, self._tables.values
        names = CovariateNames.joined([part.names for part in parts.values()])
        words = Labels(labels, names.frame, {by: self._tables.levels, **names.vocabulary} if by else names.vocabulary)

        def title(level: Any) -> str | None:
            return None if by is None else words.group(by, level)

        tables = [(title(level), *part.labelled(words)) for level, part in parts.items()]
        notes = [f"There is no design where {title(level)}." for level in self._tables.failures]
        return draw_balance(tables, self.threshold, self._measure, notes, ax)

    def _headline(self) -> str:
        verdict = self.verdict
        if not self.balanced and self.max_abs <= self.threshold:
            verdict = f"but {'not' if self._imbalanced else 'cannot tell if'} balanced along the dose or in its spread"
        return f"{self._treatment}, largest imbalance {self.max_abs:.3f}, {verdict}"
