"""One effect for a unit of dose, as the user reads it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_option
from gpsvar.data.labels import GivenLabels
from gpsvar.data.notes import Note, Severity
from gpsvar.estimators import sensitivity as moments
from gpsvar.estimators.dose_response import check_data
from gpsvar.estimators.trend import Slope
from gpsvar.inference.contrasts import report
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.inference.linearized import Linearized
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, IntArray, stored
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.parallel import one_thread
from gpsvar.outcome.dose_models import dose_model
from gpsvar.report.formats import confidence
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary
from gpsvar.results.confoundable import Confoundable
from gpsvar.results.subgroups import Subgroups
from gpsvar.stages import Analysis, DoseWeighting

NO_RATIO = Note("There is no finite ratio: all the events lie on one side of the expected dose.", Severity.NO_ESTIMATE)


class Trend(Confoundable[DoseWeighting]):
    """The effect of some more units of dose, from a design's ``trend``.

    It is a weighted mean of the slopes, in which a row counts by how far its dose could vary. `estimate`, `std_err`
    and `pvalue` are for the difference. With ``by=`` each is a Series.
    """

    _TREATMENT_VARIANCE = "the dose's variance"

    @one_thread
    def __init__(self, parts: Subgroups[Analysis[DoseWeighting]], per: float) -> None:
        slopes = parts.map(_fit)
        super().__init__(parts, slopes.map(lambda slope: slope.model))
        self._per, self._slopes = per, {}
        for scale, solve in {"difference": Slope.difference, "ratio": Slope.log_ratio}.items():
            if scale == "difference" or self._family is not GAUSSIAN:
                self._slopes[scale] = stack([self._scaled(slope, solve(slope)) for slope in slopes.values.values()])

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"per": self._per}

    def _keep(self, places: IntArray) -> None:
        self._slopes = {scale: slopes.take(places) for scale, slopes in self._slopes.items()}

    def _gather(self) -> None:
        self._slopes = {scale: self._pooled_slopes(scale) for scale in self._slopes}

    def _pooled_slopes(self, scale: str) -> Estimates:
        return self._read(lambda source: source._slopes[scale])

    def _scaled(self, slope: Slope, solved: Linearized | None) -> Estimates:
        if solved is None:
            return Estimates(np.full(1, np.nan), np.full((1, 1), np.nan), np.zeros((1, 1)), _no_totals(slope))
        unit, per = solved.estimates(sampling_of(slope.design.sample), slope.outcome), self._per
        totals = None if unit.totals is None else per * unit.totals
        return replace(
            unit, values=per * unit.values, covariance=per**2 * unit.covariance, totals=totals, skew=per * unit.skew
        )

    def _contrasts(self, scale: str) -> Estimates:
        self._check_scale(scale)
        if np.isnan(self._slopes[scale].values).any():
            raise InputError('A subgroup has no finite ratio. Use scale="difference".')
        return self._slopes[scale]

    def _contrast_rows(self, scale: str, alpha: float) -> pd.DataFrame:
        self._check_scale(scale)
        frame = report(self._slopes[scale], GAUSSIAN, scale, alpha)
        return frame.mask(frame["estimate"].isna())

    def _slope(self, part: Analysis[DoseWeighting]) -> Slope:
        """Only a benchmark's part needs a new outcome model."""
        models = dict(zip(self._parts, self._groups.values.values(), strict=True))
        return Slope(part.design, part.outcome, models[part]) if part in models else _fit(part)

    def _moments(self, part: Analysis[DoseWeighting]) -> moments.Moments:
        return moments.of_slope(self._slope(part), self._per)

    def _influence(self, part: Analysis[DoseWeighting]) -> FloatArray:
        return self._per * stored(self._slope(part).difference().influence)

    def _check_scale(self, scale: str) -> None:
        if scale == "ratio" and scale not in self._slopes:
            raise InputError('A trend has a ratio for risks and rates. For a positive amount, pass family="poisson".')
        check_option("scale", scale, self._slopes)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The row `difference`, and `ratio` for risks and rates. A ratio's `std_err` is that of its log."""
        table = pd.concat([self._contrast_rows(scale, alpha) for scale in self._slopes])
        return self._groups.dealt(table, list(self._slopes))

    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The answer and the estimates, with anything that bears on them.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        found = [self._df_notes(df) for df in self._slopes["difference"].df]
        facts, said = self._described(lambda source: source._overview(source._cautions(found)))
        facts["Estimator"] = "g-estimation, " + (
            "from the GPS alone" if self._outcome.covariates is None else "doubly robust"
        )
        facts["Estimand"] = "a weighted mean of the slopes. dose_response() shows whether a line would do"
        caption = f"{confidence(alpha)} intervals{LOG_ERROR if 'ratio' in self._slopes else ''}"
        title = f"Effect on {self._outcome.name} of {self._cause}"
        return ResultSummary(title, self._answer(alpha), facts, {caption: self.summary_frame(alpha)}, said, notes)

    def _cautions(self, found: list[list[str]]) -> list[list[str]]:
        models = self._groups.values.values()
        own = [[*notes, *(model.notes if model else ())] for notes, model in zip(found, models, strict=True)]
        for notes, ratio in zip(own, self._slopes.get("ratio", self._slopes["difference"]).values, strict=True):
            if np.isnan(ratio):
                notes.insert(0, NO_RATIO)
        return own

    def plot(
        self, *, scale: str = "difference", alpha: float = 0.05, labels: GivenLabels = None, ax: Any = None
    ) -> Figure:
        """A forest plot with its numbers and `labels`, as an effect has."""
        self._check_scale(scale)
        dose, outcome = self._names(labels)
        return self._forest(
            dose, f"{outcome}: {self._measure(scale)} for {self._step(labels)}", scale, alpha, labels, ax
        )

    def _step(self, labels: GivenLabels = None) -> str:
        return f"{abs(self._per):g} {'more' if self._per > 0 else 'less'} {self._names(labels)[0]}"

    @property
    def _cause(self) -> str:
        return self._step()

    def _headline(self) -> str:
        return self._in_a_line(f"{self._cause} on {self._outcome.name}")


def _fit(part: Analysis[DoseWeighting]) -> Slope:
    design, outcome = part.design, part.outcome
    check_data(design.sample, outcome, design.weights * outcome.observed)
    return Slope(design, outcome, None if outcome.covariates is None else dose_model(design, outcome, straight=True))


def _no_totals(slope: Slope) -> Any:
    return None if slope.design.sample.clusters is None else np.zeros((1, 1))
