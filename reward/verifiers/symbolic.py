"""Equality by math-verify, set to be strict. It has no time limit of its own: call it through `symbolic_process`."""

import re
from functools import lru_cache
from typing import Any

import math_verify  # type: ignore[import-untyped]
import sympy  # type: ignore[import-untyped]

_WHOLE_BOX = math_verify.LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last"
    ),
)
# math-verify reads any two integers side by side as a mixed number: `2(3)` and `2 3` as 5, and `1 1/2` as 2/2.
_INTEGER = r"(?<![\w^.])(?<![a-z] )(\d+)"
_MIXED_NUMBER = re.compile(_INTEGER + r" (\d+)/(\d+)")
_PRODUCT = re.compile(_INTEGER + r"(?=\(\d+\)|\\left\(\d+\\right\)|\{\d+\})")
_TWO_NUMBERS = re.compile(_INTEGER + r" \d")


def equal(answer: str, truth: str) -> bool:
    try:
        # The texts also settle answers that math-verify cannot parse.
        return _parse(answer)[1] == _parse(truth)[1] != "" or equal_values(answer, truth)
    except Exception:  # sympy raises all kinds on nonsense, and MemoryError at the process's limit.
        return False


def equal_values(answer: str, truth: str) -> bool:
    answer_value = _parse(answer)[0]
    truth_value = _parse(truth)[0]
    if answer_value is None or truth_value is None:
        return False
    # At the default precision, any two values below 1e-15 are equal.
    same = math_verify.verify(truth_value, answer_value, numeric_precision=100, timeout_seconds=None)
    return bool(same) and not _known_to_differ(answer_value, truth_value)


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Any, str]:
    """The value, or None, and math-verify's normalised text. Only the whole text counts, never a number inside it."""
    text = _PRODUCT.sub(r"\1\\cdot", _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", text))
    if _TWO_NUMBERS.search(text):
        return None, text
    found = math_verify.parse(f"\\boxed{{{text}}}", [_WHOLE_BOX], extraction_mode="first_match", parsing_timeout=None)
    value = next((_exact(item) for item in found if not isinstance(item, str)), None)
    return value, next((item for item in found if isinstance(item, str)), "")


def _exact(value: Any) -> Any:
    """Decimals become ratios, because math-verify rounds a decimal to six places before it compares."""
    if not value.has(sympy.Float):
        return value
    if isinstance(value, sympy.And):  # A chain of relations, whose written order matters.
        return value.func(*map(_exact, getattr(value, "_unsorted_args", value.args)))
    if isinstance(value, sympy.Rel):
        return value.func(*map(_exact, value.args), evaluate=False)
    return value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)})


def _known_to_differ(first: Any, second: Any) -> bool:
    """Pairs that math-verify accepts: a set with a tuple or an interval, and two tiny ratios."""
    for one, other in ((first, second), (second, first)):
        if isinstance(one, sympy.FiniteSet) and isinstance(other, sympy.Tuple | sympy.Interval):
            return True
    if isinstance(first, sympy.Expr) and isinstance(second, sympy.Expr) and first != second:
        difference = first.doit() - second.doit()
        return bool(difference.is_Rational and difference != 0)
    return False
