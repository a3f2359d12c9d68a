"""The effect of a treatment with two or more arms."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError
from gpsvar.data.labels import GivenLabels, arm_names, check_distinct
from gpsvar.data.notes import Note, Severity
from gpsvar.data.odd_values import heavy_row_notes
from gpsvar.estimators import sensitivity as moments
from gpsvar.estimators.arms import ArmMeans, arm_means
from gpsvar.estimators.survival import ArmRisks
from gpsvar.inference.arm_contrasts import ArmEstimates
from gpsvar.inference.contrasts import SCALES, check_scale
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest, joint_test
from gpsvar.numerics.arrays import FloatArray, IntArray, stored
from gpsvar.numerics.parallel import one_thread
from gpsvar.outcome.time_steps import RiskTimes
from gpsvar.report.formats import confidence
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary
from gpsvar.results.arm_result import ArmResult
from gpsvar.results.comparisons import Comparisons
from gpsvar.results.confoundable import Confoundable
from gpsvar.results.poolable import Description
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.tally import Tally
from gpsvar.stages import Analysis, ArmWeighting


class Effect(ArmResult, Confoundable[ArmWeighting]):
    """The effect of a treatment with arms, from a design's ``effect``.

    `estimate`, `std_err` and `pvalue` are for the difference in means, treated minus control. With ``by=``
    each is a Series, with an entry for each subgroup. With three or more arms it has one for each against the
    reference.
    """

    @one_thread
    def __init__(self, parts: Subgroups[Analysis[ArmWeighting]], compared: Comparisons) -> None:
        self._compared = compared
        fitted = parts.map(_means)
        super().__init__(parts, fitted.map(lambda arms: arms.model))
        arms = list(fitted.values.values())
        self._arms, self._sizes = self._estimates(arms), [each.sizes for each in arms]
        self._heaviest, self._notes = [_heaviest_row(each) for each in arms], [each.notes for each in arms]

    def _keep(self, places: IntArray) -> None:
        self._arms, self._sizes = self._arms.take(places), [self._sizes[k] for k in places]
        self._heaviest, self._notes = [self._heaviest[k] for k in places], [self._notes[k] for k in places]

    def _gather(self) -> None:
        self._arms = self._read(lambda source: source._arms)

    def _contrasts(self, scale: str) -> Estimates:
        if scale != "difference" and self._arms.at_end.any():
            raise InputError(
                f'An arm of a subgroup has no {scale}, as its outcome does not vary. Use scale="difference".'
            )
        return self._arms.contrast(self._compared.pairs, scale)

    @property
    def _is_one(self) -> bool:
        return self._by is None and not self._compared.several

    def _moments(self, part: Analysis[ArmWeighting]) -> moments.Moments:
        return moments.of_arms(part.design, part.outcome, self._compared.pairs)

    def _influence(self, part: Analysis[ArmWeighting]) -> FloatArray:
        influence, (first, second) = stored(_means(part).means.influence), np.transpose(self._compared.pairs)
        return influence[:, first] - influence[:, second]

    def _labelled(self, rows: pd.DataFrame) -> pd.DataFrame:
        if not self._compared.several:
            return super()._labelled(rows)
        labels = [self._compared.label(pair, "difference") for pair in self._compared.pairs]
        return self._groups.joined(
            [rows.iloc[k : k + len(labels)].set_axis(labels) for k in range(0, len(rows), len(labels))]
        )

    def _sets(self) -> list[ArmEstimates]:
        return [self._arms.take(slice(k, k + 1)) for k in range(len(self._parts))]

    def _contrast_rows(self, scale: str, alpha: float) -> pd.DataFrame:
        return pd.concat([self._arms.contrast_frame(pair, scale, alpha) for pair in self._compared.pairs])

    def _contrast_frame(self, scale: str = "difference", alpha: float = 0.05) -> pd.DataFrame:
        if not self._compared.several:
            return super()._contrast_frame(scale, alpha)
        table = self._contrast_rows(scale, alpha)
        return self._groups.dealt(table, [self._compared.label(pair, scale) for pair in self._compared.pairs])

    @one_thread
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The rows `treated`, `control` and `difference`, and `ratio` and `odds_ratio` where they apply.

        A ratio's `std_err` is that of its log. The arms' means have no `pvalue`. For the ratio of a Gaussian
        outcome's means, see `contrast`.

        With three or more arms there is a row for each level, and then rows such as ``"B - A"`` and ``"B / A"``
        against the reference. `band_lower` and `band_upper` hold for every pair of arms at once.
        """
        scales, frames = SCALES[self._family.name], []
        for arms in self._sets():
            rows = self._compared.rows(
                arms, scales[:2] if self._compared.several else scales, alpha, self._compared.several
            )
            frame = pd.concat(rows.values())[[*rows.values()][-1].columns].set_axis(pd.Index(list(rows)))
            if self._compared.several:
                frame.iloc[: len(self._compared.names), -2:] = np.nan
            frames.append(frame)
        return self._groups.joined(frames)

    def contrast(
        self, level: Any = "treated", reference: Any = None, *, scale: str = "difference", alpha: float = 0.05
    ) -> pd.Series | pd.DataFrame:
        """One arm against another: the estimate, its error, limits and p-value. With ``by=``, a row each.

        The reference is by default the controls, or that of ``effect``. Among three or more arms the row also has
        `band_lower` and `band_upper`, which hold for every pair at once. `scale` is "difference", "ratio" wherever the
        means are positive, or "odds_ratio" for a risk. A ratio's `std_err` is that of its log.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex + wt71", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().effect("death ~ age").contrast(scale="ratio").index)
        ['estimate', 'std_err', 'ci_lower', 'ci_upper', 'pvalue']
        """
        compared = self._compared
        pair = (
            compared.place("level", level),
            compared.reference if reference is None else compared.place("reference", reference),
        )
        if pair[0] == pair[1]:
            raise InputError(f"A contrast needs two arms, but level and reference are both {level!r}. Change one.")
        frame = pd.concat([compared.row(arms, pair, scale, alpha) for arms in self._sets()])
        return frame.iloc[0].rename(level) if self._by is None else self._groups.rows(frame)

    def test_equal(self) -> HypothesisTest | pd.DataFrame:
        """A Wald test that all the arms have one mean. With ``by=``, a row each."""
        return self._tests([self._equality(k) for k in range(len(self._parts))])

    def _equality(self, k: int) -> HypothesisTest:
        means = [source._arms.take(slice(k, k + 1)).means for source in self._sources]
        return joint_test("Test that all the arms have one mean", means, np.diff(np.eye(len(means[0].values)), axis=0))

    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The answer and the estimates, with anything about overlap, balance or sample size that bears on them.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        found = [self._df_notes(arms.contrast(self._compared.pairs, "difference").df.min()) for arms in self._sets()]
        facts, said = self._described(lambda source: source._description(found))
        answer, caption = self._answer(alpha, self._pair_names), f"{confidence(alpha)} intervals"
        if self._compared.several:
            with suppress(InputError):  # too few clusters for so many arms
                answer += self._test_lines([self._equality(k) for k in range(len(self._parts))])
            caption += ", and a band for all pairs at once"
        if len(SCALES[self._family.name]) > 1:
            caption += LOG_ERROR
        title = f"Effect of {self._treatment} on {self._outcome.name}"
        return ResultSummary(title, answer, facts, {caption: self.summary_frame(alpha)}, said, notes)

    def _description(self, found: list[list[str]]) -> Description:
        facts, notes = self._arm_overview([self._cautions(k, own) for k, own in enumerate(found)], self._sizes)
        whose = "the" if self._by is None else "its subgroup's"
        return facts | {
            "Largest row's share": f"{max(share for _, share in self._heaviest):.1%} of {whose} variance"
        }, notes

    def _cautions(self, k: int, found: list[str]) -> list[str]:
        part, arms, model = self._parts[k], self._arms.take(slice(k, k + 1)), list(self._groups.values.values())[k]
        notes: list[str] = [
            Note(
                f"{self._outcome.name} is {mean:g} throughout the {name} arm. The limits are Wilson's on its "
                "effective size, combined as by Newcombe, and a ratio has only one.",
                Severity.CAUTION,
            )
            for name, mean, at_end in zip(self._compared.names, arms.means.values, arms.at_end[0], strict=True)
            if at_end
        ]
        place, share = self._heaviest[k]
        notes += heavy_row_notes(
            part.design.sample, part.design.weights, part.outcome, part.design.fitted_sample.rows[place], share
        )
        return [*found, *notes, *(() if model is None else model.notes), *self._notes[k]]

    def plot(
        self, *, scale: str = "difference", alpha: float = 0.05, labels: GivenLabels = None, ax: Any = None
    ) -> Figure:
        """A forest plot with its numbers, events and rows. A ratio has a log axis.

        With ``by=`` it has a line for each subgroup, the test of interaction on `scale`, and an overall line: the same
        analysis without ``by=``. `labels` renames columns, levels and arms, as for ``table_one``.
        """
        check_scale(scale, self._family)
        treatment, outcome = self._names(labels)
        against = "" if self._compared.several else f", {self._pairs(labels)[0]}"
        return self._forest(treatment, f"{outcome}: {self._measure(scale)}{against}", scale, alpha, labels, ax)

    def _pairs(self, labels: GivenLabels) -> list[str]:
        names = arm_names(self._parts[0].design.sample, self._words(labels))
        return [self._compared.versus(pair, names) for pair in self._compared.pairs]

    def _line_names(self, alone: str, labels: GivenLabels = None) -> list[str]:
        if not self._compared.several:
            return super()._line_names(alone, labels)
        pairs, groups = self._pairs(labels), super()._line_names(alone, labels)
        return pairs if self._by is None else [f"{group}: {pair}" for group in groups for pair in pairs]

    def _count_columns(self, labels: GivenLabels = None) -> pd.DataFrame:
        tally, pairs, words = Tally.of(self._outcome), self._compared.pairs, self._words(labels)
        arms = arm_names(self._parts[0].design.sample, words, capital=True)
        arms = ["Arm", "Reference"] if self._compared.several else arms
        check_distinct(arms)
        heads = [f"{arm}\n{tally.heading(words)}" for arm in arms]
        cells = {
            level: [[tally.cell(own[arm]) for arm in pair] for pair in pairs]
            for level, own in zip(self._groups.values, self._counts(), strict=True)
        }
        empty = [["", ""]] * len(pairs)
        return pd.DataFrame([row for level in self._groups.levels for row in cells.get(level, empty)], columns=heads)

    def _headline(self) -> str:
        return self._in_a_line(f"{self._treatment} on {self._outcome.name}")


def _means(part: Analysis[ArmWeighting]) -> ArmMeans:
    if (follow_up := part.outcome.follow_up) is None or follow_up.horizon is None:
        arms = arm_means(part.design, part.outcome)
    else:
        risks = ArmRisks(part.design, part.outcome, ("horizon", follow_up.horizon))
        arms = replace(risks.at(RiskTimes(np.array([follow_up.horizon]))), notes=risks.cautions(follow_up.horizon))
    return replace(arms, means=replace(arms.means, influence=stored(arms.means.influence)))


def _heaviest_row(arms: ArmMeans) -> tuple[int, float]:
    """The place of the row with the largest influence on the differences, and its share of the squares."""
    squares = arms.means.influence[:].var(axis=1)
    return int(squares.argmax()), float(squares.max() / (squares.sum() or 1))
