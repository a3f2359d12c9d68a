"""The mean outcome had everyone in the target population been in each arm.

It is the doubly robust mean of augmented.py, with dᵢ = a for everyone and the design's weights among the rows in arm a.
This file adds what is particular to arms: an arm with no events, matches, and the errors of the design alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.after_matching import CloserMatching, allowing_for_missing
from gpsvar.estimators.augmented import Arms, Estimator
from gpsvar.estimators.rates import estimator_for
from gpsvar.inference.contrasts import ArmEstimates
from gpsvar.inference.influence import Linearized, concatenated
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, FloatArray, stored
from gpsvar.numerics.families import GAUSSIAN, LOGIT
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.logits import safe_logit
from gpsvar.outcome.choice import arm_model, end_of_range
from gpsvar.outcome.model import Given, OutcomeModel, PerArm
from gpsvar.stages import ArmWeighting


@dataclass(frozen=True, eq=False)
class ArmMeans:
    """One set of the arms' means, or a set for each of some times. Arms are in the order of the sample's `levels`."""

    means: Linearized
    model: OutcomeModel | None
    sizes: FloatArray  # the effective numbers of rows
    exposures: FloatArray  # in each set, the effective person-time, or without any the rows that are followed
    at_end: BoolArray  # in each set, whether an arm has no events, or nothing else


def arm_means(design: ArmWeighting, outcome: Outcome) -> ArmMeans:
    """The estimator at each arm. An arm with no events, or nothing else, has its mean at that end of the range."""
    check_arms(design, outcome)
    sample, levels = design.sample, list(design.sample.levels)
    estimator = estimator_for(design, outcome, partial(arm_model, design))
    weights = outcome.weighted(design.weights)
    arms = Arms(weights, sample.treatment, levels)

    if estimator.model is None and design.matched:
        means = replace(on_the_score(design, outcome).means(arms), values=arms.mean(outcome.values))
    elif estimator.denominator is not None:  # person-time is modelled, and so no part of the weights
        means = estimator.means(Arms(estimator.weights, sample.treatment, levels))
    else:
        means = estimator.means(arms)

    in_arms = [outcome.values[(sample.treatment == arm) & (weights > 0)] for arm in levels]
    ends = np.array([end_of_range(outcome.family, values) for values in in_arms])
    at_end = ~np.isnan(ends)
    means = replace(means, values=np.where(at_end, ends, outcome.family.inside(means.values)))

    squared_weights = np.square(arms.weights[:])
    sizes = 1 / squared_weights.sum(axis=0)
    exposures = 1 / (1 / outcome.person_time @ squared_weights)
    return ArmMeans(means, estimator.model, sizes, exposures[None], at_end[None])


def on_the_score(design: ArmWeighting, outcome: Outcome) -> Estimator:
    """An estimator for the errors of matching with no outcome model, from least squares on what was matched.

    Held fixed, matches would count as noise all of the outcome that the score explains.
    """
    sample, logit = design.sample, score_logit(design)
    weights = outcome.weighted(sample.weights)
    if isinstance(design, CloserMatching):
        model = design.explained(outcome.values, weights, logit)
    else:
        x = np.array([np.ones(len(logit)), logit - logit.mean()]).T
        in_arms = [weights * (sample.treatment == arm) for arm in sorted(sample.levels)]
        model = PerArm(sample, [Given(x @ fit_glm(x, outcome.values, own, GAUSSIAN).coef) for own in in_arms])
    design = allowing_for_missing(design, outcome, model.fitted)
    return Estimator(design, replace(outcome, family=GAUSSIAN, small_sample=False), model)


def score_logit(design: ArmWeighting) -> FloatArray:
    """The log odds of treatment. An isolated row's is wherever the solver left it, so it is brought in."""
    logit = safe_logit(design.fit.scores)[0]
    others = ~design.fit.isolated
    return logit.clip(logit[others].min(), logit[others].max()) if others.any() else logit


def check_arms(design: ArmWeighting, outcome: Outcome) -> None:
    """Refuse an arm that has too few rows or clusters for a standard error."""
    used = outcome.weighted(design.weights) > 0
    for arm, name in design.sample.levels.items():
        _check_arm(name, design.sample, outcome, used & (design.arms == arm))


def _check_arm(name: str, sample: Sample, outcome: Outcome, used: BoolArray) -> None:
    count = np.count_nonzero(used)
    if count < 2:
        raise InputError(
            f"A standard error needs at least two rows in each arm, but the design has {counted(count)} with a "
            f"value of {outcome.name!r} in the {name} arm. Use more data, or a wider caliper or range."
        )
    if sample.clusters is not None and not np.ptp(sample.clusters[used]):
        raise InputError(
            f"Clustered errors need each arm in at least two clusters, but the {name} arm is in one, so its "
            "effect cannot be told from that cluster's own. Use more clusters, or cluster on smaller units."
        )


def arm_estimates(arms: Sequence[ArmMeans], everyone: Sample, outcome: Outcome) -> ArmEstimates:
    """The means of one or several subgroups, with their errors.

    Subgroups share the treatment model, so every row of `everyone`, to which that was fitted, can move each of them.
    """
    means = concatenated([each.means for each in arms])
    if outcome.covariates is not None or everyone.clusters is not None:
        return _with_errors(arms, means, everyone, outcome)

    # The design alone, on independent rows, reports the plain errors that users can check against WeightIt's.
    plain = _with_errors(arms, means, everyone, replace(outcome, small_sample=False))
    if not outcome.small_sample:
        return plain
    if outcome.family is LOGIT and np.isin(outcome.values[outcome.observed], (0, 1)).all():
        # The variance of a yes or no follows from its risk, so the limits need no t.
        scored = _with_errors(arms, means, everyone, outcome)
        normal = replace(scored.means, inverse_df=plain.means.inverse_df)
        return replace(scored, means=normal, plain=plain)

    # The rows that weigh most have the most extreme covariates, and so often the largest residuals too.
    means = replace(means.enlarged(), long_tailed=outcome.family is GAUSSIAN)
    return replace(_with_errors(arms, means, everyone, outcome), plain=plain)


def _with_errors(arms: Sequence[ArmMeans], linearized: Linearized, everyone: Sample, outcome: Outcome) -> ArmEstimates:
    sampling = sampling_of(everyone)
    means = linearized.estimates(sampling, outcome)
    if everyone.survey_strata is not None:  # a domain has the degrees of freedom of its own clusters and strata
        own = [sampling.take(np.flatnonzero(stored(each.means.loadings).any(axis=1))).df for each in arms]
        scale = np.sqrt(sampling.df / np.repeat(own, len(arms[0].means.values)))
        means = replace(means, inverse_df=means.inverse_df * np.outer(scale, scale))

    at_end = np.vstack([each.at_end for each in arms])
    exposures = np.vstack([each.exposures for each in arms])
    # Follow-up that ends at an event makes counts seem less variable than they are.
    event_size = max(outcome.event_size, float(outcome.is_rate))
    return ArmEstimates(means, outcome.family, at_end, exposures, outcome.small_sample).allowing_for_ends(event_size)
