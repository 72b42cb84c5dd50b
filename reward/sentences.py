"""The reward of the quickstart."""

import re
from typing import Any

_WORD = re.compile(r"\w[\w'-]*")
_FEWEST_WORDS = 4  # Of different ones, so that echoing the word earns nothing.


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any]) -> dict[str, Any]:
    """1 for a sentence that starts with the word, and half of that if it was cut off. `acc` ignores how it ended."""
    words = _WORD.findall(solution_str.lower())
    is_right = len(set(words)) >= _FEWEST_WORDS and words[0] == ground_truth
    ended = extra_info["stop_reason"] == "completed"
    return {"score": is_right * (1.0 if ended else 0.5), "acc": is_right, "ended": ended}
