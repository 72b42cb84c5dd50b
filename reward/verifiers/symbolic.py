"""Equality by sympy and math-verify, set to be strict. It has no time limit: call it through `symbolic_process`."""

from collections.abc import Callable, Sequence
from typing import Any

import math_verify  # type: ignore[import-untyped]
import sympy  # type: ignore[import-untyped]

from reward.verifiers.forms import has_form
from reward.verifiers.latex import IMAGINARY_UNIT, exact, parse

_DIGITS = 30


def equal(answer: str, truth: str, forms: Sequence[str] = ()) -> bool:
    try:
        given = parse(answer)
        wanted = parse(truth)
        if not _same(given, wanted):
            return False
        if not isinstance(given, sympy.Expr | sympy.MatrixBase):
            return True
        variables = given.free_symbols - {IMAGINARY_UNIT}
        if forms and variables and not wanted.free_symbols:
            return False  # Such as `\sin^2 x+\cos^2 x` for 1.
        return all(has_form(answer, form) or not has_form(truth, form) for form in forms)
    except Exception:  # sympy raises all kinds on nonsense, and MemoryError at the process's limit.
        return False


def _same(answer: Any, truth: Any) -> bool:
    if _relations(answer) and _relations(truth):
        is_solved = _is_solved(answer) or not _is_solved(truth)
        return is_solved and _pair_up(_relations(answer), _relations(truth), _same_relation)
    if _relations(answer) and not _is_solved(answer):
        return False
    variables = [tree.free_symbols for tree in (answer, truth)]
    if isinstance(truth, sympy.FiniteSet) and all(variables) and variables[0] != variables[1]:
        return False
    answer = _value(answer)
    truth = _value(truth)
    if isinstance(answer, sympy.Set) and isinstance(truth, sympy.Set):
        return _same_set(answer, truth)
    if isinstance(answer, sympy.MatrixBase) and isinstance(truth, sympy.MatrixBase):
        return answer.shape == truth.shape and all(map(_same_expression, answer, truth))
    return isinstance(answer, sympy.Expr) and isinstance(truth, sympy.Expr) and _same_expression(answer, truth)


def _value(tree: Any) -> Any:
    """An inequality stands for its solutions, and `x<1 or x>2`, which is parsed as a set of two, for their union."""
    if isinstance(tree, sympy.FiniteSet) and all(map(_relations, tree.args)):
        return sympy.Union(*map(_value, tree.args))
    if relations := _relations(tree):
        return sympy.Intersection(*map(_solutions, relations))
    return exact(tree)


def _solutions(relation: Any) -> Any:
    return relation.func(exact(relation.lhs), exact(relation.rhs)).as_set()


def _relations(tree: Any) -> list[Any]:
    parts = tree.args if isinstance(tree, sympy.And) else [tree]
    return [part for part in parts if isinstance(part, sympy.Rel)]


def _is_solved(tree: Any) -> bool:
    """Like `x=2` or `1<x<2`, and unlike `2x=4`."""
    return len(tree.free_symbols) == 1 and all(each.lhs.is_Symbol or each.rhs.is_Symbol for each in _relations(tree))


def _greater_side_first(relation: Any) -> Any:
    return relation.reversed if relation.rel_op in ("<", "<=") else relation


def _same_relation(answer: Any, truth: Any) -> bool:
    """One is a multiple of the other. To compare solutions would make any two without solutions equal."""
    answer = _greater_side_first(answer)
    truth = _greater_side_first(truth)
    if answer.rel_op != truth.rel_op:
        return False
    given = exact(answer.lhs) - exact(answer.rhs)
    wanted = exact(truth.lhs) - exact(truth.rhs)
    if not wanted.free_symbols:
        return _same_expression(exact(answer.lhs), exact(truth.lhs)) and _same_expression(given, wanted)
    if truth.rel_op in (">", ">="):
        ratio = sympy.simplify(given / wanted)
        return bool(ratio.is_number and ratio.is_positive)
    ratio = sympy.simplify(sympy.numer(sympy.together(given)) / sympy.numer(sympy.together(wanted)))
    return bool(ratio.is_number and ratio.is_nonzero)


def _same_set(answer: Any, truth: Any) -> bool:
    if isinstance(answer, sympy.Interval) and isinstance(truth, sympy.Interval):
        same_ends = (answer.left_open, answer.right_open) == (truth.left_open, truth.right_open)
        return same_ends and _same_expression(answer.start, truth.start) and _same_expression(answer.end, truth.end)
    if isinstance(answer, sympy.Union) and isinstance(truth, sympy.Union):
        return _pair_up(answer.args, truth.args, _same_set)
    if isinstance(answer, sympy.FiniteSet) and isinstance(truth, sympy.FiniteSet):
        return _pair_up(answer.args, truth.args, _same)
    return bool(answer == truth)


def _pair_up(given: Sequence[Any], wanted: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    def is_given(truth: Any) -> bool:
        return any(same(answer, truth) for answer in given)

    return len(given) == len(wanted) and all(map(is_given, wanted))


def _same_expression(answer: Any, truth: Any) -> bool:
    if answer.has(sympy.nan, sympy.zoo):
        return False
    if answer == truth:
        return True
    if (answer - truth).is_Rational or _differ_at_a_point(answer, truth):
        return False
    # Both sides get a term, because math-verify compares a lone number or symbol by its text.
    term = sympy.Dummy()
    return bool(math_verify.verify(truth + term, answer + term, numeric_precision=100, timeout_seconds=None))


def _differ_at_a_point(answer: Any, truth: Any) -> bool:
    """Quick for most wrong answers, and relative, where math-verify takes any two tiny values for equal."""
    symbols = sorted(answer.free_symbols | truth.free_symbols, key=str)
    point = {symbol: sympy.Rational(37 + 10 * place, 29) for place, symbol in enumerate(symbols)}
    given = answer.evalf(2 * _DIGITS, subs=point)
    wanted = truth.evalf(2 * _DIGITS, subs=point)
    if not _is_finite_and_not_zero(given) or not _is_finite_and_not_zero(wanted):
        return False
    return bool(abs(given - wanted) > abs(wanted) / 10**_DIGITS)


def _is_finite_and_not_zero(value: Any) -> bool:
    return bool(value.is_number and value.is_finite and value)
