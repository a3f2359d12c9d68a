"""Estimates with their covariance, and the degrees of freedom of any combination of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from gpsvar.numerics.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Estimates:
    """Several estimates that are jointly normal, or t."""

    values: FloatArray
    covariance: FloatArray
    # Σ sₖ·sₗ over the rows or clusters, where sₖ is one's share of the variance of estimate k, scaled so that the
    # diagonal has 1/df. It is zero for normal quantiles.
    concentration: FloatArray
    # Influence summed within each cluster code and scaled so that A'B is the covariance between two sets of
    # estimates, such as two subgroups'. None without clusters.
    totals: FloatArray | None = None

    @property
    def std_err(self) -> FloatArray:
        return np.sqrt(np.diag(self.covariance).clip(0))

    @property
    @np.errstate(divide="ignore")
    def df(self) -> FloatArray:
        """Satterthwaite's degrees of freedom."""
        return 1 / np.diag(self.concentration)

    def take(self, positions: IntArray) -> Estimates:
        block = np.ix_(positions, positions)
        totals = None if self.totals is None else self.totals[:, positions]
        return Estimates(self.values[positions], self.covariance[block], self.concentration[block], totals)

    def transformed(self, values: FloatArray, jacobian: FloatArray) -> Estimates:
        """Functions of these estimates, by the delta method."""
        shares = jacobian**2 * np.diag(self.covariance)
        total = shares.sum(axis=1, keepdims=True)
        # A function of no variance, such as a dose against itself, must not be taken for the best known.
        shares = np.divide(shares, total, out=np.full(shares.shape, 1 / shares.shape[1]), where=total > 0)
        covariance, concentration = jacobian @ self.covariance @ jacobian.T, shares @ self.concentration @ shares.T
        return Estimates(values, covariance, concentration, None if self.totals is None else self.totals @ jacobian.T)

    def plus(self, covariance: FloatArray) -> Estimates:
        """With a further covariance that is known, and so adds degrees of freedom."""
        total = self.covariance + covariance
        part = np.divide(np.diag(self.covariance), np.diag(total), out=np.ones(len(total)), where=np.diag(total) > 0)
        return replace(self, covariance=total, concentration=self.concentration * np.outer(part, part))


def stack(parts: Sequence[Estimates]) -> Estimates:
    """Estimates from separate rows, which covary only through shared clusters."""
    covariance = linalg.block_diag(*(part.covariance for part in parts))
    concentration = linalg.block_diag(*(part.concentration for part in parts))
    if totals := [part.totals for part in parts if part.totals is not None]:
        size = max(map(len, totals))
        padded = np.hstack([np.pad(t, ((0, size - len(t)), (0, 0))) for t in totals])
        between = 1 - linalg.block_diag(*(np.ones_like(part.covariance) for part in parts))
        covariance += padded.T @ padded * between
        root = np.sqrt(np.diag(concentration))  # as if the same clusters weighed most in each
        concentration += np.outer(root, root) * between
    return Estimates(np.concatenate([part.values for part in parts]), covariance, concentration)
