"""DAPO and AIME: the last `Answer:` line or the last box, whichever comes later. A wrong answer scores -1."""

import re
from typing import Any

from reward.verifiers.equality import grade, read_truths
from reward.verifiers.extraction import final_part, last_stated

_MARKER = re.compile(r"answer\**+\s*+:", re.IGNORECASE)


def compute_score(solution_str: str, ground_truth: Any, question: str = "", cut_off: bool = False) -> dict[str, Any]:
    result = grade(extract_answer(final_part(solution_str, cut_off)), ground_truth, question)
    return {**result, "score": 1.0 if result["acc"] else -1.0}


def extract_answer(solution: str) -> str | None:
    return last_stated(_MARKER, solution)


def check_ground_truth(ground_truth: Any) -> None:
    read_truths(ground_truth)
