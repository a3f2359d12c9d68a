"""Sentences on the rows and on the model of the treatment."""

from collections.abc import Iterator

from gpsvar.data.formula.history import FIRST_PERIOD
from gpsvar.data.rows import AFTER_A_GAP
from gpsvar.description.msm import StructuralDescription
from gpsvar.description.result import Description
from gpsvar.description.treatment import Origin, PanelDescription, SampleDescription
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import cross_fitted, people, person_periods, rows, series

REGRESSIONS = {"logit": "logistic", "probit": "probit", "multinomial": "multinomial logistic"}


def data(study: Description | StructuralDescription) -> Iterator[str]:
    sample = study.treatment.sample
    if sample.panel is not None:
        yield from _people_and_periods(sample, sample.panel)
    elif reasons := _exclusions(sample):
        yield f"Of {rows(sample.input_rows)}, we excluded {series(reasons)}, which left {sample.rows:,}."
    else:
        yield f"The data had {rows(sample.rows)}."
    filled = study.filled_columns
    if filled and study.treatment.is_long:
        yield (
            f"Missing values of {series(filled)} were replaced by the person's last value, or failing that by the "
            "median or a category of their own, and were marked by an indicator."
        )
    elif filled:
        yield (
            f"Missing values of {series(filled)} were handled by the missing-indicator method: the median and an "
            "indicator for a numeric covariate, and a category of their own for a categorical one."
        )
    if study.treatment.origin.unfilled:
        yield "The learner for the treatment was given the missing values themselves in place of the median."
    if sample.weighted:
        named = "" if sample.weights_column is None else f" ({sample.weights_column})"
        yield f"Sampling weights{named} were applied in every model and estimate."


def _people_and_periods(sample: SampleDescription, panel: PanelDescription) -> Iterator[str]:
    periods = " to ".join(map(str, dict.fromkeys([panel.first, panel.last])))
    yield (
        f"The data had {people(panel.input_people)} and {person_periods(sample.input_rows)}, with a row for each "
        f"{panel.period_name} of follow-up ({periods})."
    )
    causes = []
    if sample.incomplete_columns:
        causes.append(f"from a person's first missing value of {' or '.join(sample.incomplete_columns)} on")
    causes += [f"with a {reason}" for reason in sample.other_exclusions if reason != AFTER_A_GAP]
    if sample.rows < sample.input_rows:
        yield (
            f"We excluded the rows {' and those '.join(causes)}, which left {people(panel.people)} and "
            f"{person_periods(sample.rows)}."
        )


def _exclusions(sample: SampleDescription) -> list[str]:
    reasons = [f"{count:,} with a {reason}" for reason, count in sample.other_exclusions.items()]
    if sample.incomplete_columns:
        reasons.insert(
            0, f"{sample.incomplete_rows:,} with a missing value of {' or '.join(sample.incomplete_columns)}"
        )
    return reasons


def scores(study: Description | StructuralDescription) -> Iterator[str]:
    treatment = study.treatment
    origin, terms = treatment.origin, series(treatment.terms)
    if treatment.several_arms:
        arms = series(f"{level} (n = {count:,})" for level, count in treatment.arms.items())
        units = ", in person-periods" if study.treatment.is_long else ""
        yield f"The treatment, {treatment.name}, had the groups {arms}{units}."
        what = "Each group's probability (the generalized propensity score)"
    else:
        marked = treatment.name if treatment.treated_value is None else f"{treatment.name} = {treatment.treated_value}"
        treated, controls = treatment.arms["treated"], treatment.arms["control"]
        if study.treatment.is_long:
            yield f"Treatment ({marked}) was taken in {person_periods(treated)}, and not in {controls:,}."
        else:
            yield f"There were {treated:,} treated ({marked}) and {controls:,} controls."
        what = f"The propensity score {cite('propensity score')}"
    if origin.model == "given":
        yield f"{what} was estimated separately [describe how]." + (f" The covariates were {terms}." if terms else "")
    elif origin.model == "learner":
        yield f"{what} was estimated from {terms} by {cross_fitted(origin)}."
    else:
        yield f"{what} was estimated by {REGRESSIONS[origin.model]} regression on {terms or 'an intercept alone'}."
    if origin.model != "given":
        yield from _pooled_over_periods(study)
    if treatment.determined_rows:
        yield (
            f"The {person_periods(treatment.determined_rows)} in which everyone with the same last treatment, or with "
            "none yet, was treated alike had a probability of 1, and were no part of that model."
        )
    if origin.calibrations:
        steps = " and then by ".join(_calibration(method, treatment.several_arms) for method in origin.calibrations)
        yield f"The scores were recalibrated {cite('calibration')} by {steps}."


def _pooled_over_periods(study: Description | StructuralDescription) -> Iterator[str]:
    if not study.treatment.is_long:
        return
    yield "That model was one fit to all the periods."
    if FIRST_PERIOD in study.treatment.terms:
        yield f"A term that reached before the first period was set to zero, and {FIRST_PERIOD} marked that period."


def _calibration(method: str, several_arms: bool) -> str:
    if method == "isotonic":
        return "isotonic regression" + (" of each group against the rest, rescaled" if several_arms else "")
    link, scale = ("multinomial logistic", "logarithms") if several_arms else ("logistic", "logit")
    return f"{link} regression of the treatment on {f'their {scale}' if method == 'logit' else 'the scores'}"


def gps(study: Description | StructuralDescription) -> Iterator[str]:
    treatment = study.treatment
    origin, terms = treatment.origin, series(treatment.origin.mean_terms)
    dose = f"the logarithm of {treatment.name}" if treatment.log else treatment.name
    if origin.model == "learner":
        mean = f"was estimated from {terms} by {cross_fitted(origin)}"
    else:
        mean = f"was linear in {terms}" if terms else "was constant"
    yield (
        f"The generalized propensity score {cite('GPS')}, the density of the exposure given the covariates, came "
        f"from a location-scale model of {dose}, whose mean {mean}."
    )
    yield _spread(origin)
    yield from _pooled_over_periods(study)
    if origin.floored:
        yield "Because that function neared zero, a small constant was added to every variance."
    if treatment.heap is not None:
        counted = person_periods if study.treatment.is_long else rows
        yield (
            f"The {counted(treatment.heap_rows)} with {treatment.name} = {treatment.heap:g} were a separate "
            f"state in a two-part model {cite('two parts')}: its probability had a logistic regression on the "
            "covariates, and the location-scale model was fitted to the others."
        )


def _spread(origin: Origin) -> str:
    terms, auto = series(origin.variance_terms), origin.variance == "auto"
    if not terms and origin.variance in ("auto", "Exponential", "Linear"):
        return f"Its variance was constant{', as forward selection found no term for it' if auto else ''}."
    forms = {
        "auto": f"log-linear in {terms}, chosen by forward selection",
        "Exponential": f"log-linear in {terms}",
        "Linear": f"linear in {terms}",
        "Power": "a power of the mean" + (f" times a log-linear function of {terms}" if terms else ""),
    }
    form = forms.get(origin.variance, f"a function of our own, {origin.variance}" + (f", of {terms}" if terms else ""))
    method = "maximum likelihood" if origin.method == "ml" else "iterated weighted least squares"
    fitted = "" if origin.model == "learner" else f", and the model was fitted by {method}"
    return f"Its standard deviation was {form}{fitted} {cite('variance function')}."
