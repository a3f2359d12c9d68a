"""The outcome, with its family, its person-time and any terms written for it."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import (
    aligned,
    as_binary,
    as_numbers,
    categorize,
    check_not_negative,
    clean,
    find,
    take,
)
from gpsvar.data.errors import InputError, check_flag, check_option, counted, listed, warn
from gpsvar.data.expression import Expression
from gpsvar.data.formula import Formula, parse, quote
from gpsvar.data.intake import columns_of, expressions_of
from gpsvar.data.later_columns import coder_for, complete_column, not_covariates
from gpsvar.data.learner import check_learner_fits, is_classifier
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import Learner, Outcome, Sample
from gpsvar.data.response import response_of, response_values
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family

_FAMILIES = {family.name: family for family in (GAUSSIAN, LOGIT, POISSON)}
_LINKS = {"gaussian": "Identity", "binomial": "Logit", "poisson": "Log"}


def read_outcome(
    sample: Sample,
    outcome: Any,
    *,
    family: Any = None,
    person_time: Hashable | None = None,
    learner: Learner | None = None,
    small_sample: bool = True,
) -> Outcome:
    """The outcome on the sample's rows, from ``"y"``, ``"y ~ terms"`` or ``"y ~ 1"``."""
    check_flag("small_sample", small_sample)
    frame, roles = sample.frame, sample.roles
    if not isinstance(outcome, str):  # the values themselves, as a model built from arrays needs
        column = aligned(frame, outcome, "outcome")
        frame, roles, outcome = column.to_frame(str(column.name)), {}, str(column.name)
    as_written = "~" in outcome and outcome not in frame.columns
    text = outcome if as_written else f"{quote(outcome) if outcome in frame.columns else outcome} ~ 1"
    formula = parse(text, frame.columns, [*not_covariates(sample), person_time if np.isscalar(person_time) else None])
    response = response_of(formula, frame, "outcome")
    expressions = expressions_of([formula], frame)
    _check_roles(sample.name, roles, formula, response, expressions)

    columns = {name: clean(find(frame, name)) for name in response.columns}
    observed = ~np.any([pd.isna(values) for values in columns.values()], axis=0)[sample.rows]
    if not observed.any():
        raise InputError(f"The outcome {response.label!r} is missing in all {counted(len(sample))}. Check the column.")
    notes = []
    if not observed.all():
        count = counted(np.sum(~observed))
        filled = "which stay in the target population" if expressions or not as_written else "so only the others count"
        notes.append(warn(f"The outcome {response.label!r} is missing in {count}, {filled}."))
    raw = response_values(response, {name: take(v, sample.rows[observed]) for name, v in columns.items()})
    values = np.zeros(len(sample))
    values[observed], chosen = _values_and_family(response.label, raw, family, has_time=person_time is not None)

    time, time_name = np.ones(len(sample)), None
    if person_time is not None:
        name, column = complete_column(sample, person_time, "person_time")
        time, time_name = as_numbers(name, column, "person-time"), str(name)
        check_not_negative(name, time, "Person-time")
        if not time.any():
            raise InputError(f"The person-time {name!r} is zero in every row. Check the column.")
        if not time.all():
            notes.append(warn(f"Left out {counted(np.sum(time == 0))} with a person-time ({name!r}) of zero."))
        values = np.divide(values, time, out=np.zeros(len(sample)), where=time > 0)

    covariates = _written_covariates(sample, formula, expressions, notes) if as_written else sample.covariates
    if covariates is not None and not observed.all():
        _check_observed(response.label, covariates, observed)
    if learner is not None and covariates is None:
        raise InputError(f'"{outcome}" has no outcome model for learner= to fit. Write "{response.code}" instead.')
    if learner is not None and covariates is not None:
        check_learner_fits(learner, len(covariates.columns), sample.weights * time)
        if is_classifier(learner.estimator) and (chosen is not LOGIT or as_binary(values) is None):
            raise InputError(
                f"A classifier needs a binary outcome, and {response.label!r} is {chosen.name}. Pass a regressor."
            )
    return Outcome(
        response.label,
        values,
        observed,
        time,
        chosen,
        covariates,
        as_written,
        learner,
        tuple(notes),
        time_name,
        small_sample,
    )


def _check_roles(
    treatment: str, roles: dict[Hashable, str], formula: Formula, response: Expression, terms: dict[str, Expression]
) -> None:
    named = {code for code, term in terms.items() if "treatment" in map(roles.get, term.columns)}
    if named:
        rest = " + ".join(":".join(term) for term in formula.terms if term and not named & set(term))
        raise InputError(
            f"The treatment {treatment!r} is added to the outcome model for you, so its formula takes covariates "
            f'only. Write "{response.code} ~ {rest or 1}", or "{response.code}" for the default model.'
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
    for column, values in zip(covariates.columns, covariates.values.T, strict=True):
        seen = values[observed]
        if np.ptp(seen) == 0 and (blind := values != seen[0]).mean() > 0.01:
            level = column.complement if column.complement and seen[0] else column.name
            raise InputError(
                f"The outcome {name!r} is missing in all {counted(blind.sum())} that {level!r} sets apart, so their "
                "mean cannot be estimated. Drop those rows before the design, and report the effect for the rest."
            )


def _values_and_family(name: str, raw: Any, family: Any, *, has_time: bool) -> tuple[FloatArray, Family]:
    binary = as_binary(raw)
    if binary is None and isinstance(raw, pd.Categorical) and len(levels := categorize(raw).categories) == 2:
        raise InputError(
            f"The outcome {name!r} holds text or categories: {listed(levels)}. Say which is the event, "
            f"for example I({quote(name)} == {levels.tolist()[1]!r})."
        )
    values = as_numbers(name, raw, "outcome") if binary is None else binary
    if family is None:
        family = "poisson" if has_time else "gaussian" if binary is None else "binomial"
    elif not isinstance(family, str):
        model = family() if isinstance(family, type) else family
        family, link = type(model).__name__.lower(), type(getattr(model, "link", None)).__name__
        if link != _LINKS.get(family, link):
            raise InputError(f"The {family} family takes its usual link, {_LINKS[family]}, not {link}. Leave it out.")
    check_option("family", family, _FAMILIES)
    if has_time and family != "poisson":
        raise InputError(f'person_time= goes with family="poisson", not {family!r}. Leave out one or the other.')
    if family == "poisson":
        check_not_negative(name, values, "Counts")
    if family == "binomial" and (outside := values[(values < 0) | (values > 1)]).size:
        raise InputError(
            f"A binomial outcome lies from 0 to 1, but {name!r} has {listed(np.unique(outside))}. "
            "Recode it, or choose another family."
        )
    if np.ptp(values) == 0 and not (has_time and values[0]):
        raise InputError(f"The outcome {name!r} is {values[0]:g} in every row, so there is no effect to estimate.")
    return values, _FAMILIES[family]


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
