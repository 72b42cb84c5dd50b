r"""Geometry3K, weighted as in verl: 0.9 for the last `\boxed{}`, and 0.1 for a thought in tags before a box."""

from typing import Any

from reward.verifiers import boxed

check_ground_truth = boxed.check_ground_truth


def compute_score(solution_str: str, ground_truth: Any, question: str = "") -> dict[str, Any]:
    graded = boxed.compute_score(solution_str, ground_truth, question)
    after_thought = solution_str.partition("</think>")[2]
    has_form = solution_str.startswith("<think>") and "}" in after_thought.partition("\\boxed{")[2]
    return graded | {"score": 0.9 * graded["acc"] + 0.1 * has_form}
