"""The outcome model of the terms that the user wrote, by maximum likelihood."""

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.records import Outcome, Sample
from gpsvar.effects.models.basis import Basis, standardized_dose
from gpsvar.effects.models.linear import LinearModel, Training
from gpsvar.numerics.arrays import BoolArray
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import WEAK_PRIOR
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.numerics.products import Piece, Variables
from gpsvar.numerics.splines import natural_spline


def written_model(sample: Sample, outcome: Outcome, *, rows: BoolArray | bool = True) -> LinearModel:
    """The terms on some of the rows; and if the treatment varies among them, a natural cubic spline in it."""
    training = Training(sample, outcome, rows)
    data, x = training.data, training.covariates.values
    center, scale = np.column_stack([mean_and_sd(sample.treatment, data.weights), mean_and_sd(x, data.weights)])
    varies = scale > 1e-12 * np.abs(center)
    limits = np.broadcast_to([-np.inf, np.inf], (len(scale), 2))
    variables = Variables(
        (sample.treatment, *x.T), np.arange(-1, x.shape[1]), center, np.where(varies, scale, 1), limits
    )
    basis = Basis(variables, ((), *((Piece(j),) for j in np.flatnonzero(varies).tolist())))
    note = f"The outcome model has the terms written, {' + '.join(training.covariates.terms) or 1},"
    if varies[0]:
        spline = natural_spline(standardized_dose(variables), data.weights, round(data.size**0.2) + 1)
        basis = Basis(variables, basis.terms, spline)
        note += f" and a natural cubic spline in {sample.name} on {len(spline.x)} knots."
    else:
        note += " in each arm."

    model, notes = LinearModel(training, basis), [note]
    if data.family is GAUSSIAN:
        _check_rows(model)
    elif _separated(model):
        unit = outcome.event_size * (data.weights @ sample.weights) / data.weights.sum()
        model = LinearModel(training, basis, penalty=unit / WEAK_PRIOR * (np.arange(basis.shape[1]) > 0))
        notes.append("Those terms separate the outcomes, so they have a weak ridge. Write fewer, or use the default.")
    model.notes = tuple(notes)
    return model


def _check_rows(model: LinearModel) -> None:
    """Refuse a fit that passes through every row: its residuals would claim that there is no noise."""
    if (rows := np.count_nonzero(model.weights)) <= model.rank:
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
