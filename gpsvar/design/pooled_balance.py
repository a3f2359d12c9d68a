"""The balance report over several imputed data sets."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.design.balance import Balance, MadeBy, Tables
from gpsvar.design.covariate_names import CovariateNames
from gpsvar.report.merging import merged_notes
from gpsvar.report.summary import Summary
from gpsvar.results.subgroups import Subgroups, in_common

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
