"""A column that only seems to be a combination of the others, as the cube of a calendar year does."""

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.matrix import Matrix
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.linalg import Square, cross, product, solve
from gpsvar.numerics.matrices import is_sparse

ROUNDING = 1e-12  # of a sum of doubles, relative to its terms, with room to spare


def check_redundant(matrix: Matrix, keep: BoolArray, products: Square) -> None:
    """Refuse to leave out a column that the kept ones do not reproduce. `products` is the standardized X'X."""
    scaled = matrix.standardized
    sizes = np.hypot(1, scaled.center / scaled.scale)  # of the raw values, on which the rounding depends
    in_use = {name for column, kept in zip(matrix.columns, keep, strict=True) if kept for name in column.made_of}
    for j in np.flatnonzero(~keep & ~scaled.constant & ~is_sparse(matrix.values)):
        column = matrix.columns[j]
        if all(factor.levels is not None for factor, _ in column.parts):
            continue
        # A term computed here is exact. A stored column may have been rounded, by an amount known only if it is whole.
        computed = column.made_of <= in_use
        if not computed and np.any(matrix.values[:, j] % 1):
            continue
        coef, residual = _regress(matrix, int(j), keep, products)
        if residual > max(ROUNDING * np.abs(coef) @ sizes, 0 if computed else 1 / scaled.scale[j]):
            raise InputError(
                f"{column.name!r} is too close to a combination of the other terms to be fitted, but it is not one, so "
                "leaving it out would change the model. For powers or products of a number far from zero, such as a "
                "year, write poly(year, 3) or center(year). Otherwise look for a wild value, or take the term out."
            )


def _regress(matrix: Matrix, j: int, keep: BoolArray, products: Square) -> tuple[FloatArray, float]:
    """The combination of column j and the kept ones that is nearest to zero, and its root mean square."""
    scaled, n, kept = matrix.standardized, len(matrix.values), np.flatnonzero(keep)
    coef = 1.0 * (np.arange(len(keep)) == j)
    gradient = products @ coef
    for _ in range(3):  # iterative refinement, since the cross-products have lost half the digits
        coef[keep] -= solve(products[kept][:, kept], gradient[keep])
        residuals = product(scaled, coef)
        gradient = cross(scaled, residuals)
    return coef, float(np.sqrt(residuals @ residuals / n))
