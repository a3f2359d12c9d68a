"""The part of an outcome that matching balances, and that is therefore not noise.

With no outcome model, the errors of a matched mean are those of the residuals from least squares on what was matched.
The estimate itself stays the plain matched mean.
"""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np

from gpsvar.data.outcome import Outcome
from gpsvar.estimators.augmented import Arms
from gpsvar.inference.influence import OnRows, WeightDerivatives, WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, group_totals, over, stored
from gpsvar.numerics.linalg import inverse
from gpsvar.outcome.model import Given, PerArm
from gpsvar.stages import ArmWeighting

LARGE_CELL = 10  # rows in each arm (test_errors_after_matching_in_small_cells_count_each_cells_one_treated_row)
# Among more continuous covariates, matches are too far apart to balance squares and products. Among fewer they do
# (test_errors_after_matching_on_covariates_leave_out_their_squares).
MOST_CURVED = 6


@dataclass(frozen=True, eq=False)
class CloserMatching(ArmWeighting):
    """Matches that agree in more than their scores."""

    cells: IntArray | None = None
    on_covariates: bool = False

    def explained(self, values: FloatArray, weights: FloatArray, logit: FloatArray) -> PerArm:
        """Least squares on what was matched, with a slope for each arm and an intercept for each cell.

        A large cell has an intercept for each arm. The residuals are scaled up for their leverage.
        """
        arms = self.arms
        cells = np.zeros_like(arms) if self.cells is None else self.cells
        counts = np.bincount(2 * cells + arms, weights > 0, 2 * cells.max() + 2).reshape(-1, 2)  # by cell and arm
        in_large_cell = (counts.min(axis=1) >= LARGE_CELL)[cells]
        terms = self._terms(logit)

        def intercepts(arm: IntArray) -> IntArray:
            """Which intercept each row has in an arm."""
            return 2 * cells + arm * in_large_cell

        def columns(arm: IntArray) -> FloatArray:
            return np.column_stack([arm * ~in_large_cell, terms * arm[:, None], terms * (1 - arm[:, None])])

        # The slopes, from the deviations within each intercept's group.
        groups = intercepts(arms)
        mass = np.bincount(groups, weights, counts.size)
        both = np.column_stack([columns(arms), values])
        means = over(group_totals(both * weights[:, None], groups, counts.size), mass[:, None])
        both -= means[groups]
        x, y = both[:, :-1], both[:, -1]
        x[:, np.abs(x).max(axis=0) < 1e-9] = 0  # constant within cells, but for rounding
        bread = inverse(x.T * weights @ x)
        coef = bread @ (weights * y @ x)

        levels = means[:, -1] - means[:, :-1] @ coef
        levels[mass == 0] = np.average(levels, weights=mass)  # a cell whose outcomes are all missing
        everyone_in = [np.full_like(arms, arm) for arm in (0, 1)]
        model = PerArm(self.sample, [Given(levels[intercepts(arm)] + columns(arm) @ coef) for arm in everyone_in])

        leverage = weights * np.sum(x @ bread * x, axis=1) + over(weights, mass[groups]) * self._spans_clusters(groups)
        model.leverage_correction = (values - model.fitted) * (1 / np.sqrt(1 - leverage.clip(max=0.9)) - 1)
        return model

    def _terms(self, logit: FloatArray) -> FloatArray:
        """The score; and after matching on the covariates, those too, with their products if they are few."""
        covariates = self.sample.covariates
        x = logit[:, None]
        if self.on_covariates:
            x = np.column_stack([logit, covariates.dense("Matching on the covariates")])
        x = over(x - x.mean(axis=0), np.maximum(x.std(axis=0), 1e-9 * np.abs(x).max(axis=0)))
        if not self.on_covariates or covariates.plain.sum() > MOST_CURVED:
            return x
        products = [a * b for a, b in combinations_with_replacement(x.T[1:][covariates.plain], 2)]
        return np.column_stack([x, *products])

    def _spans_clusters(self, groups: IntArray) -> BoolArray | bool:
        """Whether each row's group has several clusters. Within one, its intercept cancels from the cluster's sum."""
        clusters = self.sample.clusters
        if clusters is None:
            return True
        one = np.zeros(groups.max() + 1, dtype=clusters.dtype)
        one[groups] = clusters
        return np.bincount(groups, clusters != one[groups])[groups] > 0


@dataclass(frozen=True, eq=False)
class _Added(WeightFactor):
    """A factor of 1 that adds to the slopes."""

    slopes: FloatArray

    def backward(self, slopes: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        return WeightDerivatives(stored(slopes.by_weight) + self.slopes, slopes.by_target), []


def allowing_for_missing(design: ArmWeighting, outcome: Outcome, explained: FloatArray) -> ArmWeighting:
    """The design, with errors that allow for missing outcomes.

    Matching balances what it explains over all the rows. What differs among those with an outcome is noise again.
    """
    if outcome.observed.all():
        return design
    sample = design.sample
    matches, *later = design.factors

    def slopes(weights: FloatArray) -> FloatArray:
        return stored(Arms(weights * outcome.person_time, sample.treatment, list(sample.levels)).slopes(explained))

    whole, seen = slopes(matches.values), slopes(design.weights * outcome.observed)
    ones = np.ones(len(sample))
    return replace(design, factors=(matches, _Added(ones, -whole), *later, _Added(ones, seen)))
