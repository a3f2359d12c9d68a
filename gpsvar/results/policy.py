"""What a change to each row's own dose would do, as the user reads it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, check_option, counted
from gpsvar.data.labels import GivenLabels
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.description.result import PolicyQuestion
from gpsvar.estimators.augmented import Estimator
from gpsvar.estimators.dose_grid import POOR_OVERLAP
from gpsvar.estimators.dose_response import dose_estimator
from gpsvar.estimators.policy import Policies, PolicyEffects, PolicyRow, policy_effects
from gpsvar.estimators.policy_rules import PolicyOption
from gpsvar.estimators.sensitivity import Moments, policy_moments, with_outcome_model
from gpsvar.inference.bands import banded
from gpsvar.inference.contrasts import report
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.inference.pooling import pooled
from gpsvar.numerics.arrays import FloatArray, stored
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import confidence
from gpsvar.report.plots.dose_response import draw_policy_effects
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary, answers, first_answers
from gpsvar.results.findings import Finding, Findings
from gpsvar.results.single_effect import Analyses, SingleEffect
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Overview, overview
from gpsvar.stages import Analysis, DoseWeighting

ROWS = ("observed", "policy", "difference", "ratio", "total")
CONTRASTS = ROWS[2:]
WORDS = {
    "shift": "{} shifted by",
    "multiply": "{} multiplied by",
    "at_most": "{} held to at most",
    "at_least": "{} raised to at least",
}


@one_thread
def estimate_policy(analyses: Analyses[DoseWeighting], option: PolicyOption, by: Hashable | None) -> Policy:
    def find(analysis: Analysis[DoseWeighting]) -> Finding[PolicyEffects]:
        effects = policy_effects(analysis.design, analysis.outcome, option.rules)
        assert effects.estimator is not None
        return Finding(effects, analysis, effects.estimator.model)

    for_everyone = None if by is None else partial(estimate_policy, analyses, option, None)
    return Policy(Findings([analyses(by).map(find)]), option, _for_everyone=for_everyone)


@dataclass(eq=False, repr=False)
class Policy(SingleEffect[PolicyEffects]):
    """The outcome had each row's own dose been changed by a rule, from a design's ``policy``.

    For a single policy, `estimate`, `std_err` and `pvalue` are for the difference from the observed mean. With
    ``by=`` each is a Series.
    """

    _option: PolicyOption

    _AGAINST = "the doses observed"
    _MOVED = "the population"  # what the shares of a policy's reach are of

    @one_thread
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The rows `observed`, `policy`, `difference`, `ratio` and `total`.

        `total` is the difference times the rows, or for a rate or trials the change in events: below zero, those
        avoided. Each row counts by any sampling weight. A ratio's `std_err` is that of its log, and it is empty unless
        the means are positive. A list of policies adds a first level to the index, and `band_lower` and `band_upper`,
        which hold for them all at once.
        """
        option, frames = self._option, []
        index = pd.MultiIndex.from_product([option.values, ROWS], names=[option.name, None])
        policy_by_policy = np.arange(len(index)).reshape(len(ROWS), -1).T.ravel()
        for subgroup in zip(*map(self._rows, ROWS), strict=True):
            rows = [_reported(row, alpha, band=option.listed) for row in subgroup]
            frame = pd.concat(rows)[rows[-1].columns].iloc[policy_by_policy]
            frames.append(frame.set_axis(index if option.listed else list(ROWS)))
        return self._groups.joined(frames)

    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The answer and the estimates, with how many rows the policy moves and how far the data reach.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        words, values, differences = self._words, self._option.values, self._rows("difference")
        chief = [row.estimates for row in differences]
        facts, said = words.over_data_sets(partial(self._overview, [each.df.min() for each in chief]), chief)
        facts["Estimator"] = self._estimator_name()
        facts["Total"] = self._total()

        frame, caption = self.summary_frame(alpha).dropna(how="all"), f"{confidence(alpha)} intervals"
        if len(values) > 1:
            frame = frame[frame.index.get_level_values(-1).isin(["difference", "total"])]
            caption += f", and a band for all {len(values)} policies at once"
            rows = pd.concat([_reported(row, alpha) for row in differences])
            openings = words.openings([f"{self._option.name} = {value:g}" for value in values])
            answer = [*first_answers(answers(rows, words.measure("difference"), alpha, openings)), words.count_line()]
        else:
            answer = self._answer(alpha)
            caption += LOG_ERROR
        title = f"{self._outcome.name} with {self._rule(self._treatment.name)}, against {self._AGAINST}"
        return ResultSummary(title, answer, facts, {caption: frame}, said, notes)

    def plot(
        self,
        *,
        scale: str = "difference",
        alpha: float = 0.05,
        band: bool = True,
        labels: GivenLabels = None,
        ax: Any = None,
    ) -> Figure:
        """The "difference", "ratio" or "total": a forest plot, or for several policies a curve with its `band`.

        `labels` renames columns and levels, as for ``table_one``.
        """
        check_flag("band", band)
        check_option("scale", scale, CONTRASTS)
        words, option = self._words, self._option
        dose = words.treatment_name(labels)
        label = f"{words.outcome_name(labels)}: {words.measure(scale)} against {self._AGAINST}"
        if len(option.values) == 1:
            return self._forest(self._rule(dose), label, scale, alpha, labels, ax)
        curves = {
            name: _reported(row, alpha, band=True).set_axis(option.values).sort_index()
            for name, row in zip(words.curve_names(labels), self._rows(scale), strict=True)
        }
        return draw_policy_effects(curves, (WORDS[option.name].format(dose), label), scale, alpha, band, ax)

    # The estimates

    def _rows(self, name: str) -> list[PolicyRow]:
        """One of the table's rows, in each subgroup."""
        rows = [[effects.rows[name] for effects in subgroup] for subgroup in self._findings.by_subgroup]
        return [each[0]._replace(estimates=pooled([row.estimates for row in each])) for each in rows]

    def _single(self, scale: str) -> list[PolicyRow]:
        check_option("scale", scale, CONTRASTS)
        if (count := len(self._option.values)) > 1:
            raise InputError(f"There are {count} policies. Read summary_frame(), or pass one {self._option.name}=.")
        return self._rows(scale)

    def _contrasts(self, scale: str) -> Estimates:
        estimates = stack([row.estimates for row in self._single(scale)])
        if np.isnan(estimates.values).any():
            raise InputError('A ratio needs positive means, and these are not. Use scale="difference".')
        return estimates

    def _contrast_frame(self, scale: str, alpha: float) -> pd.DataFrame:
        return self._indexed(pd.concat([_reported(row, alpha) for row in self._single(scale)]))

    def _estimator(self, analysis: Analysis[DoseWeighting]) -> Estimator:
        """Only a benchmark's analysis, or one that is given a model for its residuals, needs a new fit."""
        for finding in self._groups.found:
            if finding.analysis is analysis and finding.value.estimator:
                return finding.value.estimator
        return dose_estimator(analysis.design, analysis.outcome)

    def _moments(self, analysis: Analysis[DoseWeighting]) -> Moments:
        if not analysis.outcome.covariates:
            analysis = replace(analysis, outcome=with_outcome_model(analysis.design.sample, analysis.outcome))
        estimator = self._estimator(analysis)
        return policy_moments(estimator, Policies(estimator, analysis.design.fit, self._option.rules))

    def _influence(self, analysis: Analysis[DoseWeighting]) -> FloatArray:
        estimator = self._estimator(analysis)
        means = estimator.means(Policies(estimator, analysis.design.fit, self._option.rules))
        return np.diff(stored(means.influence))

    # The description

    def _options(self) -> dict[str, Any]:
        name, values, listed = self._option
        return {"policy": {name: values.tolist() if listed else float(values[0])}}

    def _question(self) -> PolicyQuestion:
        stopped = sum(max(each.stopped for each in finding.value.positivity) for finding in self._groups.found)
        return PolicyQuestion(self._option.name, self._option.values, stopped, list(self._interactions()))

    def _check_comparable(self, label: Hashable) -> None:
        if (count := len(self._option.values)) > 1:
            raise InputError(
                f"compare takes single policies, but {label!r} has {count}. Give each its own label, "
                f"with one {self._option.name}=."
            )

    def _overview(self, least_df: Sequence[float], data_set: Subgroups[Finding[PolicyEffects]]) -> Overview:
        return overview(data_set, list(map(self._cautions, data_set.found, least_df, strict=True)))

    def _cautions(self, finding: Finding[PolicyEffects], least_df: float) -> list[str]:
        moved, unlikely, stopped = np.max(finding.value.positivity, axis=0)
        up_to = "up to " if len(self._option.values) > 1 else ""
        reach = (
            f"changes the dose of {up_to}{moved:.1%} of {self._MOVED}, and gives {up_to}{unlikely:.1%} a "
            "dose that almost no one like them has."
        )
        notes = self._words.df_notes(least_df)
        if unlikely >= POOR_OVERLAP:
            basis = "rests on the outcome model" if self._outcome.modelled else "cannot be trusted"
            notes.append(Note(f"The policy {reach} For those it {basis}.", Severity.OVERLAP, unlikely))
        else:
            notes.append(fact("The policy", reach))
        if stopped:
            notes.append(f"For {up_to}{counted(stopped)} the policy stops at the lowest or highest dose observed.")
        return [*notes, *finding.description.outcome.model_notes]

    def _estimator_name(self) -> str:
        return "doubly robust: the GPS and an outcome model" if self._outcome.modelled else "the GPS alone"

    def _total(self) -> str:
        """What the row `total` is."""
        outcome, sample = self._outcome, self._findings.first.analysis.design.sample
        unit, units = self._words.units
        if any(
            each.description.outcome.model.models_person_time for own in self._findings.data_sets for each in own.found
        ):
            words = "the change in the number of events, as person-time changes too"
        else:
            size = "observed person-time" if outcome.time_name else "trials" if outcome.trials_name else units
            words = f"the difference times the {size}"
        weighted = not np.allclose(sample.weights * sample.weight_scale, 1)
        return f"{words}, each {unit} counted by its sampling weight" if weighted else words

    def _rule(self, dose: str) -> str:
        """Such as "dose shifted by 1 to 3"."""
        values = self._option.values
        ends = dict.fromkeys(f"{end:g}" for end in (values.min(), values.max()))
        return f"{WORDS[self._option.name].format(dose)} {' to '.join(ends)}"

    @property
    def _cause(self) -> str:
        return f"having {self._rule(self._treatment.name)}"

    @property
    def _analysis_name(self) -> str:
        return "policy"

    def _headline(self) -> str:
        what = f"{self._outcome.name} with {self._rule(self._treatment.name)}"
        return what if len(self._option.values) > 1 else self._in_a_line(what)


def _reported(row: PolicyRow, alpha: float, *, band: bool = False) -> pd.DataFrame:
    frame = (banded if band else report)(row.estimates, row.family, row.scale, alpha)
    return frame.mask(frame["estimate"].isna())
