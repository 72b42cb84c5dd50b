"""MATH: the last box, by equality of normalised strings."""

import re
from typing import Any

from trainer.verl_adapter.scorers.boxes import box_content, last_command

_BARE_BOX = "\\boxed "
_REPLACED = {"\n": "", "\\!": "", "\\\\": "\\", "tfrac": "frac", "dfrac": "frac"} | dict.fromkeys(
    ["\\left", "\\right", "^{\\circ}", "^\\circ", "\\$"], ""
)


def compute_score(solution_str: str, ground_truth: Any) -> float:
    box = last_boxed_only_string(solution_str)
    try:
        return float(box is not None and is_equiv(remove_boxed(box), ground_truth))
    except AssertionError:
        return 0.0


def last_boxed_only_string(string: str) -> str | None:
    if _BARE_BOX in string:
        return _BARE_BOX + string.rpartition(_BARE_BOX)[2].partition("$")[0]
    return last_command(string, "\\boxed" if "\\boxed" in string else "\\fbox")


def remove_boxed(s: str) -> str:
    return s.removeprefix(_BARE_BOX) if s.startswith(_BARE_BOX) else box_content(s)


def is_equiv(str1: Any, str2: Any, verbose: bool = False) -> bool:
    try:
        return strip_string(str1) == strip_string(str2)
    except (AttributeError, ValueError):  # No text, or text that cannot be normalised.
        return bool(str1 == str2)


def strip_string(string: str) -> str:
    for old, new in _REPLACED.items():
        string = string.replace(old, new)
    string, *units = string.split("\\text{ ")
    if len(units) > 1:
        raise ValueError("more than one unit")
    string = re.sub(r"\\\\?%", "", string)
    string = re.sub(r"(^|[ {])\.", r"\g<1>0.", string)
    if string.count("=") == 1 and string.index("=") <= 2:
        string = string.partition("=")[2]
    string = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", string)
    string = _with_braced_fractions(string.replace(" ", ""))
    if string == "0.5":
        return "\\frac{1}{2}"
    ratio = re.fullmatch(r"(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)", string)
    return f"\\frac{{{ratio[1]}}}{{{ratio[2]}}}" if ratio else string


def _with_braced_fractions(text: str) -> str:
    text = re.sub(r"\\frac([^{])([^{])", r"\\frac{\1}{\2}", text)
    return re.sub(r"\\frac([^{])(?=\{)", r"\\frac{\1}", text)
