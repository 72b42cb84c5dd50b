"""DAPO and AIME: the last `Answer:` line by equality of normalised strings, or else a box at the very end."""

import re
from collections.abc import Sequence
from typing import Any

from reward.verifiers.extraction import INVALID
from trainer.verl_adapter.scorers.boxes import box_content, last_command

_TAIL = 300
_BOX_TAIL = 100
_ANSWER = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
_WORDS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents degrees cm gm "
    "pounds meters meals edges students childrentickets multiples"
)
_MARKUP = r'\text{s} \text{.} \text{}^2 \text{}^3 \text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'
# In this order.
_REPLACED = {
    **{"an ": "", "a ": "", ".$": "$", "\\$": "", "\\ ": "", " ": "", "mbox": "text"},
    **{",\\text{and}": ",", "\\text{and}": ",", "\\text{m}": "\\text{}"},
    **dict.fromkeys([*_WORDS.split(), *_MARKUP.split()], ""),
}
_REWRITTEN = {
    r"^[^$\n]*\$([^$\n]*)\$.*": r"\1",
    **{rf"\\{command}\{{(.*?)\}}": r"\1" for command in ("text", "textbf", "overline")},
    r"\\boxed\{(.*)\}": r"\1",
    r"frac([^{])(.)": r"frac{\1}{\2}",
    r"sqrt([^{])": r"sqrt{\1}",
    r"\$": "",
}


def compute_score(
    solution_str: str,
    ground_truth: str,
    strict_box_verify: bool = False,
    pause_tokens_index: Sequence[int] | None = None,
) -> dict[str, Any]:
    tail = solution_str[-_TAIL:]
    answers = [] if strict_box_verify else _ANSWER.findall(tail)
    if answers:
        pred = normalize_final_answer(answers[-1])
        correct = pred == normalize_final_answer(ground_truth)
    else:
        end = pause_tokens_index[-1] if pause_tokens_index else 0
        box = last_boxed_only_string(tail[end - _BOX_TAIL :])
        pred = INVALID if box is None else remove_boxed(box)
        correct = box is not None and pred == ground_truth
    return {"score": 1.0 if correct else -1.0, "acc": correct, "pred": pred}


def last_boxed_only_string(string: str) -> str | None:
    return last_command(string, "\\boxed{")


def remove_boxed(s: str) -> str:
    return box_content(s)


def normalize_final_answer(final_answer: str) -> str:
    text = final_answer.rpartition("=")[2]
    for old, new in _REPLACED.items():
        text = text.replace(old, new)
    for pattern, replacement in _REWRITTEN.items():
        text = re.sub(pattern, replacement, text)
    digits = text.replace(",", "")
    return (digits if digits.isdigit() else text).strip()
