"""The outcome model of the terms that the user wrote, by maximum likelihood.

A dose gets a natural cubic spline beside them. Terms that separate the outcomes get a weak ridge.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import BoolArray, FloatArray, to_array
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.matrices import is_sparse
from gpsvar.numerics.moments import mean_and_sd, more_than_two_values
from gpsvar.numerics.splines import NaturalSpline, natural_spline
from gpsvar.outcome.basis import Basis, SparseCoding, SparseTerms, jump_at, standardized_dose
from gpsvar.outcome.glm import LinearModel, Training
from gpsvar.outcome.terms import Piece, Variables
from gpsvar.report.formats import abridged

# A ridge's share of the information (test_a_level_that_an_arm_or_a_subgroup_lacks_gets_the_same_average_effect).
TIE_BREAK = 1e-10
# The share of the rarer outcomes that must be fitted exactly for terms to count as separating them
# (test_written_terms_that_separate_get_a_weak_ridge).
SEPARATED = 0.1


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
    basis = replace(written_basis(training), spline=None) if straight else written_basis(training, heap=heap)
    note = _note(training, basis, straight=straight, heap=heap)
    if training.data.beyond_range:
        return Ridged(training, basis, [note])

    model = LinearModel(training, basis, penalty=_tie_break(training, basis), notes=[note])
    if outcome.family is GAUSSIAN:
        _check_rows(model)
    elif _separated(model):
        caution = Note(
            "The outcome model's terms separate the outcomes, so they have a weak ridge penalty. Write fewer, "
            "or use the default.",
            Severity.CAUTION,
        )
        return Ridged(training, basis, [note, caution])
    return model


class Ridged(LinearModel):
    """Written terms under the weak ridge."""

    def __init__(self, training: Training, basis: Basis, notes: Sequence[str] = ()) -> None:
        super().__init__(training, basis, penalty=training.weak_ridge(basis), notes=notes)

    def describe(self) -> ModelDescription:
        return replace(super().describe(), weak_ridge=True)


def written_basis(training: Training, *, products: bool = False, heap: float | None = None) -> Basis:
    """A line in each variable that varies, a spline in a dose and a jump at its `heap`.

    With `products`, also each covariate times the treatment.
    """
    data, covariates, treatment = training.data, training.covariates, training.sample.treatment
    # The first entry of each of these is the treatment's.
    center, sd = np.column_stack([mean_and_sd(treatment, data.weights), mean_and_sd(covariates.values, data.weights)])
    varies = sd > 1e-12 * np.abs(center)
    dense = np.r_[True, ~is_sparse(covariates.values)]
    treatment_varies = varies[0]

    variables = Variables(
        columns=(treatment, *to_array(covariates.narrow().values).T),
        sources=np.flatnonzero(dense) - 1,
        center=center[dense],
        scale=np.where(varies, sd, 1)[dense],
        limits=np.broadcast_to([-np.inf, np.inf], (dense.sum(), 2)),
    )
    variables = training.with_arms(variables)
    main_effects = variables.treatments if treatment_varies else ()
    lines = [Piece(1 + j) for j in np.flatnonzero(varies[dense][1:]).tolist()]
    pairs = [(effect, line) for effect in main_effects for line in lines] if products else []

    # The same terms, for the columns that are stored sparse.
    sparse = None
    in_sparse = (varies & ~dense)[1:]
    if in_sparse.any():
        crossed = np.full(in_sparse.sum(), products and treatment_varies)
        sparse = SparseTerms.of(covariates, SparseCoding.of(covariates.values, in_sparse), sd[1:][in_sparse], crossed)

    jump = jump_at(heap, variables, data)
    spline = None
    if treatment_varies and not training.sample.levels and more_than_two_values(treatment):
        spline = natural_spline(standardized_dose(variables), jump.weights, round(jump.size**0.2) + 1)
    terms = ((), *((piece,) for piece in (*main_effects, *lines)), *pairs, *jump.terms)
    return Basis(variables, terms, spline, jump.bounds, sparse)


def _note(training: Training, basis: Basis, *, straight: bool, heap: float | None) -> str:
    name = training.sample.name
    words = f"the terms written, {' + '.join(abridged(training.covariates.terms)) or 1},"
    if isinstance(basis.spline, NaturalSpline):
        words += f" a jump after {heap:g}," if np.isfinite(basis.bounds).any() else ""
        words += f" and a natural cubic spline in {name} on {len(basis.spline.knots)} knots."
    else:
        words += f" and a line in {name}." if straight else " in each arm."
    return fact("Outcome model", words)


def _tie_break(training: Training, basis: Basis) -> FloatArray | None:
    """A penalty under which either solver gives the same fit: of equally good ones, that with the least coefficients.

    A level that these rows lack is then average. The dense solver finds that fit unaided. The sparse one would pass
    over some level, and give its effect to the absent ones.
    """
    if basis.sparse is None:
        return None
    data = training.data
    information = data.weights.sum() * data.family.variance(data.family.inside(np.array([data.mean])))
    return TIE_BREAK * information * (np.arange(basis.shape[1]) > 0)


def _check_rows(model: LinearModel) -> None:
    """Refuse a fit that passes through every row: its residuals would claim that there is no noise."""
    rows = np.count_nonzero(model.weights)
    if rows <= round(model.parameters):
        name = model.training.outcome.name
        raise InputError(
            f"The outcome model for {name!r} needs more rows than parameters, but has {counted(rows)} for "
            f'{len(model.coef):,}. Write fewer terms, or use the default, "{name}".'
        )


def _separated(model: LinearModel) -> bool:
    """Whether the likelihood has no maximum, in a way that leaves the errors nothing to go by.

    A level with no events is fitted exactly too, but does no harm.
    """
    data, outcome = model.training.data, model.training.outcome
    is_rarer = data.y > 0 if data.mean <= model.family.highest / 2 else data.y < 1
    is_exact = np.abs(model.residuals) < 1e-6 * outcome.event_size / outcome.person_time
    return bool(np.mean(is_exact[is_rarer & (model.weights > 0)]) > SEPARATED)
