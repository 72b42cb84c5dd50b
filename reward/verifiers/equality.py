"""Whether an answer equals the ground truth: exact arithmetic for plain numbers, math-verify for the rest."""

import contextlib
import numbers
import re
from decimal import Decimal
from typing import Any

from reward.verifiers import symbolic_process
from reward.verifiers.extraction import INVALID
from reward.verifiers.spelling import as_number, canonical

MAX_ANSWER_LENGTH = 1000

_TIME_OR_RATIO = re.compile(r"(?<!\d)\d+:\d+")
_BASE = re.compile(r"\d_\{?(\d+)")


def grade(answer: str | None, ground_truth: Any) -> dict[str, Any]:
    truth = read_truth(ground_truth)
    pred = canonical(answer) if answer and len(answer) <= MAX_ANSWER_LENGTH else ""
    correct = bool(pred and truth) and _equal(pred, truth)
    return {"score": float(correct), "acc": correct, "pred": pred or INVALID}


def read_truth(ground_truth: Any) -> str:
    """The truth's canonical text."""
    if ground_truth == "":
        return ""
    text = ground_truth if isinstance(ground_truth, str) else ""
    if isinstance(ground_truth, numbers.Real | Decimal) and not isinstance(ground_truth, bool):
        with contextlib.suppress(ArithmeticError):
            number = Decimal(str(ground_truth))  # By its shortest digits, so 0.1 is a tenth.
            text = f"{number:f}" if number.is_finite() else ""
    if len(text) > MAX_ANSWER_LENGTH or not (truth := canonical(text)):
        raise ValueError(
            f"The ground truth must be a finite number, or text of at most {MAX_ANSWER_LENGTH} characters, "
            f"not {ground_truth!r:.80}."
        )
    return truth


def _equal(pred: str, truth: str) -> bool:
    if pred == truth:
        return True
    if as_number(pred) is not None and as_number(truth) is not None:
        return False
    if _TIME_OR_RATIO.findall(pred) != _TIME_OR_RATIO.findall(truth):  # math-verify divides: 4:30 would be 2:15.
        return False
    pred_bases = _BASE.findall(pred)
    truth_bases = _BASE.findall(truth)
    if pred_bases and truth_bases and pred_bases != truth_bases:  # math-verify drops the base of `204_5`.
        return False
    return symbolic_process.equal(pred, truth)
