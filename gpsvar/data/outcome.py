"""An outcome on a sample's rows: its record, its options, and how it is read and checked.

It is written "y" for the default outcome model, "y ~ terms" for a model of those terms, or "y ~ 1" for none. In place
of y may stand ``Surv(time, event)``, which `follow_up` reads.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import aligned, as_binary, as_numbers, categorize, check_not_negative, clean, find, take
from gpsvar.data.errors import InputError, check_flag, check_option, counted, listed, warn
from gpsvar.data.follow_up import FollowUp, read_follow_up, surv_arguments
from gpsvar.data.formula.expression import Expression, columns_of, expressions_of, response_of, response_values
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.formula.parsing import Formula, parse, quote
from gpsvar.data.gaps import complete_rows
from gpsvar.data.later_columns import (
    coder_for,
    columns_as_copied,
    complete_column,
    later_filling_notes,
    not_covariates,
    read_terms,
)
from gpsvar.data.learner import Learner, check_learner_fits, is_classifier, read_learner
from gpsvar.data.sample import Sample
from gpsvar.data.settings import DEFAULT, TEXTBOOK, EstimatorSettings
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, RowBlocks, take_rows
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family
from gpsvar.numerics.moments import more_than_two_values


@dataclass(frozen=True, eq=False)
class Outcome:
    """An outcome on a sample's rows, and how it is to be modelled."""

    name: str
    values: FloatArray  # events divided by person-time or trials, if there are any; 0 where missing
    observed: BoolArray  # the other rows stay in the target population, and add no residual
    person_time: FloatArray  # or the trials, or else ones. It multiplies the weights of the fit and of the target
    family: Family
    covariates: Matrix | None = None  # None for "y ~ 1": no outcome model
    as_written: bool = True  # whether the caller gave the terms, so that none are sought
    learner: Learner | None = None
    notes: tuple[str, ...] = ()
    time_name: str | None = None  # of the person-time, if there is any
    small_sample: bool = True  # whether the errors allow for leverage, and for few events or clusters
    follow_up: FollowUp | None = None  # of a time to an event, whose `values` say who had it
    censoring: Matrix | None = None  # the terms written for censoring or a missing outcome, perhaps with no columns
    trials_name: str | None = None  # of the trials, if there are any
    stages: tuple[Stage, ...] = ()  # the fitted models from which `values` were computed, if they are pseudo-outcomes

    def weighted(self, weights: FloatArray) -> FloatArray:
        """Some rows' weights as a mean of this outcome takes them: times any person-time, and 0 where it is missing."""
        return weights * self.person_time * self.observed

    @property
    def is_rate(self) -> bool:
        return self.time_name is not None

    @property
    def amounts(self) -> dict[str, FloatArray]:
        """The columns as the user has them, by name, but for a risk: those in which a value could be wild."""
        if self.time_name is not None:
            return {self.name: self.values * self.person_time, self.time_name: self.person_time}
        return {} if self.family is LOGIT else {self.name: self.values}

    @property
    def searched(self) -> bool:
        """Whether the outcome model is the default one or a learner's, and so not a textbook's."""
        return self.covariates is not None and (not self.as_written or self.learner is not None)

    @property
    def settings(self) -> EstimatorSettings:
        return DEFAULT if self.searched else TEXTBOOK

    @cached_property
    def event_size(self) -> float:
        """Pearson's dispersion about the mean: near 1 for rare events, and in an amount's own unit."""
        time = self.person_time * self.observed
        mean = time @ self.values / time.sum()
        spread = np.sum((time * (self.values - mean)) ** 2) / time.sum()
        return float(spread / self.family.variance(mean)) if spread > 0 else 1.0

    def take(self, keep: BoolArray) -> Self:
        if keep.all():
            return self
        return replace(
            self,
            values=self.values[keep],
            observed=self.observed[keep],
            person_time=self.person_time[keep],
            covariates=None if self.covariates is None else self.covariates.take(keep),
            follow_up=None if self.follow_up is None else self.follow_up.take(keep),
            censoring=None if self.censoring is None else self.censoring.take(keep),
        )


class Stage(Protocol):
    """A fitted model from which pseudo-outcomes were computed."""

    def backward(self, by_value: RowBlocks) -> StageInfluence:
        """Carry the fit into the errors of some estimates, given their derivatives in each row's pseudo-outcome."""


class StageInfluence(NamedTuple):
    """What a stage adds to the parts of a `Linearized` that have these names."""

    influence: RowBlocks
    loadings: RowBlocks | None
    bias: FloatArray


@dataclass(frozen=True, eq=False, kw_only=True)
class OutcomeOptions:
    """The options that every question about an outcome takes, as the caller gave them."""

    family: Any = None
    person_time: Hashable | None = None
    trials: Hashable | None = None
    horizon: float | None = None
    cause: int | None = None
    censoring: str | None = None
    learner: Any = None
    folds: int
    seed: int
    small_sample: bool
    over_time: bool = False  # a time to an event with no horizon

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From all of a question's arguments, by name."""
        return cls(**{option.name: arguments[option.name] for option in fields(cls) if option.name in arguments})

    def read(self, sample: Sample, outcome: str) -> Outcome:
        """The outcome on the sample's rows."""
        learner = None
        if self.learner is not None:
            learner = read_learner(sample, self.learner, folds=self.folds, seed=self.seed)
        with columns_as_copied():
            read = read_outcome(
                sample,
                outcome,
                family=self.family,
                person_time=self.person_time,
                trials=self.trials,
                horizon=self.horizon,
                cause=self.cause,
                censoring=self.censoring,
                learner=learner,
                small_sample=self.small_sample,
                over_time=self.over_time,
            )
        if self.family is None:
            _check_no_codes(read)
        return read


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
    family = read_family(family)
    frame, roles = sample.frame, sample.roles
    if not isinstance(outcome, str):  # the values themselves, as a model built from arrays needs
        column = aligned(frame, outcome, "outcome")
        outcome = str(column.name)
        frame, roles = column.to_frame(outcome), {}

    # The formula.
    is_column = outcome in frame.columns
    as_written = "~" in outcome and not is_column
    text = outcome if as_written else f"{quote(outcome) if is_column else outcome} ~ 1"
    denominators = [name for name in (person_time, trials) if np.isscalar(name)]
    formula = parse(text, frame.columns, [*not_covariates(sample), *denominators])
    surv = surv_arguments(formula, frame)
    responses = surv or (response_of(formula, frame, "outcome"),)
    expressions = expressions_of([formula], frame)
    _check_not_treatment(sample.name, roles, formula, expressions)
    for response in responses:
        _check_not_covariate(response, roles, expressions)

    # Its left side.
    if surv:
        _check_unused(
            "a Surv outcome, whose result is a risk",
            person_time=person_time,
            trials=trials,
            family=None if family is LOGIT else family,
        )
        read = _time_to_event(sample, *surv, cause=cause, horizon=horizon, over_time=over_time)
    elif over_time:
        raise InputError(f'survival takes a time to an event, written "Surv(time, event)", not {outcome!r}.')
    else:
        _check_unused("an outcome that is not Surv(time, event)", horizon=horizon, cause=cause)
        modelled = bool(expressions) or not as_written or censoring is not None
        read = _measured(
            sample, frame, responses[0], family=family, person_time=person_time, trials=trials, modelled=modelled
        )

    # The terms of its model, and of the model of its being seen.
    covariates, coding_notes = written_terms(sample, formula, expressions) if as_written else (sample.covariates, [])
    censoring_terms = None if censoring is None else read_censoring(sample, censoring, responses)
    matrices = [matrix for matrix in (covariates, censoring_terms) if matrix is not None]
    if not read.observed.all():
        for matrix in matrices:
            _check_observed(read.name, matrix, read.observed)
    if learner is not None:
        check_learner(learner, sample, read, covariates, formula)

    return replace(
        read,
        covariates=covariates,
        as_written=as_written,
        learner=learner,
        notes=(*read.notes, *coding_notes, *later_filling_notes(sample, matrices)),
        small_sample=small_sample and sample.survey_strata is None,  # a survey has the errors of R's survey
        censoring=censoring_terms,
    )


def _check_not_treatment(
    treatment: str, roles: dict[Hashable, str], formula: Formula, expressions: dict[str, Expression]
) -> None:
    """Refuse terms that use the treatment."""
    named = {code for code, factor in expressions.items() if "treatment" in map(roles.get, factor.columns)}
    if named:
        rest = " + ".join(":".join(term) for term in formula.terms if term and not named & set(term))
        left = formula.response[0][0]
        raise InputError(
            f"The treatment {treatment!r} is added to the outcome model for you, so its formula takes covariates "
            f'only. Write "{left} ~ {rest or 1}", or "{left}" for the default model.'
        )


def _check_not_covariate(response: Expression, roles: dict[Hashable, str], expressions: dict[str, Expression]) -> None:
    """Refuse an outcome that is computed from the treatment and the covariates of either model alone."""
    roles = roles | dict.fromkeys(columns_of(expressions.values()), "covariate")
    found = {roles.get(name) for name in response.columns}
    if found <= {"covariate", "treatment"}:
        raise InputError(
            f"The outcome {response.label!r} is also {'a covariate' if 'covariate' in found else 'the treatment'}, "
            f'which would erase or invent its effect. Take it out of that formula: "~ . - {response.code}".'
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
    return Outcome(
        name,
        values=follow_up.event * ones,
        observed=ones > 0,
        person_time=ones,
        family=LOGIT,
        notes=tuple(notes),
        follow_up=follow_up,
    )


def _measured(
    sample: Sample,
    frame: pd.DataFrame,
    response: Expression,
    *,
    family: Family | None,
    person_time: Hashable | None,
    trials: Hashable | None,
    modelled: bool,
) -> Outcome:
    """One number for each row: an amount, an event, or a count with its person-time or its trials.

    If it is `modelled`, the model speaks for the rows in which it is missing.
    """
    name = response.label
    columns = {column: clean(find(frame, column)) for column in response.columns}
    observed = complete_rows(columns.values(), len(frame))[sample.rows]
    if not observed.any():
        raise InputError(f"The outcome {name!r} is missing in all {counted(len(sample))}. Check the column.")
    notes = []
    if not observed.all():
        fate = "and all rows stay in the target population" if modelled else "so only the others count"
        notes.append(warn(f"The outcome {name!r} is missing in {counted(np.sum(~observed))}, {fate}."))

    table = {column: take(cleaned, sample.rows[observed]) for column, cleaned in columns.items()}
    numbers, default_family = _as_numbers(name, response_values(response, table))
    values = np.zeros(len(sample))
    values[observed] = numbers

    family = _implied_family(family, person_time, trials)
    if family is None and response.bare:
        _check_not_two_codes(name, numbers)
    family = family or default_family
    if family is POISSON or trials is not None:
        check_not_negative(name, values, "Counts")

    outcome = Outcome(name, values, observed, np.ones(len(sample)), family, notes=tuple(notes))
    if trials is not None:
        outcome = _out_of_trials(sample, outcome, trials)
    _check_values(outcome, may_be_constant=person_time is not None)
    return outcome if person_time is None else _per_person_time(sample, outcome, person_time)


def _as_numbers(name: str, raw: Any) -> tuple[FloatArray, Family]:
    """The values, and the family that they have by default."""
    binary = as_binary(raw)
    if binary is not None:
        return binary, LOGIT
    levels = categorize(raw).categories if isinstance(raw, pd.Categorical) else pd.Index([])
    if len(levels) == 2:
        raise InputError(
            f"The outcome {name!r} holds text or categories: {listed(levels)}. Say which is the event, "
            f"for example I({quote(name)} == {levels.tolist()[1]!r})."
        )
    return as_numbers(name, raw, "outcome"), GAUSSIAN


def _implied_family(family: Family | None, person_time: Hashable | None, trials: Hashable | None) -> Family | None:
    """The family that was asked for, by its name or by person-time or trials."""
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
    """Refuse values that the family cannot have, or that do not vary."""
    name = outcome.name
    values = outcome.values[outcome.observed]
    if outcome.family is LOGIT and (values.min() < 0 or values.max() > 1):
        outside = values[(values < 0) | (values > 1)]
        raise InputError(
            f"A binomial outcome lies from 0 to 1, but {name!r} has {listed(np.unique(outside))}. "
            "Recode it, pass trials= if it counts events out of a number, or choose another family."
        )
    if np.ptp(values) == 0 and not (may_be_constant and values[0]):
        share = "" if outcome.trials_name is None else f" of {outcome.trials_name!r}"
        raise InputError(
            f"The outcome {name!r} is {values[0]:g}{share} in every row, so there is no effect to estimate."
        )


def _per_person_time(sample: Sample, counts: Outcome, person_time: Hashable) -> Outcome:
    """Counts as rates."""
    name, column = complete_column(sample, person_time, "person_time")
    time = as_numbers(name, column, "person-time")
    check_not_negative(name, time, "Person-time")
    if not time.any():
        raise InputError(f"The person-time {name!r} is zero in every row. Check the column.")

    notes = counts.notes
    if not time.all():
        notes += (warn(f"Left out {counted(np.sum(time == 0))} with a person-time ({name!r}) of zero."),)
    rates = np.divide(counts.values, time, out=np.zeros(len(sample)), where=time > 0)
    return replace(counts, values=rates, person_time=time, time_name=str(name), notes=notes)


def _out_of_trials(sample: Sample, counts: Outcome, trials: Hashable) -> Outcome:
    """Counts as proportions."""
    name, column = complete_column(sample, trials, "trials")
    size = as_numbers(name, column, "number of trials")
    events = counts.values
    if sample.roles.get(name) == "treatment":
        raise InputError(f"trials= cannot be the treatment, {name!r}. Name a column that the treatment leaves alone.")

    empty = size <= 0
    if empty.any():
        raise InputError(
            f"Every row needs some trials, but {name!r} is zero or less in {counted(empty.sum())}: "
            f"{listed(sample.index[empty], 3)}. Drop those rows before fitting the treatment model."
        )
    over = np.flatnonzero(events > size)
    if over.size:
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


def written_terms(
    sample: Sample, formula: Formula, expressions: dict[str, Expression], carried: Collection[Hashable] = ()
) -> tuple[Matrix | None, list[str]]:
    """The covariates on the right side, if there are any, and notes on those that are redundant."""
    if not expressions:
        return None, []
    coder = coder_for(sample, expressions, carried=carried)
    terms = [(), *(term for term in formula.terms if term)]  # the intercept stays, even if it was subtracted
    covariates = coder.covariates(terms, coder.model(terms))
    return covariates, coder.notes


def read_censoring(sample: Sample, terms: str | Sequence[str], responses: Sequence[Expression]) -> Matrix:
    """The terms of the model of being seen, which may use neither the `responses` nor the treatment."""
    if isinstance(terms, str) and terms.replace("~", "").strip() == "1":
        return sample.covariates.without_columns()
    own = [name for response in responses for name in response.columns]
    matrix = read_terms(sample, terms, "censoring", own)
    for name in {name for column in matrix.columns for name in column.current}:
        if name in own or sample.roles.get(name) == "treatment":
            why = "is the outcome itself" if name in own else "is the treatment, which is added for you"
            raise InputError(f"censoring= takes covariates only, and {name!r} {why}. Take it out.")
    return matrix


def _check_observed(name: str, covariates: Matrix, observed: BoolArray) -> None:
    """Refuse a level that has over 1% of the rows and no outcome in any: no model can fill those in."""
    seen = take_rows(covariates.values, observed)
    lowest = seen.min(axis=0)
    for j in np.flatnonzero(lowest == seen.max(axis=0)):
        column = covariates.columns[j]
        apart = covariates.values[:, j] != lowest[j]
        if apart.mean() > 0.01:
            level = column.complement if column.complement and lowest[j] else column.name
            raise InputError(
                f"The outcome {name!r} is missing in all {counted(apart.sum())} that {level!r} sets apart, so their "
                "mean cannot be estimated. Drop those rows before the design, and report the effect for the rest."
            )


def check_learner(
    learner: Learner, sample: Sample, outcome: Outcome, covariates: Matrix | None, formula: Formula
) -> None:
    """Refuse a learner that cannot fit this outcome."""
    if covariates is None:
        code = formula.response[0][0]
        raise InputError(f'"{code} ~ 1" has no outcome model for learner= to fit. Write "{code}" instead.')
    check_learner_fits(learner, sample.weights * outcome.person_time)
    if is_classifier(learner.estimator) and (outcome.family is not LOGIT or as_binary(outcome.values) is None):
        raise InputError(
            f"A classifier needs a binary outcome, and {outcome.name!r} is {outcome.family.name}. Pass a regressor."
        )


_FAMILIES = {family.name: family for family in (GAUSSIAN, LOGIT, POISSON)}
_LINKS = {"gaussian": "Identity", "binomial": "Logit", "poisson": "Log"}

_WHY = "That is valid because only the mean is modelled, and the errors are robust to any other variance or shape."
_AMOUNT = (
    'Leave family= out, as the default allows for a long tail; or for a log link use family="poisson", which takes '
    f'any amount from zero up. Both give scale="ratio". {_WHY}'
)
_COUNT = f'Use family="poisson", with person_time= for a rate. It allows for overdispersion and many zeros. {_WHY}'
_SHARE = f'Use family="binomial" for a proportion, or trials= for events out of a known number. {_WHY}'
_TIME = (
    'Write the outcome as "Surv(time, event)" and pass horizon= for the risk by that time, which is valid whether '
    "or not hazards are proportional. For arms, design.survival(...).hazard_ratio() gives Cox's."
)
_ADVICE = {
    **dict.fromkeys(["gamma", "tweedie", "inversegaussian", "invgauss", "lognormal", "lognorm"], _AMOUNT),
    **dict.fromkeys(["negativebinomial", "negbinomial", "negbin", "nbinom", "nb", "quasipoisson"], _COUNT),
    **dict.fromkeys(["zeroinflatedpoisson", "zip", "zinb"], _COUNT),
    **dict.fromkeys(["beta", "betabinomial", "quasibinomial", "fractional"], _SHARE),
    **dict.fromkeys(["cox", "coxph", "phreg", "survival", "weibull"], _TIME),
    **dict.fromkeys(["quasi", "quasigaussian"], f'Use "gaussian", or "poisson" for a log link. {_WHY}'),
}


def read_family(family: Any) -> Family | None:
    """From a name, or from a statsmodels family or its class. One that gpsvar does not have is met with advice."""
    if family is None:
        return None
    if isinstance(family, str):
        written = name = family
    else:
        written = (family if isinstance(family, type) else type(family)).__name__
        name = written.lower()

    advice = _ADVICE.get(re.sub("[^a-z]", "", written.lower()))
    if advice:
        raise InputError(f"There is no {written} family, and none is needed. {advice}")
    check_option("family", name, _FAMILIES)
    if hasattr(family, "link"):
        _check_link(name, type(family.link).__name__)
    return _FAMILIES[name]


def _check_link(family: str, link: str) -> None:
    if link.lower() != _LINKS[family].lower():
        serves = "poisson" if family == "gaussian" and link.lower() == "log" else family
        raise InputError(
            f'The {family} family takes its usual link, {_LINKS[family]}, not {link}. Use family="{serves}". That is '
            "valid because the link only shapes the outcome model: the results are means, and scale= says whether "
            "they are compared by a difference or a ratio."
        )


# Codes for no answer, and the scales that they stand beside (test_codes_beside_a_short_scale).
# 7, 8 and 9 stand for refused, not known and not asked. A wider field repeats the digit, or pads it with nines.
CODES = sorted({int(lead * width + last) for last in "789" for lead in (last, "9") for width in range(5)})
SCALE_END = 10  # of a short scale
CODE_DISTANCE = 3  # the least distance from a scale's end to its furthest code
ABRUPT_ROWS = (
    25  # rows at a scale's end and beyond it, or a third of all. A count thins out before a gap, and has fewer
)


def _check_not_two_codes(name: str, values: FloatArray) -> None:
    """Refuse two whole numbers such as 1 and 2: their mean is no risk, and nothing says which is the event."""
    low, high = values.min(), values.max()
    are_whole = low % 1 == 0 and high % 1 == 0
    if low != high and 0 not in (low, high) and are_whole and not more_than_two_values(values):
        raise InputError(
            f"The outcome {name!r} has only the values {low:g} and {high:g}, which may be codes. Say which is the "
            f'event, as in I({quote(name)} == {low:g}) or I({quote(name)} == {high:g}), or pass family="gaussian" '
            "for their mean."
        )


def _check_no_codes(outcome: Outcome) -> None:
    """Refuse to take the mean of a short scale with codes, such as 1, 2 and 9 for "no answer"."""
    values = outcome.values[outcome.observed]
    if outcome.family is not GAUSSIAN or not np.isin([-values.min(), values.max()], CODES).any():
        return
    levels, counts = np.unique(values, return_counts=True)
    codes = codes_among(levels, counts)
    if codes.size:
        raise InputError(
            f"The outcome {outcome.name!r} has the values {listed(levels, 20)}, of which {listed(codes)} (in "
            f"{counted(np.isin(values, codes).sum())}) may stand for a missing answer. If so, make that a gap before "
            f"building the model, with .replace({codes.astype(int).tolist()}, np.nan). If all the values are real, "
            'pass family="gaussian", or for a count family="poisson".'
        )


def codes_among(levels: FloatArray, counts: IntArray) -> FloatArray:
    """Of some ascending values, those beside a scale 0, 1, … or 1, 2, …, if all are codes, of either sign."""
    none = levels[:0]
    first = np.searchsorted(levels, 0)
    if first == len(levels) or levels[first] not in (0, 1):
        return none

    on_scale = (levels >= 0) & (levels - levels[first] == np.arange(len(levels)) - first)
    end = levels[on_scale][-1]
    is_short_scale = on_scale.sum() >= 2 and end <= SCALE_END
    codes = levels[~on_scale]
    if not (is_short_scale and codes.size and np.isin(np.abs(codes), CODES).all()):
        return none
    if codes[0] < 0 or codes[-1] > SCALE_END:
        return codes

    # A 7, 8 or 9 may be the tail of a count.
    ends_abruptly = counts[levels >= end].sum() >= min(ABRUPT_ROWS, counts.sum() / 3)
    return codes if ends_abruptly and codes[-1] >= end + CODE_DISTANCE else none
