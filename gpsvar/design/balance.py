"""The balance report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpsvar.data.matrix import Matrix
from gpsvar.effects.subgroups import Subgroups
from gpsvar.report import balance_plots
from gpsvar.report.summary import Reported, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THRESHOLD = 0.1


@dataclass(frozen=True)
class Finding:
    """An imbalance that the column `after` does not show."""

    excess: float  # its size, less what chance could explain
    words: str  # they follow "The design is"


def sentences(findings: Sequence[Finding], threshold: float, opening: str = "The design is") -> list[str]:
    """A note for each finding beyond the threshold."""
    return [f"{opening} {finding.words}" for finding in findings if finding.excess > threshold]


def gap_notes(covariates: Matrix) -> list[str]:
    if not any(column.filled_from for column in covariates.columns):
        return []
    return ["A covariate with gaps is described among the rows that have it. The gaps have a row of their own."]


@dataclass(frozen=True, eq=False)
class Tables:
    """One design's balance."""

    table: pd.DataFrame
    counts: pd.DataFrame
    by_dose: pd.DataFrame | None = None
    findings: Sequence[Finding] = ()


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
        Whether that is within the threshold. For a dose, neither may the correlations with its spread or the
        differences along it pass the threshold by more than three standard errors.
    """

    def __init__(self, tables: Subgroups[Tables], treatment: str, threshold: float, notes: Sequence[str]) -> None:
        by, parts = tables.by, list(tables.values.values())
        self._treatment, self.threshold = treatment, threshold
        found = [sentences(part.findings, threshold) for part in parts]
        self._notes = [*tables.merged(found), *notes]
        self.table = tables.stacked([part.table for part in parts])
        self.counts = tables.stacked([part.counts for part in parts])
        self.by_dose = None if parts[0].by_dose is None else tables.stacked([part.by_dose for part in parts])
        self.max_abs = float(np.nanmax(np.abs(self.table["after"].to_numpy()), initial=0))
        self.balanced = self.max_abs <= threshold and not any(found)
        self._panels = {None if by is None else f"{by} = {level}": part for level, part in tables.values.items()}

    def summary(self) -> Summary:
        """The main columns of the table, and the counts."""
        binary = self.by_dose is None
        others = ["variance_ratio_after", "ks_after"] if binary else ["spread_correlation_after"]
        pairs = "" if "mean_control_after" in self.table else ", the largest over all pairs of arms"
        facts = {
            "Measure": f"standardized mean difference{pairs}" if binary else "correlation with the dose",
            "Largest after": self.max_abs,
            "Largest along the dose": None if self.by_dose is None else self.by_dose.abs().max().max(),
            f"Balanced, to {self.threshold:g}": self.balanced,
        }
        table = self.table[["before", "after", *others]].map("{:z.3f}".format).replace("nan", "")
        return Summary(
            f"Covariate balance for {self._treatment}",
            facts,
            {"": table, "Rows": self.counts.round().astype(int)},
            self._notes,
        )

    def plot(self, *, ax: Any = None) -> "Figure":
        """The Love plot, of the 40 least balanced covariates at most. For a dose, also balance along it.

        Given a single ``ax``, a dose's report draws the Love plot alone.
        """
        tables = {title: (part.table, part.by_dose) for title, part in self._panels.items()}
        return balance_plots.balance(tables, self.threshold, ax)

    def _headline(self) -> str:
        verdict = "balanced" if self.balanced else "not balanced"
        if not self.balanced and self.max_abs <= self.threshold:
            verdict = "but not balanced along the dose or in its spread"
        return f"{self._treatment}, largest imbalance {self.max_abs:.3f}, {verdict}"
