"""The reward of the shapes recipe."""

import re

_ANSWER = re.compile(r"\b(?:yes|no)\b")


def compute_score(solution_str: str, ground_truth: str) -> bool:
    """Whether the reply has the right word and not the other. Its length and its form do not count."""
    return set(_ANSWER.findall(solution_str.lower())) == {ground_truth}
