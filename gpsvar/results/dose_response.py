"""The dose-response curve, as the user reads it."""

from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, counted
from gpsvar.data.labels import GivenLabels, quantity
from gpsvar.data.notes import Note, Severity
from gpsvar.estimators.dose_grid import few_values, roundest, testable
from gpsvar.inference.contrasts import contrast
from gpsvar.inference.estimates import stack
from gpsvar.inference.hypothesis import HypothesisTest, max_t_test
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import LIMITS, confidence
from gpsvar.report.plots.dose_response import draw_dose_response
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary, answers, first_answers
from gpsvar.results.curve_tables import CurveTables
from gpsvar.results.poolable import Description

FEW_DF = 10  # fewer than for a difference: the ends of most curves rest on a few dozen rows


class DoseResponse(CurveTables):
    """The mean outcome had everyone been given each dose, from a design's ``dose_response``.

    `summary_frame`, `summary` and `plot` take ``reference=``, a dose, and ``scale=``, which is "difference",
    "ratio" or "odds_ratio". They then give the curve relative to that dose. Both default to what
    ``dose_response`` was given.

    Attributes
    ----------
    doses : ndarray
        Where the curve is reported. The default leaves out doses that one or two rows or clusters carry.
    """

    @one_thread
    def test_flat(self) -> HypothesisTest | pd.DataFrame:
        """Test that the curve has no slope and no bend. With ``by=``, a row each.

        The slope gets 70% of the level and `test_linear` the rest. It takes no account of ``doses=``.
        """
        return self._tests([shape.flat for shape in self._shapes])

    @one_thread
    def test_linear(self) -> HypothesisTest | pd.DataFrame:
        """Test that the curve is a straight line: for a risk in its logit, and for a count or a rate in its log.

        The statistic is the largest |t| among corners and steps, one of which is the jump at any heap. It takes no
        account of ``doses=``. With ``by=``, a row each.
        """
        tests = [shape.linear for shape in self._shapes if shape.linear is not None]
        if len(tests) < len(self._shapes):
            raise InputError(
                "A test of a line needs outcomes at three doses or more, and nearly all are at two. Use test_flat()."
            )
        return self._tests(tests)

    def test_interaction(self, *, scale: str | None = None) -> HypothesisTest:
        """Test that the subgroups' curves are parallel on `scale`, by the largest |t| of their gaps."""
        self._check_subgroups()
        count, scale = len(self._parts), self._scale if scale is None else scale
        poor = np.any([reach.poor for reach in self._support], axis=0)
        chosen, words = testable(self.doses, poor, max(400 // count, 2))
        rows = np.eye(len(self._with(self._reference)))[chosen]
        centring = rows - rows.mean(axis=0)
        matrix = np.kron(np.eye(count) - 1 / count, centring)
        gaps = self._read(lambda source: contrast(stack(source._estimates), self._family, scale, matrix))
        null = f"the {scale.replace('_', ' ')} between doses is the same for every {self._by}, over {words}"
        return max_t_test(f"Test that {null}", gaps)

    @property
    def levels(self) -> pd.Series:
        """After matching, the mean matched outcome at each level that has a match."""
        self._refuse_in_a_pool("levels")
        means = []
        for part in self._parts:
            design, outcome = part.design, part.outcome
            if design.levels is None:
                raise AttributeError("Only a curve after matching has levels. Use summary_frame().")
            time = outcome.person_time * outcome.observed
            total, size = design.uses @ (time * outcome.values), design.uses @ time
            index = pd.Index(design.levels[size > 0], name=self._treatment)
            means.append(pd.Series(total[size > 0] / size[size > 0], index=index, name=outcome.name))
        return self._groups.stacked(means)

    @one_thread
    def summary(
        self, alpha: float = 0.05, *, reference: float | None = None, scale: str | None = None, notes: str = "gravest"
    ) -> Summary:
        """The trend, the curve at up to a dozen doses, and anything about overlap or balance that bears on them.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        frame = self.summary_frame(alpha, reference=reference, scale=scale).dropna()
        reference, scale = self._relative_to(reference, scale)
        least = [each.df.min(where=each.std_err > 0, initial=np.inf) for each in self._each_reported(reference, scale)]
        found = [self._df_notes(df, "the curve at some doses", FEW_DF) for df in least]
        facts, said = self._described(lambda source: source._description(found))
        if len(self._omitted):
            said.append(_omitted_note(self._omitted))
        caption = f"{confidence(alpha)} intervals, and a band for all {len(self.doses)} doses at once"
        if reference is not None:
            facts["Estimates"] = f"the {scale.replace('_', ' ')} against {self._treatment} = {reference:g}"
        trends = self._groups.stacked([shape.trend_frame(alpha) for shape in self._shapes])
        heading = f"The trend, for each unit of {self._treatment}"
        heading += LOG_ERROR if any("ratio" in shape.trends for shape in self._shapes) else ""
        tables = {heading: trends} if len(trends) else {}
        caption += "" if scale == "difference" else LOG_ERROR
        shown = roundest(self.doses, self._shapes[0].heap)
        table = frame[np.tile(shown, len(self._parts))].round({"ess": 0}).astype({"ess": int})
        table["unreachable"] = table["unreachable"].map("{:.1%}".format)
        facts["Intervals"] = "hold the design's weights fixed"
        title = f"Dose-response curve of {self._outcome.name} on {self._treatment}"
        return ResultSummary(title, self._answer(alpha), facts, tables | {caption: table}, said, notes)

    def _answer(self, alpha: float) -> list[str]:
        """The trend in words, and the tests of the curve's shape."""
        lines, shapes = [], self._shapes
        for scale in self._leading_scales:
            rows = pd.concat(
                [shape.trend_frame(alpha).reindex(index=[scale], columns=[*LIMITS, "pvalue"]) for shape in shapes]
            )
            openings = self._openings(
                [f"Trend for each unit of {self._treatment}" if self._by is None else "trend for each unit"]
            )
            lines += first_answers(answers(rows, self._measure(scale), alpha, openings))
        lines += self._test_lines([shape.flat if shape.trends or shape.linear else None for shape in shapes])
        return [*lines, *self._test_lines([shape.linear for shape in shapes]), self._counted()]

    def _description(self, found: list[list[str]]) -> Description:
        facts, notes = self._overview(
            [
                [*reach.cautions(modelled=curve.model is not None), *curve.notes, *own]
                for curve, reach, own in zip(self._curves, self._support, found, strict=True)
            ]
        )
        return facts | {"Bandwidth": ", ".join(f"{curve.bandwidth:.4g}" for curve in self._curves)}, notes

    def plot(
        self,
        *,
        alpha: float = 0.05,
        reference: float | None = None,
        scale: str | None = None,
        band: bool = True,
        labels: GivenLabels = None,
        ax: Any = None,
    ) -> Figure:
        """The curve with its interval and band, over a histogram of the doses. It is dashed where overlap is poor.

        A heap at the lowest dose is a point apart, and a dose with few values has a point at each. A ratio has a log
        axis. ``band=False`` leaves out the band. Subgroups get panels on shared scales, or share a single `ax`.
        `labels` renames columns and levels, as for ``table_one``.
        """
        check_flag("band", band)
        frame = self.summary_frame(alpha, reference=reference, scale=scale).dropna()
        reference, scale = self._relative_to(reference, scale)
        frame["poor"], m = np.concatenate([reach.poor for reach in self._support]), len(self.doses)
        observed = [
            np.concatenate([source._designs[k].sample.treatment for source in self._sources])
            for k in range(len(self._parts))
        ]
        frame["heap"] = np.concatenate([~above_heap(self.doses, shape.heap) for shape in self._shapes])
        values = few_values(np.concatenate(observed))
        frame["point"] = np.tile(np.isin(self.doses, [] if values is None else values), len(self._curves))
        curves = {
            name: frame.iloc[k * m : (k + 1) * m].set_axis(self.doses).sort_index()
            for k, name in enumerate(self._curve_names(labels))
        }
        mean = {"rate": "Rate of", "risk": "Risk of", "mean": "Mean"}[quantity(self._outcome)]
        dose, outcome = self._names(labels)
        names = dose, f"{mean} {outcome}"
        return draw_dose_response(curves, self._omitted, observed, names, reference, scale, alpha, band, ax)

    def _headline(self) -> str:
        span = f"{self.doses.min():.4g} to {self.doses.max():.4g}"
        return self._by_subgroup(f"{self._outcome.name} on {self._treatment} from {span}")


def _omitted_note(doses: FloatArray) -> Note:
    where = f"{doses[0]:.4g}" if len(doses) == 1 else f"between {doses[0]:.4g} and {doses[-1]:.4g}"
    return Note(
        f"The curve leaves out {counted(len(doses), 'dose')} ({where}) that too few rows or clusters carry for a "
        "useful interval. To see any dose, pass doses=.",
        Severity.OVERLAP,
    )
