"""Estimated means with each row's influence on them, before the sampling turns that into a covariance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from gpsvar.data.outcome import Outcome
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.sampling import Sampling, inflation
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, RowBlocks, blocks, computed, over
from gpsvar.numerics.progress import working

PRIOR_EVENTS = 5


@dataclass(frozen=True, eq=False)
class Linearized:
    """Each matrix has a row for each row of the data, and a column for each mean."""

    values: FloatArray
    influence: RowBlocks
    loadings: RowBlocks  # how far a mean moves when one outcome moves by its standard deviation, up to a factor
    dispersion: FloatArray  # the square of each mean's factor; zero if nothing but the sandwich tells of its variance
    bias: FloatArray  # the expected outer product of the errors that shrinkage leaves
    left_out: BoolArray  # for each mean, whether its influence is the jackknife's already
    kurtosis: FloatArray | float = 0  # for each mean, the excess in the outcomes behind it, if their tails are long
    uneven: bool = False  # whether effects that vary between rows may give the influence itself long tails
    skew: FloatArray | float = 0  # as in `Estimates`

    def over(self, other: Linearized) -> Linearized:
        """Each mean divided by the other's, whose own noise is taken to be the lesser."""
        ratios, scale, (n, m) = self.values / other.values, 1 / other.values, self.influence.shape
        influence = Computed(n, m, lambda rows: (self.influence[rows] - ratios * other.influence[rows]) * scale)
        bias = (self.bias + other.bias * np.outer(ratios, ratios)) * np.outer(scale, scale)
        return Linearized(ratios, influence, self.loadings, self.dispersion * scale**2, bias, self.left_out)

    @working("Standard errors")
    def estimates(self, sampling: Sampling, outcome: Outcome) -> Estimates:
        if not outcome.small_sample:
            return sampling.sandwich(self.values, self.influence).plus(self.bias)
        estimates, squares = sampling.corrected(self.values, self.influence, self.loadings, self.left_out)
        # A sandwich often falls short when none of the rows that weigh most had an event, or one of the rare large
        # outcomes. It is then drawn up toward the variance that all the rows suggest, as in Smyth's (2004) moderated t.
        expected, variance = self.dispersion * squares, np.diag(estimates.covariance)
        estimates = replace(estimates, expected=self._expected(squares, variance), skew=self.skew)
        empty = variance <= 1e-12 * expected  # with no events at all there is no shape to scale
        if (short := (expected > variance) & ~empty).any():
            events, factor = self._events(estimates, expected, outcome, short), np.ones(len(short))
            factor[short] = np.sqrt(1 + (expected[short] / variance[short] - 1) / (1 + events / PRIOR_EVENTS))
            estimates = replace(estimates, covariance=estimates.covariance * np.outer(factor, factor))
        if self.uneven:
            estimates = self._carried_by_few(estimates)
        return estimates.plus(self.bias + np.diag(expected * empty))

    def enlarged(self) -> Linearized:
        """For weighted means of independent rows, where each draws its mean toward itself by its share (HC2)."""
        n, m = self.influence.shape
        total = np.sum([np.abs(self.loadings[rows]).sum(axis=0) for rows in blocks(n)], axis=0)

        def block(rows: slice) -> FloatArray:
            return self.influence[rows] * np.sqrt(inflation(over(self.loadings[rows], total)))

        return replace(self, influence=computed(n, m, block))

    def _expected(self, squares: FloatArray, variance: FloatArray) -> FloatArray | None:
        """The variances under the loadings alone. Means that have no dispersion of their own share one."""
        if not squares.any():
            return None
        free = self.dispersion == 0
        return squares * np.where(free, variance[free].sum() / (squares[free].sum() or 1), self.dispersion)

    def _carried_by_few(self, estimates: Estimates) -> Estimates:
        """With degrees of freedom that count the units which carry the variance, where those are fewer than expected.

        Under normal errors, the squares of their shares add up to three times the concentration of the loadings.
        """
        units = self.influence if estimates.totals is None else estimates.totals
        squares = (np.square(units[rows]) for rows in blocks(units.shape[0]))
        powers = np.sum([(block.sum(axis=0), np.einsum("ij,ij->j", block, block)) for block in squares], axis=0)
        expected = np.diag(estimates.concentration)
        found = np.maximum(over(powers[1], powers[0] ** 2) - 2 * expected, expected)
        factor = np.sqrt(over(found, expected))
        return replace(estimates, concentration=estimates.concentration * np.outer(factor, factor))

    def _events(self, estimates: Estimates, expected: FloatArray, outcome: Outcome, chosen: BoolArray) -> FloatArray:
        """The events behind some of the means; or under long tails, the count of events that has the same kurtosis."""
        if np.any(self.kurtosis):
            return (estimates.df / np.maximum(self.kurtosis, 1e-9))[chosen]
        return np.minimum(self.values, outcome.family.highest - self.values)[chosen] ** 2 / expected[chosen]


def side_by_side(parts: Sequence[Linearized]) -> Linearized:
    """Several sets of means from the same rows, as one."""
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts])
    shape = parts[0].influence.shape[0], len(values)
    return Linearized(
        values,
        Computed(*shape, lambda rows: np.hstack([part.influence[rows] for part in parts])),
        Computed(*shape, lambda rows: np.hstack([part.loadings[rows] for part in parts])),
        np.concatenate([part.dispersion for part in parts]),
        linalg.block_diag(*(part.bias for part in parts)),
        np.concatenate([part.left_out for part in parts]),
        np.concatenate([np.broadcast_to(part.kurtosis, len(part.values)) for part in parts]),
    )
