"""How the rows were drawn, which turns an influence function φ into a covariance and degrees of freedom.

The sandwich is V = Σ φ·φ' over the independent units, where a cluster's φ is the sum of its rows'. In a small sample:

- each φ is enlarged by 1/√(1 − leverage), as in HC2 (MacKinnon and White 1985) and CR2 (Bell and McCaffrey 2002);
- df = 1/Σ s² − 1, where s is a unit's share of the sum of the squared loadings (see `Linearized`). This counts the
  units that in effect carry an estimate, and G equal ones have G − 1.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpsvar.data.sample import Sample
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import (
    NARROW,
    BoolArray,
    Computed,
    FloatArray,
    IntArray,
    RowBlocks,
    blocks,
    group_totals,
    over,
    stored,
)
from gpsvar.numerics.linalg import Square, gram, leverages, quadratic
from gpsvar.numerics.matrices import GroupTotals
from gpsvar.numerics.partly_sparse import Block

# A row that decides its own fit has a residual of zero, which no factor can restore.
MAX_LEVERAGE = 0.9


def inflation(leverage: FloatArray) -> FloatArray:
    """1 / (1 − h): how much larger a residual would be had its row been left out of the fit."""
    return 1 / (1 - np.clip(leverage, 0, MAX_LEVERAGE))


def sampling_of(sample: Sample) -> Sampling:
    if sample.clusters is None:
        return Independent(len(sample))
    strata = sample.survey_strata
    return Clustered(sample.clusters) if strata is None else Stratified(sample.clusters, strata)


class Sampling(ABC):
    """Independent units, each of one row or more. Matrices have a row for each row and a column for each estimate."""

    units: int
    df: float  # of the plain sandwich

    @abstractmethod
    def sandwich(self, values: FloatArray, influence: RowBlocks) -> Estimates:
        """The estimates with their plain robust covariance."""

    @abstractmethod
    def corrected(
        self, values: FloatArray, influence: RowBlocks, loadings: RowBlocks, left_out: BoolArray
    ) -> tuple[Estimates, FloatArray]:
        """The same for a small sample, and each estimate's sum of squared loadings.

        Estimates marked `left_out` have the jackknife's influence, which needs no more enlarging.
        """

    @abstractmethod
    def left_out(
        self, x: RowBlocks, inverse: Square, precision: FloatArray, scores: FloatArray, power: float = 0.5
    ) -> FloatArray:
        """A regression's scores, enlarged by what its fit took from them, given the inverse of its information.

        Each is divided by 1 − leverage to a power: ½ for HC2 and CR2, and 1 for the jackknife.
        """

    @abstractmethod
    def take(self, rows: IntArray) -> Sampling:
        """That of some of the rows."""

    @abstractmethod
    def products(self, influence: RowBlocks) -> Square:
        """The plain robust covariance of a mixed matrix, which is sparse."""

    def covariance(self, influence: RowBlocks) -> FloatArray:
        return self.sandwich(np.zeros(influence.shape[1]), influence).covariance


@dataclass(eq=False)
class Independent(Sampling):
    """Each row was drawn on its own."""

    units: int
    df = np.inf

    def take(self, rows: IntArray) -> Sampling:
        return Independent(len(rows))

    def sandwich(self, values: FloatArray, influence: RowBlocks) -> Estimates:
        covariance = np.sum([_square(influence[rows]) for rows in blocks(self.units)], axis=0)
        return Estimates(values, covariance, np.zeros((len(values), len(values))))

    def corrected(
        self, values: FloatArray, influence: RowBlocks, loadings: RowBlocks, left_out: BoolArray
    ) -> tuple[Estimates, FloatArray]:
        covariance, products = np.zeros((2, len(values), len(values)))
        squared_loadings = np.zeros(len(values))
        for rows in blocks(self.units):
            covariance += _square(influence[rows])
            squares = np.square(loadings[rows])
            squared_loadings += np.ones(len(squares)) @ squares
            products += _square(squares)
        return Estimates(values, covariance, _inverse_df(products, squared_loadings)), squared_loadings

    def left_out(
        self, x: RowBlocks, inverse: Square, precision: FloatArray, scores: FloatArray, power: float = 0.5
    ) -> FloatArray:
        return scores * inflation(leverages(x, inverse) * precision) ** power

    def products(self, influence: RowBlocks) -> Square:
        return gram(influence, np.ones(self.units))


class Clustered(Sampling):
    """Whole clusters were drawn."""

    def __init__(self, codes: IntArray) -> None:
        sizes = np.bincount(codes)  # a subgroup keeps the whole sample's codes, and may lack some
        self.codes = codes
        self.size = len(sizes)
        self.units = int(np.count_nonzero(sizes))
        self.df = self.units - 1

    def take(self, rows: IntArray) -> Sampling:
        return Clustered(self.codes[rows])

    def sandwich(self, values: FloatArray, influence: RowBlocks) -> Estimates:
        totals = self._deviations(*self._totals(influence))
        return Estimates(values, _square(totals), np.full((len(values), len(values)), 1 / self.df), totals)

    def corrected(
        self, values: FloatArray, influence: RowBlocks, loadings: RowBlocks, left_out: BoolArray
    ) -> tuple[Estimates, FloatArray]:
        squares = Computed(len(self.codes), len(values), lambda rows: np.square(loadings[rows]))
        totals, shares, cluster_squares = self._totals(influence, loadings, squares)

        # A cluster draws a mean toward itself by its share of it. For equal clusters this gives G/(G − 1).
        shares /= np.maximum(np.abs(shares).sum(axis=0), 1e-300)
        totals *= np.sqrt(inflation(shares * ~left_out))

        squared_loadings = cluster_squares.sum(axis=0)
        inverse_df = _inverse_df(_square(cluster_squares), squared_loadings)
        return Estimates(values, _square(totals), inverse_df, totals), squared_loadings

    def left_out(
        self, x: RowBlocks, inverse: Square, precision: FloatArray, scores: FloatArray, power: float = 0.5
    ) -> FloatArray:
        """A cluster's mean residual takes the leverage of its mean row, and the rest each row's own.

        For columns that are constant within clusters, or that vary freely, that needs no solve for each cluster.
        """
        own = np.empty(len(scores))

        def weighted(rows: slice) -> Block:
            block = x[rows]
            own[rows] = quadratic(block, inverse) * precision[rows]
            return block * precision[rows, None]

        (sums,) = self._totals(Computed(len(scores), x.shape[1], weighted))
        mass = np.maximum(np.bincount(self.codes, precision), 1e-300)
        shared = precision * (np.bincount(self.codes, scores) / mass)[self.codes]
        joint = inflation(leverages(sums, inverse) / mass) ** power
        return shared * joint[self.codes] + (scores - shared) * inflation(own) ** power

    def products(self, influence: RowBlocks) -> Square:
        return gram(self._totals(influence)[0], np.full(self.size, self.units / self.df))

    def _deviations(self, totals: FloatArray) -> FloatArray:
        """From the clusters' totals of influence to the matrix whose square is the covariance."""
        present = np.bincount(self.codes)[:, None] > 0
        return (totals - present * totals.sum(axis=0) / self.units) * np.sqrt(self.units / self.df)

    @cached_property
    def _blocks(self) -> list[tuple[IntArray, IntArray]]:
        """For each block of rows, the clusters that it has and each row's place among them."""
        return [np.unique(self.codes[rows], return_inverse=True) for rows in blocks(len(self.codes))]

    def _totals(self, *matrices: RowBlocks) -> list[Any]:
        n = len(self.codes)
        if matrices[0].shape[1] <= NARROW:
            return [group_totals(stored(x), self.codes, self.size) for x in matrices]
        totals = [GroupTotals(self.size) for _ in matrices]
        for rows, (present, codes) in zip(blocks(n), self._blocks, strict=True):
            for total, x in zip(totals, matrices, strict=True):
                total.add(x[rows], present, codes)
        return [total.matrix() for total in totals]


class Stratified(Clustered):
    """Clusters were drawn within strata, with replacement. The errors are those of R's survey (Lumley 2004).

    `strata` has the stratum of every cluster in the survey. Some of its rows are a domain: a cluster that has none
    of them still counts in the covariance, with a total of zero, but not in the degrees of freedom.
    """

    def __init__(self, codes: IntArray, strata: IntArray) -> None:
        super().__init__(codes)
        self.strata = strata
        self.df = max(self.units - int(np.count_nonzero(np.bincount(strata[codes]))), 1)

    def take(self, rows: IntArray) -> Sampling:
        return Stratified(self.codes[rows], self.strata)

    def corrected(
        self, values: FloatArray, influence: RowBlocks, loadings: RowBlocks, left_out: BoolArray
    ) -> tuple[Estimates, FloatArray]:
        """A survey keeps the plain errors."""
        return self.sandwich(values, influence), np.zeros(len(values))

    def _deviations(self, totals: FloatArray) -> FloatArray:
        totals = np.pad(totals, ((0, len(self.strata) - self.size), (0, 0)))
        counts = np.bincount(self.strata)
        sums = group_totals(totals, self.strata, len(counts))[self.strata]
        peers = counts[self.strata, None]
        return (totals - sums / peers) * np.sqrt(over(peers, peers - 1))

    def products(self, influence: RowBlocks) -> Square:
        (totals,) = self._totals(influence)
        strata = self.strata[: self.size]
        counts = np.bincount(self.strata)
        factors = over(1.0 * counts, counts - 1)
        sums = GroupTotals(len(counts))
        sums.add(totals, np.arange(len(counts)), strata)
        return gram(totals, factors[strata]) - gram(sums.matrix(), over(factors, counts))


def _square(block: FloatArray) -> FloatArray:
    return block.T @ block


def _inverse_df(products: FloatArray, totals: FloatArray) -> FloatArray:
    """From the units' squared loadings: G effective units have G − 1 degrees of freedom, and at least one."""
    of_shares = over(products, np.outer(totals, totals))
    inverse_units = np.diag(of_shares)
    scale = 1 / np.sqrt(np.maximum(1 - inverse_units, inverse_units))
    return of_shares * np.outer(scale, scale)
