"""Parses tidied LaTeX with math-verify's parser, and mends what that reads otherwise than a person does."""

import re
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy  # type: ignore[import-untyped]
from math_verify import LatexNormalizationConfig  # type: ignore[import-untyped]

_NORMALIZATION = LatexNormalizationConfig(basic_latex=True, malformed_operators=True, nits=True, boxed="none")
_INTEGER = r"(?<![\w^.])(?<![a-z] )(\d+)"
_SCRIPTS = r"(?:[_^](?:\w|\{[^{}]*\}))*"
_VARIABLE = r"(?<![\\A-Za-z])(?!ln|[fgh]\()[A-Za-z]{1,2}|\\(?:pi|alpha|beta|delta|theta|lambda|omega)"
_MENDED = {
    r"\^\{\\prime ?\\prime\}|''": "_{pp}",  # It drops primes.
    r"\^\{?\\prime\}?|'": "_{p}",
    r"(?<![\\A-Za-z])(?:np\.)?((?:arc)?(?:sin|cos|tan)|log|ln|exp|pi)(?![A-Za-z])": r"\\\1 ",
    _INTEGER + r" (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    _INTEGER + r"(?=[({]|\\(?:binom|lfloor|lceil|gcd))": r"\1\\cdot",  # It reads `2(3)` as the mixed number 5.
    rf"((?:{_VARIABLE}){_SCRIPTS}) ?(?=\((?!0\))[^,]*\))": r"\1\\cdot",  # It reads `n(n+1)` as a function's value.
    r"_\{\\([A-Za-z]+)\}": r"_{\\text{\1}}",
    r"\\gamma(?![A-Za-z])": r"\\varrho ",  # It reads these three as constants, so rare letters stand in for them.
    r"(?<![\\A-Za-z])E": r"\\Upsilon ",
    r"(?<![\\A-Za-z])I": r"\\Xi ",
    r",(?=\d)": ", ",
}
_TWO_NUMBERS = re.compile(_INTEGER + r" \d")
IMAGINARY_UNIT = sympy.Symbol("i", real=True)  # As it is parsed.


@lru_cache(maxsize=1024)
def parse(text: str) -> Any:
    """The tree as it is written, with nothing worked out. It raises on what is no formula."""
    for pattern, replacement in _MENDED.items():
        text = re.sub(pattern, replacement, text)
    if _TWO_NUMBERS.search(text):
        raise ValueError("two numbers side by side")
    conversion = ConversionConfig(lowercase_symbols=False)
    return latex2sympy(text, is_real=True, normalization_config=_NORMALIZATION, conversion_config=conversion)


def exact(tree: Any) -> Any:
    """An expression's value. Decimals become ratios, because math-verify rounds them to six places."""
    ratios = {number: sympy.Rational(str(number)) for number in tree.atoms(sympy.Float)}
    # In `dx/dt`, x is no function of t, and the derivative would be 0.
    rates = {rate: sympy.Symbol(str(rate)) for rate in tree.atoms(sympy.Derivative) if rate.expr.is_Symbol}
    return tree.xreplace(ratios | rates | {IMAGINARY_UNIT: sympy.I}).doit()
