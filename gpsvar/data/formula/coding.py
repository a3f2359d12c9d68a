"""From terms to columns, in two codings.

A model gets patsy's contrasts, less any column that the others make up. The covariates, which balance tables and
searches work on, get a dummy for every level, so that nothing depends on which is the reference.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import patsy

from gpsvar.data.columns import Table
from gpsvar.data.errors import InputError, listed, warn
from gpsvar.data.formula.expression import Expression
from gpsvar.data.formula.factor import Factor, Flag, HistoryFlag, read_factor
from gpsvar.data.formula.history import Histories
from gpsvar.data.formula.limits import check_columns, check_dense_columns
from gpsvar.data.formula.matrix import FEWEST_SPARSE, Assembler, Column, ColumnPart, Matrix
from gpsvar.data.formula.parsing import Term
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.linalg import Square, cross, gram, independent_columns, product, solve
from gpsvar.numerics.matrices import is_sparse
from gpsvar.numerics.moments import more_than_two_values

ROUNDING = 1e-12  # of a sum of doubles, relative to its terms, with room to spare


class Coder:
    """Evaluates each factor once, on the rows in use, and builds matrices from them."""

    def __init__(
        self,
        expressions: Mapping[str, Expression],
        table: Table,
        frame: pd.DataFrame,
        rows: IntArray,
        histories: Histories | None = None,
    ) -> None:
        """The `table` has the data's columns. In long data, `histories` adds those that are computed by person."""
        if histories is not None:
            table = ChainMap(histories.table(filter(histories.is_needed_by, expressions.values())), table)  # type: ignore[arg-type]
        self._histories = histories
        self._frame = frame
        self._rows = rows
        self._factors: dict[str, Factor] = {}
        self._values: dict[Factor, Any] = {}
        self._contrasts: dict[str, Any] = {}
        self._redundant: set[str] = set()  # the names of columns and of whole terms that a model left out
        self.notes: list[str] = []

        is_wide = len(expressions) >= FEWEST_SPARSE
        for code, expression in expressions.items():
            factor, values, contrast = read_factor(expression, table, frame)
            self._add(code, factor, _compact(values) if is_wide and factor.levels is None else values, contrast)

        self._flags = {name: Flag.of(name, frame) for name in self._filled([tuple(expressions)])}
        for flag in self._flags.values():
            self._add(flag.expression.code, flag, flag.values(table, table), contrast=None)
        self._history_flags = {code: self._add_history_flags(each, expressions) for code, each in expressions.items()}
        self._assembler = Assembler(self._values, len(rows))

    def model(self, terms: Sequence[Term], fewest_flagged: int = 1, *, dense: bool = False) -> Matrix:
        """A model's matrix, without the columns that are constant or collinear.

        A number with at least `fewest_flagged` gaps gets a flag for them.
        """
        self._check_size(terms)
        columns = self._contrast_columns([*terms, *self._flag_terms(terms, fewest_flagged)])
        if len(self._rows) <= len(columns):
            raise InputError(
                f"A model needs more rows than parameters, but there are {len(self._rows):,} complete rows for "
                f"{len(columns):,} parameters. Use fewer terms, or more data."
            )
        whole = self._matrix(columns, dense=dense)
        keep = _needed_columns(whole)
        kept = whole.select(keep)

        # Columns that are missing together have the same flag, which the caller did not write and need not hear of.
        lost_columns = [columns[j].name for j in np.flatnonzero(~keep) if not columns[j].is_added]
        lost_terms = [":".join(term) for term in terms if term and ":".join(term) not in kept.terms]
        never_coded = [name for name in lost_terms if name not in whole.terms]
        if lost_columns or never_coded:
            names = dict.fromkeys(lost_columns + never_coded)
            self.notes.append(warn(f"Left out {listed(names)}: constant, or a combination of other terms."))
        self._redundant.update(lost_columns, lost_terms)
        return kept

    def covariates(self, terms: Sequence[Term], model: Matrix | None = None) -> Matrix:
        """The terms with a dummy for every level, less what is constant or what a model found redundant.

        If those are the columns of the `model`, they share its memory.
        """
        self._check_size(terms)
        terms = [*terms, *self._flag_terms(terms)]
        terms = [term for term in terms if term and ":".join(term) not in self._redundant]
        columns = [column for term in terms for column in self._level_columns(term)]
        columns = [column for column in columns if column.name not in self._redundant]

        if model is not None and [column.name for column in columns] == model.names[1:]:
            shared = Matrix(model.values[:, 1:], tuple(columns), self._frame, self._rows, self._histories)
            return shared.select(~model.standardized.constant[1:])
        return self._matrix(columns).varying()

    def _add(self, code: str, factor: Factor, values: Any, contrast: Any) -> None:
        self._factors[code] = factor
        self._values[factor] = values
        self._contrasts[code] = contrast

    def _add_history_flags(self, expression: Expression, written: Mapping[str, Expression]) -> list[str]:
        """Add the flags that a factor of long data brings with it, and give their codes."""
        if self._histories is None:
            return []
        flags = self._histories.flags(expression)
        for flag in flags:
            if any(flag.code in each.sources for each in written.values()):
                raise InputError(
                    f"A formula with a lag gets a flag {flag.code!r} by itself. Leave that column out, or rename it."
                )
            if flag.code not in self._factors:
                values = self._histories.table([flag])[flag.code]
                self._add(flag.code, HistoryFlag(flag, None, 1), values[:, None], contrast=None)
        return [flag.code for flag in flags]

    def _filled(self, terms: Sequence[Term]) -> list[Hashable]:
        """The columns with gaps behind the numeric factors of some terms."""
        numeric = [self._factors[code] for term in terms for code in term if self._factors[code].levels is None]
        return list(dict.fromkeys(name for factor in numeric for name in factor.fills))

    def _flag_terms(self, terms: Sequence[Term], fewest: int = 1) -> list[Term]:
        """A term for each flag that goes with some terms, if it marks at least the `fewest` rows."""
        codes = [self._flags[name].expression.code for name in self._filled(terms)]
        codes += dict.fromkeys(flag for term in terms for code in term for flag in self._history_flags[code])
        return [(code,) for code in codes if self._values[self._factors[code]].sum() >= fewest]

    def _matrix(self, columns: Sequence[Column], *, dense: bool = False) -> Matrix:
        bases = np.full(len(columns), np.nan) if dense else self._assembler.bases(columns)
        check_dense_columns(len(self._rows), int(np.isnan(bases).sum()))
        return Matrix(self._assembler.matrix(columns, bases), tuple(columns), self._frame, self._rows, self._histories)

    def _check_size(self, terms: Sequence[Term]) -> None:
        """By the fewest columns that the terms could make. A factor with a contrast of its own is not the largest."""
        widths = {code: max(f.width - (f.levels is not None), 1) for code, f in self._factors.items()}
        sizes = {term: math.prod(widths[code] for code in term) for term in terms}
        coded = (code for term in terms for code in term if self._has_dummies(code))
        largest = max(coded, key=widths.__getitem__, default=None)
        check_columns(sum(sizes.values()), sum(size for term, size in sizes.items() if largest not in term))

    def _has_dummies(self, code: str) -> bool:
        """Whether a factor has levels, and the default contrast against a reference."""
        contrast = self._contrasts[code]
        plain = contrast is None or contrast is patsy.Treatment or type(contrast) is patsy.Treatment
        return plain and self._factors[code].levels is not None

    def _is_plain(self, term: Term) -> bool:
        """Whether a term is a bare numeric column with more than two values."""
        factor = self._factors[term[0]] if len(term) == 1 else None
        if factor is None or factor.levels is not None or not factor.expression.bare:
            return False
        return more_than_two_values(self._values[factor][:, 0])

    def _contrast_columns(self, terms: Sequence[Term]) -> list[Column]:
        """A model's columns, in patsy's order and with its names."""
        design = self._design_info(terms)
        names = iter(design.column_names)
        columns = []
        for term, subterms in design.term_codings.items():
            plain = self._is_plain(tuple(factor.name() for factor in term.factors))
            for subterm in subterms:
                choices = [
                    self._contrast_parts(stand_in.name(), subterm.contrast_matrices.get(stand_in))
                    for stand_in in subterm.factors
                ]
                for parts in itertools.product(*reversed(choices)):  # patsy runs through the leftmost factor fastest
                    columns.append(Column(next(names), term.name(), parts, plain))
        return columns

    def _design_info(self, terms: Sequence[Term]) -> patsy.DesignInfo:
        """Let patsy choose and name the contrasts, from stand-ins that have the factors' shapes but no rows."""
        stand_ins, shapes = {}, {}
        for code in dict.fromkeys(itertools.chain(*terms)):
            factor = self._factors[code]
            contrast = self._contrasts[code]
            if self._has_dummies(code):
                contrast = _Dummies(getattr(contrast, "reference", None))
            stand_ins[code] = _StandIn(code, factor.levels is not None, contrast, factor.levels)
            shapes[code] = np.zeros((1, factor.width))

        termlist = [patsy.Term([stand_ins[code] for code in term]) for term in terms]
        try:
            return patsy.design_matrix_builders([termlist], lambda: [shapes], patsy.EvalEnvironment([]))[0]
        except (patsy.PatsyError, TypeError, ValueError) as error:
            asked = [code for code in stand_ins if self._contrasts[code] is not None]
            raise InputError(f"Cannot make the contrasts of {listed(asked)}: {error}.") from None

    def _contrast_parts(self, code: str, contrast: patsy.ContrastMatrix | None) -> list[ColumnPart]:
        """What a factor gives to a term: each numeric column, each dummy, or each column of its contrast."""
        factor = self._factors[code]
        if contrast is None:
            return [(factor, j) for j in range(factor.width)]
        if self._has_dummies(code):
            return [(factor, level) for level in contrast.matrix[0].tolist()]
        return [(factor, numbers) for numbers in contrast.matrix.T]

    def _level_columns(self, term: Term) -> list[Column]:
        """A term's columns, with a dummy for every level. Of two levels the second is enough."""
        choices = [_labelled_parts(self._factors[code]) for code in term]
        plain = self._is_plain(term)
        name = ":".join(term)
        factor = self._factors[term[0]]
        if len(term) == 1 and len(factor.levels or ()) == 2 and not factor.fills:  # the same as a 0/1 column
            (first, _), (second, part) = choices[0]
            return [Column(second, name, (part,), complement=first)]
        return [
            Column(":".join(label for label, _ in parts), name, tuple(part for _, part in parts), plain)
            for parts in itertools.product(*choices)
        ]


def _compact(numbers: FloatArray) -> Any:
    """Flags and small counts in one byte each."""
    if np.abs(numbers).max() >= 128:
        return numbers
    small = numbers.astype(np.int8)
    return small if np.array_equal(small, numbers) else numbers


def _labelled_parts(factor: Factor) -> list[tuple[str, ColumnPart]]:
    code = factor.expression.code
    if factor.levels is not None:
        return [(f"{code}[{level}]", (factor, j)) for j, level in enumerate(factor.levels)]
    return [(f"{code}[{j}]" if factor.width > 1 else code, (factor, j)) for j in range(factor.width)]


class _StandIn(patsy.LookupFactor):
    __hash__ = object.__hash__  # patsy would hash all the levels again for each column


@dataclass(frozen=True)
class _Dummies:
    """patsy's Treatment, without its matrix of levels by levels. Each column holds the position of its level."""

    reference: Any

    def code_with_intercept(self, levels: Sequence[Any]) -> patsy.ContrastMatrix:
        return self._coded(levels, list(range(len(levels))), "")

    def code_without_intercept(self, levels: Sequence[Any]) -> patsy.ContrastMatrix:
        positions = list(range(len(levels)))
        reference = 0 if self.reference is None else self.reference
        if self.reference in levels:
            reference = levels.index(reference)
        elif not isinstance(reference, int) or not -len(levels) <= reference < len(levels):
            raise ValueError(f"the reference {reference!r} is not among the levels, {listed(levels)}")
        del positions[reference]
        return self._coded(levels, positions, "T.")

    @staticmethod
    def _coded(levels: Sequence[Any], positions: list[int], prefix: str) -> patsy.ContrastMatrix:
        names = [f"[{prefix}{levels[j] if isinstance(levels[j], str) else repr(levels[j])}]" for j in positions]
        return patsy.ContrastMatrix(np.broadcast_to(np.array(positions, int), (len(levels), len(positions))), names)


def _needed_columns(matrix: Matrix) -> BoolArray:
    """Which columns are no combination of those before them."""
    products = gram(matrix.standardized, np.ones(len(matrix.values)))
    keep = independent_columns(products)
    constant = matrix.standardized.constant
    keep[1:] &= ~(constant[1:] & constant[:1])  # a second constant, which differs from the first by rounding alone
    _check_redundant(matrix, keep, products)
    return keep


def _check_redundant(matrix: Matrix, keep: BoolArray, products: Square) -> None:
    """Refuse to leave out a column that only seems to be a combination of the others, as the cube of a year does.

    `products` is the standardized X'X.
    """
    scaled = matrix.standardized
    sizes = np.hypot(1, scaled.center / scaled.scale)  # of the raw values, on which the rounding depends
    in_use = {name for column, kept in zip(matrix.columns, keep, strict=True) if kept for name in column.made_of}
    for j in np.flatnonzero(~keep & ~scaled.constant & ~is_sparse(matrix.values)):
        column = matrix.columns[j]
        if all(factor.levels is not None for factor, _ in column.parts):
            continue
        # A term computed here is exact. A stored column may have been rounded, by an amount known only if it is whole.
        computed = column.made_of <= in_use
        if not computed and np.any(matrix.values[:, j] % 1):
            continue
        coef, residual = _regress(matrix, int(j), keep, products)
        of_arithmetic = ROUNDING * np.abs(coef) @ sizes
        of_storage = 0 if computed else 1 / scaled.scale[j]
        if residual > max(of_arithmetic, of_storage):
            raise InputError(
                f"{column.name!r} is too close to a combination of the other terms to be fitted, but it is not one, so "
                "leaving it out would change the model. For powers or products of a number far from zero, such as a "
                "year, write poly(year, 3) or center(year). Otherwise look for a wild value, or take the term out."
            )


def _regress(matrix: Matrix, j: int, keep: BoolArray, products: Square) -> tuple[FloatArray, float]:
    """The combination of column j and the kept ones that is nearest to zero, and its root mean square."""
    scaled = matrix.standardized
    kept = np.flatnonzero(keep)
    coef = 1.0 * (np.arange(len(keep)) == j)
    gradient = products @ coef
    for _ in range(3):  # iterative refinement, since the cross-products have lost half the digits
        coef[keep] -= solve(products[kept][:, kept], gradient[keep])
        residuals = product(scaled, coef)
        gradient = cross(scaled, residuals)
    return coef, float(np.sqrt(residuals @ residuals / len(residuals)))
