"""A linear outcome model's matrix: each column is a function of the covariates times one of the treatment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.glm import Observations
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.moments import more_than_two_values
from gpsvar.numerics.partly_sparse import PartlySparse
from gpsvar.outcome.terms import (
    ABOVE,
    AT,
    BELOW,
    CURVE,
    INDEX,
    LINE,
    RISE,
    TREATMENT,
    Piece,
    Product,
    Variables,
    covariate_part,
    treatment_part,
)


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


# The terms of an outcome model that come from sparse covariates.


@dataclass(frozen=True, eq=False)
class SparseTerms:
    """A line in each column, and then for each of the treatment's main effects its products with those `crossed`."""

    x: PartlySparse  # (column − base) / scale
    crossed: IntArray
    crossed_x: PartlySparse
    names: list[str]
    base: FloatArray
    scale: FloatArray

    @classmethod
    def of(cls, covariates: Matrix, used: BoolArray, scale: FloatArray, crossed: BoolArray) -> Self | None:
        """From the columns `used`, if there are any."""
        if not used.any():
            return None
        own, at = covariates.as_sparse(used), np.flatnonzero(crossed[used])
        assert isinstance(own.values, PartlySparse)
        x = PartlySparse.of(own.values.sparse) * (1 / scale[used])
        return cls(x, at, PartlySparse.of(x.sparse[:, at]), own.names, own.values.base, scale[used])

    def take(self, rows: IntArray) -> Self:
        return replace(self, x=self.x[rows], crossed_x=self.crossed_x[rows])

    def parts(self, rows: slice, treatments: FloatArray) -> list[Any]:
        """The columns of some rows, given a row of `treatments` for each main effect."""
        crossed = self.crossed_x[rows]
        return [self.x[rows], *(crossed * treatment[:, None] for treatment in treatments)]

    def places(self, effects: int) -> IntArray:
        """For each term, which column of `x` it has, if the treatment has so many main `effects`."""
        return np.r_[: len(self.names), np.tile(self.crossed, effects)].astype(np.intp)

    def treatment_parts(self, treatments: FloatArray) -> FloatArray:
        """A row for each term, from one for each of the treatment's main effects."""
        return np.vstack(
            [np.ones((len(self.names), treatments.shape[1])), treatments.repeat(len(self.crossed), axis=0)]
        )

    def as_products(self, variables: Variables, first_source: int) -> tuple[Variables, list[Product]]:
        """For their labels: the variables with these after them, and the terms."""
        lines = [Piece(len(variables) + j) for j in range(len(self.names))]
        crossed = [(piece, lines[j]) for piece in variables.treatments for j in self.crossed]
        sources = np.r_[variables.sources, first_source : first_source + len(lines)]
        center, scale = np.r_[variables.center, self.base], np.r_[variables.scale, self.scale]
        return replace(variables, sources=sources, center=center, scale=scale), [*((x,) for x in lines), *crossed]


# A heap at the lowest dose is a state of its own, so an outcome model may jump there.


@dataclass(frozen=True, eq=False)
class Jump:
    """The step from a heap to the other doses, and what is left for a spline. With no heap that is everything."""

    terms: tuple[Product, ...]  # the step, or nothing
    weights: FloatArray  # of the rows, with zero on the heap
    size: float  # the information in those rows
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of the standardized dose, which keep a spline off the heap

    def columns(self, z: FloatArray) -> list[FloatArray]:
        """The terms at standardized doses."""
        return [((z > step.knot) == (step.shape == ABOVE)).astype(float) for (step,) in self.terms]


def stands_apart(doses: FloatArray, heap: float) -> bool:
    """Whether some rows lie on the heap and the others at three doses or more, as in a subgroup they may not."""
    rest = doses[doses > heap]
    return 0 < len(rest) < len(doses) and more_than_two_values(rest)


def jump_at(heap: float | None, variables: Variables, data: Observations) -> Jump:
    dose, used = variables.columns[TREATMENT], data.weights > 0
    if heap is None or not stands_apart(dose[used], heap):
        return Jump((), data.weights, data.size)
    beyond = used & (dose > heap)
    at, first = variables.standardize(TREATMENT, np.array([heap, dose[beyond].min()])).tolist()
    knot = at + float(np.clip((first - at) / 2, -1e-10, 1e-10))
    shape, bounds = (ABOVE, (first, np.inf)) if first > at else (BELOW, (-np.inf, first))
    size = max(data.size * beyond.sum() / used.sum(), 1)
    return Jump(((Piece(TREATMENT, shape, knot),),), data.weights * beyond, size, bounds)


# A linear outcome model's terms, in the names and units of the user's columns.


def term_label(term: Product, variables: Variables, sample: Sample, covariates: Sequence[str]) -> str:
    """Such as "(quit > 0.5) × max(age − 50, 0)"."""
    labels = (
        f"{sample.name}[{sample.levels[int(piece.knot)]}]"
        if piece.shape == AT
        else _piece_label(piece, variables, _name(piece.variable, variables, sample, covariates))
        for piece in term
    )
    return " × ".join(labels) or "Intercept"


def _name(variable: int, variables: Variables, sample: Sample, covariates: Sequence[str]) -> str:
    source = variables.sources[variable]
    return "index" if source == INDEX else sample.name if source < 0 else covariates[source]


def _piece_label(piece: Piece, variables: Variables, name: str) -> str:
    center, scale = variables.center[piece.variable], variables.scale[piece.variable]
    knot = center + scale * piece.knot
    knot = 0 if abs(knot) < 1e-9 * abs(scale) else knot
    digits = 4 + max(int(np.log10(1 + abs(knot / scale))), 0)  # a year must not be rounded to a decade
    shown, less = f"{knot:.{digits}g}", f"{name} {'+' if knot < 0 else '−'} {abs(knot):.{digits}g}"
    if piece.shape == CURVE:
        return f"curve({name})"
    if piece.shape == LINE:
        return f"({less})" if knot else name
    if piece.shape in (ABOVE, BELOW):
        return f"({name} {'>' if (piece.shape == ABOVE) == (scale > 0) else '<'} {shown})"
    return f"max({less}, 0)" if (piece.shape == RISE) == (scale > 0) else f"max({shown} − {name}, 0)"


def coefficient_frame(basis: Basis, coef: FloatArray, sample: Sample, covariates: Sequence[str]) -> pd.DataFrame:
    """The coefficients of the columns as they are labelled. With lines and steps alone, none is centred."""
    variables, terms, coef = basis.variables, basis.terms, coef.copy()
    if basis.sparse is not None:
        variables, more = basis.sparse.as_products(variables, len(covariates))
        terms, covariates = (*terms, *more), [*covariates, *basis.sparse.names]
    labels = [term_label(term, variables, sample, covariates) for term in terms]
    for k, term in enumerate(terms):
        for variable, shape, _ in term:
            scale = variables.scale[variable]
            coef[k] /= 1 if shape in (ABOVE, BELOW, CURVE) else scale if shape == LINE else abs(scale)
    if all(len(term) == 1 and term[0].shape in (LINE, ABOVE, BELOW, AT) for term in terms[1:]):
        for k, ((variable, shape, _),) in enumerate(terms[1:], start=1):
            if shape == LINE:
                coef[0] -= coef[k] * variables.center[variable]
                labels[k] = _name(variable, variables, sample, covariates)
    labels += [f"spline in {sample.name}, {k + 1}" for k in range(len(coef) - len(terms))]
    return pd.DataFrame({"coef": coef}, index=pd.Index(labels, name="term"))
