"""What the results for a binary treatment and for a dose have in common."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.data.labels import GivenLabels, Labels, check_distinct, quantity, treatment_name
from gpsvar.data.odd_values import wild_notes
from gpsvar.data.outcome import Outcome
from gpsvar.inference.hypothesis import HypothesisTest
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.outcome.contract import OutcomeModel
from gpsvar.report.formats import p_equals
from gpsvar.report.methods.paragraph import Methods, methods
from gpsvar.report.methods.subject import doubly_robust
from gpsvar.report.summary import Reported
from gpsvar.results.outcome_model import FittedOutcome
from gpsvar.results.subgroups import Subgroups
from gpsvar.stages import Analysis, Weighting


class Result[Kind: Weighting](Reported):
    """Estimates for everyone, or for each subgroup."""

    def __init__(self, parts: Subgroups[Analysis[Kind]], models: Subgroups[OutcomeModel | None]) -> None:
        """Of the `parts`, only those that have an entry in `models` could be estimated."""
        self._groups, self._by = models, models.by
        self._parts = [parts.values[level] for level in models.values]
        self._outcome, self._treatment = self._parts[0].outcome, self._parts[0].design.sample.name
        self._family = self._outcome.family

    @property
    def outcome_model(self) -> FittedOutcome | None:
        """The outcome model, whose ``summary()`` has its terms and coefficients. None for ``"y ~ 1"``."""
        models = [model for model in self._groups.values.values() if model is not None]
        if not models:
            return None
        tables = [model.coefficients() for model in models]
        fitted = [
            p.design.sample.series(m.fitted, self._outcome.name) for p, m in zip(self._parts, models, strict=True)
        ]
        notes = self._groups.merged([model.notes for model in models])
        expected = pd.concat(pd.DataFrame(p.design.sample.expected, p.design.sample.index) for p in self._parts)
        table = self._groups.stacked(tables)
        return FittedOutcome(self._outcome, table, expected, pd.concat(fitted), notes, models[0].link)

    def methods(self) -> Methods:
        """A Methods paragraph for what was run, followed by its references. It is a ``str``."""
        return methods(self)

    def _words(self, labels: GivenLabels) -> Labels:
        sample = self._parts[0].design.sample
        groups = {} if self._by is None else {self._by: self._groups.levels}
        return Labels(labels, sample.frame, {**sample.names, self._outcome.name: (), **groups})

    def _names(self, labels: GivenLabels) -> tuple[str, str]:
        """The treatment and the outcome, in a reader's words."""
        words, name, follow_up = self._words(labels), self._outcome.name, self._outcome.follow_up
        outcome = words.of(name)
        if follow_up is not None and name not in words:
            outcome = f"{words.of(follow_up.event_name)} by {words.of(follow_up.time_name)} = {follow_up.horizon:g}"
        return treatment_name(self._parts[0].design.sample, words), outcome

    def _curve_names(self, labels: GivenLabels) -> list[str]:
        """One for each subgroup that has an estimate. They key its curve, so no two may be alike."""
        words = self._words(labels)
        names = ["Estimate" if self._by is None else words.group(self._by, level) for level in self._groups.values]
        check_distinct(names)
        return names

    def _arm_name(self, name: Any) -> str:
        return f"{self._treatment} = {name}" if self._parts[0].design.sample.several_arms else str(name)

    def _openings(self, names: Sequence[str] = ("",), *, every: bool = False) -> list[str]:
        """What begins each line of an answer, for each subgroup that has an estimate or for `every` one."""
        levels = self._groups.levels if every else self._groups.values
        groups = [""] if self._by is None else [f"{self._by} = {level}" for level in levels]
        return [", ".join(filter(None, (group, name))) for group in groups for name in names]

    @property
    def _leading_scales(self) -> tuple[str, ...]:
        """Those on which an answer is given. Subgroups get only the first."""
        scales = ("difference",) if self._family is GAUSSIAN else ("ratio", "difference")
        return scales if self._by is None else scales[:1]

    def _measure(self, scale: str) -> str:
        """The field's name for a contrast, such as "risk ratio"."""
        kind, names = quantity(self._outcome), {"odds_ratio": "odds ratio", "total": "total change"}
        return "ratio of means" if (kind, scale) == ("mean", "ratio") else names.get(scale, f"{kind} {scale}")

    def _by_subgroup(self, headline: str) -> str:
        return headline if self._by is None else f"{headline}, by {self._by}"

    def _check_subgroups(self) -> None:
        if len(self._parts) < 2:
            raise InputError("test_interaction compares subgroups, and there is only one. Pass by= a column.")

    def _tests(self, tests: Sequence[HypothesisTest]) -> HypothesisTest | pd.DataFrame:
        """The one test, or a row for each subgroup's."""
        if self._by is None:
            return tests[0]
        return self._groups.rows(pd.DataFrame([{"statistic": test.statistic, "pvalue": test.pvalue} for test in tests]))

    def _test_lines(self, tests: Sequence[HypothesisTest | None]) -> list[str]:
        """One test, or its like in each subgroup, as a line of an answer."""
        found = {level: test for level, test in zip(self._groups.values, tests, strict=True) if test is not None}
        if self._by is None:
            return [f"{test.title}: {p_equals(test.pvalue)}" for test in found.values()]
        by_title = defaultdict[str, list[str]](list)
        for level, test in found.items():
            by_title[test.title].append(f"{p_equals(test.pvalue)} ({self._by} = {level})")
        return [f"{title}: {', '.join(each)}" for title, each in by_title.items()]

    @property
    def _estimator(self) -> str:
        if self._outcome.covariates is None:
            return "the design alone"
        robust = "doubly robust: " if doubly_robust(self._parts[0].request.whole) else ""
        return f"{robust}the design and an outcome model"

    def _overview(self, own_notes: Sequence[Sequence[str]]) -> tuple[dict[str, Any], list[str]]:
        """The facts and notes of a summary."""
        names, of_designs = zip(*(part.name_and_notes() for part in self._parts), strict=True)
        notes = [
            [*wild_notes(part.design.sample, part.outcome), *own, *of_design, *part.outcome.notes]
            for part, own, of_design in zip(self._parts, own_notes, of_designs, strict=True)
        ]
        samples = [part.design.sample for part in self._parts]
        clusters = {code for s in samples if s.clusters is not None for code in pd.unique(s.clusters)}
        strata = samples[0].survey_strata
        facts = {
            "Design": names[0],
            "Estimator": self._estimator,
            "Family": self._family.name + _unit(self._outcome),
            "Rows": sum(map(len, samples)),
            "Clusters": len(clusters) or None,
            "Survey strata": None if strata is None else len(set(strata[list(clusters)])),
        }
        return facts, self._groups.merged(notes)


def _unit(outcome: Outcome) -> str:
    if outcome.trials_name is not None:
        return f", in events out of {outcome.trials_name}"
    return ", in events per unit of person-time" if outcome.is_rate else ""
