"""The two variances behind the bounds of Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis (2022).

σ² is the outcome's residual variance, and ν² the mean square of the weights α that would give the estimate by
themselves. Under person-time, both are means over the person-time.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gpsvar.data.errors import InputError, listed, suggestion
from gpsvar.data.estimands import ESTIMANDS
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.arms import arm_model
from gpsvar.estimators.augmented import Estimator
from gpsvar.estimators.policy import Policies
from gpsvar.estimators.rates import estimator_for
from gpsvar.estimators.survival import at_horizon
from gpsvar.estimators.trend import Slope
from gpsvar.inference.contrasts import Pair
from gpsvar.inference.influence import most_weight
from gpsvar.numerics.arrays import FloatArray, over, stored
from gpsvar.outcome.expected_treatment import with_expected_treatment
from gpsvar.stages import Analysis, ArmWeighting


class Moment(NamedTuple):
    """Means, with each row's influence on them in a column for each."""

    values: FloatArray
    influence: FloatArray

    @classmethod
    def of(cls, terms: FloatArray, weights: FloatArray) -> Self:
        shares, terms = weights / weights.sum(), terms.reshape(len(weights), -1)
        values = shares @ terms
        return cls(values, shares[:, None] * (terms - values))


class Moments(NamedTuple):
    outcome: Moment  # σ²
    weights: Moment  # ν², for each contrast
    expected: FloatArray | None = None  # ν² as the scores imply it, if that is another number

    @property
    def steady(self) -> FloatArray:
        """ν² for a benchmark, whose share is a small difference between two of these."""
        return self.weights.values if self.expected is None else self.expected

    @property
    def scale(self) -> Moment:
        """σν."""
        (sigma, by_sigma), (nu, by_nu) = self.outcome, self.weights
        values = np.sqrt(sigma * nu)
        return Moment(values, over(nu * by_sigma + sigma * by_nu, 2 * values))


def with_outcome_model(sample: Sample, outcome: Outcome) -> Outcome:
    """Residuals need an outcome model, so an estimate that had none gets the default."""
    return outcome if outcome.covariates else replace(outcome, covariates=sample.covariates, as_written=False)


def arm_moments(design: ArmWeighting, outcome: Outcome, pairs: list[Pair]) -> Moments:
    """α is the inverse probability weight, whatever the design, since the bias is that of the population."""
    sample, most = design.sample, most_weight(len(design.sample), bounded=outcome.searched)
    outcome = with_outcome_model(sample, outcome)
    outcome = at_horizon(design, outcome) if outcome.follow_up else outcome
    estimator = estimator_for(design, outcome, partial(arm_model, replace(design, focal=None)))
    measure, target = sample.weights * estimator.outcome.person_time, design.target / sample.weights
    if design.focal is None and np.ptp(target) > 1e-9 and not design.matched:  # the overlap follows the chances
        target = ESTIMANDS["ATO"].tilt(design.fit.chances)
    tilt = target if design.focal is None else design.fit.chances[:, design.focal]
    share, order = Moment.of(target, measure), np.array(list(sample.levels))
    inverse = tilt[:, None] / np.maximum(design.fit.chances, tilt[:, None] / most + 1e-300)
    compared = [inverse[:, order[list(pair)]] for pair in pairs]
    own = [
        np.sum(both**2 * (design.arms[:, None] == order[list(pair)]), axis=1)
        for both, pair in zip(compared, pairs, strict=True)
    ]
    applied = np.transpose([target * both.sum(axis=1) for both in compared])  # m(α)
    # 2·m(α) − α² is not moved by small errors in the scores. It fails under large ones, or if rows are unmatched.
    terms = 2 * applied - np.transpose(own)
    plain = Moment.of(np.where((measure @ terms > 0) & (not design.matched), terms, applied), measure)
    # It errs downward, though, and one large weight can take it below any possible value. The mean of m(α) cannot.
    expected = Moment.of(applied, measure).values
    values = np.maximum(plain.values, expected)
    influence = plain.influence - 2 * values * share.influence / share.values
    square = share.values**2
    return Moments(_residual_variance(estimator), Moment(values / square, influence / square), expected / square)


def trend_moments(slope: Slope, per: float) -> Moments:
    """α is the dose's deviation over its variance, which makes these Cinelli and Hazlett's (2020) for least squares."""
    spread = Moment.of(slope.deviation**2 / per**2, slope.weights)
    weights = Moment(1 / spread.values, -spread.influence / spread.values**2)
    return Moments(Moment.of(slope.residuals**2, slope.weights), weights)


def policy_moments(estimator: Estimator, policies: Policies) -> Moments:
    """α is the ratio of densities, less 1."""
    weights = stored(policies.weights)
    return Moments(
        _residual_variance(estimator), Moment.of((over(weights[:, 1], weights[:, 0]) - 1) ** 2, weights[:, 0])
    )


def _residual_variance(estimator: Estimator) -> Moment:
    outcome = estimator.outcome
    return Moment.of(estimator.unexplained**2, estimator.design.sample.weights * outcome.person_time * outcome.observed)


# How strong a measured covariate is, in the units of a hidden confounder's shares.


def read_benchmark(benchmark: Any, parts: Sequence[Analysis]) -> frozenset[Hashable]:
    """The columns of the data that it names."""
    names = list(benchmark) if isinstance(benchmark, list | tuple) else [benchmark]
    matrices = [m for part in parts for m in (part.design.sample.covariates, part.outcome.covariates) if m is not None]
    known = sorted({name for matrix in matrices for column in matrix.columns for name in column.made_of}, key=str)
    for name in names or [None]:
        if name not in known:
            raise InputError(
                f"benchmark must name columns among the covariates, unlike {name!r}. {suggestion(name, known)}"
            )
    if parts[0].design.fit.without is None:
        raise InputError(
            f"A benchmark refits the treatment model without {listed(names)}, and these scores were made elsewhere. "
            "Pass outcome_share= and treatment_share= instead."
        )
    return frozenset(names)


def without_covariates(parts: Sequence[Analysis], names: frozenset[Hashable]) -> list[Analysis]:
    """The parts as they would be had those columns not been measured. The target population stays as it is."""
    fit, shorter = parts[0].design.fit.without(names), []
    for part in parts:
        design, outcome = part.design, part.outcome
        sample, covariates = design.sample.without(names), outcome.covariates and outcome.covariates.without(names)
        learner = outcome.learner if covariates and covariates.columns else None
        own = replace(design, sample=sample, fit=replace(fit.take(fit.sample.among(sample)), sample=sample))
        if outcome.searched:  # the treatment's predictions would else stand in for the columns
            own = replace(own, sample=with_expected_treatment(sample, own.expected_treatment))
        shorter.append(replace(part, design=own, outcome=replace(outcome, covariates=covariates, learner=learner)))
    return shorter


def benchmark_shares(full: Moments, short: Moments) -> FloatArray:
    """For each contrast, a row with the gains in the outcome's and the treatment's variance."""
    outcome, treatment = (
        over(short.outcome.values, full.outcome.values),
        over(full.steady, short.steady),
    )
    return (np.column_stack(np.broadcast_arrays(outcome, treatment)) - 1).clip(0)
