"""The dose-response curve of a design: the estimator at any doses, with one bandwidth for them all."""

from functools import cached_property

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.augmented import Interventions, with_half_event
from gpsvar.estimators.rates import estimator_for
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.influence import Linearized
from gpsvar.inference.sampling import inflation, sampling_of
from gpsvar.numerics.arrays import NARROW, Computed, FloatArray, RowBlocks
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.kernels import Smoother, reference_bandwidth
from gpsvar.numerics.moments import quantile
from gpsvar.outcome.basis import stands_apart
from gpsvar.outcome.choice import dose_model
from gpsvar.stages import DoseWeighting


class Curve:
    """A fitted curve, which can be read at any doses within the data. `share` is how much correction it takes."""

    def __init__(self, design: DoseWeighting, outcome: Outcome, bandwidth: float | None) -> None:
        sample = design.sample
        check_data(sample, outcome, design.weights * outcome.observed)
        self.design, self.outcome, self.sampling = design, outcome, sampling_of(sample)
        self.estimator = estimator_for(design, outcome, lambda outcome: dose_model(design, outcome))
        self.model, weights = self.estimator.model, self.estimator.weights / self.estimator.weights.max()
        heap = design.fit.heap
        if heap is not None and not stands_apart(sample.treatment[outcome.observed], heap):
            heap = None
        self.smoother = Smoother.of(sample.treatment, weights / weights.sum(), heap)
        self.heap = self.smoother.heap
        rest = above_heap(sample.treatment, self.heap)
        self.detail = reference_bandwidth(sample.treatment[rest], sample.weights[rest])
        # The outcome itself bends more than residuals do, and must be smoothed less.
        multiple = 0.5 if self.model is None else 2
        self.bandwidth = bandwidth or multiple * self.detail
        # A design may leave rows unused, but an outcome model uses all that have an outcome.
        used = sample.treatment[weights > 0 if self.model is None else outcome.observed]
        self.span, self.reach = (used.min(), used.max()), np.ptp(sample.treatment) / 10
        self.residuals = None
        if self.model is None:
            smooth, leverage = self.smoother.fitted(outcome.values, self.bandwidth)
            self.residuals = (outcome.values - smooth) * (inflation(leverage) if outcome.small_sample else 1)
        self.share = 1.0
        if outcome.searched:
            self.share = self._share(quantile(sample.treatment[rest], [0.05, 0.95], sample.weights[rest]))

    @cached_property
    def seen(self) -> FloatArray:
        """The distinct doses that have an outcome, but for a heap."""
        dose = self.design.sample.treatment
        return np.unique(dose[self.outcome.observed & above_heap(dose, self.heap)])

    def means(self, doses: FloatArray, share: float) -> Linearized:
        """With a `share` of the correction."""
        self._check(doses)
        return self.estimator.means(self._doses(doses), share)

    def at(self, doses: FloatArray) -> Estimates:
        """The means, with their covariance."""
        estimates = self.means(doses, self.share).estimates(self.sampling, self.outcome)
        # If the model is exact, doses differ by rounding alone, which must not pass for an effect.
        return estimates.plus(np.diag(1e-12 * np.diag(estimates.covariance) + 1e-24 * estimates.values**2))

    def ess(self, doses: FloatArray) -> FloatArray:
        """The effective number of rows in the smoother's window at each dose."""
        kernel = self.smoother.tables(doses, self.bandwidth)[0]
        return 1 / (self.smoother.totals(self.smoother.weights) @ kernel**2)

    def _doses(self, doses: FloatArray) -> Doses:
        return Doses(self.smoother, self.bandwidth, doses, self.residuals)

    def _share(self, ends: FloatArray) -> float:
        """F² / (F² + 2), where F is the correction's mean squared t statistic.

        Where the outcome model is right the correction is pure noise, and unequal weights make it large. Under a
        wrong model F grows with the sample and the share tends to 1, which keeps the curve doubly robust.
        """
        doses = self._doses(np.r_[[] if self.heap is None else self.heap, np.linspace(ends[0], ends[1], 10)])
        corrections, errors = self.estimator.corrections(doses)
        variance = np.diag(errors.estimates(self.sampling, self.outcome).covariance)
        statistic = np.divide(corrections**2, variance, out=np.zeros(len(variance)), where=variance > 0).mean()
        return float(1 - 2 / (2 + min(statistic, 1e9) ** 2))

    def _check(self, doses: FloatArray) -> None:
        """Refuse to carry the curve far beyond its outcomes, which may span less than the design's doses."""
        low, high = self.span
        if (beyond := doses[np.abs(doses - doses.clip(low, high)) > self.reach]).size:
            raise InputError(
                f"There is no estimate at the dose {beyond[0]:g}: the rows that have an outcome and are used "
                f"run from {low:.7g} to {high:.7g}. Pass doses= within that range."
            )


def check_data(sample: Sample, outcome: Outcome, weights: FloatArray) -> None:
    doses, name = sample.treatment[weights > 0], outcome.name
    if not doses.size or doses.min() == doses.max():
        raise InputError(
            f"A curve needs outcomes at two doses or more, but the design has {counted(doses.size)} with a "
            f"value of {name!r}, at {counted(doses.size > 0, 'dose')}. Widen the design, or fill the gaps."
        )
    values, family = outcome.values[outcome.observed], outcome.family
    if values.max() == family.lowest or values.min() == family.highest:
        raise InputError(
            f"The outcome {name!r} is {values[0]:g} in all {counted(len(values))}, so its curve has no "
            "interval. Use rows among which it varies."
        )


# Everyone gets one dose. No row has exactly that dose, so the correction is a local line through those near it.


class Doses(Interventions):
    """The smoother holds the estimator's weights, and sums over its bins in place of the rows."""

    def __init__(self, smoother: Smoother, bandwidth: float, doses: FloatArray, residuals: FloatArray | None) -> None:
        """With no outcome model, `residuals` are the outcomes' from the smooth at each row's own dose."""
        super().__init__(smoother.weights, len(doses))
        self.smoother, self.doses, self.residuals = smoother, doses, residuals
        self.kernel, self.line = smoother.tables(doses, bandwidth)

    def treatments(self, rows: slice) -> FloatArray:
        return self.doses[None]

    def relevance(self, rows: slice) -> FloatArray:
        codes = self.smoother.codes[rows]
        return self.line.take(codes, axis=0) if len(self.doses) > NARROW else self.line.T.take(codes, axis=1).T

    @cached_property
    def weights(self) -> RowBlocks:
        def block(rows: slice) -> FloatArray:
            relevance = self.relevance(rows)
            relevance *= self.row_weights[rows, None]
            return relevance

        return Computed(*self.shape, block)

    def mean(self, values: FloatArray) -> FloatArray:
        return self.smoother.totals(values) @ self.line

    def deviations(self, values: FloatArray) -> RowBlocks:
        """An outcome model's spline has taken the smooth from its residuals already."""
        return (values if self.residuals is None else self.residuals)[:, None]

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """A line may cross zero, and a window may have no events. So half an event is added."""
        family = outcome.family
        if family is GAUSSIAN:
            return means
        event = outcome.event_size * self.smoother.totals(self.row_weights / outcome.person_time) @ self.kernel**2
        return with_half_event(means, event, family)
