"""The outcome model's matrix: each column is a function of the covariates times a function of the dose."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.interpolate import BSpline

from gpsvar.numerics.arrays import FloatArray


class Factor(NamedTuple):
    """A standardized covariate z; or with a knot, the hinge max(z − knot, 0)."""

    column: int
    knot: float | None = None


class Term(NamedTuple):
    """A product of factors, times a power of the standardized dose."""

    factors: tuple[Factor, ...] = ()
    power: int = 0


@dataclass(frozen=True, eq=False)
class Basis:
    """The terms' columns and then the dose's spline, computed a block of rows at a time."""

    x: FloatArray
    center: FloatArray
    scale: FloatArray
    terms: tuple[Term, ...]
    dose: FloatArray | None = None  # standardized
    spline: BSpline | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x), len(self.terms) + (0 if self.spline is None else self.spline.c.shape[1])

    def __getitem__(self, rows: slice) -> FloatArray:
        block = self.covariate_part(rows)
        if self.dose is not None:
            dose = self.dose[rows]
            for j, term in enumerate(self.terms):
                if term.power:
                    block[:, j] *= dose**term.power
            if self.spline is not None:
                block[:, len(self.terms) :] = self.spline(dose)
        return block

    def covariate_part(self, rows: slice) -> FloatArray:
        """What the matrix would be if every function of the dose were 1."""
        z = self.x[rows] - self.center
        z /= self.scale
        block = np.ones((len(z), self.shape[1]), order="F")
        for out, term in zip(block.T, self.terms, strict=False):
            for column, knot in term.factors:
                out *= z[:, column] if knot is None else np.maximum(z[:, column] - knot, 0)
        return block

    def dose_part(self, dose: FloatArray) -> FloatArray:
        """The functions of the dose, with a row for each standardized dose given."""
        powers = dose[:, None] ** np.array([term.power for term in self.terms])
        return powers if self.spline is None else np.hstack([powers, self.spline(dose)])
