"""The default outcome model, for one arm of a binary treatment or along a dose."""

from dataclasses import replace

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.records import Outcome
from gpsvar.effects.basis import Basis, Factor, Term
from gpsvar.effects.dose_spline import pilot_spline, smooth_spline
from gpsvar.effects.fitted_model import RIDGE, OutcomeModel, Problem
from gpsvar.effects.selection import add_terms, candidate_terms
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.moments import mean_and_sd

__all__ = ["OutcomeModel", "fit_outcome_model"]

MAX_TERMS = 2000
MAX_UNTESTED = 400  # beyond this many terms, squares and products must earn their place one by one


def fit_outcome_model(
    outcome: Outcome,
    weights: FloatArray,
    dose: FloatArray | None = None,
    *,
    clusters: IntArray | None = None,
    offset: FloatArray | None = None,
) -> OutcomeModel:
    """Fit the outcome on the rows of positive weight, and predict it for all.

    The model has the covariates; their squares, and their products with the dose, if there are rows enough;
    whichever bends and other products the data call for; and a smoothed spline in `dose`, which is
    standardized. `clusters` keep shared noise from being taken for any of these.
    """
    assert outcome.covariates is not None
    x, plain = outcome.covariates.values, outcome.covariates.plain
    used = (weights > 0) & outcome.observed & (outcome.person_time > 0)
    unit, size = float(weights[used].mean()), _size(outcome, used)
    weights = weights * outcome.person_time * used
    problem = Problem(outcome, weights, 0.0 if outcome.family.name == "gaussian" else RIDGE * unit, clusters, offset)

    center, scale = mean_and_sd(x, weights)
    varies = scale > 1e-12 * np.abs(center)
    scale = np.where(varies, scale, 1)
    columns, most = np.flatnonzero(varies).tolist(), int(min(size / 2.5 - 4, MAX_TERMS))
    terms, words = [Term(), *(Term((Factor(j),)) for j in columns)], ["the covariates"]
    squares = [Term((Factor(j), Factor(j))) for j in columns if plain[j] and not outcome.as_written]
    products = [Term((Factor(j),), 1) for j in columns if dose is not None]
    untested = min(most if outcome.family.name == "gaussian" else size / 5 - 4, MAX_UNTESTED)
    for extra, phrase in ((squares, "their squares"), (products, "their products with the dose")):
        if len(terms) - 1 + len(extra) > untested:
            break
        terms, words = terms + extra, words + [phrase] * bool(extra)
    spline = None
    if dose is not None:
        terms, spline = [*terms, Term(power=1)], pilot_spline(dose, weights, size)
        words.insert(0, "a smoothed spline in the dose")

    # One outlier's square or product could swamp the population's mean: if it was not fitted, or through exp.
    poisson = outcome.family.name == "poisson"
    fences = (_fences(x, used, trim=poisson) - center) / scale if poisson or not used.all() else None
    basis = Basis(x, center, scale, tuple(terms), fences, dose, spline)
    model = problem.fit(basis, _constant_fit(outcome, weights, unit))
    _check_rows(model, int(used.sum()))
    model = add_terms(model, candidate_terms(model, columns, plain), size, most)
    if dose is not None:
        model = smooth_spline(model)
    added = dict.fromkeys(term.label(outcome.covariates.names) for term in model.basis.terms[len(terms) :])
    description = " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
    return replace(model, description=description + f"; the data added {', '.join(added)}" * bool(added))


def _size(outcome: Outcome, used: BoolArray) -> float:
    """What limits the model's size: the rows, or the events, or the rows without an event."""
    rows = float(used.sum())
    if outcome.family.name == "gaussian":
        return rows
    events = round(float(outcome.values[used] @ outcome.person_time[used]), 6)
    return max(min(events, rows - events if outcome.family.name == "binomial" else rows), 1)


def _fences(x: FloatArray, used: BoolArray, *, trim: bool) -> FloatArray:
    """The range of each column on the rows used, or of its central 98%, widened by half at each end."""
    rows = np.flatnonzero(used)
    cut = min(len(rows) // 100 + 1, (len(rows) - 1) // 2) * trim
    columns = (column.take(rows) for column in x.T)
    ends = [np.sort(column)[[cut, -1 - cut]] if cut else (column.min(), column.max()) for column in columns]
    low, high = np.reshape(ends, (-1, 2)).T
    return np.array([low - (high - low) / 2, high + (high - low) / 2])


def _constant_fit(outcome: Outcome, weights: FloatArray, unit: float) -> FloatArray:
    """The intercept to start from, with half an event added to keep it finite."""
    name = outcome.family.name
    events = weights @ outcome.values + unit / 2 * (name != "gaussian")
    return outcome.family.link(np.array([events / (weights.sum() + unit * (name == "binomial"))]))


def _check_rows(model: OutcomeModel, rows: int) -> None:
    """Refuse a fit that passes through every row: its residuals would claim that there is no noise."""
    if not model.problem.ridge and rows <= model.rank:
        name = model.problem.outcome.name
        raise InputError(
            f"The outcome model for {name!r} needs more rows than parameters, but has {counted(rows)} for "
            f'{len(model.coef):,}. Name fewer terms, as in "{name} ~ x1 + x2", or none, with "{name} ~ 1".'
        )
