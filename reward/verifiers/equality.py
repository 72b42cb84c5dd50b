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
_OR = re.compile(r"(?<![A-Za-z])(?:or|OR)")
_FIGURE = re.compile(r"\\(?:text|overline|angle|triangle)|[{} ]")
_TIME_OR_RATIO = re.compile(r"\d+(?::\d+)+")
_RATIO = re.compile(r"-?(?:\\frac\{\d+\}\{\d+\}|\d+/\d+)")


def grade(answer: str | None, ground_truth: Any, question: str = "") -> dict[str, Any]:
    truths = read_truths(ground_truth)
    asked = Question(question)
    text = ""
    if answer and len(answer) <= MAX_ANSWER_LENGTH:
        text = tidy(asked.without_its_scale(answer))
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
    forms = []
    for truth in truths:
        forms += split(truth, r"(?<![A-Za-z])OR(?![A-Za-z])")
    return forms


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
    given = items(answer)
    wanted = items(truth)
    if len(wanted) == 1 and _OR.search(answer):  # One value in two forms is no hedge.
        return all(_same_item(item, wanted[0], question) for item in given)
    if len(given) == len(wanted) == 1:
        return _same_item(given[0], wanted[0], question)
    if coordinates(truth) and _are_named_in_order(given):  # `x=2, y=3` is `(2,3)`.
        return truth.startswith("(") and _same_in_order(given, coordinates(truth), question)
    if len(given) != len(wanted):  # Beside a list, `100,200` is a list too.
        given = items(answer, groups_digits=False)
        wanted = items(truth, groups_digits=False)
    has_names = all("=" in item for item in wanted)
    is_set = truth.startswith("\\{")
    if question.asks_for_order and not has_names and not is_set:
        return _same_in_order(coordinates(answer) or given, wanted, question)
    return _same_in_any_order(given, wanted, question)


def _are_named_in_order(given: list[str]) -> bool:
    names = [item.partition("=")[0] for item in given if "=" in item]
    return len(names) == len(given) and names == sorted(set(names))


def _same_in_order(given: list[str], wanted: list[str], question: Question) -> bool:
    if len(given) != len(wanted):
        return False
    return all(_same_item(answer, truth, question) for answer, truth in zip(given, wanted, strict=True))


def _same_in_any_order(given: list[str], wanted: list[str], question: Question) -> bool:
    """Each item counts as often as it is written."""
    if len(given) != len(wanted):
        return False
    unmatched = list(wanted)
    for item in given:
        match = _find_match(item, unmatched, question)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _find_match(item: str, truths: list[str], question: Question) -> str | None:
    if item in truths:
        return item
    return next((truth for truth in truths if _same_item(item, truth, question)), None)


def _same_item(answer: str, truth: str, question: Question) -> bool:
    if answer == truth:
        return True
    answer_sides = split(answer, _EQUALS)
    truth_sides = split(truth, _EQUALS)
    if len(answer_sides) > 1 and len(truth_sides) > 1:
        has_same_subject = answer_sides[0].replace(" ", "") == truth_sides[0].replace(" ", "")
        if has_same_subject:
            return _states(answer_sides[1:], truth_sides[-1], question)
        return _same_quantity(answer, truth, question)
    if len(answer_sides) > 1:
        if _is_label(answer_sides[0], question):
            answer_sides = answer_sides[1:]
        return _states(answer_sides, truth, question)
    if len(truth_sides) > 1:
        is_named = _NAME.fullmatch(truth_sides[0]) is not None
        return is_named and _same_item(answer, truth_sides[-1], question)
    is_set = answer.startswith("\\{") and items(answer) != [answer]
    if is_set and len(items(answer)) == len(items(truth)):
        return _same_in_any_order(items(answer), items(truth), question)
    if coordinates(answer) and coordinates(truth):
        may_be_an_interval = len(coordinates(truth)) <= 2
        if may_be_an_interval and _closed_ends(answer) != _closed_ends(truth):
            return False
        return _same_in_order(coordinates(answer), coordinates(truth), question)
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
    if len(others) == len(sides):
        return False
    true_value = split_unit(truth)[0]
    return all(_same_value(split_unit(side)[0], true_value, []) for side in others)


def _same_quantity(answer: str, truth: str, question: Question) -> bool:
    if choice := _CHOICE.fullmatch(truth):
        letter, text = choice.groups()
        truth = text or letter
    if choice := _CHOICE.fullmatch(answer):  # `(B) 12` gives the letter and the value.
        letter, text = choice.groups()
        answer = text if text and not _WORDS.fullmatch(truth) else letter
    value, unit = split_unit(answer)
    true_value, true_unit = split_unit(truth)
    if not units_agree(unit, true_unit):
        return False
    if value == true_value:
        return True
    return _same_value(value, true_value, ["worked", *question.forms]) and not _is_copied(value, true_value, question)


def _same_value(answer: str, truth: str, forms: list[str]) -> bool:
    number = as_number(answer)
    true_number = as_number(truth)
    if number is not None and true_number is not None:
        return number == true_number
    letters = _FIGURE.sub("", answer)
    true_letters = _FIGURE.sub("", truth)
    is_a_name = any(_WORDS.fullmatch(text) for text in (answer, truth, letters, true_letters))
    if is_a_name and (letters + true_letters).isalnum():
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
    has_brackets = re.search(r"[(\[]|\\\{", value)  # Within them, a comma parts two items.
    return value if has_brackets else without_thousands_marks(value)
