"""Estimates with their covariance, from one influence value a row."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gpsvar.numerics.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Estimates:
    """Several estimates that are jointly normal, or t."""

    values: FloatArray
    covariance: FloatArray
    df: FloatArray  # degrees of freedom of each; infinite for normal quantiles
    # Influence summed within each cluster code and scaled so that A'B is the covariance between two sets of
    # estimates, such as two subgroups'. None without clusters.
    totals: FloatArray | None = None


def cluster_totals(influence: FloatArray, clusters: IntArray, size: int) -> FloatArray:
    """The sum of the rows in each of `size` clusters."""
    n = len(clusters)
    return sparse.csc_array((np.ones(n), clusters, np.arange(n + 1)), shape=(size, n)) @ influence


def add_by_cluster(totals: FloatArray, block: FloatArray, clusters: IntArray) -> None:
    """Add each row of a block to its cluster's total, touching only the clusters that the block has."""
    present, codes = np.unique(clusters, return_inverse=True)
    totals[present] += cluster_totals(block, codes, len(present))


def from_influence(
    values: FloatArray, influence: Iterable[tuple[slice, FloatArray]], clusters: IntArray | None
) -> Estimates:
    """Reduce blocks of influence values, each a slice of rows by the estimates, to their covariance.

    With G clusters the values are summed within them, with the factor G/(G−1) and G − 1 degrees of freedom.
    """
    m = len(values)
    if clusters is None:
        covariance = sum((block.T @ block for _, block in influence), np.zeros((m, m)))
        return Estimates(values, covariance, np.full(m, np.inf))
    sizes = np.bincount(clusters)
    totals = np.zeros((len(sizes), m))
    for rows, block in influence:
        add_by_cluster(totals, block, clusters[rows])
    count = np.count_nonzero(sizes)
    totals *= np.sqrt(count / (count - 1))
    return Estimates(values, totals.T @ totals, np.full(m, count - 1.0), totals)
