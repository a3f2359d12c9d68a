"""What a change to each person's own dose in every period would do. It is a `Policy`, against the natural course."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpsvar.data.notes import Note, Severity
from gpsvar.description.result import PolicyQuestion
from gpsvar.estimators.period_policies import MOST_UNWEIGHTED, WHY_UNWEIGHTED, PolicyWeighting, period_policy_effects
from gpsvar.estimators.policy import PolicyEffects
from gpsvar.estimators.policy_rules import PolicyOption
from gpsvar.inference.shared_doses import check_shared_doses
from gpsvar.numerics.parallel import one_thread
from gpsvar.results.arms import SMALL_ARM
from gpsvar.results.findings import Finding, Findings, PeriodFinding
from gpsvar.results.policy import Policy
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import FEW_DF, Overview
from gpsvar.stages import PeriodAnalysis


@one_thread
def estimate_period_policy(
    analyses: Callable[[Hashable | None], Subgroups[PeriodAnalysis]], option: PolicyOption, by: Hashable | None
) -> PeriodPolicy:
    def find(analysis: PeriodAnalysis) -> Finding[PolicyEffects]:
        assert isinstance(analysis.design, PolicyWeighting)
        effects = period_policy_effects(analysis.design, analysis.period_outcome)
        return PeriodFinding.of(effects, analysis, effects.means.estimator)

    subgroups = analyses(by)
    for each in subgroups.found:  # clusters that one subgroup shows are in the others too, so it refuses all
        check_shared_doses(each.design.sample, each.outcome, tests=len(subgroups.found))

    for_everyone = None if by is None else partial(estimate_period_policy, analyses, option, None)
    return PeriodPolicy(Findings([subgroups.map(find)]), option, _for_everyone=for_everyone)


@dataclass(eq=False, repr=False)
class PeriodPolicy(Policy):
    """The outcome had a rule changed each person's dose in every period, from the ``policy`` of a design for long data.

    It is a ``Policy``. The row `observed` is the natural course: the doses as they came, had no one been lost to
    follow-up. `total` is the difference times the people.
    """

    _AGAINST = "the natural course"
    _MOVED = "the rows"

    def _rule(self, dose: str) -> str:
        return f"{super()._rule(dose)} in every period"

    def _question(self) -> PolicyQuestion:
        return replace(super()._question(), unweighted=max(map(_unweighted, self._groups.found)))

    def _estimator_name(self) -> str:
        if any(_unweighted(finding) for data_set in self._findings.data_sets for finding in data_set.found):
            return "sequential regression, not doubly robust"
        return super()._estimator_name()

    def _overview(self, least_df: Sequence[float], data_set: Subgroups[Finding[Any]]) -> Overview:
        facts, notes = super()._overview(least_df, data_set)
        if not any(map(_unweighted, data_set.found)):
            least = np.sum([finding.value.effective_sizes for finding in data_set.found], axis=0).min()
            whose = "Least effective size" if len(self._option.values) > 1 else "Effective size"
            facts[whose] = f"{least:,.0f}, at the horizon"
        return facts, notes

    def _cautions(self, finding: Finding[Any], least_df: float) -> list[str]:
        notes: list[str] = []
        if share := _unweighted(finding):
            words = (
                f"The estimate is not doubly robust. No ratio of densities stands for {share:.0%} of the rows that the "
                f"policy moves, {WHY_UNWEIGHTED}. The effect on them rests on the outcome model alone, and the "
                "interval does not allow for that model being wrong."
            )
            notes.append(Note(words, Severity.UNTRUSTED))

        size = finding.value.effective_sizes.min()
        if size < FEW_DF:
            basis = "rests on the outcome model" if self._outcome.modelled else "cannot be trusted"
            words = (
                f"Poor overlap: by the horizon the policy's weights have an effective size of {size:.0f}. Its estimate "
                f"{basis}. Consider a smaller change, or an earlier horizon."
            )
            notes.append(Note(words, Severity.OVERLAP, 1 / max(size, 1)))
        elif size < SMALL_ARM:
            words = f"The effective sample size of the policy's weights is small, {size:.0f} at the horizon."
            notes.append(Note(words, Severity.SMALL, -size))
        return [*notes, *super()._cautions(finding, least_df)]


def _unweighted(finding: Finding[Any]) -> float:
    """The largest share of a policy's moved rows that rests on the regressions, or 0 if it is too small to matter."""
    share = float(finding.value.unweighted.max())
    return share if share > MOST_UNWEIGHTED else 0.0
