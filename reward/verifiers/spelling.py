"""Gives LaTeX that looks the same one spelling, and finds its parts. No sympy. The caller bounds the length."""

import itertools
import re

from reward.verifiers.extraction import group_end

_SIGNS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "\N{UNION}": r"\cup ",
    "\N{SQUARE ROOT}": r"\sqrt ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "±": r"\pm ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "≈": r"\approx ",
    "²": "^2",
    "³": "^3",
}
# In this order.
_REWRITTEN = {
    r"(?<=\d)(?:, ?\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))": "",  # Thousands marks.
    r"\$ ?, ?\$": ", ",  # Between two formulas, a comma is no such mark.
    r"(?<!\\)(?:\$|\\[()\[\]!])|\*\*$|^\*\*": "",
    r"\\(?:left|right)(?![a-z])\.?|\\[bB]igg?[lr]?(?![a-z])|\\displaystyle": "",
    r"(?:\s|(?<!\\)\\[,;: ]|\\q?quad|~)+": " ",
    r"\\[dtc](frac|binom)": r"\\\1",
    r"\\(?:text(?:rm|bf|it|normal)?|mbox|math(?:rm|bf|it)) ?\{": r"\\text{",
    r"\\text\{ ?([ei]?|-?[\d.]+) ?\}": r" \1",
    r"\\text\{ ?(,?) ?(and|or|OR) ?\}": r"\1 \2 ",
    r"\^ ?\\circ|\^ ?\{ ?\\circ ?\}|\\degree": "°",
    r"\^\{?\\text\{(?:st|nd|rd|th)\}\}?$": "",
    r"\\%": "%",
    r"\\varnothing": r"\\emptyset",
    r"\\AA|Å": "angstrom",
    r"\\([lgn])eq(?:slant)?": r"\\\1e",
    r"<=": r"\\le ",
    r">=": r"\\ge ",
    r"\\sqrt (\d+)": r"\\sqrt{\1}",
    r"([_^]) ?\{ ?(\w) ?\}": r"\1\2 ",
    r" +": " ",
    r"^ ?(?:\\approx)? ?|(?<!\.)[.,]? ?$": "",
}
# A space still parts two words, two numbers, and the list `1, 234` from the number `1,234`.
_IDLE_SPACE = re.compile(r"(?<![\w,]) |(?<=\w) (?!\w)|(?<=,) (?!\d{3})")
_WRAPPER = re.compile(r"(?:\\boxed|\\text(?=\{[^{}]*[\d,]))?(?=\{)")
_COMMAND = re.compile(r"\\(frac|binom|sqrt(?!\[))")
_ARGUMENT = re.compile(r" ?(\\[A-Za-z]+|\w)")

GROUPED = r"(?<![\d,.A-Za-z])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)"  # Such as 1,234.
_BRACKETS = r"(?P<open>[(\[{]|\\langle)|(?P<close>[)\]}]|\\rangle)"
_WORD = r",? ?(?<![A-Za-z])(?:and|or|OR)(?![A-Za-z])"
_SET = re.compile(r"(?:[A-Za-z](?:=|\\in))?\\(?=\{)")
_VECTOR = re.compile(r"\\begin\{[pb]matrix\}([^&]*?)(?:\\\\)?\\end\{[pb]matrix\}")
_INEQUALITY = re.compile(r"[<>]|\\[lg]e(?![a-z])")
_NOTHING = "(?!)"  # A pattern that never matches.
_MAX_SIGNS = 3


def tidy(answer: str) -> str:
    text = answer.translate(str.maketrans(_SIGNS))
    for pattern, replacement in _REWRITTEN.items():
        text = re.sub(pattern, replacement, text)
    text = _IDLE_SPACE.sub("", text).strip()
    return _with_braces(_unwrapped(text))


def _unwrapped(text: str) -> str:
    r"""Without the braces, `\boxed` and `\text` that enclose all of it."""
    while wrapper := _WRAPPER.match(text):
        if group_end(text, wrapper.end()) != len(text):
            break
        text = text[wrapper.end() + 1 : -1].rstrip(".")
    return text


def split(text: str, separator: str, unbroken: str = _NOTHING) -> list[str]:
    """At each separator that is outside all brackets, and is no part of a match of `unbroken`."""
    parts = []
    start = 0
    depth = 0
    for found in re.finditer(f"{unbroken}|{_BRACKETS}|(?P<separator>{separator})", text):
        if found.lastgroup == "open":
            depth += 1
        elif found.lastgroup == "close":
            depth -= 1
        elif found.lastgroup == "separator" and depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def items(text: str, groups_digits: bool = True) -> list[str]:
    r"""Of a list or a set. `1\pm x` is two items, and `x<1 or x>2` is one."""
    opening = _SET.match(text)
    if opening and _is_one_bracket(text[opening.end() :]):
        text = text[opening.end() + 1 : -2]
        groups_digits = False
    joins_inequalities = _INEQUALITY.search(text) and re.search("(?<![a-z])or", text)
    separator = "[,;]" if joins_inequalities else f"{_WORD}|[,;]"
    found = []
    for part in split(text, separator, GROUPED if groups_digits else _NOTHING):
        found += _with_each_sign(part)
    return found


def coordinates(text: str) -> list[str]:
    """Of a tuple, an interval or a column vector. Anything else has none."""
    if vector := _VECTOR.fullmatch(text):
        return [entry.strip() for entry in vector[1].split("\\\\")]
    text = text.replace("\\langle", "(").replace("\\rangle", ")")
    if not text.startswith(("(", "[")) or not _is_one_bracket(text):
        return []
    entries = split(text[1:-1], r"[,;](?!0\d\d)")
    return entries if len(entries) > 1 else []


def _is_one_bracket(text: str) -> bool:
    depth = 0
    for bracket in re.finditer(_BRACKETS, text):
        depth += 1 if bracket["open"] else -1
        if depth == 0:
            return bracket.end() == len(text)
    return False


def _with_each_sign(text: str) -> list[str]:
    first, *rest = re.split(r"\\pm(?![a-z]) ?", text)
    if len(rest) > _MAX_SIGNS or _SET.match(text):
        return [text]
    variants = [first]
    for part in rest:
        variants = [start + sign + part for start, sign in itertools.product(variants, "-+")]
    return variants


def _with_braces(text: str) -> str:
    r"""`\frac \pi4` becomes `\frac{\pi}{4}`. From the right, so that the places of earlier commands hold."""
    for command in reversed(list(_COMMAND.finditer(text))):
        place: int | None = command.end()
        arguments = 1 if command[1] == "sqrt" else 2
        for _ in range(arguments):
            if place is None:
                break
            if bare := _ARGUMENT.match(text, place):
                text = text[:place] + "{" + bare[1] + "}" + text[bare.end() :].lstrip()
            place = group_end(text, place)
    return text
