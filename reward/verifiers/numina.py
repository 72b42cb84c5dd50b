"""NuminaMath: the last box, or else what follows the last `answer is` or `Answer:`."""

import re
from typing import Any

from reward.verifiers.equality import grade, read_truths
from reward.verifiers.extraction import boxed_answer, last_stated

_MARKER = re.compile(r"answer(?: is\b:?|\**+\s*+:)", re.IGNORECASE)


def compute_score(solution_str: str, ground_truth: Any, question: str = "") -> dict[str, Any]:
    return grade(boxed_answer(solution_str) or last_stated(_MARKER, solution_str), ground_truth, question)


def check_ground_truth(ground_truth: Any) -> None:
    read_truths(ground_truth)
