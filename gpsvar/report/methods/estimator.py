"""Sentences on what was estimated, and by which estimator."""

import re
from collections.abc import Iterator

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.labels import quantity
from gpsvar.data.notes import Severity
from gpsvar.inference.factors import most_weight
from gpsvar.report.merging import alike
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.subject import Subject, doubly_robust
from gpsvar.report.methods.words import rows, series, span

FEW = 5  # doses, which are then listed
RULES = {
    "shift": "changed by",
    "multiply": "multiplied by",
    "at_most": "lowered, if higher, to",
    "at_least": "raised, if lower, to",
}


def estimator(analysis: Subject) -> Iterator[str]:
    if analysis.has_arms:
        return _arms(analysis)
    return (_trend if analysis.asks("Trend") else _policy if analysis.asks("Policy") else _curve)(analysis)


def _estimated(analysis: Subject) -> str:
    outcome, follow_up = analysis.outcome, analysis.outcome.follow_up
    if follow_up is None:
        return f"{quantity(outcome)} of {outcome.name}"
    name = follow_up.event_name
    when = "over time" if follow_up.horizon is None else f"by time {follow_up.horizon:g}"
    what = f"cumulative incidence of the event ({name})" if follow_up.by_cause else f"risk of {name}"
    return f"{what} {when} ({follow_up.time_name})"


def _arms(analysis: Subject) -> Iterator[str]:
    outcome, compared = analysis.outcome, analysis.result._compared
    opening, matched = (
        f"The {_estimated(analysis)} under each treatment was estimated by",
        analysis.uses("ScoreMatching"),
    )
    if not analysis.adjusted:
        how = f"the weighted {quantity(outcome)} in each group"
        if outcome.follow_up and not (outcome.censoring and outcome.censoring.columns):
            how = f"the weighted {'Aalen-Johansen' if outcome.follow_up.by_cause else 'Kaplan-Meier'} estimator"
        yield f"{opening} {how}{' of the matched sample' if matched else ''}, with no outcome model."
    else:
        if doubly_robust(analysis.design):
            name = f"doubly robust augmented inverse probability weighting {cite('augmentation')}"
        elif matched:
            name = f"matching with regression adjustment for the remaining differences {cite('corrected matching')}"
        elif analysis.uses("ScoreWeights"):
            name = f"augmented weighting {cite('augmentation')}"
        else:
            name = "regression adjustment with those weights"
        scale = " on the link scale" if outcome.searched and outcome.family.name != "gaussian" else ""
        yield (
            f"{opening} {name}: an outcome model's predictions were averaged over the target population, and "
            f"corrected{scale} by its weighted residuals among those who had that treatment."
        )
    pairs = [(part.design.factors[0].values, part.original.factors[0].values) for part in analysis.parts]
    if bounded := sum(np.sum(used < whole * (1 - 1e-9)) for used, whole in pairs):
        yield (
            f"In that correction weights were truncated at a bound set by the sample size, adapted from the one for "
            f"propensity scores {cite('bound')}, which affected {rows(bounded)}."
        )
    if compared.several:
        yield f"The reference group was {compared.names[compared.reference]}."


def overlap(analysis: Subject) -> Iterator[str]:
    """Each finding of poor overlap or follow-up that the summary has, in the subgroup where it is worst."""
    notes = [note for note in analysis.result.summary().notes if note.severity is Severity.OVERLAP]
    for group in alike(notes):
        worst = max(group, key=lambda note: note.size)
        finding = re.sub(r"^Poor [\w-]+: ", "", worst.body).partition(". ")[0].removesuffix(".")
        where = "" if worst.where is None else " where {} was {}".format(*worst.where)
        where += ", among other subgroups" if len(group) > 1 else ""
        what = "Follow-up" if worst.body.startswith("Poor follow-up") else "Overlap"
        yield f"{what} was poor{where}: {finding[0].lower()}{finding[1:]}."
    if notes and analysis.adjusted:
        yield "To that extent the estimate rests on extrapolation by the outcome model."
    elif notes:
        yield "With no outcome model, the estimate may be biased to that extent."


def further(analysis: Subject) -> Iterator[str]:
    """What else the result's summary reports."""
    if analysis.asks("Survival"):
        yield from _over_time(analysis)
    elif analysis.asks("DoseResponse"):
        yield from _shape(analysis)
    elif scales := analysis.result._interactions():
        yield f"Effect modification was tested on {series(f'the {scale} scale' for scale in scales)} by a Wald test."


def _over_time(analysis: Subject) -> Iterator[str]:
    if analysis.adjusted or analysis.outcome.censoring:
        yield f"The curves were constrained to rise by isotonic regression {cite('monotone')}."
    yield "We tested equality of the curves by the largest t statistic among their differences over time and the mean."
    try:
        analysis.result.hazard_ratio()
    except InputError:
        return
    assert analysis.outcome.follow_up is not None
    yield (
        f"The marginal {'cause-specific ' if analysis.outcome.follow_up.by_cause else ''}hazard ratio came from a "
        "weighted Cox model of the treatment alone, with no model of the outcome or of censoring, Breslow's method "
        f"for ties and a robust variance {cite('robust Cox')}. Proportional hazards were checked by a test for a "
        f"trend in that ratio {cite('proportional hazards')}."
    )


def _curve(analysis: Subject) -> Iterator[str]:
    result, name = analysis.result, analysis.sample.name
    curves, doses = result._curves, result.doses
    grid = f"each of {len(doses)} values between {doses.min():g} and {doses.max():g}"
    grid = grid if len(doses) > FEW else series(f"{dose:g}" for dose in doses)
    yield f"We estimated the {_estimated(analysis)} in the target population with {name} set to {grid} for everyone."
    smooth = f"(Gaussian kernel, bandwidth {span((curve.bandwidth for curve in curves), '.3g')})"
    if not analysis.adjusted:
        yield f"The curve was a weighted local linear regression of the outcome {smooth}, with no outcome model."
    else:
        kind = "the doubly robust one" if doubly_robust(analysis.design) else "one for weights"
        yield (
            f"The estimator was adapted from {kind} for continuous exposures {cite('curve')}: an outcome model's "
            "predictions were averaged over the target population, and corrected by a weighted local linear "
            f"regression of its residuals {smooth}."
        )
    if analysis.outcome.searched:
        yield (
            "As that correction adds only noise when the outcome model is right, it was multiplied by F²/(F² + 2), "
            f"here {span((curve.share for curve in curves), '.2f')}, where F is its mean squared t statistic. This "
            "factor, which is particular to the software, tends to 1 in large samples when the model is wrong."
        )
    if result._reference is not None:
        yield f"We report the {result._scale.replace('_', ' ')} against {name} = {result._reference:g}."


def _shape(analysis: Subject) -> Iterator[str]:
    shapes = analysis.result._shapes
    if any(shape.trends for shape in shapes):
        yield f"A linear trend was estimated by g-estimation {cite('g-estimation')}."
    if any(shape.linear for shape in shapes):
        yield "Linearity was tested by the largest t statistic for adding a change of slope or a step."
    if any(shape.trends and shape.linear for shape in shapes):
        yield "The test of a flat curve combined those of its slope and its bends by a weighted Bonferroni rule."


def _trend(analysis: Subject) -> Iterator[str]:
    result = analysis.result
    ratio = "ratio" in result._slopes
    yield (
        f"We estimated the effect of {'an increase' if result._per > 0 else 'a decrease'} of {abs(result._per):g} in "
        f"{analysis.sample.name} on the {_estimated(analysis)}, as a difference{' and as a ratio' if ratio else ''}, "
        f"by g-estimation {cite('g-estimation', *(['g-estimated ratio'] if ratio else []))}."
    )
    models = (
        "It was doubly robust, using an outcome model and" if analysis.adjusted else "With no outcome model, it used"
    )
    yield (
        f"{models} each observation's departure from its expected exposure, which came from a linear regression on "
        "the covariates and the mean of the exposure model. Where slopes vary, the estimand is their average, "
        "weighted by the conditional variance of the exposure, which needs no overlap between distant exposures."
    )


def _policy(analysis: Subject) -> Iterator[str]:
    result, values = analysis.result, analysis.result._values
    amount = series(f"{value:g}" for value in values)
    amount = amount if len(values) == 1 else f"each of {amount}"
    yield (
        f"We compared the observed {_estimated(analysis)} with that under a modified treatment policy "
        f"{cite('shift', 'policy')}, in which each observation's {analysis.sample.name} was "
        f"{RULES[result._option]} {amount}."
    )
    if stopped := sum(max(reach.stopped for reach in changes.reach) for changes in result._changes):
        yield (
            f"For {'up to ' if len(values) > 1 else ''}{rows(stopped)} the change stopped at the lowest or highest "
            "exposure observed."
        )
    ratio = "weighted by the ratio of the exposure's conditional densities with and without the policy"
    if analysis.adjusted:
        yield (
            "The estimator was doubly robust: an outcome model's predictions at the new exposures were averaged, and "
            f"corrected by its residuals, {ratio}."
        )
    else:
        yield f"Outcomes were {ratio}, with no outcome model."
    if stopped or result._option in ("at_most", "at_least"):
        yield "Those moved to one exposure were represented by the observations at or near it."
    yield (
        "The weights were calibrated to the means of their own logarithm and of the expected exposure among those "
        f"moved, within a bound set by the sample size {cite('bound')}."
    )


def at_most(analysis: Subject) -> str:
    """The bound on an inverse chance beside a searched model."""
    bounds = (most_weight(len(part.design.sample), bounded=True) for part in analysis.parts)
    return f"at most {span(bounds, '.0f')}, a bound set by the sample size {cite('bound')}"


def subgroups(analysis: Subject) -> Iterator[str]:
    groups = analysis.result._groups
    if groups.by is None:
        return
    yield f"The scores came from the whole sample, and every later step was done within each level of {groups.by}."
    if groups.failures:
        yield f"No estimate was possible where {groups.by} was {series(groups.failures)}."
