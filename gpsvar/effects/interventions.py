"""Interventions: the treatments under which the mean outcome is wanted."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpsvar.data.records import Outcome
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks, blocks, computed
from gpsvar.numerics.families import LOGIT, Family
from gpsvar.numerics.linalg import cross


def with_half_event(means: FloatArray, event: FloatArray, family: Family) -> FloatArray:
    """Haldane's correction of risks or rates, to which one event adds so much. A risk gets half a non-event too."""
    return (means.clip(family.lowest, family.highest) + event / 2) / (1 + event * (family is LOGIT))


class Interventions(ABC):
    """A list of interventions. A subclass says what each does to a row, and which rows show what then happens."""

    def __init__(self, weights: FloatArray, count: int) -> None:
        """`weights` are the estimator's."""
        self.row_weights, self.shape = weights, (len(weights), count)

    @abstractmethod
    def treatments(self, rows: slice) -> FloatArray:
        """Some rows' treatment under each intervention, in columns. One row may stand for them all."""

    @abstractmethod
    def relevance(self, rows: slice) -> FloatArray:
        """What multiplies some rows' weights in each intervention's correction, on any scale."""

    @cached_property
    def weights(self) -> RowBlocks:
        """Each row's weight in each correction. A column sums to 1."""
        total = sum(self.row_weights[rows] @ self.relevance(rows) for rows in blocks(self.shape[0]))
        return computed(*self.shape, lambda rows: self.relevance(rows) * self.row_weights[rows, None] / total)

    def mean(self, values: FloatArray) -> FloatArray:
        """Of one value a row, under each correction's weights."""
        return cross(self.weights, values)

    def deviations(self, values: FloatArray) -> RowBlocks:
        """The values less that mean."""
        mean = self.mean(values)
        return Computed(*self.shape, lambda rows: (values[rows] - mean[:, None]).T)

    def slopes(self, values: FloatArray) -> RowBlocks:
        """The derivatives of that mean in the log of each row's weight."""
        deviations = self.deviations(values)
        return Computed(*self.shape, lambda rows: self.weights[rows] * deviations[rows])

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """Means of an outcome or of its fit, moved so as to have a link."""
        return outcome.family.inside(means)


class Arms(Interventions):
    """Everyone gets one arm."""

    def __init__(self, weights: FloatArray, observed: FloatArray, arms: Sequence[int]) -> None:
        super().__init__(weights, len(arms))
        self.observed, self.arms = observed, np.array([arms], dtype=float)

    def treatments(self, rows: slice) -> FloatArray:
        return self.arms

    def relevance(self, rows: slice) -> FloatArray:
        return (self.observed[rows] == self.arms.T).T
