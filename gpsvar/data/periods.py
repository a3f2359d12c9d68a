"""What is named after the treatment model of long data: strategies, an outcome, and a marginal structural model.

Within a period the covariates come first, then the treatment, and then the outcome. The layout is `panel`'s, and the
terms that run over a person's history are computed in ``formula/history.py``.
"""

import ast
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from gpsvar.data.columns import Table, categorize, clean
from gpsvar.data.errors import InputError, NoColumnError, check_flag, counted, listed, quietly, warn
from gpsvar.data.follow_up import event_name, read_events, surv_arguments
from gpsvar.data.formula.expression import Expression, expressions_of, response_of, response_values, subject
from gpsvar.data.formula.history import Histories
from gpsvar.data.formula.matrix import Column, Matrix
from gpsvar.data.formula.parsing import Formula, parse, quote, respell
from gpsvar.data.gaps import complete_rows, filled
from gpsvar.data.later_columns import (
    check_complete_histories,
    cleaned_columns,
    coder_for,
    columns_as_copied,
    later_filling_notes,
    not_covariates,
)
from gpsvar.data.learner import Learner, read_learner
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome, OutcomeOptions, check_learner, read_censoring, read_family, written_terms
from gpsvar.data.panel import Panel
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.families import LOGIT, Family
from gpsvar.numerics.partly_sparse import Block

type TermKind = Literal["intercept", "baseline", "period", "treatment", "varying"]


# Strategies.


def read_strategies(sample: Sample, strategies: Mapping[Any, Any] | None) -> dict[Any, IntArray]:
    """For each strategy, rows by arms: column k has the arm that it gives a row which would take arm k unprompted.

    The history is the observed one, which is the strategy's own for as long as a person has followed it.
    """
    if not sample.levels:
        raise InputError(f"strategies= is for arms, and {sample.name!r} is a dose. Use weight().policy() instead.")
    shape = len(sample), len(sample.levels)
    if strategies is None:
        arms = {"always": 1, "never": 0}
        if sample.several_arms:
            arms = {level: arm for arm, level in sample.levels.items()}
        return {name: np.broadcast_to(arm, shape) for name, arm in arms.items()}

    if not isinstance(strategies, Mapping) or len(strategies) < 2:
        raise InputError(
            f"strategies= takes a dict of at least two, from names to levels or rules, not {strategies!r}. "
            'Write, for example, {"always": 1, "if high": "ldl > 130"}.'
        )
    reserved = [name for name in strategies if name in ("difference", "ratio", "odds_ratio")]
    if reserved:
        raise InputError(f"A strategy cannot be named {reserved[0]!r}, which is a row of the results. Rename it.")

    coding = _ArmCoding(sample)
    read = {}
    for name, strategy in strategies.items():
        try:
            read[name] = np.broadcast_to(_arms_given(sample, coding, strategy), shape)
        except InputError as error:
            raise InputError(f"In the strategy {name!r}: {error}") from None
    return read


class _ArmCoding:
    """Between the arms' numbers and the values of the treatment."""

    def __init__(self, sample: Sample) -> None:
        assert sample.response is not None
        self._sample = sample
        values = categorize(response_values(sample.response, cleaned_columns(sample, sample.response.columns)))
        arms = np.empty(len(values.categories), dtype=np.intp)
        arms[values.codes] = sample.treatment
        self.arms: dict[Any, int] = dict(zip(values.categories.tolist(), arms.tolist(), strict=True))

    def arm_of(self, value: Any) -> int | None:
        """The arm that a value names. Of two, True is the treated, and so is 1 if the levels are text."""
        levels = list(self.arms)
        is_boolean = isinstance(value, bool | np.bool)
        if is_boolean and not isinstance(levels[0], bool):
            return None if self._sample.several_arms else int(value)
        for level, arm in self.arms.items():
            if level == value or str(level) == str(value):
                return arm
        has_two_names = not self._sample.several_arms and isinstance(levels[0], str)
        return int(value) if has_two_names and value in (0, 1) else None


def _arms_given(sample: Sample, coding: _ArmCoding, strategy: Any) -> IntArray:
    """One arm for a level. For a rule, rows by arms, or a single column if it does not ask what a row would take."""
    rule = _rule_of(sample, coding, strategy)
    if rule is None:
        return np.array(coding.arm_of(strategy))

    _check_comparisons(sample, rule)
    histories = _histories(sample)
    check_complete_histories(histories, [rule])
    if not _uses_treatment(sample, rule):
        return _rule_arms(sample, coding, rule, histories.table([rule]))[:, None]
    unprompted = (_treatment_column(sample, np.full(len(sample), arm)) for arm in range(len(sample.levels)))
    return np.column_stack([_rule_arms(sample, coding, rule, histories.table([rule], each)) for each in unprompted])


def _rule_of(sample: Sample, coding: _ArmCoding, strategy: Any) -> Expression | None:
    """None for a level."""
    if np.isscalar(strategy) and coding.arm_of(strategy) is not None:
        return None
    choices = f"A strategy is a level of {sample.name!r} ({listed(coding.arms, 20)}), or a rule in quotes"
    if not isinstance(strategy, str):
        raise InputError(f"{choices}, and {strategy!r} is neither.")
    try:
        return Expression(respell(strategy, sample.frame.columns).strip(), sample.frame, long=True)
    except NoColumnError as error:
        raise InputError(f"{error} {choices}.") from None


def check_rules_come_first(sample: Sample, strategies: Mapping[Any, Any], outcome: str) -> None:
    """Refuse a rule that reads the outcome of its own period."""
    coding = _ArmCoding(sample)
    rules = [_rule_of(sample, coding, strategy) for strategy in strategies.values()]
    _check_comes_last(sample, _Written.read(sample, outcome).response, filter(None, rules))


def _check_comparisons(sample: Sample, rule: Expression) -> None:
    """Refuse a test of the treatment, or of a factor, for a level that it lacks. It would be false in every row."""
    for node in ast.walk(ast.parse(rule.code, mode="eval")):
        match node:
            case ast.Compare(side, [ast.Eq() | ast.NotEq()], [ast.Constant(level)]):
                name = _column_behind(side)
            case _:
                continue
        if name not in rule.sources:
            continue
        values = clean(sample.frame[name])
        if name != sample.name and not isinstance(values, pd.Categorical):
            continue
        levels = categorize(values).categories.tolist()
        if level not in levels:
            raise InputError(
                f"The rule has {ast.unparse(node)}, but {name!r} is never {level!r}. Write one of its levels: "
                f"{listed(levels, 20)}."
            )


def _column_behind(node: ast.expr) -> Hashable | None:
    """The column whose values some code has: x, for x itself, ``lag(x)`` or ``baseline(x)``."""
    match node:
        case ast.Name(name):
            return name
        case ast.Call(ast.Name("Q"), [ast.Constant(quoted)]):
            return quoted
        case ast.Call(ast.Name("lag" | "baseline"), [argument, *_]):
            return _column_behind(argument)
    return None


def _rule_arms(sample: Sample, coding: _ArmCoding, rule: Expression, table: dict[Hashable, Any]) -> IntArray:
    """The arm that a rule gives each row."""
    # A rule must decide in the first period too, so only its lags are 0 there, and not the whole of it.
    for name, call in rule.history.items():
        if pd.isna(table[name]).any():
            is_treatment = call.argument is not None and call.argument.bare and call.argument.sources == [sample.name]
            table[name] = filled(table[name], _before_the_start(table[name], coding if is_treatment else None))

    values = categorize(response_values(rule, table))
    found = values.categories.tolist()
    arms = [coding.arm_of(value) for value in found]
    if None in arms or np.any(values.codes < 0):
        wrong = [value for value, arm in zip(found, arms, strict=True) if arm is None] or [np.nan]
        levels = list(coding.arms)
        wanted = f"a level of {sample.name!r}, as ifelse(x > 0, {levels[-1]!r}, {levels[0]!r}) does"
        if not sample.several_arms:
            wanted = f"True or False, as x > 0 does, or {wanted}"
        raise InputError(f"A rule must give {wanted}, but {rule.code!r} gives {listed(wrong, 3)}.")
    return np.array(arms)[values.codes]


def _before_the_start(lagged: Any, coding: _ArmCoding | None) -> Any:
    """What a lag is in the first period: 0, or the reference level. The treatment's is arm 0, however it is coded."""
    if coding is not None:
        return min(coding.arms, key=coding.arms.__getitem__)
    if isinstance(lagged, pd.Categorical):
        return lagged.categories[0]
    if lagged.dtype.kind in "mM":
        raise InputError("A rule cannot lag dates or durations. Convert them to numbers first.")
    return False if lagged.dtype.kind == "b" else 0


# Terms under another treatment.


def with_treatment(sample: Sample, matrix: Matrix, treatment: Any) -> Block:
    """A matrix's values had each row alone had its entry of `treatment`, with its past as observed.

    The treatment is given as arms' numbers or as doses. So ``cumsum(a)`` and ``a:x`` change, and ``lag(a)`` does not.
    """
    if not treatment_columns(sample, matrix).any():
        return matrix.values
    assert matrix.histories is not None
    histories = matrix.histories.on(sample.frame, sample.rows, sample.layout)
    return matrix.with_changes(histories, _treatment_column(sample, np.broadcast_to(treatment, len(sample))))


def treatment_columns(sample: Sample, matrix: Matrix) -> BoolArray:
    """Which of a matrix's columns use the treatment of a row's own period."""
    return np.array([bool(column.current & _treatment_sources(sample)) for column in matrix.columns], dtype=bool)


def _treatment_sources(sample: Sample) -> set[Hashable]:
    return {name for name, role in sample.roles.items() if role == "treatment"}


def _uses_treatment(sample: Sample, expression: Expression) -> bool:
    """Whether it uses the treatment of a row's own period. That must be a column, or it could not be replaced."""
    assert sample.response is not None
    uses = bool(_treatment_sources(sample) & set(expression.current))
    if uses and subject(sample.response) not in sample.response.columns:
        raise InputError(
            f"{expression.code!r} uses what the treatment {sample.name!r} is computed from, so it is not known what it "
            "would be under another treatment. Make the treatment a column, and use that in both formulas."
        )
    return uses


def _treatment_column(sample: Sample, treatment: Any) -> Table:
    """Arms' numbers or doses, as the data's own column would have them."""
    assert sample.response is not None
    name = sample.response.columns[0]
    if not sample.levels:
        return {name: np.array(treatment, dtype=float)}
    a_row_of_each = np.array([np.argmax(sample.treatment == arm) for arm in range(len(sample.levels))])
    observed = cleaned_columns(sample, [name])[name]
    arms = np.asarray(treatment, dtype=np.intp)
    lacking = np.flatnonzero(sample.treatment[a_row_of_each] != np.arange(len(sample.levels)))
    if np.isin(arms, lacking).any():
        raise InputError(f"No row here has {sample.name!r} at {sample.levels[lacking[0]]!r}. Merge subgroups.")
    return {name: observed[a_row_of_each[arms]]}


def _histories(sample: Sample) -> Histories:
    histories = sample.histories()
    assert histories is not None
    return histories


# The outcome.


@dataclass(frozen=True, eq=False)
class PeriodOutcome:
    """An outcome on the rows of long data, and how it is to be modelled.

    It is an event or a measurement. A measurement has no events and no loss within a period.
    """

    name: str
    family: Family
    is_event: bool
    values: FloatArray  # the measurement, or 1 for the event; 0 where missing
    observed: BoolArray
    event: BoolArray  # the one that counts
    competing: BoolArray
    lost_within: BoolArray  # a last row whose event is missing
    lost_after: BoolArray  # a last row before the last period, that is known to be free of any event
    horizon: int | None  # a period from 0. None for a curve
    event_name: str | None = None  # with its cause, if one was chosen
    by_cause: bool = False
    covariates: Matrix | None = None  # None for "y ~ 1": no outcome model
    as_written: bool = True  # whether the caller gave the terms, so that none are sought
    learner: Learner | None = None
    censoring: Matrix | None = None  # the terms written for losses, perhaps with no columns
    small_sample: bool = True
    notes: tuple[str, ...] = ()

    @property
    def searched(self) -> bool:
        """Whether the outcome models are the default ones or have a learner, and so are not a textbook's."""
        return self.covariates is not None and (not self.as_written or self.learner is not None)

    def plain(self, panel: Panel) -> Outcome:
        """As one value for each row, with no follow-up. A measurement counts only at its horizon."""
        known = self.observed if self.is_event else self.observed & (panel.period == self.horizon)
        return Outcome(
            self.name,
            self.values,
            known,
            np.ones(len(known)),
            self.family,
            self.covariates,
            as_written=self.as_written,
            learner=self.learner,
            notes=self.notes,
            small_sample=self.small_sample,
            censoring=self.censoring,
        )

    def take(self, keep: BoolArray) -> Self:
        """The outcome of some whole people."""
        if keep.all():
            return self
        parts: dict[str, Any] = {name: v[keep] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        parts |= {name: v.take(keep) for name, v in vars(self).items() if isinstance(v, Matrix)}
        return replace(self, **parts)


@columns_as_copied()
def read_period_outcome(sample: Sample, outcome: str, options: OutcomeOptions) -> PeriodOutcome:
    """The outcome on the sample's rows, from ``"y"``, ``"y ~ terms"`` or ``"y ~ 1"``.

    In place of y may stand ``Surv(period, event)``. With ``options.over_time`` that needs no horizon.
    """
    written = _Written.read(sample, outcome)
    read = _left_side(sample, written, options)
    if options.over_time and not read.is_event:
        raise InputError(
            f'survival takes an event, written "Surv({quote(sample.layout.period_name)}, event)", not {outcome!r}.'
        )
    read = _at_horizon(sample.layout, read, options)

    covariates: Matrix | None = sample.covariates
    notes = [] if read.is_event else _warn_if_an_event(sample.layout, written.response, read)
    if written.has_terms:
        for expression in written.expressions.values():
            _uses_treatment(sample, expression)
        covariates, said = written_terms(sample, written.formula, written.expressions, written.response.columns)
        notes += said
        notes += later_filling_notes(sample, [] if covariates is None else [covariates])

    learner = None
    if options.learner is not None:
        learner = read_learner(sample, options.learner, folds=options.folds, seed=options.seed)
        plain = Outcome(read.name, read.values, read.observed, np.ones(len(sample)), read.family)
        check_learner(learner, sample, plain, covariates, written.formula)

    notes = list(dict.fromkeys([*read.notes, *notes]))
    return replace(read, covariates=covariates, as_written=written.has_terms, learner=learner, notes=tuple(notes))


@dataclass(frozen=True, eq=False)
class _Written:
    """An outcome's formula, bound to the data."""

    formula: Formula
    has_terms: bool  # whether there was a right side
    response: Expression  # the measurement, or the event
    period: Expression | None  # the first argument of Surv
    expressions: dict[str, Expression]

    @classmethod
    def read(cls, sample: Sample, outcome: str) -> Self:
        frame = sample.frame
        if not isinstance(outcome, str):
            raise InputError(
                f"The outcome of long data is a column's name or a formula, not a {type(outcome).__name__}."
            )
        is_column = outcome in frame.columns
        has_terms = "~" in outcome and not is_column
        text = outcome if has_terms else f"{quote(outcome) if is_column else outcome} ~ 1"
        formula = parse(text, frame.columns, not_covariates(sample))

        _check_not_start_stop(sample.layout, formula)
        period, response = surv_arguments(formula, frame) or (None, response_of(formula, frame, "outcome", long=True))
        expressions = expressions_of([formula], frame, long=True)
        _check_comes_last(sample, response, expressions.values())
        return cls(formula, has_terms, response, period, expressions)


def _check_not_start_stop(panel: Panel, formula: Formula) -> None:
    for code in (code for term in formula.response for code in term if code.startswith("Surv(")):
        try:
            call = ast.parse(code, mode="eval").body
        except SyntaxError:
            continue
        if isinstance(call, ast.Call) and len(call.args) + len(call.keywords) > 2:
            raise InputError(
                f"In long data each row is one period, so Surv takes two columns, unlike {code!r}. Write "
                f"Surv({quote(panel.period_name)}, event). To make periods from start-stop records, use gv.to_periods."
            )


def _check_comes_last(sample: Sample, response: Expression, expressions: Iterable[Expression]) -> None:
    """Refuse an outcome that is computed from its own period's treatment and covariates alone."""
    roles = dict.fromkeys((name for each in expressions for name in each.current), "covariate") | {
        name: role for name, role in sample.roles.items() if role in ("covariate", "treatment")
    }
    found = {roles.get(name) for name in response.columns}
    if found == {"treatment"}:
        raise InputError(f"The outcome {response.label!r} is also the treatment. Name another column.")
    if None not in found:
        raise InputError(
            f"The outcome {response.label!r} is also a covariate of its own period. Within a period, covariates come "
            f"before the treatment and the outcome after it, so a formula or a rule may only have "
            f"lag({response.code}). If it is measured before the treatment, make the next period's value a column, and "
            "name that as the outcome."
        )


def _left_side(sample: Sample, written: _Written, options: OutcomeOptions) -> PeriodOutcome:
    """The outcome and the terms of its losses, with no horizon and no model."""
    check_flag("small_sample", options.small_sample)
    for option in ("person_time", "trials"):
        if getattr(options, option) is not None:
            raise InputError(
                f"{option}= does not go with long data, in which each row is one person for one period. For a risk "
                f'write "Surv({quote(sample.layout.period_name)}, event)", and for a rate make it a column.'
            )
    if written.period is None:
        read = _measurement(sample, written.response, options)
    else:
        read = _events(sample, written.period, written.response, options)

    read = replace(read, small_sample=options.small_sample and sample.survey_strata is None)
    if options.censoring is None:
        return read
    censoring = read_censoring(sample, options.censoring, [written.response])
    return replace(read, censoring=censoring, notes=(*read.notes, *later_filling_notes(sample, [censoring])))


def _measurement(sample: Sample, response: Expression, options: OutcomeOptions) -> PeriodOutcome:
    panel = sample.layout
    plain_options = replace(options, horizon=None, censoring=None, learner=None, over_time=False)
    with quietly():  # a gap before the horizon is no loss, and needs no warning
        plain = plain_options.read(sample, f"{response.code} ~ 1")
    never = np.zeros(len(sample), dtype=bool)
    return PeriodOutcome(
        plain.name,
        plain.family,
        is_event=False,
        values=plain.values,
        observed=plain.observed,
        event=never,
        competing=never,
        lost_within=never,
        lost_after=panel.is_last & (panel.period < panel.count - 1),
        horizon=None,
    )


def _warn_if_an_event(panel: Panel, response: Expression, measurement: PeriodOutcome) -> list[str]:
    """An event that is named without Surv would be read in the last period alone, with earlier ones as losses."""
    ones = measurement.observed & (measurement.values == 1)
    is_binary = np.isin(measurement.values[measurement.observed], (0, 1)).all()
    ends_rows = panel.is_last[ones].all() and np.any(panel.period[ones] < panel.count - 1)
    if not (is_binary and ends_rows):
        return []
    note = (
        f"{response.label!r} looks like an event, since a person's rows end whenever it happens. Taken as a "
        "measurement it counts in one period alone, and earlier events are losses. For its risk, write "
        f'"Surv({quote(panel.period_name)}, {response.code})".'
    )
    return [warn(Note(note, Severity.UNTRUSTED))]


def _events(sample: Sample, period: Expression, event: Expression, options: OutcomeOptions) -> PeriodOutcome:
    panel = sample.layout
    if not period.bare or period.columns[0] != panel.period_name:
        raise InputError(
            f"In long data the first argument of Surv is the period, {panel.period_name!r}, and not {period.label!r}. "
            f"Write Surv({quote(panel.period_name)}, event), where the event is 1 in the period in which it happens."
        )
    if read_family(options.family) not in (None, LOGIT):
        raise InputError("family= does not go with a Surv outcome, whose result is a risk. Leave it out.")

    table = cleaned_columns(sample, event.columns)
    observed = complete_rows(table.values(), len(sample))
    had_event = np.zeros(len(sample), dtype=bool)
    is_free = np.zeros(len(sample), dtype=bool)
    if observed.any():
        codes = response_values(event, cleaned_columns(sample.take(observed), event.columns))
        had_event[observed], is_free[observed] = read_events(period, event, codes, options.cause)
    if not had_event.any():
        remedy = "Check its coding"
        if _rows_with_first_gap(sample).size:
            remedy += ", and that its rows have the treatment and the covariates, since a row with a gap is left out"
        raise InputError(f"No row has the event {event.label!r}, so there is no risk to estimate. {remedy}.")
    competing = observed & ~had_event & ~is_free

    ended = had_event | competing
    early = ended & ~panel.is_last
    if early.any() and not (observed & panel.changes(ended)).any():
        raise InputError(
            f"The event is 1 only in the period in which it happens, but {event.label!r} is in all of a person's rows, "
            f"as for {panel.who(early)}. End each person's rows at their event, and make it 0 in all but their last."
        )
    if early.any():
        raise InputError(
            f"A person's rows end at an event, but rows follow {event.label!r} for {panel.describe(early)}. Drop the "
            "rows after each person's first event, and fit the treatment model again. The event is 1 only in the "
            "period in which it happens."
        )
    unknown = ~observed & ~panel.is_last
    if unknown.any():
        raise InputError(
            f"A missing event is a loss, which ends a person's rows, but rows follow a missing {event.label!r} for "
            f"{panel.describe(unknown)}. Make it 0 if they had no event, or drop their later rows."
        )

    name = event_name(event, options.cause)
    notes = []
    if competing.any():
        notes.append(f"The risk is that of {name} before a competing event, which {competing.sum():,} had.")
    notes += _warn_of_events_in_gaps(sample, event, table, had_event)
    return PeriodOutcome(
        name,
        LOGIT,
        is_event=True,
        values=1.0 * had_event,
        observed=observed,
        event=had_event,
        competing=competing,
        lost_within=~observed,
        lost_after=is_free & panel.is_last & (panel.period < panel.count - 1),
        horizon=None,
        event_name=name,
        by_cause=options.cause is not None,
        notes=tuple(notes),
    )


def _warn_of_events_in_gaps(sample: Sample, event: Expression, table: Table, had_event: BoolArray) -> list[str]:
    """A value is often missing because of the event in its own period, and to take that for a loss hides the event."""
    gaps = _rows_with_first_gap(sample)
    if not gaps.size:
        return []
    in_gaps = pd.MultiIndex.from_arrays([clean(sample.frame[name])[gaps] for name in event.columns])
    of_events = pd.MultiIndex.from_arrays([table[name][had_event] for name in event.columns])
    hidden = int(in_gaps.isin(of_events).sum())
    if not hidden:
        return []
    note = (
        f"Beside the {counted(had_event.sum(), 'event')} in use, {hidden:,} fell in the very row whose gap ended a "
        "person's follow-up. If values are missing because of the event, the risks are too low. Fill those gaps, or "
        'for covariates pass missing="indicator".'
    )
    return [warn(Note(note, Severity.UNTRUSTED))]


def _rows_with_first_gap(sample: Sample) -> IntArray:
    """The positions in the input of the rows whose gap ended someone's follow-up."""
    rows = [loss.rows for loss in sample.losses if loss.reason == "missing"]
    return np.unique(np.concatenate([np.zeros(0, dtype=np.intp), *rows]))


def _at_horizon(panel: Panel, read: PeriodOutcome, options: OutcomeOptions) -> PeriodOutcome:
    """With the period that is asked about, in its name too."""
    last = panel.start + panel.count - 1
    periods = f"a value of {panel.period_name!r} from {panel.start} to {last}"
    given = options.horizon
    if given is None and read.is_event:
        if options.over_time:
            return read
        raise InputError(f"A Surv outcome needs horizon=, the period by whose end its risk is wanted: {periods}.")
    if given is None:
        given = last
    if isinstance(given, bool) or not isinstance(given, Real) or given not in range(panel.start, last + 1):
        raise InputError(f"horizon must be a period, {periods}, not {given!r}.")

    horizon = int(given) - panel.start
    when = f"{panel.period_name} = {int(given)}"
    if read.is_event:
        return replace(read, name=f"{read.name} by {when}", horizon=horizon)

    followed = panel.by_period[horizon]
    measured = int(read.observed[followed].sum())
    if not measured:
        raise InputError(f"The outcome {read.name!r} is missing for everyone at {when}. Pass another horizon=.")
    notes = read.notes
    if len(followed) < panel.n_people:
        notes += (
            f"The rows of {panel.n_people - len(followed):,} of {panel.n_people:,} people end before {when}. They "
            "count as lost to follow-up, even if they died, so the mean is as if no one could be.",
        )
    if measured < len(followed):
        notes += (f"The outcome {read.name!r} is missing in {counted(len(followed) - measured)} at {when}.",)
    return replace(read, name=f"{read.name} at {when}", horizon=horizon, notes=notes)


# A marginal structural model.


@dataclass(frozen=True, eq=False)
class StructuralModel:
    """The two sides of a marginal structural model."""

    outcome: PeriodOutcome  # with no horizon, and no covariates
    matrix: Matrix  # with patsy's columns and names
    kinds: dict[str, TermKind]  # of each of the matrix's terms

    def columns_of(self, *kinds: TermKind) -> BoolArray:
        """Which of the matrix's columns are of these kinds."""
        return np.array([self.kinds[column.term] in kinds for column in self.matrix.columns], dtype=bool)


@columns_as_copied()
def read_structural_model(sample: Sample, formula: str, options: OutcomeOptions) -> StructuralModel:
    """From ``"y ~ terms"`` or ``"Surv(period, event) ~ terms"``. The options' horizon and learner are not used."""
    written = _Written.read(sample, formula)
    if not written.expressions:
        raise InputError(
            f"A marginal structural model needs terms in the treatment, unlike {formula!r}. Write, for example, "
            f'"{written.formula.response[0][0]} ~ cumsum({quote(sample.name)})".'
        )
    outcome = _left_side(sample, written, options)
    coder = coder_for(sample, written.expressions, carried=written.response.columns)
    matrix = coder.model(written.formula.terms)

    kinds = {term: _kind_of(sample, matrix, matrix.columns[at[0]]) for term, at in matrix.terms.items()}
    said = outcome.notes
    if outcome.competing.any():  # in place of the note on a risk, which comes first
        competing = f"The hazard is that of {outcome.name} alone. A competing event ended {outcome.competing.sum():,}"
        said = (f"{competing} people's follow-up.", *said[1:])
    notes = dict.fromkeys([*said, *coder.notes, *later_filling_notes(sample, [matrix])])
    return StructuralModel(replace(outcome, notes=tuple(notes)), matrix, kinds)


def _kind_of(sample: Sample, matrix: Matrix, column: Column) -> TermKind:
    """The first that applies: it has a covariate that varies over time, the treatment, the period, or none."""
    if not column.parts:
        return "intercept"
    panel = sample.layout
    expressions = [factor.expression for factor, _ in column.parts]
    sources = {name for expression in expressions for name in expression.sources}
    treatment = _treatment_sources(sample)

    over_time = {name for expression in expressions for name in expression.sources_outside("baseline")}
    covariates = [Expression.of_column(name) for name in over_time - treatment - {panel.period_name}]
    assert matrix.histories is not None
    if any(panel.changes(values).any() for values in matrix.histories.table(covariates).values()):
        return "varying"
    if sources & treatment:
        return "treatment"
    return "period" if panel.period_name in over_time or not sources else "baseline"
