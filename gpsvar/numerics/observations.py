"""What a regression is fitted to."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.families import LOGIT, Family


@dataclass(frozen=True, eq=False)
class Observations:
    """Every array has one entry for each row. A row of weight zero is not fitted."""

    y: FloatArray
    weights: FloatArray
    family: Family
    offset: FloatArray
    clusters: IntArray | None
    size: float  # what limits a model: the rows, or for a rare outcome the events

    def take(self, rows: IntArray, weights: FloatArray) -> Self:
        clusters = None if self.clusters is None else np.unique(self.clusters[rows], return_inverse=True)[1]
        return replace(self, y=self.y[rows], weights=weights, offset=self.offset[rows], clusters=clusters)

    def dispersion(self, scores: FloatArray, precision: FloatArray, parameters: float) -> float:
        """The variance of a typical score over its information: the residual variance, if Gaussian and unweighted."""
        rows = np.count_nonzero(self.weights)
        # A yes or no cannot vary less than its chance says. If it seemed to, ridges would fade until the fit separated.
        least = self.weights @ precision if self._binary else self._rounding
        return float(max(scores @ scores * rows / max(rows - parameters, 1), least) / precision.sum())

    @cached_property
    def _binary(self) -> bool:
        return self.family is LOGIT and not np.any(self.y * (1 - self.y))

    @cached_property
    def mean(self) -> float:
        return float(np.average(self.y, weights=self.weights))

    @cached_property
    def beyond_range(self) -> bool:
        """Whether some values pass the ends of the mean's range, as pseudo-outcomes do. Those separate easily."""
        return bool(self.y.min() < self.family.lowest or self.y.max() > self.family.highest)

    @cached_property
    def _rounding(self) -> float:
        """After an exact fit the scores are rounding error, in which no pattern must be found."""
        return float(self.weights**2 @ (1e-12 * (self.y - self.mean) ** 2 + 1e-22 * self.y**2) + 1e-100)
