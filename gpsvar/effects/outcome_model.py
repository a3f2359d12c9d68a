"""The default outcome model, for one arm of a binary treatment or along a dose."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import BSpline

from gpsvar.data.records import Outcome
from gpsvar.effects.basis import Basis, Factor, Term
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import product
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.numerics.splines import bspline_basis

MAX_COLUMNS = 2000


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """A fitted generalized linear model for the outcome."""

    basis: Basis  # over all rows, fitted or not
    coef: FloatArray
    information: FloatArray  # with the ridge; singular where columns are collinear
    eta: FloatArray
    description: str
    weights: FloatArray  # of the fit: those given, times person-time, and zero where the outcome is missing
    ridge: FloatArray


def fit_outcome_model(outcome: Outcome, weights: FloatArray, dose: FloatArray | None = None) -> OutcomeModel:
    """Fit the outcome on the rows of positive weight, and predict it for all. `dose` is standardized."""
    family, y, used = outcome.family, outcome.values, (weights > 0) & outcome.observed
    unit, weights = weights[used].mean(), weights * outcome.person_time * used
    x = np.empty((len(y), 0)) if outcome.covariates is None else outcome.covariates.values
    plain = np.empty(0, bool) if outcome.covariates is None else outcome.covariates.plain
    center, scale = mean_and_sd(x, weights)
    varies = scale > 1e-12 * np.abs(center)
    size = float(used.sum())
    if family.name != "gaussian":
        events = float(y[used] @ outcome.person_time[used])
        size = min(events, size - events if family.name == "binomial" else size)
    linear = [Term((Factor(j),)) for j in np.flatnonzero(varies)]
    squares = (
        [] if outcome.as_written else [Term(t.factors * 2) for t in linear if plain[t.factors[0].column]]
    )
    products = [] if dose is None else [Term(t.factors, 1) for t in linear]
    terms, description = [Term(), *linear], "the covariates"
    for extra, words in ((squares, ", their squares"), (products, ", their products with the dose")):
        if min(size / 2.5 - 4, MAX_COLUMNS) < len(terms) + len(extra):
            break
        terms, description = terms + extra, description + words * bool(extra)
    spline = None
    if dose is not None:
        shares = np.linspace(0, 1, round(size**0.2) + 2)
        knots = (
            quantile(dose, shares, weights) + np.interp(shares, [0, 1], quantile(dose, [0.01, 0.99], weights))
        ) / 2
        knots[[0, -1]] = dose.min(), dose.max()
        spline = bspline_basis(knots)
        spline = BSpline(spline.t, 3 * spline.c, 3)
    basis = Basis(x, center, np.where(varies, scale, 1), tuple(terms), dose, spline)
    ridge, start = np.zeros(basis.shape[1]), np.zeros(basis.shape[1])
    if family.name != "gaussian":
        ridge[1:] = 0.25 * unit
        start[0] = family.link(
            np.clip(np.average(y, weights=weights), 1e-300, 1 - 1e-16 if family.name == "binomial" else None)
        )
    else:
        start[0] = np.average(y, weights=weights)
    fit = fit_glm(basis, y, weights, family, start=start, ridge=ridge)
    return OutcomeModel(
        basis, fit.coef, fit.information, product(basis, fit.coef), description, weights, ridge
    )
