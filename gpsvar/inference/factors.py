"""Weight factors. A design's weights are their product, and each carries its own fitting into the errors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpsvar.inference.chain import Chain, OnRows
from gpsvar.numerics.arrays import Computed, FloatArray, IntArray, RowBlocks, computed
from gpsvar.numerics.linalg import Square, combine, cross


def most_weight(n: int, *, bounded: bool) -> float:
    """The most rows that one of n may stand for: if `bounded`, by Gruber and others' (2022) rule, and else all."""
    return max(np.sqrt(n) * np.log(n) / 5, 5) if bounded else n


class Slopes(NamedTuple):
    """The derivatives of the estimates in the log of each row's weight, and of its weight in the target."""

    by_weight: RowBlocks
    by_target: RowBlocks | None  # None if they do not depend on the target


@dataclass(frozen=True, eq=False)
class WeightFactor:
    """A number for each row. This one is held fixed: a fitted factor overrides `backward`."""

    values: FloatArray

    def backward(self, slopes: Slopes) -> tuple[Slopes, list[OnRows]]:
        """The slopes in the weights as they were before this factor, and the influence through its fit."""
        return slopes, []


@dataclass(frozen=True, eq=False)
class ScoreFactor(WeightFactor):
    """Weights that are a function of each row's propensity score."""

    chain: Chain
    rows: IntArray  # positions in the frame
    weight_slope: FloatArray  # the derivative of the log of each weight in each later arm's log odds
    target_slope: FloatArray | None = None  # the same for the target, if that depends on the score

    def backward(self, slopes: Slopes) -> tuple[Slopes, list[OnRows]]:
        def by_logit(rows: slice) -> FloatArray:
            block = slopes.by_weight[rows].T * self.weight_slope[rows].T[:, None]
            if self.target_slope is not None and slopes.by_target is not None:
                block += slopes.by_target[rows].T * self.target_slope[rows].T[:, None]
            return block.reshape(-1, block.shape[2]).T

        n, m = slopes.by_weight.shape
        return slopes, self.chain.backward(OnRows(self.rows, Computed(n, m * self.weight_slope.shape[1], by_logit)))


@dataclass(frozen=True, eq=False)
class EntropyBalancing(WeightFactor):
    """Entropy rebalancing of one arm's weights to the target's covariate means."""

    x: RowBlocks  # the covariates
    means: FloatArray  # theirs in the target
    inverse: Square  # of the tilt's information
    shares: FloatArray  # the tilted weights, summing to 1, and zero in the other arms
    target_shares: FloatArray

    def backward(self, slopes: Slopes) -> tuple[Slopes, list[OnRows]]:
        n, m = slopes.by_weight.shape
        own = Computed(n, m, lambda rows: slopes.by_weight[rows] * (self.shares[rows, None] > 0))
        gradient = cross(self.x, own) - np.outer(self.means, cross(own, np.ones(n)))
        direction = (self.inverse @ np.vstack([gradient, np.zeros(m)]))[:-1]
        moved = computed(n, m, lambda rows: combine(self.x[rows], direction) - self.means @ direction)
        mean = cross(moved, self.shares)

        def by_target(rows: slice) -> FloatArray:
            block = self.target_shares[rows, None] * moved[rows]
            return block if slopes.by_target is None else block + slopes.by_target[rows]

        by_weight = computed(n, m, lambda rows: slopes.by_weight[rows] - self.shares[rows, None] * (moved[rows] - mean))
        return Slopes(by_weight, computed(n, m, by_target)), []
