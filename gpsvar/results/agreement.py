"""What the results of several imputed data sets must agree in, to be pooled."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpsvar.data.errors import InputError
from gpsvar.data.formula.matrix import Matrix
from gpsvar.description.design import DesignSettings
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.description.treatment import TreatmentDescription
from gpsvar.results.findings import Findings


def check_one_analysis(members: Sequence[Findings[Any]], options: Sequence[Mapping[str, Any]]) -> None:
    """`options` are what each was asked beyond its settings."""
    check_alike([_question_settings(member) | dict(own) for member, own in zip(members, options, strict=True)])
    check_alike([design_settings(member.settings.treatment, member.settings.design) for member in members])
    check_alike([_model_settings(member.settings.outcome) for member in members])
    models = [member.first.analysis.terms for member in members]
    for name in models[0]:
        check_alike([{name: terms} for terms in _comparable_terms([own[name] for own in models])])


def check_alike(settings: Sequence[Mapping[str, Any]]) -> None:
    for place, own in enumerate(settings, 1):
        for name, first in settings[0].items():
            if own[name] != first:
                raise InputError(
                    f"Results to be pooled must have the same {name}, but the first has {first!r} "
                    f"and number {place} has {own[name]!r}. Run one analysis in every data set."
                )


def _question_settings(findings: Findings[Any]) -> dict[str, Any]:
    treatment, outcome, design = findings.settings.treatment, findings.settings.outcome, findings.settings.design
    event = outcome.event
    return {
        "treatment": treatment.name,
        "horizon": event.horizon if event else outcome.last_period,
        "outcome": outcome.name,
        "family": outcome.family.name,
        "person_time": outcome.time_name,
        "trials": outcome.trials_name,
        "time": event and event.time_name,
        "event": event and event.event_name,
        "by": findings.by,
        "estimator": "with an outcome model" if outcome.modelled else "the design alone",
        "sampling": "rows" if treatment.sample.clusters is None else "clusters",
        "small_sample": outcome.small_sample,
        "arms": list(treatment.arms),
        "treated arm": treatment.treated_value,
        "estimand": design.estimand,
        "focal arm": design.focal_arm,
    }


def design_settings(treatment: TreatmentDescription, design: DesignSettings) -> dict[str, Any]:
    """What was asked of a design and its treatment model. What the data chose, and seeds, may differ."""
    return {**design.options, **treatment_settings(treatment)}


def treatment_settings(treatment: TreatmentDescription) -> dict[str, Any]:
    sample, origin = treatment.sample, treatment.origin
    return {
        "layout": "a row for each unit" if sample.panel is None else f"periods from {sample.panel.first}",
        "treatment model": origin.learner or origin.model,
        "folds": origin.folds,
        "calibration": origin.calibrations,
        "variance": origin.variance,
        "transform": "log" if treatment.log else None,
        "covariates": list(treatment.covariates),
        "missing": "indicator" if sample.fills_gaps else "drop",
        "sampling weights": "some" if sample.weighted else "none",
        "survey strata": "none" if sample.survey_strata is None else "some",
        "cluster": sample.cluster_column,
    }


def _model_settings(outcome: OutcomeSettings) -> dict[str, Any]:
    return {
        "outcome model": "written terms" if outcome.as_written else "the default",
        "learner": outcome.learner and outcome.learner.learner,
    }


def _comparable_terms(matrices: Sequence[Matrix | None]) -> list[list[str] | None]:
    """Without the flags for gaps, nor a term that some data set lost because a column of it is constant there."""
    given = [matrix for matrix in matrices if matrix is not None]
    uses = [{c.term: c.made_of for c in matrix.columns if not c.marks_gaps} for matrix in given]
    lost = {
        term
        for own in uses
        for term, names in own.items()
        for other, matrix in zip(uses, given, strict=True)
        if term not in other and any(name in matrix.frame and matrix.frame[name].nunique() < 2 for name in names)
    }
    kept = (sorted(set(own) - lost) for own in uses)
    return [None if matrix is None else next(kept) for matrix in matrices]
