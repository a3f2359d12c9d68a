"""The columns b(a, x) of a linear outcome model, and their labels.

Each column is a function of the covariates times one of the treatment. In order, they are the terms, any sparse
ones, and a dose's spline. A basis holds all that was learnt about its columns, and `on` gives it for new rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, eye_array

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.glm import Observations
from gpsvar.numerics.matrices import about_medians, as_partly_sparse, side_by_side, take_columns
from gpsvar.numerics.moments import more_than_two_values
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.outcome.terms import (
    ABOVE,
    AT,
    BELOW,
    CURVE,
    FALL,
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
    """A model matrix that is computed a block of rows at a time."""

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
        """Some rows, under their own treatment."""
        return self.under(self.variables.columns[TREATMENT][rows], rows)

    def under(self, treatment: FloatArray, rows: slice) -> Any:
        """Some rows, had each had its entry of `treatment`."""
        k = len(self.terms)
        dense = np.empty((self.shape[1] - len(self._sparse_places), len(treatment)))
        self.variables.evaluate(self.terms, rows, treatment, out=dense[:k])
        dense[k:] = self._spline_rows(treatment)
        if self.sparse is None:
            return dense.T
        return side_by_side(dense[:k].T, *self.sparse.parts(rows, self._main_effects(treatment)), dense[k:].T)

    def take(self, rows: IntArray) -> Self:
        return replace(self, variables=self.variables.take(rows), sparse=self.sparse and self.sparse.take(rows))

    def on(self, regressors: Block, covariates: Block) -> Self:
        """The same columns for new rows, which have no treatment of their own."""
        return replace(self, variables=self.variables.on(regressors), sparse=self.sparse and self.sparse.on(covariates))

    # Where all the rows get the same treatment, the two factors of each column are computed apart.

    def covariate_columns(self, rows: slice) -> Any:
        """The distinct functions of the covariates."""
        dense = self.variables.evaluate(list(self._covariate_parts), rows).T
        return dense if self.sparse is None else side_by_side(dense, self.sparse.x[rows])

    def treatment_columns(self, treatments: FloatArray) -> tuple[IntArray, FloatArray]:
        """For each column, which of `covariate_columns` it has, and its function of each of some treatments."""
        of_terms = self.variables.evaluate(self._treatment_parts, treatment=treatments)
        of_sparse = [] if self.sparse is None else [self.sparse.treatment_parts(self._main_effects(treatments))]
        return self._places, np.vstack([of_terms, *of_sparse, self._spline_rows(treatments)])

    @cached_property
    def _covariate_parts(self) -> dict[Product, int]:
        """Each distinct one, with its place."""
        distinct = dict.fromkeys(map(covariate_part, self.terms))
        return {part: place for place, part in enumerate(distinct)}

    @cached_property
    def _treatment_parts(self) -> list[Product]:
        return [treatment_part(term) for term in self.terms]

    @cached_property
    def _places(self) -> IntArray:
        of_terms = [self._covariate_parts[covariate_part(term)] for term in self.terms]
        places = np.r_[of_terms, len(self._covariate_parts) + self._sparse_places]
        return np.pad(places, (0, self.shape[1] - len(places)))  # the spline's columns have the constant

    @cached_property
    def _sparse_places(self) -> IntArray:
        return np.empty(0, np.intp) if self.sparse is None else self.sparse.places(len(self.variables.treatments))

    def _main_effects(self, treatment: FloatArray) -> FloatArray:
        return self.variables.evaluate([(piece,) for piece in self.variables.treatments], treatment=treatment)

    def _spline_rows(self, treatment: FloatArray) -> FloatArray:
        if self.spline is None:
            return np.empty((0, len(treatment)))
        return self.spline(standardized_dose(self.variables, treatment).clip(*self.bounds)).T


def standardized_dose(variables: Variables, treatment: FloatArray | None = None) -> FloatArray:
    return variables.evaluate([(Piece(TREATMENT),)], treatment=treatment)[0]


# Sparse terms


@dataclass(frozen=True, eq=False)
class SparseCoding:
    """Some covariates that mostly have one value, their median or `base`."""

    columns: IntArray
    base: FloatArray

    @classmethod
    def of(cls, covariates: Block, used: BoolArray) -> Self:
        x = as_partly_sparse(about_medians(take_columns(covariates, used)))
        return cls(np.flatnonzero(used), x.merged(np.median(x.dense, axis=0), x.base.copy()))

    def select(self, keep: BoolArray) -> Self:
        return replace(self, columns=self.columns[keep], base=self.base[keep])

    def departures(self, covariates: Block) -> Any:
        """Those columns of any rows less their bases, as a sparse matrix."""
        x = (as_partly_sparse(take_columns(covariates, self.columns)) - self.base).without_base()
        into_place = eye_array(x.shape[1], format="csr")[x.at]
        return x.sparse + csr_array(x.dense) @ into_place


@dataclass(frozen=True, eq=False)
class SparseTerms:
    """A line in each column, and then for each of the treatment's main effects its products with those `crossed`."""

    coding: SparseCoding
    scale: FloatArray
    crossed: IntArray
    names: list[str]
    x: PartlySparse  # (column − base) / scale
    crossed_x: PartlySparse

    @classmethod
    def of(cls, covariates: Matrix, coding: SparseCoding, scale: FloatArray, is_crossed: BoolArray) -> Self:
        crossed = np.flatnonzero(is_crossed)
        names = [covariates.columns[j].name for j in coding.columns]
        return cls(coding, scale, crossed, names, *_scaled(coding.departures(covariates.values), scale, crossed))

    def on(self, covariates: Block) -> Self:
        """For new rows."""
        x, crossed_x = _scaled(self.coding.departures(covariates), self.scale, self.crossed)
        return replace(self, x=x, crossed_x=crossed_x)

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
        of_lines = np.ones((len(self.names), treatments.shape[1]))
        return np.vstack([of_lines, treatments.repeat(len(self.crossed), axis=0)])

    def as_products(self, variables: Variables, first_source: int) -> tuple[Variables, list[Product]]:
        """For their labels: the variables with these after them, and the terms."""
        lines = [Piece(len(variables) + j) for j in range(len(self.names))]
        crossed = [(piece, lines[j]) for piece in variables.treatments for j in self.crossed]
        extended = replace(
            variables,
            sources=np.r_[variables.sources, first_source : first_source + len(lines)],
            center=np.r_[variables.center, self.coding.base],
            scale=np.r_[variables.scale, self.scale],
        )
        return extended, [*((line,) for line in lines), *crossed]


def _scaled(unscaled: Any, scale: FloatArray, crossed: IntArray) -> tuple[PartlySparse, PartlySparse]:
    """All the columns over their scales, and those of them that are crossed."""
    x = PartlySparse.of(unscaled) * (1 / scale)
    return x, PartlySparse.of(x.sparse[:, crossed])


# A heap at the lowest dose is a state of its own, so a model may jump there.


@dataclass(frozen=True, eq=False)
class Jump:
    """The step from a heap to the other doses, and what is left for a spline. With no heap that is everything."""

    terms: tuple[Product, ...]  # the step, or nothing
    weights: FloatArray  # of the rows, with zero on the heap
    size: float  # the information in those rows
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of the standardized dose, which keep a spline off the heap

    def beside(self, spline: Callable[[FloatArray], FloatArray]) -> Callable[[FloatArray], FloatArray]:
        """The step's column and then the spline's, as a function of the standardized dose."""

        def columns(z: FloatArray) -> FloatArray:
            steps = [1.0 * (z > step.knot if step.shape == ABOVE else z <= step.knot) for (step,) in self.terms]
            return np.column_stack([*steps, spline(z.clip(*self.bounds))])

        return columns


def stands_apart(doses: FloatArray, heap: float) -> bool:
    """Whether some rows lie on the heap and the others at three doses or more, as in a subgroup they may not."""
    rest = doses[doses > heap]
    return 0 < len(rest) < len(doses) and more_than_two_values(rest)


def jump_at(heap: float | None, variables: Variables, data: Observations) -> Jump:
    dose = variables.columns[TREATMENT]
    used = data.weights > 0
    if heap is None or not stands_apart(dose[used], heap):
        return Jump((), data.weights, data.size)

    beyond = used & (dose > heap)
    z_heap, z_next = variables.standardize(TREATMENT, np.array([heap, dose[beyond].min()])).tolist()
    knot = z_heap + float(np.clip((z_next - z_heap) / 2, -1e-10, 1e-10))
    if z_next > z_heap:
        step, bounds = Piece(TREATMENT, ABOVE, knot), (z_next, np.inf)
    else:  # the standardized dose falls as the dose rises
        step, bounds = Piece(TREATMENT, BELOW, knot), (-np.inf, z_next)
    size = max(data.size * beyond.sum() / used.sum(), 1)
    return Jump(((step,),), data.weights * beyond, size, bounds)


# The terms, in the names and units of the user's columns


def coefficient_frame(basis: Basis, coef: FloatArray, sample: Sample, covariates: Sequence[str]) -> pd.DataFrame:
    """The coefficients of the columns as they are labelled. With lines and steps alone, none is centred."""
    variables, terms = basis.variables, basis.terms
    if basis.sparse is not None:
        variables, sparse_terms = basis.sparse.as_products(variables, len(covariates))
        terms = (*terms, *sparse_terms)
        covariates = [*covariates, *basis.sparse.names]
    labels = [term_label(term, variables, sample, covariates) for term in terms]

    coef = coef.copy()
    for k, term in enumerate(terms):
        for variable, shape, _ in term:
            if shape == LINE:
                coef[k] /= variables.scale[variable]
            elif shape in (RISE, FALL):
                coef[k] /= abs(variables.scale[variable])

    if all(len(term) == 1 and term[0].shape in (LINE, ABOVE, BELOW, AT) for term in terms[1:]):
        for k, (piece,) in enumerate(terms[1:], start=1):
            if piece.shape == LINE:
                coef[0] -= coef[k] * variables.center[piece.variable]
                labels[k] = _name(piece.variable, variables, sample, covariates)

    labels += [f"spline in {sample.name}, {k + 1}" for k in range(len(coef) - len(terms))]
    return pd.DataFrame({"coef": coef}, index=pd.Index(labels, name="term"))


def term_label(term: Product, variables: Variables, sample: Sample, covariates: Sequence[str]) -> str:
    """Such as "(quit > 0.5) × max(age − 50, 0)"."""
    return " × ".join(_piece_label(piece, variables, sample, covariates) for piece in term) or "Intercept"


def _piece_label(piece: Piece, variables: Variables, sample: Sample, covariates: Sequence[str]) -> str:
    name = _name(piece.variable, variables, sample, covariates)
    if piece.shape == AT:
        return f"{name}[{sample.levels[int(piece.knot)]}]"
    if piece.shape == CURVE:
        return f"curve({name})"

    scale = variables.scale[piece.variable]
    knot = variables.center[piece.variable] + scale * piece.knot
    if abs(knot) < 1e-9 * abs(scale):
        knot = 0
    digits = 4 + max(int(np.log10(1 + abs(knot / scale))), 0)  # a year must not be rounded to a decade
    shown = f"{knot:.{digits}g}"
    less_knot = f"{name} {'+' if knot < 0 else '−'} {abs(knot):.{digits}g}"

    if piece.shape == LINE:
        return f"({less_knot})" if knot else name
    rises = (piece.shape in (ABOVE, RISE)) == (scale > 0)
    if piece.shape in (ABOVE, BELOW):
        return f"({name} {'>' if rises else '<'} {shown})"
    return f"max({less_knot}, 0)" if rises else f"max({shown} − {name}, 0)"


def _name(variable: int, variables: Variables, sample: Sample, covariates: Sequence[str]) -> str:
    if variable == TREATMENT:
        return sample.name
    source = variables.sources[variable]
    return "index" if source == INDEX else covariates[source]
