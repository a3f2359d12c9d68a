"""Nearest-neighbour matching on the propensity score, or on the covariates."""

import dataclasses
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_count, check_flag, check_number, check_option, counted, warn
from gpsvar.data.outcome import Outcome
from gpsvar.data.rows import Loss
from gpsvar.description.design import NearestNeighbours
from gpsvar.design.arms import ScoreDesign
from gpsvar.design.matching.exact import coarser_cells, exact_facts, read_cells
from gpsvar.design.matching.nearest_point import match_points, whitened
from gpsvar.design.matching.nearest_score import ScoreMatches, match_scores
from gpsvar.design.matching.pairs import check_pairs, pair_frame
from gpsvar.estimators.after_matching import CloserMatching
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.logits import safe_logit
from gpsvar.numerics.moments import describe
from gpsvar.numerics.ties import TIE, rows_by_code
from gpsvar.stages import ArmWeighting, ScoreFit

MAX_NEIGHBOURS = 100
FRACTIONAL = 'Tied rows share their matches, so some are fractions. For whole matches, pass ties="random" to match().'

# The rows that seek a match, the rows among which they seek, and what they found.
type Search = tuple[IntArray, IntArray, ScoreMatches]


@dataclass(eq=False, repr=False, kw_only=True)
class ScoreMatching(ScoreDesign):
    """Matches for a binary treatment, from a score's ``match``."""

    k: int
    replace: bool
    caliper: float | None
    distance: str
    exact: list[Hashable]
    ties: str
    seed: int

    def _weigh(self, fit: ScoreFit, notes: tuple[str, ...]) -> ArmWeighting:
        self._check_options()
        sample, focal, cells = fit.sample, self._estimand.focal, read_cells(fit.sample, self.exact)
        values, moved = (fit.scores, ()) if self.distance == "score" else safe_logit(fit.scores)
        # The logit of a row that its covariates isolate is infinite, or as large as the solver left it.
        finite = sample.weights * (~fit.isolated | fit.isolated.all())
        spread = float(describe(values, finite, np.array(False))[1])
        width = np.inf if self.caliper is None else self.caliper * spread
        self._searches = list(self._search(fit, values, cells, width))
        if not self._searches:
            raise InputError(f"Exact matching needs a cell with both arms, and none has. {coarser_cells(self.exact)}")
        matched, uses = np.zeros((2, len(sample)))
        for units, others, found in self._searches:
            matched[units], uses[others] = found.matched, found.uses
        if not matched.any():
            closest = min(_closest(values[units], values[others]) for units, others, _ in self._searches)
            raise InputError(
                f"No unit has a match within caliper={self.caliper:g} standard deviations. The closest pair needs "
                f"a caliper of at least {1.001 * closest / spread:.4g}."
            )
        self._matched = matched if focal is None else matched[sample.treatment == focal]
        self._whole = all(found.whole(self.k, replace=self.replace) for _, _, found in self._searches)
        target = sample.weights * matched
        notes = (*self._own_notes(fit), *moved, *self._check_support(fit, target), *notes)
        parts = sample, (self._factor(fit, target + uses),), target, notes, fit, focal
        if cells is None and not self._on_covariates:
            return ArmWeighting(*parts, matched=True)
        return CloserMatching(*parts, matched=True, cells=cells, on_covariates=self._on_covariates)

    @property
    def _on_covariates(self) -> bool:
        return self.distance == "mahalanobis"

    def _search(self, fit: ScoreFit, values: FloatArray, cells: IntArray | None, width: float) -> Iterator[Search]:
        """One search for each arm that is matched, in each cell that has both."""
        sample, focal, arms = fit.sample, self._estimand.focal, fit.sample.treatment.astype(np.intp)
        options: dict[str, Any] = {"k": self.k, "replace": self.replace, "caliper": width}
        rng = np.random.default_rng(self.seed) if self.ties == "random" else None
        if self._on_covariates:
            place = whitened(sample.covariates.varying().dense("Matching on the covariates"), arms, sample.weights)
        else:
            place = values[None]
        exactness = {} if self._on_covariates else {"tolerance": TIE * np.abs(values).max()}
        for rows in [np.arange(len(sample))] if cells is None else rows_by_code(cells):
            treated = arms[rows] == 1
            by_arm = rows[~treated], rows[treated]
            if not all(map(len, by_arm)):
                continue
            for arm in (1, 0) if focal is None else (focal,):
                units, others = by_arm[arm], by_arm[1 - arm]
                sign = 2 * arm - 1  # the search starts from the highest value, and controls from the lowest score
                if rng is None and not self._on_covariates:
                    found = match_scores(sign * values[units], sign * values[others], sample.weights[units], **options)
                else:
                    targets, candidates = (np.vstack([sign * values[side], place[:, side]]) for side in (units, others))
                    found = match_points(targets, candidates, sample.weights[units], rng=rng, **options, **exactness)
                yield units, others, found

    def _own_notes(self, fit: ScoreFit) -> Iterator[str]:
        matched = self._matched
        if missed := np.count_nonzero(matched == 0):
            alone = len(matched) - sum(len(units) for units, _, _ in self._searches)
            yield (
                f"{missed:,} of {counted(len(matched), 'unit')} found no match, and are not in the target population."
                + (f" For {alone:,} of them, their exact cell has no one in the other arm." if alone else "")
            )
        if (partly := matched[(matched > 0) & (matched < 1)]).size:
            yield (
                f"Of the units matched, {len(partly):,} are tied and had too few matches between them. "
                f"They count as {partly.sum():,.1f} in the target population."
            )
        if not self._whole:
            yield FRACTIONAL
        yield "Standard errors hold the matches fixed."

    def _unused(self) -> list[Loss]:
        seeking, sought = np.zeros((2, len(self._weighting.sample)), dtype=bool)
        for units, others, _ in self._searches:
            seeking[units] = sought[others] = True
        return [
            self._weightless("exact cell lacks the other arm", ~seeking & ~sought),
            self._weightless("no match found", seeking),
            self._weightless("not used as a match"),
        ]

    def _outcome_cautions(self, outcome: Outcome) -> list[str]:
        sample = self._weighting.sample
        if outcome.covariates is None:
            inexact = self._on_covariates and sample.covariates.plain.sum() > 1
            bias = "Matches on several continuous covariates leave a bias that the interval ignores."
            return [f"{bias} An outcome model corrects it."] if inexact else []
        modelled = {name for column in outcome.covariates.columns for name in column.made_of}
        modelled |= {name for name, role in sample.roles.items() if role == "cluster"}
        return self._hidden_gaps(outcome) + [
            f"{name!r} is matched exactly but is not in the outcome model. If it predicts the outcome, the errors "
            "are too large: add it to the formula, or if it has many values pass it as cluster=."
            for name in self.exact
            if name not in modelled and sample.frame[name].take(sample.rows).nunique() > 1
        ]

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
        check_option("distance", self.distance, ("logit", "score", "mahalanobis"))
        check_option("ties", self.ties, ("share", "random"))
        check_count("seed", self.seed, 0)
        if self._on_covariates and not self._fit.sample.covariates.columns:
            raise InputError(
                'distance="mahalanobis" needs covariates that vary, and there are none. Name some in the formula.'
            )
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
        If ties have made fractions of the matches, a warning says so.
        """
        check_pairs(sum(found.count() for _, _, found in self._searches))
        if not self._whole:
            warn(FRACTIONAL)
        return pair_frame(self._weighting.sample, *self._pairs())

    def _pairs(self) -> tuple[IntArray, IntArray, FloatArray]:
        """Unit, match and share, in the order of the units with the treated first."""
        parts = []
        for units, others, found in self._searches:
            unit, match, share = found.pairs()
            parts.append((units[unit], others[match], share))
        unit, match, share = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((unit, -self._weighting.arms[unit]))
        return unit[order], match[order], share[order]

    def _added_columns(self) -> dict[str, Any]:
        if self.replace or not self._whole:
            return super()._added_columns()
        (unit, match, _), sets = self._pairs(), np.zeros(len(self._weighting.sample), dtype=np.intp)
        sets[unit] = sets[match] = np.unique(unit, return_inverse=True)[1] + 1
        return {**super()._added_columns(), "set": sets}

    @property
    def _name(self) -> str:
        up_to = f", to at most {self.k} neighbours" if self.k > 1 else ""
        kind = "Mahalanobis matching" if self._on_covariates else "matching"
        return f"{self.estimand} {kind} with{'' if self.replace else 'out'} replacement{up_to}"

    def _describe_method(self, used: ArmWeighting) -> NearestNeighbours:
        return NearestNeighbours(
            self.k,
            self.replace,
            self.distance,
            self.caliper,
            self.exact,
            seed=self.seed if self.ties == "random" else None,
            shared_ties=not self._whole,
            units=len(self._matched),
            unmatched=int(np.sum(self._matched == 0)),
        )

    def _facts(self) -> dict[str, Any]:
        matched = int(np.count_nonzero(self._matched))
        return {
            "Distance": self.distance,
            "Caliper, in standard deviations": self.caliper,
            **exact_facts(self.exact),
            "Ties": f"drawn with seed {self.seed}" if self.ties == "random" else None,
            "Units matched": matched,
            "Units unmatched": len(self._matched) - matched,
        }


def _closest(first: FloatArray, second: FloatArray) -> float:
    values = np.concatenate([first, second])
    order = np.argsort(values)
    return float(np.diff(values[order])[np.diff(order < len(first))].min())
