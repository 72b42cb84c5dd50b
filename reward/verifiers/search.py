"""Search-R1: the last `<answer>` equals a target, apart from case, punctuation, articles and spacing."""

import re
import string
from collections.abc import Mapping
from typing import Any

from reward.verifiers.extraction import INVALID

_OPEN = "<answer>"
_CLOSE = "</answer>"
_MAX_TAGS = 10
_SCORE_WITH_MANY_TAGS = 0.25
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    targets = _read_targets(ground_truth)
    pred = _normalise(extract_answer(solution_str) or "")
    correct = pred in targets
    tags = max(solution_str.count(_OPEN), solution_str.count(_CLOSE))
    if not correct:
        score = 0.0
    elif tags > _MAX_TAGS:
        score = _SCORE_WITH_MANY_TAGS
    else:
        score = 1.0
    return {"score": score, "acc": correct, "pred": pred or INVALID}


def extract_answer(solution: str) -> str | None:
    before_last_close, _, _ = solution.rpartition(_CLOSE)
    _, opened, rest = before_last_close.rpartition(_OPEN)
    return rest.partition(_CLOSE)[0] if opened else None


def check_ground_truth(ground_truth: Any) -> None:
    _read_targets(ground_truth)


def _read_targets(ground_truth: Any) -> set[str]:
    targets: Any = ground_truth.get("target") if isinstance(ground_truth, Mapping) else None
    if hasattr(targets, "tolist"):
        targets = targets.tolist()
    if not isinstance(targets, list | tuple):
        targets = [targets]
    usable = {_normalise(target) for target in targets if isinstance(target, str)} - {""}
    if not usable:
        raise ValueError(
            f"The ground truth must be a dict whose 'target' is a text or a list of texts, not {ground_truth!r:.80}."
        )
    return usable


def _normalise(text: str) -> str:
    text = text.lower()
    words = _ARTICLE.sub(" ", text.translate(_NO_PUNCTUATION)).split()
    if not words:  # A target such as "The The" would otherwise match an empty answer.
        words = text.split()
    return " ".join(words)
