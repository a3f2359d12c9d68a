"""Sentences on the target population, the design and the balance that it reached."""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from gpsvar.data.errors import counted
from gpsvar.description.design import (
    BalanceDescription,
    DensityRatioWeights,
    DesignMethod,
    GpsMatches,
    InverseProbabilityWeights,
    NearestNeighbours,
    ScoreStrata,
)
from gpsvar.description.result import Description
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import rows, series, span, within

ESTIMANDS = {
    "ATE": "the average treatment effect (ATE)",
    "ATT": "the average treatment effect in the treated (ATT)",
    "ATC": "the average treatment effect in the controls (ATC)",
    "ATO": "the average treatment effect in the overlap population (ATO)",
}
DISTANCES = {
    "logit": "the logit of the propensity score",
    "score": "the propensity score",
    "mahalanobis": "the Mahalanobis distance between covariates",
}


def population(study: Description) -> Iterator[str]:
    design, treatment = study.design, study.treatment
    if study.outcome.rows_without_time:
        yield f"We then excluded {rows(study.outcome.rows_without_time)} with no person-time."
    if design.focal is not None:
        yield f"The estimand was the average treatment effect in the group {design.focal} (ATT)."
    elif design.estimand is not None:
        yield f"The estimand was {ESTIMANDS[design.estimand]}."

    left_out = sum(each.design.rows_out_of_range for each in study.subgroups)
    if design.limits is None or not left_out:
        return
    if study.has_arms:
        kept = f"{'every' if treatment.several_arms else 'a'} score {within(design.limits)}"
    else:
        kept = f"{treatment.name} {within(design.limits)}"
    if design.common_support:
        kept += " who under that model could have had any exposure in that range"
    yield f"The target population was restricted to those with {kept}, which excluded {rows(left_out)}."


def design(study: Description) -> Iterator[str]:
    if not study.weights:
        return
    methods = [each.method for each in study.weights]
    yield from _method(methods[0], methods, study)
    if stranded := sum(each.stranded_rows for each in study.weights):
        yield f"We kept {rows(stranded)} whose covariates had no counterpart in another group."
    if balances := [each.balance for each in study.weights if each.balance is not None]:
        yield from _balance(balances, study)
    yield _effective_sizes(study)


@singledispatch
def _method(method: DesignMethod, subgroups: Sequence[Any], study: Description) -> Iterator[str]:
    """The sentences for one kind of design. `subgroups` has such a record for each."""
    raise NotImplementedError


@_method.register
def _score_weights(
    method: InverseProbabilityWeights, subgroups: Sequence[InverseProbabilityWeights], study: Description
) -> Iterator[str]:
    estimand, several = study.design.estimand, study.treatment.several_arms
    source = cite("several arms" if several else "weights" if estimand == "ATE" else "balancing weights")
    if estimand in ("ATT", "ATC"):
        kind = "weights that made each group resemble that one" if several else "odds weights"
    else:
        kind = "inverse probability of treatment weights" if estimand == "ATE" else "overlap weights"
    yield f"We used {'stabilized ' if method.stabilized else ''}{kind} {source}."
    if capped := sum(each.capped_rows for each in subgroups):
        which = "" if study.design.focal_arm is None else " of those outside the target group"
        limit = "the next largest in their group" if method.cap is None else f"the {method.cap:g} quantile{which}"
        yield f"Weights were truncated at {limit}, which affected {rows(capped)}."
    if method.rebalanced:
        exact = all(each.balanced_arms == len(study.treatment.arms) for each in subgroups)
        yield (
            f"The weights were then adjusted by entropy balancing {cite('entropy')}, so that each group "
            f"{'had' if exact else 'came close to'} the covariate means of the target population."
        )


@_method.register
def _score_matching(
    method: NearestNeighbours, subgroups: Sequence[NearestNeighbours], study: Description
) -> Iterator[str]:
    unit, others = {
        None: ("observation", "in the other group"),
        "treated": ("treated observation", "among the controls"),
        "control": ("control", "among the treated"),
    }[study.design.focal_arm]
    rules = ["with replacement" if method.replace else "greedily and without replacement"]
    if method.exact:
        rules.append(f"with exact agreement on {series(method.exact)}")
    if method.caliper is not None:
        scale = DISTANCES["score" if method.distance == "score" else "logit"]
        rules.append(f"within a caliper of {method.caliper:g} standard deviations of {scale}")
    nearest = "its nearest neighbour" if method.k == 1 else f"up to {method.k} nearest neighbours"
    yield f"Each {unit} was matched to {nearest} {others} on {DISTANCES[method.distance]}, {', '.join(rules)}."
    if method.seed is not None:
        yield f"Any ties were broken at random (seed {method.seed})."
    elif any(each.shared_ties for each in subgroups):
        yield "Equally near neighbours shared a match."
    if unmatched := sum(each.unmatched for each in subgroups):
        sought = counted(sum(each.units for each in subgroups), unit)
        yield f"Of {sought}, {unmatched:,} found no match, and the estimand refers to the rest."


@_method.register
def _strata(method: ScoreStrata, subgroups: Sequence[ScoreStrata], study: Description) -> Iterator[str]:
    among = {None: "", "treated": " among the treated", "control": " among the controls"}[study.design.focal_arm]
    if method.cut_points is not None:
        cut = f"at {series(f'{point:g}' for point in method.cut_points)}"
    else:
        cut = f"at its quantiles{among}" if method.cut == "quantile" else "into equal intervals"
    yield (
        f"We formed {method.formed} strata of the score {cite('strata')}, cut {cut}, and weighted each by its share "
        "of the target population."
    )
    used = [each.used for each in subgroups]
    if min(used) < method.formed:
        yield f"After those that were empty or lacked a group were merged or dropped, {span(used, 'd')} remained."
    if weightless := sum(each.weightless_rows for each in subgroups):
        yield f"Strata with none of the target population held {rows(weightless)}, which got no weight."


@_method.register
def _dose_weights(
    method: DensityRatioWeights, subgroups: Sequence[DensityRatioWeights], study: Description
) -> Iterator[str]:
    errors = "a kernel density of the standardized residuals" if method.density == "kernel" else "normal errors"
    yield (
        f"Stabilized weights {cite('weights')} were the ratio of the exposure's marginal density, a kernel estimate, "
        f"to its conditional density, with {errors}."
    )
    if capped := sum(each.capped_rows for each in subgroups):
        limit = "√n times their median" if method.cap == "auto" else f"their {method.cap:g} quantile"
        yield f"Weights were truncated at {limit}, which affected {rows(capped)}."
    if method.rebalanced:
        yield (
            f"The weights were then adjusted by exponential tilting, as in entropy balancing {cite('entropy')}, to "
            "remove the correlation between the exposure and each covariate."
        )


@_method.register
def _dose_matching(method: GpsMatches, subgroups: Sequence[GpsMatches], study: Description) -> Iterator[str]:
    def value(name: str, form: str = ".3g") -> str:
        return span((each.chosen[name] for each in subgroups), form)

    exact = f", with exact agreement on {series(method.exact)}" if method.exact else ""
    yield (
        f"At each of {value('levels', '.0f')} exposure levels, each observation was matched with replacement on the "
        f"generalized propensity score {cite('GPS matching')} to one whose exposure was within "
        f"{value('dose_caliper')} of that level{exact}."
    )
    if any(each.chosen["gps_weight"] < 1 for each in subgroups):
        yield f"The distance gave a weight of {value('gps_weight')} to the score and the rest to the exposure."
    if method.method == "variance_metric":
        yield (
            f"The difference in fitted variances had a weight of {value('variance_weight')} in the distance "
            f"{cite('variance matching')}."
        )
    elif method.method == "variance_caliper":
        yield (
            f"Matches had to differ in fitted variance by at most {value('variance_caliper')} of its range "
            f"{cite('variance matching')}."
        )
    if method.settings_tried > 1:
        yield (
            f"These settings were chosen from {method.settings_tried} for covariate balance, without using the outcome."
        )
    if any(each.chosen["unmatched"] for each in subgroups):
        yield f"At a level, on average {value('unmatched', '.1%')} of the observations found no match."


def _balance(balances: Sequence[BalanceDescription], study: Description) -> Iterator[str]:
    before = np.concatenate([each.before for each in balances])
    after = np.concatenate([each.after for each in balances])
    measure = "standardized mean difference" if study.has_arms else "covariate-exposure correlation"
    where = " between any two groups" if study.treatment.several_arms else ""
    where += " in any subgroup" if len(balances) > 1 else ""
    match study.weights[0].method:
        case NearestNeighbours() | GpsMatches():
            step = "matching"
        case ScoreStrata():
            step = "stratification"
        case _:
            step = "weighting"
    yield f"The largest absolute {measure}{where} was {before.max():.3f} before {step} and {after.max():.3f} after."

    if along := [each.along_dose for each in balances if each.along_dose is not None]:
        yield f"Near any one exposure, the largest standardized difference from the population was {max(along):.2f}."
    threshold, verdicts = balances[0].threshold, {each.verdict for each in balances}
    if exceeding := np.sum(after > threshold):
        yield f"The {measure} remained above {threshold:g} in {exceeding} of {len(after)} comparisons."
    elif "not balanced" in verdicts:
        yield "Imbalance beyond chance remained at some exposures, or in relation to the exposure's spread."
    elif "cannot tell" in verdicts:
        yield "The data were too few to establish balance at every exposure."


def _effective_sizes(study: Description) -> str:
    sizes = np.sum([each.effective_sizes for each in study.weights], axis=0)
    group = " in group {}" if study.treatment.several_arms else " in the {} group"
    groups = [group.format(name) for name in study.treatment.arms] or [""]
    words = (f"{size:,.0f}{where}" for size, where in zip(sizes, groups, strict=True))
    return f"The effective sample size was {series(words)}."
