"""Imbalance that correlations with a dose do not show: in the dose's spread, and near each dose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.notes import Note, Severity
from gpsvar.data.sample import Sample
from gpsvar.design.balance.measures import recorded_correlations, standardized
from gpsvar.estimators.dose_grid import central_doses
from gpsvar.estimators.dose_response import FOR_RESIDUALS, dose_bandwidth
from gpsvar.numerics.arrays import BoolArray, FloatArray, group_totals, over
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.kernels import Smoother
from gpsvar.numerics.matrices import is_sparse
from gpsvar.numerics.moments import mean_and_sd, two_valued
from gpsvar.numerics.partly_sparse import PartlySparse

CHANCE = 3  # standard errors by which a figure may be off by chance. Tested in tests/design/test_dose_targets.py
APART = 20  # bandwidths by which a heap is set apart, so that no kernel reaches across


@dataclass(frozen=True)
class HiddenImbalance:
    """An imbalance that the column `after` does not show."""

    excess: float  # its size, less what chance could explain
    words: str  # they follow "The design is"


def imbalance_notes(hidden: Sequence[HiddenImbalance], threshold: float, opening: str = "The design is") -> list[str]:
    """A note for each imbalance beyond the threshold."""
    return [
        Note(f"{opening} {each.words}", Severity.IMBALANCE, each.excess) for each in hidden if each.excess > threshold
    ]


class DoseBalance:
    """How the covariates relate to the dose under some weights. The sample's own weights are the population's."""

    def __init__(
        self, covariates: Matrix, sample: Sample, weights: FloatArray, span: tuple[float, float], heap: float | None
    ) -> None:
        self.covariates, self.sample = covariates, sample
        self.shares = weights / weights.sum()

        above = above_heap(sample.treatment, heap)
        rest = sample.take(above)
        bandwidth = FOR_RESIDUALS * dose_bandwidth(sample, above)  # that of the curve's correction
        self.doses = points = central_doses([rest], span)
        if heap is not None and weights @ ~above > 0:
            self.doses, points = np.append(heap, points), np.append(heap - APART * bandwidth, points)

        self.smoother = Smoother.of(sample.treatment - APART * bandwidth * ~above, self.shares)
        self.kernel = self.smoother.tables(points, bandwidth)[0]

    @cached_property
    def correlations(self) -> FloatArray:
        """Each covariate's correlation with the dose and with its squared deviation, as two rows."""
        return recorded_correlations(self.covariates, self.sample, self.shares)

    @property
    def along(self) -> FloatArray:
        """Doses by covariates: the standardized difference of the mean near that dose from the population's."""
        return self._along[:, : len(self.covariates.columns)]

    def hidden_imbalances(self) -> list[HiddenImbalance]:
        """The largest imbalance beyond chance of each kind, if there is any."""
        return [*self._worst_spread(), *self._worst_along()]

    def correlation_excess(self) -> float:
        """How far the largest correlation with the dose lies beyond chance."""
        return max((excess for _, excess in self._excesses(self.correlations[0], self.sample.treatment)), default=0)

    @cached_property
    def _squared(self) -> list[int]:
        """The covariates whose own spread is checked: a dose that follows x² is uncorrelated with x."""
        columns, binary = self.covariates.columns, two_valued(self.covariates.values)
        return [j for j, column in enumerate(columns) if column.plain and not binary[j]]

    @cached_property
    def _gaps(self) -> list[tuple[list[int], BoolArray]]:
        """Each set of covariates with the same gaps, with their squared deviations, and the rows that have them."""
        squares = {j: k for k, j in enumerate(self._squared, len(self.covariates.columns))}
        return [
            ([*columns, *(squares[j] for j in columns if j in squares)], present)
            for columns, present in self.covariates.recorded(self.sample.rows)
        ]

    @cached_property
    def _recorded(self) -> dict[int, BoolArray]:
        return {j: present for columns, present in self._gaps for j in columns}

    def _column(self, j: int) -> FloatArray:
        """A covariate, or after them all a squared deviation, standardized in the population."""
        k = len(self.covariates.columns)
        values = self.covariates.values[:, j] if j < k else self._column(self._squared[j - k]) ** 2
        return _standardized(values, self.sample.weights, self._recorded.get(j))

    @cached_property
    def _coverage(self) -> FloatArray:
        """Doses by columns: the share of the weight near that dose which has the column."""
        coverage = np.ones((len(self.doses), len(self.covariates.columns) + len(self._squared)))
        for columns, present in self._gaps:
            coverage[:, columns] = (self.smoother.totals(1.0 * present) @ self.kernel)[:, None]
        return coverage

    @cached_property
    def _along(self) -> FloatArray:
        count = len(self.covariates.columns) + len(self._squared)
        x, totals = self.covariates.values, np.zeros((len(self.doses), count))
        together = np.pad(is_sparse(x), (0, len(self._squared)))
        if isinstance(x, PartlySparse):
            totals[:, : x.shape[1]] = self._sparse_totals(x, np.ones(len(x), dtype=bool))
            for columns, present in self._gaps:
                own = [j for j in columns if together[j]]
                if len(own) > 1 and present.any():
                    totals[:, own] = self._sparse_totals(x[:, own], present)
                else:
                    together[own] = False
        for j in np.flatnonzero(~together).tolist():
            totals[:, j] = self.smoother.totals(self._column(j)) @ self.kernel
        return over(totals, self._coverage)

    def _sparse_totals(self, x: PartlySparse, present: BoolArray) -> FloatArray:
        """Doses by columns: the kernel's totals of each sparse one, standardized among the rows that are `present`."""
        mean, sd = mean_and_sd(x, self.sample.weights * present)
        binned = group_totals(x.sparse * (self.shares * present)[:, None], self.smoother.codes, len(self.kernel))
        mass = self.smoother.totals(1.0 * present) @ self.kernel
        return over(self.kernel.T @ binned - np.outer(mass, mean - x.base), sd)

    @property
    def _most_errors(self) -> int:
        """Each takes a pass over the rows, so they are found only where they could matter, the likeliest first."""
        return max(50, 5 * 10**7 // len(self.shares))

    def _worst_along(self) -> Iterator[HiddenImbalance]:
        along, names = self._along, self.covariates.names
        # An excess is at most what is left after the error of independent rows, which is cheap to find.
        bounds = np.abs(along) - CHANCE * np.sqrt(self.smoother.totals(self.shares) @ self.kernel**2)[:, None]

        worst = 0.0, 0, 0  # its excess, dose and column
        for _ in range(self._most_errors):
            if not bounds.max(initial=0) > worst[0]:
                break
            dose, column = map(int, np.unravel_index(bounds.argmax(), bounds.shape))
            local = self.shares * self.kernel[self.smoother.codes, dose]
            error = self._error(local * self._column(column)) / self._coverage[dose, column]
            excess = min(bounds[dose, column], abs(along[dose, column]) - CHANCE * error)
            worst = max(worst, (excess, dose, column))
            bounds[dose, column] = 0

        excess, dose, j = worst
        if excess > 0:
            name = names[j] if j < len(names) else f"the squared deviation of {names[self._squared[j - len(names)]]}"
            size = abs(along[dose, j])
            yield HiddenImbalance(
                excess,
                f"not balanced along the dose: near {self.doses[dose]:.4g}, {name} is {size:.2f} standard deviations "
                "from its mean. Only an outcome model can correct that.",
            )

    def _worst_spread(self) -> Iterator[HiddenImbalance]:
        spread = self.correlations[1]
        squares = _standardized(self.sample.treatment, self.shares) ** 2
        j, excess = max(self._excesses(spread, squares), key=lambda pair: pair[1], default=(0, 0))
        if excess > 0:
            yield HiddenImbalance(
                excess,
                f"not balanced in the dose's spread: {self.covariates.names[j]} has a correlation of {spread[j]:.2f} "
                'with its squared deviation. Try another variance=, or for a skewed dose transform="log".',
            )

    def _excesses(self, correlations: FloatArray, values: FloatArray) -> Iterator[tuple[int, float]]:
        """The covariates whose correlation with some values may be beyond chance, and by how much it is."""
        bounds = np.abs(correlations) - CHANCE * np.sqrt(self.shares @ self.shares)
        v = _standardized(values, self.shares)
        for j in np.argsort(-bounds)[: min(np.sum(bounds > 0), self._most_errors)].tolist():
            present = self._recorded.get(j)
            u = _standardized(self.covariates.values[:, j], self.shares, present)
            error = self._error(self.shares * u * v) / (1 if present is None else self.shares @ present)
            yield j, min(bounds[j], abs(correlations[j]) - CHANCE * error)

    def _error(self, terms: FloatArray) -> float:
        """The standard error of a sum, from terms that would have a mean of zero under balance."""
        clusters = self.sample.clusters
        return float(np.linalg.norm(terms if clusters is None else np.bincount(clusters, terms)))


def _standardized(x: FloatArray, weights: FloatArray, present: BoolArray | None = None) -> FloatArray:
    """Given the rows that are `present`, standardized among them, and zero in the others."""
    if present is not None:
        return present * _standardized(x, weights * present) if weights @ present else np.zeros(len(x))
    return standardized(x, weights)
