"""What results have in common whose answer is one difference, for everyone or for each subgroup."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, quietly
from gpsvar.data.labels import GivenLabels
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest, joint_test
from gpsvar.report.formats import capital, p_equals
from gpsvar.report.plots.forest import draw_forest
from gpsvar.report.summary import answers, first_answers
from gpsvar.results.poolable import Poolable
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.tally import Tally
from gpsvar.stages import Analysis, Weighting


class OneNumber[Kind: Weighting](Poolable[Kind]):
    """With ``by=``, `estimate`, `std_err` and `pvalue` are Series, with an entry for each subgroup."""

    _ungrouped: Callable[[], Self] | None = None

    @classmethod
    def _of(
        cls,
        parts: Callable[[Any], Subgroups[Analysis[Kind]]],
        by: Hashable | None,
        *options: Any,
        complete: Callable[[Any], Any] | None = None,
    ) -> Self:
        """The result of ``parts(by)``, ready to give that of everyone too.

        Everyone's outcome is read now, as a formula may use variables of the caller's that will change. Any costly
        step that must `complete` the parts waits until that result is wanted.
        """
        make = partial(_made, cls, complete)
        result = make(parts(by), *options)
        if by is not None:
            with suppress(InputError), quietly():  # given once
                result._ungrouped = partial(make, parts(None), *options)
        return result

    @cached_property
    def _overall(self) -> Self | None:
        """The same analysis without ``by=``. None if there are no subgroups, or everyone together has no estimate."""
        calls = [source._ungrouped for source in self._sources]
        with suppress(InputError):
            if all(calls):
                each = [call() for call in calls if call]
                return each[0]._pool(each) if self.members else each[0]
        return None

    def _contrasts(self, scale: str) -> Estimates:
        """One or several for each subgroup, on the scale where limits are formed."""
        raise NotImplementedError

    def _contrast_rows(self, scale: str, alpha: float) -> pd.DataFrame:
        """The same as they are reported."""
        raise NotImplementedError

    def _contrast_frame(self, scale: str = "difference", alpha: float = 0.05) -> pd.DataFrame:
        frame = self._contrast_rows(scale, alpha)
        return frame if self._by is None else self._groups.rows(frame)

    @property
    def _is_one(self) -> bool:
        return self._by is None

    def _difference(self, column: str) -> float | pd.Series:
        values = self._contrast_frame()[column]
        return float(values.iloc[0]) if self._is_one else values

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
        limits = self._contrast_frame(alpha=alpha)[["ci_lower", "ci_upper"]]
        return (float(limits.iat[0, 0]), float(limits.iat[0, 1])) if self._is_one else limits

    def test_interaction(self, *, scale: str = "difference") -> HypothesisTest:
        """A Wald test that the effect, on `scale`, is the same in every subgroup."""
        self._check_subgroups()
        effects, count = [source._contrasts(scale) for source in self._sources], len(self._parts)
        steps = np.kron(np.diff(np.eye(count), axis=0), np.eye(len(effects[0].values) // count))
        return joint_test(f"Test that the {scale.replace('_', ' ')} is the same for every {self._by}", effects, steps)

    def _chief(self) -> list[Estimates]:
        return [self._contrasts("difference")]

    def _count_columns(self, labels: GivenLabels = None) -> pd.DataFrame:
        """Events and rows as text, such as "91/403", with a row for each of `_contrast_frame`'s."""
        tally = Tally.of(self._outcome)
        cells = pd.DataFrame(
            {capital(tally.heading(self._words(labels))): [tally.cell(own[0]) for own in self._counts()]}
        )
        return cells if self._by is None else self._groups.rows(cells).fillna("")

    def _interaction(self, scale: str) -> str | None:
        """The p-value in words, if there is a test."""
        with suppress(InputError):
            return p_equals(self.test_interaction(scale=scale).pvalue)
        return None

    def _interactions(self) -> dict[str, str]:
        """The tests that a summary reports, by scale."""
        tests = {scale: self._interaction(scale) for scale in (*self._leading_scales, "difference")}
        return {scale: words for scale, words in tests.items() if words}

    def _answer(self, alpha: float, names: Sequence[str] = ("",), end: str = "") -> list[str]:
        """The estimates in words, with the events and rows and any test of interaction."""
        openings, lines = self._openings(names, every=True), []
        for scale in self._leading_scales:
            lines += first_answers(
                answers(self._contrast_frame(scale, alpha), self._measure(scale), alpha, openings, end)
            )
        if found := [f"{words} for the {scale}" for scale, words in self._interactions().items()]:
            lines.append(f"Test of interaction: {', '.join(found)}")
        return [*lines, self._counted()]

    def _line_names(self, alone: str, labels: GivenLabels = None) -> list[str]:
        """For each row of `_contrast_frame`. `alone` serves where there are no subgroups."""
        words = self._words(labels)
        return [alone] if self._by is None else [words.level(self._by, level) for level in self._groups.levels]

    def _row_names(self, labels: GivenLabels = None) -> list[str]:
        """The same where no axis names the subgroups' column: "sex = 1". With one row it is empty."""
        prefix = "" if self._by is None else f"{self._words(labels).of(self._by)} = "
        return [prefix + name for name in self._line_names("", labels)]

    def _forest(self, alone: str, label: str, scale: str, alpha: float, labels: GivenLabels, ax: Any) -> Figure:
        frames, counts = [self._contrast_frame(scale, alpha)], [self._count_columns(labels)]
        names, by = self._line_names(alone, labels), None if self._by is None else self._words(labels).of(self._by)
        if overall := self._overall:
            frames.append(overall._contrast_frame(scale, alpha))
            counts.append(overall._count_columns(labels))
            names += (
                overall._line_names("Overall")
                if overall._is_one
                else [f"Overall: {name}" for name in overall._line_names("", labels)]
            )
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

    def _in_a_line(self, what: str) -> str:
        if not self._is_one:
            return self._by_subgroup(what)
        lower, upper = self.conf_int()
        return f"{what}, {self.estimate:.4g} (95% interval {lower:.4g} to {upper:.4g})"


def _made[Made](kind: Callable[..., Made], complete: Callable[[Any], Any] | None, parts: Any, *options: Any) -> Made:
    return kind(complete(parts) if complete else parts, *options)
