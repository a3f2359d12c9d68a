"""Matching on the generalized propensity score (Wu and others 2024), with Kim and Kim's two uses of the variance.

At each level of the dose, every unit hands its sampling weight to the nearest row with a dose near that level. A row's
weight is all that it is handed. `nearest_gps` has the distance. Of the settings tried, the best balanced is kept.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_number, check_option, counted
from gpsvar.description.design import GpsMatches
from gpsvar.design.balance.measures import whitened_correlations
from gpsvar.design.design import Adjustment
from gpsvar.design.doses import DoseDesign, DosePopulation
from gpsvar.design.entropy_balancing import origin_free
from gpsvar.design.matching.exact import coarser_cells, exact_facts, read_cells
from gpsvar.design.matching.nearest_gps import DoseMatches, Gps, Setting, dose_pairs, match_doses
from gpsvar.design.matching.pairs import check_pairs, pair_frame
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.error_shapes import NORMAL
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.parallel import parallel_map
from gpsvar.numerics.partly_sparse import Block
from gpsvar.numerics.progress import working
from gpsvar.stages import DoseWeighting

type Choice = float | Sequence[float] | str

MAX_LEVELS = 1000
FEW_UNMATCHED = 0.1  # the share of units that a setting may leave unmatched and still be chosen. A rule of thumb

_OWN_OPTION = {"standard": None, "variance_metric": "variance_weight", "variance_caliper": "variance_caliper"}
_LEVELS = (20, 40, 80)
# With λ below 1, matches pile onto the few rows nearest each level, and the curve is worse (docs/papers.md).
_GRIDS = {"gps_weight": (1.0,), "variance_weight": (0.05, 0.2, 0.5), "variance_caliper": (0.1, 0.3, 0.6)}


@dataclass(frozen=True, eq=False)
class Trial:
    """The matches under one setting, and how good they are."""

    setting: Setting
    matches: DoseMatches
    unmatched: float = 1.0  # the share of units, at the levels that have candidates
    imbalance: float = np.inf  # the mean absolute whitened correlation
    ess: float = 0.0


@dataclass(eq=False, repr=False, kw_only=True)
class DoseMatching(DoseDesign):
    """Matches for a dose, from a GPS model's ``match``."""

    method: str
    dose_caliper: Choice
    gps_weight: Choice
    variance_weight: Choice
    variance_caliper: Choice
    exact: list[Hashable]
    n_jobs: int | None
    _adjustment: MatchedDoses = field(init=False)

    def adjust(self, population: DosePopulation) -> MatchedDoses:
        """Match every unit at every level under each setting, and keep the best balanced matches."""
        sample = population.sample
        grid = self._grid(_width(population))
        cells = read_cells(sample, self.exact)
        self._check_cells(sample.treatment, cells)
        chance = 1.0 if population.within.all() else np.maximum(population.chance_of_range(NORMAL), 1e-200)
        gps = Gps.of(population.fit, chance)

        attempt = partial(_try, origin_free(sample), sample.treatment, gps, sample.weights, population.span, cells)
        batches = parallel_map(attempt, _batches(grid), n_jobs=self.n_jobs, label="Matching")
        trials = list(itertools.chain.from_iterable(batches))
        best = _best(trials)

        matches = best.matches
        weighting = population.weighting([WeightFactor(matches.uses.sum(axis=0))], _notes(matches, len(sample)))

        tuning = _tuning(trials, best, grid)
        chosen = tuning[tuning["chosen"]].iloc[0].astype(float).to_dict()
        setting = {name: chosen[name] for name in grid}
        return MatchedDoses(
            f"GPS matching ({self.method})",
            replace(weighting, levels=matches.levels, uses=matches.uses),
            method=GpsMatches(self.method, self.exact, len(trials), chosen),
            facts={**exact_facts(self.exact), "Settings tried": len(trials), **setting, "Levels": len(matches.levels)},
            tuning=tuning,
            best=best,
            gps=gps,
            cells=cells,
        )

    @property
    def tuning(self) -> pd.DataFrame:
        """A row for each setting tried.

        It has its `levels`, the share of units `unmatched` at levels that have candidates, the `imbalance` (mean
        absolute whitened correlation), the `ess`, and whether it was `chosen`.
        """
        return self._adjustment.tuning

    @working("Listing the pairs")
    def matches(self) -> pd.DataFrame:
        """Every pair: at each `level`, each `unit` with its `match` and the `share` of it, below 1 in a tie.

        `unit` and `match` are index labels, and `unit_row` and `match_row` positions in the data.
        """
        matched, sample = self._adjustment, self._weighting.sample
        check_pairs(matched.best.matches.pairs)
        level, unit, match, share = dose_pairs(
            sample.treatment, matched.gps, self._weighting.span, matched.best.setting, matched.cells
        )
        frame = pair_frame(sample, unit, match, share)
        frame.insert(0, "level", level)
        return frame

    def _check_cells(self, dose: FloatArray, cells: IntArray | None) -> None:
        if cells is not None and pd.Series(dose).groupby(cells).nunique().max() == 1:
            raise InputError(f"Exact matching needs a cell with two doses, and none has. {coarser_cells(self.exact)}")

    def _grid(self, width: float) -> dict[str, list[float]]:
        """The values to try of each option that the method uses."""
        check_option("method", self.method, _OWN_OPTION)
        defaults = {"dose_caliper": [width / (2 * count) for count in _LEVELS], **_GRIDS}
        used = ("dose_caliper", "gps_weight", _OWN_OPTION[self.method])

        grid = {}
        for name, default in defaults.items():
            given = getattr(self, name)
            automatic = isinstance(given, str)
            if automatic:
                check_option(name, given, ("auto",))
            if name in used:
                values = default if automatic else np.ravel(given).tolist() or [given]
                grid[name] = list(dict.fromkeys(_checked(name, value, width) for value in values))
            elif not automatic:
                method = next(method for method, option in _OWN_OPTION.items() if option == name)
                raise InputError(
                    f"method={self.method!r} does not use {name}. Leave it out, or pass method={method!r}."
                )
        return grid


@dataclass(frozen=True, eq=False, kw_only=True)
class MatchedDoses(Adjustment[DoseWeighting]):
    tuning: pd.DataFrame
    best: Trial
    gps: Gps
    cells: IntArray | None

    def why_unused(self) -> dict[str, BoolArray | bool]:
        return {"not used as a match": True}


def _width(population: DosePopulation) -> float:
    """The width that the levels share. A heap is a level of its own, so that is the span of the doses above it."""
    dose, (low, high) = population.sample.treatment, population.span
    above = above_heap(dose, population.fit.heap)
    return high - (low if above.all() else dose[above].min())


def _checked(name: str, value: Any, width: float) -> float:
    if name == "variance_caliper":
        return check_number(name, value, 0)
    if name != "dose_caliper":
        return check_number(name, value, 0, 1, closed=True)
    if not width / (2 * MAX_LEVELS) <= check_number(name, value, 0) <= width:
        raise InputError(
            f"dose_caliper must give from 1 to {MAX_LEVELS:,} levels, and {value:g} does not. "
            f"For these doses choose it from {width / (2 * MAX_LEVELS):.4g} to {width:.4g}."
        )
    return float(value)


def _batches(grid: dict[str, list[float]]) -> list[list[Setting]]:
    """Every setting of the grid. Those that differ only in λ share their sorting, so they make one batch."""
    batches: dict[tuple[float, ...], list[Setting]] = {}
    for values in itertools.product(*grid.values()):
        setting = Setting(**dict(zip(grid, values, strict=True)))
        key = setting.dose_caliper, setting.variance_weight, setting.variance_caliper
        batches.setdefault(key, []).append(setting)
    return list(batches.values())


def _try(
    x: Block,
    dose: FloatArray,
    gps: Gps,
    weights: FloatArray,
    span: tuple[float, float],
    cells: IntArray | None,
    settings: Sequence[Setting],
) -> list[Trial]:
    """Match under some settings, and measure each."""
    trials = []
    for setting, matches in zip(settings, match_doses(dose, gps, weights, span, settings, cells), strict=True):
        missed = matches.unmatched[matches.unmatched < len(dose)]
        if not missed.size:
            trials.append(Trial(setting, matches))
            continue
        uses = matches.uses.sum(axis=0)
        correlations = whitened_correlations(x, dose, uses)
        imbalance = np.abs(correlations).sum() / max(len(correlations), 1)
        trials.append(Trial(setting, matches, missed.mean() / len(dose), imbalance, effective_sample_size(uses)))
    return trials


def _best(trials: Sequence[Trial]) -> Trial:
    """The best balanced of the settings that leave few units unmatched, or failing that the fewest."""
    fewest = min(trial.unmatched for trial in trials)
    if fewest == 1:
        raise InputError("No unit has a match. Choose a smaller dose_caliper, or a larger variance_caliper.")
    allowed = [trial for trial in trials if trial.unmatched <= max(FEW_UNMATCHED, fewest)]
    # Rounding must not choose between settings that give the same matches.
    return min(allowed, key=lambda trial: np.round(trial.imbalance, 10))


def _tuning(trials: Sequence[Trial], best: Trial, grid: dict[str, list[float]]) -> pd.DataFrame:
    rows = [
        {
            **{name: getattr(trial.setting, name) for name in grid},
            "levels": len(trial.matches.levels),
            "unmatched": trial.unmatched,
            "imbalance": trial.imbalance,
            "ess": trial.ess,
            "chosen": trial is best,
        }
        for trial in trials
    ]
    return pd.DataFrame(rows)


def _notes(matches: DoseMatches, n: int) -> list[str]:
    notes = []
    empty = matches.unmatched == n
    if empty.any():
        notes.append(
            f"Left out {empty.sum()} of {counted(len(empty), 'level')}, at which no dose was within the caliper."
        )

    sought = f"of {n * np.sum(~empty):,} units at levels"
    alone = matches.alone[~empty].sum()
    if alone:
        notes.append(
            f"{alone:,} {sought} had no one in their exact cell with a dose near the level. "
            "The matches at those doses stand for the other cells alone."
        )
    missed = matches.unmatched[~empty].sum() - alone
    if missed:
        notes.append(f"{missed:,} {sought} found no match within variance_caliper.")
    return notes
