"""One factor of a formula, such as ``log(age)``: the columns that it uses, and its values.

Its code is rewritten once, so that it names only the frame's columns, the formula functions and what it took from the
caller's namespace. It then means the same on new data, and after pickling.
"""

import ast
import builtins
import copy
import datetime
import difflib
import inspect
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable
from numbers import Integral
from types import LazyImportType
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np
import pandas as pd
from patsy import EvalEnvironment, EvalFactor, PatsyError

from gpsvar.data.columns import (
    Table,
    as_numbers,
    categorize,
    clean,
    find,
    unmasked,
)
from gpsvar.data.errors import InputError, caller, counted, listed, suggestion
from gpsvar.data.formula.functions import FUNCTIONS, Categories
from gpsvar.data.formula.parsing import R_FUNCTIONS, Formula, quote
from gpsvar.numerics.parallel import pickled

_LOGIC = "Put each comparison in parentheses and join them with & or |, as in I((age > 30) & (smoker == 1))."


HISTORY_FUNCTIONS = ("lag", "cumsum", "cummean", "baseline")
# Methods of pandas and numpy that run down the rows, and so from one person into the next.
_ACROSS_ROWS = {
    "shift", "diff", "pct_change", "cumsum", "cumprod", "cummax", "cummin", "ffill", "bfill", "rolling", "expanding",
    "ewm", "roll", "accumulate",
}  # fmt: skip


class HistoryCall(NamedTuple):
    """A column that is computed within each person of long data, such as ``lag(x, 2)``."""

    function: str
    argument: Expression | None = None
    periods: int = 1


class Expression:
    """A factor's code, bound to the frame's columns and to what it uses of the caller's namespace.

    In `long` data each call such as ``lag(x)`` counts among its `columns`, and `history` says how to compute it.
    """

    def __init__(self, code: str, frame: pd.DataFrame, *, long: bool = False) -> None:
        self.code = code
        binder = _Binder(frame, long=long)
        try:
            tree = binder.visit(ast.parse(code, mode="eval").body)
        except SyntaxError:
            raise InputError(
                f"Cannot read the term {code!r}. Join terms with +, and put a column name that has spaces or "
                "signs in it between backticks."
            ) from None
        self.columns = tuple(binder.columns)
        if not self.columns:
            raise InputError(f"The term {code!r} uses no column of the data. {suggestion(code, frame.columns)}")
        self.bare = isinstance(tree, ast.Name)
        self.label = str(self.columns[0]) if self.bare else code
        self._source = ast.unparse(tree)
        self._names = binder.names
        self.history = binder.history

    @classmethod
    def of_column(cls, name: Hashable, call: HistoryCall | None = None) -> Self:
        """One column alone: of the data, or the result of a `call`."""
        expression = cls.__new__(cls)
        expression.code = quote(name) if call is None else str(name)
        expression.label = str(name)
        expression.columns = (name,)
        expression.bare = True
        expression.history = {} if call is None else {name: call}
        return expression

    def parts(self) -> list[Expression]:
        """Each of its columns alone."""
        return [Expression.of_column(name, self.history.get(name)) for name in self.columns]

    def sources_outside(self, *functions: str) -> list[Hashable]:
        """The data's own columns behind it, but for those that it reaches only through these functions."""
        names: list[Hashable] = []
        for name in self.columns:
            call = self.history.get(name)
            if call is None:
                names.append(name)
            elif call.argument is not None and call.function not in functions:
                names += call.argument.sources_outside(*functions)
        return list(dict.fromkeys(names))

    @property
    def sources(self) -> list[Hashable]:
        """The data's own columns behind it."""
        return self.sources_outside()

    @property
    def current(self) -> list[Hashable]:
        """Those of them whose value in a row's own period can matter."""
        return self.sources_outside("lag")

    @property
    def has_lag(self) -> bool:
        calls = self.history.values()
        return any(call.function == "lag" or (call.argument is not None and call.argument.has_lag) for call in calls)

    def __getstate__(self) -> bytes:
        return pickled(self.__dict__)  # the caller's functions may be lambdas

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(cloudpickle.loads(state))

    def evaluate(self, table: Table, training: Table | None = None) -> Categories | Any:
        """The values on `table`. Transforms such as ``bs`` learn from `training`, by default the same rows."""
        if self.bare:
            return table[self.columns[0]]
        try:
            with np.errstate(all="ignore"):  # what is not finite gets an error of its own
                result = self._run(table, table if training is None else training)
        except PatsyError as error:
            raise InputError(self._failure(table, error)) from error

        declared = result if isinstance(result, Categories) else None
        values = declared.values if declared else result
        n = len(table[self.columns[0]])
        if isinstance(values, tuple) or np.shape(values)[:1] != (n,) or np.ndim(values) > 2:
            raise InputError(f"The term {self.code!r} must give a value for each of {counted(n)}, and does not.")
        values = np.asarray(values) if np.ndim(values) == 2 else clean(pd.Series(values))
        if not isinstance(values, np.ndarray) and values.isna().any():
            raise InputError(
                f"The term {self.code!r} is undefined in {counted(values.isna().sum())}. "
                "Make it cover them, or drop those rows."
            )
        values = unmasked(values)
        return Categories(values, declared.contrast, declared.levels) if declared else values

    def _run(self, table: Table, training: Table) -> Any:
        """Let patsy's transforms learn from the `training` rows, and then compute the code on the `table`."""
        factor = EvalFactor(f"({self._source})")  # patsy would indent code that starts with ~
        state: dict[str, Any] = {}
        passes = factor.memorize_passes_needed(state, EvalEnvironment([self._names, FUNCTIONS]))
        learned_from = self._variables(training)
        for step in range(passes):
            factor.memorize_chunk(state, step, learned_from)
            factor.memorize_finish(state, step)
        return factor.eval(state, self._variables(table))

    def _variables(self, table: Table) -> dict[str, pd.Series]:
        """Each column as a key, which keeps every digit, and for arithmetic, in which integers would overflow."""
        variables = {}
        for i, name in enumerate(self.columns):
            variables[f"_{i}_key"] = column = pd.Series(table[name], copy=True)
            variables[f"_{i}"] = column.astype(float) if column.dtype.kind in "iu" else column
        return variables

    def _failure(self, table: Table, error: PatsyError) -> str:
        """The message for code that failed, with its likeliest cause."""
        message = f"Cannot compute the term {self.code!r}: {error.__cause__ or error.message}."
        if "&" in self.code or "|" in self.code or "truth value" in message:
            return f"{message} {_LOGIC}"
        try:
            for name in self.columns:
                as_numbers(name, table[name], "argument of arithmetic")
        except InputError as cause:
            return f"{message} {cause}"
        return message


def expressions_of(formulas: Iterable[Formula], frame: pd.DataFrame, *, long: bool = False) -> dict[str, Expression]:
    """The factors on the right sides, by their code."""
    expressions: dict[str, Expression] = {}
    for formula in formulas:
        expressions |= {code: Expression(code, frame, long=long) for term in formula.terms for code in term}
        for code in set(formula.mentioned).difference(expressions, *formula.response):
            Expression(code, frame, long=long)  # a misspelt name after "-" would otherwise leave its column in
    return expressions


def columns_of(expressions: Iterable[Expression]) -> list[Hashable]:
    """The columns of the data that some factors use, each once."""
    return list(dict.fromkeys(name for expression in expressions for name in expression.sources))


def response_of(formula: Formula, frame: pd.DataFrame, role: str, *, long: bool = False) -> Expression:
    """The left side of a formula, which is the treatment or the outcome, as `role` says."""
    if len(formula.response) != 1 or len(formula.response[0]) != 1:
        raise InputError(f'The left side of the formula must be the {role} alone, as in "{role} ~ age + sex".')
    response = Expression(formula.response[0][0], frame, long=long)
    if response.history:
        raise InputError(f"The {role} is of a row's own period, unlike {response.code!r}. Make that a column first.")
    return response


def response_values(expression: Expression, table: Table) -> Any:
    """A left side's values, as one cleaned column."""
    values = expression.evaluate(table)
    if isinstance(values, Categories):
        return categorize(values.values)
    if values.ndim > 1:
        raise InputError(f"The left side of the formula must be one column, and {expression.code!r} is several.")
    return values


def subject(expression: Expression) -> Hashable:
    """The column, if the expression is that alone or declares it a factor, as ``C(x)`` does. Otherwise its code."""
    if expression.bare:
        return expression.columns[0]
    match ast.parse(expression.code, mode="eval").body:
        case ast.Call(ast.Name("C" | "factor"), [ast.Name() | ast.Call(ast.Name("Q")), *_]):
            return expression.columns[0]
    return expression.code


class _Binder(ast.NodeTransformer):
    """Renames columns to _0, _1, …, so that one called ``log`` or ``C`` can never hide a function."""

    def __init__(self, frame: pd.DataFrame, *, long: bool) -> None:
        self.frame = frame
        self.long = long
        self.history: dict[Hashable, HistoryCall] = {}
        self.columns: list[Hashable] = []
        self.names: dict[str, Any] = {}
        user = caller()[0]
        self.scope = ChainMap(user.f_locals, user.f_globals, vars(builtins))

    def _column(self, name: Hashable) -> ast.Name:
        if name not in self.history:
            find(self.frame, name)
        if name not in self.columns:
            self.columns.append(name)
        return ast.Name(f"_{self.columns.index(name)}")

    def _capture(self, node: ast.Name, *, called: bool) -> ast.Name:
        """Resolve a name that is not a column: a formula function, or else something of the caller's."""
        scope = self.scope
        value = scope.get(node.id)
        value = value.resolve() if isinstance(value, LazyImportType) else value
        # The caller's own function outranks ours. Their `C = 1.0` or `from math import log` does not.
        is_callers_function = inspect.isfunction(value) and not str(value.__module__).startswith("patsy")
        is_callers_value = not called and node.id in scope and node.id not in ("np", "pd")
        if node.id in FUNCTIONS and not is_callers_function and not is_callers_value:
            return node

        if called and not callable(value) and node.id in HISTORY_FUNCTIONS:
            raise InputError(
                f"{node.id}() works on the right side of a formula, within each person of long data. Pass id= and "
                "period= to the treatment model, to name the columns that say whose a row is, and of which period."
            )
        if called and not callable(value):
            near = difflib.get_close_matches(node.id, [name for name in FUNCTIONS if name.islower()], n=1)
            hint = f"Did you mean {near[0]!r}?" if near else "Make it a column first, or define the function."
            raise InputError(f"There is no function {node.id!r}. {R_FUNCTIONS.get(node.id, hint)}")
        if node.id not in scope:
            find(self.frame, node.id)  # which refuses it as a misspelt column
        if isinstance(value, np.ndarray | pd.Series | list) and np.shape(value)[:1] == (len(self.frame),):
            raise InputError(
                f"{listed([node.id])} is a variable of yours and not a column, so its rows cannot be matched "
                f"to the data's. Add it as a column: data.assign({node.id}={node.id})."
            )
        self.names[node.id] = copy.copy(value) if isinstance(value, np.ndarray | list | dict | set) else value
        return node

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return self._column(node.id) if node.id in self.frame.columns else self._capture(node, called=False)

    def _history_column(self, function: str, node: ast.Call) -> ast.Name:
        """Take a call such as ``lag(x, 2)`` for a column."""
        name = ast.unparse(node)
        options = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        takes_options = function == "lag" and all(keyword.arg == "k" for keyword in node.keywords)
        if not node.args or len(options) > takes_options:
            usage = "lag(x) or lag(x, k=2)" if function == "lag" else f"{function}(x)"
            raise InputError(f"Cannot read {name!r}. Write {usage}: it works within each person by itself.")

        periods: Any = 1
        match options:
            case [ast.Constant(value)]:
                periods = value
            case [ast.Name(variable)] if variable not in self.frame.columns:
                periods = self.scope.get(variable)
            case [_]:
                periods = None
        if not isinstance(periods, Integral) or isinstance(periods, bool) or int(periods) < 1:
            raise InputError(f"A lag is a whole number of periods, of at least 1, unlike that of {name!r}.")

        argument = Expression(ast.unparse(node.args[0]), self.frame, long=True)
        self.history[name] = HistoryCall(function, argument, int(periods))
        return self._column(name)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self.long and node.attr in _ACROSS_ROWS:
            raise InputError(
                f"In long data, {ast.unparse(node)} would run from one person's rows into the next's. Use lag(x), "
                "cumsum(x), cummean(x) or baseline(x), which stay within a person."
            )
        if getattr(node.value, "id", None) not in ("np", "pd"):
            self.generic_visit(node)
        if node.attr in ("astype", "isin", "map", "replace"):
            node.value = self._as_key(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name):
            return self.generic_visit(node)
        if node.func.id == "Q" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            return self._column(node.args[0].value)
        if self.long and node.func.id in HISTORY_FUNCTIONS:
            return self._history_column(node.func.id, node)
        arguments = [self.visit(argument) for argument in node.args]
        keywords = [self.visit(keyword) for keyword in node.keywords]
        if node.func.id in ("C", "factor"):
            arguments = list(map(self._as_key, arguments))
        return ast.Call(self._capture(node.func, called=True), arguments, keywords)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        # Python reads y > 0 & flag as y > (0 & flag), and R as (y > 0) & flag. A side in parentheses lies further in.
        for side in (node.left, *node.comparators):
            enclosed = side.col_offset != node.col_offset and side.end_col_offset != node.end_col_offset
            if isinstance(getattr(side, "op", None), ast.BitAnd | ast.BitOr) and (len(node.ops) > 1 or not enclosed):
                raise InputError(f"R and Python would group {ast.unparse(node)!r} differently. {_LOGIC}")
        self.generic_visit(node)
        sides = node.left, *node.comparators
        node.left, *node.comparators = (self._through(_dated, self._as_key(side)) for side in sides)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add | ast.Sub):  # True + True is 2, as in R; numpy would make it True
            node.left, node.right = (self._through(_summable, side) for side in (node.left, node.right))
        elif isinstance(node.op, ast.FloorDiv | ast.Mod):  # which take some of a key's digits
            node.left = self._as_key(node.left)
        return node

    def _as_key(self, node: ast.expr) -> ast.expr:
        """A bare column with every digit kept, and anything else as it is."""
        is_column = isinstance(node, ast.Name) and node.id in (f"_{i}" for i in range(len(self.columns)))
        return ast.Name(f"{ast.unparse(node)}_key") if is_column else node

    def _through(self, function: Callable[[Any], Any], node: ast.expr) -> ast.expr:
        """The node, wrapped in a call of the function."""
        self.names[function.__name__] = function
        return ast.Call(ast.Name(function.__name__), [node], [])


def _dated(value: Any) -> Any:
    """Columns of dates are held as timestamps, which pandas will not set against a date."""
    return pd.Timestamp(value) if isinstance(value, datetime.date) else value


def _summable(values: Any) -> Any:
    """An operand that + and - work on as a reader expects: booleans as numbers, and categories as text."""
    if isinstance(values, pd.Series) and isinstance(values.dtype, pd.CategoricalDtype):
        return values.astype(object)
    return 1 * values if np.asarray(values).dtype == bool else _dated(values)
