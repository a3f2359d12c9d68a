"""What results have in common whose answer is one difference, for everyone or for each subgroup."""

import numpy as np
import pandas as pd

from gpsvar.effects.poolable import Poolable
from gpsvar.effects.result import Kind
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.hypothesis import HypothesisTest, wald_test


class OneNumber(Poolable[Kind]):
    """With ``by=``, `estimate`, `std_err` and `pvalue` are Series, with an entry for each subgroup."""

    def _contrasts(self, scale: str) -> Estimates:
        """One or several for each subgroup, on the scale where limits are formed."""
        raise NotImplementedError

    def _contrast_rows(self, scale: str, alpha: float) -> pd.DataFrame:
        """The same as they are reported."""
        raise NotImplementedError

    def _contrast_frame(self, scale: str = "difference", alpha: float = 0.05) -> pd.DataFrame:
        frame = self._contrast_rows(scale, alpha)
        return frame if self._by is None else self._groups.rows(frame)

    @property
    def _is_one(self) -> bool:
        return self._by is None

    def _difference(self, column: str) -> float | pd.Series:
        values = self._contrast_frame()[column]
        return float(values.iloc[0]) if self._is_one else values

    @property
    def estimate(self) -> float | pd.Series:
        """The difference."""
        return self._difference("estimate")

    @property
    def std_err(self) -> float | pd.Series:
        """The standard error of the difference."""
        return self._difference("std_err")

    @property
    def pvalue(self) -> float | pd.Series:
        """The two-sided p-value for no difference."""
        return self._difference("pvalue")

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float] | pd.DataFrame:
        """The lower and upper limit of the difference; with ``by=``, a row of them for each subgroup."""
        limits = self._contrast_frame(alpha=alpha)[["ci_lower", "ci_upper"]]
        return (float(limits.iat[0, 0]), float(limits.iat[0, 1])) if self._is_one else limits

    def test_interaction(self, *, scale: str = "difference") -> HypothesisTest:
        """A Wald test that the effect, on `scale`, is the same in every subgroup."""
        self._check_subgroups()
        gaps = self._read(lambda source: source._gaps(scale))
        title = f"Test that the {scale.replace('_', ' ')} is the same for every {self._by}"
        return wald_test(title, gaps.values, gaps.covariance, gaps.df.min())

    def _gaps(self, scale: str) -> Estimates:
        """Between each subgroup's contrasts and the next's."""
        effects, count = self._contrasts(scale), len(self._parts)
        steps = np.kron(np.diff(np.eye(count), axis=0), np.eye(len(effects.values) // count))
        return effects.transformed(steps @ effects.values, steps)

    def _chief(self) -> list[Estimates]:
        return [self._contrasts("difference")]

    def _in_a_line(self, what: str) -> str:
        if not self._is_one:
            return what if self._by is None else f"{what}, by {self._by}"
        lower, upper = self.conf_int()
        return f"{what}, {self.estimate:.4g} (95% interval {lower:.4g} to {upper:.4g})"
