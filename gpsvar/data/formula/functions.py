"""The functions that a formula may use without importing them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import patsy.builtins
from numpy.typing import ArrayLike
from patsy import stateful_transform
from scipy.interpolate import BSpline

from gpsvar.numerics.arrays import FloatArray


@dataclass(frozen=True)
class Categories:
    """``C(x)``: values that the caller has declared to be a factor."""

    values: Any
    contrast: Any = None
    levels: Any = None


class _Learned:
    """A patsy stateful transform that learns from all its rows at once."""

    def memorize_finish(self) -> None:
        pass


class _Standardize(_Learned):
    """As patsy's, which loops over the rows in Python."""

    def memorize_chunk(self, x: ArrayLike, center: bool = True, rescale: bool = True, ddof: int = 0) -> None:
        if center not in (True, False) or rescale not in (True, False):
            raise ValueError("standardize takes only True or False. For numbers write scale(x, center=50, scale=10)")
        values = np.asarray(x, dtype=float)
        self.shift: FloatArray | float = values.mean(axis=0) if center else 0
        self.scale: FloatArray | float = values.std(axis=0, ddof=ddof) if rescale else 1

    def transform(self, x: ArrayLike, *args: Any, **options: Any) -> FloatArray:
        return (np.asarray(x, dtype=float) - self.shift) / self.scale


class _Scale(_Standardize):
    """R's ``scale``: each option is True, False or a number, and the spread is about the centre, over n − 1."""

    def memorize_chunk(self, x: ArrayLike, center: float = True, scale: float = True, ddof: int = 1) -> None:
        values = np.asarray(x, dtype=float)
        self.shift = values.mean(axis=0) if center is True else float(center)
        spread = np.sqrt(np.square(values - self.shift).sum(axis=0) / (len(values) - ddof))
        if isinstance(scale, bool):
            self.scale = spread if scale else 1
        else:
            self.scale = float(scale)


class _Poly(_Learned):
    """R's ``poly``: orthonormal polynomials, or with ``raw=True`` plain powers."""

    def memorize_chunk(self, x: ArrayLike, degree: int = 1, raw: bool = False) -> None:
        values = np.asarray(x, dtype=float)
        if not 1 <= degree < min(len(np.unique(values)), 20):
            raise ValueError("the degree must be at least 1, and below both 20 and the number of distinct values")
        self.shift, self.scale = 0.0, 1.0
        self.mix = np.eye(degree + 1)  # from the powers to the polynomials
        if not raw:
            self.shift, self.scale = values.mean(), values.std()
            factor = np.linalg.qr(self._powers(values), mode="r")
            self.mix = np.linalg.inv(factor) * np.sign(np.diag(factor))

    def _powers(self, x: ArrayLike) -> FloatArray:
        return np.vander((np.asarray(x, dtype=float) - self.shift) / self.scale, len(self.mix), increasing=True)

    def transform(self, x: ArrayLike, *args: Any, **options: Any) -> FloatArray:
        return self._powers(x) @ self.mix[:, 1:]


class _BSpline(_Learned):
    """``bs``, with patsy's arguments and R's basis."""

    def memorize_chunk(
        self,
        x: ArrayLike,
        df: int | None = None,
        knots: ArrayLike | None = None,
        degree: int = 3,
        include_intercept: bool = False,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> None:
        values = np.asarray(x, dtype=float)
        self.low = values.min() if lower_bound is None else lower_bound
        self.high = values.max() if upper_bound is None else upper_bound
        if knots is None:
            count = 0 if df is None else df - degree - include_intercept
            if not 0 <= count <= 200:
                raise ValueError(f"df leaves {count} inner knots, and must leave from 0 to 200")
            knots = np.quantile(values, np.linspace(0, 1, count + 2)[1:-1])
        self._check(np.asarray(knots), "the knot")
        all_knots = np.sort(np.r_[[self.low, self.high] * (degree + 1), knots])
        # A knot that ties with the upper end would leave scipy's last interval empty.
        all_knots = np.r_[all_knots[all_knots < self.high], [self.high] * (degree + 1)]
        size = len(all_knots) - degree - 1
        self.spline = BSpline(all_knots, np.eye(size)[:, 1 - include_intercept :], degree)

    def _check(self, values: FloatArray, what: str) -> None:
        outside = values[(values < self.low) | (values > self.high)]
        if outside.size:
            raise ValueError(
                f"{what} {outside[0]:g} lies past the spline's outer knots, {self.low:g} to {self.high:g}. "
                "Keep within them, or widen them with lower_bound= and upper_bound="
            )

    def transform(self, x: ArrayLike, *args: Any, **options: Any) -> FloatArray:
        values = np.asarray(x, dtype=float)
        self._check(values, "the value")
        return self.spline(values)


class _NaturalSpline(_BSpline):
    """R's ``ns``: the cubic B-splines that are straight at both ends."""

    def memorize_chunk(  # type: ignore[override]
        self,
        x: ArrayLike,
        df: int = 1,
        knots: ArrayLike | None = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> None:
        super().memorize_chunk(x, df + 2, knots, 3, False, lower_bound, upper_bound)
        straight = np.linalg.qr(self.spline([self.low, self.high], nu=2).T, mode="complete")[0][:, 2:]
        self.spline = BSpline(self.spline.t, self.spline.c @ straight, 3)


def _log(x: Any, base: float | None = None) -> Any:
    """R's ``log``. numpy's takes a second argument for the place to write to."""
    return np.log(x) if base is None else np.log(x) / np.log(base)


FUNCTIONS: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__},
    **{name: getattr(np, name) for name in ("log2", "log10", "log1p", "exp", "sqrt", "abs")},
    "log": _log,
    "ifelse": lambda test, yes, no: np.where(test, yes, no),
    "C": Categories,
    "factor": Categories,
    "standardize": stateful_transform(_Standardize),
    "scale": stateful_transform(_Scale),
    "poly": stateful_transform(_Poly),
    "bs": stateful_transform(_BSpline),
    "ns": stateful_transform(_NaturalSpline),
    "c": lambda *values: list(values),
    "TRUE": True,
    "FALSE": False,
    "np": np,
    "pd": pd,
}
