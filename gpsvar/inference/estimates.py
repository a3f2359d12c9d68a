"""Estimates with their covariance, and the degrees of freedom of any combination of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from gpsvar.numerics.arrays import FloatArray, IntArray, over


@dataclass(frozen=True, eq=False)
class Estimates:
    """Several estimates that are jointly normal, or t."""

    values: FloatArray
    covariance: FloatArray
    # Σ sₖ·sₗ over the rows or clusters, where sₖ is one's share of the variance of estimate k, scaled so that the
    # diagonal has 1/df. It is zero for normal quantiles.
    inverse_df: FloatArray
    # Influence summed within each cluster code and scaled so that A'B is the covariance between two sets of
    # estimates, such as two subgroups'. None without clusters.
    totals: FloatArray | None = None
    # The variances that the design leads one to expect, whatever the residuals. None if it has no say.
    expected: FloatArray | None = None
    # How fast each variance grows with the estimate's true value, as a count's does. Functions of them have none.
    skew: FloatArray | float = 0

    @property
    def std_err(self) -> FloatArray:
        return np.sqrt(np.diag(self.covariance).clip(0))

    @property
    @np.errstate(divide="ignore")
    def df(self) -> FloatArray:
        """Satterthwaite's degrees of freedom."""
        return 1 / np.diag(self.inverse_df)

    @property
    def expected_variance(self) -> FloatArray:
        return np.diag(self.covariance) if self.expected is None else self.expected

    def take(self, positions: IntArray) -> Estimates:
        block, expected = np.ix_(positions, positions), self.expected_variance[positions]
        totals = None if self.totals is None else self.totals[:, positions]
        values, skew = self.values[positions], (self.skew + np.zeros(len(self.values)))[positions]
        return Estimates(values, self.covariance[block], self.inverse_df[block], totals, expected, skew)

    def combined(self, matrix: FloatArray) -> Estimates:
        """Linear combinations of these estimates, one for each row of the matrix."""
        return self.transformed(matrix @ self.values, matrix)

    def transformed(self, values: FloatArray, jacobian: FloatArray) -> Estimates:
        """Functions of these estimates, by the delta method.

        Their degrees of freedom follow the expected variances (Bell and McCaffrey 2002). Welch's follow the estimated
        ones, and are most when the error is too small by luck. They serve only where they are fewer, as when a small
        arm is also the noisier.
        """
        expected = jacobian**2 * self.expected_variance
        design, welch = map(self._concentration_of, (expected, jacobian**2 * np.diag(self.covariance)))
        factor = np.sqrt(over(np.diag(welch), np.diag(design))).clip(1)
        covariance, concentration = jacobian @ self.covariance @ jacobian.T, design * np.outer(factor, factor)
        totals = None if self.totals is None else self.totals @ jacobian.T
        return Estimates(values, covariance, concentration, totals, expected.sum(axis=1))

    def _concentration_of(self, variances: FloatArray) -> FloatArray:
        """Of functions that have a row each, with the variance that each of these estimates gives them."""
        total = variances.sum(axis=1, keepdims=True)
        # A function of no variance, such as a dose against itself, must not be taken for the best known.
        shares = np.divide(variances, total, out=np.full(variances.shape, 1 / variances.shape[1]), where=total > 0)
        return shares @ self.inverse_df @ shares.T

    def joint_df(self, matrix: FloatArray) -> float:
        """The degrees of freedom of the Wishart matrix that varies as much as some combinations' covariance.

        This is Pustejovsky and Tipton's (2018) rule. For one combination it is that of `transformed`.
        """
        count, spreads = len(matrix), []
        for variance in (self.expected_variance, np.diag(self.covariance)):
            scaled = matrix * np.sqrt(variance.clip(0))
            shares = np.linalg.pinv(scaled) @ scaled
            spreads.append(np.sum(self.inverse_df * (np.outer(np.diag(shares), np.diag(shares)) + shares**2)))
        return count * (count + 1) / max(spreads) if max(spreads) > 0 else np.inf

    def plus(self, covariance: FloatArray) -> Estimates:
        """With a further covariance that is known, and so adds degrees of freedom."""
        total = self.covariance + covariance
        part = np.divide(np.diag(self.covariance), np.diag(total), out=np.ones(len(total)), where=np.diag(total) > 0)
        return replace(self, covariance=total, inverse_df=self.inverse_df * np.outer(part, part))


def stack(parts: Sequence[Estimates]) -> Estimates:
    """Estimates from separate rows, which covary only through shared clusters."""
    covariance = linalg.block_diag(*(part.covariance for part in parts))
    concentration = linalg.block_diag(*(part.inverse_df for part in parts))
    if totals := [part.totals for part in parts if part.totals is not None]:
        size = max(map(len, totals))
        padded = np.hstack([np.pad(t, ((0, size - len(t)), (0, 0))) for t in totals])
        between = 1 - linalg.block_diag(*(np.ones_like(part.covariance) for part in parts))
        covariance += padded.T @ padded * between
        root = np.sqrt(np.diag(concentration))  # as if the same clusters weighed most in each
        concentration += np.outer(root, root) * between
    values, expected = np.hstack([(part.values, part.expected_variance) for part in parts])
    skew = np.concatenate([part.skew + np.zeros(len(part.values)) for part in parts])
    return Estimates(values, covariance, concentration, expected=expected, skew=skew)
