"""A learner's part in a time to an event: a cross-fitted score of risk, which becomes one more covariate."""

from dataclasses import replace

import numpy as np

from gpsvar.data.learner import fit_out_of_fold
from gpsvar.data.notes import fact
from gpsvar.data.outcome import Outcome
from gpsvar.numerics.moments import quantile
from gpsvar.outcome.cox import RiskSets
from gpsvar.outcome.hazards import PERIODS, Periods
from gpsvar.outcome.learner import without_small_levels
from gpsvar.stages import Weighting


def with_risk_score(design: Weighting, outcome: Outcome) -> Outcome:
    """The outcome for the search, with its learner's score in the learner's place.

    The learner predicts the event in each period that a row entered, which suits classifiers and regressors alike.
    The score is the log of the row's hazard over all the periods, under the median treatment.
    """
    sample, follow_up, learner = design.sample, outcome.follow_up, outcome.learner
    if learner is None:
        return outcome
    assert follow_up is not None and outcome.covariates is not None

    periods = Periods(RiskSets(follow_up.order, follow_up.event, design.arms, sample.weights), PERIODS)
    clusters = np.arange(len(sample)) if sample.clusters is None else sample.clusters
    rows = periods.repeated(replace(sample, clusters=clusters), outcome.covariates)
    x = np.column_stack([rows.covariates.dense("A learner"), *rows.treatment_columns])
    y = periods.failed.ravel() * 1.0
    columns = [*rows.covariates.names, *sample.treatment_names]
    weights = rows.weights * periods.entered.ravel()
    models = fit_out_of_fold(learner, rows, x, y, weights, name=follow_up.event_name, columns=columns)

    x = without_small_levels(x, outcome.covariates)
    medians = [quantile(column, 0.5, sample.weights) for column in sample.treatment_columns]
    x[:, -len(medians) :] = medians
    chances = models.predict(x).clip(y.mean() / 20, 0.99)  # a learner may say 0 or 1, which has no log hazard
    hazards = -np.log1p(-chances.reshape(-1, PERIODS)).sum(axis=1)

    name = type(learner.estimator).__name__
    return replace(
        outcome,
        covariates=outcome.covariates.beside(f"{name} score", np.log(hazards)),
        as_written=False,
        learner=None,
        notes=(*outcome.notes, fact("Outcome model", f"one covariate is a cross-fitted {name}'s score of risk.")),
    )
