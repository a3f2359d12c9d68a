"""The one estimator: the mean outcome under interventions, from an outcome model and a design's weights.

For each intervention, mean = P + (O − E). P is the model's mean over the target population. O and E are the
correction's weighted means of the outcome and of its fit. With no model the mean is O. A searched model's three
parts are added on the link scale, which keeps a risk or a rate in range.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.odd_values import wild_notes
from gpsvar.data.outcome import Outcome
from gpsvar.inference.influence import Linearized, OnRows, WeightDerivatives, total_over
from gpsvar.inference.small_samples import Tails, excess_over_poisson, long_tails
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks, blocks, computed
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family
from gpsvar.numerics.linalg import cross, outer
from gpsvar.numerics.progress import working
from gpsvar.outcome.model import ModelInfluence, OutcomeModel
from gpsvar.stages import Weighting

ABSURD = 100  # times the largest outcome, which exp can make of one far row


class Estimator:
    """`weights` are those that its interventions must be given."""

    def __init__(self, design: Weighting, outcome: Outcome, model: OutcomeModel | None) -> None:
        self.design, self.outcome, self.model = design, outcome, model
        self.weights = design.weights * outcome.person_time * outcome.observed
        self.values: Any = outcome.values  # whatever the interventions can average

    @working("Estimates")
    def means(self, interventions: Interventions, share: float = 1) -> Linearized:
        """The means, with a `share` of each correction."""
        outcome, model, (n, m) = self.outcome, self.model, interventions.shape
        if model is None:
            observed = interventions.in_range(interventions.mean(self.values), outcome)
            return self._linearized(interventions, observed, np.ones(m))
        target = self.design.target * outcome.person_time
        target /= target.sum()
        predictions = computed(n, m, lambda rows: model.predict(interventions.treatments(rows), rows))
        predicted, observed, expected = self._averages(interventions, predictions, target)

        family = outcome.family
        if family is POISSON and predicted.max() > ABSURD * outcome.values.max():
            raise InputError(
                f"The outcome model carries the mean of {outcome.name!r} to {predicted.max():.3g}, far beyond any "
                "outcome. Look for far values in its terms, write their logs, or use the default outcome model. "
                + " ".join(wild_notes(self.design.sample, outcome))
            )
        p = family.link(family.inside(predicted))
        o, e = (family.link(interventions.in_range(mean, outcome)) for mean in (observed, expected))
        level = p + share * (o - e)
        values, on_population, on_correction = family.mean(level), np.ones(m), np.ones(m)
        if outcome.searched:
            on_population, on_correction = family.slope(level) / family.slope(np.array([p, o]))
        else:  # the plain sum, unless it comes twice as near an end of the range, or passes it
            ends = (family.lowest + values) / 2, (family.highest + values) / 2
            values = np.clip(predicted + share * (observed - expected), *ends)

        by_prediction = Computed(n, m, lambda rows: outer(target[rows], on_population))
        by_target = computed(n, m, lambda rows: (predictions[rows] - predicted) * on_population * target[rows, None])
        # Taking a share s of a correction leaves s² of its variance as noise, and s(1 − s) as expected squared
        # bias. Together they are s.
        return self._linearized(interventions, values, np.sqrt(share) * on_correction, by_prediction, by_target)

    @property
    def unexplained(self) -> FloatArray:
        """The outcome model's own residuals, in the units of the means."""
        assert self.model is not None
        return self.outcome.values - self.model.fitted

    @property
    def has_model_variance(self) -> bool:
        """Whether a model of the outcome's variance stands beside the sandwich."""
        return self.outcome.family is not GAUSSIAN or self._tails is not None

    def corrections(self, interventions: Interventions) -> tuple[FloatArray, Linearized]:
        """O − E, and E with the errors of that difference."""
        assert self.model is not None
        expected = interventions.in_range(interventions.mean(self.model.fitted), self.outcome)
        observed = interventions.in_range(interventions.mean(self.values), self.outcome)
        return observed - expected, self._linearized(interventions, expected, np.ones(len(expected)))

    def _averages(self, interventions: Interventions, predictions: RowBlocks, target: FloatArray) -> FloatArray:
        """P, O and E."""
        assert self.model is not None
        return np.array([cross(predictions, target), *map(interventions.mean, (self.values, self.model.fitted))])

    def _linearized(
        self,
        interventions: Interventions,
        values: FloatArray,
        on_correction: FloatArray,
        by_prediction: RowBlocks | None = None,
        by_target: RowBlocks | None = None,
    ) -> Linearized:
        """A row acts through the correction, the population, the outcome model and the weight factors."""
        design, model, (n, m) = self.design, self.model, interventions.shape
        weights, residuals, feedback = interventions.weights, self.values, list[ModelInfluence]()
        if np.any(on_correction != 1):
            weights = computed(n, m, lambda rows: interventions.weights[rows] * on_correction)
        if model is not None:
            by_fitted = Computed(n, m, lambda rows: -weights[rows])
            feedback = model.backward(interventions.treatments, by_prediction, by_fitted)
            residuals = self._residuals()
        plain, scaled = interventions.slopes(residuals), weights is not interventions.weights
        by_weight = computed(n, m, lambda rows: plain[rows] * on_correction if scaled else plain[rows])

        slopes, through_factors = design.backward(WeightDerivatives(by_weight, by_target))

        def direct(rows: slice) -> FloatArray:
            parts = [slope[rows] for slope in slopes if slope is not None]
            return reduce(np.add, parts + [fit.loadings[rows] * fit.residuals[rows, None] for fit in feedback])

        noise, scale = self._noise(values)

        def loadings(rows: slice) -> FloatArray:
            block = reduce(np.add, [fit.loadings[rows] for fit in feedback], weights[rows])
            return block if noise is None else block * noise[rows]

        rows, everyone = design.sample.rows, design.fitted_sample
        means = Linearized(
            values,
            total_over(everyone, [OnRows(rows, Computed(n, m, direct)), *through_factors]),
            total_over(everyone, [OnRows(rows, Computed(n, m, loadings))]),
            scale,
            np.zeros((m, m)) + sum(fit.bias for fit in feedback),
            np.full(m, any(fit.left_out for fit in feedback)),
            self._kurtosis,
        )
        if self.outcome.carried is None:
            return means
        by_value = Computed(n, m, lambda rows: sum((fit.loadings[rows] for fit in feedback), weights[rows]))
        return self.outcome.carried(means, by_value)

    def _residuals(self) -> Any:
        assert self.model is not None
        return self.values - self.model.fitted + self.model.leverage_correction

    @cached_property
    def _tails(self) -> Tails | None:
        """A Gaussian outcome has no variance of its family's to fall back on, so a skewed one is given its own."""
        outcome, model, sample = self.outcome, self.model, self.design.sample
        if model is None or outcome.family is not GAUSSIAN or not outcome.small_sample:
            return None
        return long_tails(
            self._residuals(), [*sample.treatment_columns, model.fitted], sample.weights * outcome.observed
        )

    @cached_property
    def _kurtosis(self) -> float:
        """Of the residuals, where their tails are longer than the family's."""
        outcome, seen = self.outcome, self.outcome.observed
        if self.model is None or outcome.family is not POISSON:
            return 0 if self._tails is None else self._tails.kurtosis
        time = outcome.person_time[seen]
        return excess_over_poisson(time * self._residuals()[seen], time * self.model.fitted[seen])

    def _noise(self, values: FloatArray) -> tuple[RowBlocks | None, FloatArray]:
        """The family's variance of each row's outcome, as its root for each row and a factor for each estimate."""
        outcome, family = self.outcome, self.outcome.family
        if self._tails is not None:
            return self._tails.sd[:, None], np.ones(len(values))
        if family is GAUSSIAN:
            return None, np.zeros(len(values))
        if self.model is None:
            return outcome.person_time[:, None] ** -0.5, outcome.event_size * family.variance(values)
        variance, time = family.variance(self.model.fitted).clip(0), outcome.person_time * outcome.observed
        scores = time * self._residuals()
        dispersion = scores @ scores / max(time @ variance, 1e-300)
        return np.sqrt(variance / outcome.person_time)[:, None], np.full(len(values), dispersion)


# Interventions: the treatments under which the mean outcome is wanted.


def with_half_event(means: FloatArray, event: FloatArray, family: Family) -> FloatArray:
    """Haldane's correction of risks or rates, to which one event adds so much. A risk gets half a non-event too."""
    return (means.clip(family.lowest, family.highest) + event / 2) / (1 + event * (family is LOGIT))


class Interventions(ABC):
    """A list of interventions. A subclass says what each does to a row, and which rows show what then happens."""

    def __init__(self, weights: FloatArray, count: int) -> None:
        """`weights` are the estimator's."""
        self.row_weights, self.shape = weights, (len(weights), count)

    @abstractmethod
    def treatments(self, rows: slice) -> FloatArray:
        """Some rows' treatment under each intervention, in columns. One row may stand for them all."""

    @abstractmethod
    def relevance(self, rows: slice) -> FloatArray:
        """What multiplies some rows' weights in each intervention's correction, on any scale."""

    @cached_property
    def weights(self) -> RowBlocks:
        """Each row's weight in each correction. A column sums to 1."""
        total = sum(self.row_weights[rows] @ self.relevance(rows) for rows in blocks(self.shape[0]))
        return computed(*self.shape, lambda rows: self.relevance(rows) * self.row_weights[rows, None] / total)

    def mean(self, values: FloatArray) -> FloatArray:
        """Of one value a row, under each correction's weights."""
        return cross(self.weights, values)

    def deviations(self, values: FloatArray) -> RowBlocks:
        """The values less that mean."""
        mean = self.mean(values)
        return Computed(*self.shape, lambda rows: (values[rows] - mean[:, None]).T)

    def slopes(self, values: FloatArray) -> RowBlocks:
        """The derivatives of that mean in the log of each row's weight."""
        deviations = self.deviations(values)
        return Computed(*self.shape, lambda rows: self.weights[rows] * deviations[rows])

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """Means of an outcome or of its fit, moved so as to have a link."""
        return outcome.family.inside(means)


class Arms(Interventions):
    """Everyone gets one arm."""

    def __init__(self, weights: FloatArray, observed: FloatArray, arms: Sequence[int]) -> None:
        super().__init__(weights, len(arms))
        self.observed, self.arms = observed, np.array([arms], dtype=float)

    def treatments(self, rows: slice) -> FloatArray:
        return self.arms

    def relevance(self, rows: slice) -> FloatArray:
        return (self.observed[rows] == self.arms.T).T
