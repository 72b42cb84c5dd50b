"""GSM8K: the number after the last `#### ` near the end of the response."""

import contextlib
import re
from typing import Any

from reward.verifiers.equality import grade, read_truth
from reward.verifiers.spelling import as_number

_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
_TAIL = 300


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    return grade(extract_answer(solution_str), _final_answer(ground_truth))


def extract_answer(solution: str) -> str | None:
    answers = _ANSWER.findall(solution[-_TAIL:])
    answer = answers[-1].rstrip(".,") if answers else ""
    return answer if as_number(answer) is not None else None


def check_ground_truth(ground_truth: Any) -> None:
    with contextlib.suppress(ValueError):
        if as_number(read_truth(_final_answer(ground_truth))) is not None:
            return
    raise ValueError(
        "The ground truth must be a number, such as 18 or '1,000', or a solution that ends in '#### 18', "
        f"not {ground_truth!r:.80}."
    )


def _final_answer(ground_truth: Any) -> Any:
    """The published data set gives a whole worked solution."""
    has_solution = isinstance(ground_truth, str) and "####" in ground_truth
    return ground_truth.rpartition("####")[2] or None if has_solution else ground_truth
