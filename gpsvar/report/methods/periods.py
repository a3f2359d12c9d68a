"""Sentences on long data: the people and periods, the strategies, sequential regression, and losses to follow-up."""

from collections.abc import Iterator

import numpy as np

from gpsvar.description.outcome import EndingsDescription, OutcomeSettings
from gpsvar.description.result import Description, EffectQuestion, PolicyQuestion, SurvivalQuestion
from gpsvar.report.methods.estimator import policy_calibration, policy_rule, policy_stops
from gpsvar.report.methods.outcome import REGRESSIONS, SEARCH, shrinkage
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import cross_fitted, people, series


def estimated(study: Description) -> str:
    """Such as "risk of death by the end of month 24"."""
    outcome, event, period = study.outcome, study.outcome.event, study.panel.period_name
    if event is None:
        return f"{outcome.quantity} of {outcome.name}"
    what = "cumulative incidence" if event.by_cause else "risk"
    when = f"each {period}" if event.horizon is None else f"{period} {event.horizon:g}"
    return f"{what} of {event.event_name} by the end of {when}"


def strategies(study: Description) -> Iterator[str]:
    rules, question = study.design.strategies, study.question
    if not isinstance(question, EffectQuestion | SurvivalQuestion):
        return
    each = series(f'{rule} under "{name}"' for name, rule in rules.items())
    yield (
        f"We estimated the {estimated(study)} had everyone followed each of {len(rules)} strategies, and had no one "
        "been lost to follow-up."
    )
    yield f"In each period, {study.treatment.name} was set to {each}."
    if study.compares_several:
        yield f'The reference was the strategy "{question.reference}".'
    yield _followers(study)
    yield (
        "A follower's weight was the product, over the periods so far, of the chance of their treatment under the "
        f"strategy divided by its chance under the treatment model {cite('weights')}."
    )


def _followers(study: Description) -> str:
    question, panel = study.question, study.panel
    if isinstance(question, SurvivalQuestion):
        periods = [int(time) for time in question.last_times]
    else:
        periods = [study.outcome.last_period or 0] * len(study.subgroups)
    weights = filter(None, (each.design.strategies for each in study.subgroups))
    totals = np.sum([own.followers[last - panel.first] for own, last in zip(weights, periods, strict=True)], axis=0)
    counts = series(
        f'{count:,} had followed "{name}"' for count, name in zip(totals, study.design.strategies, strict=True)
    )
    when = f"{panel.period_name} {periods[0]}" if len(set(periods)) == 1 else "their subgroup's last period"
    return f"Of those still at risk in {when}, {counts} throughout."


def policy(study: Description) -> Iterator[str]:
    question = study.question
    if not isinstance(question, PolicyQuestion):
        return
    yield (
        f"We compared the {estimated(study)} under the natural course with that under a longitudinal modified "
        f"treatment policy {cite('policy', 'policy over time')}, each had no one been lost to follow-up."
    )
    yield (
        f"In every period, the {study.treatment.name} that a person would otherwise have had was "
        f"{policy_rule(question)}."
    )
    yield from policy_stops(question)
    if question.unweighted < 1:
        yield (
            "A person's weight was the product, over the periods so far, of the ratios of the exposure's conditional "
            f"densities with and without the policy. The ratios were {policy_calibration()}."
        )
    if question.unweighted:
        yield (
            f"No ratio of densities could be formed for {question.unweighted:.0%} of the exposures that the policy "
            "changed, which kept the weights of the natural course. So the estimate was not doubly robust: it relied "
            "on the outcome regressions being correct, and its interval does not allow for their being wrong."
        )


def estimator(study: Description) -> Iterator[str]:
    outcome = study.outcome
    if not outcome.modelled:
        how = f"the weighted {outcome.quantity} in that period"
        if outcome.event is not None:
            how = f"the weighted {'Aalen-Johansen' if outcome.event.by_cause else 'product-limit'} estimator"
        weights = "weights" if study.has_arms else "product of the ratios"
        yield f"We used {how}, with no outcome model and no truncation of the {weights}."
        return

    rests_on_regressions = isinstance(study.question, PolicyQuestion) and study.question.unweighted > 0
    kind = "targeted" if rests_on_regressions else "doubly robust, targeted"
    yield (
        f"We used {kind} sequential regression {cite('sequential regression', 'targeting')}: from the "
        "last period backward, the outcome expected from then on was regressed on the history among everyone at risk, "
        "corrected by a weighted intercept on the link scale, and predicted under the treatment to be given."
    )
    if outcome.searched and outcome.family.name != "gaussian":
        yield "That intercept had a normal prior at zero, which many followers outweigh."
    yield (
        "In that correction the weights were truncated at a share of their period's total that was set by the number "
        f"of people with a weight, adapted from a bound for propensity scores {cite('bound')}."
    )
    yield from _regressions(study)


def _regressions(study: Description) -> Iterator[str]:
    outcome = study.outcome
    kind = REGRESSIONS[outcome.family.name]
    terms = list(outcome.terms) if outcome.as_written else ["the same covariates"]
    treatment = "the treatment" if study.has_arms else "a spline in the exposure"
    if not outcome.searched:
        ridge = "" if outcome.family.name == "gaussian" else ", under a weak ridge penalty"
        yield f"{_models(outcome)} {kind} regressions on {series([treatment, *terms])}{ridge}."
        return

    last_outcome = ["any last recorded outcome"] if outcome.event is None else []
    history = [*last_outcome, "the last treatment", "the running means of whatever varied over time"]
    yield (
        f"{_models(outcome)} ridge-penalized {kind} regressions on {series([treatment, *terms, *history])}. "
        f"Nonlinear terms and interactions were {SEARCH}."
    )
    yield from shrinkage(study)
    if outcome.learner is not None:
        yield f"One more covariate was a score from {cross_fitted(outcome.learner)}, in which a person was in one fold."


def _models(outcome: OutcomeSettings) -> str:
    """The start of a sentence on the regressions."""
    if outcome.event is None:
        return "Each period's models were"
    if not outcome.searched:
        return "In each period, the hazard and the later risk among those who remained had"
    return (
        f"One hazard for all the periods {cite('pooled hazard')}, and in each period the later risk among those who "
        "remained, had"
    )


def losses(study: Description) -> Iterator[str]:
    outcome, endings = study.outcome, _endings(study)
    if competing := sum(each.competing_events for each in endings):
        yield f"Other events, in {people(competing)}, were treated as competing risks and not as losses."

    within, after = sum(each.lost_within for each in endings), sum(each.lost_after for each in endings)
    if not within + after:
        yield "No one was lost to follow-up."
        return
    if outcome.event is None:
        kinds = {"had no rows up to that period, for any reason including death": after, "had no value in it": within}
    else:
        kinds = {"had an unknown outcome in their last period": within, "had rows that ended early": after}
    counts = series(f"{people(count)} who {kind}" for kind, count in kinds.items() if count)
    yield f"{'The' if outcome.event is None else 'Over all the periods, the'} losses to follow-up were {counts}."

    if not models_losses(study):
        yield "Losses were assumed to be independent of the outcome among those who had a weight."
        return
    if outcome.censoring_terms is not None:
        terms = series([study.treatment.name, *outcome.censoring_terms])
    elif outcome.searched:
        terms = "the treatment, the covariates and the period, with terms selected from the data"
    else:
        terms = "the treatment, the treatment model's covariates, the period and their interactions with the treatment"
    models = "a logistic regression for each kind" if within and after else "a logistic regression"
    yield (
        f"The weights were divided by the chance of not having been lost {cite('losses')}, from {models}, pooled over "
        f"the periods, on {terms}. Losses were assumed to be independent of the outcome given those."
    )


def models_losses(study: Description) -> bool:
    return any(each.losses_modelled for each in _endings(study))


def _endings(study: Description) -> list[EndingsDescription]:
    return [each.endings for each in study.outcomes if each.endings is not None]
