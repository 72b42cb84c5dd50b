"""The exact value of a number, however it is written, and one spelling for each value. No sympy."""

import re
from decimal import Context, Decimal, Inexact
from fractions import Fraction

from reward.verifiers.spelling import GROUPED

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_DIGITS = r"(?:\d+(?:\.\d*)?|\.\d+)"
_EXPONENT = r"[+-]?\d{1,3}"
_SCIENTIFIC = re.compile(rf"(?:({_DIGITS})(?:\\times|\\cdot|\*| ?x) ?)?10\^(?:\{{({_EXPONENT})\}}|({_EXPONENT}))")
_DECIMAL = re.compile(rf"{_DIGITS}(?:[eE]{_EXPONENT})?", re.ASCII)
_FRAC = re.compile(rf"\\frac\{{(-?{_DIGITS})\}}\{{(-?{_DIGITS})\}}$")
_RATIO = re.compile(rf"(?:(\d+) (?=\d))?(-?{_DIGITS})/(-?{_DIGITS})", re.ASCII)
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar|dot)(?:\{(\d+)\}| ?(\d))", re.ASCII)
_SCALED = re.compile(rf"(.+?)(?: |\\text\{{)({'|'.join(SCALES)})s?\}}?")


def as_number(text: str) -> Fraction | None:
    """Of a decimal, a repeating one, a ratio, a mixed number, scientific notation or `5 million`, once tidied."""
    text = without_thousands_marks(text)
    scale = 1
    if scaled := _SCALED.fullmatch(text):
        text = scaled[1]
        scale = SCALES[scaled[2]]
    if text.startswith("-"):
        scale = -scale
    if text.startswith(("+", "-")):
        text = text[1:]
    size = _unsigned(text)
    return None if size is None else size * scale


def without_thousands_marks(text: str) -> str:
    return re.sub(GROUPED, lambda digits: digits[0].replace(",", ""), text)


def spell(number: Fraction) -> str:
    """As a decimal if that ends, else as a ratio in lowest terms."""
    exact = Context(prec=number.numerator.bit_length() + number.denominator.bit_length(), traps=[Inexact])
    try:
        return f"{exact.divide(number.numerator, number.denominator):f}"
    except Inexact:
        return str(number)


def _unsigned(text: str) -> Fraction | None:
    if scientific := _SCIENTIFIC.fullmatch(text):
        mantissa, braced_exponent, bare_exponent = scientific.groups()
        text = f"{mantissa or 1}e{braced_exponent or bare_exponent}"
    if _DECIMAL.fullmatch(text):
        return Fraction(Decimal(text))
    if repeating := _REPEATING.fullmatch(text):
        whole, fixed, braced_period, bare_period = repeating.groups()
        period = braced_period or bare_period
        tail = Fraction(int(period), 10 ** len(period) - 1)
        return (int(f"0{whole}{fixed}") + tail) / int(10 ** len(fixed))
    with_a_slash = _FRAC.sub(r" \1/\2", text).strip()
    if ratio := _RATIO.fullmatch(with_a_slash):
        whole, numerator, denominator = ratio.groups()
        if Decimal(denominator) != 0:
            return int(whole or 0) + Fraction(Decimal(numerator)) / Fraction(Decimal(denominator))
    return None
