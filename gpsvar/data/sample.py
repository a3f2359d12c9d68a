"""The sample of a treatment model, and how it is read from a formula and a frame.

`read_formula` is the one way in. It parses the formulas, chooses the rows, codes the treatment and builds the
matrices, in that order. Every later stage works on the `Sample` that it gives.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from gpsvar.data.columns import Cleaned, aligned, as_binary, clean, snapshot, take
from gpsvar.data.errors import InputError, check_option, counted, listed, suggestion
from gpsvar.data.formula.coding import Coder
from gpsvar.data.formula.expression import Expression, columns_of, expressions_of, response_of, response_values
from gpsvar.data.formula.history import Histories
from gpsvar.data.formula.limits import check_dense
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.formula.parsing import Formula, Term, parse, quote
from gpsvar.data.gaps import carrying_notes, complete_rows, filling_notes
from gpsvar.data.notes import Note, Severity
from gpsvar.data.panel import Panel, read_panel
from gpsvar.data.rows import Loss, gaps_in, used_rows
from gpsvar.data.treatment import TWO_ARMS, read_treatment
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.parallel import one_thread

# Gaps in a column, for their flag to enter the variance. Fewer would get a variance that is mostly noise, or zero
# (test_a_few_gaps_get_no_variance_of_their_own).
FEWEST_FOR_A_SPREAD = 20


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows in use. Every array has one entry for each of them."""

    frame: pd.DataFrame  # a private copy of all the input rows
    rows: IntArray  # positions in `frame`
    name: str  # the treatment, as written
    treatment: FloatArray  # the dose, or the number of the arm
    covariates: Matrix  # no constant column; a dummy for every level of a factor, but one for two levels
    weights: FloatArray  # sampling weights, positive and scaled to a mean of 1
    weight_scale: float  # what they were divided by
    clusters: IntArray | None  # codes from 0, which a subset shares with the whole
    roles: dict[Hashable, str]  # what each column in use is: "treatment", "covariate", "cluster", ...
    notes: tuple[str, ...]  # what was left out or recoded, for every summary downstream
    levels: Mapping[int, Any] = field(default_factory=dict)  # the arms' names by number, in the order of the tables
    survey_strata: IntArray | None = None  # the stratum of each cluster code in the whole survey, which a subset keeps
    fills_gaps: bool = False  # missing="indicator", which holds for terms that are written later too
    response: Expression | None = None  # the left side of the treatment model
    expressions: tuple[Expression, ...] = ()  # the factors on its right sides, even those that it found redundant
    losses: tuple[Loss, ...] = ()  # the input rows that it left out. A row may be in several
    expected: Mapping[str, FloatArray] = field(default_factory=dict)  # predictions of the treatment, for a search
    panel: Panel | None = None  # the layout of long data
    whole: Sample | None = None  # all the rows in use, if these are the ones whose treatment is not determined

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def index(self) -> pd.Index:
        """The labels of the rows in use."""
        return self.frame.index if len(self) == len(self.frame) else self.frame.index[self.rows]

    @property
    def n_clusters(self) -> int | None:
        return None if self.clusters is None else int(np.count_nonzero(np.bincount(self.clusters)))

    @property
    def n_survey_strata(self) -> int | None:
        """Those that have a row here."""
        return None if self.survey_strata is None else len(pd.unique(self.survey_strata[self.clusters]))

    @property
    def several_arms(self) -> bool:
        """Whether the arms are levels in their own right, and not the treated and the controls."""
        return bool(self.levels) and list(self.levels) != list(TWO_ARMS)

    @property
    def names(self) -> dict[Hashable, tuple[Any, ...]]:
        """What may have a label besides the input's columns: the terms, the treatment and the arms."""
        terms = (expression.code for expression in self.expressions)
        return dict.fromkeys([*terms, self.name, *self.levels.values()], ())

    def series(self, values: FloatArray, name: str) -> pd.Series:
        """A labelled copy of one value for each row in use."""
        return pd.Series(values, index=self.index, name=name, copy=True)

    @property
    def treatment_columns(self) -> list[FloatArray]:
        """The treatment as a regression takes it: itself, or an indicator of each later arm."""
        if not self.several_arms:
            return [self.treatment]
        return [1.0 * (self.treatment == arm) for arm in list(self.levels)[1:]]

    @property
    def treatment_names(self) -> list[str]:
        """A name for each of the `treatment_columns`."""
        later = list(self.levels.values())[1:]
        return [f"{self.name}[{level}]" for level in later] if self.several_arms else [self.name]

    @property
    def indicators(self) -> dict[str, FloatArray]:
        """The `treatment_columns` by name. Of three arms or more the first has one too, so that none is a reference."""
        if len(self.levels) < 3:
            return dict(zip(self.treatment_names, self.treatment_columns, strict=True))
        return {f"{self.name}[{level}]": 1.0 * (self.treatment == arm) for arm, level in self.levels.items()}

    def arm_named(self, option: str, level: Any) -> int:
        """The number of the arm that an option names."""
        for arm, name in self.levels.items():
            if np.isscalar(level) and (name == level or str(name) == str(level)):
                return arm
        raise InputError(f"{option} must be one of the arms, not {level!r}. {suggestion(level, self.levels.values())}")

    def one_against_rest(self, arm: int) -> Self:
        """The same rows, with one of several arms as the treated."""
        name = f"{self.name} = {self.levels[arm]}"
        return replace(self, name=name, treatment=1.0 * (self.treatment == arm), levels=TWO_ARMS)

    def without(self, names: frozenset[Hashable]) -> Self:
        """Had these columns of the data not been measured."""
        return replace(self, covariates=self.covariates.without(names))

    @property
    def layout(self) -> Panel:
        """The panel of data that are known to be long."""
        assert self.panel is not None
        return self.panel

    @cached_property
    def people(self) -> Self:
        """The first period of long data, as a plain sample. Its rows are in the data's order."""
        assert self.panel is not None
        first = self.take(self.panel.period == 0)
        has_clusters = self.panel.clustered or self.survey_strata is not None
        return replace(first, panel=None, whole=None, clusters=first.clusters if has_clusters else None)

    @property
    def whole_panel(self) -> Panel | None:
        """The layout of long data, with any rows that a treatment model leaves out. None at one time point."""
        return (self.whole or self).panel

    def histories(self, carried: Collection[Hashable] = ()) -> Histories | None:
        """What computes terms within the people of long data. Further columns may be `carried` over their gaps."""
        if self.panel is None:
            return None
        return Histories(self.frame, self.rows, self.panel, self.frame.columns if self.fills_gaps else carried)

    def among(self, other: Sample) -> BoolArray:
        """Which of these rows are in another sample of the same frame."""
        present = np.zeros(len(self.frame), dtype=bool)
        present[other.rows] = True
        return present[self.rows]

    def take(self, keep: BoolArray) -> Self:
        """A subset. Covariates that are constant within it are dropped."""
        if keep.all():
            return self
        scale = float(self.weights[keep].mean())
        return replace(
            self,
            rows=self.rows[keep],
            treatment=self.treatment[keep],
            covariates=self.covariates.take(keep),
            weights=self.weights[keep] / scale,
            weight_scale=self.weight_scale * scale,
            clusters=None if self.clusters is None else self.clusters[keep],
            expected={name: mean[keep] for name, mean in self.expected.items()},
            panel=None if self.panel is None else self.panel.take(keep),
        )


class RowOptions(NamedTuple):
    """What every treatment model takes besides its formula and its data."""

    sampling_weights: Any = None
    cluster: Any = None
    survey_strata: Any = None
    missing: str = "drop"
    treated: Any = None
    id: Hashable | None = None
    period: Hashable | None = None


DEFAULT_OPTIONS = RowOptions()


@dataclass(frozen=True, eq=False)
class ModelData:
    """A sample, and the matrices of a model's formulas on its rows."""

    sample: Sample
    mean: Matrix  # the right side of the model's formula
    variance: Matrix | None  # that of a dose's variance formula
    extras: dict[str, FloatArray] = field(default_factory=dict)  # other numbers given for each row


@one_thread
def read_formula(
    formula: str,
    data: Any,
    options: RowOptions = DEFAULT_OPTIONS,
    *,
    kinds: tuple[str, ...] = ("dose",),
    variance: str | None = None,
    extras: Mapping[str, Any] | None = None,
) -> ModelData:
    """Check the data, and build the sample and the matrices of a treatment model.

    The treatment is of one of the `kinds`: "binary", "arms" or "dose". `variance` is the formula of a dose's variance.
    `extras` are further numeric columns, such as scores, by their role.

    In long data, the rows whose arm is determined by the last one are no part of the model: see `Sample.whole`.
    """
    check_option("missing", options.missing, ("drop", "indicator", "raise"))
    fills_gaps = options.missing == "indicator"
    frame = snapshot(data)
    if not len(frame):
        raise InputError("The data are empty: they have 0 rows. Check any filter that was applied to them.")

    is_by_person = isinstance(options.cluster, str) and options.cluster == options.id
    panel = read_panel(frame, options.id, options.period, clustered=options.cluster is not None and not is_by_person)

    # The formulas, and the part that each column plays.
    given = _given_columns(options, extras or {})
    roles: dict[Hashable, str] = {name: role for role, name in given.items() if isinstance(name, str)}
    if panel is not None:
        roles = {panel.id_name: "id", panel.period_name: "period"} | roles
    formulas = _read_formulas(formula, variance, frame, list(roles), long=panel is not None)
    response = formulas.response
    roles |= {name: "lagged covariate" for name in formulas.covariate_columns if name not in formulas.current_columns}
    roles |= dict.fromkeys(response.columns, "treatment")
    roles |= dict.fromkeys(formulas.current_columns, "covariate")

    # The rows. A gap leaves its row out, unless it is in a covariate and is to be filled.
    columns = Cleaned.of(frame, (*response.columns, *formulas.covariate_columns))
    gaps = gaps_in((name, columns[name]) for name in (response.columns if fills_gaps else columns))
    if panel is not None and gaps and not fills_gaps:
        gaps = _gaps_in_histories(frame, panel, [response, *formulas.expressions.values()])
    used = used_rows(frame, gaps, given, options.missing, panel)
    table = columns.on(used.positions)

    histories = None
    if panel is not None:
        panel = _panel_in_use(panel, used.positions)
        histories = Histories(frame, used.positions, panel, frame.columns if fills_gaps else ())

    # The treatment and the matrices, on those rows.
    treatment = read_treatment(response.label, response_values(response, table), kinds, options.treated)
    coder = Coder(formulas.expressions, table, frame, used.positions, histories)
    mean_matrix = coder.model(formulas.mean.terms)
    covariates = coder.covariates(formulas.confounders, mean_matrix)
    variance_matrix = None
    if formulas.variance is not None:
        variance_matrix = coder.model(formulas.variance.terms, fewest_flagged=FEWEST_FOR_A_SPREAD, dense=True)

    gap_notes: tuple[str, ...] = ()
    if fills_gaps:
        gap_notes = filling_notes(table) if panel is None else carrying_notes(table)
    weight_scale = float(used.weights.mean())
    sample = Sample(
        frame=frame,
        rows=used.positions,
        name=response.label,
        treatment=treatment.values,
        covariates=covariates,
        weights=used.weights / weight_scale,
        weight_scale=weight_scale,
        clusters=used.clusters.codes,
        roles=roles,
        notes=(*used.notes, *gap_notes, *treatment.notes, *dict.fromkeys(coder.notes)),
        levels=treatment.levels,
        survey_strata=used.clusters.strata,
        fills_gaps=fills_gaps,
        response=response,
        expressions=tuple(formulas.expressions.values()),
        losses=used.losses,
        panel=panel,
    )
    return _without_determined_rows(ModelData(sample, mean_matrix, variance_matrix, used.extras))


def _gaps_in_histories(frame: pd.DataFrame, panel: Panel, expressions: list[Expression]) -> list[Loss]:
    """The gaps that the terms meet. That in x is met a period later by ``lag(x)``, and never by the last row's."""
    gaps = Histories(frame, np.arange(len(frame)), panel).gaps(expressions)
    return [Loss("missing", np.flatnonzero(rows), name) for name, rows in gaps.items()]


def _panel_in_use(panel: Panel, rows: IntArray) -> Panel:
    if len(rows) == len(panel.person):
        return panel
    in_use = np.zeros(len(panel.person), dtype=bool)
    in_use[rows] = True
    part = panel.take(in_use)
    assert part is not None
    return replace(part, count=int(part.period.max()) + 1)


def _without_determined_rows(read: ModelData) -> ModelData:
    """In long data, some rows have a chance of 1 and need no model.

    They are those that follow an arm which no one ever leaves, and the first period's if everyone starts in one arm.
    """
    sample, panel = read.sample, read.sample.panel
    if panel is None or not sample.levels:
        return read
    arms = sample.treatment.astype(np.intp)
    last_arms = arms[panel.previous]
    is_later = panel.period > 0
    is_left = np.bincount(last_arms[is_later & (arms != last_arms)], minlength=len(sample.levels)) > 0
    stays = is_later & ~is_left[last_arms]
    starts_alike = not np.ptp(arms[~is_later])
    determined = stays | (starts_alike & ~is_later)
    if not determined.any():
        return read

    findings = [f"everyone starts with the same {sample.name}"] if starts_alike else []
    if stays.any():
        findings.append(_never_left(sample, np.unique(arms[stays]).tolist()))
    finding = " and ".join(findings)
    finding = finding[0].upper() + finding[1:]
    note = f"{finding}, so {counted(determined.sum())} have a chance of 1 and are no part of the treatment model."
    mean = read.mean.estimable_on(~determined)
    lost = [column.name for column in read.mean.columns if column not in mean.columns and not column.is_added]
    if lost:
        note += f" The others cannot estimate {listed(lost)}."

    whole = replace(sample, notes=(*sample.notes, Note(note, Severity.DESCRIPTION)))
    extras = {role: values[~determined] for role, values in read.extras.items()}
    return ModelData(replace(whole.take(~determined), whole=whole), mean, None, extras)


def _never_left(sample: Sample, arms: list[int]) -> str:
    if sample.several_arms:
        return f"no one ever leaves {listed(sample.levels[arm] for arm in arms)} of {sample.name}"
    finding = f"no one ever {' or '.join(('starts', 'stops')[arm] for arm in arms)} {sample.name}"
    return f"{finding} after the first period" if 0 in arms else finding


def _given_columns(options: RowOptions, extras: Mapping[str, Any]) -> dict[str, Any]:
    """What was given beside the formula, by its role: a column's name, or a value for each row."""
    by_role = {
        "sampling_weights": options.sampling_weights,
        "cluster": options.cluster,
        "survey_strata": options.survey_strata,
        **extras,
    }
    return {role: values for role, values in by_role.items() if values is not None}


@dataclass(frozen=True, eq=False)
class _Formulas:
    """A treatment model's formulas, bound to the columns of a frame."""

    response: Expression
    mean: Formula
    variance: Formula | None
    expressions: dict[str, Expression]  # the factors on the right sides, by their code

    @cached_property
    def covariate_columns(self) -> list[Hashable]:
        return columns_of(self.expressions.values())

    @cached_property
    def current_columns(self) -> dict[Hashable, None]:
        """Those of them that are not only lagged."""
        return dict.fromkeys(name for expression in self.expressions.values() for name in expression.current)

    @property
    def confounders(self) -> list[Term]:
        """The terms of the mean, and those of the variance that use other columns: a spread confounds too."""
        if self.variance is None:
            return list(self.mean.terms)
        in_mean = self._columns_in(self.mean.terms)
        further = [term for term in self.variance.terms if self._columns_in([term]) - in_mean]
        return [*self.mean.terms, *further]

    def _columns_in(self, terms: Sequence[Term]) -> set[Hashable]:
        return {name for term in terms for code in term for name in self.expressions[code].columns}


def _read_formulas(
    formula: str, variance: str | None, frame: pd.DataFrame, not_in_dot: list[Hashable], *, long: bool
) -> _Formulas:
    mean = parse(formula, frame.columns, not_in_dot)
    response = response_of(mean, frame, "treatment", long=long)
    if not mean.terms:
        raise InputError(f'The formula {formula!r} has no terms. For no covariates write "{response.code} ~ 1".')

    spread = None
    if variance is not None:
        spread = parse(variance, frame.columns, [*not_in_dot, *response.columns])
        if spread.response or not spread.terms:
            raise InputError(
                f'A variance formula has terms and no left side, as in "~ age + sex", unlike {variance!r}.'
            )

    expressions = expressions_of([mean] if spread is None else [mean, spread], frame, long=long)
    formulas = _Formulas(response, mean, spread, expressions)
    for code, expression in expressions.items():
        if expression.history and set(response.columns) <= set(expression.current):
            raise InputError(
                f"The term {code!r} includes the treatment of the row's own period, which is what the model predicts. "
                f"Write lag({code})."
            )
    if set(response.columns) <= set(formulas.current_columns):
        raise InputError(f"The treatment {response.label!r} cannot also be a covariate. Take it off the right side.")
    return formulas


def read_arrays(endog: Any, exog: Any, options: RowOptions, **reading: Any) -> ModelData:
    """As `read_formula`, from a treatment and a matrix that has its own constant, as statsmodels takes them."""
    frame = _exog_frame(exog)
    has_index = isinstance(exog, pd.DataFrame | pd.Series)
    if not has_index and isinstance(endog, pd.Series) and len(endog) == len(frame):
        frame = frame.set_axis(endog.index)
    treatment = aligned(frame, endog, "y")
    if treatment.name in frame.columns:
        raise InputError(f"The treatment {treatment.name!r} cannot also be a column of exog. Drop or rename it.")

    formula = f"{quote(treatment.name)} ~ 0 + {' + '.join(map(quote, frame.columns))}"
    frame = pd.concat([frame, treatment.set_axis(frame.index)], axis=1)
    frame, id_name = _with_column(frame, options.id, "id")
    frame, period_name = _with_column(frame, options.period, "period")
    read = read_formula(formula, frame, options._replace(id=id_name, period=period_name), **reading)

    # The parameters take the columns' own names, without the quoting that the formula needed.
    names = {quote(name): str(name) for name in frame.columns}
    columns = tuple(replace(column, name=names.get(column.name, column.name)) for column in read.mean.columns)
    return replace(read, mean=replace(read.mean, columns=columns))


def _with_column(frame: pd.DataFrame, values: Any, role: str) -> tuple[pd.DataFrame, Hashable | None]:
    """The frame with a value for each row among its columns, and that column's name."""
    if values is None:
        return frame, None
    column = aligned(frame, values, role).set_axis(frame.index)
    if column.name not in frame.columns:
        return pd.concat([frame, column], axis=1), column.name
    if not np.array_equal(frame[column.name], column):
        raise InputError(f"{role}= is named {column.name!r}, as a column with other values is. Rename one of them.")
    return frame, column.name


def _exog_frame(exog: Any) -> pd.DataFrame:
    """A matrix of any kind as a frame. Columns with no names get statsmodels' own: const, x1, x2, …"""
    if sparse.issparse(exog):
        check_dense("A scipy sparse exog, which is filled in to be read,", *exog.shape)
        exog = exog.toarray()
    if np.ndim(exog) not in (1, 2):
        raise InputError("exog must be a matrix with a row for each unit. To use a formula, call from_formula.")
    table = exog.to_frame() if hasattr(exog, "to_frame") else exog
    frame = snapshot(table) if hasattr(table, "to_pandas") else pd.DataFrame(table)

    # As a factor, the first boolean column would get both its levels, and so bring a constant.
    booleans = {name: column for name, column in frame.items() if pd.api.types.infer_dtype(column) == "boolean"}
    if booleans:
        frame = frame.astype({name: "Int8" if column.hasnans else np.int8 for name, column in booleans.items()})

    if isinstance(frame.columns, pd.RangeIndex):
        is_constant = (frame == 1).all().to_numpy()
        numbers = np.cumsum(~is_constant)
        names = ["const" if constant else f"x{i}" for constant, i in zip(is_constant, numbers, strict=True)]
        frame = frame.set_axis(names, axis=1)
    return frame


def input_arms(sample: Sample) -> IntArray:
    """The arm of every row of the input, even one that was left out before the arms were coded.

    Such a row gets the arm of the rows in use that have its treatment, or −1 if there is none.
    """
    arms = np.full(len(sample.frame), -1)
    if not sample.levels:
        return arms
    arms[sample.rows] = sample.treatment
    if len(sample) == len(arms) or sample.response is None:
        return arms

    columns = {name: clean(sample.frame[name]) for name in sample.response.columns}
    known = complete_rows(columns.values(), len(arms))
    try:
        values = response_values(sample.response, {name: take(column, known) for name, column in columns.items()})
    except InputError:  # it is undefined in a row that was left out
        return arms

    binary = None if sample.several_arms else as_binary(values)  # "Yes" and "yes" are one arm
    codes = pd.Categorical(values if binary is None else binary).codes.astype(np.intp)
    used = arms[known] >= 0
    arm_of_code = np.full(codes.max() + 1, -1)
    arm_of_code[codes[used]] = arms[known][used]
    # Arms that are cut at the rows' own quantiles would be other arms on more rows.
    if np.array_equal(arm_of_code[codes[used]], arms[known][used]):
        arms[known] = arm_of_code[codes]
    return arms
