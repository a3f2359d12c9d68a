"""The outcome, with its options and any terms written for it."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import aligned, as_binary, as_numbers, categorize, check_not_negative, clean, find, take
from gpsvar.data.errors import InputError, NoColumnError, check_flag, check_option, counted, listed, warn
from gpsvar.data.follow_up import FollowUp, read_follow_up, surv_arguments
from gpsvar.data.formula.expression import Expression, columns_of, expressions_of, response_of, response_values
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.formula.parsing import Formula, parse, quote
from gpsvar.data.later_columns import coder_for, complete_column, later_filling_notes, not_covariates, read_terms
from gpsvar.data.learner import Learner, check_learner_fits, is_classifier, read_learner
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, take_rows
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family
from gpsvar.numerics.imbalance import more_than_two_values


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
    # If `values` are pseudo-outcomes: adds their own fit to some estimates' errors, given the derivatives in them.
    carried: Callable[..., Any] | None = None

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


class OutcomeOptions(NamedTuple):
    """As the caller gave them."""

    cause: int | None
    censoring: str | None
    learner: Any
    folds: int
    seed: int
    small_sample: bool
    family: Any = None
    person_time: Hashable | None = None
    trials: Hashable | None = None
    horizon: float | None = None
    over_time: bool = False

    def read(self, sample: Sample, outcome: str) -> Outcome:
        """The outcome on the sample's rows."""
        options = self._asdict()
        del options["folds"], options["seed"]
        if self.learner is not None:
            options["learner"] = read_learner(sample, self.learner, folds=self.folds, seed=self.seed)
        try:
            values = read_outcome(sample, outcome, **options)
        except NoColumnError as error:
            raise InputError(
                f"{error} The data were copied when the treatment model was built, so a column added since then is "
                "not among them. Add it first, and build the model again."
            ) from None
        if self.family is None:
            check_no_codes(values)
        return values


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
_SERVES = {
    **dict.fromkeys(["gamma", "tweedie", "inversegaussian", "invgauss", "lognormal", "lognorm"], _AMOUNT),
    **dict.fromkeys(["negativebinomial", "negbinomial", "negbin", "nbinom", "nb", "quasipoisson"], _COUNT),
    **dict.fromkeys(["zeroinflatedpoisson", "zip", "zinb"], _COUNT),
    **dict.fromkeys(["beta", "betabinomial", "quasibinomial", "fractional"], _SHARE),
    **dict.fromkeys(["cox", "coxph", "phreg", "survival", "weibull"], _TIME),
    **dict.fromkeys(["quasi", "quasigaussian"], f'Use "gaussian", or "poisson" for a log link. {_WHY}'),
}


def read_family(family: Any) -> Family | None:
    """From a name, or from a statsmodels family or its class."""
    if family is None:
        return None
    name = family if isinstance(family, str) else (family if isinstance(family, type) else type(family)).__name__
    if advice := _SERVES.get(re.sub("[^a-z]", "", name.lower())):
        raise InputError(f"There is no {name} family, and none is needed. {advice}")
    name = name if isinstance(family, str) else name.lower()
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


# 7, 8 and 9 stand for refused, not known and not asked. A wider field repeats the digit, or pads it with nines.
CODES = sorted({int(lead * width + last) for last in "789" for lead in (last, "9") for width in range(5)})
HIGHEST = 10  # of a short scale
APART = 3  # the least distance from a scale's end to its furthest code
ABRUPT = 25  # rows at a scale's end and beyond it, or a third of all. A count thins out before a gap, and has fewer


def check_not_two_codes(name: str, values: FloatArray) -> None:
    """Refuse two whole numbers such as 1 and 2: their mean is no risk, and nothing says which is the event."""
    low, high = values.min(), values.max()
    if low != high and low and high and not (low % 1 or high % 1) and not more_than_two_values(values):
        raise InputError(
            f"The outcome {name!r} has only the values {low:g} and {high:g}, which may be codes. Say which is the "
            f'event, as in I({quote(name)} == {low:g}) or I({quote(name)} == {high:g}), or pass family="gaussian" '
            "for their mean."
        )


def check_no_codes(outcome: Outcome) -> None:
    """Refuse to take the mean of an outcome that is a short scale with such codes."""
    values = outcome.values[outcome.observed]
    if outcome.family is not GAUSSIAN or not np.isin([-values.min(), values.max()], CODES).any():
        return
    levels, counts = np.unique(values, return_counts=True)
    if (codes := codes_among(levels, counts)).size:
        raise InputError(
            f"The outcome {outcome.name!r} has the values {listed(levels, 20)}, of which {listed(codes)} (in "
            f"{counted(np.isin(values, codes).sum())}) may stand for a missing answer. If so, make that a gap before "
            f"building the model, with .replace({codes.astype(int).tolist()}, np.nan). If all the values are real, "
            'pass family="gaussian", or for a count family="poisson".'
        )


def codes_among(levels: FloatArray, counts: IntArray) -> FloatArray:
    """Of some ascending values, those beside a scale 0, 1, … or 1, 2, …, if all are codes, of either sign."""
    first, none = np.searchsorted(levels, 0), levels[:0]
    if first == len(levels) or levels[first] not in (0, 1):
        return none
    on_scale = (levels >= 0) & (levels - levels[first] == np.arange(len(levels)) - first)
    end, codes = levels[on_scale][-1], levels[~on_scale]
    if on_scale.sum() < 2 or end > HIGHEST or not codes.size or not np.isin(np.abs(codes), CODES).all():
        return none
    if codes[0] < 0 or codes[-1] > HIGHEST:
        return codes
    abrupt = counts[levels >= end].sum() >= min(ABRUPT, counts.sum() / 3)
    return codes if abrupt and codes[-1] >= end + APART else none
