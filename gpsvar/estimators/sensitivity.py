"""Bounds on an effect under a hidden confounder (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis 2022).

An estimate θ can be written as the mean of α·Y, for some weights α: its Riesz representer. A hidden confounder that
explains a share R²ᵧ of the outcome's residual variance, and a share R²ₐ of the variance of α, biases it by at most

    |bias| ≤ √(R²ᵧ·R²ₐ / (1 − R²ₐ)) · σν,

where σ² is the outcome's residual variance and ν² the mean of α². Under person-time, both are means over the
person-time. This file has the bounds, then σ² and ν² for each estimator, and then the shares of measured covariates.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import optimize

from gpsvar.data.errors import InputError, listed, suggestion
from gpsvar.data.estimands import ESTIMANDS
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.augmented import Estimator
from gpsvar.estimators.policy import Policies
from gpsvar.estimators.rates import estimator_for
from gpsvar.estimators.survival import at_horizon
from gpsvar.estimators.trend import Slope
from gpsvar.inference.contrasts import Pair
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.influence import OnRows, most_weight, total_over
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, over, stored
from gpsvar.outcome.choice import arm_model
from gpsvar.outcome.expected_treatment import with_expected_treatment
from gpsvar.stages import Analysis, ArmWeighting, Weighting


def bias_factor(outcome_share: Any, treatment_share: Any) -> Any:
    """The most bias, in units of σν."""
    return np.sqrt(outcome_share * treatment_share / (1 - treatment_share))


def bounds(estimates: Estimates, factors: Any) -> tuple[FloatArray, FloatArray]:
    """θ + factors·σν, and the standard errors of that. `estimates` are θ and σν."""
    effect, scale = estimates.values
    covariance = estimates.covariance
    variances = covariance[0, 0] + 2 * factors * covariance[0, 1] + factors**2 * covariance[1, 1]
    return effect + factors * scale, np.sqrt(np.maximum(variances, 0))


def robustness_value(estimates: Estimates, critical: Any) -> float:
    """The share, equal in both, at which the bound toward zero lies `critical` standard errors from zero."""
    effect, scale = estimates.values
    side = np.copysign(1, effect)

    def margin(factor: float) -> float:
        bound, error = bounds(estimates, -side * factor)
        return float(side * bound - critical * error)

    if margin(0) <= 0:
        return 0.0
    if not scale:
        return 1.0
    f = optimize.brentq(margin, 0, 2 * abs(effect) / scale, xtol=1e-14)
    return float(2 * f / (np.sqrt(f**2 + 4) + f))  # (√(f⁴ + 4f²) − f²)/2, without the cancellation


def with_scale(reported: Estimates, influence: FloatArray, scale: Moment, design: Weighting) -> Estimates:
    """θ as it was reported, and σν beside it. The `influence` on θ gives their correlation."""
    everyone = design.fitted_sample
    on_scale = stored(total_over(everyone, [OnRows(design.sample.rows, scale.influence)]))
    covariance = sampling_of(everyone).covariance(np.column_stack([influence, on_scale]))

    # The reported error has small-sample corrections that this plain sandwich lacks.
    factors = np.r_[over(reported.std_err, np.sqrt(covariance[:1, 0])), 1]
    covariance *= np.outer(factors, factors)
    covariance[0, 0] = reported.covariance[0, 0]
    return Estimates(np.r_[reported.values, scale.values], covariance, np.full((2, 2), reported.inverse_df[0, 0]))


# σ² and ν²


class Moment(NamedTuple):
    """Means, with each row's influence on them in a column for each."""

    values: FloatArray
    influence: FloatArray

    @classmethod
    def of(cls, terms: FloatArray, weights: FloatArray) -> Self:
        shares = weights / weights.sum()
        terms = terms.reshape(len(weights), -1)
        values = shares @ terms
        return cls(values, shares[:, None] * (terms - values))


class Moments(NamedTuple):
    """σ², and ν² for each contrast."""

    sigma2: Moment
    nu2: Moment
    implied_nu2: FloatArray  # as the scores imply it. It is steadier, and a benchmark is a small difference of two

    @property
    def scale(self) -> Moment:
        """σν."""
        sigma2, nu2 = self.sigma2, self.nu2
        values = np.sqrt(sigma2.values * nu2.values)
        return Moment(values, over(nu2.values * sigma2.influence + sigma2.values * nu2.influence, 2 * values))


def arm_moments(design: ArmWeighting, outcome: Outcome, pairs: list[Pair]) -> Moments:
    """α is the inverse probability weight, whatever the design, since the bias is that of the population."""
    sample = design.sample
    most = most_weight(len(sample), bounded=outcome.settings.bounds_weights)
    outcome = with_outcome_model(sample, outcome)
    if outcome.follow_up:
        outcome = at_horizon(design, outcome)
    estimator = estimator_for(design, outcome, partial(arm_model, replace(design, focal=None)))
    weights = sample.weights * estimator.outcome.person_time
    target, tilt = _target_and_tilt(design)

    # Each row's α were it in each arm, but for the sign and for the target's share of the rows
    alpha = tilt[:, None] / np.maximum(design.fit.chances, tilt[:, None] / most + 1e-300)
    compared = np.array(list(sample.levels))[np.array(pairs)]
    squares = np.transpose([np.sum(alpha[:, arms] ** 2 * (design.arms[:, None] == arms), axis=1) for arms in compared])
    functional = np.transpose([target * alpha[:, arms].sum(axis=1) for arms in compared])  # the paper's m(α)

    # Both m(α) and 2·m(α) − α² have the mean ν². The latter is not moved by small errors in the scores, but it fails
    # under large ones, or if rows are unmatched.
    terms = 2 * functional - squares
    usable = (weights @ terms > 0) & (not design.matched)
    debiased = Moment.of(np.where(usable, terms, functional), weights)
    # It errs downward, too, and one large weight can take it below any possible value. The mean of m(α) cannot.
    implied = Moment.of(functional, weights).values
    values = np.maximum(debiased.values, implied)

    share = Moment.of(target, weights)
    influence = debiased.influence - 2 * values * share.influence / share.values
    nu2 = Moment(values / share.values**2, influence / share.values**2)
    return Moments(_residual_variance(estimator), nu2, implied / share.values**2)


def trend_moments(slope: Slope, per: float) -> Moments:
    """α is the dose's residual over its variance, which makes these Cinelli and Hazlett's (2020) for least squares."""
    variance = Moment.of(slope.dose.residuals**2 / per**2, slope.weights)
    nu2 = Moment(1 / variance.values, -variance.influence / variance.values**2)
    return Moments(Moment.of(slope.residuals**2, slope.weights), nu2, nu2.values)


def policy_moments(estimator: Estimator, policies: Policies) -> Moments:
    """α is the density ratio, less 1."""
    as_observed, under_policy = stored(policies.weights).T
    nu2 = Moment.of((over(under_policy, as_observed) - 1) ** 2, as_observed)
    return Moments(_residual_variance(estimator), nu2, nu2.values)


def with_outcome_model(sample: Sample, outcome: Outcome) -> Outcome:
    """Residuals need an outcome model, so an estimate that had none gets the default."""
    return outcome if outcome.covariates else replace(outcome, covariates=sample.covariates, as_written=False)


def _target_and_tilt(design: ArmWeighting) -> tuple[FloatArray, FloatArray]:
    """How much each row counts in the target population, and the mean of that given its covariates."""
    target = design.target / design.sample.weights
    if design.focal is not None:
        return target, design.fit.chances[:, design.focal]
    if np.ptp(target) > 1e-9 and not design.matched:  # the overlap follows the chances
        target = ESTIMANDS["ATO"].tilt(design.fit.chances)
    return target, target


def _residual_variance(estimator: Estimator) -> Moment:
    outcome = estimator.outcome
    return Moment.of(estimator.unexplained**2, outcome.weighted(estimator.design.sample.weights))


# Benchmarks: how strong a measured covariate is, in the units of a hidden confounder's shares


def benchmark_shares(full: Moments, short: Moments) -> FloatArray:
    """For each contrast, a row with what some covariates take from σ² and add to ν². `short` is without them."""
    outcome = over(short.sigma2.values, full.sigma2.values) - 1
    treatment = over(full.implied_nu2, short.implied_nu2) - 1
    return np.column_stack(np.broadcast_arrays(outcome, treatment)).clip(0)


def without_covariates(analyses: Sequence[Analysis], names: frozenset[Hashable]) -> list[Analysis]:
    """Each subgroup's analysis, had those columns not been measured. The target population stays as it is."""
    fit = analyses[0].design.fit.without(names)
    shorter = []
    for analysis in analyses:
        sample = analysis.design.sample.without(names)
        own_fit = replace(fit.take(fit.sample.among(sample)), sample=sample)
        design = replace(analysis.design, sample=sample, fit=own_fit)

        outcome = analysis.outcome
        if outcome.searched:  # the treatment's predictions would else stand in for the columns
            design = replace(design, sample=with_expected_treatment(sample, design.expected_treatment))
        covariates = outcome.covariates and outcome.covariates.without(names)
        learner = outcome.learner if covariates and covariates.columns else None
        outcome = replace(outcome, covariates=covariates, learner=learner)

        shorter.append(replace(analysis, design=design, outcome=outcome))
    return shorter


def read_benchmark(benchmark: Any, analyses: Sequence[Analysis]) -> frozenset[Hashable]:
    """The columns of the data that it names."""
    names = list(benchmark) if isinstance(benchmark, list | tuple) else [benchmark]
    matrices = [matrix for each in analyses for matrix in (each.design.sample.covariates, each.outcome.covariates)]
    columns = [column for matrix in matrices if matrix is not None for column in matrix.columns]
    known = sorted({name for column in columns for name in column.made_of}, key=str)
    for name in names or [None]:
        if name not in known:
            raise InputError(
                f"benchmark must name columns among the covariates, unlike {name!r}. {suggestion(name, known)}"
            )
    if analyses[0].design.fit.without is None:
        raise InputError(
            f"A benchmark refits the treatment model without {listed(names)}, and these scores were made elsewhere. "
            "Pass outcome_share= and treatment_share= instead."
        )
    return frozenset(names)
