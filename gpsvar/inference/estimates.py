"""Estimates with their covariance, and the degrees of freedom of any combination of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from gpsvar.numerics.arrays import FloatArray, IntArray, over


@dataclass(frozen=True, eq=False)
class Estimates:
    """Several estimates that are jointly normal, or t.

    Attributes
    ----------
    values, covariance
    inverse_df
        Satterthwaite's 1/df for each estimate on its diagonal, and zero for normal quantiles. In full it is Σ sₖ·sₗ
        over the rows or clusters, where sₖ is one's share of the variance of estimate k. The other entries tell whether
        the same units carry two estimates, which the degrees of freedom of their combinations need.
    totals
        The influence summed within each cluster code, and scaled so that A'B is the covariance between two sets of
        estimates, such as two subgroups'. None without clusters.
    expected
        The variances that the design leads one to expect, whatever the residuals. None if it has no say.
    skew
        How fast each variance grows with the estimate's true value, as a count's does. Functions of them have none.
    """

    values: FloatArray
    covariance: FloatArray
    inverse_df: FloatArray
    totals: FloatArray | None = None
    expected: FloatArray | None = None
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
        block = np.ix_(positions, positions)
        return Estimates(
            self.values[positions],
            self.covariance[block],
            self.inverse_df[block],
            totals=None if self.totals is None else self.totals[:, positions],
            expected=self.expected_variance[positions],
            skew=np.broadcast_to(self.skew, len(self.values))[positions].astype(float),
        )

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
        by_design = self._inverse_df_of(expected)
        by_welch = self._inverse_df_of(jacobian**2 * np.diag(self.covariance))
        factors = np.sqrt(over(np.diag(by_welch), np.diag(by_design))).clip(1)
        return Estimates(
            values,
            jacobian @ self.covariance @ jacobian.T,
            by_design * np.outer(factors, factors),
            totals=None if self.totals is None else self.totals @ jacobian.T,
            expected=expected.sum(axis=1),
        )

    def _inverse_df_of(self, variances: FloatArray) -> FloatArray:
        """Of functions that have a row each, with the variance that each of these estimates gives them."""
        total = variances.sum(axis=1, keepdims=True)
        # A function of no variance, such as a dose against itself, must not be taken for the best known.
        shares = np.divide(variances, total, out=np.full(variances.shape, 1 / variances.shape[1]), where=total > 0)
        return shares @ self.inverse_df @ shares.T

    def joint_df(self, matrix: FloatArray) -> float:
        """The degrees of freedom of the Wishart matrix that varies as much as some combinations' covariance.

        This is Pustejovsky and Tipton's (2018) rule. For one combination it is that of `transformed`.
        """
        count = len(matrix)
        spreads = []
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
    inverse_df = linalg.block_diag(*(part.inverse_df for part in parts))

    totals = [part.totals for part in parts if part.totals is not None]
    if totals:
        size = max(map(len, totals))
        padded = np.hstack([np.pad(t, ((0, size - len(t)), (0, 0))) for t in totals])
        between = 1 - linalg.block_diag(*(np.ones_like(part.covariance) for part in parts))
        covariance += padded.T @ padded * between
        root = np.sqrt(np.diag(inverse_df))  # as if the same clusters weighed most in each
        inverse_df += np.outer(root, root) * between

    values = np.concatenate([part.values for part in parts])
    expected = np.concatenate([part.expected_variance for part in parts])
    skew = np.concatenate([part.skew + np.zeros(len(part.values)) for part in parts])
    return Estimates(values, covariance, inverse_df, expected=expected, skew=skew)
