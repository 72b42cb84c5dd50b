"""GSM8K: the number after the last `#### ` near the end of the response."""

import contextlib
import re
from typing import Any

from reward.verifiers.equality import grade, read_truth
from reward.verifiers.spelling import as_number

_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
_TAIL = 300


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    return grade(extract_answer(solution_str), ground_truth)


def extract_answer(solution: str) -> str | None:
    answers = _ANSWER.findall(solution[-_TAIL:])
    answer = answers[-1].rstrip(".,") if answers else ""
    return answer if as_number(answer) is not None else None


def check_ground_truth(ground_truth: Any) -> None:
    with contextlib.suppress(ValueError):
        if as_number(read_truth(ground_truth)) is not None:
            return
    raise ValueError(f"The ground truth must be a number, such as 18 or '1,000', not {ground_truth!r:.80}.")
