"""Sentences on the target population, the design and the balance that it reached."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpsvar.data.errors import counted
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.subject import Subject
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


def population(analysis: Subject) -> Iterator[str]:
    design, sample = analysis.design, analysis.sample
    if idle := np.sum(analysis.outcome.person_time == 0):
        yield f"We then excluded {rows(idle)} with no person-time."
    if analysis.has_arms and design.focal is not None:
        yield f"The estimand was the average treatment effect in the group {design.focal} (ATT)."
    elif analysis.has_arms:
        yield f"The estimand was {ESTIMANDS[design.estimand]}."
    if not (left_out := analysis.total(lambda own: len(own._fit.sample) - len(own._weighting.sample))):
        return
    if analysis.has_arms:
        kept = f"{'every' if sample.several_arms else 'a'} score {within(design.score_range)}"
    else:
        kept = f"{sample.name} {within(design.dose_range)}"
        if design.common_support:
            kept += " who under that model could have had any exposure in that range"
    yield f"The target population was restricted to those with {kept}, which excluded {rows(left_out)}."


def design(analysis: Subject) -> Iterator[str]:
    if not analysis.weighs:
        return
    for kind, sentences in DESIGNS.items():
        if analysis.uses(kind):
            yield from sentences(analysis)
    if analysis.has_arms and (stranded := analysis.total(_stranded)):
        yield f"We kept {rows(stranded)} whose covariates had no counterpart in another group."
    yield from _balance(analysis)


def _stranded(design: Any) -> int:
    return int(design._stranded(design._weighting.fit, design._weighting.target).sum())


def _score_weights(analysis: Subject) -> Iterator[str]:
    design, several = analysis.design, analysis.sample.several_arms
    source = cite("several arms" if several else "weights" if design.estimand == "ATE" else "balancing weights")
    kind = {"ATE": "inverse probability of treatment weights", "ATO": "overlap weights"}.get(design.estimand)
    kind = kind or ("weights that made each group resemble that one" if several else "odds weights")
    yield f"We used {'stabilized ' if design.stabilize else ''}{kind} {source}."
    if capped := analysis.total(_capped):
        which = "" if design._estimand.focal is None else " of those outside the target group"
        limit = "the next largest in their group" if design.cap is None else f"the {design.cap:g} quantile{which}"
        yield f"Weights were truncated at {limit}, which affected {rows(capped)}."
    if design.rebalance:
        exact = len(analysis.factors("EntropyBalancing")) == len(analysis.parts) * len(analysis.sample.levels)
        yield (
            f"The weights were then adjusted by entropy balancing {cite('entropy')}, so that each group "
            f"{'had' if exact else 'came close to'} the covariate means of the target population."
        )


def _capped(design: Any) -> int:
    weighting, sample = design._weighting, design._weighting.sample
    plain = design._estimand.weights(weighting.fit.chances, sample.treatment) * sample.weights
    used = weighting.factors[0].values  # zero, and not truncated, in a row with no counterpart
    return int(np.sum((used > 0) & (used < plain * (1 - 1e-9))))


def _score_matching(analysis: Subject) -> Iterator[str]:
    design = analysis.design
    units, others = {
        None: ("observation", "in the other group"),
        1: ("treated observation", "among the controls"),
        0: ("control", "among the treated"),
    }[design._estimand.focal]
    rules = ["with replacement" if design.replace else "greedily and without replacement"]
    if design.exact:
        rules.append(f"with exact agreement on {series(design.exact)}")
    if design.caliper is not None:
        scale = DISTANCES["score" if design.distance == "score" else "logit"]
        rules.append(f"within a caliper of {design.caliper:g} standard deviations of {scale}")
    nearest = "its nearest neighbour" if design.k == 1 else f"up to {design.k} nearest neighbours"
    yield f"Each {units} was matched to {nearest} {others} on {DISTANCES[design.distance]}, {', '.join(rules)}."
    if design.ties == "random":
        yield f"Any ties were broken at random (seed {design.seed})."
    elif not all(own._whole for own in analysis.designs):
        yield "Equally near neighbours shared a match."
    if missed := analysis.total(lambda own: np.sum(own._matched == 0)):
        sought = counted(analysis.total(lambda own: len(own._matched)), units)
        yield f"Of {sought}, {missed:,} found no match, and the estimand refers to the rest."


def _strata(analysis: Subject) -> Iterator[str]:
    design = analysis.design
    among = {None: "", 1: " among the treated", 0: " among the controls"}[design._estimand.focal]
    cut = f"at its quantiles{among}" if design.cut == "quantile" else "into equal intervals"
    if design._points is not None:
        cut = f"at {series(f'{point:g}' for point in design.strata)}"
    yield (
        f"We formed {design._count} strata of the score {cite('strata')}, cut {cut}, and weighted each by its share "
        "of the target population."
    )
    if min(used := [own._stratum.max() + 1 for own in analysis.designs]) < design._count:
        yield f"After those that were empty or lacked a group were merged or dropped, {span(used, 'd')} remained."
    if idle := analysis.total(lambda own: np.sum(own._weighting.weights == 0)):
        yield f"Strata with none of the target population held {rows(idle)}, which got no weight."


def _dose_weights(analysis: Subject) -> Iterator[str]:
    design = analysis.design
    errors = "a kernel density of the standardized residuals" if design.density == "kernel" else "normal errors"
    yield (
        f"Stabilized weights {cite('weights')} were the ratio of the exposure's marginal density, a kernel estimate, "
        f"to its conditional density, with {errors}."
    )
    if design.cap is not None and (capped := analysis.total(_capped_doses)):
        limit = "√n times their median" if design.cap == "auto" else f"their {design.cap:g} quantile"
        yield f"Weights were truncated at {limit}, which affected {rows(capped)}."
    if design.rebalance:
        yield (
            f"The weights were then adjusted by exponential tilting, as in entropy balancing {cite('entropy')}, to "
            "remove the correlation between the exposure and each covariate."
        )


def _capped_doses(design: Any) -> int:
    capped, plain = (replace(design, cap=cap, rebalance=False)._weighting.weights for cap in (design.cap, 1))
    return int(np.sum(capped < plain * (1 - 1e-9)))


def _dose_matching(analysis: Subject) -> Iterator[str]:
    design, chosen = analysis.design, [own.tuning[own.tuning["chosen"]].iloc[0] for own in analysis.designs]

    def value(name: str, form: str = ".3g") -> str:
        return span((float(row[name]) for row in chosen), form)

    exact = f", with exact agreement on {series(design.exact)}" if design.exact else ""
    yield (
        f"At each of {value('levels', '.0f')} exposure levels, each observation was matched with replacement on the "
        f"generalized propensity score {cite('GPS matching')} to one whose exposure was within "
        f"{value('dose_caliper')} of that level{exact}."
    )
    if any(row["gps_weight"] < 1 for row in chosen):
        yield f"The distance gave a weight of {value('gps_weight')} to the score and the rest to the exposure."
    if design.method == "variance_metric":
        yield (
            f"The difference in fitted variances had a weight of {value('variance_weight')} in the distance "
            f"{cite('variance matching')}."
        )
    elif design.method == "variance_caliper":
        yield (
            f"Matches had to differ in fitted variance by at most {value('variance_caliper')} of its range "
            f"{cite('variance matching')}."
        )
    if len(design.tuning) > 1:
        yield f"These settings were chosen from {len(design.tuning)} for covariate balance, without using the outcome."
    if any(row["unmatched"] for row in chosen):
        yield f"At a level, on average {value('unmatched', '.1%')} of the observations found no match."


def _balance(analysis: Subject) -> Iterator[str]:
    reports = [own.balance() for own in analysis.designs if own._weighting.sample.covariates.columns]
    if reports:
        before, after = (
            np.nan_to_num(np.abs(np.concatenate([report.table[column] for report in reports])))
            for column in ("before", "after")
        )
        measure = "standardized mean difference" if analysis.has_arms else "covariate-exposure correlation"
        where = " between any two groups" if analysis.sample.several_arms else ""
        where += " in any subgroup" if len(reports) > 1 else ""
        step = "matching" if analysis.uses("ScoreMatching") or analysis.uses("DoseMatching") else "weighting"
        step = "stratification" if analysis.uses("Strata") else step
        yield f"The largest absolute {measure}{where} was {before.max():.3f} before {step} and {after.max():.3f} after."
        if not analysis.has_arms:
            along = max(np.nan_to_num(np.abs(report.by_dose.to_numpy())).max(initial=0) for report in reports)
            yield f"Near any one exposure, the largest standardized difference from the population was {along:.2f}."
        if over := np.sum(after > reports[0].threshold):
            yield f"The {measure} remained above {reports[0].threshold:g} in {over} of {len(after)} comparisons."
        elif any(report.verdict == "not balanced" for report in reports):
            yield "Imbalance beyond chance remained at some exposures, or in relation to the exposure's spread."
        elif not all(report.balanced for report in reports):
            yield "The data were too few to establish balance at every exposure."
    weightings = [part.original for part in analysis.parts]
    sizes = {
        name: sum(effective_sample_size(each.weights[each.arms == arm]) for each in weightings)
        for arm, name in (analysis.sample.levels or {0: None}).items()
    }
    words = (f"{size:,.0f}" + ("" if name is None else f" in {_group(name, analysis)}") for name, size in sizes.items())
    yield f"The effective sample size was {series(words)}."


def _group(name: Any, analysis: Subject) -> str:
    return f"group {name}" if analysis.sample.several_arms else f"the {name} group"


DESIGNS = {
    "ScoreWeights": _score_weights,
    "ScoreMatching": _score_matching,
    "Strata": _strata,
    "DoseWeights": _dose_weights,
    "DoseMatching": _dose_matching,
}
