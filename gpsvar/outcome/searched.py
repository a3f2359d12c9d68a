"""The default outcome model: one searched GLM, in which the treatment is one more variable."""

import numpy as np

from gpsvar.data.errors import counted
from gpsvar.data.notes import fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.families import LOGIT
from gpsvar.outcome.basis import Basis, jump_at, standardized_dose, term_label
from gpsvar.outcome.dose_spline import pilot_spline, smooth_spline
from gpsvar.outcome.glm import LinearModel, Training
from gpsvar.outcome.model import Bounded, OutcomeModel, WildOutcomes, wild_outcomes
from gpsvar.outcome.random_effects import RandomEffects, random_columns
from gpsvar.outcome.written import weak_ridge
lazy from gpsvar.outcome.mars.search import search

SEARCH_DF = 5  # what choosing a term costs beyond its coefficient, as in Friedman's (1991) GCV
NAMED = 3  # of the terms found, in a summary


def searched_model(
    sample: Sample,
    outcome: Outcome,
    *,
    dose: bool,
    rows: BoolArray | bool = True,
    lines: FloatArray | None = None,
    heap: float | None = None,
) -> OutcomeModel:
    """The searched model of some of the rows, kept from extrapolating and from wild outcomes."""
    wild = wild_outcomes(sample, outcome) & rows
    model = search_terms(Training(sample, outcome, rows & ~wild, lines), dose=dose, heap=heap)
    bounded = model if outcome.family is LOGIT else Bounded(model, model.weights > 0)
    return WildOutcomes(bounded, outcome.values, wild) if wild.any() else bounded


def search_terms(training: Training, *, dose: bool, heap: float | None = None) -> LinearModel:
    """Search for the terms, and fit them. A dose also gets a smoothed spline, and a jump at its `heap`."""
    effects = RandomEffects(training, dose=dose) if random_columns(training.covariates).any() else None
    training = effects.training if effects else training.beside(training.sample.expected)
    sample, data, variables = training.sample, training.data, training.variables()
    jump = jump_at(heap, variables, data)
    spline, logs = pilot_spline(standardized_dose(variables), jump.weights, jump.size) if dose else (None, None)
    further = spline and (lambda z: np.column_stack([*jump.columns(z), spline(z.clip(*jump.bounds))]))
    found = search(variables, effects.data if effects else data, further)
    basis = Basis(found.variables, (*found.terms, *jump.terms), spline, jump.bounds)
    penalty = np.maximum(found.penalty, weak_ridge(training, basis)) if data.beyond_range else found.penalty
    pull = (found.penalty * np.sqrt(np.where(np.isfinite(found.prior), found.prior, 0)))[: len(found.terms)]
    pull = np.pad(pull, (0, len(jump.terms)))
    if effects and effects.terms:
        model = effects.fit_beside(basis, found.coef, penalty)
        pull = np.r_[pull, effects.pull]
    else:
        model = LinearModel(training, basis, found.coef, penalty)
    if dose:
        model = smooth_spline(model, logs)
    else:  # ridges and a search take more from a residual than its leverage says; a spline's own doubt covers that
        model.leverage_power, model.searching = 1, SEARCH_DF * len(found.chosen) / np.count_nonzero(data.weights)
    model.pull[: len(pull)] = pull

    labels = [term_label(term, found.variables, sample, training.covariates.names) for term in found.chosen]
    examples = f"{', '.join(labels[:NAMED])}{' and more' if len(labels) > NAMED else ''}"
    shape = f"a jump after {heap:g} and a smoothed spline in " if jump.terms else "a smoothed spline in "
    terms, where = f"with {shape if dose else ''}{sample.name}", ""
    if sample.levels and not variables.treatments:
        terms = f"in each arm, with the predictions of {sample.name} and the covariates"
        where = f" in the {sample.levels[int(sample.treatment[data.weights.argmax()])]} arm"
    elif len(variables) > 1:
        terms += ", its predictions, the covariates and their products with it"
    added = f"a search added {counted(len(labels), 'term')}{where}" + (f": {examples}." if labels else ".")
    model.notes = (
        fact("Outcome model", f"a penalized GLM {terms}."),
        *(effects.notes if effects else ()),
        fact("Outcome model", added),
    )
    return model
