"""Whether an expression is in a form that a question can ask for. An answer needs only the forms that its truth has."""

import re
from typing import Any

import sympy  # type: ignore[import-untyped]

from reward.verifiers.latex import exact, parse

# The parser works some of these out, so the tree does not show them.
_OPERATOR = re.compile(
    r"binom|choose|gcd|lcm|floor|ceil|sum|prod|int|lim|max|min|det|vmatrix|mod|sin|cos|tan|sec|csc|cot|log|ln|\|"
)


def has_form(text: str, form: str) -> bool:
    return bool(_FORMS[form](text))


def _is_worked(text: str) -> bool:
    r"""No arithmetic is left, unlike in `347*89`, `\sqrt{144}` or `\gcd(4,6)`. A power or a factorial may stay."""
    tree = parse(text)
    if _OPERATOR.search(text) and not exact(tree).free_symbols:
        return False
    return not any(_is_arithmetic(node) for node in sympy.preorder_traversal(tree))


def _is_arithmetic(node: Any) -> bool:
    if isinstance(node, sympy.Add):
        return sum(map(_is_rational, node.args)) > 1
    if isinstance(node, sympy.Mul):
        divisors = [factor.base for factor in node.args if factor.is_Pow and factor.exp == -1]
        factors = [factor for factor in node.args if not (factor.is_Pow and factor.args[0] in (10, *divisors))]
        numbers = [factor for factor in factors if _is_rational(factor) and factor not in (1, -1)]
        divides_by_a_ratio = any(_is_rational(each) and not exact(each).is_Integer for each in divisors)
        cancels = bool(divisors) and _is_rational(node) and exact(node).is_Integer
        return len(numbers) > 1 or divides_by_a_ratio or cancels
    if isinstance(node, sympy.Pow):
        return _is_rational(node) and not (node.base.is_Rational and node.exp.is_Integer) and node.exp != -1
    return False


def _is_rational(node: Any) -> bool:
    return not node.free_symbols and bool(exact(node).is_Rational)


def _is_factored(text: str) -> bool:
    for factor in sympy.Mul.make_args(parse(text)):
        base = exact(factor.as_base_exp()[0])
        if base.is_Add:
            constant, parts = sympy.factor_list(base)
            if abs(constant) != 1 or sum(power for _, power in parts) > 1:
                return False
    return True


def _is_expanded(text: str) -> bool:
    tree = parse(text)
    return len(sympy.Add.make_args(tree)) == len(sympy.Add.make_args(exact(tree).expand())) and not any(
        term.atoms(sympy.Add) for term in sympy.Add.make_args(tree)
    )


def _is_rationalized(text: str) -> bool:
    divisors = [power.base for power in parse(text).atoms(sympy.Pow) if power.exp.is_negative]
    return all(power.exp.is_integer for divisor in divisors for power in divisor.atoms(sympy.Pow))


_FORMS = {"worked": _is_worked, "factored": _is_factored, "expanded": _is_expanded, "rationalized": _is_rationalized}
