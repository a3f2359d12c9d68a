"""Sentences on standard errors, intervals and bands."""

from collections.abc import Iterator

from gpsvar.description.design import GpsMatches, InverseProbabilityWeights, NearestNeighbours, ScoreStrata
from gpsvar.description.result import (
    CurveQuestion,
    Description,
    EffectQuestion,
    PolicyQuestion,
    SurvivalQuestion,
    TrendQuestion,
)
from gpsvar.report.methods.outcome import competing_events, models_censoring, models_hazards
from gpsvar.report.methods.periods import models_losses
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import series

type Stages = Iterator[tuple[str, bool]]  # each fitted thing, and whether the errors carry its fit


def errors(study: Description) -> Iterator[str]:
    outcome, stages = study.outcome, dict(_period_stages(study) if study.treatment.is_long else _stages(study))
    clauses = []
    if carried := series(name for name in stages if stages[name]):
        clauses.append(f"allowed for the estimation of {carried}")
    if fixed := series(name for name in stages if not stages[name]):
        clauses.append(f"treated {fixed} as fixed")
    yield f"Standard errors were sandwich (influence function) estimates, which {', and '.join(clauses)}."

    if not outcome.modelled and any(isinstance(each.method, NearestNeighbours) for each in study.weights):
        terms = "what was matched" if outcome.event is None else "the score"
        yield (
            "To credit matching with the variation that it removes, they used the residuals of a regression of the "
            f"outcome on {terms}, which did not enter the estimate."
        )
    if outcome.searched:
        yield "They included the bias expected from the penalties, and allowed only roughly for the selection of terms."
    if study.treatment.learned and not outcome.modelled:
        yield "With no outcome model, error in such scores can bias the estimate, which the intervals do not reflect."
    yield from _sampling(study)
    yield from _small_samples(study) if outcome.small_sample else _large_samples(study)
    yield from _limits(study)


def _stages(study: Description) -> Stages:
    match study.question:
        case TrendQuestion():
            yield "the regression for the expected exposure", True
            yield "the location-scale model", False
        case PolicyQuestion():
            yield "the generalized propensity score", False
        case CurveQuestion():
            yield "the matches" if isinstance(study.weights[0].method, GpsMatches) else "the weights", False
        case _:
            yield from _score_stages(study)
    if any(each.weighted_for_missing for each in study.outcomes):
        yield "the model for missing outcomes", True
    if study.outcome.modelled:
        yield "the outcome model", True
    if study.outcome.learner is not None:
        yield "the learner's predictions", False
    if models_censoring(study):
        yield "the censoring model", False
    if models_hazards(study) and not study.has_arms:
        yield "the hazard of the event", True
    if models_hazards(study) and competing_events(study):
        yield "the model for competing events", True


def _period_stages(study: Description) -> Stages:
    """Sequential regression holds the weights fixed. The weights alone carry their own models."""
    treatment, modelled = study.treatment, study.outcome.modelled
    if not study.has_arms:
        yield "the generalized propensity score", False
    elif treatment.has_score_equations and not modelled:
        yield "the propensity score model", True
    else:
        yield "the propensity scores", False
    if treatment.has_calibration_equations and not modelled:
        yield "the logistic recalibration", True
    if models_losses(study):
        yield "the chances of being lost", not modelled
    if modelled:
        yield "every regression of the outcome", True
    if study.outcome.learner is not None:
        yield "the learner's predictions", False


def _score_stages(study: Description) -> Stages:
    methods = [each.method for each in study.weights]
    if isinstance(methods[0], NearestNeighbours):
        yield "the matches", False
    elif isinstance(methods[0], ScoreStrata):
        yield "the strata", False
    if not any(each.from_scores for each in study.weights):
        return
    carried = any(each.carries_scores for each in study.weights)
    if carried and study.treatment.has_score_equations:
        yield "the propensity score model", True
    else:
        yield "the propensity scores", False
    if carried and study.treatment.has_calibration_equations:
        yield "the logistic recalibration", True
    if rebalanced := [each for each in methods if isinstance(each, InverseProbabilityWeights) and each.rebalanced]:
        yield "the entropy balancing", any(each.balanced_arms for each in rebalanced)


def _sampling(study: Description) -> Iterator[str]:
    sample = study.treatment.sample
    if sample.clusters is None:
        if study.treatment.is_long:
            yield "All of a person's periods counted as one independent unit."
        return
    named = "" if sample.cluster_column is None else f" ({sample.cluster_column})"
    if sample.survey_strata is None:
        yield f"They were robust to correlation within {sample.clusters:,} clusters{named}."
    else:
        yield (
            f"They followed the survey design by Taylor linearization {cite('survey')}, with {sample.clusters:,} "
            f"primary sampling units{named} in {sample.survey_strata:,} strata and no finite population correction."
        )


def _large_samples(study: Description) -> Iterator[str]:
    sample = study.treatment.sample
    if sample.clusters is not None:
        units = "clusters" if sample.survey_strata is None else "sampling units less strata"
        yield f"Intervals used the t distribution, with degrees of freedom based on the number of {units}."
    elif not study.pooled:
        yield "Intervals used the normal distribution, with no small-sample correction."


def _small_samples(study: Description) -> Iterator[str]:
    outcome, question = study.outcome, study.question
    independent = study.treatment.sample.clusters is None
    units = "clusters" if not independent else "people" if study.treatment.is_long else "observations"
    reports_plain_errors = study.has_arms and not outcome.modelled and independent
    if reports_plain_errors:
        yield "Reported standard errors have no small-sample correction, but the intervals do."
        if outcome.family.name == "binomial" and not outcome.trials_name:
            moved = "any variance below its binomial counterpart was moved toward it"
            yield f"For the intervals, {moved}{'' if study.pooled else ', and the normal distribution was used'}."
            return

    steps = []
    if reports_plain_errors or outcome.modelled or isinstance(question, TrendQuestion | CurveQuestion):
        steps.append(f"residuals were inflated for their leverage {cite('leverage')}")
    match question:
        case SurvivalQuestion() | EffectQuestion(model_variance=True) | CurveQuestion(model_variance=True):
            steps.append("any variance below its model-based counterpart was moved toward it")
    steps.append(
        f"{'and ' if steps else ''}intervals used the t distribution, with approximate degrees of freedom from the "
        f"effective number of {units} {cite('degrees of freedom')}"
    )
    yield f"To allow for small samples, {', '.join(steps)}."


def _limits(study: Description) -> Iterator[str]:
    question, counts = study.question, study.outcome.family.name != "gaussian"
    if study.has_arms and counts and study.outcome.small_sample:
        yield (
            f"Intervals for differences combined the groups' score intervals "
            f"{cite('score limits', 'difference limits')}, and those for ratios were formed on the log scale."
        )
    elif counts and not (isinstance(question, CurveQuestion) and question.scale == "difference"):
        yield "Intervals for ratios were formed on the log scale."
    if isinstance(question, EffectQuestion | SurvivalQuestion) and question.at_end:
        yield (
            "Where a group had no events, or only events, all limits came from score intervals on its effective "
            f"size {cite('score limits', 'difference limits', 'ratio limits')}."
        )
    banded = {
        "times": isinstance(question, SurvivalQuestion),
        f"pairs of {'strategies' if study.design.strategies else 'groups'}": study.compares_several,
        "exposures": isinstance(question, CurveQuestion),
        "policies": isinstance(question, PolicyQuestion) and len(question.values) > 1,
    }
    if over := series(name for name in banded if banded[name]):
        yield f"Simultaneous intervals over {over} used the distribution of the largest absolute t statistic."
