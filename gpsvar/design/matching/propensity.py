"""Nearest-neighbour matching of two arms, on the propensity score or on the covariates (Rosenbaum and Rubin 1983).

Each unit of the target population hands its sampling weight, in equal parts, to its k nearest rows in the other arm.
A row's weight is its own, if it is a unit that found a match, plus all that it is handed.
"""

import dataclasses
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_count, check_flag, check_number, check_option, counted, warn
from gpsvar.data.outcome import Outcome
from gpsvar.description.design import NearestNeighbours
from gpsvar.design.arms import ArmPopulation, ScoreDesign
from gpsvar.design.design import Adjustment
from gpsvar.design.matching.exact import coarser_cells, exact_facts, read_cells
from gpsvar.design.matching.nearest_point import WHITENED_TIE, match_points, whitened
from gpsvar.design.matching.nearest_score import ScoreMatches, match_scores
from gpsvar.design.matching.pairs import check_pairs, pair_frame
from gpsvar.estimators.after_matching import CloserMatching
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.logits import safe_logit
from gpsvar.numerics.moments import describe
from gpsvar.numerics.ties import TIE, rows_by_code
from gpsvar.stages import ArmWeighting, ScoreFit

MAX_NEIGHBOURS = 100
FRACTIONAL = 'Tied rows share their matches, so some are fractions. For whole matches, pass ties="random" to match().'


class ArmSearch(NamedTuple):
    """The search of one arm for its matches, within one cell."""

    units: IntArray  # the rows that seek a match
    candidates: IntArray  # the rows among which they seek
    found: ScoreMatches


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
    _adjustment: MatchedArms = field(init=False)

    def adjust(self, population: ArmPopulation) -> MatchedArms:
        """Match each unit to its nearest neighbours in the other arm."""
        self._check_options(population)
        fit, sample, focal = population.fit, population.sample, population.estimand.focal
        cells = read_cells(sample, self.exact)
        scores, moved = (fit.scores, ()) if self.distance == "score" else safe_logit(fit.scores)
        spread = _spread(fit, scores)
        width = np.inf if self.caliper is None else self.caliper * spread
        searches = list(self._search(population, scores, cells, width))

        matched, uses = np.zeros((2, len(sample)))
        for search in searches:
            matched[search.units] = search.found.matched
            uses[search.candidates] = search.found.uses
        if not matched.any():
            raise self._no_matches(searches, scores, spread)

        # The units that found no match leave the target population.
        population = dataclasses.replace(population, target=sample.weights * matched)
        factors = (population.score_factor(population.target + uses),)

        units = matched if focal is None else matched[sample.treatment == focal]
        whole = all(search.found.whole(self.k, replace=self.replace) for search in searches)
        notes = (*_notes(units, searches, whole), *moved, *population.notes())
        parts = sample, factors, population.target, notes, fit, focal
        if cells is None and not self._on_covariates:
            weighting = ArmWeighting(*parts, matched=True)
        else:
            weighting = CloserMatching(*parts, matched=True, cells=cells, on_covariates=self._on_covariates)

        method = self._describe_matches(units, whole)
        return MatchedArms(self._name, weighting, method=method, facts=_facts(method), searches=searches)

    def matches(self) -> pd.DataFrame:
        """Every pair: each `unit` with its `match` and the `share` of it, below 1 for k > 1 or in a tie.

        `unit` and `match` are index labels, and `unit_row` and `match_row` positions in the data.
        If ties have made fractions of the matches, a warning says so.
        """
        matches = self._adjustment
        check_pairs(sum(search.found.count() for search in matches.searches))
        if matches.method.shared_ties:
            warn(FRACTIONAL)
        return pair_frame(self._weighting.sample, *matches.pairs())

    @property
    def _on_covariates(self) -> bool:
        return self.distance == "mahalanobis"

    def _search(
        self, population: ArmPopulation, scores: FloatArray, cells: IntArray | None, width: float
    ) -> Iterator[ArmSearch]:
        """One search for each arm that is matched, in each cell that has both."""
        sample, focal = population.sample, population.estimand.focal
        arms = sample.treatment.astype(np.intp)
        rng = np.random.default_rng(self.seed) if self.ties == "random" else None
        if self._on_covariates:
            places = whitened(sample.covariates.varying().dense("Matching on the covariates"), arms, sample.weights)
            tolerance = WHITENED_TIE
        else:
            places = scores[None]
            tolerance = TIE * np.abs(scores).max()

        def nearest(units: IntArray, candidates: IntArray, sign: int) -> ScoreMatches:
            own, other, weights = sign * scores[units], sign * scores[candidates], sample.weights[units]
            if rng is None and not self._on_covariates:
                return match_scores(own, other, weights, k=self.k, replace=self.replace, caliper=width)
            own, other = np.vstack([own, places[:, units]]), np.vstack([other, places[:, candidates]])
            return match_points(
                own, other, weights, k=self.k, replace=self.replace, caliper=width, tolerance=tolerance, rng=rng
            )

        for rows in [np.arange(len(sample))] if cells is None else rows_by_code(cells):
            is_treated = arms[rows] == 1
            treated, controls = rows[is_treated], rows[~is_treated]
            if not (len(treated) and len(controls)):
                continue
            # A search starts from the highest value, and that of the controls must start from the lowest score.
            if focal in (None, 1):
                yield ArmSearch(treated, controls, nearest(treated, controls, 1))
            if focal in (None, 0):
                yield ArmSearch(controls, treated, nearest(controls, treated, -1))

    def _no_matches(self, searches: list[ArmSearch], scores: FloatArray, spread: float) -> InputError:
        if not searches:
            return InputError(f"Exact matching needs a cell with both arms, and none has. {coarser_cells(self.exact)}")
        closest = min(_closest(scores[search.units], scores[search.candidates]) for search in searches)
        return InputError(
            f"No unit has a match within caliper={self.caliper:g} standard deviations. The closest pair needs "
            f"a caliper of at least {1.001 * closest / spread:.4g}."
        )

    def _check_options(self, population: ArmPopulation) -> None:
        check_count("k", self.k, 1)
        check_number("k", self.k, 1, MAX_NEIGHBOURS, closed=True)
        check_flag("replace", self.replace)
        check_option("distance", self.distance, ("logit", "score", "mahalanobis"))
        check_option("ties", self.ties, ("share", "random"))
        check_count("seed", self.seed, 0)
        if self._on_covariates and not population.sample.covariates.columns:
            raise InputError(
                'distance="mahalanobis" needs covariates that vary, and there are none. Name some in the formula.'
            )
        if self.caliper is not None:
            check_number("caliper", self.caliper, 0)
        if population.estimand.follows_chances:
            raise InputError('Matching cannot estimate the ATO. Use weight(estimand="ATO"), or match with a caliper.')
        if population.estimand.focal is None and not self.replace:
            raise InputError(
                "Without replacement only one arm can be matched, which does not estimate the ATE. "
                'Pass estimand="ATT" or "ATC", or replace=True.'
            )

    @property
    def _name(self) -> str:
        up_to = f", to at most {self.k} neighbours" if self.k > 1 else ""
        kind = "Mahalanobis matching" if self._on_covariates else "matching"
        return f"{self.estimand} {kind} with{'' if self.replace else 'out'} replacement{up_to}"

    def _describe_matches(self, units: FloatArray, whole: bool) -> NearestNeighbours:
        return NearestNeighbours(
            self.k,
            self.replace,
            self.distance,
            self.caliper,
            self.exact,
            seed=self.seed if self.ties == "random" else None,
            shared_ties=not whole,
            units=len(units),
            unmatched=int(np.sum(units == 0)),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class MatchedArms(Adjustment[ArmWeighting]):
    method: NearestNeighbours
    searches: list[ArmSearch]

    def pairs(self) -> tuple[IntArray, IntArray, FloatArray]:
        """Unit, match and share, in the order of the units with the treated first."""
        parts = []
        for units, candidates, found in self.searches:
            unit, match, share = found.pairs()
            parts.append((units[unit], candidates[match], share))
        unit, match, share = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((unit, -self.weighting.arms[unit]))
        return unit[order], match[order], share[order]

    def columns(self) -> dict[str, Any]:
        """The number of each row's matched set, if no row is in two."""
        if self.method.replace or self.method.shared_ties:
            return {}
        unit, match, _ = self.pairs()
        sets = np.zeros(len(self.weighting.sample), dtype=np.intp)
        sets[unit] = sets[match] = np.unique(unit, return_inverse=True)[1] + 1
        return {"set": sets}

    def why_unused(self) -> dict[str, BoolArray | bool]:
        seeking, sought = np.zeros((2, len(self.weighting.sample)), dtype=bool)
        for search in self.searches:
            seeking[search.units] = sought[search.candidates] = True
        return {
            "exact cell lacks the other arm": ~seeking & ~sought,
            "no match found": seeking,
            "not used as a match": True,
        }

    def for_outcome(self, outcome: Outcome) -> Self:
        """Bias-corrected matching is held fixed. The weights' slopes stand in only where there is no outcome model."""
        if outcome.covariates is None:
            return self
        fixed = dataclasses.replace(self.weighting, factors=(WeightFactor(self.weighting.weights),))
        return dataclasses.replace(self, weighting=fixed)

    def cautions(self, outcome: Outcome) -> list[str]:
        sample = self.weighting.sample
        if outcome.covariates is None:
            inexact = self.method.distance == "mahalanobis" and sample.covariates.plain.sum() > 1
            bias = "Matches on several continuous covariates leave a bias that the interval ignores."
            return [f"{bias} An outcome model corrects it."] if inexact else []

        modelled = {name for column in outcome.covariates.columns for name in column.made_of}
        modelled |= {name for name, role in sample.roles.items() if role == "cluster"}
        return [
            f"{name!r} is matched exactly but is not in the outcome model. If it predicts the outcome, the errors "
            "are too large: add it to the formula, or if it has many values pass it as cluster=."
            for name in self.method.exact
            if name not in modelled and sample.frame[name].take(sample.rows).nunique() > 1
        ]


def _spread(fit: ScoreFit, scores: FloatArray) -> float:
    """The standard deviation in which a caliper is measured.

    It leaves out the rows that their covariates isolate, whose logit is infinite or as large as the solver left it.
    """
    finite = ~fit.isolated | fit.isolated.all()
    return float(describe(scores, fit.sample.weights * finite, np.array(False))[1])


def _closest(first: FloatArray, second: FloatArray) -> float:
    """The smallest gap between a value of the first and one of the second."""
    values = np.concatenate([first, second])
    order = np.argsort(values)
    across = np.diff(order < len(first))
    return float(np.diff(values[order])[across].min())


def _notes(units: FloatArray, searches: list[ArmSearch], whole: bool) -> Iterator[str]:
    """`units` has the share of each unit that is matched."""
    missed = np.count_nonzero(units == 0)
    if missed:
        note = f"{missed:,} of {counted(len(units), 'unit')} found no match, and are not in the target population."
        alone = len(units) - sum(len(search.units) for search in searches)
        yield f"{note} For {alone:,} of them, their exact cell has no one in the other arm." if alone else note

    partly = units[(units > 0) & (units < 1)]
    if partly.size:
        yield (
            f"Of the units matched, {len(partly):,} are tied and had too few matches between them. "
            f"They count as {partly.sum():,.1f} in the target population."
        )
    if not whole:
        yield FRACTIONAL
    yield "Standard errors hold the matches fixed."


def _facts(method: NearestNeighbours) -> dict[str, Any]:
    return {
        "Distance": method.distance,
        "Caliper, in standard deviations": method.caliper,
        **exact_facts(method.exact),
        "Ties": None if method.seed is None else f"drawn with seed {method.seed}",
        "Units matched": method.units - method.unmatched,
        "Units unmatched": method.unmatched,
    }
