"""Sentences on what was estimated, and by which estimator."""

import re
from collections.abc import Iterator
from typing import Any

from gpsvar.description.design import InverseProbabilityWeights, NearestNeighbours
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.description.result import (
    CurveQuestion,
    Description,
    EffectQuestion,
    PolicyQuestion,
    SurvivalQuestion,
    TrendQuestion,
)
from gpsvar.report.merging import alike
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import rows, series, span

MOST_LISTED = 5  # doses
RULES = {
    "shift": "changed by",
    "multiply": "multiplied by",
    "at_most": "lowered, if higher, to",
    "at_least": "raised, if lower, to",
}


def subgroups(study: Description) -> Iterator[str]:
    if study.by is None:
        return
    yield f"The scores came from the whole sample, and every later step was done within each level of {study.by}."
    if study.failed_subgroups:
        yield f"No estimate was possible where {study.by} was {series(study.failed_subgroups)}."


def estimator(study: Description) -> Iterator[str]:
    match question := study.question:
        case EffectQuestion() | SurvivalQuestion():
            return _arms(study, question.reference)
        case CurveQuestion():
            return _curve(study, question)
        case TrendQuestion():
            return _trend(study, question)
        case PolicyQuestion():
            return _policy(study, question)


def further(study: Description) -> Iterator[str]:
    """What else the result's summary reports."""
    match question := study.question:
        case SurvivalQuestion():
            yield from _over_time(study, question)
        case CurveQuestion():
            yield from _shape(question)
        case _ if question.interaction_scales:
            scales = series(f"the {scale} scale" for scale in question.interaction_scales)
            yield f"Effect modification was tested on {scales} by a Wald test."


def overlap(study: Description) -> Iterator[str]:
    """Each finding of poor overlap or follow-up that the summary has, in the subgroup where it is worst."""
    for group in alike(study.overlap_notes):
        worst = max(group, key=lambda note: note.size)
        finding = re.sub(r"^Poor [\w-]+: ", "", worst.body).partition(". ")[0].removesuffix(".")
        where = "" if worst.where is None else " where {} was {}".format(*worst.where)
        where += ", among other subgroups" if len(group) > 1 else ""
        what = "Follow-up" if worst.body.startswith("Poor follow-up") else "Overlap"
        yield f"{what} was poor{where}: {finding[0].lower()}{finding[1:]}."
    if study.overlap_notes and study.outcome.modelled:
        yield "To that extent the estimate rests on extrapolation by the outcome model."
    elif study.overlap_notes:
        yield "With no outcome model, the estimate may be biased to that extent."


def _estimated(outcome: OutcomeSettings) -> str:
    event = outcome.event
    if event is None:
        return f"{outcome.quantity} of {outcome.name}"
    when = "over time" if event.horizon is None else f"by time {event.horizon:g}"
    what = (
        f"cumulative incidence of the event ({event.event_name})" if event.by_cause else f"risk of {event.event_name}"
    )
    return f"{what} {when} ({event.time_name})"


def _arms(study: Description, reference: Any) -> Iterator[str]:
    outcome, method = study.outcome, study.weights[0].method
    opening = f"The {_estimated(outcome)} under each treatment was estimated by"
    matched = isinstance(method, NearestNeighbours)
    if not outcome.modelled:
        how = f"the weighted {outcome.quantity} in each group"
        if outcome.event and not outcome.censoring_terms:
            how = f"the weighted {'Aalen-Johansen' if outcome.event.by_cause else 'Kaplan-Meier'} estimator"
        yield f"{opening} {how}{' of the matched sample' if matched else ''}, with no outcome model."
    else:
        if study.design.doubly_robust:
            name = f"doubly robust augmented inverse probability weighting {cite('augmentation')}"
        elif matched:
            name = f"matching with regression adjustment for the remaining differences {cite('corrected matching')}"
        elif isinstance(method, InverseProbabilityWeights):
            name = f"augmented weighting {cite('augmentation')}"
        else:
            name = "regression adjustment with those weights"
        scale = " on the link scale" if outcome.searched and outcome.family.name != "gaussian" else ""
        yield (
            f"{opening} {name}: an outcome model's predictions were averaged over the target population, and "
            f"corrected{scale} by its weighted residuals among those who had that treatment."
        )
    if bounded := sum(each.bounded_rows for each in study.weights):
        yield (
            f"In that correction weights were truncated at a bound set by the sample size, adapted from the one for "
            f"propensity scores {cite('bound')}, which affected {rows(bounded)}."
        )
    if study.treatment.several_arms:
        yield f"The reference group was {reference}."


def _over_time(study: Description, question: SurvivalQuestion) -> Iterator[str]:
    outcome = study.outcome
    assert outcome.event is not None
    if outcome.modelled or outcome.censoring_terms is not None:
        yield f"The curves were constrained to rise by isotonic regression {cite('monotone')}."
    yield "We tested equality of the curves by the largest t statistic among their differences over time and the mean."
    if question.has_hazard_ratio:
        yield (
            f"The marginal {'cause-specific ' if outcome.event.by_cause else ''}hazard ratio came from a "
            "weighted Cox model of the treatment alone, with no model of the outcome or of censoring, Breslow's method "
            f"for ties and a robust variance {cite('robust Cox')}. Proportional hazards were checked by a test for a "
            f"trend in that ratio {cite('proportional hazards')}."
        )


def _curve(study: Description, question: CurveQuestion) -> Iterator[str]:
    outcome, name, doses = study.outcome, study.treatment.name, question.doses
    if len(doses) > MOST_LISTED:
        grid = f"each of {len(doses)} values between {doses.min():g} and {doses.max():g}"
    else:
        grid = series(f"{dose:g}" for dose in doses)
    yield f"We estimated the {_estimated(outcome)} in the target population with {name} set to {grid} for everyone."
    smooth = f"(Gaussian kernel, bandwidth {span(question.bandwidths, '.3g')})"
    if not outcome.modelled:
        yield f"The curve was a weighted local linear regression of the outcome {smooth}, with no outcome model."
    else:
        kind = "the doubly robust one" if study.design.doubly_robust else "one for weights"
        yield (
            f"The estimator was adapted from {kind} for continuous exposures {cite('curve')}: an outcome model's "
            "predictions were averaged over the target population, and corrected by a weighted local linear "
            f"regression of its residuals {smooth}."
        )
    if outcome.searched:
        yield (
            "As that correction adds only noise when the outcome model is right, it was multiplied by F²/(F² + 2), "
            f"here {span(question.correction_shares, '.2f')}, where F is its mean squared t statistic. This "
            "factor, which is particular to the software, tends to 1 in large samples when the model is wrong."
        )
    if question.reference is not None:
        yield f"We report the {question.scale.replace('_', ' ')} against {name} = {question.reference:g}."


def _shape(question: CurveQuestion) -> Iterator[str]:
    if any(question.has_trend):
        yield f"A linear trend was estimated by g-estimation {cite('g-estimation')}."
    if any(question.has_linearity_test):
        yield "Linearity was tested by the largest t statistic for adding a change of slope or a step."
    if any(map(all, zip(question.has_trend, question.has_linearity_test, strict=True))):
        yield "The test of a flat curve combined those of its slope and its bends by a weighted Bonferroni rule."


def _trend(study: Description, question: TrendQuestion) -> Iterator[str]:
    change = f"{'an increase' if question.per > 0 else 'a decrease'} of {abs(question.per):g}"
    scales, source = "as a difference", cite("g-estimation")
    if question.has_ratio:
        scales, source = "as a difference and as a ratio", cite("g-estimation", "g-estimated ratio")
    yield (
        f"We estimated the effect of {change} in {study.treatment.name} on the {_estimated(study.outcome)}, "
        f"{scales}, by g-estimation {source}."
    )
    if study.outcome.modelled:
        models = "It was doubly robust, using an outcome model and"
    else:
        models = "With no outcome model, it used"
    yield (
        f"{models} each observation's departure from its expected exposure, which came from a linear regression on "
        "the covariates and the mean of the exposure model. Where slopes vary, the estimand is their average, "
        "weighted by the conditional variance of the exposure, which needs no overlap between distant exposures."
    )


def policy_rule(question: PolicyQuestion) -> str:
    """Such as "shifted by each of 1 and 2"."""
    amounts = series(f"{value:g}" for value in question.values)
    return f"{RULES[question.option]} {'each of ' if len(question.values) > 1 else ''}{amounts}"


def policy_stops(question: PolicyQuestion) -> Iterator[str]:
    if question.stopped_rows:
        yield (
            f"For {'up to ' if len(question.values) > 1 else ''}{rows(question.stopped_rows)} the change stopped at "
            "the lowest or highest exposure observed."
        )


def policy_calibration() -> str:
    return (
        "calibrated to the means of their own logarithm and of the expected exposure among those moved, within a bound "
        f"set by the sample size {cite('bound')}"
    )


def _policy(study: Description, question: PolicyQuestion) -> Iterator[str]:
    yield (
        f"We compared the observed {_estimated(study.outcome)} with that under a modified treatment policy "
        f"{cite('shift', 'policy')}, in which each observation's {study.treatment.name} was {policy_rule(question)}."
    )
    yield from policy_stops(question)
    ratio = "weighted by the ratio of the exposure's conditional densities with and without the policy"
    if study.outcome.modelled:
        yield (
            "The estimator was doubly robust: an outcome model's predictions at the new exposures were averaged, and "
            f"corrected by its residuals, {ratio}."
        )
    else:
        yield f"Outcomes were {ratio}, with no outcome model."
    if question.stopped_rows or question.option in ("at_most", "at_least"):
        yield "Those moved to one exposure were represented by the observations at or near it."
    yield f"The weights were {policy_calibration()}."
