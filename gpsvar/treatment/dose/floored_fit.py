"""The fit of a linear g, which may cross zero.

The likelihood then has many modes and no upper bound. A floor added to the variance bounds and smooths it,
and the floor is lowered in stages so that each fit starts in the basin of the next.
"""

from dataclasses import replace

import numpy as np

from gpsvar.numerics.arrays import FloatArray, blocks
from gpsvar.numerics.families import normal_log_density
from gpsvar.numerics.linalg import inverse_root, product
from gpsvar.numerics.standardized import Whitened
from gpsvar.treatment.dose.equations import DoseEquations
from gpsvar.treatment.dose.iwls import Root, climb
from gpsvar.treatment.dose.variance_forms import LinearForm

FLOORS = (1, 0.3, 0.09, 0.027, 0.01)  # as shares of the least-squares residual variance
MAX_SPECTRAL_COLUMNS = 40  # the spectral start regresses on every product of two columns


def fit_linear(equations: DoseEquations, form: LinearForm) -> Root:
    """The exact fit if g stays clear of zero and loses little by it, or else the floored one."""
    n, flat = len(equations), form.z.regress(np.ones(len(equations)))
    starts = [flat]
    if 1 < len(flat) <= MAX_SPECTRAL_COLUMNS:
        starts.append(_spectral_start(form.z, equations.residuals))
    zeros = np.zeros(equations.x.shape[1])
    fits = [_lower_floor(equations, form, np.append(zeros, start)) for start in starts]
    best = max(fits, key=lambda root: (root.converged, root.value))

    if product(form.z, flat).min() > 0:
        positive = LinearForm(form.z, form.unit, form.has_sigma, positive=True)
        exact = climb(replace(equations, form=positive), np.append(zeros, flat))
        sd = exact.equations.fitted(exact.coef)[1]
        clear = sd.min() > 1e-4 * np.sqrt(equations.weights @ sd**2 / n)
        if exact.converged and clear and _loglike(exact) > _loglike(best) - np.log(n):
            best = replace(exact, equations=equations)
    return _with_sign(best, form)


def _lower_floor(equations: DoseEquations, form: LinearForm, coef: FloatArray) -> Root:
    iterations = 0
    for floor in FLOORS:
        floored = replace(equations, form=LinearForm(form.z, form.unit, form.has_sigma, floor))
        root = climb(floored, coef, tolerance=None if floor == FLOORS[-1] else 1e-5 * len(equations))
        coef, iterations = root.coef, iterations + root.iterations
    return replace(root, iterations=iterations)


def _spectral_start(z: Whitened, residuals: FloatArray) -> FloatArray:
    """E(r²) = z'γγ'z, so γ is near the leading eigenvector of the regression of r² on zz'."""
    n, q = z.shape
    whiten = inverse_root(z.products / n)
    i, j = np.triu_indices(q)
    # With this scale, the least norm of the coefficients is that of the matrix, which no rotation changes.
    scale = np.where(i == j, 1, np.sqrt(2))
    products, target = np.zeros((len(i), len(i))), np.zeros(len(i))
    for rows in blocks(n):
        white = whiten @ z[rows].T
        pairs = white[i] * white[j] * scale[:, None]
        products += (pairs * z.weights[rows]) @ pairs.T
        target += pairs @ (z.weights[rows] * residuals[rows] ** 2)
    root = inverse_root(products)
    matrix = np.zeros((q, q))
    matrix[i, j] = matrix[j, i] = root @ root @ target / scale
    values, vectors = np.linalg.eigh(matrix)
    return whiten @ vectors[:, -1] * np.sqrt(values[-1])


def _loglike(root: Root) -> float:
    return float(root.equations.weights @ normal_log_density(*root.equations.fitted(root.coef)))


def _with_sign(root: Root, form: LinearForm) -> Root:
    """γ and −γ fit alike. Make σ positive, or with no intercept the term that contributes most."""
    z, p = root.equations.z, root.equations.x.shape[1]
    gamma = form.to_raw @ root.coef[p:]
    sizes = np.abs(gamma) * np.sqrt(np.einsum("i,ij,ij->j", root.equations.weights, z, z))
    sign = -1 if gamma[-1 if form.has_sigma else sizes.argmax()] < 0 else 1
    return replace(root, coef=np.append(root.coef[:p], sign * root.coef[p:]))
