"""Parts an answer from its unit, and says whether two units contradict each other."""

import re

from reward.verifiers.plain_numbers import SCALES

Unit = frozenset[str]  # The known words in it. What is counted, such as `ways` or `arrangements`, is left out.

# The first word of each entry stands for the others. Plurals in -s need no entry.
_MEASURES = (
    "millimeter millimetre mm, centimeter centimetre cm, meter metre m, kilometer kilometre km, nanometer nm, "
    "angstrom, inch inches in, foot feet ft, yard yd, mile mi, acre, hectare, milligram mg, gram g gm, kilogram kg, "
    "ounce oz, pound lb, ton tonne, milliliter millilitre ml, liter litre l, cup, pint, quart, gallon gal, "
    "millisecond ms, second sec s, minute min, hour hr h, day, week, month, year yr, degree deg, radian rad, "
    "celsius c, fahrenheit f, kelvin, dollar usd, cent, euro, percent, joule j, kj, erg, ev, kev, mev, calorie cal, "
    "kcal, watt w, kw, volt v, hertz hz, khz, mhz, newton, pascal pa, kpa, mole mol, square sq squared, cubic cubed, "
    "am, pm"
)
_DIRECTIONS = (
    "increase increased more gain profit higher, decrease decreased less fewer loss lower, "
    "north, south, east, west, clockwise, counterclockwise anticlockwise"
)


def _meanings(entries: str) -> dict[str, str]:
    meanings: dict[str, str] = {}
    for entry in entries.split(", "):
        words = entry.split()
        meanings |= dict.fromkeys(words, words[0])
    return meanings


_MEANING = _meanings(_MEASURES) | _meanings(_DIRECTIONS)
_DIRECTION_WORDS = set(_meanings(_DIRECTIONS).values())
_POWERS = {"square", "cubic"}
_MARKS = {"%": "percent", "°": "degree", "\\$": "dollar", "€": "euro", "£": "pound"}
_SPELLED_OUT = {r"\^\{?-?2": " square ", r"\^\{?-?3": " cubic ", r"\bmph\b": "mile hour", r"\\text|\.(?=m\b)": ""}

_POWER = r"(?:\^(?:-?\d|\{-?\d\}))"
_TEXT = rf"\\text\{{(?:[A-Za-z ./-]|\\cdot|{_POWER})++\}}{_POWER}?"
# math-verify's own unit rule also drops the `t` of `4t`, and all but the 5 of `5\text{ or }6\text{ cm}`.
_IN_TEXT = re.compile(rf"(?<=[\w}})!.])(?<!_)(?:\\mu)?{_TEXT}(?:(?:/|\\cdot)?{_TEXT})*+$")
_BARE = re.compile(rf"(?:(?<=\d) |(?<=\}})|(?<=\\pi) )[A-Za-z]{{2,}}(?:[ /.][A-Za-z]+)*+{_POWER}?$")
_PLURAL = re.compile(r"(?:[a-z]{2}[^\W\dsiu]s|[a-z]{2}ies|sses|people|children|unit)$")
_SCALE = re.compile(rf"(?: |\\text\{{)?\b({'|'.join(SCALES)})s?\b", re.IGNORECASE)
_TEMPERATURE = re.compile(r"(?<=°)[CF]$")
_CLOCK = re.compile(r"(?<=\d)(?: |\\text\{)?[ap]\.?m\.?\}?$", re.IGNORECASE)
_BASE = re.compile(r"(?:\\text\{|\()?(-?(?:\d[\dA-F.]*|[A-F][\dA-F]+))[})]?_\{?(\d+)\}?")

# These make another number of the one beside them, or leave it open.
CHANGES_THE_NUMBER = re.compile(
    r"\b(?:or|not|least|most|plus|minus|negative|factorial|half|halves|(?:more|less|greater|fewer) than"
    r"|(?:third|fourth|fifth|tenth|hundredth|thousandth|[a-z]+illionth)s?)\b",
    re.IGNORECASE,
)
_NOT_A_UNIT = re.compile(r"^(?:squared|cubed|pi|[kxyzn])$|\b(?:and|sin|cos|tan|log|ln|sqrt)\b")


def split_unit(item: str) -> tuple[str, Unit]:
    """Takes a tidied item."""
    if in_a_base := _BASE.fullmatch(item):
        digits, base = in_a_base.groups()
        return digits, frozenset([f"base {base}"])
    written = [word for mark, word in _MARKS.items() if mark in item]
    found = _CLOCK.search(item) or _TEMPERATURE.search(item)
    if found:
        item = item[: found.start()]
        written += _words(found[0])
    for mark in _MARKS:
        item = item.replace(mark, " " if mark in ("%", "°") else "")
    if written:
        item = re.sub(r" (?!\w)", "", item)
    value, words = _without_words(item.strip())
    meanings = [_MEANING.get(word) or _MEANING.get(word.removesuffix("s")) for word in written + words]
    return value, frozenset(filter(None, meanings))


def units_agree(answer: Unit, truth: Unit) -> bool:
    """Either side may say less than the other, but a truth's direction is a part of the answer."""
    directions = truth & _DIRECTION_WORDS
    if not directions <= answer:
        return False
    if not answer or not truth:
        return True
    have_same_power = (answer & _POWERS) == (truth & _POWERS)
    return have_same_power and (answer <= truth or truth <= answer)


def _without_words(item: str) -> tuple[str, list[str]]:
    found = _IN_TEXT.search(item) or _BARE.search(item)
    if not found:
        return item, []
    value = item[: found.start()]
    words = _words(found[0])
    phrase = " ".join(words)
    has_number = re.search(r"[\d}]|\\pi", value)
    if not has_number or CHANGES_THE_NUMBER.search(phrase) or _NOT_A_UNIT.search(phrase):
        return item, []
    if scale := _SCALE.search(phrase):
        return f"{value} {scale[1]}", words
    has_known_unit = any(len(word) > 1 and word in _MEANING for word in words)
    if "\\text" in found[0] or _PLURAL.search(phrase) or has_known_unit:
        return value, words
    return item, []  # The `ab` of `2 ab` is a product.


def _words(unit: str) -> list[str]:
    unit = unit.lower()
    for pattern, replacement in _SPELLED_OUT.items():
        unit = re.sub(pattern, replacement, unit)
    return re.findall(r"[a-z]+", unit)
