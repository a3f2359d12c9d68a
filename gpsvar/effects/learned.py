"""A scikit-learn outcome model along a dose, as an offset for our own.

The learner says how rows differ: in their level, and in their slope along the dose. Our model supplies the curve's
own shape, which trees would draw as steps whose error no interval sees. It also takes up what a regularized
learner leaves of the covariates' straight-line effects.
"""

import numpy as np

from gpsvar.data.learner import training_folds
from gpsvar.data.records import Outcome, Sample
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.folds import fit_folds, predict_folds
from gpsvar.numerics.moments import mean_and_sd, quantile


def learned_lines(sample: Sample, outcome: Outcome) -> FloatArray:
    """Each row's out-of-fold line in the standardized dose, on the link scale: two columns, each of mean zero."""
    learner, family, y, dose = outcome.learner, outcome.family, outcome.values, sample.treatment
    assert learner is not None and outcome.covariates is not None
    x = np.column_stack([outcome.covariates.values, dose])
    target = sample.weights * outcome.person_time
    weights = target * outcome.observed
    fold = training_folds(learner, sample, outcome.name, y, weights > 0)
    models = fit_folds(learner.estimator, x, y, weights, fold, seed=learner.seed, n_jobs=learner.n_jobs)
    mean = np.average(y, weights=weights)

    def predict(at: float) -> FloatArray:
        x[:, -1] = at
        values = predict_folds(models, x, fold)
        if family.name == "gaussian":
            return values
        # Trees predict zeros, and a linear model negative rates.
        return family.link(values.clip(mean / 20, 1 - (1 - mean) / 20 if family.name == "binomial" else None))

    # Toward the extreme doses trees understate how rows differ, so the level is read in the middle.
    low, middle, high = quantile(dose, [0.1, 0.5, 0.9], sample.weights)
    center, spread = mean_and_sd(dose, sample.weights)
    slope = (predict(high) - predict(low)) * spread / max(high - low, spread / 10)
    lines = np.column_stack([predict(middle) + slope * (center - middle) / spread, slope])
    return lines - np.average(lines, axis=0, weights=target)
