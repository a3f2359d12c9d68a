"""The effect of a treatment with two or more arms."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError
from gpsvar.data.labels import GivenLabels, check_distinct
from gpsvar.data.notes import Note, Severity
from gpsvar.data.odd_values import heavy_row_notes
from gpsvar.description.result import EffectQuestion
from gpsvar.estimators.arm_risks import ArmRisks, arm_exits
from gpsvar.estimators.arms import ArmMeans, arm_estimates, arm_means
from gpsvar.estimators.sensitivity import Moments, arm_moments
from gpsvar.inference.contrasts import SCALES, ArmEstimates, check_scale
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest, joint_test
from gpsvar.numerics.arrays import FloatArray, stored
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import confidence
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary
from gpsvar.results.arms import Comparisons, arm_overview
from gpsvar.results.findings import Finding, Findings
from gpsvar.results.single_effect import Analyses, SingleEffect
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Overview
from gpsvar.stages import Analysis, ArmWeighting


@dataclass(frozen=True, eq=False)
class ArmEffect:
    """One subgroup's means."""

    of_all: ArmEstimates  # those of all the subgroups, which covary through the treatment model
    place: int  # its own among them
    effective_sizes: FloatArray
    largest_share: float  # of the variance, that of the row with the most influence
    model_variance: bool
    heavy_row_notes: Sequence[str]
    follow_up_notes: Sequence[str]

    @property
    def arms(self) -> ArmEstimates:
        return self.of_all.take(slice(self.place, self.place + 1))


@one_thread
def estimate_effect(analyses: Analyses[ArmWeighting], compared: Comparisons, by: Hashable | None) -> Effect:
    fitted = analyses(by).map(lambda analysis: (analysis, *_means(analysis)))
    first = fitted.found[0][0]
    of_all = arm_estimates([arms for _, arms, _ in fitted.found], first.design.fitted_sample, first.outcome)

    findings = []
    for place, (analysis, arms, follow_up_notes) in enumerate(fitted.found):
        design = analysis.design
        row, share = heaviest_row(arms)
        heavy = heavy_row_notes(design.sample, design.weights, analysis.outcome, design.fitted_sample.rows[row], share)
        model_variance = bool(arms.means.dispersion.any())
        effect = ArmEffect(of_all, place, arms.sizes, share, model_variance, heavy, follow_up_notes)
        findings.append(Finding(effect, analysis, arms.model))
    for_everyone = None if by is None else partial(estimate_effect, analyses, compared, None)
    return Effect(Findings([fitted.holding(findings)]), compared, _for_everyone=for_everyone)


def heaviest_row(arms: ArmMeans) -> tuple[int, float]:
    """The row with the most influence on the contrasts, and its share of their variance."""
    squares = arms.means.influence[:].var(axis=1)
    return int(squares.argmax()), float(squares.max() / (squares.sum() or 1))


def _means(analysis: Analysis[ArmWeighting]) -> tuple[ArmMeans, Sequence[str]]:
    """The arms' means, or their risks by a horizon with the notes on follow-up."""
    design, outcome, notes = analysis.design, analysis.outcome, tuple[str, ...]()
    if outcome.follow_up is None or (horizon := outcome.follow_up.horizon) is None:
        arms = arm_means(design, outcome)
    else:
        exits = arm_exits(design, outcome)
        exits.check("horizon", horizon)
        risks = ArmRisks(design, outcome, exits)
        arms = risks.at(np.array([horizon]))
        notes = risks.hazards.notes(horizon) if risks.hazards else ()
    return replace(arms, means=replace(arms.means, influence=stored(arms.means.influence))), notes


@dataclass(eq=False, repr=False)
class Effect(SingleEffect[ArmEffect]):
    """The effect of a treatment with arms, from a design's ``effect``.

    `estimate`, `std_err` and `pvalue` are for the difference in means, treated minus control. With ``by=``
    each is a Series, with an entry for each subgroup. With three or more arms it has one for each against the
    reference.
    """

    _compared: Comparisons

    @one_thread
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The rows `treated`, `control` and `difference`, and `ratio` and `odds_ratio` where they apply.

        A ratio's `std_err` is that of its log. The arms' means have no `pvalue`. For the ratio of a Gaussian
        outcome's means, see `contrast`.

        With three or more arms there is a row for each level, and then rows such as ``"B - A"`` and ``"B / A"``
        against the reference. `band_lower` and `band_upper` hold for every pair of arms at once.
        """
        compared, frames = self._compared, []
        scales = SCALES[self._outcome.family.name][: 2 if compared.several else None]
        for arms in self._subgroup_arms:
            rows = compared.rows(arms, scales, alpha, band=compared.several)
            columns = list(rows.values())[-1].columns  # a contrast has them all
            frame = pd.concat(rows.values())[columns].set_axis(pd.Index(list(rows)))
            if compared.several:
                frame.iloc[: len(compared.names), -2:] = np.nan  # the band is for the pairs
            frames.append(frame)
        return self._groups.joined(frames)

    def contrast(
        self, level: Any = None, reference: Any = None, *, scale: str = "difference", alpha: float = 0.05
    ) -> pd.Series | pd.DataFrame:
        """One arm against another: the estimate, its error, limits and p-value. With ``by=``, a row each.

        Of two, `level` is by default the treated, or the first strategy. The reference is by default the other one, or
        that of ``effect``. Among three or more the row also has `band_lower` and `band_upper`, which hold for every
        pair at once. `scale` is "difference", "ratio" wherever the means are positive, or "odds_ratio" for a risk. A
        ratio's `std_err` is that of its log.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex + wt71", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().effect("death ~ age").contrast(scale="ratio").index)
        ['estimate', 'std_err', 'ci_lower', 'ci_upper', 'pvalue']
        """
        compared = self._compared
        if level is None and not compared.several:
            level = compared.names[0]
        arm = compared.place("level", level)
        other = compared.reference if reference is None else compared.place("reference", reference)
        if arm == other:
            raise InputError(
                f"A contrast needs two {compared.noun}, but level and reference are both {level!r}. Change one."
            )
        frame = pd.concat([compared.row(arms, (arm, other), scale, alpha) for arms in self._subgroup_arms])
        return frame.iloc[0].rename(level) if self._by is None else self._groups.rows(frame)

    def test_equal(self) -> HypothesisTest | pd.DataFrame:
        """A Wald test that all the arms have one mean. With ``by=``, a row each."""
        return self._tests(self._equality_tests())

    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The answer and the estimates, with anything about overlap, balance or sample size that bears on them.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        compared, words = self._compared, self._words
        least_df = [arms.contrast(compared.pairs, "difference").df.min() for arms in self._subgroup_arms]
        facts, said = words.over_data_sets(partial(self._overview, least_df), [self._contrasts("difference")])
        answer = self._answer(alpha, compared.openings(self._treatment.name))
        caption = f"{confidence(alpha)} intervals"
        if compared.several:
            with suppress(InputError):  # too few clusters for so many arms
                answer += words.test_lines(self._equality_tests())
            caption += ", and a band for all pairs at once"
        if self._outcome.family is not GAUSSIAN:
            caption += LOG_ERROR
        title = f"Effect of {self._treatment.name} on {self._outcome.name}"
        return ResultSummary(title, answer, facts, {caption: self.summary_frame(alpha)}, said, notes)

    def plot(
        self, *, scale: str = "difference", alpha: float = 0.05, labels: GivenLabels = None, ax: Any = None
    ) -> Figure:
        """A forest plot with its numbers, events and rows. A ratio has a log axis.

        With ``by=`` it has a line for each subgroup, the test of interaction on `scale`, and an overall line: the same
        analysis without ``by=``. `labels` renames columns, levels and arms, as for ``table_one``.
        """
        check_scale(scale, self._outcome.family)
        words = self._words
        against = "" if self._compared.several else f", {self._pair_names(labels)[0]}"
        label = f"{words.outcome_name(labels)}: {words.measure(scale)}{against}"
        return self._forest(words.treatment_name(labels), label, scale, alpha, labels, ax)

    # The estimates

    @cached_property
    def _arms(self) -> ArmEstimates:
        """A set for each subgroup."""
        return self._findings.pooled_jointly(
            lambda effects: effects[0].of_all.take(np.array([effect.place for effect in effects]))
        )

    @property
    def _subgroup_arms(self) -> list[ArmEstimates]:
        return [self._arms.take(slice(k, k + 1)) for k in range(len(self._groups.found))]

    def _contrasts(self, scale: str) -> Estimates:
        if scale != "difference" and self._arms.at_end.any():
            raise InputError(
                f'An arm of a subgroup has no {scale}, as its outcome does not vary. Use scale="difference".'
            )
        return self._arms.contrast(self._compared.pairs, scale)

    def _contrast_frame(self, scale: str, alpha: float) -> pd.DataFrame:
        compared = self._compared
        table = pd.concat([self._arms.contrast_frame(pair, scale, alpha) for pair in compared.pairs])
        if not compared.several:
            return self._indexed(table)
        return self._groups.dealt(table, [compared.label(pair, scale) for pair in compared.pairs])

    def _equality_tests(self) -> list[HypothesisTest]:
        steps = np.diff(np.eye(len(self._compared.names)), axis=0)
        title = f"Test that all the {self._compared.noun} have one mean"
        return [
            joint_test(title, [effect.arms.means for effect in effects], steps)
            for effects in self._findings.by_subgroup
        ]

    def _moments(self, analysis: Analysis[ArmWeighting]) -> Moments:
        return arm_moments(analysis.design, analysis.outcome, self._compared.pairs)

    def _influence(self, analysis: Analysis[ArmWeighting]) -> FloatArray:
        influence = stored(_means(analysis)[0].means.influence)
        arms, references = np.transpose(self._compared.pairs)
        return influence[:, arms] - influence[:, references]

    # Several arms give each subgroup several contrasts

    @property
    def _is_one(self) -> bool:
        return self._by is None and not self._compared.several

    def _indexed(self, rows: pd.DataFrame) -> pd.DataFrame:
        if not self._compared.several:
            return super()._indexed(rows)
        labels = [self._compared.label(pair, "difference") for pair in self._compared.pairs]
        starts = range(0, len(rows), len(labels))
        return self._groups.joined([rows.iloc[k : k + len(labels)].set_axis(labels) for k in starts])

    def _pair_names(self, labels: GivenLabels) -> list[str]:
        return [self._compared.versus(pair, self._words.arm_names(labels)) for pair in self._compared.pairs]

    def _line_names(self, alone: str, labels: GivenLabels = None) -> list[str]:
        groups = super()._line_names(alone, labels)
        if not self._compared.several:
            return groups
        pairs = self._pair_names(labels)
        return pairs if self._by is None else [f"{group}: {pair}" for group in groups for pair in pairs]

    def _count_cells(self, labels: GivenLabels) -> pd.DataFrame:
        words, pairs = self._words, self._compared.pairs
        first = "Strategy" if words.strategies else "Arm"
        arms = [first, "Reference"] if self._compared.several else words.arm_names(labels, capital=True)
        check_distinct(arms)
        cells = {
            level: [[words.count_cell(counts[arm]) for arm in pair] for pair in pairs]
            for level, counts in zip(self._groups.values, self._findings.counts, strict=True)
        }
        rows = [row for level in self._groups.levels for row in cells.get(level, [["", ""]] * len(pairs))]
        return pd.DataFrame(rows, columns=[f"{arm}\n{words.count_heading(labels)}" for arm in arms])

    def _contrast_counts(self, counts: FloatArray) -> list[dict[str, FloatArray]]:
        return [
            {"": counts[arm] + counts[reference], "_treated": counts[arm], "_control": counts[reference]}
            for arm, reference in self._compared.pairs
        ]

    # The description

    def _options(self) -> dict[str, Any]:
        return {"reference": self._compared.reference_name}

    def _question(self) -> EffectQuestion:
        return EffectQuestion(
            self._compared.reference_name,
            at_end=bool(self._arms.at_end.any()),
            model_variance=any(finding.value.model_variance for finding in self._groups.found),
            interaction_scales=list(self._interactions()),
        )

    def _overview(self, least_df: Sequence[float], data_set: Subgroups[Finding[ArmEffect]]) -> Overview:
        effects = [finding.value for finding in data_set.found]
        cautions = list(map(self._cautions, data_set.found, least_df, strict=True))
        facts, notes = arm_overview(data_set, self._compared, cautions, [each.effective_sizes for each in effects])
        whose = "the" if self._by is None else "its subgroup's"
        facts["Largest row's share"] = f"{max(each.largest_share for each in effects):.1%} of {whose} variance"
        return facts, notes

    def _cautions(self, finding: Finding[ArmEffect], least_df: float) -> list[str]:
        effect, arms = finding.value, finding.value.arms
        constant = [
            Note(
                f"{self._outcome.name} is {mean:g} throughout {self._compared.members(name)}. The limits are Wilson's "
                "on its effective size, combined as by Newcombe, and a ratio has only one.",
                Severity.CAUTION,
            )
            for name, mean, at_end in zip(self._compared.names, arms.means.values, arms.at_end[0], strict=True)
            if at_end
        ]
        return [
            *self._words.df_notes(least_df),
            *constant,
            *effect.heavy_row_notes,
            *finding.description.outcome.model_notes,
            *effect.follow_up_notes,
        ]

    @property
    def _analysis_name(self) -> str:
        return self._findings.settings.design.name

    def _headline(self) -> str:
        return self._in_a_line(f"{self._treatment.name} on {self._outcome.name}")
