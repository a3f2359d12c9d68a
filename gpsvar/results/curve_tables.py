"""The numbers of a dose-response curve: its means, slopes and contrasts, for each subgroup."""

from dataclasses import astuple
from functools import cached_property
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, check_number
from gpsvar.estimators.curve_shape import CurveShape
from gpsvar.estimators.dose_grid import (
    borne,
    check_doses,
    check_subgroup,
    default_doses,
    where_observed,
)
from gpsvar.estimators.dose_response import Curve
from gpsvar.estimators.dose_support import Support, support
from gpsvar.estimators.e_values import e_values_of
from gpsvar.inference.bands import banded
from gpsvar.inference.contrasts import check_scale, contrast, linked, report
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.parallel import one_thread
from gpsvar.results.poolable import Poolable
from gpsvar.results.subgroups import Subgroups
from gpsvar.stages import Analysis, DoseWeighting


class CurveTables(Poolable[DoseWeighting]):
    """The curves, and the frames that are read from them."""

    @one_thread
    def __init__(
        self,
        parts: Subgroups[Analysis[DoseWeighting]],
        *,
        doses: ArrayLike | None,
        bandwidth: float | None,
        reference: float | None,
        scale: str,
    ) -> None:
        samples = [part.design.sample for part in parts.values.values()]

        def fit(part: Analysis[DoseWeighting]) -> Curve:
            if len(parts.levels) > 1:
                check_subgroup(part.design, part.outcome, samples, doses)
            return Curve(part.design, part.outcome, bandwidth)

        curves = parts.map(fit)
        super().__init__(parts, curves.map(lambda curve: curve.model))
        self._designs = [where_observed(part.design, part.outcome) for part in self._parts]
        self._reference, self._scale, self._bandwidth = None, "difference", bandwidth
        self._reference, self._scale = self._relative_to(reference, scale)
        self._curves, self._asked = list(curves.values.values()), doses is not None
        self._report_at(default_doses(self._designs) if doses is None else doses)
        if doses is None:
            self._keep_borne_doses()

    def _report_at(self, doses: ArrayLike) -> None:
        self.doses, self._omitted = self._checked("doses", doses), np.empty(0)
        self._estimates = [curve.at(self._with(self._reference)) for curve in self._curves]

    def _keep_borne_doses(self) -> None:
        """Leave out the default doses that a row or two, or a cluster or two, carry in every subgroup."""
        doses, count = self.doses, len(self._with(self._reference))
        own = np.arange(len(doses))
        by_subgroup = np.array([[borne(each.take(own)) for each in source._estimates] for source in self._sources])
        if (kept := by_subgroup.any(axis=1).all(axis=0)).sum() < 2:  # no dose is then singled out
            return
        places = np.r_[np.flatnonzero(kept), len(doses) : count]
        for result in {self, *self._sources}:
            result.doses, result._omitted = doses[kept], doses[~kept]
            result._estimates = [each.take(places) for each in result._estimates]

    def _checked(self, name: str, doses: ArrayLike) -> FloatArray:
        """The doses, which must lie within every data set."""
        for source in self._sources:
            doses = check_doses(name, doses, source._designs)
        return np.asarray(doses)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"reference": self._reference, "scale": self._scale, "bandwidth": self._bandwidth}

    def _keep(self, places: IntArray) -> None:
        self._designs, self._curves = [self._designs[k] for k in places], [self._curves[k] for k in places]
        self._estimates = [self._estimates[k] for k in places]

    def _gather(self) -> None:
        """Where the members' doses differ, take all that were asked for, or else the default of all the data."""
        sources = self._sources
        if all(np.array_equal(source.doses, self.doses) for source in sources):
            return
        asked = [source.doses for source in sources if source._asked]
        designs = [design for source in sources for design in source._designs]
        doses = np.unique(np.concatenate(asked)) if asked else default_doses(designs)
        for result in (self, *sources):
            result._report_at(doses)
        if not asked:
            self._keep_borne_doses()

    @cached_property
    def _shapes(self) -> list[CurveShape]:
        return [CurveShape(*curves) for curves in zip(*(source._curves for source in self._sources), strict=True)]

    @cached_property
    def _support(self) -> list[Support]:
        if self.members:
            return [Support(*own) for own in self._read(lambda source: np.array([*map(astuple, source._support)]))]
        return [support(curve, self.doses) for curve in self._curves]

    def _with(self, reference: float | None) -> FloatArray:
        return self.doses if reference is None else np.append(self.doses, reference)

    def _relative_to(self, reference: float | None, scale: str | None) -> tuple[float | None, str]:
        scale = self._scale if scale is None else scale
        check_scale(scale, self._family)
        if reference is not None:
            check_number("reference", reference, -np.inf)
            return float(self._checked("reference", reference)[0]), scale
        if self._reference is None and scale != "difference":
            raise InputError(f"scale={scale!r} compares each dose with one other. Pass it as reference=.")
        return self._reference, scale

    def _against(self, estimates: Estimates, doses: FloatArray, scale: str) -> Estimates:
        """Each dose but the last, against the last."""
        matrix = np.c_[np.eye(len(doses) - 1), -np.ones(len(doses) - 1)] * (doses[:-1, None] != doses[-1])
        return contrast(estimates, self._family, scale, matrix)

    def _reported(self, k: int, reference: float | None, scale: str) -> Estimates:
        """A subgroup's curve in one data set, on the scale where limits are formed."""
        if reference is None:
            return linked(self._estimates[k], self._family)
        doses = self._with(reference)
        return self._against(self._at(k, doses), doses, scale)

    def _at(self, k: int, doses: FloatArray) -> Estimates:
        """A subgroup's means. Those at the doses reported need no new pass over the rows."""
        known = doses[:, None] == self._with(self._reference)
        return self._estimates[k].take(known.argmax(axis=1)) if known.any(axis=1).all() else self._curves[k].at(doses)

    def _each_reported(self, reference: float | None, scale: str) -> list[Estimates]:
        return [self._read(methodcaller("_reported", k, reference, scale)) for k in range(len(self._parts))]

    def _chief(self) -> list[Estimates]:
        return self._each_reported(self._reference, self._scale)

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
        for estimates, reach in zip(self._each_reported(reference, scale), self._support, strict=True):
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

        found = e_values_of(contrasts, [source._parts for source in self._sources])
        return found.iloc[0].rename("e_value") if self._by is None else found

    @one_thread
    def contrast(
        self, dose: float, reference: float, *, scale: str | None = None, alpha: float = 0.05
    ) -> pd.Series | pd.DataFrame:
        """One dose against another: the estimate, its error, limits and p-value. With ``by=``, a row each."""
        check_number("dose", dose, -np.inf)
        scale = self._relative_to(check_number("reference", reference, -np.inf), scale)[1]
        doses = self._checked("dose", [dose, reference])
        pairs = self._read(
            lambda source: stack([self._against(source._at(k, doses), doses, scale) for k in range(len(self._parts))])
        )
        frame = report(pairs, self._family, scale, alpha)
        return frame.iloc[0].rename(dose) if self._by is None else self._groups.rows(frame)
