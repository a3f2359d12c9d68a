"""A linear outcome model's matrix: each column is a function of the covariates times one of the treatment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.products import TREATMENT, Piece, Product, Variables, covariate_part, treatment_part


@dataclass(frozen=True, eq=False)
class Basis:
    """The terms' columns and then the spline's, computed a block of rows at a time."""

    variables: Variables
    terms: tuple[Product, ...]  # the first is the constant
    spline: Callable[[FloatArray], FloatArray] | None = None  # of the standardized dose
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of that dose, beyond which the spline is level

    @cached_property
    def shape(self) -> tuple[int, int]:
        return len(self.variables.columns[TREATMENT]), len(self.terms) + len(self._spline_rows(np.zeros(1)))

    def __getitem__(self, rows: slice) -> FloatArray:
        return self.under(self.variables.columns[TREATMENT][rows], rows)

    def take(self, rows: IntArray) -> Self:
        return replace(self, variables=self.variables.take(rows))

    def under(self, treatment: FloatArray, rows: slice) -> FloatArray:
        """Some rows, had each had its entry of `treatment`."""
        block, k = np.empty((self.shape[1], len(treatment))), len(self.terms)
        self.variables.evaluate(self.terms, rows, treatment, out=block[:k])
        block[k:] = self._spline_rows(treatment)
        return block.T

    def covariate_columns(self, rows: slice) -> FloatArray:
        """The distinct functions of the covariates."""
        return self.variables.evaluate(list(self._parts), rows).T

    def treatment_columns(self, treatments: FloatArray) -> tuple[IntArray, FloatArray]:
        """For each column, which of `covariate_columns` it has, and its function of each of some treatments."""
        values = self.variables.evaluate(self._treatment_parts, treatment=treatments)
        return self._places, np.vstack([values, self._spline_rows(treatments)])

    @cached_property
    def _treatment_parts(self) -> list[Product]:
        return [treatment_part(term) for term in self.terms]

    @cached_property
    def _places(self) -> IntArray:
        places = [self._parts[covariate_part(term)] for term in self.terms]
        return np.pad(places, (0, self.shape[1] - len(places)))

    @cached_property
    def _parts(self) -> dict[Product, int]:
        return {part: k for k, part in enumerate(dict.fromkeys(map(covariate_part, self.terms)))}

    def _spline_rows(self, treatment: FloatArray) -> FloatArray:
        if self.spline is None:
            return np.empty((0, len(treatment)))
        return self.spline(standardized_dose(self.variables, treatment).clip(*self.bounds)).T


def standardized_dose(variables: Variables, treatment: FloatArray | None = None) -> FloatArray:
    return variables.evaluate([(Piece(TREATMENT),)], treatment=treatment)[0]
