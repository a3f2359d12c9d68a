"""A scikit-learn outcome model along a dose, as an offset for our own.

Our model then supplies the curve's own shape, which a tree would draw as steps whose error no interval sees.
It also takes up what a regularized learner leaves of the covariates' straight-line effects.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpsvar.data.records import Outcome, Sample
from gpsvar.numerics.arrays import FloatArray, blocks
from gpsvar.numerics.folds import assign_folds, fit_folds, predict_folds
from gpsvar.numerics.moments import quantile
from gpsvar.numerics.splines import Located

SHARES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)  # the quantiles of the dose at which the learner is read


@dataclass(frozen=True, eq=False)
class Learned:
    """Out-of-fold predictions on the link scale at a few doses, less their mean at each; straight between."""

    knots: FloatArray
    heights: FloatArray  # rows by knots

    @classmethod
    def of(cls, sample: Sample, outcome: Outcome) -> Self:
        learner, family, y = outcome.learner, outcome.family, outcome.values
        assert learner is not None and outcome.covariates is not None
        x = np.column_stack([outcome.covariates.values, sample.treatment])
        target = sample.weights * outcome.person_time
        weights = target * outcome.observed
        fold = assign_folds(len(y), learner.folds, learner.seed, sample.clusters, outcome.observed * (1.0 + (y > 0)))
        models = fit_folds(learner.estimator, x, y, weights, fold, seed=learner.seed, n_jobs=learner.n_jobs)
        knots = np.unique(quantile(sample.treatment, SHARES, sample.weights))
        heights, mean = np.empty((len(y), len(knots)), order="F"), np.average(y, weights=weights)
        for out, knot in zip(heights.T, knots, strict=True):
            x[:, -1] = knot
            out[:] = predict_folds(models, x, fold)
            if family.name != "gaussian":  # trees predict zeros, and a linear model negative rates
                out[:] = family.link(out.clip(mean / 20, 1 - (1 - mean) / 20 if family.name == "binomial" else None))
            out -= np.average(out, weights=target)
        return cls(knots, heights)

    def mixture(self, doses: FloatArray) -> FloatArray:
        """Knots by doses: ``heights @ mixture(doses)`` is each row's offset at each dose."""
        return Located.of(doses, self.knots).evaluate(np.eye(len(self.knots))).T

    def own(self, dose: FloatArray) -> FloatArray:
        """Each row's offset at its own dose."""
        parts = (np.sum(self.heights[rows] * self.mixture(dose[rows]).T, axis=1) for rows in blocks(len(dose)))
        return np.concatenate(list(parts))
