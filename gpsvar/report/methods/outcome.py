"""Sentences on the outcome: its model, its person-time, and what was not seen of it."""

from collections.abc import Iterator

import numpy as np

from gpsvar.description.treatment import Origin
from gpsvar.numerics.products import INDEX
from gpsvar.report.methods.estimator import at_most
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.subject import Subject
from gpsvar.report.methods.words import cross_fitted, rows, series, span

REGRESSIONS = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}
SEARCH = f"selected from the data by a variant of multivariate adaptive regression splines {cite('MARS')}"


def model(analysis: Subject) -> Iterator[str]:
    outcome = analysis.outcome
    if outcome.covariates is None:
        return
    if not outcome.covariates.columns:
        yield "The outcome model had the treatment and no covariates."
        return
    terms = series(outcome.covariates.terms) if outcome.as_written else "the same covariates"
    if models_hazards(analysis):
        yield _hazard(analysis, terms)
    if outcome.follow_up is None or not analysis.has_arms:
        yield from _regression(analysis, terms)
    yield from _shrinkage(analysis)
    if outcome.follow_up is not None and outcome.learner is not None:
        yield f"One more covariate was a risk score from {cross_fitted(Origin.of(outcome.learner))}."
    if wild := sum(layer.wild.sum() for layer in analysis.layers("WildOutcomes")):
        yield f"Extreme outcomes, in {rows(wild)}, were left out of that fit, and kept under every treatment."


def _regression(analysis: Subject, terms: str) -> Iterator[str]:
    outcome, fits = analysis.outcome, analysis.layers("LinearModel")
    regression = f"{REGRESSIONS[outcome.family.name]} regression"
    subject = "The outcome model" if outcome.follow_up is None else "The outcome model, of the risk by that time,"
    subject += f", fitted separately in {_modelled_arms(analysis)}," if analysis.layers("PerArm") else ""
    learner = None if outcome.learner is None else cross_fitted(Origin.of(outcome.learner))
    if outcome.searched:
        treatment = "the treatment" if analysis.has_arms else "a penalized spline in the exposure"
        always = f"{terms} under a ridge penalty"
        if not analysis.layers("PerArm"):
            always = f"{treatment}, with {terms} and their interactions with it under ridge penalties"
        yield f"{subject} was a {regression} on {always}. Nonlinear terms and further interactions were {SEARCH}."
        if any(fit.basis.variables.curve for fit in fits):
            yield "Those interactions were with a first estimate of the curve, which fitted better than a line."
        if any(INDEX in fit.basis.variables.sources for fit in fits):
            yield "The search could also use the covariates' linear predictor from a first fit."
        if learner and outcome.follow_up is None:
            yield f"Its offset came from {learner}."
    else:
        knots = [len(fit.basis.spline.knots) for fit in fits if fit.basis.spline is not None]
        dose = f"a natural cubic spline in the exposure ({span(knots, 'd')} knots)" if knots else "the exposure"
        yield f"{subject} was a {regression} on {terms}{'' if analysis.has_arms else f', and on {dose}'}."
        if analysis.layers("Ridged"):
            yield "A weak ridge penalty kept its coefficients finite."
    if any(np.isfinite(fit.basis.bounds).any() for fit in fits):
        yield f"It allowed a jump between an exposure of {analysis.design._fit.heap:g} and any higher one."


def _shrinkage(analysis: Subject) -> Iterator[str]:
    outcome = analysis.outcome
    if not outcome.searched:
        return
    assert outcome.covariates is not None
    treatment = "treatment" if analysis.has_arms else "exposure"
    yield (
        f"So that no confounder would be shrunk away, the {treatment}'s predicted values, from its own model and from "
        f"the same search, were unpenalized covariates {cite('confounding by shrinkage')}."
    )
    sparse = (fit.basis.sparse for fit in analysis.layers("LinearModel") if fit.basis.sparse)
    random = np.isin(outcome.covariates.names, [name for each in sparse for name in each.names])
    terms = {term: len(at) for term, at in outcome.covariates.terms.items() if random[at].any()}
    if terms:
        yield (
            f"Factors with many levels and rare indicators ({series(terms)}) entered as normal random effects, whose "
            "variances were estimated from the data. So that shrinking them would not restore their confounding, "
            f"their part in a linear regression of the {treatment} was one more covariate {cite('random effects')}."
        )
    if 1 in terms.values():
        yield "Any rare indicators that stood out in score tests of the outcome were treated as ordinary covariates."


def _modelled_arms(analysis: Subject) -> str:
    """An arm that is the target population itself, or whose outcome does not vary, has only its mean."""
    each = [pair for layer in analysis.layers("PerArm") for pair in zip(layer.names, layer.models, strict=True)]
    names = dict.fromkeys(name for name, own in each if np.ptp(own.fitted))
    if len(names) in (0, len(analysis.sample.levels)):
        return "each group"
    return f"the {series(names)} group{'s' if len(names) > 1 else ''} only"


def _hazard(analysis: Subject, terms: str) -> str:
    outcome = analysis.outcome
    beside = "with a baseline hazard for each group" if analysis.has_arms else "and on a spline in the exposure"
    if not outcome.searched:
        return f"The hazard of the event had a Cox model on {terms}, {beside}, under a weak ridge penalty."
    return (
        f"The hazard of the event had a ridge-penalized model on {terms}, {beside}. Nonlinear terms, interactions and "
        f"changes over four periods of follow-up were {SEARCH}."
    )


def exposure(analysis: Subject) -> Iterator[str]:
    """Person-time or trials."""
    outcome = analysis.outcome
    if outcome.trials_name is not None:
        yield f"Risks were events out of {outcome.trials_name}, by which each observation was also weighted."
    if not outcome.is_rate:
        return
    yield f"Rates were events per unit of person-time ({outcome.time_name})."
    if modelled := len(analysis.layers("Events")):
        where = "" if modelled == len(analysis.parts) else f" in {modelled} of the subgroups"
        yield (
            f"Because the treatment could change person-time, that was modelled in the same way{where}, and a rate "
            "was mean events over mean person-time."
        )
    elif analysis.adjusted and np.ptp(outcome.person_time):
        yield "Person-time was taken to be unaffected by the treatment."


def missing(analysis: Subject) -> Iterator[str]:
    outcome, factors = analysis.outcome, analysis.factors("MissingnessWeights")
    if not (count := sum(np.sum(~part.outcome.observed) for part in analysis.parts)):
        return
    if not factors:
        yield f"The outcome was missing in {rows(count)}, which contributed to the design but not to the estimate."
        return
    if outcome.censoring is not None:
        terms = series([analysis.sample.name, *outcome.censoring.terms])
    elif outcome.searched:
        terms = "the treatment and covariates, with terms selected from the data"
    else:
        terms = "the treatment, the covariates and their interactions with it"
    yield (
        f"The outcome was missing in {rows(count)}, which stayed in the target population. Assuming that it was "
        f"missing at random, we weighted the others by the inverse of their probability of being observed "
        f"{cite('augmentation')}, from a logistic regression on {terms}."
    )
    if bounded := sum(np.sum(~factor.free & factor.model.training.outcome.values.astype(bool)) for factor in factors):
        yield f"That weight was truncated in {rows(bounded)}."


def is_censored(analysis: Subject) -> bool:
    """Whether any row was censored before the last time at which a risk is reported."""
    if (follow_up := analysis.outcome.follow_up) is None:
        return False
    ends = [follow_up.horizon or analysis.result._end(k) for k in range(len(analysis.parts))]
    own = [part.outcome.follow_up for part in analysis.parts]
    return any(np.any(each.censored & (each.time < end)) for each, end in zip(own, ends, strict=True))


def models_hazards(analysis: Subject) -> bool:
    """For a dose, the hazard of the event serves only to complete the censored rows."""
    return analysis.adjusted and analysis.outcome.follow_up is not None and (analysis.has_arms or is_censored(analysis))


def models_censoring(analysis: Subject) -> bool:
    terms = analysis.outcome.censoring
    return is_censored(analysis) and (analysis.adjusted or not analysis.has_arms or bool(terms and terms.columns))


def competing(analysis: Subject) -> int:
    own = [part.outcome.follow_up for part in analysis.parts]
    return sum(int(np.sum(~each.event & ~each.censored)) for each in own if each is not None)


def censoring(analysis: Subject) -> Iterator[str]:
    outcome = analysis.outcome
    if outcome.follow_up is None:
        return
    if count := competing(analysis):
        modelled = ", and their hazard was modelled in the same way" if models_hazards(analysis) else ""
        yield f"Other events, in {rows(count)}, were treated as competing risks{modelled}."
    if not is_censored(analysis):
        yield "No observation was censored before the last time analysed."
        return
    if not models_censoring(analysis):
        yield "Censoring was assumed to be independent of the event within each group."
        return
    if outcome.censoring is not None or not analysis.adjusted:
        terms = outcome.censoring.terms if outcome.censoring else ()
        source = f"a Cox model given {series([analysis.sample.name, *terms])}"
    elif outcome.searched:
        source = "a hazard model given the treatment and covariates, with terms selected in the same way"
    else:
        source = "a Cox model given the treatment, the treatment model's covariates and their interactions with it"
    augmented = f"modelled risk after censoring {cite('censoring')}" if analysis.adjusted else "risk after censoring"
    yield (
        f"Censoring was handled by inverse probability of censoring weights, augmented by the {augmented}. They came "
        f"from {source}, and censoring was assumed to be independent of the event given those."
    )
    yield f"Those weights were limited to {at_most(analysis)}."
