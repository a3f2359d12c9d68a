"""Covariates in a form that a change of origin leaves as it is."""

import numpy as np

from gpsvar.data.matrix import Column
from gpsvar.data.records import Sample
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.linalg import COLLINEAR, Standardized, cross, gram, inverse, product


def origin_free(sample: Sample) -> FloatArray:
    """The covariates, with each square or interaction less its regression on the simpler terms within it.

    Adding c to x adds 2c·x to its square. The columns span the same space, but whatever weighs them one by one,
    as a ridge or a mean imbalance does, would change.
    """
    columns, x = sample.covariates.columns, sample.covariates.values
    free = x
    for j, column in enumerate(columns):
        if not (simpler := _simpler(column, columns)):
            continue
        if free is x:
            free = x.copy(order="F")
        basis = Standardized(np.vstack([np.ones(len(x)), x.T[simpler]]).T)
        centred = x[:, j] - x[:, j].mean()
        coef = inverse(gram(basis, sample.weights)) @ cross(basis, sample.weights * centred)
        rest = centred - product(basis, coef)
        free[:, j] = rest if rest @ rest > COLLINEAR * (centred @ centred) else 0
    return free


def _simpler(column: Column, columns: tuple[Column, ...]) -> list[int]:
    if column.plain or all(factor.levels is not None for factor, _ in column.parts):
        return []
    order = _order(column)
    return [k for k, other in enumerate(columns) if _order(other) < order and other.made_of <= column.made_of]


def _order(column: Column) -> tuple[int, bool]:
    return len(column.parts), not all(factor.expression.bare for factor, _ in column.parts)
