"""Strata of the propensity score."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpsvar.data.errors import check_count, check_number, check_option
from gpsvar.design.score_design import ScoreDesign
from gpsvar.inference.factors import WeightFactor
from gpsvar.numerics.arrays import IntArray
from gpsvar.numerics.moments import quantile
from gpsvar.stages import ArmWeighting, ScoreFit

MAX_STRATA = 10_000


@dataclass(eq=False, repr=False, kw_only=True)
class Strata(ScoreDesign):
    """Strata for a binary treatment, from a score's ``stratify``."""

    strata: int
    cut: str

    def _weigh(self, fit: ScoreFit, notes: tuple[str, ...]) -> ArmWeighting:
        check_count("strata", self.strata, 1)
        check_number("strata", self.strata, 1, MAX_STRATA, closed=True)
        check_option("cut", self.cut, ("quantile", "interval"))
        sample, target = fit.sample, self._target(fit)
        notes = (*self._check_support(fit, target), *notes)
        edges = np.arange(1, self.strata) / self.strata
        if self.cut == "quantile":
            edges = quantile(fit.scores, edges, sample.weights)
        # A score on an edge, but for rounding, goes to the side nearer the middle, whichever arm is called treated.
        ranks = np.arange(1, self.strata)
        stratum = np.searchsorted(np.sort(edges + np.where(2 * ranks <= self.strata, -1e-12, 1e-12)), fit.scores)
        arm = sample.treatment.astype(np.intp)
        counts = np.bincount(2 * stratum + arm, minlength=2 * self.strata).reshape(-1, 2)
        self._stratum = _merged(counts)[stratum]
        cell = 2 * self._stratum + arm
        weights = (
            sample.weights * np.bincount(self._stratum, target)[self._stratum] / np.bincount(cell, sample.weights)[cell]
        )
        own = ["Standard errors hold the strata fixed."]
        if lacking := np.count_nonzero(np.count_nonzero(counts, axis=1) == 1):
            own.insert(0, f"Strata that lacked an arm ({lacking}) were merged with a neighbour.")
        return ArmWeighting(sample, (WeightFactor(weights),), target, (*own, *notes), fit, self._estimand.focal)

    @property
    def _name(self) -> str:
        return f"{self.estimand} strata, by {self.cut}"

    def _facts(self) -> dict[str, Any]:
        return {"Strata asked for": self.strata, "Strata in use": int(self._stratum.max()) + 1}

    def _added_columns(self) -> dict[str, Any]:
        return {**super()._added_columns(), "stratum": self._stratum + 1}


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
