"""Covariates in a form that a change of origin leaves as it is."""

from dataclasses import replace

import numpy as np

from gpsvar.data.formula.matrix import Column
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import to_array
from gpsvar.numerics.linalg import COLLINEAR, cross, gram, inverse, product
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.partly_sparse import Block, PartlySparse
from gpsvar.numerics.standardized import Standardized


def origin_free(sample: Sample) -> Block:
    """The covariates, with each dense square or interaction less its regression on the simpler terms within it.

    Adding c to x adds 2c·x to its square. The columns span the same space, but whatever weighs them one by one,
    as a ridge or a mean imbalance does, would change.
    """
    narrow, x = sample.covariates.narrow(), sample.covariates.values
    columns, dense = narrow.columns, to_array(narrow.values)
    free = dense
    for j, column in enumerate(columns):
        if not (simpler := _simpler(column, columns)):
            continue
        if free is dense:
            free = dense.copy(order="F")
        basis = Standardized(side_by_side(np.ones(len(x)), dense[:, simpler]))
        centred = dense[:, j] - dense[:, j].mean()
        coef = inverse(gram(basis, sample.weights)) @ cross(basis, sample.weights * centred)
        rest = centred - product(basis, coef)
        free[:, j] = rest if rest @ rest > COLLINEAR * (centred @ centred) else 0
    return replace(x, dense=free) if isinstance(x, PartlySparse) else free


def _simpler(column: Column, columns: tuple[Column, ...]) -> list[int]:
    if column.plain or all(factor.levels is not None for factor, _ in column.parts):
        return []
    order = _order(column)
    return [k for k, other in enumerate(columns) if _order(other) < order and other.made_of <= column.made_of]


def _order(column: Column) -> tuple[int, bool]:
    return len(column.parts), not all(factor.expression.bare for factor, _ in column.parts)
