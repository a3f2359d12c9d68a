"""Who follows each strategy, and under what weights: the tables and plots of a design for long data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError
from gpsvar.data.estimands import read_estimand
from gpsvar.data.labels import GivenLabels, Labels
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import OutcomeOptions
from gpsvar.data.periods import PeriodOutcome, read_period_outcome
from gpsvar.data.sample import Sample
from gpsvar.data.variables import as_matrix, read_variables
from gpsvar.design.balance.measures import recorded_correlations
from gpsvar.design.balance.periods import PeriodBalance
from gpsvar.design.balance.table_one import TableOne
from gpsvar.design.balance.tables import arm_tables
from gpsvar.design.design import with_columns
from gpsvar.estimators.msm import describe_weights
from gpsvar.estimators.stabilized import stabilized_losses, stabilized_weights
from gpsvar.numerics.arrays import BoolArray, FloatArray, over
from gpsvar.outcome.losses import Losses
from gpsvar.report.plots.followers import draw_followers, draw_weights
from gpsvar.report.summary import PaperTable, Summary
from gpsvar.results.arms import SMALL_ARM
from gpsvar.stages import DoseFit, PeriodWeighting, ScoreFit

EVERYONE = "all"  # what stands for a strategy in the tables of a dose
QUANTILES = {"5%": 0.05, "25%": 0.25, "75%": 0.75, "95%": 0.95, "largest": 1}


@dataclass(frozen=True, eq=False)
class PeriodWeights:
    """Each row's weight so far, without its sampling weight: for each strategy, or for a dose the stabilized one."""

    sample: Sample
    for_treatment: Mapping[Any, FloatArray]  # 0 once a person has deviated
    outcome: PeriodOutcome | None = None
    for_losses: FloatArray | float = 1.0
    notes: Sequence[str] = ()

    @classmethod
    def of_strategies(cls, weighting: PeriodWeighting, names: Sequence[Any]) -> Self:
        return cls(weighting.sample, dict(zip(names, weighting.panel.cumprod(weighting.ratios).T, strict=True)))

    @classmethod
    def of_dose(cls, fit: DoseFit) -> Self:
        return cls(fit.sample, {EVERYONE: stabilized_weights(fit)})

    @property
    def is_dose(self) -> bool:
        return not self.sample.levels

    @property
    def name(self) -> str:
        return "stabilized weights" if self.is_dose else f"weights for {len(self.for_treatment)} strategies"

    def with_losses(self, outcome: str | None, *, censoring: str | None, cause: int | None) -> Self:
        """With the weights for an outcome's losses to follow-up, up to the last period."""
        sample, panel = self.sample, self.sample.layout
        if outcome is None:
            if censoring is not None or cause is not None:
                raise InputError("censoring= and cause= need an outcome, which tells events from losses. Name it too.")
            return self
        last = panel.start + panel.count - 1
        options = OutcomeOptions(horizon=last, cause=cause, censoring=censoring, folds=0, seed=0, small_sample=False)
        read = read_period_outcome(sample, outcome, options)

        if self.is_dose:
            for_losses, losses = stabilized_losses(sample, read)
        else:
            losses = Losses.fit(sample, read)
            for_losses = losses.weights(panel)
        return replace(self, outcome=read, for_losses=for_losses, notes=losses.notes)

    def in_full(self, strategy: Any) -> FloatArray:
        """With the sampling weights, and any for losses."""
        return self.for_treatment[strategy] * self.for_losses * self.sample.weights * self.sample.weight_scale

    def to_frame(self) -> pd.DataFrame:
        columns = {"weights" if self.is_dose else f"weights_{name}": self.in_full(name) for name in self.for_treatment}
        return with_columns(self.sample.frame.take(self.sample.rows), columns)

    def flow(self, strategy: Any) -> pd.DataFrame:
        """A row for each period. Its followers, less those who leave, are at risk in the next."""
        panel, outcome = self.sample.layout, self.outcome
        follows = (self.for_treatment[strategy] > 0) | self.is_dose
        at_risk = (panel.period == 0) | panel.lag(follows)

        counted: dict[str, BoolArray] = {"at_risk": at_risk}
        if not self.is_dose:
            counted |= {"deviated": at_risk & ~follows, "followers": follows}
        if outcome is None:
            counted["ended"] = follows & panel.is_last & (panel.period < panel.count - 1)
        elif outcome.is_event:
            counted["events"] = follows & outcome.event
            if outcome.competing.any():
                counted["competing"] = follows & outcome.competing
            counted["lost"] = follows & (outcome.lost_within | outcome.lost_after)
        else:
            counted["lost"] = follows & (outcome.lost_after | (panel.period == outcome.horizon) & ~outcome.observed)

        weights = self.in_full(strategy)
        table = {name: np.bincount(panel.period[rows], minlength=panel.count) for name, rows in counted.items()}
        ess = over(np.bincount(panel.period, weights) ** 2, np.bincount(panel.period, weights**2))
        return pd.DataFrame({**table, "ess": ess}, index=self._periods)

    def spread(self, strategy: Any) -> pd.DataFrame:
        """The mean and the quantiles of the followers' weights, in each period that has any."""
        rows = {}
        for period, at_risk in zip(self._periods, self.sample.layout.by_period, strict=True):
            weights = self.for_treatment[strategy][at_risk]
            weights = weights[weights > 0]
            if weights.size:
                rows[period] = [weights.mean(), *np.quantile(weights, list(QUANTILES.values()))]
        return pd.DataFrame(list(rows.values()), index=list(rows), columns=["mean", *QUANTILES])

    def plot(self, labels: GivenLabels, ax: Any) -> Figure:
        words = _labels(self, labels)
        tables = [("" if self.is_dose else words.of(name), self.spread(name)) for name in self.for_treatment]
        label = "Stabilized weight so far" if self.is_dose else "A follower's weight so far"
        return draw_weights(tables, words.of(self._periods.name), label, ax)

    @property
    def _periods(self) -> pd.Index:
        panel = self.sample.layout
        return pd.RangeIndex(panel.start, panel.start + panel.count, name=panel.period_name)


class PeriodFlow(PaperTable):
    """The followers and effective size of each strategy by period, from the ``flow`` of a design for long data.

    It prints whole, and leaves by ``summary_frame()``, ``as_html()``, ``as_latex()`` or ``plot()``.

    Attributes
    ----------
    table : DataFrame
        By strategy and period. Of those `at_risk`, who followed until then, some `deviated` and the rest are
        `followers`. Of those, some have `events` or `competing` ones or are `lost`; with no outcome, their rows just
        `ended`. `ess` is the effective size of their weights. A dose has no strategies, and no one deviates.
    """

    def __init__(self, weights: PeriodWeights, labels: GivenLabels) -> None:
        words = _labels(weights, labels)
        self._tables = [(words.of(name), weights.flow(name)) for name in weights.for_treatment]
        self._is_dose, self._design, self._notes = weights.is_dose, weights.name, weights.notes
        self._treatment = words.of(weights.sample.name)
        self._period_name = words.of(weights.sample.layout.period_name)

        frames = [table for _, table in self._tables]
        keys = list(weights.for_treatment)
        self.table = frames[0].copy() if self._is_dose else pd.concat(frames, keys=keys, names=["strategy"])

    def summary_frame(self) -> pd.DataFrame:
        """A copy of `table`."""
        return self.table.copy()

    def summary(self) -> Summary:
        """A table for each strategy."""
        tables = {
            "" if self._is_dose else name: table.round().astype(int).rename_axis(self._period_name)
            for name, table in self._tables
        }
        notes = [*self._notes] if self._is_dose else [*self._notes, "A person may follow several strategies at once."]
        return Summary(f"Flow of people for {self._treatment}", {"Design": self._design}, tables, notes)

    def plot(self, *, ax: Any = None) -> Figure:
        """The followers of each strategy by period, and their effective size."""
        counted = "at_risk" if self._is_dose else "followers"
        lines = [("" if self._is_dose else name, table[counted], table["ess"]) for name, table in self._tables]
        return draw_followers(lines, self._period_name, "At risk" if self._is_dose else "Followers", ax)


def _labels(weights: PeriodWeights, given: GivenLabels) -> Labels:
    sample = weights.sample
    return Labels(given, sample.frame, sample.names | dict.fromkeys(weights.for_treatment, ()))


def design_summary(fit: ScoreFit | DoseFit, weights: PeriodWeights, balance: PeriodBalance) -> Summary:
    """The people and periods, what is left of each strategy by the end, and the verdict on balance."""
    sample, panel = fit.sample, fit.sample.layout
    last = panel.start + panel.count - 1
    facts = {
        "Design": weights.name,
        "People": panel.n_people,
        "Periods": f"{panel.count}, {panel.period_name} {panel.start} to {last}",
        "Rows": len(sample),
        "Clusters": sample.n_clusters if panel.clustered else None,
        "Balance": f"{balance.verdict}; the largest over all periods is {balance.max_abs:.3f}",
    }

    rows, notes = [], balance.cautions
    for name, own in weights.for_treatment.items():
        flow = weights.flow(name)
        people = flow["at_risk" if weights.is_dose else "followers"]
        rows.append([people.iloc[0], people.iloc[-1], round(flow["ess"].iloc[-1]), float(own.max())])
        notes += _thin_notes("The weights" if weights.is_dose else f"The followers of {name!r}", flow["ess"])
        if weights.is_dose:
            notes = [*describe_weights(own, sample.weights).notes, *notes]

    columns = ["people_first", "people_last", "ess_last", "largest_weight"]
    table = pd.DataFrame(rows, index=pd.Index(list(weights.for_treatment), tupleize_cols=False), columns=columns)
    caption = "In the first period and the last" if weights.is_dose else "Followers in the first period and the last"
    return Summary(f"Design over time for {sample.name}", facts, {caption: table}, [*notes, *fit.notes, *sample.notes])


def _thin_notes(whose: str, ess: pd.Series) -> list[str]:
    if ess.min() >= SMALL_ARM:
        return []
    when = f"{ess.index.name} {(ess < SMALL_ARM).idxmax()}"
    words = f"{whose} fall under an effective size of {SMALL_ARM} in {when}, and end at {ess.iloc[-1]:.0f}. See flow()."
    return [Note(words, Severity.SMALL, -ess.min())]


def first_table_one(fit: ScoreFit | DoseFit, terms: str | Sequence[str] | None, labels: GivenLabels) -> TableOne:
    """Table 1 of the first period, under that period's stabilized weights."""
    sample, people = fit.sample, fit.sample.people
    first = sample.layout.period == 0
    if len(np.unique(people.treatment)) < max(len(sample.levels), 2):
        lacking = "no one has some arm" if sample.levels else "everyone has the same dose"
        raise InputError(
            f"Table 1 compares the treatments of the first period, in which {lacking} of {sample.name!r}. "
            "Use balance(), which compares them in every period."
        )
    weights = stabilized_weights(fit)[first] * people.weights
    at_start = [
        replace(each, values=each.values[first], present=each.present[first]) for each in read_variables(sample, terms)
    ]
    variables = [each for each in at_start if np.ptp(each.values) > 0 or not each.present.all()]

    columns = as_matrix(people, variables)
    if people.levels:
        tables = arm_tables(columns, people, weights, read_estimand("ATE", people, None))
        imbalance = tables.table[["before", "after"]].to_numpy()
    else:
        imbalance = np.column_stack([recorded_correlations(columns, people, w)[0] for w in (people.weights, weights)])
    notes = ["The table is of the first period alone, with a row for each person. balance() has the later ones."]
    design = "weights of the first period"
    return TableOne(people, weights, variables, imbalance, design=design, labels=labels, notes=notes)
