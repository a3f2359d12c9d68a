"""The doubly robust mean: augmented inverse probability weighting (Robins, Rotnitzky and Zhao 1994).

Row i has covariates Xᵢ, a treatment Aᵢ and an outcome Yᵢ, whose mean an outcome model puts at m(Aᵢ, Xᵢ). The mean
outcome under an intervention that gives the row the treatment dᵢ is estimated by

    μ = Σ pᵢ m(dᵢ, Xᵢ)  +  Σ wᵢ [Yᵢ − m(Aᵢ, Xᵢ)]
        plug-in mean       weighted residuals

The pᵢ are the rows' shares of the target population. The wᵢ are the design's weights among the rows that show what the
intervention does: for the ATE of an arm, 1(Aᵢ = a)/P(A = a | Xᵢ). Each set sums to 1. The estimate is consistent if
either the model or the weights are right. With no model it is Σ wᵢ Yᵢ.

That sum is the estimate for written terms. For a risk or a rate, the default takes the same three means through the
link g, which keeps it in range; and a curve may take only a share s of the correction:

    g(μ) = g(Σ pᵢ m(dᵢ, Xᵢ)) + s·[g(Σ wᵢ Yᵢ) − g(Σ wᵢ m(Aᵢ, Xᵢ))]

With rᵢ for a residual and r̄ for their weighted mean, a row's influence on μ is

    wᵢ (rᵢ − r̄)  +  pᵢ [m(dᵢ, Xᵢ) − plug-in mean]  +  its influence through each fitted model.

`Estimator.means` has the formula. Its three steps after the sums serve any estimator of this form: `add_correction`
keeps the mean in its range, `augmented_terms` gives the first two terms of the influence function, and `linearize`
adds the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.odd_values import wild_notes
from gpsvar.data.outcome import Outcome, StageInfluence
from gpsvar.inference.influence import Linearized, OnRows, WeightDerivatives, total_over
from gpsvar.inference.small_samples import Tails, excess_over_poisson, long_tails
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks, blocks, computed
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family
from gpsvar.numerics.linalg import cross, outer
from gpsvar.numerics.progress import working
from gpsvar.outcome.model import ModelInfluence, OutcomeModel
from gpsvar.stages import Weighting

# Times the largest outcome, which exp can make of one far row (test_a_plug_in_mean_far_beyond_every_count_is_refused).
ABSURD = 100


class Estimator:
    """The mean of an outcome under any interventions, from a design and an outcome model or none.

    Attributes
    ----------
    weights
        Each row's weight, which its `Interventions` must be given.
    denominator
        The estimator by whose means these are divided, if there is one. See `RateEstimator`.
    """

    denominator: Estimator | None = None

    def __init__(self, design: Weighting, outcome: Outcome, model: OutcomeModel | None) -> None:
        self.design, self.outcome, self.model = design, outcome, model
        self.weights = outcome.weighted(design.weights)

    @working("Estimates")
    def means(self, interventions: Interventions, share: float = 1) -> Linearized:
        """The mean under each intervention, with a `share` of its correction by the weighted residuals."""
        outcome, model = self.outcome, self.model
        if model is None:
            return self._weighted_means(interventions, outcome.values)

        target = target_shares(self.design, outcome)
        predictions = computed(*interventions.shape, lambda rows: model.predict(interventions.treatments(rows), rows))

        plug_in = cross(predictions, target)  # Σ p m(d, X)
        observed = interventions.mean(outcome.values)  # Σ w Y
        fitted = interventions.mean(model.fitted)  # Σ w m(A, X)
        self._check_plug_in(plug_in)
        means = add_correction(plug_in, observed, fitted, outcome, interventions, share)  # μ

        terms = augmented_terms(means, interventions, self.residuals, predictions, target)
        return self._linearize(interventions, means.values, terms)

    def corrections(self, interventions: Interventions) -> tuple[FloatArray, Linearized]:
        """The weighted residuals; and the weighted means of the fit, with the errors of those residuals."""
        assert self.model is not None
        observed = interventions.in_range(interventions.mean(self.outcome.values), self.outcome)
        fitted = self._weighted_means(interventions, self.model.fitted)
        return observed - fitted.values, fitted

    @property
    def numerator(self) -> Estimator:
        """The estimator of the means before any `denominator` divides them."""
        return self

    @property
    def residuals(self) -> FloatArray:
        """Those that the errors use, which are enlarged for their leverage. With no model they are the outcomes."""
        if self.model is None:
            return self.outcome.values
        return self.outcome.values - self.model.fitted + self.model.leverage_correction

    @property
    def unexplained(self) -> FloatArray:
        """The outcome model's own residuals, in the units of the means."""
        assert self.model is not None
        return self.outcome.values - self.model.fitted

    @property
    def has_model_variance(self) -> bool:
        """Whether a model of the outcome's variance stands beside the sandwich."""
        return self.outcome.family is not GAUSSIAN or self._tails is not None

    def _check_plug_in(self, plug_in: FloatArray) -> None:
        outcome = self.outcome
        if outcome.family is POISSON and plug_in.max() > ABSURD * outcome.values.max():
            raise InputError(
                f"The outcome model carries the mean of {outcome.name!r} to {plug_in.max():.3g}, far beyond any "
                "outcome. Look for far values in its terms, write their logs, or use the default outcome model. "
                + " ".join(wild_notes(self.design.sample, outcome))
            )

    def _weighted_means(self, interventions: Interventions, values: FloatArray) -> Linearized:
        """The weighted means of some values, with the errors of the weighted residuals."""
        means = interventions.in_range(interventions.mean(values), self.outcome)
        return self._linearize(interventions, means, weighted_terms(interventions, self.residuals))

    def _linearize(self, interventions: Interventions, means: FloatArray, terms: DirectTerms) -> Linearized:
        """The means, with the fits of the outcome model and of any pseudo-outcomes in their errors."""
        model_fits = []
        if self.model is not None:
            by_fitted = Computed(*interventions.shape, lambda rows: -terms.by_outcome[rows])
            model_fits = self.model.backward(interventions.treatments, terms.by_prediction, by_fitted)
        by_value = _by_outcome_in_all(terms, model_fits)
        earlier_fits = [stage.backward(by_value) for stage in self.outcome.stages]
        return linearize(self.design, means, terms, self._noise(means), model_fits, earlier_fits)

    def _noise(self, means: FloatArray) -> Noise:
        """The outcomes' variance under their family, with Pearson's dispersion about any model."""
        outcome, family, count = self.outcome, self.outcome.family, len(means)
        if self._tails is not None:
            return Noise(self._tails.sd[:, None], np.ones(count), self._tails.kurtosis)
        if family is GAUSSIAN:
            return Noise(None, np.zeros(count))
        if self.model is None:
            return Noise(outcome.person_time[:, None] ** -0.5, outcome.event_size * family.variance(means))

        variance = family.variance(self.model.fitted).clip(0)
        time = outcome.person_time * outcome.observed
        scores = time * self.residuals
        dispersion = scores @ scores / max(time @ variance, 1e-300)
        sd = np.sqrt(variance / outcome.person_time)
        return Noise(sd[:, None], np.full(count, dispersion), self._excess_over_poisson)

    @cached_property
    def _tails(self) -> Tails | None:
        """A Gaussian outcome has no variance of its family's to fall back on, so a skewed one is given its own."""
        outcome, model, sample = self.outcome, self.model, self.design.sample
        if model is None or outcome.family is not GAUSSIAN or not outcome.small_sample:
            return None
        return long_tails(self.residuals, [*sample.treatment_columns, model.fitted], sample.weights * outcome.observed)

    @cached_property
    def _excess_over_poisson(self) -> float:
        """The kurtosis of a count's residuals, where their tails are longer than the family's."""
        outcome, seen = self.outcome, self.outcome.observed
        if self.model is None or outcome.family is not POISSON:
            return 0
        time = outcome.person_time[seen]
        return excess_over_poisson(time * self.residuals[seen], time * self.model.fitted[seen])


def target_shares(design: Weighting, outcome: Outcome) -> FloatArray:
    """Each row's share of the target population, or of its person-time."""
    target = design.target * outcome.person_time
    return target / target.sum()


# The correction of the plug-in mean.


class Corrected(NamedTuple):
    """Plug-in means and their corrected values, with the factors by which those take on each part's noise."""

    values: FloatArray
    plug_in: FloatArray
    on_plug_in: FloatArray
    on_residuals: FloatArray


def add_correction(
    plug_in: FloatArray,
    observed: FloatArray,
    fitted: FloatArray,
    outcome: Outcome,
    interventions: Interventions,
    share: float = 1,
) -> Corrected:
    """plug_in + share·(observed − fitted), kept within the outcome's range.

    A searched model's three parts are added on the link scale. Written terms get the textbook's sum, but it may
    take the mean no more than half way from the sum on the link scale to an end of the range.
    """
    family = outcome.family
    link_plug_in = family.link(family.inside(plug_in))
    link_observed = family.link(interventions.in_range(observed, outcome))
    link_fitted = family.link(interventions.in_range(fitted, outcome))
    link_mean = link_plug_in + share * (link_observed - link_fitted)
    means = family.mean(link_mean)

    if outcome.settings.corrects_on_link_scale:
        # The delta method's factors. The observed and the fitted mean share one, which is exact where they agree.
        on_plug_in = family.slope(link_mean) / family.slope(link_plug_in)
        on_residuals = family.slope(link_mean) / family.slope(link_observed)
    else:
        plain_sum = plug_in + share * (observed - fitted)
        means = np.clip(plain_sum, *family.half_way_to_ends(means))
        on_plug_in = on_residuals = np.ones(len(means))

    # Taking a share s of a correction leaves s² of its variance as noise, and s(1 − s) as expected squared bias.
    # Together they are s.
    return Corrected(means, plug_in, on_plug_in, np.sqrt(share) * on_residuals)


# The influence function. Each matrix has a row for each row of the data, and a column for each mean.


class DirectTerms(NamedTuple):
    """How each row moves the means while every fitted model is held fixed."""

    residual_term: RowBlocks  # w (r − r̄)
    population_term: RowBlocks | None  # p [m(d, X) − plug-in mean]
    by_outcome: RowBlocks  # the derivatives in the row's outcome, and minus those in its fit: w
    by_prediction: RowBlocks | None  # those in its predictions: p


class Noise(NamedTuple):
    """A model of the outcomes' variance, for samples too small for the sandwich alone. See `Linearized`."""

    sd: RowBlocks | None  # of each row's outcome, up to a factor. None if all are alike
    dispersion: FloatArray  # the square of that factor, for each mean
    kurtosis: float = 0


def weighted_terms(interventions: Interventions, residuals: RowBlocks) -> DirectTerms:
    """Those of weighted means alone."""
    slopes = interventions.slopes(residuals)
    return DirectTerms(computed(*interventions.shape, lambda rows: slopes[rows]), None, interventions.weights, None)


def augmented_terms(
    means: Corrected, interventions: Interventions, residuals: RowBlocks, predictions: RowBlocks, target: FloatArray
) -> DirectTerms:
    """Those of plug-in means that weighted residuals have corrected."""
    shape = interventions.shape

    def population_term(rows: slice) -> FloatArray:
        return (predictions[rows] - means.plug_in) * means.on_plug_in * target[rows, None]

    def scaled(matrix: RowBlocks) -> RowBlocks:
        if np.all(means.on_residuals == 1):
            return matrix
        return computed(*shape, lambda rows: matrix[rows] * means.on_residuals)

    weighted = weighted_terms(interventions, residuals)
    return DirectTerms(
        residual_term=scaled(weighted.residual_term),
        population_term=computed(*shape, population_term),
        by_outcome=scaled(weighted.by_outcome),
        by_prediction=Computed(*shape, lambda rows: outer(target[rows], means.on_plug_in)),
    )


def linearize(
    design: Weighting,
    means: FloatArray,
    terms: DirectTerms,
    noise: Noise,
    model_fits: Sequence[ModelInfluence] = (),
    earlier_fits: Sequence[StageInfluence] = (),
) -> Linearized:
    """Means with their whole influence function.

    `model_fits` are those of the outcome model, and `earlier_fits` those that made any pseudo-outcomes.
    """
    rows, everyone, count = design.sample.rows, design.fitted_sample, len(means)

    # A factor of the weights may take part of the first two terms into its own, as rebalancing does.
    (residual_term, population_term), weight_model_terms = design.backward(
        WeightDerivatives(terms.residual_term, terms.population_term)
    )
    outcome_model_terms = [_row_by_row(fit.loadings, fit.residuals[:, None]) for fit in model_fits]
    pseudo_outcome_terms = [OnRows(rows, fit.influence) for fit in earlier_fits]
    own_terms = OnRows(rows, _sum([residual_term, population_term, *outcome_model_terms]))
    influence = total_over(everyone, [own_terms, *weight_model_terms, *pseudo_outcome_terms])

    own_loadings = _by_outcome_in_all(terms, model_fits)
    if noise.sd is not None:
        own_loadings = _row_by_row(own_loadings, noise.sd)
    loadings = [own_loadings, *(fit.loadings for fit in earlier_fits if fit.loadings is not None)]
    biases = [fit.bias for fit in model_fits] + [fit.bias for fit in earlier_fits]

    return Linearized(
        means,
        influence,
        loadings=total_over(everyone, [OnRows(rows, each) for each in loadings]),
        dispersion=noise.dispersion,
        bias=np.zeros((count, count)) + sum(biases),
        left_out=np.full(count, any(fit.left_out for fit in model_fits)),
        kurtosis=noise.kurtosis,
    )


def _by_outcome_in_all(terms: DirectTerms, model_fits: Sequence[ModelInfluence]) -> RowBlocks:
    """The means' derivatives in each row's outcome: directly, and through the outcome model."""
    return _sum([terms.by_outcome, *(fit.loadings for fit in model_fits)])


def _sum(matrices: Sequence[RowBlocks | None]) -> RowBlocks:
    present = [matrix for matrix in matrices if matrix is not None]
    n, count = present[0].shape
    return Computed(n, count, lambda rows: reduce(np.add, (matrix[rows] for matrix in present)))


def _row_by_row(matrix: RowBlocks, factors: RowBlocks) -> RowBlocks:
    n, count = matrix.shape
    return Computed(n, count, lambda rows: matrix[rows] * factors[rows])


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

    def slopes(self, values: Any) -> RowBlocks:
        """The derivatives of that mean in the log of each row's weight."""
        deviations = self.deviations(values)
        return Computed(*self.shape, lambda rows: self.weights[rows] * deviations[rows])

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """Means of an outcome or of its fit, moved so as to have a link."""
        return outcome.family.inside(means)


class Arms(Interventions):
    """Everyone gets one arm."""

    def __init__(self, weights: FloatArray, received: FloatArray, arms: Sequence[int]) -> None:
        super().__init__(weights, len(arms))
        self.received, self.arms = received, np.array([arms], dtype=float)

    def treatments(self, rows: slice) -> FloatArray:
        return self.arms

    def relevance(self, rows: slice) -> FloatArray:
        return (self.received[rows] == self.arms.T).T
