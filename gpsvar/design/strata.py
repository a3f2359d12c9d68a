"""Strata of the propensity score (Rosenbaum and Rubin 1984).

Within a stratum, each arm is weighted up to the stratum's part of the target population. A row of arm a in stratum s
has its sampling weight times (the target's total in s) / (the total of arm a's sampling weights in s).
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpsvar.data.errors import InputError, check_count, check_number, check_option, counted, listed
from gpsvar.description.design import ScoreStrata
from gpsvar.design.arms import ArmPopulation, ScoreDesign
from gpsvar.design.design import Adjustment
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.moments import quantile
from gpsvar.numerics.ties import TIE, Pools
from gpsvar.stages import ArmWeighting

MAX_STRATA = 10_000


@dataclass(eq=False, repr=False, kw_only=True)
class Strata(ScoreDesign):
    """Strata for a binary treatment, from a score's ``stratify``."""

    strata: int | Sequence[float]
    cut: str

    def __post_init__(self) -> None:
        check_option("cut", self.cut, ("quantile", "interval"))
        if np.array(self.strata, dtype=object).ndim:
            self.strata = _read_cut_points(self.strata, self.cut)  # a copy, which the caller cannot change
        super().__post_init__()

    def adjust(self, population: ArmPopulation) -> Stratification:
        """Weight each arm of each stratum up to the stratum's part of the target population."""
        sample, focal = population.sample, population.estimand.focal
        given = self.strata if isinstance(self.strata, tuple) else None
        points = None if given is None else np.array([point for point in given if 0 < point < 1])
        count = _read_count(self.strata if points is None else len(points) + 1)
        if points is None:
            formed = _cut(population, count, self.cut)
        else:
            formed = np.searchsorted(points - TIE, population.fit.scores)

        arms = sample.treatment.astype(np.intp)
        counts = np.bincount(2 * formed + arms, minlength=2 * count).reshape(-1, 2)
        idle = _idle(counts, focal)
        stratum = _merged(counts)[formed]

        used = sample.weights * ~idle[formed]
        cell = 2 * stratum + arms
        weights = used * np.bincount(stratum, population.target)[stratum] / np.bincount(cell, used)[cell]

        in_use = int(stratum.max()) + 1
        return Stratification(
            f"{self.estimand} strata, by {self.cut if points is None else 'given cut points'}",
            population.weighting([WeightFactor(weights)], _notes(counts, idle)),
            method=ScoreStrata(self.cut, given, count, in_use, int(np.sum(weights == 0))),
            facts={
                "Cut points": None if points is None else listed(points, 20),
                "Strata asked for": count,
                "Strata in use": in_use,
            },
            stratum=stratum,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Stratification(Adjustment[ArmWeighting]):
    stratum: IntArray  # each row's, from 0

    def columns(self) -> dict[str, Any]:
        return {"stratum": self.stratum + 1}

    def why_unused(self) -> dict[str, BoolArray | bool]:
        return {"stratum with none of the target population": True}


def _read_cut_points(given: Any, cut: str) -> tuple[float, ...]:
    points = tuple(check_number("A cut point in strata", point, 0, 1, closed=True) for point in given)
    if not points or np.any(np.diff(points) <= 0):
        raise InputError(f"Cut points must be scores in rising order, as in strata=[0.2, 0.5], not [{listed(points)}].")
    if cut != "quantile":
        raise InputError(f"cut={cut!r} does not apply to cut points of your own. Leave it out.")
    return points


def _read_count(given: Any) -> int:
    check_count("strata", given, 1)
    return int(check_number("strata", given, 1, MAX_STRATA, closed=True))


def _cut(population: ArmPopulation, count: int, cut: str) -> IntArray:
    """Each row's stratum, among `count` equal intervals or quantiles. The latter are those of any focal arm."""
    scores, weights, target = population.fit.scores, population.sample.weights, population.target
    ranks = np.arange(1, count)
    edges = ranks / count
    if cut == "quantile":
        rows = slice(None) if population.estimand.focal is None else target > 0
        edges = quantile(scores[rows], edges, weights[rows])

    # A score on an edge, but for rounding, goes to the side nearer the middle, whichever arm is called treated.
    edges = np.sort(edges + np.where(2 * ranks <= count, -TIE, TIE))
    stratum = np.searchsorted(edges, scores)
    if cut == "interval" or np.count_nonzero(np.bincount(stratum)) == count:
        return stratum
    return _split(stratum, scores, target / target.sum() + weights / weights.sum(), count)


def _split(stratum: IntArray, scores: FloatArray, weights: FloatArray, count: int) -> IntArray:
    """Use the strata that tied quantiles left empty, each for the cut that takes most from the scores' variance."""
    pools = Pools(scores, TIE)
    mass = pools.totals(weights)
    starts = np.diff(stratum[pools.firsts], prepend=-1) > 0  # whether each pool of tied scores starts a stratum
    cuts: list[tuple[float, int, int, int]] = []  # a heap, with the best cut of each stratum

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
        _, start, middle, stop = heapq.heappop(cuts)
        starts[middle] = True
        offer(start, middle)
        offer(middle, stop)
    return pools.spread(starts.cumsum() - 1).astype(np.intp)


def _idle(counts: IntArray, focal: int | None) -> BoolArray:
    """The strata to leave out, given their counts in each arm: those with rows, but none of the focal arm.

    Merged with a neighbour, rows that resemble no one in the focal arm would only bias it.
    """
    if focal is None or not counts.all(axis=1).any():
        return np.zeros(len(counts), dtype=bool)
    return (counts[:, focal] == 0) & counts.any(axis=1)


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


def _notes(counts: IntArray, idle: BoolArray) -> list[str]:
    notes = []
    merged = np.count_nonzero((np.count_nonzero(counts, axis=1) == 1) & ~idle)
    if merged:
        notes.append(f"Strata that lacked an arm ({merged}) were merged with a neighbour.")
    if idle.any():
        notes.append(f"Left out {counted(counts[idle].sum())} in strata with none of the target population.")
    return [*notes, "Standard errors hold the strata fixed."]
