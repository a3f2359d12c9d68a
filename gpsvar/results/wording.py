"""The words that every result shares: names for its subgroups and contrasts, and the facts and notes of a summary."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import counted
from gpsvar.data.labels import GivenLabels, Labels, arm_names, check_distinct, treatment_name
from gpsvar.data.notes import Note, Severity
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.description.result import Settings
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest
from gpsvar.inference.pooling import PooledEstimates
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.report.formats import p_equals
from gpsvar.report.merging import merged_facts, merged_notes, ranged
from gpsvar.results.findings import Finding, Findings
from gpsvar.results.subgroups import Subgroups

type Overview = tuple[dict[str, Any], list[str]]  # the facts and notes of a summary

FEW_DF = 30  # degrees of freedom, below which a summary says why its interval is long
SAME = Note(
    "Every data set gives the same estimates. Check that they are separate imputations, of columns that are in use.",
    Severity.UNTRUSTED,
)


class Wording:
    """For one result's findings."""

    def __init__(self, findings: Findings[Any]) -> None:
        self.findings, self.groups, self.by = findings, findings.groups, findings.by
        self.treatment, self.outcome = findings.settings.treatment, findings.settings.outcome
        self.strategies = list(findings.settings.design.strategies)

    # Names

    def labels(self, given: GivenLabels) -> Labels:
        """The option `labels`, checked against the data."""
        sample = self.findings.first.analysis.design.sample
        groups = {} if self.by is None else {self.by: self.groups.levels}
        own = dict.fromkeys([*self.strategies, self.outcome.name], ())
        return Labels(given, sample.frame, {**sample.names, **own, **groups})

    def treatment_name(self, given: GivenLabels) -> str:
        return treatment_name(self.findings.first.analysis.design.sample, self.labels(given))

    def outcome_name(self, given: GivenLabels) -> str:
        labels, event = self.labels(given), self.outcome.event
        if event is None or self.outcome.name in labels:
            return labels.of(self.outcome.name)
        return f"{labels.of(event.event_name)} by {labels.of(event.time_name)} = {event.horizon:g}"

    def arm_names(self, given: GivenLabels, *, capital: bool = False) -> list[str]:
        if self.strategies:
            return list(map(self.labels(given).of, self.strategies))
        return arm_names(self.findings.first.analysis.design.sample, self.labels(given), capital=capital)

    def curve_names(self, given: GivenLabels) -> list[str]:
        """One for each subgroup that has an estimate. They key its curve, so no two may be alike."""
        labels = self.labels(given)
        names = ["Estimate" if self.by is None else labels.group(self.by, level) for level in self.groups.values]
        check_distinct(names)
        return names

    def measure(self, scale: str) -> str:
        """The field's name for a contrast, such as "risk ratio"."""
        if (self.outcome.quantity, scale) == ("mean", "ratio"):
            return "ratio of means"
        return {"odds_ratio": "odds ratio", "total": "total change"}.get(scale, f"{self.outcome.quantity} {scale}")

    def by_subgroup(self, headline: str) -> str:
        return headline if self.by is None else f"{headline}, by {self.by}"

    # The answer at the head of a summary

    @property
    def leading_scales(self) -> tuple[str, ...]:
        """Those on which an answer is given. Subgroups get only the first."""
        scales = ("difference",) if self.outcome.family is GAUSSIAN else ("ratio", "difference")
        return scales if self.by is None else scales[:1]

    def openings(self, names: Sequence[str] = ("",), *, every: bool = False) -> list[str]:
        """What begins each line of an answer, for each subgroup that has an estimate or for `every` one."""
        levels = self.groups.levels if every else self.groups.values
        groups = [""] if self.by is None else [f"{self.by} = {level}" for level in levels]
        return [", ".join(filter(None, (group, name))) for group in groups for name in names]

    def test_lines(self, tests: Sequence[HypothesisTest | None]) -> list[str]:
        """One test, or its like in each subgroup."""
        by_title = defaultdict[str, list[str]](list)
        for level, test in zip(self.groups.values, tests, strict=True):
            if test is not None:
                where = "" if self.by is None else f" ({self.by} = {level})"
                by_title[test.title].append(p_equals(test.pvalue) + where)
        return [f"{title}: {', '.join(each)}" for title, each in by_title.items()]

    # Counts

    @property
    def has_events(self) -> bool:
        return self.findings.first.counts.has_events

    @property
    def _size_name(self) -> str | None:
        """The column of person-time or trials, out of which events are counted."""
        return (self.outcome.time_name or self.outcome.trials_name) if self.has_events else None

    @property
    def units(self) -> tuple[str, str]:
        """What is counted: one of them, and several."""
        if self.strategies:
            return "follower", "followers"
        return ("row", "rows") if self.treatment.sample.panel is None else ("person", "people")

    def count_heading(self, given: GivenLabels) -> str:
        _, units = self.units
        size = self.labels(given).of(self._size_name) if self._size_name else units
        return f"events/{size}" if self.has_events else units

    def count_cell(self, counts: FloatArray) -> str:
        """Such as "91/403"."""
        events, rows, size = counts
        return f"{events:,.0f}/{size:,.0f}" if self.has_events else f"{rows:,.0f}"

    def count_line(self) -> str:
        """The events and rows of all the subgroups together."""
        lines = list(map(self._count_words, self.findings.counts.sum(axis=0)))
        if self.strategies:
            lines = [f"{line} ({name})" for line, name in zip(lines, self.strategies, strict=True)]
        elif self.treatment.arms:
            prefix = f"{self.treatment.name} = " if self.treatment.several_arms else ""
            lines = [f"{line} ({prefix}{arm})" for line, arm in zip(lines, self.treatment.arms, strict=True)]
        return "; ".join(lines) + (", on average over the data sets" if self.findings.is_pool else "")

    def _count_words(self, counts: FloatArray) -> str:
        events, rows, size = counts
        unit, units = self.units
        words = f"{round(rows):,} {unit if round(rows) == 1 else units}"
        words += f" with {size:,.0f} {self._size_name}" if self._size_name else ""
        return f"{counted(round(events), 'event')} in {words}" if self.has_events else words

    # Facts and notes

    def df_notes(self, df: float, what: str = "the difference", few: float = FEW_DF) -> list[str]:
        """Why an interval is longer than its standard error suggests, if it is."""
        rows = "rows" if self.treatment.sample.panel is None else "people"
        units = f"{rows}, clusters or imputed data sets" if self.findings.is_pool else f"{rows} or clusters"
        words = f"Few {units} carry {what}, so its t quantile has {df:.1f} degrees of freedom."
        return [Note(words, Severity.CAUTION, -df)] if df < few else []

    def over_data_sets(
        self, overview: Callable[[Subgroups[Finding[Any]]], Overview], chief: Sequence[Estimates]
    ) -> Overview:
        """The overview of each data set, merged. A pool also gives the information that its `chief` estimates miss."""
        overviews = list(map(overview, self.findings.data_sets))
        if not self.findings.is_pool:
            return overviews[0]
        facts, notes = zip(*overviews, strict=True)
        pools = [each for each in chief if isinstance(each, PooledEstimates)]
        shares = np.concatenate([each.missing_information[each.std_err > 0] for each in pools])
        added = {
            "Pooled": f"over {len(overviews)} imputed data sets, by Rubin's rules",
            "Fraction of missing information": ranged([f"{share:.2f}" for share in shares]) or None,
        }
        differ = any(each.between.max() > 1e-12 for each in pools)
        return added | merged_facts(facts), [*([] if differ else [SAME]), *merged_notes(notes, self.by)]


def overview(data_set: Subgroups[Finding[Any]], cautions: Sequence[Sequence[str]]) -> Overview:
    """What every summary says of one data set, given what its estimator has to say of each subgroup."""
    settings = data_set.found[0].analysis.settings
    subgroups = [finding.description for finding in data_set.found]
    facts = {
        "Design": settings.design.name,
        "Estimator": _estimator(settings),
        "Family": settings.outcome.family.name + _unit(settings.outcome),
        "People": sum(each.people or 0 for each in subgroups) or None,
        "Rows": sum(each.rows for each in subgroups),
        "Clusters": len(pd.unique(np.concatenate([each.clusters for each in subgroups]))) or None,
        "Survey strata": len(pd.unique(np.concatenate([each.survey_strata for each in subgroups]))) or None,
    }
    notes = [
        [*each.outcome.wild_value_notes, *own, *each.design.notes, *each.outcome.notes]
        for each, own in zip(subgroups, cautions, strict=True)
    ]
    return facts, data_set.merged(notes)


def _estimator(settings: Settings) -> str:
    if not settings.outcome.modelled:
        return "the design alone"
    return f"{'doubly robust: ' if settings.design.doubly_robust else ''}the design and an outcome model"


def _unit(outcome: OutcomeSettings) -> str:
    if outcome.trials_name is not None:
        return f", in events out of {outcome.trials_name}"
    return "" if outcome.time_name is None else ", in events per unit of person-time"
