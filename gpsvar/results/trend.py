"""One effect for a unit of dose, as the user reads it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_option
from gpsvar.data.labels import GivenLabels
from gpsvar.data.notes import Note, Severity
from gpsvar.description.result import TrendQuestion
from gpsvar.estimators.sensitivity import Moments, trend_moments
from gpsvar.estimators.trend import Slope, fit_slope
from gpsvar.inference.contrasts import report
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.numerics.arrays import FloatArray, stored
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import confidence
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary
from gpsvar.results.findings import Finding, Findings
from gpsvar.results.single_effect import Analyses, SingleEffect
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Overview, overview
from gpsvar.stages import Analysis, DoseWeighting

type TrendByScale = dict[str, Estimates]  # by scale

NO_RATIO = Note(
    "There is no finite ratio, as happens when all the events lie on one side of the expected dose.",
    Severity.NO_ESTIMATE,
)


@one_thread
def estimate_trend(analyses: Analyses[DoseWeighting], per: float, by: Hashable | None) -> Trend:
    def find(analysis: Analysis[DoseWeighting]) -> Finding[TrendByScale]:
        slope = fit_slope(analysis.design, analysis.outcome)
        return Finding(slope.estimates(per), analysis, slope.model)

    for_everyone = None if by is None else partial(estimate_trend, analyses, per, None)
    return Trend(Findings([analyses(by).map(find)]), per, _for_everyone=for_everyone)


@dataclass(eq=False, repr=False)
class Trend(SingleEffect[TrendByScale]):
    """The effect of some more units of dose, from a design's ``trend``.

    It is a weighted mean of the slopes, in which a row counts by how far its dose could vary. `estimate`, `std_err`
    and `pvalue` are for the difference. With ``by=`` each is a Series.
    """

    _per: float

    _TREATMENT_VARIANCE = "the dose's variance"

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The row `difference`, and `ratio` for risks and rates. A ratio's `std_err` is that of its log."""
        table = pd.concat([self._reported(scale, alpha) for scale in self._slopes])
        return self._groups.dealt(table, list(self._slopes))

    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The answer and the estimates, with anything that bears on them.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        facts, said = self._words.over_data_sets(self._overview, [self._slopes["difference"]])
        facts["Estimator"] = f"g-estimation, {'doubly robust' if self._outcome.modelled else 'from the GPS alone'}"
        facts["Estimand"] = "a weighted mean of the slopes. dose_response() shows whether a line would do"
        caption = f"{confidence(alpha)} intervals{LOG_ERROR if 'ratio' in self._slopes else ''}"
        title = f"Effect on {self._outcome.name} of {self._cause}"
        return ResultSummary(title, self._answer(alpha), facts, {caption: self.summary_frame(alpha)}, said, notes)

    def plot(
        self, *, scale: str = "difference", alpha: float = 0.05, labels: GivenLabels = None, ax: Any = None
    ) -> Figure:
        """A forest plot with its numbers and `labels`, as an effect has."""
        self._check_scale(scale)
        words = self._words
        label = f"{words.outcome_name(labels)}: {words.measure(scale)} for {self._dose_step(labels)}"
        return self._forest(words.treatment_name(labels), label, scale, alpha, labels, ax)

    # The estimates

    @cached_property
    def _slopes(self) -> TrendByScale:
        """With an entry for each subgroup."""
        return {scale: self._findings.pooled_jointly(partial(_stacked, scale)) for scale in self._findings.first.value}

    def _check_scale(self, scale: str) -> None:
        if scale == "ratio" and scale not in self._slopes:
            raise InputError('A trend has a ratio for risks and rates. For a positive amount, pass family="poisson".')
        check_option("scale", scale, self._slopes)

    def _contrasts(self, scale: str) -> Estimates:
        self._check_scale(scale)
        if np.isnan(self._slopes[scale].values).any():
            raise InputError('A subgroup has no finite ratio. Use scale="difference".')
        return self._slopes[scale]

    def _reported(self, scale: str, alpha: float) -> pd.DataFrame:
        self._check_scale(scale)
        frame = report(self._slopes[scale], GAUSSIAN, scale, alpha)
        return frame.mask(frame["estimate"].isna())

    def _contrast_frame(self, scale: str, alpha: float) -> pd.DataFrame:
        return self._indexed(self._reported(scale, alpha))

    def _slope(self, analysis: Analysis[DoseWeighting]) -> Slope:
        """Only a benchmark's analysis needs a new outcome model."""
        for finding in self._groups.found:
            if finding.analysis is analysis:
                return Slope(analysis.design, analysis.outcome, finding.model)
        return fit_slope(analysis.design, analysis.outcome)

    def _moments(self, analysis: Analysis[DoseWeighting]) -> Moments:
        return trend_moments(self._slope(analysis), self._per)

    def _influence(self, analysis: Analysis[DoseWeighting]) -> FloatArray:
        return self._per * stored(self._slope(analysis).difference().influence)

    # The description

    def _options(self) -> dict[str, Any]:
        return {"per": self._per}

    def _question(self) -> TrendQuestion:
        return TrendQuestion(self._per, "ratio" in self._slopes, list(self._interactions()))

    def _overview(self, data_set: Subgroups[Finding[TrendByScale]]) -> Overview:
        cautions = []
        for finding, df in zip(data_set.found, self._slopes["difference"].df, strict=True):
            no_ratio = [NO_RATIO for slope in finding.value.values() if np.isnan(slope.values[0])]
            cautions.append([*no_ratio, *self._words.df_notes(df), *finding.description.outcome.model_notes])
        return overview(data_set, cautions)

    def _dose_step(self, labels: GivenLabels) -> str:
        return f"{abs(self._per):g} {'more' if self._per > 0 else 'less'} {self._words.treatment_name(labels)}"

    @property
    def _cause(self) -> str:
        return self._dose_step(None)

    @property
    def _analysis_name(self) -> str:
        return "trend"

    def _headline(self) -> str:
        return self._in_a_line(f"{self._cause} on {self._outcome.name}")


def _stacked(scale: str, subgroups: Sequence[TrendByScale]) -> Estimates:
    return stack([slopes[scale] for slopes in subgroups])
