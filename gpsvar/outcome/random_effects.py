"""The searched model's large factors and rare flags, which are random effects: too many to search.

A large factor's levels share one prior variance, their products with the treatment another, and the flags a third.
Shrinking a level's effect would let its confounding back in. So the model also has, unshrunk, these columns' part in
a regression of the treatment: for a factor, about each level's mean. Beside that, the treatment's coefficient is
that of fixed effects, however far the levels are shrunk (Mundlak 1978).
"""

from dataclasses import dataclass, replace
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
from gpsvar.outcome.basis import Basis, SparseCoding, SparseTerms
from gpsvar.outcome.glm import LinearModel, Regressors, Training
from gpsvar.outcome.model import Inputs
from gpsvar.outcome.terms import Piece

MOST_SEARCHED = 20  # levels of one factor, or flags among many (test_a_strong_flag_may_change_the_effect)
MANY_FLAGS = 100
MOST_STEPS = 10  # of the fixed point for the prior variances
PRIOR_DF = 5  # with which a level's variance is drawn toward the common one. From 2 to 15 do as well
# Of a dose, whose means in each level are adjusted for (test_sites_that_confound_a_bend_leave_a_flat_curve_straight).
BENDS = 2


def random_columns(covariates: Matrix) -> BoolArray:
    """The levels of large factors, and rare flags if they are many."""
    levels = _factor_numbers(covariates) > 0
    if np.count_nonzero(~levels) < MANY_FLAGS:
        return levels
    flags = ~levels & (departures(covariates.values) <= FILLED * len(covariates.values))
    return levels | flags if flags.sum() >= MANY_FLAGS else levels


class RandomEffects:
    """What a search needs where there are `random_columns`.

    Its `training` has the other covariates, the strongest flags, and what the random columns say of the treatment.
    The `first_fit` is of the rest, if any are left.
    """

    def __init__(self, whole: Training, *, dose: bool) -> None:
        covariates = whole.covariates
        factor = _factor_numbers(covariates)
        random = random_columns(covariates)
        coding = SparseCoding.of(covariates.values, random)
        x = PartlySparse.of(coding.departures(covariates.values))
        is_level = factor[random] > 0

        stays_random = np.ones(x.shape[1], dtype=bool)
        if not is_level.all():
            flags = np.flatnonzero(~is_level)
            stays_random[flags[_strongest_flags(whole.on(Regressors(~random)), x.sparse[:, flags])]] = False
        searched = ~random
        searched[coding.columns[~stays_random]] = True

        mean_coef, residuals = _treatment_regression(whole, covariates.as_dense(~random), x, dose=dose)
        log_spreads = None
        if dose and is_level.any():  # shrinkage draws the levels' slopes toward those of the levels with most spread
            members = x.sparse[:, np.flatnonzero(is_level)].astype(bool)
            log_spreads = np.zeros(x.shape[1])
            log_spreads[is_level] = _log_spreads(members, residuals, whole.data.weights)
        self.training = whole.on(
            LevelRegressors(
                searched,
                tuple(whole.sample.expected),
                treatment=whole.sample.name,
                coding=coding,
                mean_coef=mean_coef,
                log_spreads=log_spreads,
            )
        )

        self.first_fit = None
        if stays_random.any():
            ranges = x.max() - x.min()
            scale = np.where(ranges > 0, ranges, 1)[stays_random]
            terms = SparseTerms.of(covariates, coding.select(stays_random), scale, is_level[stays_random])
            self.first_fit = _first_fit(self.training, terms, factor[random][stays_random])


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelRegressors(Regressors):
    """With what the random columns say of the treatment: a dose's spread in the row's levels, and its means there."""

    treatment: str  # its name
    coding: SparseCoding  # of the random columns
    mean_coef: dict[str, FloatArray]  # theirs, in a regression of each function of the treatment
    log_spreads: FloatArray | None  # for each of them. A row has the sum over its levels

    def added(self, rows: Inputs) -> list[FloatArray]:
        x = self.coding.departures(rows.covariates)
        spread = [] if self.log_spreads is None else [x.astype(bool) @ self.log_spreads]
        return [*spread, *super().added(rows), *(x @ coef for coef in self.mean_coef.values())]

    @property
    def added_names(self) -> list[str]:
        spread = [] if self.log_spreads is None else [f"spread({self.treatment})"]
        return [*spread, *self.expected, *(f"mean({name})" for name in self.mean_coef)]

    @property
    def unshrunk(self) -> int:
        return len(self.expected) + len(self.mean_coef)


@dataclass(frozen=True, eq=False)
class FirstFit:
    """Of the random effects, beside a line in each other regressor. It sets their priors for good."""

    terms: SparseTerms
    coef: FloatArray
    penalty: FloatArray
    pull: FloatArray  # as in `Allowance`
    predictor: FloatArray  # their part in each row's linear predictor

    @property
    def note(self) -> str:
        levels = counted(len(self.terms.names), "level")
        return fact("Outcome model", f"{levels} or rare flags are random effects, beside their mean treatment.")


def _first_fit(training: Training, terms: SparseTerms, factor: IntArray) -> FirstFit:
    """`factor` numbers the large factor of each of the terms' columns, and is zero for a flag."""
    model = _lines(training, terms)
    places = terms.places(len(model.basis.variables.treatments))
    is_product = np.arange(len(places)) >= len(factor)
    coef, prior = _shrunk(model, groups=2 * factor[places] + is_product)
    predictor = product(replace(model.basis, terms=((),)), np.r_[0, coef])
    return FirstFit(terms, coef, model.dispersion / prior, model.dispersion / np.sqrt(prior), predictor)


def _shrunk(model: LinearModel, groups: IntArray) -> tuple[FloatArray, FloatArray]:
    """The sparse terms' coefficients and prior variances, of which each of the `groups` has one.

    They come from MacKay's (1992) fixed point, on the quadratic likelihood about the model's fit: a group's variance
    is its sum of squared coefficients over its degrees of freedom.
    """
    random = model.basis.sparse_columns
    least = model.dispersion / model.precision.sum()
    most = 1e6 * least * len(model.fitted)

    penalty = model.penalty.copy()
    bread = model.inverse
    coef = model.coef[random]
    for _ in range(MOST_STEPS):
        freedom = 1 - (penalty * bread.diagonal())[random]
        prior = over(np.bincount(groups, coef**2), np.bincount(groups, freedom))[groups].clip(least, most)
        if np.allclose(model.dispersion / prior, penalty[random], rtol=0.2, atol=0):
            break
        penalty[random] = model.dispersion / prior
        change = penalty - model.penalty
        bread = inverse(with_ridge(model.information, change))
        coef = (model.coef - bread @ (change * model.coef))[random]
    return coef, prior


def _factor_numbers(covariates: Matrix) -> IntArray:
    """For each column, a number for its term if that is a large one, and else zero."""
    numbers = np.zeros(len(covariates.columns), np.intp)
    large = [columns for columns in covariates.terms.values() if len(columns) > MOST_SEARCHED]
    for number, columns in enumerate(large, start=1):
        numbers[columns] = number
    return numbers


def _lines(training: Training, sparse: SparseTerms | None = None) -> LinearModel:
    """A line in each variable, under a weak prior."""
    variables = training.variables()
    pieces = (*variables.treatments, *map(Piece, range(1, len(variables))))
    basis = Basis(variables, ((), *((piece,) for piece in pieces)), sparse=sparse)
    if training.data.family is GAUSSIAN:
        return LinearModel(training, basis, penalty=np.r_[0, np.ones(basis.shape[1] - 1)])
    return LinearModel(training, basis, penalty=WEAK_PRIOR * training.weak_ridge(basis))


def _strongest_flags(others: Training, flags: Any) -> IntArray:
    """Those that best explain what the other covariates leave, alone or times the treatment."""
    model = _lines(others)
    scores = model.weights * model.residuals
    treatments = np.array(list(others.sample.indicators.values()))
    deviations = treatments - np.average(treatments, axis=1, weights=model.weights)[:, None]
    return strongest(flags, np.vstack([scores, scores * deviations]), MOST_SEARCHED)


def _treatment_regression(
    training: Training, others: Matrix, x: PartlySparse, *, dose: bool
) -> tuple[dict[str, FloatArray], FloatArray]:
    """The coefficients of the random columns `x` for each function of the treatment, and the first one's residuals.

    The functions are the arms' indicators, or a dose and its bends. The rows are all those with an outcome, as a
    model of one arm needs the mean of all the arms. No row counts by its person-time, which an event may have ended.
    """
    sample = training.sample
    weights = sample.weights * training.outcome.observed
    functions = sample.indicators
    if dose and more_than_two_values(sample.treatment[weights > 0]):
        bends = natural_spline(sample.treatment, weights, BENDS + 1)(sample.treatment)
        functions |= {f"bend {k} of {sample.name}": bend for k, bend in enumerate(bends.T, start=1)}
    responses = np.column_stack(list(functions.values()))
    responses = responses - np.average(responses, axis=0, weights=weights)

    matrix = side_by_side(np.ones(len(x)), others.values, x)
    columns = Standardized(matrix)
    products = gram(columns, weights)
    is_random = np.arange(matrix.shape[1]) >= matrix.shape[1] - x.shape[1]
    # Levels add up to the constant, and the small ridge says how they share it.
    bread = inverse(with_ridge(products, 1e-6 * products.diagonal() * is_random))
    coef = bread @ cross(columns, weights[:, None] * responses)
    residuals = responses[:, 0] - product(columns, coef[:, 0])

    of_random = (coef / columns.scale[:, None])[is_random]
    varies = np.ptp(responses[weights > 0], axis=0) > 0
    return {name: of_random[:, k] for k, name in enumerate(functions) if varies[k]}, residuals


def _log_spreads(members: Any, residuals: FloatArray, weights: FloatArray) -> FloatArray:
    """For each level, the log of its moderated variance (Smyth 2004) over the common one.

    A plain variance would mostly tell small levels from large, and let in the confounding between the small.
    """
    rows = (1.0 * (weights > 0)) @ members
    df = np.maximum(rows - 1, 0)
    squares = rows * over((weights * residuals**2) @ members, weights @ members)
    relative_squares = over(squares * df.sum(), squares.sum())
    return np.log((relative_squares + PRIOR_DF) / (df + PRIOR_DF))
