"""Balance over time: in each period, among those at risk with the same last treatment, under the weights so far.

The weights are stabilized on the last treatment alone, so under a right model nothing else predicts the next one
(Jackson 2016). Arms are compared by standardized mean differences. For a dose the measure is the correlation with what
the last dose leaves of it, and with the size of that. Late periods are thin, so each figure has a standard error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_number, counted
from gpsvar.data.estimands import read_estimand
from gpsvar.data.formula.matrix import Column, Matrix
from gpsvar.data.labels import GivenLabels, Labels
from gpsvar.data.later_columns import read_terms
from gpsvar.data.notes import Note, Severity
from gpsvar.data.sample import Sample
from gpsvar.data.treatment import TWO_ARMS
from gpsvar.design.balance.covariate_names import CovariateNames
from gpsvar.design.balance.measures import among_recorded, arm_statistics, dose_correlations, standardized
from gpsvar.design.balance.report import gap_notes
from gpsvar.design.balance.tables import BALANCED, CANNOT_TELL, NOT_BALANCED
from gpsvar.estimators.stabilized import dose_numerator, stabilized_weights
from gpsvar.inference.contrasts import critical_t
from gpsvar.numerics.arrays import FloatArray, IntArray, group_totals, take_rows
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.moments import effective_sample_size, mean_and_sd
from gpsvar.numerics.standardized import constant_columns
from gpsvar.report.plots.followers import draw_period_balance
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import DoseFit, ScoreFit

# Both are rules of thumb, which test_a_right_model_is_seldom_failed needs.
FEWEST_COMPARED = 10  # rows in each arm, or of a dose. With fewer, a standard error says little
FALSE_ALARM = 0.01  # the chance that any figure of a right model passes for more than noise, by Bonferroni's bound

FIRST, ANY = "(first period)", "(any)"  # as a last treatment: in the first period, and for a dose
SPREAD = "spread of "
KEYS = ["period", "last_treatment", "comparison", "covariate"]


class PeriodBalance(Reported):
    """How far the covariates are related to each period's treatment, before and after the weights so far.

    Attributes
    ----------
    table : DataFrame
        By `period`, `last_treatment`, `comparison` and `covariate`. `before` and `after` are standardized mean
        differences between two arms, or correlations with a dose, with its spread and with being at any heap.
        `std_err` is the chance variation of `after`, `rows` counts those compared, and `ess` is their effective size.
        A number also has a row for its spread, which is its distance from the period's mean.
    overall : DataFrame
        The mean of those figures over the periods and last treatments. Thin ones count for less.
    max_abs : float
        The largest absolute value of `after` in `overall`.
    verdict : str
        "not balanced" if some figure passes the threshold and is too large for chance: in one period, over the
        periods after one last treatment, or overall. Otherwise "balanced" if `max_abs` and the errors of
        `overall` are within the threshold, and "cannot tell" if they are not.
    balanced : bool
        Whether the verdict is "balanced".
    """

    def __init__(self, fit: ScoreFit | DoseFit, terms: str | Sequence[str] | None, threshold: float) -> None:
        self.threshold = check_number("threshold", threshold, 0)
        sample = fit.sample
        covariates = sample.covariates if terms is None else read_terms(sample, terms, allow_gaps=True)
        self._names = CovariateNames.of(covariates, sample)
        self._name, self._period_name, self._is_dose = sample.name, sample.layout.period_name, not sample.levels

        figures, left_out = _figures(fit, covariates)
        self._notes = gap_notes(covariates)
        if left_out:
            self._notes.append(
                f"Left out {counted(left_out, 'comparison')} with under {FEWEST_COMPARED} rows on a side."
            )

        self.table = figures.drop(columns="precision").sort_index()
        self.overall = _averaged(figures, KEYS[2:]).sort_index(level="comparison", sort_remaining=False)
        self.max_abs = float(self.overall["after"].abs().max())
        self._beyond_chance = _beyond_chance([self.overall, _averaged(figures, KEYS[1:]), self.table], threshold)

        if self._beyond_chance:
            self.verdict = NOT_BALANCED
        else:
            is_sure = self.overall["std_err"].max() <= threshold
            self.verdict = BALANCED if is_sure and self.max_abs <= threshold else CANNOT_TELL

    @property
    def balanced(self) -> bool:
        return self.verdict == BALANCED

    @property
    def cautions(self) -> list[str]:
        """What a reader of any estimate must know."""
        if not self._beyond_chance:
            return []
        words = (
            f"The design is not balanced, by more than chance: {self._beyond_chance}. The treatment model may need "
            "more terms, or some histories may all but decide the treatment."
        )
        return [Note(words, Severity.IMBALANCE, self.max_abs)]

    def summary(self) -> Summary:
        """Each covariate's balance over all the periods, and each period's worst figure."""
        facts = {
            "Measure": self._measure,
            "Largest after, over all periods": f"{self.max_abs:.3f}",
            f"Verdict, to {self.threshold:g}": self.verdict,
        }
        notes = [*self.cautions, *self._notes]
        if self.verdict == CANNOT_TELL:
            notes.insert(0, "The data cannot tell whether the design is balanced: chance could explain what is left.")

        flat = self.table.reset_index()
        worst = flat.loc[flat["after"].abs().groupby(flat["period"]).idxmax()].set_index("period")
        worst = worst[[*KEYS[1:], "after", "std_err", "ess"]].rename_axis(self._period_name)
        overall = self.overall
        if flat["comparison"].nunique() == 1:
            facts["Comparison"] = flat["comparison"].iloc[0]
            overall, worst = overall.droplevel("comparison"), worst.drop(columns="comparison")
        if self._is_dose:
            worst = worst.drop(columns="last_treatment")

        show = "{:z.3f}".format
        worst = worst.assign(
            after=worst["after"].map(show), std_err=worst["std_err"].map(show), ess=worst["ess"].round().astype(int)
        )
        tables = {"Over all periods": overall.map(show), "The largest in each period": worst}
        return Summary(f"Covariate balance over time for {self._name}", facts, tables, notes)

    def plot(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """A Love plot of `overall`, and then each comparison by period, within a band of what chance would give.

        Parameters
        ----------
        labels : dict, optional
            Words for columns and their levels, as for ``table_one``.
        ax : Axes or array of Axes, optional
            Given a single one, the Love plot is drawn alone.
        """
        if not len(self.table):
            raise InputError(
                f"There is nothing to plot: no covariate varies among {FEWEST_COMPARED} rows on each side."
            )
        words = Labels(labels, self._names.frame, self._names.vocabulary)

        def named(covariate: str) -> str:
            plain = covariate.removeprefix(SPREAD)
            if plain not in self._names.shown:
                return covariate
            return covariate.removesuffix(plain) + next(self._names.words([plain], words))

        largest = self.overall[["before", "after"]].abs().groupby("covariate", sort=False).max().rename(index=named)
        flat = self.table.rename(index=named, level="covariate").reset_index()
        panels = {}
        for comparison, own in flat.groupby("comparison", sort=False):
            later = [last for last in own["last_treatment"].unique() if last != FIRST]
            for last in later or [FIRST]:  # each line starts from the first period, which everyone shares
                title = f"{comparison}" if last in (FIRST, ANY) else f"{comparison}, after {words.of(last)}"
                panels[title] = own[own["last_treatment"].isin([FIRST, last])]
        return draw_period_balance(largest, panels, self.threshold, self._measure, words.of(self._period_name), ax)

    @property
    def _measure(self) -> str:
        return "correlation, given the last dose" if self._is_dose else "standardized mean difference"

    def _headline(self) -> str:
        return f"{self._name}, largest imbalance over all periods {self.max_abs:.3f}, {self.verdict}"


def _averaged(figures: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The mean for each of the keys. Different periods' figures are uncorrelated under a right model."""
    shares = figures["precision"] / figures["precision"].groupby(keys, sort=False).transform("sum")
    means = figures[["before", "after"]].mul(shares, axis=0).groupby(keys, sort=False).sum()
    return means.assign(std_err=np.square(shares * figures["std_err"]).groupby(keys, sort=False).sum() ** 0.5)


def _beyond_chance(tables: Sequence[pd.DataFrame], threshold: float) -> str | None:
    """Words for the surest figure beyond both the threshold and chance, in the first table that has one."""
    for table in filter(len, tables):
        size = table["after"].abs().to_numpy()
        sureness = size / table["std_err"].to_numpy() * (size > threshold)
        if sureness.max() > critical_t(np.inf, FALSE_ALARM / len(tables) / len(table)):
            key = dict(zip(table.index.names, table.index[sureness.argmax()], strict=True))
            where = f" in period {key['period']}" if "period" in key else ""
            where += (
                "" if key.get("last_treatment", ANY) == ANY else f", with the last treatment {key['last_treatment']}"
            )
            return f"{key['covariate']} is at {size[sureness.argmax()]:.3f} ({key['comparison']}){where}"
    return None


# The figures


@dataclass(frozen=True, eq=False)
class _Comparison:
    """Some rows of one period, and what their covariates are set against."""

    last_treatment: str
    name: str
    rows: IntArray  # among the period's
    treatment: FloatArray  # 1 and 0 for two arms, or else what is to be uncorrelated


def _figures(fit: ScoreFit | DoseFit, covariates: Matrix) -> tuple[pd.DataFrame, int]:
    """The whole table, with each figure's precision; and the number of comparisons that were too thin for it."""
    sample, panel = fit.sample, fit.sample.layout
    stabilized = stabilized_weights(fit)
    weights = stabilized * sample.weights
    # Precision must not depend on a period's own weights, or those that missed their heavy rows would count most.
    earlier = np.where(panel.period > 0, panel.lag(stabilized), 1) * sample.weights
    covariates = replace(covariates, values=covariates.dense("Balance by period"))
    bare = replace(sample, panel=None, whole=None, clusters=sample.clusters if panel.clustered else None)
    comparisons = _arm_comparisons(sample) if isinstance(fit, ScoreFit) else _dose_comparisons(fit)

    frames, left_out = [], 0
    for period, (in_period, own) in enumerate(zip(panel.by_period, comparisons, strict=True)):
        columns = _with_spreads(covariates, in_period, sample.weights[in_period])
        for comparison in own:
            rows = in_period[comparison.rows]
            counts = np.unique_counts(comparison.treatment).counts
            if len(counts) < 2 or (counts.min() if len(counts) == 2 else len(rows)) < FEWEST_COMPARED:
                left_out += len(counts) > 1
                continue
            varying = replace(columns, values=take_rows(columns.values, comparison.rows))
            varying = varying.select(~constant_columns(varying.values))
            cell = _cell(bare, rows, comparison.treatment, varying)
            measured = among_recorded(_measure, varying, cell, weights[rows])

            spread = np.var(comparison.treatment) if cell.levels else 1
            values = (period + panel.start, comparison.last_treatment, comparison.name, varying.names)
            frame = dict(zip(KEYS, values, strict=True)) | measured
            frame |= {"rows": len(rows), "ess": effective_sample_size(weights[rows])}
            frames.append(pd.DataFrame(frame | {"precision": effective_sample_size(earlier[rows]) * spread}))

    if not frames:
        empty = pd.DataFrame(columns=[*KEYS, "before", "after", "std_err", "rows", "ess", "precision"], dtype=float)
        return empty.set_index(KEYS), left_out
    return pd.concat(frames).dropna().set_index(KEYS), left_out


def _arm_comparisons(sample: Sample) -> Iterator[list[_Comparison]]:
    """For each period, every pair of arms after each last one."""
    panel, levels = sample.layout, sample.levels
    for period, rows in enumerate(panel.by_period):
        arms, last = sample.treatment[rows], sample.treatment[panel.previous[rows]]
        groups = {name: last == arm for arm, name in levels.items()} if period else {FIRST: np.ones(len(rows), bool)}

        comparisons = []
        for last_name, members in groups.items():
            for second, first in combinations(sorted(levels), 2):
                own = np.flatnonzero(members & ((arms == first) | (arms == second)))
                name = f"{levels[first]} - {levels[second]}"
                comparisons.append(_Comparison(str(last_name), name, own, 1.0 * (arms[own] == first)))
        yield comparisons


def _dose_comparisons(fit: DoseFit) -> Iterator[list[_Comparison]]:
    """For each period, what the last dose leaves of the dose, of its spread and of being at a heap."""
    dose, numerator = fit.sample.treatment, dose_numerator(fit)
    above = above_heap(dose, fit.heap)
    residuals = numerator.standardized(dose)
    heap_residuals = ~above - numerator.heap_chance

    for rows in fit.sample.layout.by_period:
        if np.ptp(dose[rows]) == 0:
            yield []
            continue
        own = np.flatnonzero(above[rows])
        residual = residuals[rows[own]]
        comparisons = [_Comparison(ANY, "dose", own, residual), _Comparison(ANY, "spread", own, np.abs(residual))]
        if fit.heap is not None:
            comparisons.append(_Comparison(ANY, "heap", np.arange(len(rows)), heap_residuals[rows]))
        yield comparisons


def _with_spreads(covariates: Matrix, rows: IntArray, weights: FloatArray) -> Matrix:
    """One period's covariates, and each number's distance from its mean. A wrong model can balance means alone."""
    x = take_rows(covariates.values, rows)
    numbers = x[:, covariates.plain]
    spreads = np.abs(numbers - mean_and_sd(numbers, weights)[0])
    added = (Column(SPREAD + each.name, each.term, each.parts) for each in covariates.columns if each.plain)
    return replace(covariates, values=side_by_side(x, spreads), columns=(*covariates.columns, *added))


def _cell(sample: Sample, rows: IntArray, treatment: FloatArray, covariates: Matrix) -> Sample:
    """A comparison, as a sample of one time point."""
    return replace(
        sample,
        rows=sample.rows[rows],
        treatment=treatment,
        covariates=covariates,
        weights=sample.weights[rows],
        clusters=None if sample.clusters is None else sample.clusters[rows],
        levels=TWO_ARMS if sample.levels else {},
    )


def _measure(x: Any, cell: Sample, weights: FloatArray) -> dict[str, FloatArray]:
    """The figures before and after, and the standard error of the latter."""
    treatment = cell.treatment
    mean, sd = mean_and_sd(x, weights)
    if cell.levels:
        statistics = arm_statistics(x, cell, weights, read_estimand("ATE", cell, None))
        before, after = statistics[""]
        loadings = weights * np.where(treatment == 1, 1 / (weights @ treatment), -1 / (weights @ (1 - treatment)))
        sd = mean_and_sd(x, cell.weights)[1]
        pooled_sd = np.hypot(statistics["sd_treated_"][0], statistics["sd_control_"][0]) / np.sqrt(2)
        scale = np.where(pooled_sd > 0, pooled_sd, sd)
    else:
        before, after = (dose_correlations(x, treatment, each)[0] for each in (cell.weights, weights))
        loadings = weights * standardized(treatment, weights) / weights.sum()
        scale = sd

    influence = loadings[:, None] * (x - mean)
    if cell.clusters is not None:
        influence = group_totals(influence, cell.clusters, cell.clusters.max() + 1)
    # A sandwich falls short when a few rows weigh most, so it is no less than what the weights alone imply.
    variance = np.maximum(np.square(influence).sum(axis=0), loadings @ loadings * sd**2)
    std_err = np.sqrt(variance) / np.where(scale > 0, scale, np.nan)
    return {"before": before, "after": after, "std_err": std_err}
