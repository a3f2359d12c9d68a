"""What every result has, and how results are pooled."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.data.notes import Severity, as_note
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.description.result import Description, Question
from gpsvar.description.treatment import TreatmentDescription
from gpsvar.inference.hypothesis import HypothesisTest
from gpsvar.report.methods.paragraph import Methods, methods_paragraph
from gpsvar.report.summary import Reported
from gpsvar.results.agreement import check_one_analysis
from gpsvar.results.findings import Finding, Findings
from gpsvar.results.outcome_model import FittedOutcome, fitted_outcome
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Wording


@dataclass(eq=False, repr=False)
class Result[Value](Reported):
    """Findings, and the ways to present them. A subclass's fields say what was asked."""

    _findings: Findings[Value]
    members: tuple[Self, ...] = field(default=(), kw_only=True)
    """The results that ``gv.pool`` was given. It is empty for any other result."""

    @property
    def outcome_model(self) -> FittedOutcome | None:
        """The outcome model, whose ``summary()`` has its terms and coefficients. None for ``"y ~ 1"``."""
        self._refuse_in_a_pool("outcome_model")
        return fitted_outcome(self._findings.groups)

    def methods(self) -> Methods:
        """A Methods paragraph for what was run, followed by its references. It is a ``str``."""
        return methods_paragraph([each._describe(pooled=bool(self.members)) for each in self._separately])

    def __repr__(self) -> str:
        text = super().__repr__()
        return f"{text[:-1]}, pooled over {len(self.members)} data sets>" if self.members else text

    def _question(self) -> Question:
        """What was asked and what the estimator did, in a result of one data set."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """What was asked beyond the settings, in which the members of a pool must agree."""
        raise NotImplementedError

    def _pooled(self, members: Sequence[Self]) -> Self:
        """The same question of all their findings."""
        findings = Findings.pooling([member._findings for member in members])
        return replace(self, _findings=findings, members=tuple(members))

    @cached_property
    def _separately(self) -> list[Self]:
        """A result for each data set, on a pool's own subgroups and grid."""
        if not self.members:
            return [self]
        return [replace(self, _findings=Findings([each]), members=()) for each in self._findings.data_sets]

    def _describe(self, *, pooled: bool) -> Description:
        settings, groups = self._findings.settings, self._findings.groups
        notes = map(as_note, self.summary().notes)
        return Description(
            settings.treatment,
            settings.design,
            settings.outcome,
            self._question(),
            groups.by,
            subgroups=[finding.description for finding in groups.found],
            failed_subgroups=list(groups.failures),
            overlap_notes=[note for note in notes if note.severity is Severity.OVERLAP],
            pooled=pooled,
        )

    @property
    def _words(self) -> Wording:
        return Wording(self._findings)

    @property
    def _groups(self) -> Subgroups[Finding[Value]]:
        return self._findings.groups

    @property
    def _by(self) -> Hashable | None:
        return self._findings.by

    @property
    def _treatment(self) -> TreatmentDescription:
        return self._findings.settings.treatment

    @property
    def _outcome(self) -> OutcomeSettings:
        return self._findings.settings.outcome

    def _tests(self, tests: Sequence[HypothesisTest]) -> HypothesisTest | pd.DataFrame:
        """The one test, or a row for each subgroup's."""
        if self._by is None:
            return tests[0]
        return self._groups.rows(pd.DataFrame([{"statistic": test.statistic, "pvalue": test.pvalue} for test in tests]))

    def _check_subgroups(self) -> None:
        if len(self._groups.found) < 2:
            raise InputError("test_interaction compares subgroups, and there is only one. Pass by= a column.")

    def _refuse_in_a_pool(self, name: str) -> None:
        if self.members:
            raise AttributeError(f"Each imputed data set has its own {name}. Read one, as in members[0].{name}.")


def pool_results[Member: Result[Any]](members: Sequence[Member]) -> Member:
    """One more of their kind."""
    check_one_analysis([member._findings for member in members], [member._options() for member in members])
    return members[0]._pooled(members)
