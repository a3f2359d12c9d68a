"""The numbers of a dose-response curve: its means, slopes and contrasts, for each subgroup."""

from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, check_number
from gpsvar.effects.curve import Curve
from gpsvar.effects.curve_shape import Shape
from gpsvar.effects.dose_support import Support, support
from gpsvar.effects.doses import (
    check_doses,
    check_subgroup,
    default_doses,
    where_observed,
)
from gpsvar.effects.result import Part, Result
from gpsvar.effects.subgroups import Subgroups
from gpsvar.inference.bands import banded
from gpsvar.inference.contrasts import check_scale, contrast, linked, report
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.heaps import above_heap
from gpsvar.numerics.threads import one_thread
from gpsvar.stages import DoseWeighting


class CurveTables(Result[DoseWeighting]):
    """The curves, and the frames that are read from them."""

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
        self.doses = check_doses("doses", default_doses(self._designs) if doses is None else doses, self._designs)
        self._curves = list(curves.values.values())
        self._estimates = [curve.at(self._with(self._reference)) for curve in self._curves]
        self._shapes = [Shape(curve) for curve in self._curves]

    @cached_property
    def _support(self) -> list[Support]:
        return [support(curve, self.doses) for curve in self._curves]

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
        that almost never gets a dose so low or so high. A ratio's `std_err` is that of its log.
        """
        reference, scale = self._relative_to(reference, scale)
        shown, frames = None if reference is None else scale, []
        for curve, estimates, reach in zip(self._curves, self._estimates, self._support, strict=True):
            if reference is not None:
                doses = self._with(reference)
                estimates = self._against(estimates if reference == self._reference else curve.at(doses), doses, scale)
            else:
                estimates = linked(estimates, self._family)
            frame = banded(estimates, self._family, shown, alpha)
            frames.append(frame.assign(ess=reach.ess, unreachable=reach.unreachable))
        return self._by_dose(frames)

    def _by_dose(self, frames: list[pd.DataFrame]) -> pd.DataFrame:
        index = pd.Index(self.doses, name=self._treatment, copy=True)
        return self._groups.joined([frame.set_axis(index) for frame in frames])

    @one_thread
    def slopes(self, alpha: float = 0.05, *, scale: str = "difference") -> pd.DataFrame:
        """The curve's derivative at each dose, for one unit of dose, with intervals, p-values and a band.

        On a ratio's `scale` it is the factor by which the mean or the odds grow with each unit. For a dose with few
        values it is the slope between the values on either side. A heap has no slope, and its cells are empty.
        """
        check_scale(scale, self._family)
        frames = []
        for shape in self._shapes:
            kept = np.flatnonzero(above_heap(self.doses, shape.curve.heap))
            if not kept.size:
                raise InputError(f"The heap at {shape.curve.heap:g} has no slope. Pass other doses as doses=.")
            frame = banded(shape.slopes(self.doses[kept], scale), GAUSSIAN, scale, alpha)
            frames.append(frame.set_axis(kept).reindex(range(len(self.doses))))
        return self._by_dose(frames)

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
