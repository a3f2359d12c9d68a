"""R-style formulas, respelled for patsy and expanded into terms.

What R has and patsy lacks is refused, with what to write instead.
"""

import ast
import json
import keyword
import math
import re
import sys
import unicodedata
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from patsy import DesignInfo, ModelDesc, PatsyError
from patsy.infix_parser import ParseNode
from patsy.parse_formula import parse_formula

from gpsvar.data.errors import InputError, listed
from gpsvar.data.formula.limits import MAX_BESIDE, check_columns

type Term = tuple[str, ...]  # the code of each factor; none for the intercept

_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
      | `(?P<quoted>[^`]*)`
      | (?<![\w.])(?P<name>[^\W\d][\w.]*)
      | (?<![\w.)\]])(?P<dot>\.)(?![\w.])
      | (?P<foreign>!(?!=)|%in%|%/?%|&&|\|\|)
      | (?P<sign>[~^\n])""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Formula:
    """The two sides of a formula."""

    response: tuple[Term, ...]
    terms: tuple[Term, ...]
    mentioned: tuple[str, ...]  # every factor, even one that was only subtracted


def parse(formula: str, columns: Collection[Hashable], not_in_dot: Collection[Hashable] = ()) -> Formula:
    """Expand a formula on a frame with these columns."""
    if not isinstance(formula, str):
        raise InputError(f'A formula is text such as "dose ~ age + sex", not a {type(formula).__name__}.')
    try:
        return _expand(respell(formula, columns, not_in_dot))
    except InputError:
        raise
    except Exception as error:  # besides PatsyError, patsy's tokenizer fails in many ways on stray signs
        raise InputError(
            f"Cannot read the formula {formula!r}: {getattr(error, 'message', error)}. "
            "Put a column name that has spaces or signs in it between backticks."
        ) from None


def respell(formula: str, columns: Collection[Hashable], not_in_dot: Collection[Hashable] = ()) -> str:
    """Turn backticks, dotted names, ``^`` and a lone ``.`` into patsy's spelling."""
    left_side: set[Hashable] = set()
    past_tilde = False

    def replacement(match: re.Match[str]) -> str:
        nonlocal past_tilde
        kind = match.lastgroup
        text = match[kind or 0]
        if kind == "foreign":
            raise InputError(f"A formula cannot have R's {text}. {R_SIGNS[text]}")
        if kind == "name" and "." in text and text in R_FUNCTIONS and text not in columns:
            raise InputError(f"There is no function {text!r}. {R_FUNCTIONS[text]}")
        if kind == "sign":
            past_tilde |= text == "~"
            return {"^": "**", "\n": " "}.get(text, text)
        if kind == "dot":
            names = [quote(name) for name in columns if name not in left_side and name not in not_in_dot]
            return f"({' + '.join(names or ['1'])})"
        if not past_tilde:
            left_side.add(ast.literal_eval(text) if kind == "string" else text)
        if kind == "quoted" or (kind == "name" and text in columns):
            return quote(text)
        return "factor" if text == "as.factor" else text

    return _TOKEN.sub(replacement, formula)


def quote(name: Hashable) -> str:
    """A column's name as it is written in a formula."""
    if not isinstance(name, str):
        return f"Q({name!r})"
    # Python rewrites some letters in identifiers, such as the micro sign, and patsy reads "inf" as a number.
    reserved = keyword.iskeyword(name) or name == "Intercept" or name.lower() in ("inf", "infinity", "nan")
    bare = name.isidentifier() and not reserved and unicodedata.is_normalized("NFKC", name)
    return name if bare else f"Q({json.dumps(name, ensure_ascii=False)})"


@lru_cache(maxsize=128)
def _expand(formula: str) -> Formula:
    tree = parse_formula(formula)
    if len(tree.args) == 2 and tree.args[0].args:  # patsy would read "after - before" as "after"
        left = formula[: tree.token.origin.start].strip()
        raise InputError(f"The left side of a formula is one column or term. For arithmetic write I({left}).")

    mentioned: list[str] = []
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + len(formula))  # patsy recurses for every "+", and would stop at 300 terms
    try:
        size = _count_terms(tree, mentioned)
        if size > 2 * MAX_BESIDE:  # the count is only a bound; the columns are counted exactly later
            check_columns(size, size)
        description = ModelDesc.from_formula(_regrouped(tree))
    finally:
        sys.setrecursionlimit(limit)

    terms = _as_terms(description.rhs_termlist)
    barred = [code for term in terms for code in term if _has_bar(code)]
    if barred:
        raise InputError(f"Cannot use the term {barred[0]!r}. {R_BAR}")
    return Formula(_as_terms(description.lhs_termlist), terms, tuple(mentioned))


def _as_terms(termlist: list[Any]) -> tuple[Term, ...]:
    return tuple(tuple(factor.code for factor in term.factors) for term in termlist)


def _regrouped(node: ParseNode) -> ParseNode:
    """The same formula, with each long sum of plain terms as a balanced tree. patsy copies a sum at every "+"."""
    plus = node
    last_terms = []
    while node.type == "+" and len(node.args) == 2 and node.args[1].type == "PYTHON_EXPR":
        last_terms.append(node.args[1])
        node = node.args[0]
    first = ParseNode(node.type, node.token, [_regrouped(argument) for argument in node.args], node.origin)

    def summed(parts: list[ParseNode]) -> ParseNode:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        return ParseNode("+", plus.token, [summed(parts[:half]), summed(parts[half:])], plus.origin)

    return summed([first, *reversed(last_terms)])


def _has_bar(code: str) -> bool:
    """Whether a factor has a | outside any call, as lme4's ``(1 | site)`` and fixest's ``x | site`` do."""
    return "|" in code and isinstance(getattr(ast.parse(code, mode="eval").body, "op", None), ast.BitOr)


def _count_terms(node: ParseNode, mentioned: list[str]) -> int:
    """Bound the number of terms without expanding them, and refuse a power that would do nothing."""
    if node.type == "PYTHON_EXPR":
        mentioned.append(node.token.extra)
        return 1
    counts = [_count_terms(argument, mentioned) for argument in node.args]
    if node.type == "**":
        power = node.args[1].token.extra
        if counts[0] == 1:
            base = node.args[0].origin.relevant_code()
            raise InputError(
                f"In a formula, {base}**{power} and {base}^{power} silently mean {base} alone. "
                f"Write I({base}**{power})."
            )
        order = min(int(power), counts[0]) if str(power).isdigit() else 1
        return sum(math.comb(counts[0], k + 1) for k in range(order))
    if node.type in (":", "*"):
        return math.prod(counts) + (sum(counts) if node.type == "*" else 0)
    return sum(counts[:-1] if node.type == "-" else counts)


def read_hypothesis(hypothesis: Any, names: list[str]) -> tuple[Any, Any]:
    """The matrix R and the values q of a hypothesis R·params = q, from any form that statsmodels takes."""
    try:
        constraint = DesignInfo(names).linear_constraint(hypothesis)
    except (PatsyError, ValueError) as error:
        raise InputError(
            f"Cannot read the hypothesis {hypothesis!r}: {getattr(error, 'message', error)}. "
            f"The parameters are {listed(names, 20)}."
        ) from None
    return constraint.coefs, constraint.constants


# What R's formulas have and ours do not, each with what to write instead.
R_SIGNS = {
    "!": 'For "not" write I(x == 0), I(x != "a") or I(~(x > 3)).',
    "%in%": 'Write I(x.isin(["a", "b"])). For nested terms write a / b.',
    "%%": "For a remainder write I(x % 2).",
    "%/%": "For whole division write I(x // 2).",
    "&&": "Write &, with each comparison in parentheses, as in I((age > 30) & (bmi > 25)).",
    "||": "Write |, with each comparison in parentheses. For groups of rows write C(site), or pass cluster=.",
}

_NUMERIC = (
    "A number or a boolean needs no conversion, and I(1 * (x > 3)) is 0 or 1. Convert text with pd.to_numeric, and "
    "give levels their numbers with .map(), in the data."
)
R_FUNCTIONS = {
    "offset": (
        'For a rate, leave it out and pass the time itself, not its log: effect("events", person_time="years"). '
        "A treatment model takes no offset."
    ),
    "relevel": 'Write C(x, Treatment("b")) to make "b" the reference.',
    "cut": "Write pd.cut(x, [0, 18, 65, np.inf]), which is closed on the right as in R.",
    **dict.fromkeys(["as.numeric", "as.integer", "as.double"], _NUMERIC),
    "as.character": "Write C(x) for a level for each value.",
    "is.na": 'Pass missing="indicator" to keep the rows with gaps, and flag them.',
}

R_BAR = (
    "A formula has no random effects, and no | before fixed effects. Write C(site) for a term for each site, and pass "
    'cluster="site" for errors that allow for it. For "or" write I(a | b).'
)
