"""The GSM8K scorer, by verl's strict rule: the text after the last `#### ` must equal the ground truth."""

import re
from typing import Any

_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
_TAIL = 300


def is_correct(solution: str, ground_truth: Any) -> bool:
    answers = _ANSWER.findall(solution[-_TAIL:])
    return bool(answers) and answers[-1].replace(",", "") == str(ground_truth)
