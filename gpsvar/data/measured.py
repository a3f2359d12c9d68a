"""An outcome of one number for each row: an amount, an event, or a count with its person-time or its trials."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.codes import check_not_two_codes
from gpsvar.data.columns import as_binary, as_numbers, categorize, check_not_negative, clean, find, take
from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.data.expression import Expression
from gpsvar.data.formula import quote
from gpsvar.data.later_columns import complete_column
from gpsvar.data.records import Outcome, Sample
from gpsvar.data.response import response_values
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family


def read_measured(
    sample: Sample,
    frame: pd.DataFrame,
    response: Expression,
    *,
    family: Family | None,
    person_time: Hashable | None,
    trials: Hashable | None,
    filled: bool,
) -> Outcome:
    """The response's values in `frame`. Gaps are `filled` if there will be an outcome model."""
    name, columns = response.label, {name: clean(find(frame, name)) for name in response.columns}
    observed = ~np.any([pd.isna(values) for values in columns.values()], axis=0)[sample.rows]
    if not observed.any():
        raise InputError(f"The outcome {name!r} is missing in all {counted(len(sample))}. Check the column.")
    notes = []
    if not observed.all():
        fate = "and all rows stay in the target population" if filled else "so only the others count"
        notes.append(warn(f"The outcome {name!r} is missing in {counted(np.sum(~observed))}, {fate}."))
    raw = response_values(response, {column: take(v, sample.rows[observed]) for column, v in columns.items()})
    values = np.zeros(len(sample))
    values[observed], usual = _numbers(name, raw)

    family = _implied(family, person_time, trials)
    if family is None and response.bare:
        check_not_two_codes(name, values[observed])
    family = family or usual
    if family is POISSON or trials is not None:
        check_not_negative(name, values, "Counts")
    outcome = Outcome(name, values, observed, np.ones(len(sample)), family, notes=tuple(notes))
    if trials is not None:
        outcome = _out_of(sample, outcome, trials)
    _check_values(outcome, may_be_constant=person_time is not None)
    return outcome if person_time is None else _per_time(sample, outcome, person_time)


def _numbers(name: str, raw: Any) -> tuple[FloatArray, Family]:
    """The values, and the family that they have by default."""
    if (binary := as_binary(raw)) is not None:
        return binary, LOGIT
    if isinstance(raw, pd.Categorical) and len(levels := categorize(raw).categories) == 2:
        raise InputError(
            f"The outcome {name!r} holds text or categories: {listed(levels)}. Say which is the event, "
            f"for example I({quote(name)} == {levels.tolist()[1]!r})."
        )
    return as_numbers(name, raw, "outcome"), GAUSSIAN


def _implied(family: Family | None, person_time: Hashable | None, trials: Hashable | None) -> Family | None:
    if person_time is None and trials is None:
        return family
    if person_time is not None and trials is not None:
        raise InputError("trials= gives a risk and person_time= a rate, so they do not go together. Leave one out.")
    option, implied = ("person_time", POISSON) if trials is None else ("trials", LOGIT)
    if family is not None and family is not implied:
        raise InputError(
            f'{option}= goes with family="{implied.name}", not {family.name!r}. Leave out one or the other.'
        )
    return implied


def _check_values(outcome: Outcome, *, may_be_constant: bool) -> None:
    name, values = outcome.name, outcome.values[outcome.observed]
    if outcome.family is LOGIT and (outside := values[(values < 0) | (values > 1)]).size:
        raise InputError(
            f"A binomial outcome lies from 0 to 1, but {name!r} has {listed(np.unique(outside))}. "
            "Recode it, pass trials= if it counts events out of a number, or choose another family."
        )
    if np.ptp(values) == 0 and not (may_be_constant and values[0]):
        share = "" if outcome.trials_name is None else f" of {outcome.trials_name!r}"
        raise InputError(
            f"The outcome {name!r} is {values[0]:g}{share} in every row, so there is no effect to estimate."
        )


def _per_time(sample: Sample, counts: Outcome, person_time: Hashable) -> Outcome:
    name, column = complete_column(sample, person_time, "person_time")
    time, notes = as_numbers(name, column, "person-time"), counts.notes
    check_not_negative(name, time, "Person-time")
    if not time.any():
        raise InputError(f"The person-time {name!r} is zero in every row. Check the column.")
    if not time.all():
        notes += (warn(f"Left out {counted(np.sum(time == 0))} with a person-time ({name!r}) of zero."),)
    rates = np.divide(counts.values, time, out=np.zeros(len(sample)), where=time > 0)
    return replace(counts, values=rates, person_time=time, time_name=str(name), notes=notes)


def _out_of(sample: Sample, counts: Outcome, trials: Hashable) -> Outcome:
    name, column = complete_column(sample, trials, "trials")
    size, events = as_numbers(name, column, "number of trials"), counts.values
    if sample.roles.get(name) == "treatment":
        raise InputError(f"trials= cannot be the treatment, {name!r}. Name a column that the treatment leaves alone.")
    if (empty := size <= 0).any():
        raise InputError(
            f"Every row needs some trials, but {name!r} is zero or less in {counted(empty.sum())}: "
            f"{listed(sample.index[empty], 3)}. Drop those rows before fitting the treatment model."
        )
    if (over := np.flatnonzero(events > size)).size:
        raise InputError(
            f"Events cannot outnumber trials, but {counts.name!r} is above {name!r} in {counted(over.size)}, such as "
            f"{events[over[0]]:g} out of {size[over[0]]:g} in row {listed(sample.index[over[:1]])}. Correct those "
            "rows, or if one person can have several events pass person_time= instead."
        )
    if events.max() <= 1 < size.max() and (events % 1).any():
        raise InputError(
            f"With trials= the outcome counts events, but {counts.name!r} holds proportions. "
            f'Write "I({quote(counts.name)} * {quote(str(name))})".'
        )
    note = (
        f"Rows count by their trials ({name!r}), but the design balances rows. So it removes confounding only if, "
        "given the covariates, a row's number of trials is unrelated to its treatment."
    )
    return replace(counts, values=events / size, person_time=size, trials_name=str(name), notes=(*counts.notes, note))
