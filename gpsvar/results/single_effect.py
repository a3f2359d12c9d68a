"""What results have in common whose answer is a difference, for everyone or for each subgroup."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_number, quietly
from gpsvar.data.labels import GivenLabels
from gpsvar.description.result import Settings
from gpsvar.estimators.e_values import e_values_of
from gpsvar.estimators.sensitivity import (
    Moment,
    Moments,
    benchmark_shares,
    read_benchmark,
    with_scale,
    without_covariates,
)
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest, joint_test
from gpsvar.inference.pooling import pooled
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.doses import round_down
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import capital, p_equals
from gpsvar.report.plots.forest import draw_forest
from gpsvar.report.summary import answers, first_answers
from gpsvar.results.result import Result
from gpsvar.results.sensitivity import Sensitivity, SensitivityNames, read_shares
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Wording
from gpsvar.stages import Analysis, Weighting

type Analyses[Kind: Weighting] = Callable[[Hashable | None], Subgroups[Analysis[Kind]]]  # for any ``by=``


@dataclass(eq=False, repr=False)
class SingleEffect[Value](Result[Value]):
    """With ``by=``, `estimate`, `std_err` and `pvalue` are Series, with an entry for each subgroup."""

    # With subgroups, the call that gives the same result without them.
    _for_everyone: Callable[[], Self] | None = field(default=None, kw_only=True)

    _TREATMENT_VARIANCE = "the variance of the weights"  # what `treatment_share` is a share of

    @property
    def estimate(self) -> float | pd.Series:
        """The difference."""
        return self._difference("estimate")

    @property
    def std_err(self) -> float | pd.Series:
        """The standard error of the difference."""
        return self._difference("std_err")

    @property
    def pvalue(self) -> float | pd.Series:
        """The two-sided p-value for no difference."""
        return self._difference("pvalue")

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float] | pd.DataFrame:
        """The lower and upper limit of the difference; with ``by=``, a row of them for each subgroup."""
        limits = self._contrast_frame("difference", alpha)[["ci_lower", "ci_upper"]]
        return (float(limits.iat[0, 0]), float(limits.iat[0, 1])) if self._is_one else limits

    def test_interaction(self, *, scale: str = "difference") -> HypothesisTest:
        """A Wald test that the effect, on `scale`, is the same in every subgroup."""
        self._check_subgroups()
        effects = [each._contrasts(scale) for each in self._separately]
        subgroups = len(self._groups.found)
        steps = np.kron(np.diff(np.eye(subgroups), axis=0), np.eye(len(effects[0].values) // subgroups))
        return joint_test(f"Test that the {scale.replace('_', ' ')} is the same for every {self._by}", effects, steps)

    def e_value(self, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The E-values of the `estimate`, and of the `limit` nearer to no effect. With several effects, a row each.

        That is the risk ratio that a hidden confounder would need with both the treatment and the outcome to explain
        it away. For a Gaussian outcome, a difference of d standard deviations counts as a ratio of exp(0.91·d).
        The rate ratio of a first event that over 15% have is a hazard ratio, and is first made a risk ratio.
        """
        frame = e_values_of(lambda scale: self._contrast_frame(scale, alpha), self._findings.analyses)
        return frame.iloc[0].rename("e_value") if self._is_one else frame

    @one_thread
    def sensitivity(
        self,
        outcome_share: float | None = None,
        treatment_share: float | None = None,
        *,
        benchmark: Hashable | Sequence[Hashable] | None = None,
        multiple: float = 1,
    ) -> Sensitivity:
        """Bound the difference under a hidden confounder of some strength.

        Parameters
        ----------
        outcome_share, treatment_share : float
            The shares that it explains of what the covariates leave: of the outcome's variance, and of that of the
            weights. Each is 0.03 by default.
        benchmark : str or list of str, optional
            In their place, measured covariates as strong as it is. Both models are refitted without them.
        multiple : float
            How many times as strong as the benchmark it is.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex + wt71", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().effect("wt82_71").sensitivity(benchmark="age").summary_frame().index)
        ['lower', 'upper']
        """
        if self._treatment.is_long:
            raise InputError(
                "sensitivity bounds the bias from a hidden confounder of a treatment at one time, and its bound does "
                "not hold over several periods. Use e_value()."
            )
        check_number("multiple", multiple, 0)
        by_shares = (outcome_share, treatment_share) != (None, None)
        if multiple != 1 if benchmark is None else by_shares:
            raise InputError(
                "Give the confounder's strength one way: as the two shares, or as benchmark= and multiple=."
            )
        given = read_shares(outcome_share, treatment_share)
        columns = None if benchmark is None else read_benchmark(benchmark, self._findings.analyses[0])
        estimates, measured = zip(*(each._confounding(columns) for each in self._separately), strict=True)
        shares = np.tile(given, (len(estimates[0]), 1)) if columns is None else multiple * np.mean(measured, axis=0)
        strength = partial(self._strength, columns, multiple)
        if shares.max() >= 1:
            raise InputError(
                f"A confounder {strength(None)} would have a share of {shares.max():.2f}, and none can reach 1. Pass a "
                f"multiple= below {round_down(multiple / shares.max(), 2):g}, or another benchmark."
            )
        title = f"the effect of {self._cause} on {self._outcome.name}"
        names = SensitivityNames(title, self._TREATMENT_VARIANCE, strength, self._row_names)
        pools = [pooled(each) for each in zip(*estimates, strict=True)]
        return Sensitivity(pools, shares, None if self._is_one else self._indexed, names)

    # What a subclass gives

    def _contrasts(self, scale: str) -> Estimates:
        """One or several for each subgroup, on the scale where limits are formed."""
        raise NotImplementedError

    def _contrast_frame(self, scale: str, alpha: float) -> pd.DataFrame:
        """The same as they are reported, with empty rows for a subgroup that has none."""
        raise NotImplementedError

    def _moments(self, analysis: Analysis[Any]) -> Moments:
        """The variances that bound the bias in one subgroup's differences."""
        raise NotImplementedError

    def _influence(self, analysis: Analysis[Any]) -> FloatArray:
        """On those differences. It is too large to keep, and so is computed again."""
        raise NotImplementedError

    @property
    def _cause(self) -> str:
        """What the difference is the effect of."""
        return self._treatment.name

    @property
    def _analysis_name(self) -> str:
        """For a comparison."""
        raise NotImplementedError

    def _dose_step(self, labels: GivenLabels) -> str | None:
        """The change in a dose that the difference is for, if it grows with that."""
        return None

    def _check_comparable(self, label: Hashable) -> None:
        """Refuse to stand in a comparison under this label, if there is a reason."""

    # One contrast in each subgroup, unless a subclass has several

    @property
    def _is_one(self) -> bool:
        return self._by is None

    def _indexed(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A row for each contrast, subgroup by subgroup, with its index."""
        return rows if self._by is None else self._groups.rows(rows)

    def _line_names(self, alone: str, labels: GivenLabels = None) -> list[str]:
        """For each row of `_contrast_frame`. `alone` serves where there are no subgroups."""
        words = self._words.labels(labels)
        return [alone] if self._by is None else [words.level(self._by, level) for level in self._groups.levels]

    def _count_cells(self, labels: GivenLabels) -> pd.DataFrame:
        """Events and rows as text, with a row for each of `_contrast_frame`'s."""
        words = self._words
        cells = [words.count_cell(everyone) for (everyone,) in self._findings.counts]
        return self._indexed(pd.DataFrame({capital(words.count_heading(labels)): cells})).fillna("")

    def _contrast_counts(self, counts: FloatArray) -> list[dict[str, FloatArray]]:
        """From a subgroup's counts by arm, those behind each of its contrasts, by the suffix of their columns."""
        return [{"": counts[0]}]

    # Summaries and plots

    def _difference(self, column: str) -> float | pd.Series:
        values = self._contrast_frame("difference", 0.05)[column]
        return float(values.iloc[0]) if self._is_one else values

    def _interaction(self, scale: str) -> str | None:
        """The p-value in words, if there is a test."""
        with suppress(InputError):
            return p_equals(self.test_interaction(scale=scale).pvalue)
        return None

    def _interactions(self) -> dict[str, str]:
        """The tests that a summary reports, by scale."""
        tests = {scale: self._interaction(scale) for scale in (*self._words.leading_scales, "difference")}
        return {scale: words for scale, words in tests.items() if words}

    def _answer(self, alpha: float, names: Sequence[str] = ("",)) -> list[str]:
        """The estimates in words, with the events and rows and any test of interaction."""
        words, lines = self._words, []
        for scale in words.leading_scales:
            frame = self._contrast_frame(scale, alpha)
            lines += first_answers(answers(frame, words.measure(scale), alpha, words.openings(names, every=True)))
        if tests := [f"{pvalue} for the {scale}" for scale, pvalue in self._interactions().items()]:
            lines.append(f"Test of interaction: {', '.join(tests)}")
        return [*lines, words.count_line()]

    def _in_a_line(self, what: str) -> str:
        if not self._is_one:
            return self._words.by_subgroup(what)
        lower, upper = self.conf_int()
        return f"{what}, {self.estimate:.4g} (95% interval {lower:.4g} to {upper:.4g})"

    def _row_names(self, labels: GivenLabels = None) -> list[str]:
        """The `_line_names` where no axis names the subgroups' column: "sex = 1". With one row it is empty."""
        prefix = "" if self._by is None else f"{self._words.labels(labels).of(self._by)} = "
        return [prefix + name for name in self._line_names("", labels)]

    @cached_property
    def _overall(self) -> Self | None:
        """The same analysis without ``by=``. None if there are no subgroups, or everyone together has no estimate."""
        with suppress(InputError), quietly():  # any warning was given once
            if each := [result._for_everyone() for result in self.members or [self] if result._for_everyone]:
                return each[0]._pooled(each) if self.members else each[0]
        return None

    def _forest(self, alone: str, label: str, scale: str, alpha: float, labels: GivenLabels, ax: Any) -> Figure:
        frames, counts = [self._contrast_frame(scale, alpha)], [self._count_cells(labels)]
        names = self._line_names(alone, labels)
        if overall := self._overall:
            frames.append(overall._contrast_frame(scale, alpha))
            counts.append(overall._count_cells(labels))
            names += [f"Overall: {name}" if name else "Overall" for name in overall._line_names("", labels)]
        by = None if self._by is None else self._words.labels(labels).of(self._by)
        test = self._interaction(scale)
        return draw_forest(
            pd.concat(frames, ignore_index=True).set_axis(pd.Index(names, name=by)),
            label,
            ratio=scale.endswith("ratio"),
            alpha=alpha,
            counts={head: [cell for own in counts for cell in own[head]] for head in counts[0]},
            overall=len(names) - len(frames[0]),
            footnote=f"Test of interaction: {test}" if test else "",
            ax=ax,
        )

    # Hidden confounding

    def _strength(self, benchmark: frozenset[Hashable] | None, multiple: float, labels: GivenLabels) -> str | None:
        """Such as "2 times as strong as age"."""
        words, times = self._words.labels(labels), "" if multiple == 1 else f"{multiple:g} times "
        return f"{times}as strong as {' and '.join(sorted(map(words.of, benchmark)))}" if benchmark else None

    def _confounding(self, benchmark: frozenset[Hashable] | None) -> tuple[list[Estimates], FloatArray | None]:
        """In one data set: each difference with its σν, and the shares of any benchmark."""
        (analyses,) = self._findings.analyses
        differences, moments = self._contrasts("difference"), list(map(self._moments, analyses))
        estimates: list[Estimates] = []
        for analysis, own in zip(analyses, moments, strict=True):
            influence, scale = self._influence(analysis), own.scale
            for k in range(influence.shape[1]):
                difference = differences.take(np.array([len(estimates)]))
                own_scale = Moment(scale.values[k : k + 1], scale.influence[:, k : k + 1])
                estimates.append(with_scale(difference, influence[:, k], own_scale, analysis.design))
        if benchmark is None:
            return estimates, None
        shorter = map(self._moments, without_covariates(analyses, benchmark))
        return estimates, np.vstack(list(map(benchmark_shares, moments, shorter, strict=True)))


@dataclass(frozen=True)
class Compared:
    """A result as a comparison reads it: its settings, and its contrasts with their names and counts."""

    settings: Settings
    data_sets: int
    analysis: str  # such as "ATE weights" or "trend"
    words: Wording
    contrasts: Callable[[str, float], pd.DataFrame]  # on a scale and at a level
    row_names: Callable[[GivenLabels], list[str]]
    count_cells: Callable[[GivenLabels], pd.DataFrame]
    dose_step: Callable[[GivenLabels], str | None]
    counts: Callable[[], list[dict[str, FloatArray]]]  # for each contrast, and empty if it has no estimate

    @classmethod
    def of(cls, label: Hashable, result: SingleEffect[Any]) -> Self:
        result._check_comparable(label)
        findings = result._findings
        return cls(
            findings.settings,
            len(findings.data_sets),
            result._analysis_name,
            result._words,
            result._contrast_frame,
            result._row_names,
            result._count_cells,
            result._dose_step,
            partial(_counts_of, result),
        )


def _counts_of(result: SingleEffect[Any]) -> list[dict[str, FloatArray]]:
    found = dict(zip(result._groups.values, map(result._contrast_counts, result._findings.counts), strict=True))
    empty: list[dict[str, FloatArray]] = [{}] * len(next(iter(found.values())))
    return [row for level in result._groups.levels for row in found.get(level, empty)]
