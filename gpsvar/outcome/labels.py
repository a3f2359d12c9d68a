"""A linear outcome model's terms, in the names and units of the user's columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.products import ABOVE, AT, BELOW, CURVE, INDEX, LINE, RISE, Piece, Product, Variables
from gpsvar.outcome.basis import Basis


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
