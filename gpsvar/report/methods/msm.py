"""Sentences on a marginal structural model."""

from collections.abc import Iterator, Sequence

from gpsvar.description.msm import StabilizedWeights, StructuralDescription
from gpsvar.report.methods import treatment
from gpsvar.report.methods.references import cite
from gpsvar.report.methods.words import series, span


def sentences(study: StructuralDescription, weights: Sequence[StabilizedWeights]) -> Iterator[str]:
    """`weights` are those of each subgroup."""
    yield from treatment.data(study)
    yield from treatment.scores(study) if study.treatment.arms else treatment.gps(study)
    yield from _weights(study, weights)
    yield from _model(study)
    yield from _errors(study)


def _weights(study: StructuralDescription, weights: Sequence[StabilizedWeights]) -> Iterator[str]:
    what = "probability" if study.treatment.arms else "density"
    given = series(["the previous treatment", "an indicator of the first period", *study.numerator])
    yield (
        f"Each observation was weighted by the inverse of the {what} of the person's treatments so far, stabilized "
        f"by a model on {given} {cite('weights')}."
    )
    for when, terms in study.losses.items():
        yield (
            f"Losses to follow-up {when} were weighted for by a pooled logistic model {terms}, stabilized by one on "
            "the treatment alone."
        )
    if study.censoring == ():
        yield "Any losses to follow-up were taken to depend on the current treatment alone."
    if study.cap is not None:
        yield f"The weights were capped at their {study.cap:g} quantile."
    yield (
        f"The weights had a mean of {span((each.mean for each in weights), '.2f')} and a maximum of "
        f"{max(each.largest for each in weights):,.1f}."
    )
    if any(each.notes for each in weights):
        yield "They were extreme, so the estimates may be biased and their intervals too short."


def _model(study: StructuralDescription) -> Iterator[str]:
    terms = series(study.terms)
    if study.model == "Cox":
        hazard = "cause-specific hazard" if study.competing else "hazard"
        yield (
            f"We fitted a marginal structural Cox model {cite('structural Cox')} of the {hazard} of {study.outcome} "
            f"on {terms}, with Breslow's method for ties."
        )
    else:
        yield (
            f"We fitted a marginal structural {study.model} model of {study.outcome} on {terms}, to every "
            "observation that had the outcome."
        )
    if study.by is not None:
        yield f"It was fitted separately at each level of {study.by}, under the same weights."


def _errors(study: StructuralDescription) -> Iterator[str]:
    sample = study.treatment.sample
    unit = (sample.cluster_column or "the groups given") if study.clustered else "person"
    strata = "" if sample.survey_strata is None else f" within {sample.survey_strata} strata {cite('survey')}"
    yield f"Standard errors were sandwich estimates, clustered by {unit}{strata}, which treated the weights as fixed."
    if study.small_sample:
        yield (
            f"Residuals were enlarged for their leverage {cite('leverage')}, and intervals used t quantiles with "
            f"Satterthwaite's degrees of freedom {cite('degrees of freedom')}."
        )
