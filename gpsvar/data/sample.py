"""The frozen records of what the user passed: the sample, and an outcome on its rows."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from gpsvar.data.columns import Cleaned, aligned, as_binary, categorize, clean, snapshot, take
from gpsvar.data.errors import InputError, check_option, suggestion
from gpsvar.data.formula.coding import Coder
from gpsvar.data.formula.expression import Expression, columns_of, expressions_of, response_of, response_values
from gpsvar.data.formula.limits import check_dense
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.formula.parsing import Formula, parse, quote
from gpsvar.data.gaps import complete_rows, filling_notes
from gpsvar.data.rows import Loss, used_rows
from gpsvar.data.treatment import as_arms, as_dose, as_treatment
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.imbalance import more_than_two_values
from gpsvar.numerics.parallel import one_thread

TWO_ARMS = {1: "treated", 0: "control"}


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
        return (
            [1.0 * (self.treatment == arm) for arm in list(self.levels)[1:]] if self.several_arms else [self.treatment]
        )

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
        )


FEWEST_FOR_A_SPREAD = 20  # gaps. A flag for fewer would give them a variance that is mostly noise, or zero


class RowOptions(NamedTuple):
    """What every treatment model takes besides its formula and its data."""

    sampling_weights: Any = None
    cluster: Any = None
    survey_strata: Any = None
    missing: str = "drop"
    treated: Any = None


PLAIN = RowOptions()


@dataclass(frozen=True, eq=False)
class ModelData:
    """A sample, and the matrices of a model's formulas on its rows."""

    sample: Sample
    mean: Matrix
    variance: Matrix | None
    extras: dict[str, FloatArray] = field(default_factory=dict)  # other numbers given for each row


@one_thread
def read_formula(
    formula: str,
    data: Any,
    options: RowOptions = PLAIN,
    *,
    kinds: tuple[str, ...] = ("dose",),
    variance: str | None = None,
    extras: Mapping[str, Any] | None = None,
) -> ModelData:
    """Check the data and build the matrices, with one mask for the rows that anything is missing from.

    The treatment is of one of the `kinds`: "binary", "arms" or "dose". Given a choice, one of two values is binary,
    and more numbers are a dose. `extras` are further numeric columns, such as scores, by their role.
    """
    sampling_weights, cluster, survey_strata, missing, treated = options
    check_option("missing", missing, ("drop", "indicator", "raise"))
    frame = snapshot(data)
    if not len(frame):
        raise InputError("The data are empty: they have 0 rows. Check any filter that was applied to them.")
    given = {"sampling_weights": sampling_weights, "cluster": cluster, "survey_strata": survey_strata, **(extras or {})}
    given = {role: values for role, values in given.items() if values is not None}
    roles: dict[Hashable, str] = {name: role for role, name in given.items() if isinstance(name, str)}
    mean = parse(formula, frame.columns, roles)
    response = response_of(mean, frame, "treatment")
    if not mean.terms:
        raise InputError(f'The formula {formula!r} has no terms. For no covariates write "{response.code} ~ 1".')
    spread = None if variance is None else _variance_formula(variance, frame, [*roles, *response.columns])
    expressions = expressions_of(filter(None, (mean, spread)), frame)
    covariate_columns = columns_of(expressions.values())
    if set(response.columns) <= set(covariate_columns):
        raise InputError(f"The treatment {response.label!r} cannot also be a covariate. Take it off the right side.")
    roles |= dict.fromkeys(response.columns, "treatment") | dict.fromkeys(covariate_columns, "covariate")

    columns = Cleaned(frame, (*response.columns, *covariate_columns))
    needed = {name: columns[name] for name in response.columns} if missing == "indicator" else columns
    used = used_rows(frame, needed, given, missing)
    table = columns.on(used.positions)
    values = response_values(response, table)
    if "dose" in kinds and len(kinds) > 1 and treated is None and _is_dose(values):
        kinds = ("dose",)
    elif {"binary", "arms"} <= set(kinds):
        kinds = ("arms",) if treated is None and _has_several_levels(values) else ("binary",)
    levels, coding = dict[int, Any](), tuple[str, ...]()
    if kinds == ("dose",):
        treatment = as_dose(response.label, values)
    elif kinds == ("arms",):
        if treated is not None:
            raise InputError(
                "treated= is for two arms with one score. Leave it out, and name an arm as focal= or reference=."
            )
        treatment, levels = as_arms(response.label, values)
    else:
        (treatment, coding), levels = as_treatment(response.label, values, treated), TWO_ARMS

    coder = Coder(expressions, table, frame, used.positions)
    mean_matrix = coder.model(mean.terms)
    # What shifts only the spread of the dose is a confounder too.
    in_mean = set(columns_of(expressions[code] for term in mean.terms for code in term))
    others = [t for t in (spread.terms if spread else ()) if set(columns_of(expressions[c] for c in t)) - in_mean]
    covariates = coder.covariates([*mean.terms, *others], mean_matrix)
    variance_matrix = coder.model(spread.terms, fewest_flagged=FEWEST_FOR_A_SPREAD, dense=True) if spread else None
    scale = float(used.weights.mean())
    sample = Sample(
        frame=frame,
        rows=used.positions,
        name=response.label,
        treatment=treatment,
        covariates=covariates,
        weights=used.weights / scale,
        weight_scale=scale,
        clusters=used.clusters.codes,
        roles=roles,
        notes=(
            *used.notes,
            *(filling_notes(table) if missing == "indicator" else ()),
            *coding,
            *dict.fromkeys(coder.notes),
        ),
        levels=levels,
        survey_strata=used.clusters.strata,
        fills_gaps=missing == "indicator",
        response=response,
        expressions=tuple(expressions.values()),
        losses=used.losses,
    )
    return ModelData(sample, mean_matrix, variance_matrix, used.extras)


def _is_dose(values: Any) -> bool:
    return values.dtype.kind in "fiu" and more_than_two_values(values)


def _has_several_levels(values: Any) -> bool:
    return as_binary(values) is None and len(categorize(values).categories) > 2


def read_arrays(endog: Any, exog: Any, options: RowOptions, **reading: Any) -> ModelData:
    """As `read_formula`, from a treatment and a matrix that has its own constant, as statsmodels takes them."""
    if sparse.issparse(exog):
        check_dense("A scipy sparse exog, which is filled in to be read,", *exog.shape)
        exog = exog.toarray()
    if np.ndim(exog) not in (1, 2):
        raise InputError("exog must be a matrix with a row for each unit. To use a formula, call from_formula.")
    table = exog.to_frame() if hasattr(exog, "to_frame") else exog
    frame = snapshot(table) if hasattr(table, "to_pandas") else pd.DataFrame(table)
    # As a factor, the first boolean column would get both its levels, and so bring a constant.
    if flags := {name: own for name, own in frame.items() if pd.api.types.infer_dtype(own) == "boolean"}:
        frame = frame.astype({name: "Int8" if own.hasnans else np.int8 for name, own in flags.items()})
    if isinstance(frame.columns, pd.RangeIndex):
        constant = (frame == 1).all().to_numpy()
        count = np.cumsum(~constant)
        frame = frame.set_axis(["const" if one else f"x{i}" for one, i in zip(constant, count, strict=True)], axis=1)
    if not isinstance(exog, pd.DataFrame | pd.Series) and isinstance(endog, pd.Series) and len(endog) == len(frame):
        frame = frame.set_axis(endog.index)
    treatment = aligned(frame, endog, "y")
    terms = " + ".join(map(quote, frame.columns))
    if treatment.name in frame.columns:
        raise InputError(f"The treatment {treatment.name!r} cannot also be a column of exog. Drop or rename it.")
    frame = pd.concat([frame, treatment.set_axis(frame.index)], axis=1)
    intake = read_formula(f"{quote(treatment.name)} ~ 0 + {terms}", frame, options, **reading)
    labels = {quote(name): str(name) for name in frame.columns}
    columns = (replace(column, name=labels.get(column.name, column.name)) for column in intake.mean.columns)
    return replace(intake, mean=replace(intake.mean, columns=tuple(columns)))


def _variance_formula(variance: str, frame: pd.DataFrame, not_in_dot: list[Hashable]) -> Formula:
    formula = parse(variance, frame.columns, not_in_dot)
    if formula.response or not formula.terms:
        raise InputError(f'A variance formula has terms and no left side, as in "~ age + sex", unlike {variance!r}.')
    return formula


def input_arms(sample: Sample) -> IntArray:
    """For each row of the input, the arm of the rows in use that have its treatment, or −1 if there is none."""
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
    meaning = None if sample.several_arms else as_binary(values)  # "Yes" and "yes" are one arm
    codes, used = pd.Categorical(values if meaning is None else meaning).codes.astype(np.intp), arms[known] >= 0
    by_code = np.full(codes.max() + 1, -1)
    by_code[codes[used]] = arms[known][used]
    # Arms that are cut at the rows' own quantiles would be other arms on more rows.
    if np.array_equal(by_code[codes[used]], arms[known][used]):
        arms[known] = by_code[codes]
    return arms
