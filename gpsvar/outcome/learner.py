"""Outcome models from scikit-learn estimators, which are cross-fitted and then are the searched model's offset."""

import numpy as np

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.learner import fit_out_of_fold
from gpsvar.data.notes import fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.matrices import departures
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.outcome.model import OutcomeModel
from gpsvar.outcome.random_effects import random_columns
from gpsvar.outcome.searched import searched_model

SMALL_LEVEL = 50  # rows


def learned_arm(sample: Sample, outcome: Outcome, *, rows: BoolArray) -> OutcomeModel:
    """The searched model of one arm's rows, with the learner as an offset.

    A learner too shrinks what predicts the outcome weakly, though it may confound strongly.
    """
    assert outcome.learner is not None and outcome.covariates is not None
    x, weights = outcome.covariates.dense("A learner"), sample.weights * outcome.person_time * (outcome.observed & rows)
    models = fit_out_of_fold(
        outcome.learner, sample, x, outcome.values, weights, name=outcome.name, columns=outcome.covariates.names
    )
    level = _on_link(models.predict(without_small_levels(x, outcome.covariates)), outcome, weights)
    lines = np.column_stack([level - np.average(level, weights=weights), np.zeros(len(level))])
    return _noted(searched_model(sample, outcome, dose=False, rows=rows, lines=lines), outcome)


def learned_along_dose(sample: Sample, outcome: Outcome, heap: float | None = None) -> OutcomeModel:
    """The searched model, with the learner as an offset.

    The learner says how rows differ: in their level, and in their slope along the dose. Our model supplies the
    curve's own shape, which trees would draw as steps whose error no interval sees.
    """
    return _noted(searched_model(sample, outcome, dose=True, lines=_lines(sample, outcome, heap), heap=heap), outcome)


def without_small_levels(x: FloatArray, covariates: Matrix) -> FloatArray:
    """A learner's columns to predict from, of which the covariates are the first. Small levels are left to the search.

    Out of fold, a level lacks the row itself. If it is small, its effect then tells of the row's own arm and outcome.
    """
    small = np.flatnonzero(random_columns(covariates) & (departures(covariates.values) < SMALL_LEVEL))
    x = x.copy()
    x[:, small] = np.median(x[:, small], axis=0)
    return x


def _noted(model: OutcomeModel, outcome: Outcome) -> OutcomeModel:
    assert outcome.learner is not None
    name = type(outcome.learner.estimator).__name__
    model.notes = (*model.notes, fact("Outcome model", f"its offset is a cross-fitted {name}, which is held fixed."))
    return model


def _on_link(predictions: FloatArray, outcome: Outcome, weights: FloatArray) -> FloatArray:
    """They are first kept from the ends of the range: trees predict zeros, and a linear model negative rates."""
    family, mean = outcome.family, np.average(outcome.values, weights=weights)
    if family is GAUSSIAN:
        return predictions
    return family.link(predictions.clip(mean / 20, 1 - (1 - mean) / 20 if family.name == "binomial" else None))


def _lines(sample: Sample, outcome: Outcome, heap: float | None) -> FloatArray:
    """Each row's out-of-fold line in the dose, on the link scale: an intercept and a slope, each of mean zero."""
    learner, y, dose = outcome.learner, outcome.values, sample.treatment
    assert learner is not None and outcome.covariates is not None
    x = np.column_stack([outcome.covariates.dense("A learner"), dose])
    target = sample.weights * outcome.person_time
    weights = target * outcome.observed
    columns = [*outcome.covariates.names, sample.name]
    models = fit_out_of_fold(learner, sample, x, y, weights, name=outcome.name, columns=columns)
    x = without_small_levels(x, outcome.covariates)

    def predict(at: float) -> FloatArray:
        x[:, -1] = at
        return _on_link(models.predict(x), outcome, weights)

    # Toward the extreme doses trees understate how rows differ, so the level is read in the middle.
    low, middle, high = quantile(dose, [0.1, 0.5, 0.9], sample.weights)
    if heap is not None:  # which may hold nine rows in ten
        high = quantile(dose, 0.9, sample.weights * (dose > heap))
    slope = (predict(high) - predict(low)) / max(high - low, mean_and_sd(dose, sample.weights)[1] / 10)
    lines = np.column_stack([predict(middle) - slope * middle, slope])
    return lines - np.average(lines, axis=0, weights=target)
