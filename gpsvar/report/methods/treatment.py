"""Sentences on the rows and on the model of the treatment."""

from collections.abc import Iterator

from gpsvar.description.msm import StructuralDescription
from gpsvar.description.result import Description
from gpsvar.description.treatment import Origin, SampleDescription
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import cross_fitted, rows, series

REGRESSIONS = {"logit": "logistic", "probit": "probit", "multinomial": "multinomial logistic"}


def data(study: Description | StructuralDescription) -> Iterator[str]:
    sample = study.treatment.sample
    if reasons := _exclusions(sample):
        yield f"Of {rows(sample.input_rows)}, we excluded {series(reasons)}, which left {sample.rows:,}."
    else:
        yield f"The data had {rows(sample.rows)}."
    if filled := study.filled_columns:
        yield (
            f"Missing values of {series(filled)} were handled by the missing-indicator method: the median and an "
            "indicator for a numeric covariate, and a category of their own for a categorical one."
        )
    if study.treatment.origin.unfilled:
        yield "The learner for the treatment was given the missing values themselves in place of the median."
    if sample.weighted:
        named = "" if sample.weights_column is None else f" ({sample.weights_column})"
        yield f"Sampling weights{named} were applied in every model and estimate."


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
        yield f"The treatment, {treatment.name}, had the groups {arms}."
        what = "Each group's probability (the generalized propensity score)"
    else:
        marked = treatment.name if treatment.treated_value is None else f"{treatment.name} = {treatment.treated_value}"
        yield f"There were {treatment.arms['treated']:,} treated ({marked}) and {treatment.arms['control']:,} controls."
        what = f"The propensity score {cite('propensity score')}"
    if origin.model == "given":
        yield f"{what} was estimated separately [describe how]." + (f" The covariates were {terms}." if terms else "")
    elif origin.model == "learner":
        yield f"{what} was estimated from {terms} by {cross_fitted(origin)}."
    else:
        yield f"{what} was estimated by {REGRESSIONS[origin.model]} regression on {terms or 'an intercept alone'}."
    if origin.calibrations:
        steps = " and then by ".join(_calibration(method, treatment.several_arms) for method in origin.calibrations)
        yield f"The scores were recalibrated {cite('calibration')} by {steps}."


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
    if origin.floored:
        yield "Because that function neared zero, a small constant was added to every variance."
    if treatment.heap is not None:
        yield (
            f"The {rows(treatment.heap_rows)} with {treatment.name} = {treatment.heap:g} were a separate "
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
