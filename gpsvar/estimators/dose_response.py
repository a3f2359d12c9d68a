"""The doubly robust dose-response curve, adapted from Kennedy and others (2017).

With m the outcome model, the mean outcome had everyone got the dose t is

    θ(t) = mean of m(t, X)  +  s·Σᵢ wᵢ·ℓᵢ(t)·(Yᵢ − m(Tᵢ, Xᵢ)).

The design's weights w, such as f(T) / f(T | X), make the dose independent of the covariates. No row has exactly the
dose t, so wᵢ·ℓᵢ(t) are the weights of a local line through the rows near it. The two sums are those of
`Estimator.means` in augmented.py, to which `Doses` gives t and ℓ. θ is consistent if either m or w is right. With K a
Gaussian kernel, and T̄ and v the mean and variance of the doses under the weights wᵢ·K(Tᵢ − t),

    ℓᵢ(t) ∝ K(Tᵢ − t)·[1 + (t − T̄)·(Tᵢ − T̄)/v],

which numerics/kernels.py computes on bins. For a risk or a rate the local line gets half an event, as it may else reach
zero, and the default adds the terms on the link scale.

The paper smooths the sum of both terms, as a pseudo-outcome. Here the first is not smoothed again, and the weights are
normalized. The share s is 1 for written terms. For a searched model it is that of `_correction_share`.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.augmented import Estimator, Interventions, with_half_event
from gpsvar.estimators.rates import estimator_for
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.influence import Linearized
from gpsvar.inference.sampling import Sampling, inflation, sampling_of
from gpsvar.numerics.arrays import NARROW, BoolArray, Computed, FloatArray, RowBlocks, over
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.kernels import Smoother, reference_bandwidth
from gpsvar.numerics.moments import quantile
from gpsvar.outcome.basis import stands_apart
from gpsvar.outcome.choice import dose_model, end_of_range
from gpsvar.outcome.model import OutcomeModel
from gpsvar.stages import DoseWeighting

# Default bandwidths, as multiples of `dose_bandwidth`. An outcome bends more than a model's residuals do.
FOR_RESIDUALS = 2
FOR_OUTCOMES = 0.5


def fit_curve(design: DoseWeighting, outcome: Outcome, bandwidth: float | None = None) -> Curve:
    """Fit m, and choose the local line's bandwidth and the share s."""
    estimator = dose_estimator(design, outcome)
    smoother = _smoother(design, outcome, estimator.weights)

    detail = dose_bandwidth(design.sample, above_heap(design.sample.treatment, smoother.heap))
    bandwidth = bandwidth or detail * (FOR_OUTCOMES if estimator.model is None else FOR_RESIDUALS)

    curve = Curve(design, outcome, estimator, smoother, bandwidth, detail)
    return replace(curve, share=_correction_share(curve)) if outcome.settings.shrinks_curve_correction else curve


@dataclass(frozen=True, eq=False)
class Curve:
    """A fitted curve, which can be read at any doses within the data."""

    design: DoseWeighting
    outcome: Outcome
    estimator: Estimator
    smoother: Smoother
    bandwidth: float
    detail: float  # the width of the finest detail that so many doses can show
    share: float = 1.0  # s

    def means(self, doses: FloatArray, share: float) -> Linearized:
        """θ(t) at each dose, with each row's influence on it, under a `share` of the correction."""
        self._check_reach(doses)
        return self.estimator.means(Doses(self, doses), share)

    def at(self, doses: FloatArray) -> Estimates:
        """θ(t) at each dose, with the covariance."""
        estimates = self.means(doses, self.share).estimates(self.sampling, self.outcome)
        # If the model is exact, doses differ by rounding alone, which must not pass for an effect.
        return estimates.plus(np.diag(1e-12 * np.diag(estimates.covariance) + 1e-24 * estimates.values**2))

    def ess(self, doses: FloatArray) -> FloatArray:
        """The effective number of rows in the smoother's window at each dose."""
        kernel, _ = self.smoother.tables(doses, self.bandwidth)
        return 1 / (self.smoother.totals(self.smoother.weights) @ kernel**2)

    @property
    def model(self) -> OutcomeModel | None:
        return self.estimator.model

    @property
    def heap(self) -> float | None:
        """The dose at which the curve may jump, and across which nothing is smoothed."""
        return self.smoother.heap

    @cached_property
    def sampling(self) -> Sampling:
        return sampling_of(self.design.sample)

    @cached_property
    def span(self) -> tuple[float, float]:
        """Of the doses that it rests on. A design may leave rows unused, but a model uses all that have an outcome."""
        used = self.smoother.weights > 0 if self.model is None else self.outcome.observed
        doses = self.design.sample.treatment[used]
        return doses.min(), doses.max()

    @cached_property
    def seen(self) -> FloatArray:
        """The distinct doses that have an outcome, but for a heap."""
        dose = self.design.sample.treatment
        return np.unique(dose[self.outcome.observed & above_heap(dose, self.heap)])

    @cached_property
    def smoothing_residuals(self) -> FloatArray:
        """The outcomes less the local line at each row's own dose."""
        smooth, leverage = self.smoother.fitted(self.outcome.values, self.bandwidth)
        return (self.outcome.values - smooth) * (inflation(leverage) if self.outcome.small_sample else 1)

    def _check_reach(self, doses: FloatArray) -> None:
        """Refuse to go beyond the outcomes by over a tenth of the design's doses, which may span more than they do."""
        low, high = self.span
        slack = np.ptp(self.design.sample.treatment) / 10
        beyond = doses[np.abs(doses - doses.clip(low, high)) > slack]
        if beyond.size:
            raise InputError(
                f"There is no estimate at the dose {beyond[0]:g}: the rows that have an outcome and are used "
                f"run from {low:.7g} to {high:.7g}. Pass doses= within that range."
            )


class Doses(Interventions):
    """Everyone gets one dose. The smoother holds the weights w, and sums over its bins in place of the rows."""

    def __init__(self, curve: Curve, doses: FloatArray) -> None:
        super().__init__(curve.smoother.weights, len(doses))
        self.curve, self.smoother, self.doses = curve, curve.smoother, doses
        self.kernel, self.line = curve.smoother.tables(doses, curve.bandwidth)

    def treatments(self, rows: slice) -> FloatArray:
        """t."""
        return self.doses[None]

    def relevance(self, rows: slice) -> FloatArray:
        """ℓᵢ(t)."""
        bins = self.smoother.codes[rows]
        return self.line.take(bins, axis=0) if len(self.doses) > NARROW else self.line.T.take(bins, axis=1).T

    def mean(self, values: FloatArray) -> FloatArray:
        """Σᵢ wᵢ·ℓᵢ(t)·valuesᵢ."""
        return self.smoother.totals(values) @ self.line

    @cached_property
    def weights(self) -> RowBlocks:
        def block(rows: slice) -> FloatArray:
            relevance = self.relevance(rows)
            relevance *= self.row_weights[rows, None]
            return relevance

        return Computed(*self.shape, block)

    def deviations(self, values: FloatArray) -> RowBlocks:
        """An outcome model's spline has taken the smooth from its residuals already."""
        return (self.curve.smoothing_residuals if self.curve.model is None else values)[:, None]

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """A line may cross zero, and a window may have no events. So half an event is added."""
        if outcome.family is GAUSSIAN:
            return means
        event = outcome.event_size * self.smoother.totals(self.row_weights / outcome.person_time) @ self.kernel**2
        return with_half_event(means, event, outcome.family)


def _correction_share(curve: Curve) -> float:
    """s = F² / (F² + 2), where F is the correction's mean squared t statistic over the central 90% of the doses.

    Where the outcome model is right the correction is pure noise, and unequal weights make it large. Under a wrong
    model F grows with the sample and s tends to 1, which keeps the curve doubly robust. The rule is gpsvar's own, and
    tests/estimators/test_curve_rules.py holds it to both.
    """
    sample = curve.design.sample
    rest = above_heap(sample.treatment, curve.heap)
    low, high = quantile(sample.treatment[rest], [0.05, 0.95], sample.weights[rest])
    doses = np.linspace(low, high, 10)
    if curve.heap is not None:
        doses = np.r_[curve.heap, doses]

    corrections, errors = curve.estimator.corrections(Doses(curve, doses))
    variances = np.diag(errors.estimates(curve.sampling, curve.outcome).covariance)
    statistic = over(corrections**2, variances).mean()
    return float(1 - 2 / (2 + min(statistic, 1e9) ** 2))


def _smoother(design: DoseWeighting, outcome: Outcome, weights: FloatArray) -> Smoother:
    """It keeps a heap apart from the other doses, if the outcomes allow."""
    dose, heap = design.sample.treatment, design.fit.heap
    if heap is not None and not stands_apart(dose[outcome.observed], heap):
        heap = None
    weights = weights / weights.max()
    return Smoother.of(dose, weights / weights.sum(), heap)


# What every estimator of a dose's effect shares


def dose_estimator(design: DoseWeighting, outcome: Outcome) -> Estimator:
    """The augmented estimator, with the outcome model of a dose."""
    check_outcome_and_dose_vary(design, outcome)
    return estimator_for(design, outcome, lambda outcome: dose_model(design, outcome))


def dose_bandwidth(sample: Sample, rows: BoolArray) -> float:
    """Silverman's reference for the doses of some rows, which are those outside any heap."""
    return reference_bandwidth(sample.treatment[rows], sample.weights[rows])


def check_outcome_and_dose_vary(design: DoseWeighting, outcome: Outcome) -> None:
    doses = design.sample.treatment[design.weights * outcome.observed > 0]
    if not doses.size or doses.min() == doses.max():
        raise InputError(
            f"A curve needs outcomes at two doses or more, but the design has {counted(doses.size)} with a "
            f"value of {outcome.name!r}, at {counted(doses.size > 0, 'dose')}. Widen the design, or fill the gaps."
        )
    values = outcome.values[outcome.observed]
    if not np.isnan(end_of_range(outcome.family, outcome.values[outcome.observed])):
        raise InputError(
            f"The outcome {outcome.name!r} is {values[0]:g} in all {counted(len(values))}, so its curve has no "
            "interval. Use rows among which it varies."
        )
