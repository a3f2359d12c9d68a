"""The outcome, with its options and any terms written for it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpsvar.data.columns import aligned, as_binary
from gpsvar.data.errors import InputError, check_flag, counted
from gpsvar.data.expression import Expression
from gpsvar.data.follow_up import read_follow_up, surv_arguments
from gpsvar.data.formula import Formula, parse, quote
from gpsvar.data.intake import columns_of, expressions_of
from gpsvar.data.later_columns import coder_for, later_filling_notes, not_covariates, read_terms
from gpsvar.data.learner import check_learner_fits, is_classifier
from gpsvar.data.matrix import Matrix
from gpsvar.data.measured import read_measured
from gpsvar.data.outcome_family import read_family
from gpsvar.data.records import Learner, Outcome, Sample
from gpsvar.data.response import response_of
from gpsvar.numerics.arrays import BoolArray, take_rows
from gpsvar.numerics.families import LOGIT


def read_outcome(
    sample: Sample,
    outcome: Any,
    *,
    family: Any = None,
    person_time: Hashable | None = None,
    trials: Hashable | None = None,
    horizon: float | None = None,
    cause: Any = None,
    censoring: str | Sequence[str] | None = None,
    learner: Learner | None = None,
    small_sample: bool = True,
    over_time: bool = False,
) -> Outcome:
    """The outcome on the sample's rows, from ``"y"``, ``"y ~ terms"`` or ``"y ~ 1"``.

    `over_time` asks for a time to an event with no horizon.
    """
    check_flag("small_sample", small_sample)
    frame, roles, family = sample.frame, sample.roles, read_family(family)
    if not isinstance(outcome, str):  # the values themselves, as a model built from arrays needs
        column = aligned(frame, outcome, "outcome")
        frame, roles, outcome = column.to_frame(str(column.name)), {}, str(column.name)
    as_written = "~" in outcome and outcome not in frame.columns
    text = outcome if as_written else f"{quote(outcome) if outcome in frame.columns else outcome} ~ 1"
    sizes = {"person_time": person_time, "trials": trials}
    formula = parse(text, frame.columns, [*not_covariates(sample), *filter(np.isscalar, sizes.values())])
    surv = surv_arguments(formula, frame)
    responses = surv or (response_of(formula, frame, "outcome"),)
    expressions = expressions_of([formula], frame)
    for response in responses:
        _check_roles(sample.name, roles, formula, response, expressions)

    if surv:
        _check_unused("a Surv outcome, whose result is a risk", **sizes, family=None if family is LOGIT else family)
        read = _time_to_event(sample, *surv, cause=cause, horizon=horizon, over_time=over_time)
    elif over_time:
        raise InputError(f'survival takes a time to an event, written "Surv(time, event)", not {outcome!r}.')
    else:
        _check_unused("an outcome that is not Surv(time, event)", horizon=horizon, cause=cause)
        filled = bool(expressions) or not as_written or censoring is not None
        read = read_measured(sample, frame, responses[0], family=family, filled=filled, **sizes)

    notes = list(read.notes)
    covariates = _written_covariates(sample, formula, expressions, notes) if as_written else sample.covariates
    terms = None if censoring is None else _censoring_terms(sample, censoring, responses)
    for matrix in filter(None, () if read.observed.all() else (covariates, terms)):
        _check_observed(read.name, matrix, read.observed)
    if learner is not None:
        _check_learner(learner, sample, read, covariates, formula)
    return replace(
        read,
        covariates=covariates,
        as_written=as_written,
        learner=learner,
        notes=(*notes, *later_filling_notes(sample, filter(None, (covariates, terms)))),
        small_sample=small_sample and sample.survey_strata is None,  # a survey has the errors of R's survey
        censoring=terms,
    )


def _check_unused(kind: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}= does not go with {kind}. Leave it out.")


def _time_to_event(
    sample: Sample, time: Expression, event: Expression, *, cause: Any, horizon: float | None, over_time: bool
) -> Outcome:
    follow_up, notes = read_follow_up(sample, time, event, cause=cause, horizon=horizon)
    if horizon is None and not over_time:
        raise InputError(
            f"A Surv outcome needs horizon=, the time by which its risk is wanted, in the units of {time.label!r}. "
            f"Half the rows are followed to {np.median(follow_up.time):.4g}."
        )
    name = follow_up.event_name + ("" if horizon is None else f" by {time.label} = {horizon:g}")
    ones = np.ones(len(sample))
    return Outcome(name, follow_up.event * ones, ones > 0, ones, LOGIT, notes=tuple(notes), follow_up=follow_up)


def _check_learner(
    learner: Learner, sample: Sample, outcome: Outcome, covariates: Matrix | None, formula: Formula
) -> None:
    if covariates is None:
        code = formula.response[0][0]
        raise InputError(f'"{code} ~ 1" has no outcome model for learner= to fit. Write "{code}" instead.')
    check_learner_fits(learner, len(covariates.columns), sample.weights * outcome.person_time)
    if is_classifier(learner.estimator) and (outcome.family is not LOGIT or as_binary(outcome.values) is None):
        raise InputError(
            f"A classifier needs a binary outcome, and {outcome.name!r} is {outcome.family.name}. Pass a regressor."
        )


def _censoring_terms(sample: Sample, terms: str | Sequence[str], responses: Sequence[Expression]) -> Matrix:
    if isinstance(terms, str) and terms.replace("~", "").strip() == "1":
        return sample.covariates.without_columns()
    own = [name for response in responses for name in response.columns]
    matrix = read_terms(sample, terms, "censoring", own)
    for name in {name for column in matrix.columns for name in column.made_of}:
        if name in own or sample.roles.get(name) == "treatment":
            why = "is the outcome itself" if name in own else "is the treatment, which is added for you"
            raise InputError(f"censoring= takes covariates only, and {name!r} {why}. Take it out.")
    return matrix


def _check_roles(
    treatment: str, roles: dict[Hashable, str], formula: Formula, response: Expression, terms: dict[str, Expression]
) -> None:
    named = {code for code, term in terms.items() if "treatment" in map(roles.get, term.columns)}
    if named:
        rest = " + ".join(":".join(term) for term in formula.terms if term and not named & set(term))
        left = formula.response[0][0]
        raise InputError(
            f"The treatment {treatment!r} is added to the outcome model for you, so its formula takes covariates "
            f'only. Write "{left} ~ {rest or 1}", or "{left}" for the default model.'
        )
    roles = roles | dict.fromkeys(columns_of(terms.values()), "covariate")
    found = {roles.get(name) for name in response.columns}
    if found <= {"covariate", "treatment"}:
        raise InputError(
            f"The outcome {response.label!r} is also {'a covariate' if 'covariate' in found else 'the treatment'}, "
            f'which would erase or invent its effect. Take it out of that formula: "~ . - {response.code}".'
        )


def _check_observed(name: str, covariates: Matrix, observed: BoolArray) -> None:
    """Refuse a level that has over 1% of the rows and no outcome in any: no model can fill those in."""
    seen = take_rows(covariates.values, observed)
    low = seen.min(axis=0)
    for j in np.flatnonzero(low == seen.max(axis=0)):
        column = covariates.columns[j]
        if (blind := covariates.values[:, j] != low[j]).mean() > 0.01:
            level = column.complement if column.complement and low[j] else column.name
            raise InputError(
                f"The outcome {name!r} is missing in all {counted(blind.sum())} that {level!r} sets apart, so their "
                "mean cannot be estimated. Drop those rows before the design, and report the effect for the rest."
            )


def _written_covariates(
    sample: Sample, formula: Formula, expressions: dict[str, Expression], notes: list[str]
) -> Matrix | None:
    if not expressions:
        return None
    coder = coder_for(sample, expressions)
    terms = [(), *filter(None, formula.terms)]
    covariates = coder.covariates(terms, coder.model(terms))
    notes += coder.notes
    return covariates
