"""The default outcome model: one searched GLM, in which the treatment is one more variable.

It always has the treatment, its predictions, and under ridges each covariate and its product with the treatment.
`mars` adds the bends and products that the data call for. Large factors are `random_effects`, and a dose has the
spline of `dose_spline`.
"""

from dataclasses import replace

import numpy as np

from gpsvar.data.errors import counted
from gpsvar.data.notes import fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray
from gpsvar.numerics.families import LOGIT
from gpsvar.outcome.basis import Basis, Jump, jump_at, standardized_dose, term_label
from gpsvar.outcome.dose_spline import pilot_spline, smooth_spline
from gpsvar.outcome.glm import Allowance, LinearModel, Offset, Training
from gpsvar.outcome.model import Bounded, OutcomeModel, WildOutcomes, wild_outcomes
from gpsvar.outcome.random_effects import RandomEffects, random_columns
lazy from gpsvar.outcome.mars.search import Found, search

# What choosing a term costs beyond its coefficient, as in Friedman's (1991) GCV
# (test_choosing_a_term_costs_more_than_its_coefficient).
SEARCH_DF = 5
NAMED = 3  # of the terms found, in a summary


def searched_model(
    sample: Sample,
    outcome: Outcome,
    *,
    dose: bool,
    rows: BoolArray | bool = True,
    offset: Offset | None = None,
    heap: float | None = None,
) -> OutcomeModel:
    """The searched model of some of the rows, kept from extrapolating and from wild outcomes."""
    wild = wild_outcomes(sample, outcome) & rows
    glm = search_terms(Training(sample, outcome, rows & ~wild, offset), dose=dose, heap=heap)
    model = glm if outcome.family is LOGIT else Bounded(glm, glm.weights > 0)
    return WildOutcomes(model, outcome.values, wild) if wild.any() else model


def search_terms(training: Training, *, dose: bool, heap: float | None = None) -> LinearModel:
    """Search for the terms, and fit them. A dose also gets a smoothed spline, and a jump at its `heap`."""
    # The regressors. The search holds any random effects at a first fit.
    random = None
    if random_columns(training.covariates).any():
        effects = RandomEffects(training, dose=dose)
        training, random = effects.training, effects.first_fit
    else:
        training = training.on(replace(training.regressors, expected=tuple(training.sample.expected)))
    data = training.data if random is None else replace(training.data, offset=training.data.offset + random.predictor)

    # The search, beside a dose's own columns.
    variables = training.variables()
    jump = jump_at(heap, variables, data)
    spline, log_knots = None, None
    if dose:
        spline, log_knots = pilot_spline(standardized_dose(variables), jump.weights, jump.size)
    found = search(variables, data, None if spline is None else jump.beside(spline))

    # The fit of what was found, on all the rows.
    basis = Basis(found.variables, (*found.terms, *jump.terms), spline, jump.bounds)
    start, penalty = found.coef, found.penalty
    if data.beyond_range:
        penalty = np.maximum(penalty, training.weak_ridge(basis))
    pull = np.pad(found.pull, (0, len(jump.terms)))
    notes = [_model_note(training, found, jump, dose=dose, heap=heap)]
    if random is not None:
        basis = replace(basis, sparse=random.terms)
        start = np.insert(start, len(basis.terms), random.coef)
        penalty = np.insert(penalty, len(basis.terms), random.penalty)
        pull = np.r_[pull, random.pull]
        notes.append(random.note)
    notes.append(_search_note(training, found))
    notes += training.offset.notes if training.offset else ()

    if dose:
        pilot = LinearModel(training, basis, start, penalty, allowance=Allowance(pull=pull), notes=notes)
        return smooth_spline(pilot, log_knots)
    # Ridges and a search take more from a residual than its leverage says. A spline's own doubt covers that.
    search_leverage = SEARCH_DF * len(found.chosen) / np.count_nonzero(data.weights)
    allowance = Allowance(jackknife=True, search_leverage=search_leverage, pull=pull)
    return LinearModel(training, basis, start, penalty, allowance=allowance, notes=notes)


def _model_note(training: Training, found: Found, jump: Jump, *, dose: bool, heap: float | None) -> str:
    """What the model always has."""
    name = training.sample.name
    if _is_of_one_arm(training, found):
        return fact("Outcome model", f"a penalized GLM in each arm, with the predictions of {name} and the covariates.")
    terms = f"a smoothed spline in {name}" if dose else name
    if dose and jump.terms:
        terms = f"a jump after {heap:g} and {terms}"
    if len(found.variables) > 1:
        terms += ", its predictions, the covariates and their products with it"
    return fact("Outcome model", f"a penalized GLM with {terms}.")


def _search_note(training: Training, found: Found) -> str:
    """What the search added."""
    sample = training.sample
    labels = [term_label(term, found.variables, sample, training.names) for term in found.chosen]
    words = f"a search added {counted(len(labels), 'term')}"
    if _is_of_one_arm(training, found):
        arm = int(sample.treatment[training.data.weights.argmax()])
        words += f" in the {sample.levels[arm]} arm"
    if labels:
        words += f": {', '.join(labels[:NAMED])}{' and more' if len(labels) > NAMED else ''}"
    return fact("Outcome model", f"{words}.")


def _is_of_one_arm(training: Training, found: Found) -> bool:
    return bool(training.sample.levels) and not found.variables.treatments
