"""The reward of the arithmetic and calculator recipes."""

import re
from typing import Any

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> dict[str, Any]:
    """1 if the reply ends and its last number is right. `right_number` alone shows how much is only brevity."""
    numbers = _NUMBER.findall(extra_info.get("last_reply", solution_str))  # A tool's output is no answer.
    right_number = bool(numbers) and float(numbers[-1]) == float(ground_truth)
    ended = extra_info["stop_reason"] == "completed"
    return {
        "score": float(ended and right_number),
        "acc": ended and right_number,
        "ended": ended,
        "right_number": right_number,
    }
