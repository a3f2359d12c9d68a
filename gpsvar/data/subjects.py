"""What a factor of a formula is about."""

import ast
from collections.abc import Hashable

from gpsvar.data.expression import Expression


def subject(expression: Expression) -> Hashable:
    """The column, if the expression is that alone or declares it a factor, as ``C(x)`` does. Otherwise its code."""
    if expression.bare:
        return expression.columns[0]
    match ast.parse(expression.code, mode="eval").body:
        case ast.Call(ast.Name("C" | "factor"), [ast.Name() | ast.Call(ast.Name("Q")), *_]):
            return expression.columns[0]
    return expression.code
