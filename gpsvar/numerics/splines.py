"""Cubic B-splines."""

import numpy as np
from scipy.interpolate import BSpline

from gpsvar.numerics.arrays import FloatArray


def bspline_basis(knots: FloatArray) -> BSpline:
    """A function from values to their rows of the cubic B-spline basis. `knots` include both ends."""
    padded = np.concatenate([knots[:1].repeat(3), knots, knots[-1:].repeat(3)])
    return BSpline(padded, np.eye(len(knots) + 2), 3)
