"""The searched model's large factors and rare flags, which are random effects: too many to search."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpsvar.data.errors import counted
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.notes import fact
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, over
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import WEAK_PRIOR
from gpsvar.numerics.linalg import cross, gram, inverse, product, with_ridge
from gpsvar.numerics.matrices import departures, side_by_side
from gpsvar.numerics.moments import more_than_two_values
from gpsvar.numerics.partly_sparse import FILLED, PartlySparse
from gpsvar.numerics.screening import strongest
from gpsvar.numerics.splines import natural_spline
from gpsvar.numerics.standardized import Standardized
from gpsvar.outcome.basis import Basis, SparseTerms
from gpsvar.outcome.glm import LinearModel, Training
from gpsvar.outcome.terms import Piece
from gpsvar.outcome.written import weak_ridge

MOST_SEARCHED = 20  # levels of one factor, or flags among many
MANY_FLAGS = 100
MOST_STEPS = 10
PRIOR_DF = 5  # with which a level's variance is drawn toward the common one. From 2 to 15 do as well
BENDS = 2  # of a dose, whose means in each level are adjusted for


def random_columns(covariates: Matrix) -> BoolArray:
    """The levels of large factors, and rare flags if they are many."""
    levels, x = _groups(covariates) > 0, covariates.values
    if np.count_nonzero(~levels) < MANY_FLAGS:
        return levels
    flags = ~levels & (departures(x) <= FILLED * len(x))
    return levels | flags if flags.sum() >= MANY_FLAGS else levels


class RandomEffects:
    """A first fit of them, beside a line in each other covariate. The search gets `training` and `data`.

    A large factor's levels share one prior variance, their products with the treatment another, and the flags a third.
    The strongest flags are searched like other covariates instead.
    """

    def __init__(self, whole: Training, *, dose: bool) -> None:
        covariates, data = whole.covariates, whole.data
        groups, random = _groups(covariates), random_columns(covariates)
        others, x = covariates.as_dense(~random), covariates.as_sparse(random).values
        assert isinstance(x, PartlySparse)
        used, scale, levels = random.copy(), np.ones(len(random)), groups[random] > 0
        scale[random] = np.maximum(x.max() - x.min(), 1e-300)
        if (flags := np.flatnonzero(~levels)).size:
            used[np.flatnonzero(random)[flags[_strongest(whole.on(others), x, flags)]]] = False
        means, residuals = _treatment_means(whole, others, x, dose=dose)
        searched = covariates.as_dense(~used)
        if dose and levels.any():  # shrinkage draws the levels' slopes toward those of the levels with most spread
            spread = _log_spread(x.sparse[:, np.flatnonzero(levels)].astype(bool), residuals, data.weights)
            searched = searched.beside(f"spread({whole.sample.name})", spread)
        self.training, self.data = whole.on(searched).beside({**whole.sample.expected, **means}), data
        self.terms = SparseTerms.of(covariates, used, scale, groups > 0)
        if self.terms is not None:
            first = _lines(self.training, self.terms)
            places = self.terms.places(len(first.basis.variables.treatments))
            shared = 2 * groups[used][places] + (np.arange(len(places)) >= used.sum())
            self.coef, prior = _shrunk(first, shared)
            self.penalty, self.pull = first.dispersion / prior, first.dispersion / np.sqrt(prior)
            own = replace(first.basis, terms=((),))
            self.data = replace(data, offset=data.offset + product(own, np.r_[0, self.coef]))

    def fit_beside(self, basis: Basis, start: FloatArray, penalty: FloatArray) -> LinearModel:
        """With the terms that were found."""
        k = len(basis.terms)
        start, penalty = np.insert(start, k, self.coef), np.insert(penalty, k, self.penalty)
        return LinearModel(self.training, replace(basis, sparse=self.terms), start, penalty)

    @property
    def notes(self) -> list[str]:
        if self.terms is None:
            return []
        words = (
            f"{counted(len(self.terms.names), 'level')} or rare flags are random effects, beside their mean treatment."
        )
        return [fact("Outcome model", words)]


def _shrunk(model: LinearModel, groups: IntArray) -> tuple[FloatArray, FloatArray]:
    """The sparse terms' coefficients and prior variances, of which each of the `groups` has one.

    They come from MacKay's (1992) fixed point, on the quadratic likelihood about the model's fit.
    """
    own, least = model.basis.sparse_columns, model.dispersion / model.precision.sum()
    penalty, bread, coef = model.penalty.copy(), model.inverse, model.coef[own]
    for _ in range(MOST_STEPS):
        freedom = 1 - (penalty * bread.diagonal())[own]
        prior = over(np.bincount(groups, coef**2), np.bincount(groups, freedom))[groups]
        prior = prior.clip(least, 1e6 * least * len(model.fitted))
        if np.allclose(model.dispersion / prior, penalty[own], rtol=0.2, atol=0):
            break
        penalty[own] = model.dispersion / prior
        bread = inverse(with_ridge(model.information, penalty - model.penalty))
        coef = (model.coef - bread @ ((penalty - model.penalty) * model.coef))[own]
    return coef, prior


def _groups(covariates: Matrix) -> IntArray:
    """For each column, a number for its term if that is a large one, and else zero."""
    groups = np.zeros(len(covariates.columns), np.intp)
    for number, columns in enumerate((own for own in covariates.terms.values() if len(own) > MOST_SEARCHED), 1):
        groups[columns] = number
    return groups


def _lines(training: Training, sparse: SparseTerms | None = None) -> LinearModel:
    """A line in each variable, under a weak prior."""
    variables = training.variables()
    pieces = (*variables.treatments, *map(Piece, range(1, len(variables))))
    basis = Basis(variables, ((), *((piece,) for piece in pieces)), sparse=sparse)
    if training.data.family is GAUSSIAN:
        return LinearModel(training, basis, penalty=np.r_[0, np.ones(basis.shape[1] - 1)])
    return LinearModel(training, basis, penalty=WEAK_PRIOR * weak_ridge(training, basis))


def _strongest(dense: Training, x: PartlySparse, flags: IntArray) -> IntArray:
    """Those that best explain what the dense covariates leave, alone or times the treatment."""
    model = _lines(dense)
    scores, treatments = model.weights * model.residuals, np.array(list(dense.sample.indicators.values()))
    deviations = treatments - np.average(treatments, axis=1, weights=model.weights)[:, None]
    return strongest(x.sparse[:, flags], np.vstack([scores, scores * deviations]), MOST_SEARCHED)


def _treatment_means(
    training: Training, others: Matrix, x: PartlySparse, *, dose: bool
) -> tuple[dict[str, FloatArray], FloatArray]:
    """The random columns' part in a regression of the treatment on the rows with an outcome, and its residuals.

    For a factor that is about each level's mean. Beside it, the treatment's coefficient is that of fixed effects,
    however far the levels are shrunk (Mundlak 1978). So it is for each bend of a dose. A model of one arm needs the
    mean of all the arms. No row counts by its person-time, which an event may have ended.
    """
    sample, weights = training.sample, training.sample.weights * training.outcome.observed
    functions = sample.indicators
    if dose and more_than_two_values(sample.treatment[weights > 0]):
        bends = natural_spline(sample.treatment, weights, BENDS + 1)(sample.treatment)
        functions |= {f"bend {k} of {sample.name}": bend for k, bend in enumerate(bends.T, 1)}
    matrix, values = side_by_side(np.ones(len(x)), others.values, x), np.column_stack(list(functions.values()))
    columns, values = Standardized(matrix), values - np.average(values, axis=0, weights=weights)
    products = gram(columns, weights)
    # Levels add up to the constant, and the small ridge says how they share it.
    bread = inverse(with_ridge(products, 1e-6 * products.diagonal() * matrix.is_sparse))
    coef = bread @ cross(columns, weights[:, None] * values)
    means = x.sparse @ (coef / columns.scale[:, None])[-x.shape[1] :]
    varies = np.ptp(values[weights > 0], axis=0) > 0
    named = {f"mean({name})": mean for name, mean, kept in zip(functions, means.T, varies, strict=True) if kept}
    return named, values[:, 0] - product(columns, coef[:, 0])


def _log_spread(members: Any, residuals: FloatArray, weights: FloatArray) -> FloatArray:
    """For each row, the log of its level's moderated variance (Smyth 2004) over the common one; summed over factors.

    A plain variance would mostly tell small levels from large, and let in the confounding between the small.
    """
    rows = (1.0 * (weights > 0)) @ members
    squares, df = rows * over((weights * residuals**2) @ members, weights @ members), np.maximum(rows - 1, 0)
    return members @ np.log((over(squares * df.sum(), squares.sum()) + PRIOR_DF) / (df + PRIOR_DF))
