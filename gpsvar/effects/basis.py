"""The outcome model's matrix: each column is a function of the covariates times a function of the dose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.splines import Located


class Factor(NamedTuple):
    """A standardized covariate z; or with a knot, the bend |z − knot|."""

    column: int
    knot: float | None = None


class Term(NamedTuple):
    """A product of factors, times a power of the standardized dose."""

    factors: tuple[Factor, ...] = ()
    power: int = 0

    def label(self, names: Sequence[str]) -> str:
        """The term in words, such as "age × the dose²"."""
        parts = [names[j] if knot is None else f"a bend in {names[j]}" for j, knot in self.factors]
        parts += ["the dose"] * self.power
        return " × ".join(part + "²" * (parts.count(part) - 1) for part in dict.fromkeys(parts))


@dataclass(frozen=True, eq=False)
class Spline:
    """Functions of the standardized dose."""

    located: Located
    heights: FloatArray  # knots by functions
    logs: FloatArray | None = None  # the knots on a log scale, if the dose is skewed


@dataclass(frozen=True, eq=False)
class Basis:
    """The terms' columns and then the spline's, computed a block of rows at a time."""

    x: FloatArray
    center: FloatArray
    scale: FloatArray
    terms: tuple[Term, ...]
    fences: FloatArray | None  # two rows, between which each z is held in squares and products
    dose: FloatArray | None = None  # standardized
    spline: Spline | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x), len(self.terms) + (0 if self.spline is None else self.spline.heights.shape[1])

    def __getitem__(self, rows: slice) -> FloatArray:
        dose = None if self.dose is None else self.dose[rows]
        block = self._columns(rows, self.shape[1], [] if dose is None else [dose, dose**2])
        if self.spline is not None:
            block[:, len(self.terms) :] = self.spline.located.evaluate(self.spline.heights, rows)
        return block

    def only(self, terms: Sequence[Term]) -> Self:
        """Other terms on the same rows, with no spline."""
        return replace(self, terms=tuple(terms), spline=None)

    def covariate_part(self, rows: slice) -> FloatArray:
        """The terms' columns without their powers of the dose."""
        return self._columns(rows, len(self.terms), [])

    def dose_part(self, doses: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The terms' powers of some standardized doses, and the spline there, with a column for each dose."""
        assert self.spline is not None
        spline = Located.of(doses, self.spline.located.knots).evaluate(self.spline.heights)
        return doses ** np.array([[term.power] for term in self.terms]), spline.T

    def _columns(self, rows: slice, width: int, powers: list[FloatArray]) -> FloatArray:
        z = np.subtract(self.x[rows], self.center, order="F").T
        z *= 1 / self.scale[:, None]
        limited = z if self.fences is None else z.clip(self.fences[0, :, None], self.fences[1, :, None])
        block = np.empty((z.shape[1], width), order="F")
        for out, (factors, power) in zip(block.T, self.terms, strict=False):
            source = limited if len(factors) + power > 1 else z
            parts = [source[j] if knot is None else np.abs(source[j] - knot) for j, knot in factors]
            parts += powers[power - 1 : power] if power else []
            out[:] = parts[0] if parts else 1
            for part in parts[1:]:
                out *= part
        return block
