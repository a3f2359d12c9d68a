"""Nearest-neighbour matching on the propensity score."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_count, check_flag, check_number, check_option, counted
from gpsvar.data.records import Outcome
from gpsvar.design.pairs import pair_frame
from gpsvar.design.score_design import ScoreDesign
from gpsvar.inference.factors import WeightFactor
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.imbalance import describe
from gpsvar.numerics.logits import safe_logit
from gpsvar.numerics.score_search import match_scores
from gpsvar.stages import ArmWeighting, ScoreFit

MAX_NEIGHBOURS = 100


@dataclass(eq=False, repr=False, kw_only=True)
class ScoreMatching(ScoreDesign):
    """Matches for a binary treatment, from a score's ``match``."""

    k: int
    replace: bool
    caliper: float | None
    distance: str

    def _weigh(self, fit: ScoreFit, notes: tuple[str, ...]) -> ArmWeighting:
        self._check_options()
        sample = fit.sample
        values, moved = safe_logit(fit.scores) if self.distance == "logit" else (fit.scores, ())
        # The logit of a row that its covariates isolate is infinite, or as large as the solver left it.
        finite = sample.weights * (~fit.isolated | fit.isolated.all())
        spread = float(describe(values, finite, np.array(False))[1])
        width = np.inf if self.caliper is None else self.caliper * spread
        matched, uses, self._searches = np.zeros(len(sample)), np.zeros(len(sample)), []
        focal = self._estimand.focal
        for arm in (1, 0) if focal is None else (focal,):
            units, others = np.flatnonzero(sample.treatment == arm), np.flatnonzero(sample.treatment != arm)
            sign = 2 * arm - 1  # the search starts from the highest value, and controls from the lowest score
            found = match_scores(
                sign * values[units],
                sign * values[others],
                sample.weights[units],
                k=self.k,
                replace=self.replace,
                caliper=width,
            )
            matched[units], uses[others] = found.matched, found.uses
            self._searches.append((units, others, found))
        if not matched.any():
            raise InputError(
                f"No unit has a match within caliper={self.caliper:g} standard deviations. The closest pair needs "
                f"a caliper of at least {1.001 * _closest(values, sample.treatment) / spread:.4g}."
            )
        target = sample.weights * matched
        notes = (*self._check_support(fit, target), *notes)
        sought = sum(len(units) for units, _, _ in self._searches)
        own = [
            f"{round(missed):,} of {counted(sought, 'unit')} found no match, and are not in the target population."
            for missed in [sought - matched.sum()]
            if missed > 0.5
        ]
        own.append("Standard errors hold the matches fixed.")
        factors = (self._factor(fit, target + uses),)
        return ArmWeighting(sample, factors, target, (*own, *moved, *notes), fit, focal, matched=True)

    def _weighting_for(self, outcome: Outcome) -> ArmWeighting:
        """Bias-corrected matching is held fixed. The weights' slopes stand in only where there is no outcome model."""
        design = self._weighting
        return (
            design
            if outcome.covariates is None
            else dataclasses.replace(design, factors=(WeightFactor(design.weights),))
        )

    def _check_options(self) -> None:
        check_count("k", self.k, 1)
        check_number("k", self.k, 1, MAX_NEIGHBOURS, closed=True)
        check_flag("replace", self.replace)
        check_option("distance", self.distance, ("logit", "score"))
        if self.caliper is not None:
            check_number("caliper", self.caliper, 0)
        if self._estimand.follows_chances:
            raise InputError('Matching cannot estimate the ATO. Use weight(estimand="ATO"), or match with a caliper.')
        if self._estimand.focal is None and not self.replace:
            raise InputError(
                "Without replacement only one arm can be matched, which does not estimate the ATE. "
                'Pass estimand="ATT" or "ATC", or replace=True.'
            )

    def matches(self) -> pd.DataFrame:
        """Every pair: each `unit` with its `match` and the `share` of it, below 1 for k > 1 or in a tie.

        `unit` and `match` are index labels, and `unit_row` and `match_row` positions in the data.
        """
        frames = []
        for units, others, found in self._searches:
            unit, match, share = found.pairs()
            frames.append(pair_frame(self._weighting.sample, units[unit], others[match], share))
        return pd.concat(frames, ignore_index=True)

    @property
    def _name(self) -> str:
        up_to = f", to at most {self.k} neighbours" if self.k > 1 else ""
        return f"{self.estimand} matching with{'' if self.replace else 'out'} replacement{up_to}"

    def _facts(self) -> dict[str, Any]:
        return {"Distance": self.distance, "Caliper, in standard deviations": self.caliper}


def _closest(values: FloatArray, treatment: FloatArray) -> float:
    order = np.argsort(values)
    return float(np.diff(values[order])[np.diff(treatment[order]) != 0].min())
