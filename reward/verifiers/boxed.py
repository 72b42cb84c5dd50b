r"""MATH: the content of the last `\boxed{}`."""

from typing import Any

from reward.verifiers.equality import grade, read_truth
from reward.verifiers.extraction import last_boxed


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    return grade(last_boxed(solution_str), ground_truth)


def check_ground_truth(ground_truth: Any) -> None:
    read_truth(ground_truth)
