"""Variance functions: the g in sd(dose | covariates) = σ·g(μ, z, θ)."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import ClassVar

import numpy as np

from gpsvar.data.formula.parsing import parse
from gpsvar.numerics.arrays import FloatArray

__all__ = ["Exponential", "Linear", "Power", "VarianceFunction"]


class SolverForm(Enum):
    """The shapes of g for which the solver has exact derivatives, and `NUMERICAL` for any other."""

    EXPONENTIAL = auto()
    LINEAR = auto()
    POWER = auto()
    NUMERICAL = auto()


class VarianceFunction(ABC):
    """The base of all variance functions. For your own, subclass it and write :meth:`g`.

    Write :meth:`start_values` too to declare the parameters. Otherwise their number and names are found by
    calling g. Its derivatives are numerical.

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
    _form: ClassVar[SolverForm] = SolverForm.NUMERICAL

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

    def start_values(self, columns: list[str]) -> Mapping[str, float] | None:
        """The name of each parameter in θ, in order, with the value at which its search begins.

        By default it is None, and they are found by calling g. A subclass that writes its own g does not inherit
        its parent's declaration. `start` replaces the values.

        Parameters
        ----------
        columns : list of str
            The names of z's columns.
        """
        return None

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

    _form = SolverForm.EXPONENTIAL

    def __init__(self, formula: str) -> None:
        super().__init__(formula)

    def g(self, mu: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        return np.exp(z @ theta)

    def start_values(self, columns: list[str]) -> Mapping[str, float]:
        return dict.fromkeys(columns, 0.0)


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

    _form = SolverForm.LINEAR

    def __init__(self, formula: str) -> None:
        super().__init__(formula)

    def g(self, mu: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        return has_intercept(self) + z @ theta

    def start_values(self, columns: list[str]) -> Mapping[str, float]:
        return dict.fromkeys(columns, 0.0 if has_intercept(self) else 1.0)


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

    _form = SolverForm.POWER

    def __init__(self, formula: str | None = None) -> None:
        super().__init__(formula)

    def g(self, mu: FloatArray, z: FloatArray, theta: FloatArray) -> FloatArray:
        return np.abs(mu) ** theta[0] * np.exp(z @ theta[1:])

    def start_values(self, columns: list[str]) -> Mapping[str, float]:
        return dict.fromkeys(["mu", *('Q("mu")' if name == "mu" else name for name in columns)], 0.0)


def has_intercept(variance: VarianceFunction) -> bool:
    """Whether its formula keeps the intercept, as it does without ``0 +``."""
    return variance.formula is None or () in parse(variance.formula, ["z"]).terms


def declared_start(variance: VarianceFunction, columns: list[str]) -> Mapping[str, float] | None:
    """Its start values, unless they were written for a g that a subclass has since replaced."""
    current = issubclass(_author(variance, "start_values"), _author(variance, "g"))
    return variance.start_values(columns) if current else None


def declared_form(variance: VarianceFunction) -> SolverForm:
    """Its solver form, unless a subclass has replaced the g or the parameters that the form stands for."""
    current = _author(variance, "_form") is _author(variance, "g") is _author(variance, "start_values")
    return variance._form if current else SolverForm.NUMERICAL


def _author(variance: VarianceFunction, attribute: str) -> type:
    """The class whose definition of the attribute is in force."""
    return next(cls for cls in type(variance).__mro__ if attribute in vars(cls))
