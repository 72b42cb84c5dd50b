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
        return _is_unworked_product(node)
    if isinstance(node, sympy.Pow):
        is_plain_power = node.base.is_Rational and node.exp.is_Integer
        return _is_rational(node) and not is_plain_power and node.exp != -1
    return False


def _is_unworked_product(product: Any) -> bool:
    """A quotient is parsed as a product with a power of -1. A power of ten is scientific notation."""
    divisors = [factor.base for factor in product.args if factor.is_Pow and factor.exp == -1]
    factors = [factor for factor in product.args if not (factor.is_Pow and factor.base in (10, *divisors))]
    numbers = [factor for factor in factors if _is_rational(factor) and factor not in (1, -1)]
    divides_by_a_ratio = any(_is_rational(divisor) and not exact(divisor).is_Integer for divisor in divisors)
    cancels = bool(divisors) and _is_rational(product) and exact(product).is_Integer
    return len(numbers) > 1 or divides_by_a_ratio or cancels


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
    terms = sympy.Add.make_args(tree)
    expanded_terms = sympy.Add.make_args(exact(tree).expand())
    return len(terms) == len(expanded_terms) and not any(term.atoms(sympy.Add) for term in terms)


def _is_rationalized(text: str) -> bool:
    divisors = [power.base for power in parse(text).atoms(sympy.Pow) if power.exp.is_negative]
    return not any(map(_has_root, divisors))


def _has_root(node: Any) -> bool:
    return any(not power.exp.is_integer for power in node.atoms(sympy.Pow))


_FORMS = {"worked": _is_worked, "factored": _is_factored, "expanded": _is_expanded, "rationalized": _is_rationalized}
