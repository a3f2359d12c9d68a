"""The one place where a treatment model's data come in."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from gpsvar.data.coding import Coder
from gpsvar.data.columns import Cleaned, aligned, as_binary, categorize, snapshot
from gpsvar.data.errors import InputError, check_option
from gpsvar.data.expression import Expression
from gpsvar.data.formula import Formula, parse, quote
from gpsvar.data.gaps import filling_notes
from gpsvar.data.limits import check_dense
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import TWO_ARMS, Sample
from gpsvar.data.response import as_arms, as_dose, as_treatment, response_of, response_values
from gpsvar.data.rows import used_rows
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.imbalance import more_than_two_values
from gpsvar.numerics.threads import one_thread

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
class Intake:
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
) -> Intake:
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
    return Intake(sample, mean_matrix, variance_matrix, used.extras)


def _is_dose(values: Any) -> bool:
    return values.dtype.kind in "fiu" and more_than_two_values(values)


def _has_several_levels(values: Any) -> bool:
    return as_binary(values) is None and len(categorize(values).categories) > 2


def read_arrays(endog: Any, exog: Any, options: RowOptions, **reading: Any) -> Intake:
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


def expressions_of(formulas: Iterable[Formula], frame: pd.DataFrame) -> dict[str, Expression]:
    """The factors on the right sides, by their code."""
    expressions: dict[str, Expression] = {}
    for formula in formulas:
        expressions |= {code: Expression(code, frame) for term in formula.terms for code in term}
        for code in set(formula.mentioned).difference(expressions, *formula.response):
            Expression(code, frame)  # a misspelt name after "-" would otherwise leave its column in
    return expressions


def columns_of(expressions: Iterable[Expression]) -> list[Hashable]:
    return list(dict.fromkeys(name for expression in expressions for name in expression.columns))


def _variance_formula(variance: str, frame: pd.DataFrame, not_in_dot: list[Hashable]) -> Formula:
    formula = parse(variance, frame.columns, not_in_dot)
    if formula.response or not formula.terms:
        raise InputError(f'A variance formula has terms and no left side, as in "~ age + sex", unlike {variance!r}.')
    return formula
