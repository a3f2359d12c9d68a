"""Strata of the propensity score."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpsvar.data.errors import InputError, check_count, check_number, check_option, counted, listed
from gpsvar.data.rows import Loss
from gpsvar.description.design import ScoreStrata
from gpsvar.design.arms import ScoreDesign
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.moments import quantile
from gpsvar.numerics.ties import TIE, Pools
from gpsvar.stages import ArmWeighting, ScoreFit

MAX_STRATA = 10_000


@dataclass(eq=False, repr=False, kw_only=True)
class Strata(ScoreDesign):
    """Strata for a binary treatment, from a score's ``stratify``."""

    strata: int | Sequence[float]
    cut: str

    def _weigh(self, fit: ScoreFit, notes: tuple[str, ...]) -> ArmWeighting:
        self._read_options()
        sample, target, focal = fit.sample, self._target(fit), self._estimand.focal
        notes = (*self._check_support(fit, target), *notes)
        stratum, arm = self._cut(fit, target), sample.treatment.astype(np.intp)
        counts = np.bincount(2 * stratum + arm, minlength=2 * self._count).reshape(-1, 2)
        lacking = np.count_nonzero(counts, axis=1) == 1
        # Merged with a neighbour, rows that resemble no one in the focal arm would only bias it.
        idle = lacking & (focal is not None and counts.all(axis=1).any() and counts[:, focal] == 0)
        self._stratum, used = _merged(counts)[stratum], sample.weights * ~idle[stratum]
        cell = 2 * self._stratum + arm
        weights = used * np.bincount(self._stratum, target)[self._stratum] / np.bincount(cell, used)[cell]
        own = []
        if merged := np.count_nonzero(lacking & ~idle):
            own.append(f"Strata that lacked an arm ({merged}) were merged with a neighbour.")
        if idle.any():
            own.append(f"Left out {counted(counts[idle].sum())} in strata with none of the target population.")
        own.append("Standard errors hold the strata fixed.")
        return ArmWeighting(sample, (WeightFactor(weights),), target, (*own, *notes), fit, focal)

    def _unused(self) -> list[Loss]:
        return [self._weightless("stratum with none of the target population")]

    def _read_options(self) -> None:
        check_option("cut", self.cut, ("quantile", "interval"))
        given: Any = self.strata
        self._points = None
        if np.array(given, dtype=object).ndim:
            self.strata = tuple(check_number("A cut point in strata", point, 0, 1, closed=True) for point in given)
            self._points = np.array([point for point in self.strata if 0 < point < 1])
            if not self.strata or np.any(np.diff(self.strata) <= 0):
                raise InputError(
                    f"Cut points must be scores in rising order, as in strata=[0.2, 0.5], not [{listed(self.strata)}]."
                )
            if self.cut != "quantile":
                raise InputError(f"cut={self.cut!r} does not apply to cut points of your own. Leave it out.")
            given = len(self._points) + 1
        check_count("strata", given, 1)
        self._count = int(check_number("strata", given, 1, MAX_STRATA, closed=True))

    def _cut(self, fit: ScoreFit, target: FloatArray) -> IntArray:
        """Each row's stratum, before any are merged."""
        if self._points is not None:
            return np.searchsorted(self._points - TIE, fit.scores)
        ranks, weights = np.arange(1, self._count), fit.sample.weights
        edges = ranks / self._count
        if self.cut == "quantile":
            rows = slice(None) if self._estimand.focal is None else target > 0
            edges = quantile(fit.scores[rows], edges, weights[rows])
        # A score on an edge, but for rounding, goes to the side nearer the middle, whichever arm is called treated.
        stratum = np.searchsorted(np.sort(edges + np.where(2 * ranks <= self._count, -TIE, TIE)), fit.scores)
        if self.cut == "interval" or np.count_nonzero(np.bincount(stratum)) == self._count:
            return stratum
        return _split(stratum, fit.scores, target / target.sum() + weights / weights.sum(), self._count)

    @property
    def _name(self) -> str:
        return f"{self.estimand} strata, by {self.cut if self._points is None else 'given cut points'}"

    def _describe_method(self, used: ArmWeighting) -> ScoreStrata:
        points = self.strata if isinstance(self.strata, tuple) else None
        weightless = int(np.sum(self._weighting.weights == 0))
        return ScoreStrata(self.cut, points, self._count, int(self._stratum.max()) + 1, weightless)

    def _facts(self) -> dict[str, Any]:
        points = None if self._points is None else listed(self._points, 20)
        return {"Cut points": points, "Strata asked for": self._count, "Strata in use": int(self._stratum.max()) + 1}

    def _added_columns(self) -> dict[str, Any]:
        return {**super()._added_columns(), "stratum": self._stratum + 1}


def _split(stratum: IntArray, scores: FloatArray, weights: FloatArray, count: int) -> IntArray:
    """Use the strata that tied quantiles left empty, each for the cut that takes most from the scores' variance."""
    pools = Pools(scores, TIE)
    mass, starts = pools.totals(weights), np.diff(stratum[pools.firsts], prepend=-1) > 0
    cuts: list[tuple[float, int, int, int]] = []

    def offer(start: int, stop: int) -> None:
        if stop - start > 1:
            w, x = mass[start:stop], pools.values[start:stop]
            moment = np.cumsum(w * (x - w @ x / w.sum()))[:-1]
            gain = moment**2 * (1 / w.cumsum()[:-1] + 1 / w[::-1].cumsum()[-2::-1])
            heapq.heappush(cuts, (-gain.max(), start, start + 1 + int(gain.argmax()), stop))

    firsts = np.flatnonzero(starts).tolist()
    for start, stop in zip(firsts, [*firsts[1:], len(starts)], strict=True):
        offer(start, stop)
    for _ in range(min(count, len(starts)) - len(firsts)):
        start, middle, stop = heapq.heappop(cuts)[1:]
        starts[middle] = True
        offer(start, middle)
        offer(middle, stop)
    return pools.spread(starts.cumsum() - 1).astype(np.intp)


def _merged(counts: IntArray) -> IntArray:
    """New numbers for strata, given their counts in each arm, such that every stratum has both arms.

    One that lacks an arm joins the nearest that has both. If two are as near, it joins that on the side where
    its missing arm is the commoner: above for the treated, and below for controls.
    """
    whole = np.flatnonzero(counts.all(axis=1))
    if not whole.size:
        return np.zeros(len(counts), dtype=np.intp)
    lean = np.where(counts[:, 1] == 0, 0.25, -0.25)
    return np.searchsorted((whole[1:] + whole[:-1]) / 2, np.arange(len(counts)) + lean)
