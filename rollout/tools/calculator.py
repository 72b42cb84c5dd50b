"""A calculator tool. It reads arithmetic only, and runs no code."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rollout.tools.base import function_tool

_MAX_CHARACTERS = 500
_MAX_BITS = 4000
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


@function_tool
def calculator(expression: str) -> str:
    """Evaluates an arithmetic expression.

    Args:
        expression: Numbers, + - * / // % ** and parentheses, such as (2 + 3) * 4.
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {_MAX_CHARACTERS} characters")
    try:
        value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if value.denominator == 1:
        return str(value.numerator)
    return f"{float(value):.12g}"


def _evaluate(node: ast.AST) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return _bounded(Fraction(repr(node.value)))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return Fraction(_OPERATORS[type(node.op)](_evaluate(node.operand)))
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _apply(node.op, _evaluate(node.left), _evaluate(node.right))
    raise ValueError("only numbers, + - * / // % ** and parentheses are allowed")


def _apply(operation: ast.operator, left: Fraction, right: Fraction) -> Fraction:
    is_exact_power = isinstance(operation, ast.Pow) and right.denominator == 1
    if is_exact_power and (_bits(left) - 1) * abs(right) > _MAX_BITS:  # Known before it is worked out.
        raise ValueError("the result is too large")
    result = _OPERATORS[type(operation)](left, right)
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    return _bounded(Fraction(result))


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _bounded(value: Fraction) -> Fraction:
    if _bits(value) > _MAX_BITS:
        raise ValueError("the result is too large")
    return value
