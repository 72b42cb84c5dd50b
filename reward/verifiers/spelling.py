"""Takes the decoration off an answer and gives each plain number one spelling. No sympy."""

import re
from decimal import Context, Decimal, Inexact
from fractions import Fraction

_DECORATION = re.compile(r"\\?[$%]|(?<!\\)\\[()\[\]!]|\^\s?\\circ|\^\s?\{\\circ\}|°")
_SPACE = re.compile(r"(?:\s|(?<!\\)\\[,;: ]|~)+")
# math-verify's own unit rule also drops the `t` of `4t`, and all but the 5 of `5\text{ or }6\text{ cm}`.
_TEXT_UNIT = re.compile(r"(?<=\S) ?\\(?:text|textrm|mbox|mathrm) ?\{([A-Za-z ./-]+)\}(?:\^[23]|\^\{[23]\})?$")
_NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|than|least|most|plus|minus|factorial|i|e|pi|[ap]\.?m|dozens?"
    r"|(?:hundred|thousand|[a-z]+illion)(?:th)?s?)\b",
    re.IGNORECASE,
)
_BARE_UNIT = re.compile(
    r"(?<=[\d}]) (?:(?:square|cubic) )?(?:[ckm]m|kg|mph|feet|inches|percent|(?:cent|degree|digit|dollar|edge|day|hour"
    r"|integer|meter|mile|minute|point|pound|second|student|unit|way|year)s?)$"
)
# A space still parts two words, two numbers, and the list `1, 234` from the number `1,234`.
_IDLE_SPACE = re.compile(r"(?<![\w,]) |(?<=\w) (?!\w)|(?<=,) (?!\d{3})")
_GROUPED = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])", re.ASCII)
_THOUSANDS_MARK = re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))")
_DECIMAL = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)", re.ASCII)
_RATIO = re.compile(r"([+-]?)(?:\\[dt]?frac\{(-?\d+)\}\{(\d+)\}|(\d+)/(\d+))", re.ASCII)


def canonical(answer: str) -> str:
    """Two answers with the same canonical text are equal. The caller bounds the length."""
    text = _THOUSANDS_MARK.sub("", answer.replace("\N{MINUS SIGN}", "-"))
    text = _SPACE.sub(" ", _DECORATION.sub("", text)).strip()
    if not text.endswith("\\right."):
        text = text.removesuffix(".").rstrip()
    unit = _TEXT_UNIT.search(text)
    if unit and not _NOT_A_UNIT.search(unit[1]) and re.search(r"[\d}]|\\pi", text[: unit.start()]):
        text = text[: unit.start()]
    text = _IDLE_SPACE.sub("", _BARE_UNIT.sub("", text))
    number = as_number(text)
    return text if number is None else _spell(number)


def as_number(text: str) -> Fraction | None:
    """The exact value of a decimal, or of a ratio of integers."""
    text = _GROUPED.sub(lambda digits: digits[0].replace(",", ""), text)
    if _DECIMAL.fullmatch(text):
        return Fraction(Decimal(text))
    if (ratio := _RATIO.fullmatch(text)) and (denominator := int(ratio[3] or ratio[5])):
        return Fraction(int(ratio[2] or ratio[4]), denominator) * (-1 if ratio[1] == "-" else 1)
    return None


def _spell(number: Fraction) -> str:
    """As a decimal if that ends, else as a ratio in lowest terms."""
    exact = Context(prec=number.numerator.bit_length() + number.denominator.bit_length(), traps=[Inexact])
    try:
        return f"{exact.divide(number.numerator, number.denominator):f}"
    except Inexact:
        return str(number)
