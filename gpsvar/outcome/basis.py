"""A linear outcome model's matrix: each column is a function of the covariates times one of the treatment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.products import TREATMENT, Piece, Product, Variables, covariate_part, treatment_part
from gpsvar.outcome.sparse_terms import SparseTerms


@dataclass(frozen=True, eq=False)
class Basis:
    """The terms' columns, any sparse ones and then the spline's, computed a block of rows at a time."""

    variables: Variables
    terms: tuple[Product, ...]  # the first is the constant
    spline: Callable[[FloatArray], FloatArray] | None = None  # of the standardized dose
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of that dose, beyond which the spline is level
    sparse: SparseTerms | None = None

    @cached_property
    def shape(self) -> tuple[int, int]:
        return len(self.variables.columns[TREATMENT]), self.sparse_columns.stop + len(self._spline_rows(np.zeros(1)))

    @property
    def sparse_columns(self) -> slice:
        return slice(len(self.terms), len(self.terms) + len(self._sparse_places))

    def __getitem__(self, rows: slice) -> Any:
        return self.under(self.variables.columns[TREATMENT][rows], rows)

    def take(self, rows: IntArray) -> Self:
        return replace(self, variables=self.variables.take(rows), sparse=self.sparse and self.sparse.take(rows))

    def under(self, treatment: FloatArray, rows: slice) -> Any:
        """Some rows, had each had its entry of `treatment`."""
        block, k = np.empty((self.shape[1] - len(self._sparse_places), len(treatment))), len(self.terms)
        self.variables.evaluate(self.terms, rows, treatment, out=block[:k])
        block[k:] = self._spline_rows(treatment)
        if self.sparse is None:
            return block.T
        return side_by_side(block[:k].T, *self.sparse.parts(rows, self._main_effects(treatment)), block[k:].T)

    def covariate_columns(self, rows: slice) -> Any:
        """The distinct functions of the covariates."""
        dense = self.variables.evaluate(list(self._parts), rows).T
        return dense if self.sparse is None else side_by_side(dense, self.sparse.x[rows])

    def treatment_columns(self, treatments: FloatArray) -> tuple[IntArray, FloatArray]:
        """For each column, which of `covariate_columns` it has, and its function of each of some treatments."""
        values = self.variables.evaluate(self._treatment_parts, treatment=treatments)
        sparse = [] if self.sparse is None else [self.sparse.treatment_parts(self._main_effects(treatments))]
        return self._places, np.vstack([values, *sparse, self._spline_rows(treatments)])

    def _main_effects(self, treatment: FloatArray) -> FloatArray:
        return self.variables.evaluate([(piece,) for piece in self.variables.treatments], treatment=treatment)

    @cached_property
    def _sparse_places(self) -> IntArray:
        return np.empty(0, np.intp) if self.sparse is None else self.sparse.places(len(self.variables.treatments))

    @cached_property
    def _treatment_parts(self) -> list[Product]:
        return [treatment_part(term) for term in self.terms]

    @cached_property
    def _places(self) -> IntArray:
        places = np.r_[
            [self._parts[covariate_part(term)] for term in self.terms], len(self._parts) + self._sparse_places
        ]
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
