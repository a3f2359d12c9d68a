"""Sentences on standard errors, intervals and bands."""

from collections.abc import Iterator

from gpsvar.inference.chain import Recalibration, ScoreModel
from gpsvar.inference.tails import long_tails
from gpsvar.report.methods.outcome import competing, models_censoring, models_hazards
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.subject import Subject
from gpsvar.report.methods.treatment import column_for
from gpsvar.report.methods.words import series


def errors(analysis: Subject) -> Iterator[str]:
    stages = dict(_stages(analysis))
    carried, fixed = (series(name for name, own in stages.items() if own is kind) for kind in (True, False))
    clauses = [f"allowed for the estimation of {carried}"] if carried else []
    clauses += [f"treated {fixed} as fixed"] if fixed else []
    yield f"Standard errors were sandwich (influence function) estimates, which {', and '.join(clauses)}."
    if analysis.uses("ScoreMatching") and not analysis.adjusted:
        terms = "what was matched" if analysis.outcome.follow_up is None else "the score"
        yield (
            "To credit matching with the variation that it removes, they used the residuals of a regression of the "
            f"outcome on {terms}, which did not enter the estimate."
        )
    if analysis.outcome.searched:
        yield "They included the bias expected from the penalties, and allowed only roughly for the selection of terms."
    if analysis.has_arms and not analysis.adjusted and analysis.design._fit.learned:
        yield "With no outcome model, error in such scores can bias the estimate, which the intervals do not reflect."
    yield from _sampling(analysis)
    yield from _small_samples(analysis)
    yield from _limits(analysis)


def _stages(analysis: Subject) -> Iterator[tuple[str, bool]]:
    """Each fitted thing, and whether the errors carry its fit."""
    if analysis.has_arms:
        yield from _score_stages(analysis)
    elif analysis.asks("Trend"):
        yield "the regression for the expected exposure", True
        yield "the location-scale model", False
    elif analysis.asks("Policy"):
        yield "the generalized propensity score", False
    else:
        yield "the matches" if analysis.uses("DoseMatching") else "the weights", False
    if analysis.factors("MissingnessWeights"):
        yield "the model for missing outcomes", True
    if analysis.adjusted:
        yield "the outcome model", True
    if analysis.outcome.learner is not None:
        yield "the learner's predictions", False
    if models_censoring(analysis):
        yield "the censoring model", False
    if models_hazards(analysis) and not analysis.has_arms:
        yield "the hazard of the event", True
    if models_hazards(analysis) and competing(analysis):
        yield "the model for competing events", True


def _score_stages(analysis: Subject) -> Iterator[tuple[str, bool]]:
    if analysis.uses("ScoreMatching") or analysis.uses("Strata"):
        yield "the strata" if analysis.uses("Strata") else "the matches", False
    if not analysis.factors("ScoreFactor"):
        return
    stages = analysis.design._fit.chain.stages
    moves = any(factor.weight_slope.any() for factor in analysis.factors("ScoreFactor"))
    first = moves and any(isinstance(stage, ScoreModel) for stage in stages)
    yield "the propensity score model" if first else "the propensity scores", first
    if moves and any(isinstance(stage, Recalibration) for stage in stages):
        yield "the logistic recalibration", True
    if analysis.uses("ScoreWeights") and analysis.design.rebalance:
        yield "the entropy balancing", bool(analysis.factors("EntropyBalancing"))


def _sampling(analysis: Subject) -> Iterator[str]:
    sample, name = analysis.sample, column_for(analysis.sample, "cluster")
    if sample.clusters is None:
        return
    named = "" if name is None else f" ({name})"
    if sample.survey_strata is None:
        yield f"They were robust to correlation within {sample.n_clusters:,} clusters{named}."
        return
    yield (
        f"They followed the survey design by Taylor linearization {cite('survey')}, with {sample.n_clusters:,} "
        f"primary sampling units{named} in {sample.n_survey_strata:,} strata and no finite population correction."
    )


def _small_samples(analysis: Subject) -> Iterator[str]:
    if not analysis.small_sample:
        if analysis.sample.clusters is not None:
            units = "clusters" if analysis.sample.survey_strata is None else "sampling units less strata"
            yield f"Intervals used the t distribution, with degrees of freedom based on the number of {units}."
        elif not analysis.pooled:
            yield "Intervals used the normal distribution, with no small-sample correction."
        return
    steps, units = [], "observations" if analysis.sample.clusters is None else "clusters"
    if analysis.has_arms and not analysis.adjusted and units == "observations":
        yield "Reported standard errors have no small-sample correction, but the intervals do."
        if analysis.outcome.family.name == "binomial" and not analysis.outcome.trials_name:
            moved = "any variance below its binomial counterpart was moved toward it"
            yield f"For the intervals, {moved}{'' if analysis.pooled else ', and the normal distribution was used'}."
            return
        steps.append(f"residuals were inflated for their leverage {cite('leverage')}")
    if analysis.adjusted or analysis.asks("Trend") or analysis.asks("DoseResponse"):
        steps.append(f"residuals were inflated for their leverage {cite('leverage')}")
    if not (analysis.asks("Trend") or analysis.asks("Policy")) and _has_model_variance(analysis):
        steps.append("any variance below its model-based counterpart was moved toward it")
    steps.append(
        f"intervals used the t distribution, with approximate degrees of freedom from the effective number of {units} "
        f"{cite('degrees of freedom')}"
    )
    steps[-1] = f"and {steps[-1]}" if len(steps) > 1 else steps[-1]
    yield f"To allow for small samples, {', '.join(steps)}."


def _has_model_variance(analysis: Subject) -> bool:
    """A Gaussian outcome has one only if it is skewed."""
    if analysis.uses("ScoreMatching") and not analysis.adjusted:  # those errors come from least squares
        return analysis.outcome.follow_up is not None
    if analysis.outcome.family.name != "gaussian":
        return True
    for part, model in zip(analysis.parts, analysis.models, strict=False):
        sample, outcome = part.design.sample, part.outcome
        residuals, along = (
            outcome.values - model.fitted + model.leverage_correction,
            [*sample.treatment_columns, model.fitted],
        )
        if long_tails(residuals, along, sample.weights * outcome.observed):
            return True
    return False


def _limits(analysis: Subject) -> Iterator[str]:
    result, counts = analysis.result, analysis.outcome.family.name != "gaussian"
    if analysis.has_arms and counts and analysis.small_sample:
        yield (
            f"Intervals for differences combined the groups' score intervals "
            f"{cite('score limits', 'difference limits')}, and those for ratios were formed on the log scale."
        )
    elif counts and not (analysis.asks("DoseResponse") and result._scale == "difference"):
        yield "Intervals for ratios were formed on the log scale."
    if analysis.has_arms:
        sets = [estimates for _, estimates in result._curves] if analysis.asks("Survival") else [result._arms]
        if any(each.at_end.any() for each in sets):
            yield (
                "Where a group had no events, or only events, all limits came from score intervals on its effective "
                f"size {cite('score limits', 'difference limits', 'ratio limits')}."
            )
    kinds = {
        "times": analysis.asks("Survival"),
        "pairs of groups": analysis.sample.several_arms,
        "exposures": analysis.asks("DoseResponse"),
        "policies": analysis.asks("Policy") and len(result._values) > 1,
    }
    if over := series(name for name, banded in kinds.items() if banded):
        yield f"Simultaneous intervals over {over} used the distribution of the largest absolute t statistic."
