"""Matching on the generalized propensity score, with a grid search for its settings."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_number, check_option, counted
from gpsvar.data.rows import Loss
from gpsvar.description.design import GpsMatches
from gpsvar.design.balance.measures import whitened_correlations
from gpsvar.design.dose_weighting import chance_within
from gpsvar.design.doses import DoseDesign
from gpsvar.design.entropy_balancing import origin_free
from gpsvar.design.matching.exact import coarser_cells, exact_facts, read_cells
from gpsvar.design.matching.nearest_gps import DoseMatches, Gps, Setting, count_dose_pairs, dose_pairs, match_doses_grid
from gpsvar.design.matching.pairs import check_pairs, pair_frame
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.error_shapes import NORMAL
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.parallel import parallel_map
from gpsvar.numerics.partly_sparse import Block
from gpsvar.numerics.progress import working
from gpsvar.stages import DoseWeighting

type Choice = float | Sequence[float] | str

MAX_LEVELS = 1000
FEW_UNMATCHED = 0.1

_OWN_OPTION = {"standard": None, "variance_metric": "variance_weight", "variance_caliper": "variance_caliper"}
_LEVELS = (20, 40, 80)
# With λ below 1, matches pile onto the few rows nearest each level, and the curve is worse (docs/papers.md).
_GRIDS = {"gps_weight": (1.0,), "variance_weight": (0.05, 0.2, 0.5), "variance_caliper": (0.1, 0.3, 0.6)}


@dataclass(eq=False, repr=False, kw_only=True)
class DoseMatching(DoseDesign):
    """Matches for a dose, from a GPS model's ``match``.

    Attributes
    ----------
    tuning : DataFrame
        A row for each setting tried: its `levels`, the share of units `unmatched` at levels that have
        candidates, the `imbalance` (mean absolute whitened correlation), the `ess`, and whether it was `chosen`.
    """

    method: str
    dose_caliper: Choice
    gps_weight: Choice
    variance_weight: Choice
    variance_caliper: Choice
    exact: list[Hashable]
    n_jobs: int | None

    def _build(self) -> DoseWeighting:
        eligible, keep, span, trimmed = self._trim()
        fit = eligible.take(keep)
        sample, above = fit.sample, above_heap(fit.sample.treatment, fit.heap)
        # A heap is a level of its own, so the others share the span of the doses above it.
        grid = self._grid(span[1] - (span[0] if above.all() else sample.treatment[above].min()))
        self._gps = Gps.of(fit, 1.0 if keep.all() else np.maximum(chance_within(eligible, keep, NORMAL), 1e-200))
        self._cells = read_cells(sample, self.exact)
        self._check_cells(sample.treatment)
        settings = [Setting(**dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())]
        # Settings with one δ and one α or γ share their sorting, so they make one task.
        tasks: dict[tuple[float, ...], list[Setting]] = {}
        for setting in settings:
            tasks.setdefault((setting.dose_caliper, setting.variance_weight, setting.variance_caliper), []).append(
                setting
            )
        search = partial(_search, origin_free(sample), sample.treatment, self._gps, sample.weights, span, self._cells)
        results = list(
            itertools.chain(*parallel_map(search, list(tasks.values()), n_jobs=self.n_jobs, label="Matching"))
        )
        tuning = pd.DataFrame([row for row, _ in results])
        best = _best(tuning)
        self.tuning = tuning.drop(columns=[name for name in _GRIDS if name not in grid]).assign(
            chosen=tuning.index == best
        )
        self._setting, matches = list(itertools.chain(*tasks.values()))[best], results[best][1]
        notes = (*_unmatched_notes(matches, len(sample)), *trimmed)
        factors = (WeightFactor(matches.uses.sum(axis=0)),)
        return DoseWeighting(sample, factors, sample.weights, notes, fit, span, matches.levels, matches.uses)

    def _unused(self) -> list[Loss]:
        return [self._weightless("not used as a match")]

    def _check_cells(self, dose: FloatArray) -> None:
        if self._cells is not None and pd.Series(dose).groupby(self._cells).nunique().max() == 1:
            raise InputError(f"Exact matching needs a cell with two doses, and none has. {coarser_cells(self.exact)}")

    def _grid(self, width: float) -> dict[str, list[float]]:
        """The values to try of each option that the method uses."""
        check_option("method", self.method, _OWN_OPTION)
        grid = {}
        for name, default in {"dose_caliper": [width / (2 * count) for count in _LEVELS], **_GRIDS}.items():
            given = getattr(self, name)
            if isinstance(given, str):
                check_option(name, given, ("auto",))
            if name in ("dose_caliper", "gps_weight", _OWN_OPTION[self.method]):
                values = default if isinstance(given, str) else np.ravel(given).tolist() or [given]
                grid[name] = list(dict.fromkeys(_checked(name, value, width) for value in values))
            elif not isinstance(given, str):
                method = next(method for method, option in _OWN_OPTION.items() if option == name)
                raise InputError(
                    f"method={self.method!r} does not use {name}. Leave it out, or pass method={method!r}."
                )
        return grid

    @working("Listing the pairs")
    def matches(self) -> pd.DataFrame:
        """Every pair: at each `level`, each `unit` with its `match` and the `share` of it, below 1 in a tie.

        `unit` and `match` are index labels, and `unit_row` and `match_row` positions in the data.
        """
        design = self._weighting
        problem = design.sample.treatment, self._gps, design.span, self._setting, self._cells
        check_pairs(count_dose_pairs(*problem))
        level, unit, match, share = dose_pairs(*problem)
        frame = pair_frame(design.sample, unit, match, share)
        frame.insert(0, "level", level)
        return frame

    @property
    def _name(self) -> str:
        return f"GPS matching ({self.method})"

    def _describe_method(self, used: DoseWeighting) -> GpsMatches:
        chosen = self.tuning[self.tuning["chosen"]].iloc[0].astype(float).to_dict()
        return GpsMatches(self.method, self.exact, len(self.tuning), chosen)

    def _facts(self) -> dict[str, Any]:
        chosen = {name: float(value) for name, value in asdict(self._setting).items() if name in self.tuning}
        levels = self._weighting.uses.shape[0]
        return {**exact_facts(self.exact), "Settings tried": len(self.tuning), **chosen, "Levels": levels}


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


def _search(
    x: Block,
    dose: FloatArray,
    gps: Gps,
    weights: FloatArray,
    span: tuple[float, float],
    cells: IntArray | None,
    settings: Sequence[Setting],
) -> list[tuple[dict[str, float], DoseMatches]]:
    """Match under some settings, and measure each."""
    results = []
    for setting, matches in zip(settings, match_doses_grid(dose, gps, weights, span, settings, cells), strict=True):
        counts, missed = matches.uses.sum(axis=0), matches.unmatched[matches.unmatched < len(dose)]
        row = {**asdict(setting), "levels": len(matches.levels), "unmatched": 1.0, "imbalance": np.inf, "ess": 0.0}
        if missed.size:
            whitened = whitened_correlations(x, dose, counts)
            row["unmatched"], row["ess"] = missed.mean() / len(dose), effective_sample_size(counts)
            row["imbalance"] = np.abs(whitened).sum() / max(len(whitened), 1)
        results.append((row, matches))
    return results


def _best(tuning: pd.DataFrame) -> int:
    """The best balanced of the settings that leave few units unmatched, or failing that the fewest."""
    unmatched = tuning["unmatched"].to_numpy()
    if unmatched.min() == 1:
        raise InputError("No unit has a match. Choose a smaller dose_caliper, or a larger variance_caliper.")
    # Rounding must not choose between settings that give the same matches.
    imbalance = tuning["imbalance"].to_numpy().round(10)
    return int(np.argmin(np.where(unmatched <= max(FEW_UNMATCHED, unmatched.min()), imbalance, np.inf)))


def _unmatched_notes(matches: DoseMatches, n: int) -> list[str]:
    empty, notes = matches.unmatched == n, []
    if empty.any():
        notes.append(
            f"Left out {empty.sum()} of {counted(len(empty), 'level')}, at which no dose was within the caliper."
        )
    sought = f"of {n * np.sum(~empty):,} units at levels"
    if alone := matches.alone[~empty].sum():
        notes.append(
            f"{alone:,} {sought} had no one in their exact cell with a dose near the level. "
            "The matches at those doses stand for the other cells alone."
        )
    if missed := matches.unmatched[~empty].sum() - alone:
        notes.append(f"{missed:,} {sought} found no match within variance_caliper.")
    return notes
