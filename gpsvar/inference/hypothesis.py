"""The result of a statistical test, and tests of several estimates at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from gpsvar.data.errors import InputError
from gpsvar.inference.bands import max_t_pvalue
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.pooling import pooled, pooled_jointly
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.linalg import inverse
from gpsvar.report.formats import p_equals, p_value
from gpsvar.report.summary import Reported, Summary


@dataclass(frozen=True, repr=False)
class HypothesisTest(Reported):
    """A test. As in statsmodels, it unpacks as ``statistic, pvalue, df``; `df` is None for a largest |t|."""

    title: str
    symbol: str  # of the statistic
    statistic: float
    pvalue: float
    df: int | None = None
    notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[float | None]:
        return iter((self.statistic, self.pvalue, self.df))

    def __getitem__(self, position: int) -> float | None:
        return tuple(self)[position]

    def summary(self) -> Summary:
        """The test, with what it assumes."""
        facts = {self.symbol: self.statistic, "Degrees of freedom": self.df, "p-value": p_value(self.pvalue)}
        return Summary(self.title, facts, notes=self.notes)

    @property
    def line(self) -> str:
        """The result in one line."""
        df = "" if self.df is None else f" on {self.df} df"
        return f"{self.symbol} = {self.statistic:.2f}{df}, {p_equals(self.pvalue)}"

    def _headline(self) -> str:
        return f"{self.title}: {self.line}"


def wald_test(title: str, values: FloatArray, covariance: FloatArray, df: float) -> HypothesisTest:
    """Test that all the values are zero: by χ², or where the covariance has `df` degrees of freedom, by F."""
    count = len(values)
    statistic = float(values @ inverse(covariance) @ values)
    if np.isinf(df):
        return HypothesisTest(title, "χ²", statistic, float(special.chdtrc(count, statistic)), count)
    return HypothesisTest(title, "F", statistic / count, float(special.fdtrc(count, df, statistic / count)), count)


def joint_test(title: str, members: Sequence[Estimates], matrix: FloatArray) -> HypothesisTest:
    """Test that some combinations of the estimates are all zero, given those of one data set or of each imputed one.

    A noisy covariance inflates Wald's statistic the more, the more combinations there are. So the statistic is
    referred to Hotelling's T², as in Pustejovsky and Tipton (2018).
    """
    count = len(matrix)
    gaps = [each.combined(matrix) for each in members]
    if count == 1:
        gap = pooled(gaps)
        return wald_test(title, gap.values, gap.covariance, gap.df[0])

    wishart = min(each.joint_df(matrix) for each in members)
    df = wishart - count + 1
    if df < 1 - 1e-9:
        raise InputError(
            f"A test of {count} differences at once needs as many degrees of freedom, and the rows or clusters give "
            f"{wishart:.1f}. Merge some subgroups or arms."
        )
    values, covariance, df = pooled_jointly(gaps, df)
    return wald_test(title, values, covariance / (1 - (count - 1) / wishart), df)


def max_t_test(title: str, estimates: Estimates) -> HypothesisTest:
    """Test that all the estimates are zero, by the largest |t| once all have the same degrees of freedom."""
    error, df = estimates.std_err, float(estimates.df.max())
    t = np.divide(np.abs(estimates.values), error, out=np.zeros(len(error)), where=error > 0)
    tail = special.stdtr(estimates.df, -t)
    t = np.where(tail > 1e-100, -special.stdtrit(df, tail.clip(1e-100)), t)
    return HypothesisTest(title, "largest |t|", float(t.max()), max_t_pvalue(t * error, estimates.covariance, df))
