"""GSM8K, by equality of strings."""

import re
from typing import Any

_TAIL = 300
_NUMBER = r"(-?[0-9.,]+)"


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    tail = solution_str[-_TAIL:]
    if method == "strict":
        found = [number.replace(",", "") for number in re.findall(f"#### {_NUMBER}", tail)]
    elif method == "flexible":
        found = [number for number in re.findall(_NUMBER, tail) if number != "."]
    else:
        raise ValueError(f"method must be strict or flexible, but is {method!r}")
    return found[-1] if found else None


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    answer = extract_solution(solution_str, method)
    if answer is None:
        return 0.0
    return score if answer == ground_truth else format_score
