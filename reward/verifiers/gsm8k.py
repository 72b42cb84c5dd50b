"""GSM8K: the number after the last `#### `."""

import contextlib
import re
from typing import Any

from reward.verifiers.equality import canonical, grade, read_truths
from reward.verifiers.extraction import final_part
from reward.verifiers.plain_numbers import SCALES, as_number
from reward.verifiers.spelling import tidy

_DECORATION = r"(?:[ *$€£]|\\[$(\[]|\\(?:boxed|text|textbf|mathbf)\{)"
_ANSWER = re.compile(
    rf"#### {_DECORATION}*+(?P<sign>[-\N{{MINUS SIGN}}]?)(?:\\?\$)?"
    r"(?P<number>(?:\d++ ?)?\\[dt]?frac\{\d++\}\{\d++\}|(?:\d++ )?\d++/\d++|[0-9.,](?:[0-9.,]|\{,\}|\\!)*+)"
    rf"(?P<scale> (?i:{'|'.join(SCALES)})s?\b)?(?::00\b)?(?P<rest>[^\n#]*+)"
)
_OTHER_NUMBER = re.compile(r"(?<![\d.,^])(?<![A-Za-z](?=\d\b))(?<!\^\{)\d[\d,]*+(?:\.\d++)?")  # Not the 2 of `cm^2`.
# What makes another number of the one before it, or leaves it open.
_CHANGES_IT = re.compile(
    r"^(?:[kKMBx]\b|[eE^]-?\{?\d|[²³])|^ ?(?:[½¼¾π]|\\pi|\\sqrt|\\text\{ ?\w+illion)|\bor\b|\band a (?:half|quarter)"
    r"|^ (?:squared|cubed|factorial|halves|(?:third|fourth|fifth|tenth|hundredth|thousandth)s)\b"
)
_ARITHMETIC = re.compile(r" ?[-+*/x] ?\d")
_LONGEST_LINE = 1000


def compute_score(solution_str: str, ground_truth: Any, question: str = "", cut_off: bool = False) -> dict[str, Any]:
    return grade(extract_answer(final_part(solution_str, cut_off)), _final_answer(ground_truth), question)


def extract_answer(solution: str) -> str | None:
    """Words may follow the number on its line, but no other number."""
    answers = list(_ANSWER.finditer(solution))
    if not answers or len(answers[-1][0]) > _LONGEST_LINE:
        return None
    sign, digits, scale, rest = answers[-1].group("sign", "number", "scale", "rest")
    answer = sign + digits.rstrip(".,")
    number = as_number(tidy(answer))
    if number is None:
        return None
    mentioned = [as_number(other.rstrip(",")) for other in _OTHER_NUMBER.findall(rest)]
    has_another_number = any(other != abs(number) for other in mentioned)
    if has_another_number or _CHANGES_IT.search(rest) or _ARITHMETIC.match(rest):
        return None
    return answer + (scale or "").lower()


def check_ground_truth(ground_truth: Any) -> None:
    with contextlib.suppress(ValueError):
        values = [as_number(canonical(truth)) for truth in read_truths(_final_answer(ground_truth))]
        if values and None not in values:
            return
    raise ValueError(
        "The ground truth must be a number, such as 18 or '1,000', or a solution that ends in '#### 18', "
        f"not {ground_truth!r:.80}."
    )


def _final_answer(ground_truth: Any) -> Any:
    """The published data set gives a whole worked solution."""
    if isinstance(ground_truth, str) and "####" in ground_truth:
        return ground_truth.rpartition("####")[2] or None
    return ground_truth
