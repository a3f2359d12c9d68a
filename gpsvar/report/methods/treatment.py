"""Sentences on the rows and on the model of the treatment."""

from collections.abc import Hashable, Iterator

import numpy as np

from gpsvar.data.sample import Sample
from gpsvar.description.treatment import Origin
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.subject import Subject
from gpsvar.report.methods.words import cross_fitted, rows, series

REGRESSIONS = {"logit": "logistic", "probit": "probit", "multinomial": "multinomial logistic"}


def column_for(sample: Sample, role: str) -> Hashable | None:
    return next((name for name, own in sample.roles.items() if own == role), None)


def data(analysis: Subject) -> Iterator[str]:
    sample = analysis.sample
    if reasons := _exclusions(sample):
        yield f"Of {rows(len(sample.frame))}, we excluded {series(reasons)}, which left {len(sample):,}."
    else:
        yield f"The data had {rows(len(sample))}."
    matrices = filter(None, (sample.covariates, analysis.outcome.covariates, analysis.outcome.censoring))
    factors = [factor for matrix in matrices for column in matrix.columns for factor, _ in column.parts]
    if filled := dict.fromkeys(name for factor in factors for name in factor.fills):
        yield (
            f"Missing values of {series(filled)} were handled by the missing-indicator method: the median and an "
            "indicator for a numeric covariate, and a category of their own for a categorical one."
        )
    if analysis.origin.unfilled:
        yield "The learner for the treatment was given the missing values themselves in place of the median."
    name = column_for(sample, "sampling_weights")
    if np.ptp(sample.weights):
        yield f"Sampling weights{'' if name is None else f' ({name})'} were applied in every model and estimate."


def _exclusions(sample: Sample) -> list[str]:
    """A row may have gaps in several columns, and is counted once."""
    reasons = [f"{len(loss.rows):,} with a {loss.reason}" for loss in sample.losses if loss.column is None]
    if gaps := {str(loss.column): loss.rows for loss in sample.losses if loss.column is not None}:
        count = len(np.unique(np.concatenate(list(gaps.values()))))
        reasons.insert(0, f"{count:,} with a missing value of {' or '.join(gaps)}")
    return reasons


def scores(analysis: Subject) -> Iterator[str]:
    sample, origin = analysis.sample, analysis.origin
    counts, terms = np.bincount(sample.treatment.astype(np.intp)), series(sample.covariates.terms)
    if sample.several_arms:
        arms = series(f"{level} (n = {counts[arm]:,})" for arm, level in sample.levels.items())
        yield f"The treatment, {sample.name}, had the groups {arms}."
        what = "Each group's probability (the generalized propensity score)"
    else:
        level = analysis.result._settings()["treated arm"]
        treated = sample.name if level is None else f"{sample.name} = {level}"
        yield f"There were {counts[1]:,} treated ({treated}) and {counts[0]:,} controls."
        what = f"The propensity score {cite('propensity score')}"
    if origin.model == "given":
        yield f"{what} was estimated separately [describe how]." + (f" The covariates were {terms}." if terms else "")
    elif origin.model == "learner":
        yield f"{what} was estimated from {terms} by {cross_fitted(origin)}."
    else:
        yield f"{what} was estimated by {REGRESSIONS[origin.model]} regression on {terms or 'an intercept alone'}."
    if origin.calibrations:
        steps = " and then by ".join(_calibration(method, sample) for method in origin.calibrations)
        yield f"The scores were recalibrated {cite('calibration')} by {steps}."


def _calibration(method: str, sample: Sample) -> str:
    if method == "isotonic":
        return "isotonic regression" + (" of each group against the rest, rescaled" if sample.several_arms else "")
    link, scale = ("multinomial logistic", "logarithms") if sample.several_arms else ("logistic", "logit")
    return f"{link} regression of the treatment on {f'their {scale}' if method == 'logit' else 'the scores'}"


def gps(analysis: Subject) -> Iterator[str]:
    sample, origin, fit = analysis.sample, analysis.origin, analysis.design._fit
    dose, terms = f"the logarithm of {sample.name}" if fit.log else sample.name, series(origin.mean_terms)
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
    if fit.heap is not None:
        yield (
            f"The {rows(np.sum(sample.treatment == fit.heap))} with {sample.name} = {fit.heap:g} were a separate "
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
