"""Columns that are named after the treatment model: an outcome model's terms, subgroups, person-time and the like.

By then the sample's rows are fixed, so a gap cannot leave a row out. It is filled if the sample fills gaps, and is
otherwise refused.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd

from gpsvar.data.columns import (
    Cleaned,
    Table,
    aligned,
    categorize,
    check_spelling,
    take,
)
from gpsvar.data.errors import InputError, NoColumnError, counted
from gpsvar.data.formula.coding import Coder
from gpsvar.data.formula.expression import Expression, columns_of, expressions_of
from gpsvar.data.formula.history import Histories
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.formula.parsing import Formula, parse, quote
from gpsvar.data.gaps import carrying_notes, count_gaps, filling_notes
from gpsvar.data.rows import identifiers
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray

MAX_SUBGROUPS = 200


def read_terms(
    sample: Sample,
    terms: str | Sequence[str],
    option: str = "terms",
    not_in_dot: Sequence[Hashable] = (),
    *,
    allow_gaps: bool = False,
) -> Matrix:
    """Covariates on the sample's rows, from the right side of a formula or a list of its terms."""
    formula = parse_terms(sample, terms, option, not_in_dot)
    coder = coder_for(
        sample, expressions_of([formula], sample.frame, long=sample.panel is not None), allow_gaps=allow_gaps
    )
    return coder.covariates(formula.terms)


def parse_terms(
    sample: Sample, terms: str | Sequence[str], option: str = "terms", not_in_dot: Sequence[Hashable] = ()
) -> Formula:
    """The formula of some covariates. An error names the `option` that they were passed as."""
    frame = sample.frame
    if not isinstance(terms, str):
        terms = " + ".join(quote(term) if term in frame.columns else str(term) for term in terms)
    formula = parse(terms, frame.columns, [*not_covariates(sample), *not_in_dot])
    if formula.response or not any(formula.terms):
        raise InputError(f'{option}= takes covariates with no left side, as in "~ age + I(age**2)", unlike {terms!r}.')
    return formula


def read_groups(sample: Sample, by: Hashable) -> tuple[Hashable, dict[Any, BoolArray]]:
    """The name of a column, and the rows in each of its subgroups. In long data those are of whole people."""
    name, column = complete_column(sample, by, "by")
    if sample.roles.get(name) == "treatment":
        raise InputError(f"by= cannot be the treatment, {name!r}. Name a column that was fixed before treatment.")
    if sample.panel is not None:
        sample.panel.check_constant("by", name, column)
    groups = categorize(column)
    check_spelling(name, groups, "Clean them first.")
    if len(groups.categories) > MAX_SUBGROUPS:
        raise InputError(
            f"by= takes at most {MAX_SUBGROUPS} subgroups, but {name!r} has {len(groups.categories):,} values. "
            "Group them first, for example with pd.cut."
        )
    return name, {level: groups.codes == code for code, level in enumerate(groups.categories.tolist())}


def complete_column(sample: Sample, given: Any, role: str) -> tuple[Hashable, Any]:
    """The name of a column that may have no gaps, and its values on the sample's rows."""
    column = aligned(sample.frame, given, role)
    values = take(identifiers(column), sample.rows)
    gaps = int(pd.isna(values).sum())
    if gaps:
        raise InputError(_gaps_in_use(column.name, gaps))
    return column.name, values


def _gaps_in_use(name: Hashable, gaps: int) -> str:
    return (
        f"{name!r} is missing in {counted(gaps)} that the design uses. "
        "Fill the gaps, or drop those rows before fitting the treatment model."
    )


@contextmanager
def columns_as_copied() -> Iterator[None]:
    """The error for a column that is not found says why a new one would not be."""
    try:
        yield
    except NoColumnError as error:
        raise InputError(
            f"{error} The data were copied when the treatment model was built, so a column added since then is "
            "not among them. Add it first, and build the model again."
        ) from None


def not_covariates(sample: Sample) -> list[Hashable]:
    """The columns in use that a "." in a later formula does not stand for."""
    return [name for name, role in sample.roles.items() if role != "covariate"]


def coder_for(
    sample: Sample, expressions: dict[str, Expression], *, allow_gaps: bool = False, carried: Collection[Hashable] = ()
) -> Coder:
    """What builds matrices from these factors on the sample's rows.

    In long data, some columns may be `carried` over their gaps even if the sample fills none.
    """
    table = cleaned_columns(sample, columns_of(expressions.values()))
    histories = sample.histories(carried)
    if histories is not None:
        check_complete_histories(histories, [each for each in expressions.values() if each.history or not allow_gaps])
    elif not (allow_gaps or sample.fills_gaps):
        for name, gaps in count_gaps(table.items()).items():
            raise InputError(f'{_gaps_in_use(name, gaps)} Or fit that model with missing="indicator".')
    return Coder(expressions, table, sample.frame, sample.rows, histories)


def check_complete_histories(histories: Histories, expressions: Iterable[Expression]) -> None:
    """Refuse terms of long data that need a value which is missing, and is not carried forward."""
    for name, rows in histories.unfilled_gaps(expressions).items():
        raise InputError(
            f"{name!r} is missing in {counted(rows.sum())} that the design uses, as for "
            f'{histories.panel.describe(rows)}. Fill the gaps, or fit the treatment model with missing="indicator", '
            "which carries the last value forward."
        )


def later_filling_notes(sample: Sample, matrices: Iterable[Matrix]) -> tuple[str, ...]:
    """What was filled for some later terms, beyond what the sample's own notes say."""
    columns = [column for matrix in matrices for column in matrix.columns]
    if sample.panel is None:
        names = {name for column in columns for name in column.filled_from}
        notes_on = filling_notes
    else:
        flags = [factor for column in columns if column.marks_gaps for factor, _ in column.parts]
        names = {name for flag in flags for name in flag.expression.sources}
        notes_on = carrying_notes
    later = [name for name in sample.frame.columns if name in names and sample.roles.get(name) != "covariate"]
    return tuple(note for note in notes_on(cleaned_columns(sample, later)) if note not in sample.notes)


def cleaned_columns(sample: Sample, names: Iterable[Hashable]) -> Table:
    """Some columns of the frame, on the sample's rows."""
    return Cleaned.of(sample.frame, names).on(sample.rows)
