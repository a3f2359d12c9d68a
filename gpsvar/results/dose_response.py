"""The dose-response curve, as the user reads it."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, check_number, counted
from gpsvar.data.labels import GivenLabels
from gpsvar.data.notes import Note, Severity
from gpsvar.description.result import CurveQuestion
from gpsvar.estimators.curve_shape import CurveShape
from gpsvar.estimators.dose_grid import (
    POOR_OVERLAP,
    Support,
    check_doses,
    check_subgroup,
    default_doses,
    few_values,
    has_readable_band,
    support,
    where_observed,
)
from gpsvar.estimators.dose_response import Curve, fit_curve
from gpsvar.estimators.e_values import e_values_of
from gpsvar.inference.bands import banded
from gpsvar.inference.contrasts import check_scale, contrast, linked, report
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.inference.hypothesis import HypothesisTest, max_t_test
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.doses import above_heap, round_grid
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import LIMITS, confidence, p_equals
from gpsvar.report.plots.dose_response import draw_dose_response
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary, answers, first_answers
from gpsvar.results.findings import Finding, Findings
from gpsvar.results.result import Result
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Overview, overview
from gpsvar.stages import Analysis, DoseWeighting

FEW_DF = 10  # for a note. It is fewer than for a difference, as the ends of most curves rest on a few dozen rows
FEW_ROWS = 20  # effective ones near a dose, for a note
SHOWN = 11  # the most doses of a summary
LINK_WORDS = {"gaussian": "", "poisson": " on the log scale", "binomial": " on the logit scale"}


@dataclass(frozen=True, eq=False)
class CurveMeans:
    """A fitted curve, with its means at the doses reported and then at any reference."""

    curve: Curve
    design: DoseWeighting  # with its span cut to the doses that have an outcome
    doses: FloatArray
    means: Estimates

    @classmethod
    def of(cls, curve: Curve, design: DoseWeighting, doses: FloatArray) -> Self:
        return cls(curve, design, doses, curve.at(doses))

    def take(self, places: IntArray) -> Self:
        return replace(self, doses=self.doses[places], means=self.means.take(places))

    def at(self, doses: FloatArray) -> Estimates:
        """Doses that it has already need no new pass over the rows."""
        known = doses[:, None] == self.doses
        return self.means.take(known.argmax(axis=1)) if known.any(axis=1).all() else self.curve.at(doses)

    def against(self, doses: FloatArray, reference: float, scale: str) -> Estimates:
        matrix = np.c_[np.eye(len(doses)), -np.ones(len(doses))] * (doses[:, None] != reference)
        return contrast(self.at(np.append(doses, reference)), self.curve.outcome.family, scale, matrix)


@one_thread
def estimate_dose_response(
    analyses: Subgroups[Analysis[DoseWeighting]],
    *,
    doses: ArrayLike | None,
    bandwidth: float | None,
    reference: float | None,
    scale: str,
) -> DoseResponse:
    samples = [analysis.design.sample for analysis in analyses.found]

    def find(analysis: Analysis[DoseWeighting]) -> Finding[tuple[Curve, DoseWeighting]]:
        design, outcome = analysis.design, analysis.outcome
        if len(analyses.levels) > 1:
            check_subgroup(design, outcome, samples, doses)
        curve = fit_curve(design, outcome, bandwidth)
        return Finding((curve, where_observed(design, outcome)), analysis, curve.model)

    fitted = Findings([analyses.map(find)])
    designs = [[design for _, design in data_set] for data_set in fitted.by_data_set]
    reference = _read_reference(reference, scale, fitted.settings.outcome.family, designs)
    grid = _within("doses", default_doses(designs[0]) if doses is None else doses, designs)
    findings = fitted.map(lambda each: CurveMeans.of(*each, _with(grid, reference)))
    result = DoseResponse(findings, grid, doses is not None, reference, scale, bandwidth)
    return result if doses is not None else result._on_borne_doses()


@dataclass(eq=False, repr=False)
class DoseResponse(Result[CurveMeans]):
    """The mean outcome had everyone been given each dose, from a design's ``dose_response``.

    `summary_frame`, `summary` and `plot` take ``reference=``, a dose, and ``scale=``, which is "difference",
    "ratio" or "odds_ratio". They then give the curve relative to that dose. Both default to what
    ``dose_response`` was given.

    Attributes
    ----------
    doses : ndarray
        Where the curve is reported. The default leaves out doses that one or two rows or clusters carry.
    """

    doses: FloatArray
    _asked: bool  # whether the doses were
    _reference: float | None
    _scale: str
    _bandwidth: float | None
    _omitted: FloatArray = field(default_factory=lambda: np.empty(0))  # of the default doses

    @one_thread
    def summary_frame(
        self, alpha: float = 0.05, *, reference: float | None = None, scale: str | None = None
    ) -> pd.DataFrame:
        """The curve, indexed by dose.

        `ci_lower` and `ci_upper` hold at each dose, and `band_lower` and `band_upper` at all of them at once.
        `ess` is the effective number of rows near the dose, and `unreachable` the share of the population
        that almost never gets a dose so low or so high. A ratio's `std_err` is that of its log.
        """
        reference, scale = self._relative_to(reference, scale)
        frames = [
            banded(estimates, self._outcome.family, None if reference is None else scale, alpha).assign(
                ess=support.ess, unreachable=support.unreachable
            )
            for estimates, support in zip(self._reported(reference, scale), self._support, strict=True)
        ]
        return self._by_dose(frames)

    @one_thread
    def contrast(
        self, dose: float, reference: float, *, scale: str | None = None, alpha: float = 0.05
    ) -> pd.Series | pd.DataFrame:
        """One dose against another: the estimate, its error, limits and p-value. With ``by=``, a row each."""
        check_number("dose", dose, -np.inf)
        scale = self._relative_to(check_number("reference", reference, -np.inf), scale)[1]
        doses = _within("dose", [dose, reference], self._designs)
        pairs = self._findings.pooled_jointly(
            lambda subgroups: stack([each.against(doses[:1], doses[1], scale) for each in subgroups])
        )
        frame = report(pairs, self._outcome.family, scale, alpha)
        return frame.iloc[0].rename(dose) if self._by is None else self._groups.rows(frame)

    @one_thread
    def slopes(self, alpha: float = 0.05, *, scale: str = "difference") -> pd.DataFrame:
        """The curve's derivative at each dose, for one unit of dose, with intervals, p-values and a band.

        On a ratio's `scale` it is the factor by which the mean or the odds grow with each unit. For a dose with few
        values it is the slope between the values on either side. A heap has no slope, and its cells are empty.
        """
        check_scale(scale, self._outcome.family)
        frames = []
        for shape in self._shapes:
            kept = np.flatnonzero(above_heap(self.doses, shape.heap))
            if not kept.size:
                raise InputError(f"The heap at {shape.heap:g} has no slope. Pass other doses as doses=.")
            frame = banded(shape.slopes(self.doses[kept], scale), GAUSSIAN, scale, alpha)
            frames.append(frame.set_axis(kept).reindex(range(len(self.doses))))
        return self._by_dose(frames)

    def e_value(self, dose: float, reference: float, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The E-values of one dose against another, as an effect has them. For bounds, use a trend or a policy."""

        def contrasts(scale: str) -> pd.DataFrame:
            rows = self.contrast(dose, reference, scale=scale, alpha=alpha)
            return rows.to_frame().T if self._by is None else rows

        found = e_values_of(contrasts, self._findings.analyses)
        return found.iloc[0].rename("e_value") if self._by is None else found

    @one_thread
    def test_flat(self) -> HypothesisTest | pd.DataFrame:
        """Test that the curve has no slope and no bend. With ``by=``, a row each.

        The slope gets 70% of the level and `test_linear` the rest. It takes no account of ``doses=``.
        """
        return self._tests(list(map(_flatness, self._shapes)))

    @one_thread
    def test_linear(self) -> HypothesisTest | pd.DataFrame:
        """Test that the curve is a straight line: for a risk in its logit, and for a count or a rate in its log.

        The statistic is the largest |t| among corners and steps, one of which is the jump at any heap. It takes no
        account of ``doses=``. With ``by=``, a row each.
        """
        tests = [test for test in map(self._linearity, self._shapes) if test is not None]
        if len(tests) < len(self._shapes):
            raise InputError(
                "A test of a line needs outcomes at three doses or more, and nearly all are at two. Use test_flat()."
            )
        return self._tests(tests)

    def test_interaction(self, *, scale: str | None = None) -> HypothesisTest:
        """Test that the subgroups' curves are parallel on `scale`, by the largest |t| of their gaps."""
        self._check_subgroups()
        count, scale = len(self._groups.found), self._scale if scale is None else scale
        poor = np.any([support.poor for support in self._support], axis=0)
        chosen, which = _testable(self.doses, poor, max(400 // count, 2))
        picks = np.eye(len(_with(self.doses, self._reference)))[chosen]
        matrix = np.kron(np.eye(count) - 1 / count, picks - picks.mean(axis=0))  # centred both ways
        gaps = self._findings.pooled_jointly(
            lambda subgroups: contrast(stack([each.means for each in subgroups]), self._outcome.family, scale, matrix)
        )
        null = f"the {scale.replace('_', ' ')} between doses is the same for every {self._by}, over {which}"
        return max_t_test(f"Test that {null}", gaps)

    @property
    def levels(self) -> pd.Series:
        """After matching, the mean matched outcome at each level that has a match."""
        self._refuse_in_a_pool("levels")
        means = []
        for finding in self._groups.found:
            design, outcome = finding.analysis.design, finding.analysis.outcome
            if design.levels is None:
                raise AttributeError("Only a curve after matching has levels. Use summary_frame().")
            time = outcome.person_time * outcome.observed
            total, size = design.uses @ (time * outcome.values), design.uses @ time
            index = pd.Index(design.levels[size > 0], name=self._treatment.name)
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
        name = self._treatment.name

        least_df = [each.df.min(where=each.std_err > 0, initial=np.inf) for each in self._reported(reference, scale)]
        chief = self._reported(self._reference, self._scale)
        facts, said = self._words.over_data_sets(partial(self._overview, least_df), chief)
        if len(self._omitted):
            said.append(_omitted_note(self._omitted))
        if reference is not None:
            facts["Estimates"] = f"the {scale.replace('_', ' ')} against {name} = {reference:g}"
        facts["Intervals"] = "hold the design's weights fixed"

        tables = {}
        trends = self._groups.stacked([_trend_frame(shape, alpha) for shape in self._shapes])
        if len(trends):
            has_ratio = any("ratio" in shape.trends for shape in self._shapes)
            tables[f"The trend, for each unit of {name}{LOG_ERROR if has_ratio else ''}"] = trends
        shown = np.tile(_roundest(self.doses, self._shapes[0].heap), len(self._shapes))
        table = frame[shown].round({"ess": 0}).astype({"ess": int})
        table["unreachable"] = table["unreachable"].map("{:.1%}".format)
        caption = f"{confidence(alpha)} intervals, and a band for all {len(self.doses)} doses at once"
        tables[caption + ("" if scale == "difference" else LOG_ERROR)] = table
        title = f"Dose-response curve of {self._outcome.name} on {name}"
        return ResultSummary(title, self._answer(alpha), facts, tables, said, notes)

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
        words, count = self._words, len(self.doses)
        observed = [
            np.concatenate([each.design.sample.treatment for each in subgroup])
            for subgroup in self._findings.by_subgroup
        ]
        values = few_values(np.concatenate(observed))
        frame["poor"] = np.concatenate([support.poor for support in self._support])
        frame["heap"] = np.concatenate([~above_heap(self.doses, shape.heap) for shape in self._shapes])
        frame["point"] = np.tile(np.isin(self.doses, [] if values is None else values), len(observed))
        curves = {
            name: frame.iloc[k * count : (k + 1) * count].set_axis(self.doses).sort_index()
            for k, name in enumerate(words.curve_names(labels))
        }
        mean = {"rate": "Rate of", "risk": "Risk of", "mean": "Mean"}[self._outcome.quantity]
        names = words.treatment_name(labels), f"{mean} {words.outcome_name(labels)}"
        return draw_dose_response(curves, self._omitted, observed, names, reference, scale, alpha, band, ax)

    # The doses

    @property
    def _designs(self) -> list[list[DoseWeighting]]:
        return [[each.design for each in data_set] for data_set in self._findings.by_data_set]

    def _relative_to(self, reference: float | None, scale: str | None) -> tuple[float | None, str]:
        """The reference and the scale, which are the result's own unless they are given."""
        scale = self._scale if scale is None else scale
        reference = self._reference if reference is None else reference
        return _read_reference(reference, scale, self._outcome.family, self._designs), scale

    def _on_borne_doses(self) -> Self:
        """Without the default doses that a row or two, or a cluster or two, carry in every subgroup."""
        own = np.arange(len(self.doses))
        each = np.array(
            [[has_readable_band(curve.means.take(own)) for curve in data] for data in self._findings.by_data_set]
        )
        kept = each.any(axis=1).all(axis=0)
        if kept.sum() < 2:  # no dose is then singled out
            return self
        places = np.r_[np.flatnonzero(kept), len(own) : len(_with(self.doses, self._reference))]
        findings = self._findings.map(lambda curve: curve.take(places))
        return replace(self, _findings=findings, doses=self.doses[kept], _omitted=self.doses[~kept])

    def _pooled(self, members: Sequence[Self]) -> Self:
        """Where the members' doses differ, it takes all that were asked for, or else the default of all the data."""
        pool = super()._pooled(members)
        if all(np.array_equal(member.doses, self.doses) for member in members):
            return pool
        asked = [member.doses for member in members if member._asked]
        doses = np.unique(np.concatenate(asked)) if asked else default_doses(list(chain(*pool._designs)))
        doses = _within("doses", doses, pool._designs)
        findings = pool._findings.map(
            lambda each: CurveMeans.of(each.curve, each.design, _with(doses, self._reference))
        )
        pool = replace(pool, _findings=findings, doses=doses, _omitted=np.empty(0))
        return pool if asked else pool._on_borne_doses()

    def _by_dose(self, frames: list[pd.DataFrame]) -> pd.DataFrame:
        index = pd.Index(self.doses, name=self._treatment.name, copy=True)
        return self._groups.joined([frame.set_axis(index) for frame in frames])

    # The estimates

    def _reported(self, reference: float | None, scale: str) -> list[Estimates]:
        """Each subgroup's curve, on the scale where limits are formed."""
        if reference is None:
            return self._findings.pooled(lambda each: linked(each.means, self._outcome.family))
        return self._findings.pooled(lambda each: each.against(self.doses, reference, scale))

    @cached_property
    def _shapes(self) -> list[CurveShape]:
        return [CurveShape(*(each.curve for each in subgroup)) for subgroup in self._findings.by_subgroup]

    def _linearity(self, shape: CurveShape) -> HypothesisTest | None:
        title = f"Test that the curve is a straight line{LINK_WORDS[self._outcome.family.name]}"
        return None if shape.linear is None else replace(shape.linear, title=title)

    @cached_property
    def _own_support(self) -> dict[Curve, Support]:
        return {each.curve: support(each.curve, self.doses) for data in self._findings.by_data_set for each in data}

    @property
    def _support(self) -> list[Support]:
        """Each subgroup's. For a pool, the mean over its data sets."""
        means = self._findings.pooled(lambda each: np.array(astuple(self._own_support[each.curve])))
        return [Support(*mean) for mean in means]

    # The description

    def _options(self) -> dict[str, Any]:
        return {"reference": self._reference, "scale": self._scale, "bandwidth": self._bandwidth}

    def _question(self) -> CurveQuestion:
        curves = [finding.value.curve for finding in self._groups.found]
        return CurveQuestion(
            self.doses,
            self._reference,
            self._scale,
            model_variance=any(curve.estimator.has_model_variance for curve in curves),
            bandwidths=[curve.bandwidth for curve in curves],
            correction_shares=[curve.share for curve in curves],
            has_trend=[bool(shape.trends) for shape in self._shapes],
            has_linearity_test=[shape.linear is not None for shape in self._shapes],
        )

    def _overview(self, least_df: Sequence[float], data_set: Subgroups[Finding[CurveMeans]]) -> Overview:
        cautions = []
        for finding, df in zip(data_set.found, least_df, strict=True):
            curve = finding.value.curve
            notes = _support_notes(self._own_support[curve], modelled=self._outcome.modelled)
            notes += finding.description.outcome.model_notes
            notes += [_share_note(curve.share)] if self._outcome.searched else []
            cautions.append(notes + self._words.df_notes(df, "the curve at some doses", FEW_DF))
        facts, notes = overview(data_set, cautions)
        facts["Bandwidth"] = ", ".join(f"{finding.value.curve.bandwidth:.4g}" for finding in data_set.found)
        return facts, notes

    def _answer(self, alpha: float) -> list[str]:
        """The trend in words, and the tests of the curve's shape."""
        words, shapes, lines = self._words, self._shapes, []
        opening = f"Trend for each unit of {self._treatment.name}" if self._by is None else "trend for each unit"
        for scale in words.leading_scales:
            rows = [_trend_frame(shape, alpha).reindex(index=[scale], columns=[*LIMITS, "pvalue"]) for shape in shapes]
            lines += first_answers(answers(pd.concat(rows), words.measure(scale), alpha, words.openings([opening])))
        lines += words.test_lines([_flatness(shape) if shape.trends or shape.linear else None for shape in shapes])
        lines += words.test_lines(list(map(self._linearity, shapes)))
        return [*lines, words.count_line()]

    def _headline(self) -> str:
        span = f"{self.doses.min():.4g} to {self.doses.max():.4g}"
        return self._words.by_subgroup(f"{self._outcome.name} on {self._treatment.name} from {span}")


def _with(doses: FloatArray, reference: float | None) -> FloatArray:
    return doses if reference is None else np.append(doses, reference)


def _within(option: str, doses: ArrayLike, data_sets: Sequence[Sequence[DoseWeighting]]) -> FloatArray:
    """The doses, which must lie within every subgroup of every data set."""
    for designs in data_sets:
        doses = check_doses(option, doses, designs)
    return np.asarray(doses)


def _read_reference(
    reference: float | None, scale: str, family: Family, data_sets: Sequence[Sequence[DoseWeighting]]
) -> float | None:
    check_scale(scale, family)
    if reference is not None:
        check_number("reference", reference, -np.inf)
        return float(_within("reference", reference, data_sets)[0])
    if scale != "difference":
        raise InputError(f"scale={scale!r} compares each dose with one other. Pass it as reference=.")
    return None


def _testable(doses: FloatArray, poor: BoolArray, most: int) -> tuple[IntArray, str]:
    """The positions of at most `most` doses to test, and words for them: those with good overlap, if enough are."""
    distinct = np.unique(doses, return_index=True)[1]
    if len(distinct) < 2:
        raise InputError("A test of the curve's shape needs two doses or more. Pass more of them as doses=.")
    chosen = distinct[~poor[distinct]]
    if len(chosen) < max(2, len(distinct) / 5):
        chosen, words = distinct, "all the doses, as too few have good overlap"
    elif len(chosen) == len(distinct):
        words = "all the doses"
    else:
        words = f"the {len(chosen)} doses with good overlap ({doses[chosen[0]]:.4g} to {doses[chosen[-1]]:.4g})"
    return chosen[np.unique(np.linspace(0, len(chosen) - 1, most).round().astype(int))], words


def _trend_frame(shape: CurveShape, alpha: float) -> pd.DataFrame:
    """A slope of a risk may pass 1, so it is reported as any other number."""
    rows = [report(trend, GAUSSIAN, scale, alpha).iloc[0] for scale, trend in shape.trends.items()]
    return pd.DataFrame(rows, index=pd.Index(list(shape.trends), name="trend"))


def _flatness(shape: CurveShape) -> HypothesisTest:
    notes = tuple(f"For the {name} alone, {p_equals(test.pvalue)}." for name, test in shape.flat.parts.items())
    return replace(shape.flat.combined, title="Test that the curve is flat", notes=notes)


def _support_notes(support: Support, *, modelled: bool) -> list[str]:
    notes, count, worst = list[str](), len(support.gap), support.unreachable.max()
    if poor := np.count_nonzero(support.unreachable >= POOR_OVERLAP):
        basis = "rests on the outcome model" if modelled else "cannot be trusted"
        words = (
            f"Poor overlap: at {poor} of the {count} doses, {POOR_OVERLAP:.0%} or more of the population (up to "
            f"{worst:.1%}) almost never gets that dose. There the curve {basis}."
        )
        notes.append(Note(words, Severity.OVERLAP, worst))
    if gaps := int(np.count_nonzero(support.gap > 1)):
        words = (
            f"No row has a dose near {gaps} of the {count} doses. There the curve is only carried over from "
            "other doses, and its interval may not allow for a bend."
        )
        notes.append(Note(words, Severity.OVERLAP, gaps))
    if (least := support.ess.min(where=support.gap <= 1, initial=np.inf)) < FEW_ROWS:
        words = f"The effective sample size falls to {least:.0f} at some doses, which is small."
        notes.append(Note(words, Severity.SMALL, -least))
    return notes


def _share_note(share: float) -> Note:
    if share < 0.5:
        basis = "rests mostly on the outcome model, as the weighted residuals show little sign that it is wrong"
    else:
        basis = "is the outcome model's, corrected by its weighted residuals"
    return Note(
        f"The curve {basis}. To lessen noise, the correction has a weight of {share:.2f}, which tends to 1 under a "
        "wrong model. For the whole correction, write the model's terms.",
        Severity.DESCRIPTION,
    )


def _omitted_note(doses: FloatArray) -> Note:
    where = f"{doses[0]:.4g}" if len(doses) == 1 else f"between {doses[0]:.4g} and {doses[-1]:.4g}"
    return Note(
        f"The curve leaves out {counted(len(doses), 'dose')} ({where}) that too few rows or clusters carry for a "
        "useful interval. To see any dose, pass doses=.",
        Severity.OVERLAP,
    )


def _roundest(doses: FloatArray, heap: float | None) -> BoolArray:
    """Which doses a summary shows: the ends, and the round ones or else some evenly spaced."""
    shown = np.zeros(len(doses), dtype=bool)
    if len(doses) > SHOWN and np.ptp(doses) > 0:
        shown = np.isin(doses, round_grid(doses.min(), doses.max(), SHOWN - 2))
    if shown.sum() < 4:
        return np.isin(np.arange(len(doses)), np.linspace(0, len(doses) - 1, SHOWN).round())
    rest = doses[above_heap(doses, heap)]
    return shown | np.isin(doses, [doses.min(), rest.min(), rest.max()])
