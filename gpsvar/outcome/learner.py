"""A scikit-learn estimator's part in an outcome model: it is cross-fitted, and is then a searched model's offset.

The searched model stays, because a learner too shrinks what predicts the outcome weakly, though it may confound
strongly. A row of the sample is predicted by the one fold's fit that never saw it. No fit saw a new row, so that
gets the mean of them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.learner import FoldModels, fit_out_of_fold
from gpsvar.data.notes import fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, to_array
from gpsvar.numerics.families import GAUSSIAN, LOGIT, Family
from gpsvar.numerics.matrices import departures
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.numerics.partly_sparse import Block
from gpsvar.outcome.glm import Offset
from gpsvar.outcome.random_effects import random_columns

# Rows, below which a level is left to the search (test_a_learner_among_small_sites_agrees_with_fixed_effects).
SMALL_LEVEL = 50
# Trees predict zeros, and a linear model negative rates. A prediction is at most this many times nearer to an end of
# the range than the mean is (test_a_learner_may_predict_risks_of_zero_and_one).
NEARER = 20

type Predict = Callable[[FloatArray], FloatArray]


class LearnerOffset(Offset, ABC):
    """Each row's line in the treatment on the link scale, less the mean of the sample's lines."""

    def __init__(self, outcome: Outcome, models: FoldModels, weights: FloatArray, centring: FloatArray) -> None:
        """The `models` were fitted under the `weights`. The lines have a mean of zero under those for `centring`."""
        assert outcome.learner is not None and outcome.covariates is not None
        self._models = models
        self._family = outcome.family
        self._mean = np.average(outcome.values, weights=weights)

        x = outcome.covariates.dense("A learner")
        self._small_levels = SmallLevels(outcome.covariates, x)
        lines = self._lines(models.predict, self._small_levels.erased(x))
        self._mean_line = np.average(lines, axis=0, weights=centring)
        super().__init__(lines - self._mean_line)

        name = type(outcome.learner.estimator).__name__
        self.notes = (fact("Outcome model", f"its offset is a cross-fitted {name}, which is held fixed."),)

    def lines_for(self, covariates: Block) -> FloatArray:
        return self._lines(self._mean_of_folds, self._small_levels.erased(to_array(covariates))) - self._mean_line

    @abstractmethod
    def _lines(self, predict: Predict, x: FloatArray) -> FloatArray:
        """Of the rows with these covariates, before centring."""

    def _mean_of_folds(self, x: FloatArray) -> FloatArray:
        folds = (FoldModels([model], np.zeros(len(x), np.intp)) for model in self._models.models)
        return np.mean([fold.predict(x) for fold in folds], axis=0)


class ArmOffset(LearnerOffset):
    """A learner of one arm's rows. Its lines are level."""

    def __init__(self, sample: Sample, outcome: Outcome, rows: BoolArray) -> None:
        assert outcome.learner is not None and outcome.covariates is not None
        x = outcome.covariates.dense("A learner")
        weights = sample.weights * outcome.person_time * (outcome.observed & rows)
        columns = outcome.covariates.names
        models = fit_out_of_fold(
            outcome.learner, sample, x, outcome.values, weights, name=outcome.name, columns=columns
        )
        super().__init__(outcome, models, weights, centring=weights)

    def _lines(self, predict: Predict, x: FloatArray) -> FloatArray:
        return np.column_stack([on_link(predict(x), self._family, self._mean), np.zeros(len(x))])


class DoseOffset(LearnerOffset):
    """A learner of the covariates and the dose. It says how rows differ, in level and in slope along the dose.

    The searched model supplies the curve's own shape, which trees would draw as steps whose error no interval sees.
    """

    def __init__(self, sample: Sample, outcome: Outcome, heap: float | None) -> None:
        assert outcome.learner is not None and outcome.covariates is not None
        dose = sample.treatment
        # Toward the extreme doses trees understate how rows differ, so the level is read in the middle.
        self._low, self._middle, self._high = quantile(dose, [0.1, 0.5, 0.9], sample.weights)
        if heap is not None:  # which may hold nine rows in ten
            self._high = quantile(dose, 0.9, sample.weights * (dose > heap))
        self._span = max(self._high - self._low, mean_and_sd(dose, sample.weights)[1] / 10)

        x = np.column_stack([outcome.covariates.dense("A learner"), dose])
        target = sample.weights * outcome.person_time
        weights = target * outcome.observed
        columns = [*outcome.covariates.names, sample.name]
        models = fit_out_of_fold(
            outcome.learner, sample, x, outcome.values, weights, name=outcome.name, columns=columns
        )
        del x
        super().__init__(outcome, models, weights, centring=target)

    def _lines(self, predict: Predict, x: FloatArray) -> FloatArray:
        x = np.column_stack([x, np.zeros(len(x))])

        def at(dose: float) -> FloatArray:
            x[:, -1] = dose
            return on_link(predict(x), self._family, self._mean)

        slope = (at(self._high) - at(self._low)) / self._span
        return np.column_stack([at(self._middle) - slope * self._middle, slope])


class SmallLevels:
    """The random effects with few rows, which are left to the search.

    Out of fold, a level lacks the row itself. If it is small, its effect then tells of the row's own arm and outcome.
    """

    def __init__(self, covariates: Matrix, x: FloatArray) -> None:
        """`x` has a learner's columns, of which the covariates are the first."""
        is_small = departures(covariates.values) < SMALL_LEVEL
        self.columns: IntArray = np.flatnonzero(random_columns(covariates) & is_small)
        self.usual = np.median(x[:, self.columns], axis=0)

    def erased(self, x: FloatArray) -> FloatArray:
        """A copy of a learner's columns, in which no row is in a small level."""
        x = x.copy()
        x[:, self.columns] = self.usual
        return x


def without_small_levels(x: FloatArray, covariates: Matrix) -> FloatArray:
    """The columns of a learner's own rows, to predict from."""
    return SmallLevels(covariates, x).erased(x)


def on_link(predictions: FloatArray, family: Family, mean: float) -> FloatArray:
    """A learner's predictions of an outcome with this `mean`, kept from the ends of its range."""
    if family is GAUSSIAN:
        return predictions
    highest = 1 - (1 - mean) / NEARER if family is LOGIT else None
    return family.link(predictions.clip(mean / NEARER, highest))
