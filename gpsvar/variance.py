"""Variance functions: the g in sd(dose | covariates) = σ·g(μ, z, θ)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from gpsvar.data.formula import parse
from gpsvar.numerics.arrays import FloatArray

__all__ = ["Exponential", "Linear", "Power", "VarianceFunction"]


class VarianceFunction(ABC):
    """The base of all variance functions. For your own, subclass it and write :meth:`g`.

    The number of parameters, and whether g uses the mean, are found by calling it. Its derivatives are
    numerical.

    Parameters
    ----------
    formula : str, optional
        The terms that make up z, such as ``"~ age + C(region)"``.
    start : sequence of float, optional
        Where the search for θ begins, which also fixes its length. By default zeros are tried, then a few
        other values. A subclass may set it as a class attribute instead.

    Examples
    --------
    >>> import gpsvar as gv
    >>> class Additive(gv.variance.VarianceFunction):
    ...     def g(self, mu, z, theta):
    ...         return np.sqrt(1 + z @ theta)
    >>> data = gv.datasets.load_nhefs()
    >>> fit = gv.GPSModel.from_formula("wt71 ~ sex + ht", data, variance=Additive("~ age")).fit()
    >>> list(fit.theta.index)
    ['age']
    """

    formula: str | None = None
    start: Sequence[float] | None = None

    def __init__(self, formula: str | None = None, *, start: Sequence[float] | None = None) -> None:
        if formula is not None:
            self.formula = formula
        if start is not None:
            self.start = start

    @abstractmethod
    def g(self, mu: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        """Each row's standard deviation, up to the factor σ.

        Parameters
        ----------
        mu : ndarray of shape (n,)
            The mean dose.
        z : ndarray of shape (n, k)
            The formula's columns, without the intercept.
        theta : ndarray
            The parameters. None of them may merely rescale g, which is σ's job.

        Returns
        -------
        ndarray of shape (n,)
            Positive values, each computed from its own row alone.
        """

    @property
    def _has_intercept(self) -> bool:
        return self.formula is None or () in parse(self.formula, ["z"]).terms

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.formula is None else repr(self.formula)})"


class Exponential(VarianceFunction):
    """g = exp(z'θ). ``variance="~ terms"`` is short for this.

    Parameters
    ----------
    formula : str
        The terms of z. σ takes the place of the intercept, so ``0 +`` changes nothing.

    Examples
    --------
    >>> import gpsvar as gv
    >>> data = gv.datasets.load_nhefs()
    >>> variance = gv.variance.Exponential("~ log(ht) + age")
    >>> list(gv.GPSModel.from_formula("wt71 ~ sex + ht", data, variance=variance).fit().theta.index)
    ['log(ht)', 'age']
    """

    def __init__(self, formula: str) -> None:
        super().__init__(formula)

    def g(self, mu: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        return np.exp(z @ theta)


class Linear(VarianceFunction):
    """g = 1 + z'θ. With ``"~ 0 + ..."`` it is z'θ, and σ is 1 and no parameter.

    This g may cross zero, and the standard deviation is then σ·|g|. The likelihood has no maximum in that
    case, so a small floor is added to the variance, and the summary says so.

    Parameters
    ----------
    formula : str
        The terms of z.

    Examples
    --------
    >>> import gpsvar as gv
    >>> data = gv.datasets.load_nhefs()
    >>> variance = gv.variance.Linear("~ 0 + ht")
    >>> gv.GPSModel.from_formula("wt71 ~ sex + ht", data, variance=variance).fit().sigma
    1.0
    """

    def __init__(self, formula: str) -> None:
        super().__init__(formula)

    def g(self, mu: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        return self._has_intercept + z @ theta


class Power(VarianceFunction):
    """g = |μ|^θ₀·exp(z'θ), for a dose whose mean keeps one sign. θ₀ is named ``mu``.

    Parameters
    ----------
    formula : str, optional
        The terms of z.

    Examples
    --------
    >>> import gpsvar as gv
    >>> data = gv.datasets.load_nhefs()
    >>> fit = gv.GPSModel.from_formula("wt71 ~ sex + ht", data, variance=gv.variance.Power()).fit()
    >>> list(fit.theta.index)
    ['mu']
    """

    def __init__(self, formula: str | None = None) -> None:
        super().__init__(formula)

    def g(self, mu: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        return np.abs(mu) ** theta[0] * np.exp(z @ theta[1:])
