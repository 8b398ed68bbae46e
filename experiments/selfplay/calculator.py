"""The answerer's tool. A model writes its input, so it parses that and never runs it."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

LARGEST = 10**15  # numerator or denominator, at every step
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip


def calculate(expression: str) -> str:
    """Exact arithmetic on a parsed tree. Anything else, or a number that is too large, gives "error"."""

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int() | float()):
                result = Fraction(str(ast.get_source_segment(source, node)))  # as written, not as a float
            case ast.UnaryOp(op, operand):
                result = OPERATORS[type(op)](value(operand))
            case ast.BinOp(left, ast.Pow(), right) if (power := value(right)).denominator == 1 and abs(power) < 64:
                result = value(left) ** power.numerator
            case ast.BinOp(left, op, right):
                result = Fraction(OPERATORS[type(op)](value(left), value(right)))
            case _:
                raise ValueError
        if max(abs(result.numerator), result.denominator) > LARGEST:
            raise OverflowError
        return result

    source = expression.strip().replace("^", "**")
    try:
        if re.fullmatch(r"[0-9 .+\-*/%()]{1,200}", source):
            return str(value(ast.parse(source, mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ArithmeticError):
        pass
    return "error"
