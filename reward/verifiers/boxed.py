r"""MATH: the content of the last `\boxed{}`."""

from typing import Any

from reward.verifiers.equality import grade, read_truths
from reward.verifiers.extraction import boxed_answer


def compute_score(solution_str: str, ground_truth: Any, question: str = "") -> dict[str, Any]:
    return grade(boxed_answer(solution_str), ground_truth, question)


def check_ground_truth(ground_truth: Any) -> None:
    read_truths(ground_truth)
