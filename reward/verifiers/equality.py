"""Whether an answer equals the ground truth: part by part, with exact arithmetic for numbers and sympy for the rest."""

import ast
import contextlib
import numbers
import re
from decimal import Decimal
from typing import Any

from reward.verifiers import symbolic_process
from reward.verifiers.extraction import INVALID
from reward.verifiers.plain_numbers import as_number, spell, without_thousands_marks
from reward.verifiers.question import Question
from reward.verifiers.spelling import coordinates, items, split, tidy
from reward.verifiers.units import split_unit, units_agree

MAX_ANSWER_LENGTH = 1000
_MAX_SIDES = 8  # Of a chain of equalities. Each may take a comparison's whole time limit.

_EQUALS = r"=|\\in(?![a-z])"
# What a truth may name, such as `x`, `AB`, `f(x)` or `(x,y)`. The `x+y` of `x+y=0` is a part of the answer.
_NAME = re.compile(
    r"(?:\\angle ?)?(?:[A-Z][A-Z ]*|[a-z]|\\[A-Za-z]+|\\text\{[^{}]*\})(?:_\w|_\{.*\})?(?:\^\{-1\})?(?:\([\w,]+\))?"
    r"|\([a-z](?:,[a-z])+\)"
)
_SUBSCRIPT_OR_CONSTANT = re.compile(r"_\w|_\{[^{}]*\}|\\(?:pi|frac|sqrt|cdot|times)|\b[ei]\b")
_CHOICE = re.compile(r"(?:\\text\{)?\((?:\\text\{)?([A-Z])\}?\)\}?(?![-+*/^])(.*)")
_WORDS = re.compile(r"\\text\{[A-Za-z ]+\}|[A-H](?:\d[\dA-F]*)?|(?:[A-Z][A-Za-z]+|[a-z]{4,})(?: \w+)*")
_FIGURE = re.compile(r"\\(?:text|overline|angle|triangle)|[{} ]")
_TIME_OR_RATIO = re.compile(r"\d+(?::\d+)+")
_RATIO = re.compile(r"-?(?:\\frac\{\d+\}\{\d+\}|\d+/\d+)")


def grade(answer: str | None, ground_truth: Any, question: str = "") -> dict[str, Any]:
    truths = read_truths(ground_truth)
    asked = Question(question)
    text = tidy(asked.without_its_scale(answer)) if answer and len(answer) <= MAX_ANSWER_LENGTH else ""
    pred = canonical(text)
    try:
        correct = bool(pred) and any(_same_answer(text, truth, asked) for truth in truths)
    except (symbolic_process.OverLimit, RecursionError):
        correct = False
    return {"score": float(correct), "acc": correct, "pred": pred or INVALID}


def canonical(text: str) -> str:
    """What a tidied answer votes for: it has no units, and each plain number has one spelling."""
    values = [split_unit(item)[0] for item in items(text)]
    return ", ".join(map(_respelled, values))


def read_truths(ground_truth: Any) -> list[str]:
    """The tidied texts, any of which is right. An empty truth has none."""
    if isinstance(ground_truth, str) and not ground_truth:
        return []
    texts = _texts(ground_truth)
    truths = [tidy(text) for text in texts if len(text) <= MAX_ANSWER_LENGTH]
    if not truths or len(truths) < len(texts) or not all(map(canonical, truths)):
        raise ValueError(
            f"The ground truth must be a finite number, text of at most {MAX_ANSWER_LENGTH} characters, or a list of "
            f"such texts that are each right, not {ground_truth!r:.80}."
        )
    return [form for truth in truths for form in split(truth, r"(?<![A-Za-z])OR(?![A-Za-z])")]


def _texts(ground_truth: Any) -> list[str]:
    if isinstance(ground_truth, numbers.Real | Decimal) and not isinstance(ground_truth, bool):
        with contextlib.suppress(ArithmeticError, ValueError):
            number = Decimal(str(ground_truth))  # By its shortest digits, so 0.1 is a tenth.
            return [f"{number:f}"] if number.is_finite() else []
    if isinstance(ground_truth, str) and ground_truth.startswith(("['", '["')):  # A list that went through str().
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            ground_truth = ast.literal_eval(ground_truth)
    given = ground_truth.tolist() if hasattr(ground_truth, "tolist") else ground_truth
    texts = list(given) if isinstance(given, list | tuple) else [given]
    return texts if all(isinstance(text, str) for text in texts) else []


def _same_answer(answer: str, truth: str, question: Question) -> bool:
    if answer == truth:
        return True
    given, wanted = items(answer), items(truth)
    if len(wanted) == 1 and re.search(r"(?<![A-Za-z])(?:or|OR)", answer):  # One value in two forms is no hedge.
        return all(_same_item(item, wanted[0], question) for item in given)
    if len(given) == len(wanted) == 1:
        return _same_item(given[0], wanted[0], question)
    names = [item.partition("=")[0] for item in given if "=" in item]
    if coordinates(truth) and len(names) == len(given) and names == sorted(set(names)):  # `x=2, y=3` is `(2,3)`.
        return truth.startswith("(") and _same_in_order(given, coordinates(truth), question)
    if len(given) != len(wanted):  # Beside a list, `100,200` is a list too.
        given, wanted = items(answer, groups_digits=False), items(truth, groups_digits=False)
    has_names = all("=" in item for item in wanted)
    if question.asks_for_order and not has_names and not truth.startswith("\\{"):
        return _same_in_order(coordinates(answer) or given, wanted, question)
    return _same_in_any_order(given, wanted, question)


def _same_in_order(given: list[str], wanted: list[str], question: Question) -> bool:
    return len(given) == len(wanted) and all(_same_item(a, b, question) for a, b in zip(given, wanted, strict=True))


def _same_in_any_order(given: list[str], wanted: list[str], question: Question) -> bool:
    """Each item counts as often as it is written."""
    if len(given) != len(wanted):
        return False
    left = list(wanted)
    for item in given:
        match = item if item in left else next((each for each in left if _same_item(item, each, question)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _same_item(answer: str, truth: str, question: Question) -> bool:
    if answer == truth:
        return True
    given, wanted = split(answer, _EQUALS), split(truth, _EQUALS)
    if len(given) > 1:
        if len(wanted) == 1:
            return _states(given[1:] if _is_label(given[0], question) else given, truth, question)
        if given[0].replace(" ", "") == wanted[0].replace(" ", ""):
            return _states(given[1:], wanted[-1], question)
        return _same_quantity(answer, truth, question)
    if len(wanted) > 1:
        return bool(_NAME.fullmatch(wanted[0])) and _same_item(answer, wanted[-1], question)
    if answer.startswith("\\{") and len(items(answer)) == len(items(truth)) and items(answer) != [answer]:
        return _same_in_any_order(items(answer), items(truth), question)
    if coordinates(answer) and coordinates(truth):
        same_ends = len(coordinates(truth)) > 2 or _closed_ends(answer) == _closed_ends(truth)
        return same_ends and _same_in_order(coordinates(answer), coordinates(truth), question)
    return _same_quantity(answer, truth, question)


def _closed_ends(interval: str) -> tuple[bool, bool]:
    return interval.startswith("["), interval.endswith("]")


def _is_label(side: str, question: Question) -> bool:
    """The `x` of `x=6`, or what the question asks for. `x^2=6` says something else, and so does `5=6`."""
    variable_part = _SUBSCRIPT_OR_CONSTANT.sub("", side)
    if not re.search("[A-Za-z]", variable_part):
        return side in ("e", "i")
    return bool(_NAME.fullmatch(side)) or not re.search(r"\d", variable_part) or question.names(side)


def _states(sides: list[str], truth: str, question: Question) -> bool:
    """One side of a chain such as `2+3=5` is the answer, and the others have its value."""
    if len(sides) > _MAX_SIDES:
        return False
    others = [side for side in sides if not _same_item(side, truth, question)]
    value = split_unit(truth)[0]
    return len(others) < len(sides) and all(_same_value(split_unit(side)[0], value, []) for side in others)


def _same_quantity(answer: str, truth: str, question: Question) -> bool:
    if choice := _CHOICE.fullmatch(truth):
        truth = choice[2] or choice[1]
    if choice := _CHOICE.fullmatch(answer):  # `(B) 12` gives the letter and the value.
        answer = choice[2] if choice[2] and not _WORDS.fullmatch(truth) else choice[1]
    (value, unit), (true_value, true_unit) = split_unit(answer), split_unit(truth)
    if not units_agree(unit, true_unit):
        return False
    if value == true_value:
        return True
    return _same_value(value, true_value, ["worked", *question.forms]) and not _is_copied(value, true_value, question)


def _same_value(answer: str, truth: str, forms: list[str]) -> bool:
    number, true_number = as_number(answer), as_number(truth)
    if number is not None and true_number is not None:
        return number == true_number
    letters, true_letters = _FIGURE.sub("", answer), _FIGURE.sub("", truth)
    if (letters + true_letters).isalnum() and any(map(_WORDS.fullmatch, (answer, truth, letters, true_letters))):
        return letters.casefold() == true_letters.casefold()  # As products, `BAC` would be `ABC`.
    if _TIME_OR_RATIO.search(answer) or _TIME_OR_RATIO.search(truth):  # As quotients, 4:30 would be 2:15.
        return answer.lstrip("0") == truth.lstrip("0")
    return symbolic_process.equal(_respelled(answer), _respelled(truth), forms)


def _is_copied(answer: str, truth: str, question: Question) -> bool:
    """The question holds a formula of this value, and the answer keeps all its parts where the truth does not."""
    number = as_number(answer)
    if number is not None and number.denominator == 1 and _RATIO.fullmatch(answer):
        return question.has_numbers_of(answer) and not _RATIO.fullmatch(truth)
    if number is not None and "^" not in answer and not question.is_about_notation:
        return False  # A question may mention 0.5 and have the answer 1/2.
    in_truth = question.formulas_within(truth)
    copied = [formula for formula in question.formulas_within(answer) if formula not in in_truth]
    return any(_same_value(split_unit(formula)[0], truth, []) for formula in copied)


def _respelled(value: str) -> str:
    number = as_number(value)
    if number is not None:
        return spell(number)
    return value if re.search(r"[(\[]|\\\{", value) else without_thousands_marks(value)
