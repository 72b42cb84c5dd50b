"""NuminaMath: the last box, or else what follows the last `answer is` or `Answer:`."""

import re
from typing import Any

from reward.verifiers.equality import grade, read_truth
from reward.verifiers.extraction import after_last, last_boxed

_MARKER = re.compile(r"answer(?: is\b:?|\s*+:)", re.IGNORECASE)


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    return grade(last_boxed(solution_str) or after_last(_MARKER, solution_str), ground_truth)


def check_ground_truth(ground_truth: Any) -> None:
    read_truth(ground_truth)
