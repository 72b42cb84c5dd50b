"""DAPO and AIME: the last `Answer:` line, or else a box at the very end. A wrong answer scores -1."""

import re
from typing import Any

from reward.verifiers.equality import grade, read_truth
from reward.verifiers.extraction import after_last, last_boxed

_MARKER = re.compile(r"answer\s*:", re.IGNORECASE)
_TAIL = 300
_BOX_TAIL = 100


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    result = grade(extract_answer(solution_str), ground_truth)
    return {**result, "score": 1.0 if result["acc"] else -1.0}


def extract_answer(solution: str) -> str | None:
    line = after_last(_MARKER, solution[-_TAIL:])
    opens_a_formula = line is not None and not line.strip("*$\\[( ")  # The box is on the next line.
    return line if line and not opens_a_formula else last_boxed(solution[-_BOX_TAIL:])


def check_ground_truth(ground_truth: Any) -> None:
    read_truth(ground_truth)
