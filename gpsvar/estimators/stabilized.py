"""Stabilized weights for a treatment over time (Robins, Hernán and Brumback 2000).

    SWₜ = Π f(Aₛ | Aₛ₋₁, V) / g(Aₛ | Hₛ), over the periods s ≤ t

g is the treatment model, given the whole history H. The numerator f knows only the last treatment, whether the period
is the first, and any further terms V. Under these weights the treatment depends on nothing else.
"""

from dataclasses import replace

import numpy as np

from gpsvar.data.periods import PeriodOutcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import FloatArray, over, stored
from gpsvar.numerics.dose_distribution import DoseDistribution, on_scale
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.families import GAUSSIAN, LOGIT, Family
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.multinomial import fit_multinomial, softmax
from gpsvar.numerics.standardized import Standardized
from gpsvar.outcome.losses import Losses
from gpsvar.stages import DoseFit, ScoreFit

MOST_LOG_WEIGHT = 100  # which leaves room for the fourth powers in the degrees of freedom


def stabilized_weights(fit: ScoreFit | DoseFit, *terms: FloatArray) -> FloatArray:
    """SW for each row, without the sampling weights. `terms` are the columns of V."""
    sample = fit.sample
    if isinstance(fit, ScoreFit):
        log_ratios = _arm_log_ratios(fit, *terms)
    else:
        log_ratios = dose_numerator(fit, *terms).log_density(sample.treatment) - fit.log_density(sample.treatment)
    return np.exp(np.minimum(sample.layout.cumsum(log_ratios), MOST_LOG_WEIGHT))


def _arm_log_ratios(fit: ScoreFit, *terms: FloatArray) -> FloatArray:
    """The numerator is a logit, on the treatment model's rows. A treatment that the past decides has a ratio of 1."""
    sample = fit.sample
    free = sample.among(fit.chain.sample)
    x = _numerator_columns(sample, sample.treatment_columns, terms)[free]
    arms = sample.treatment[free].astype(np.intp)

    if len(sample.levels) == 2:
        log_odds = (x @ fit_glm(x, 1.0 * arms, sample.weights[free], LOGIT).coef)[None]
    else:
        log_odds = fit_multinomial(x, arms, sample.weights[free]).coef.reshape(-1, x.shape[1]) @ x.T

    log_ratios = np.zeros(len(sample))
    log_ratios[free] = np.log(softmax(log_odds)[arms, np.arange(len(arms))] / fit.chances[free, arms])
    return log_ratios


def dose_numerator(fit: DoseFit, *terms: FloatArray) -> DoseDistribution:
    """A linear model on the GPS's scale, with one spread in the first period and another later. A heap has a logit.

    Its errors have the shape of the GPS's. A numerator with other tails would make the weights wild for no reason.
    """
    sample = fit.sample
    above = above_heap(sample.treatment, fit.heap)
    dose = np.where(above, on_scale(sample.treatment, log=fit.log), 0)
    x = _numerator_columns(sample, [dose] if fit.heap is None else [dose, 1.0 * above], terms)

    def fitted(y: FloatArray, weights: FloatArray, family: Family) -> FloatArray:
        return family.mean(x @ fit_glm(x, y, weights, family).coef)

    weights = sample.weights * above
    mean = fitted(dose, weights, GAUSSIAN)
    is_later = np.minimum(sample.layout.period, 1)
    variances = over(np.bincount(is_later, weights * (dose - mean) ** 2), np.bincount(is_later, weights))
    heap_chance = 0.0 if fit.heap is None else LOGIT.inside(fitted(1.0 * ~above, sample.weights, LOGIT))

    # A dose that the past decides, as when everyone starts at the same one, keeps the GPS and so has a ratio of 1.
    is_free = variances[is_later] > 1e-12 * np.var(dose)
    return DoseDistribution(
        np.where(is_free, mean, fit.mean),
        np.where(is_free, np.sqrt(variances)[is_later], fit.sd),
        log=fit.log,
        heap=fit.heap,
        heap_chance=np.where(is_free, heap_chance, fit.heap_chance),
        residuals=fit.residuals,
    )


def _numerator_columns(sample: Sample, treatment: list[FloatArray], terms: tuple[FloatArray, ...]) -> FloatArray:
    panel = sample.layout
    columns = side_by_side(np.ones(len(sample)), 1.0 * (panel.period == 0), *map(panel.lag, treatment), *terms)
    return stored(Standardized(columns))


def stabilized_losses(sample: Sample, outcome: PeriodOutcome) -> tuple[FloatArray, Losses]:
    """The weights for losses, over those from a logit on the treatment alone; and the models of the former."""
    panel = sample.layout
    losses = Losses.fit(sample, outcome)

    def weights(models: Losses) -> FloatArray:
        """An earlier gap in a measurement is no loss."""
        return models.weights(panel) if outcome.is_event else models.within.weights * models.into_period(panel)

    if not (losses.within.words or losses.after.words):
        return weights(losses), losses
    on_treatment = replace(outcome, covariates=None, learner=None, censoring=sample.covariates.without_columns())
    return over(weights(losses), weights(Losses.fit(sample, on_treatment))), losses
