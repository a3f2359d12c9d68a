"""The outcome model of the terms that the user wrote, by maximum likelihood."""

from dataclasses import replace

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import BoolArray, FloatArray, to_array
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import WEAK_PRIOR
from gpsvar.numerics.matrices import is_sparse
from gpsvar.numerics.moments import mean_and_sd, more_than_two_values
from gpsvar.numerics.splines import NaturalSpline, natural_spline
from gpsvar.outcome.basis import Basis, SparseTerms, jump_at, standardized_dose
from gpsvar.outcome.glm import LinearModel, Training
from gpsvar.outcome.terms import Piece, Variables
from gpsvar.report.formats import abridged

TIE_BREAK = 1e-10  # a ridge's share of the information


class Ridged(LinearModel):
    """Under the weak ridge."""

    def __init__(self, training: Training, basis: Basis) -> None:
        super().__init__(training, basis, penalty=weak_ridge(training, basis))

    def describe(self) -> ModelDescription:
        return replace(super().describe(), weak_ridge=True)


def written_model(
    sample: Sample,
    outcome: Outcome,
    *,
    rows: BoolArray | bool = True,
    straight: bool = False,
    heap: float | None = None,
) -> LinearModel:
    """The terms on some of the rows; and if the treatment varies among them, a spline in it, or a `straight` line."""
    training = Training(sample, outcome, rows)
    data, basis = training.data, written_basis(training, heap=None if straight else heap)
    if straight:
        basis = replace(basis, spline=None)
    note = f"the terms written, {' + '.join(abridged(training.covariates.terms)) or 1},"
    if isinstance(basis.spline, NaturalSpline):
        note += f" a jump after {heap:g}," if np.isfinite(basis.bounds).any() else ""
        note += f" and a natural cubic spline in {sample.name} on {len(basis.spline.knots)} knots."
    else:
        note += f" and a line in {sample.name}." if straight else " in each arm."

    model = Ridged(training, basis) if data.beyond_range else _unpenalized(training, basis)
    notes = [fact("Outcome model", note)]
    if data.family is GAUSSIAN:
        _check_rows(model)
    elif not data.beyond_range and _separated(model):
        model = Ridged(training, basis)
        notes.append(
            Note(
                "The outcome model's terms separate the outcomes, so they have a weak ridge penalty. Write fewer, "
                "or use the default.",
                Severity.CAUTION,
            )
        )
    model.notes = tuple(notes)
    return model


def written_basis(training: Training, *, products: bool = False, heap: float | None = None) -> Basis:
    """A line in each variable that varies, a spline in a dose and a jump at its `heap`.

    With `products`, also each covariate times the treatment.
    """
    data, covariates, treatment = training.data, training.covariates, training.sample.treatment
    center, scale = np.column_stack(
        [mean_and_sd(treatment, data.weights), mean_and_sd(covariates.values, data.weights)]
    )
    varies, dense = scale > 1e-12 * np.abs(center), np.r_[True, ~is_sparse(covariates.values)]
    crossed = np.full(len(scale) - 1, products and varies[0])
    sparse = SparseTerms.of(covariates, (varies & ~dense)[1:], scale[1:], crossed)
    center, scale, varies = center[dense], np.where(varies, scale, 1)[dense], varies[dense]
    limits = np.broadcast_to([-np.inf, np.inf], (len(scale), 2))
    columns = (treatment, *to_array(covariates.narrow().values).T)
    variables = Variables(columns, np.flatnonzero(dense) - 1, center, scale, limits)
    variables = training.with_arms(variables)
    own, lines = variables.treatments if varies[0] else (), [Piece(1 + j) for j in np.flatnonzero(varies[1:]).tolist()]
    pairs = [(piece, line) for piece in own for line in lines] if products else []
    spline, jump = None, jump_at(heap, variables, data)
    if varies[0] and not training.sample.levels and more_than_two_values(treatment):
        spline = natural_spline(standardized_dose(variables), jump.weights, round(jump.size**0.2) + 1)
    terms = ((), *((line,) for line in (*own, *lines)), *pairs, *jump.terms)
    return Basis(variables, terms, spline, jump.bounds, sparse)


def weak_ridge(training: Training, basis: Basis) -> FloatArray:
    """A penalty that only stops separation, on all but the constant."""
    weights = training.data.weights
    unit = training.outcome.event_size * (weights @ training.sample.weights) / weights.sum()
    return unit / WEAK_PRIOR * (np.arange(basis.shape[1]) > 0)


def _unpenalized(training: Training, basis: Basis) -> LinearModel:
    """Of equally good fits, that with the least coefficients, so that a level which these rows lack is average.

    A dense solve finds that one. A sparse one would pass over some level, and give its effect to the absent ones.
    """
    if basis.sparse is None:
        return LinearModel(training, basis)
    data = training.data
    information = data.weights.sum() * data.family.variance(data.family.inside(np.array([data.mean])))
    return LinearModel(training, basis, penalty=TIE_BREAK * information * (np.arange(basis.shape[1]) > 0))


def _check_rows(model: LinearModel) -> None:
    """Refuse a fit that passes through every row: its residuals would claim that there is no noise."""
    if (rows := np.count_nonzero(model.weights)) <= round(model.rank - model.penalty @ model.inverse.diagonal()):
        name = model.training.outcome.name
        raise InputError(
            f"The outcome model for {name!r} needs more rows than parameters, but has {counted(rows)} for "
            f'{len(model.coef):,}. Write fewer terms, or use the default, "{name}".'
        )


def _separated(model: LinearModel) -> bool:
    """Whether the likelihood has no maximum, in a way that leaves the errors nothing to go by.

    A level with no events is fitted exactly too, but does no harm.
    """
    y, family = model.training.data.y, model.family
    rare = y > 0 if model.training.data.mean <= family.highest / 2 else y < 1
    exact = np.abs(model.residuals) < 1e-6 * model.training.outcome.event_size / model.training.outcome.person_time
    return bool(np.mean(exact[rare & (model.weights > 0)]) > 0.1)
