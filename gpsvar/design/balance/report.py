"""The balance report."""

from collections.abc import Hashable, Sequence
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
from gpsvar.design.balance.along_dose import DoseBalance, sentences
from gpsvar.design.balance.covariate_names import CovariateNames
from gpsvar.design.balance.measures import THRESHOLD
from gpsvar.design.balance.tables import Tables, arm_tables, dose_tables
from gpsvar.numerics.doses import lowest_heap
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.merging import merged_notes
from gpsvar.report.plots.balance import draw_balance, least_balanced
from gpsvar.report.summary import Reported, Summary
from gpsvar.results.subgroups import Subgroups, in_common

type MadeBy = tuple[TreatmentDescription, DesignSettings]

MOST_PRINTED, LEAST_BALANCED = 500, 50  # rows. Of a longer table, a summary has only the latter


def gap_notes(covariates: Matrix) -> list[str]:
    if not any(column.filled_from for column in covariates.columns):
        return []
    return ["A covariate with gaps is described among the rows that have it. The gaps have a row of their own."]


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


# The balance report over several imputed data sets.


SHOWN = ["before", "after", "worst_after", "variance_ratio_after", "ks_after", "spread_correlation_after"]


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
        first, groups = members[0], [_subgroups(member) for member in members]
        common = in_common(groups)[0]
        parts = [[own.values[level] for own in groups] for level in common.values]
        notes = merged_notes([member._notes for member in members], common.by)
        if any(set(own.table.index) != set(part[0].table.index) for part in parts for own in part):
            notes.append("A row that some data sets lack is the mean over the others.")
        super().__init__(
            common.holding([_mean_tables(part) for part in parts]), first._treatment, first.threshold, notes
        )
        self.members, self.balanced = tuple(members), all(member.balanced for member in members)
        self._imbalanced = any(member._imbalanced for member in members)

    def summary(self) -> Summary:
        """The main columns of the table, with the worst imbalance in any data set, and the counts."""
        single = super().summary()
        facts = {
            "Pooled": f"the mean over {len(self.members)} imputed data sets",
            **{label.removesuffix(":"): value for label, value in single._facts},
            "Largest in any data set": float(self.table["worst_after"].max()),
            "Data sets that are balanced": sum(member.balanced for member in self.members),
        }
        table = self._printed(SHOWN)
        return Summary(single.title, facts, {"": table, "Rows": self.counts.round().astype(int)}, single.notes)

    def _headline(self) -> str:
        count = sum(member.balanced for member in self.members)
        return (
            f"{self._treatment}, largest mean imbalance {self.max_abs:.3f}, "
            f"balanced in {count} of {len(self.members)} data sets"
        )


def balance_settings(balance: Balance) -> dict[str, Any]:
    """What the members of a pool must agree in."""
    return {
        "treatment": balance._treatment,
        "arms": list(balance.counts.index.unique(-1)),
        "by": _by(balance),
        "threshold": balance.threshold,
    }


def _by(balance: Balance) -> Hashable | None:
    return balance.counts.index.names[0]


def _subgroups(balance: Balance) -> Subgroups[Tables]:
    levels = [None] if _by(balance) is None else list(balance.counts.index.unique(0))
    return Subgroups(_by(balance), levels, dict(zip(levels, balance._tables.values.values(), strict=True)))


def _mean_tables(parts: Sequence[Tables]) -> Tables:
    tables = [part.table for part in parts]
    worst = pd.concat(tables)[["before", "after"]].abs().groupby(level=0).max().add_prefix("worst_")
    along = [part.by_dose for part in parts if part.by_dose is not None]
    by_dose = _mean([_at(frame, along[0].index) for frame in along]) if along else None
    names = CovariateNames.joined([part.names for part in parts])
    return Tables(_mean(tables).join(worst), _mean([part.counts for part in parts]), names, by_dose)


def _mean(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames).groupby(level=0, sort=False).mean()


def _at(frame: pd.DataFrame, doses: pd.Index) -> pd.DataFrame:
    """Balance along the dose is smooth, so it can be read between its own doses."""
    return pd.DataFrame({name: np.interp(doses, frame.index, column) for name, column in frame.items()}, index=doses)


def made_by(balance: Balance) -> MadeBy | None:
    """The treatment model and the design behind a balance, unless its weights were made elsewhere."""
    return balance._made_by


# Balance under weights that were made elsewhere.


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
    intake = read_formula(formula, data, options, kinds=("binary", "arms", "dose"), extras={"weights": weights})
    sample = intake.sample
    population = read_estimand(estimand, sample, focal)
    after = intake.extras.get("weights", sample.weights)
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
    return Balance(Subgroups(None, [None], {None: tables}), sample.name, threshold, notes)
