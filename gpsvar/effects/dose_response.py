"""The dose-response curve, as the user reads it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, check_number
from gpsvar.effects.curve import Curve
from gpsvar.effects.doses import (
    POOR_OVERLAP,
    central_doses,
    check_doses,
    check_subgroup,
    common_span,
    support,
    testable,
    where_observed,
)
from gpsvar.effects.result import Part, Result
from gpsvar.effects.subgroups import Subgroups
from gpsvar.inference.bands import band_alpha
from gpsvar.inference.contrasts import SCALES, check_scale, contrast, limits, linked, report, unlink
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.inference.hypothesis import HypothesisTest, max_t_test
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.threads import one_thread
from gpsvar.report import effect_plots
from gpsvar.report.summary import Summary, number
from gpsvar.stages import DoseWeighting

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DoseResponse(Result[DoseWeighting]):
    """The mean outcome had everyone been given each dose, from a design's ``dose_response``.

    `summary_frame`, `summary` and `plot` take ``reference=``, a dose, and ``scale=``, which is "difference",
    "ratio" or "odds_ratio". They then give the curve relative to that dose. Both default to what
    ``dose_response`` was given.

    Attributes
    ----------
    doses : ndarray
        Where the curve is reported.
    """

    @one_thread
    def __init__(
        self,
        parts: Subgroups[Part[DoseWeighting]],
        *,
        doses: ArrayLike | None,
        bandwidth: float | None,
        reference: float | None,
        scale: str,
    ) -> None:
        samples = [part.design.sample for part in parts.values.values()]

        def fit(part: Part[DoseWeighting]) -> Curve:
            if len(parts.levels) > 1:
                check_subgroup(part.design, part.outcome, samples, doses)
            return Curve(part.design, part.outcome, bandwidth)

        curves = parts.map(fit)
        super().__init__(parts, curves.map(lambda curve: curve.model))
        self._designs = [where_observed(part.design, part.outcome) for part in self._parts]
        self._reference, self._scale = None, "difference"
        self._reference, self._scale = self._relative_to(reference, scale)
        if doses is None:
            doses = central_doses([design.sample for design in self._designs], common_span(self._designs))
        self.doses = check_doses("doses", doses, self._designs)
        self._curves = list(curves.values.values())
        self._estimates = [curve.at(self._with(self._reference)) for curve in self._curves]
        self._support = [support(self.doses, part.design, part.outcome) for part in self._parts]

    def _with(self, reference: float | None) -> FloatArray:
        return self.doses if reference is None else np.append(self.doses, reference)

    def _relative_to(self, reference: float | None, scale: str | None) -> tuple[float | None, str]:
        scale = self._scale if scale is None else scale
        check_scale(scale, self._family)
        if reference is not None:
            check_number("reference", reference, -np.inf)
            return float(check_doses("reference", reference, self._designs)[0]), scale
        if self._reference is None and scale != "difference":
            raise InputError(f"scale={scale!r} compares each dose with one other. Pass it as reference=.")
        return self._reference, scale

    def _against(self, estimates: Estimates, doses: FloatArray, scale: str) -> Estimates:
        """Each dose but the last, against the last."""
        matrix = np.c_[np.eye(len(doses) - 1), -np.ones(len(doses) - 1)] * (doses[:-1, None] != doses[-1])
        return contrast(estimates, self._family, scale, matrix)

    @one_thread
    def summary_frame(
        self, alpha: float = 0.05, *, reference: float | None = None, scale: str | None = None
    ) -> pd.DataFrame:
        """The curve, indexed by dose.

        `ci_lower` and `ci_upper` hold at each dose, and `band_lower` and `band_upper` at all of them at once.
        `ess` is the effective number of rows near the dose, and `unreachable` the share of the population
        that is more than three standard deviations from getting it. A ratio's `std_err` is that of its log.
        """
        reference, scale = self._relative_to(reference, scale)
        shown, frames = None if reference is None else scale, []
        for k, (curve, estimates) in enumerate(zip(self._curves, self._estimates, strict=True)):
            if reference is not None:
                doses = self._with(reference)
                estimates = self._against(estimates if reference == self._reference else curve.at(doses), doses, scale)
            else:
                estimates = linked(estimates, self._family)
            frame = report(estimates, self._family, shown, alpha)
            level = band_alpha(estimates, alpha)
            frame["band_lower"], frame["band_upper"] = unlink(limits(estimates, level), self._family, shown)
            frame["ess"], frame["unreachable"] = self._ess(k), self._support[k].unreachable
            frames.append(frame.set_axis(pd.Index(self.doses, name=self._treatment, copy=True)))
        return self._groups.joined(frames)

    def _ess(self, k: int) -> FloatArray:
        """The smoother bridges a gap with the rows at its ends, which count for less the further they are."""
        return self._curves[k].ess(self.doses) * np.exp(1 - self._support[k].gap.clip(1, 20) ** 2)

    @one_thread
    def contrast(
        self, dose: float, reference: float, *, scale: str | None = None, alpha: float = 0.05
    ) -> pd.Series | pd.DataFrame:
        """One dose against another: the estimate, its error, limits and p-value. With ``by=``, a row each."""
        check_number("dose", dose, -np.inf)
        scale = self._relative_to(check_number("reference", reference, -np.inf), scale)[1]
        doses = check_doses("dose", [dose, reference], self._designs)
        pairs = stack([self._against(curve.at(doses), doses, scale) for curve in self._curves])
        frame = report(pairs, self._family, scale, alpha)
        return frame.iloc[0].rename(dose) if self._by is None else self._groups.rows(frame)

    def _centring(self, poor: BoolArray, most: int = 1000) -> tuple[FloatArray, str]:
        """The matrix that centres a stored curve over the doses to be tested, and words for those."""
        chosen, words = testable(self.doses, poor, most)
        rows = np.eye(len(self._with(self._reference)))[chosen]
        return rows - rows.mean(axis=0), words

    @one_thread
    def _flatness(self) -> list[HypothesisTest]:
        tests = []
        for estimates, reach in zip(self._estimates, self._support, strict=True):
            matrix, words = self._centring(reach.poor)
            centred = contrast(estimates, self._family, SCALES[self._family.name][-1], matrix)
            tests.append(max_t_test(f"Test that the curve is flat over {words}", centred))
        return tests

    def test_flat(self) -> HypothesisTest | pd.DataFrame:
        """Test that the dose has no effect, by the largest |t| of the centred curve. With ``by=``, a row each.

        Doses that over 1% of the population cannot reach are left out, unless too few would remain.
        """
        return self._tests(self._flatness())

    def test_interaction(self, *, scale: str | None = None) -> HypothesisTest:
        """Test that the subgroups' curves are parallel on `scale`, by the largest |t| of their gaps."""
        self._check_subgroups()
        count, scale = len(self._parts), self._scale if scale is None else scale
        centring, words = self._centring(
            np.any([reach.poor for reach in self._support], axis=0), most=max(400 // count, 2)
        )
        gaps = contrast(stack(self._estimates), self._family, scale, np.kron(np.eye(count) - 1 / count, centring))
        null = f"the {scale.replace('_', ' ')} between doses is the same for every {self._by}, over {words}"
        return max_t_test(f"Test that {null}", gaps)

    @property
    def levels(self) -> pd.Series:
        """After matching, the mean matched outcome at each level that has a match."""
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

    def summary(self, alpha: float = 0.05, *, reference: float | None = None, scale: str | None = None) -> Summary:
        """The curve at up to eleven doses, with anything about overlap or balance that bears on it."""
        frame = self.summary_frame(alpha, reference=reference, scale=scale).dropna()
        reference, scale = self._relative_to(reference, scale)
        own = [[*self._cautions(k), *curve.notes] for k, curve in enumerate(self._curves)]
        if len(np.unique(self.doses)) > 1:
            for notes, test in zip(own, self._flatness(), strict=True):
                notes.insert(0, f"{test.title}: p = {number(test.pvalue)}.")
        facts, notes = self._overview(own)
        facts["Bandwidth"] = ", ".join(f"{curve.bandwidth:.4g}" for curve in self._curves)
        caption = f"{100 * (1 - alpha):g}% intervals, and a band for all {len(self.doses)} doses at once"
        if reference is not None:
            facts["Estimates"] = f"the {scale.replace('_', ' ')} against {self._treatment} = {reference:g}"
            if scale != "difference":
                notes.append("A ratio's std_err is that of its log.")
        shown = np.zeros(len(self.doses), dtype=bool)
        shown[np.linspace(0, len(shown) - 1, 11).round().astype(int)] = True
        table = frame[np.tile(shown, len(self._parts))].round({"ess": 0}).astype({"ess": int})
        table["unreachable"] = table["unreachable"].map("{:.1%}".format)
        notes.append("The intervals hold the design's weights fixed.")
        return Summary(
            f"Dose-response curve of {self._outcome.name} on {self._treatment}", facts, {caption: table}, notes
        )

    def _cautions(self, k: int) -> list[str]:
        notes, reach = [], self._support[k]
        poor = reach.unreachable >= POOR_OVERLAP
        if poor.any():
            basis = "cannot be trusted" if self._outcome.covariates is None else "rests on the outcome model"
            notes.append(
                f"Poor overlap: at {poor.sum()} of the {len(poor)} doses, 1% or more of the population (up to "
                f"{reach.unreachable.max():.0%}) almost never gets that dose. There the curve {basis}."
            )
        if gaps := np.count_nonzero(reach.gap > 1):
            notes.append(
                f"No row has a dose near {gaps} of the {len(poor)} doses. There the curve only joins its two sides, "
                "and its interval does not allow for any bend between them."
            )
        if (least := self._ess(k).min(where=reach.gap <= 1, initial=np.inf)) < 20:
            notes.append(f"The effective sample size falls to {least:.0f} at some doses, which is small.")
        return notes

    def plot(
        self, *, alpha: float = 0.05, reference: float | None = None, scale: str | None = None, ax: Any = None
    ) -> "Figure":
        """The curve with its interval and band, over a histogram of the doses. It is dashed where overlap is poor."""
        frame = self.summary_frame(alpha, reference=reference, scale=scale).dropna()
        reference, scale = self._relative_to(reference, scale)
        frame["poor"], m = np.concatenate([reach.poor for reach in self._support]), len(self.doses)
        curves = {
            "Estimate" if self._by is None else f"{self._by} = {level}": (
                frame.iloc[k * m : (k + 1) * m].set_axis(self.doses).sort_index()
            )
            for k, level in enumerate(self._groups.values)
        }
        observed = np.concatenate([design.sample.treatment for design in self._designs])
        mean = "Rate of" if self._outcome.is_rate else "Risk of" if self._family.name == "binomial" else "Mean"
        labels = self._treatment, f"{mean} {self._outcome.name}"
        return effect_plots.curves(curves, observed, labels, reference, scale, alpha, ax)

    def _headline(self) -> str:
        groups = "" if self._by is None else f", by {self._by}"
        span = f"{self.doses.min():.4g} to {self.doses.max():.4g}"
        return f"{self._outcome.name} on {self._treatment} from {span}{groups}"
