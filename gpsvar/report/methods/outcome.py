"""Sentences on the outcome: its model, its person-time, and what was not seen of it."""

from collections.abc import Iterator

from gpsvar.description.outcome import FollowUpDescription
from gpsvar.description.result import Description, SurvivalQuestion
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import cross_fitted, rows, series, span

REGRESSIONS = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}
SEARCH = f"selected from the data by a variant of multivariate adaptive regression splines {cite('MARS')}"


def model(study: Description) -> Iterator[str]:
    outcome = study.outcome
    if not outcome.modelled:
        return
    if not outcome.terms:
        yield "The outcome model had the treatment and no covariates."
        return
    terms = series(outcome.terms) if outcome.as_written else "the same covariates"
    if models_hazards(study):
        yield _hazard(study, terms)
    if outcome.event is None or not study.has_arms:
        yield from _regression(study, terms)
    if outcome.searched:
        yield from shrinkage(study)
    if outcome.event is not None and outcome.learner is not None:
        yield f"One more covariate was a risk score from {cross_fitted(outcome.learner)}."
    if wild := study.model.wild_outcomes:
        yield f"Extreme outcomes, in {rows(wild)}, were left out of that fit, and kept under every treatment."


def _regression(study: Description, terms: str) -> Iterator[str]:
    outcome, fitted = study.outcome, study.model
    subject = "The outcome model" if outcome.event is None else "The outcome model, of the risk by that time,"
    if fitted.by_arm:
        subject += f", fitted separately in {_modelled_arms(study)},"
    opening = f"{subject} was a {REGRESSIONS[outcome.family.name]} regression on"
    if outcome.searched:
        treatment = "the treatment" if study.has_arms else "a penalized spline in the exposure"
        if fitted.by_arm:
            always = f"{terms} under a ridge penalty"
        else:
            always = f"{treatment}, with {terms} and their interactions with it under ridge penalties"
        yield f"{opening} {always}. Nonlinear terms and further interactions were {SEARCH}."
        if fitted.interacts_with_curve:
            yield "Those interactions were with a first estimate of the curve, which fitted better than a line."
        if fitted.uses_index:
            yield "The search could also use the covariates' linear predictor from a first fit."
        if outcome.learner is not None and outcome.event is None:
            yield f"Its offset came from {cross_fitted(outcome.learner)}."
    else:
        dose = "the exposure"
        if fitted.knots:
            dose = f"a natural cubic spline in the exposure ({span(fitted.knots, 'd')} knots)"
        yield f"{opening} {terms}{'' if study.has_arms else f', and on {dose}'}."
        if fitted.weak_ridge:
            yield "A weak ridge penalty kept its coefficients finite."
    if fitted.jumps_at_heap:
        yield f"It allowed a jump between an exposure of {study.treatment.heap:g} and any higher one."


def _modelled_arms(study: Description) -> str:
    """An arm that is the target population itself, or whose outcome does not vary, has only its mean."""
    names = study.model.modelled_arms
    if len(names) in (0, len(study.treatment.arms)):
        return "each group"
    return f"the {series(names)} group{'s' if len(names) > 1 else ''} only"


def shrinkage(study: Description) -> Iterator[str]:
    treatment = "treatment" if study.has_arms else "exposure"
    searched = sum(each.model.treatment_searched for each in study.outcomes)
    sources = "from its own model"
    if searched == len(study.outcomes):
        sources += " and from the same search"
    elif searched:
        sources += f" and, in {searched} of the subgroups, from the same search"
    yield (
        f"So that no confounder would be shrunk away, the {treatment}'s predicted values, {sources}, were unpenalized "
        f"covariates {cite('confounding by shrinkage')}."
    )
    widths = {term: width for each in study.outcomes for term, width in each.random_terms.items()}
    if widths:
        terms = series(term for term in study.outcome.terms if term in widths)
        yield (
            f"Factors with many levels and rare indicators ({terms}) entered as normal random effects, whose "
            "variances were estimated from the data. So that shrinking them would not restore their confounding, "
            f"their part in a linear regression of the {treatment} was one more covariate {cite('random effects')}."
        )
    if 1 in widths.values():
        yield "Any rare indicators that stood out in score tests of the outcome were treated as ordinary covariates."


def _hazard(study: Description, terms: str) -> str:
    beside = "with a baseline hazard for each group" if study.has_arms else "and on a spline in the exposure"
    if not study.outcome.searched:
        return f"The hazard of the event had a Cox model on {terms}, {beside}, under a weak ridge penalty."
    return (
        f"The hazard of the event had a ridge-penalized model on {terms}, {beside}. Nonlinear terms, interactions and "
        f"changes over four periods of follow-up were {SEARCH}."
    )


def exposure(study: Description) -> Iterator[str]:
    """Person-time or trials."""
    outcome = study.outcome
    if outcome.trials_name is not None:
        yield f"Risks were events out of {outcome.trials_name}, by which each observation was also weighted."
    if outcome.time_name is None:
        return
    yield f"Rates were events per unit of person-time ({outcome.time_name})."
    if modelled := sum(each.model.models_person_time for each in study.outcomes):
        where = "" if modelled == len(study.subgroups) else f" in {modelled} of the subgroups"
        yield (
            f"Because the treatment could change person-time, that was modelled in the same way{where}, and a rate "
            "was mean events over mean person-time."
        )
    elif outcome.modelled and outcome.person_time_varies:
        yield "Person-time was taken to be unaffected by the treatment."


def missing(study: Description) -> Iterator[str]:
    outcome = study.outcome
    count = sum(each.missing_rows for each in study.outcomes)
    if not count:
        return
    if not any(each.weighted_for_missing for each in study.outcomes):
        yield f"The outcome was missing in {rows(count)}, which contributed to the design but not to the estimate."
        return
    if outcome.censoring_terms is not None:
        terms = series([study.treatment.name, *outcome.censoring_terms])
    elif outcome.searched:
        terms = "the treatment and covariates, with terms selected from the data"
    else:
        terms = "the treatment, the covariates and their interactions with it"
    yield (
        f"The outcome was missing in {rows(count)}, which stayed in the target population. Assuming that it was "
        f"missing at random, we weighted the others by the inverse of their probability of being observed "
        f"{cite('augmentation')}, from a logistic regression on {terms}."
    )
    if bounded := sum(each.bounded_for_missing for each in study.outcomes):
        yield f"That weight was truncated in {rows(bounded)}."


def censoring(study: Description) -> Iterator[str]:
    outcome = study.outcome
    if outcome.event is None:
        return
    if count := competing_events(study):
        modelled = ", and their hazard was modelled in the same way" if models_hazards(study) else ""
        yield f"Other events, in {rows(count)}, were treated as competing risks{modelled}."
    if not _is_censored(study):
        yield "No observation was censored before the last time analysed."
        return
    if not models_censoring(study):
        yield "Censoring was assumed to be independent of the event within each group."
        return
    if outcome.censoring_terms is not None or not outcome.modelled:
        source = f"a Cox model given {series([study.treatment.name, *(outcome.censoring_terms or ())])}"
    elif outcome.searched:
        source = "a hazard model given the treatment and covariates, with terms selected in the same way"
    else:
        source = "a Cox model given the treatment, the treatment model's covariates and their interactions with it"
    augmented = f"modelled risk after censoring {cite('censoring')}" if outcome.modelled else "risk after censoring"
    yield (
        f"Censoring was handled by inverse probability of censoring weights, augmented by the {augmented}. They came "
        f"from {source}, and censoring was assumed to be independent of the event given those."
    )
    bounds = span((each.weight_bound for each in _follow_ups(study)), ".0f")
    yield f"Those weights were limited to at most {bounds}, a bound set by the sample size {cite('bound')}."


def models_hazards(study: Description) -> bool:
    """For a dose, the hazard of the event serves only to complete the censored rows."""
    return study.outcome.modelled and study.outcome.event is not None and (study.has_arms or _is_censored(study))


def models_censoring(study: Description) -> bool:
    outcome = study.outcome
    return _is_censored(study) and (outcome.modelled or not study.has_arms or bool(outcome.censoring_terms))


def competing_events(study: Description) -> int:
    return sum(each.competing_events for each in _follow_ups(study))


def _is_censored(study: Description) -> bool:
    """Whether any row was censored before the last time at which a risk is reported."""
    first_times = [each.first_censoring for each in _follow_ups(study)]
    if isinstance(study.question, SurvivalQuestion):
        return any(first < last for first, last in zip(first_times, study.question.last_times, strict=True))
    event = study.outcome.event
    return event is not None and event.horizon is not None and min(first_times) < event.horizon


def _follow_ups(study: Description) -> list[FollowUpDescription]:
    return [each.follow_up for each in study.outcomes if each.follow_up is not None]
