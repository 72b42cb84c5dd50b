"""Finds a LaTeX box with its command, as verl's two maths scorers hand it out."""

import re


def last_command(text: str, command: str) -> str | None:
    """From the last `command` to the brace that closes it. An escaped brace counts like any other."""
    start = text.rfind(command)
    if start < 0:
        return None
    depth = 0
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0 and brace[0] == "}":
            return text[start : brace.end()]
    return None


def box_content(box: str) -> str:
    if not box.startswith("\\boxed{") or not box.endswith("}"):
        raise AssertionError(f"not a box: {box!r:.80}")  # The type that users' code catches.
    return box[len("\\boxed{") : -1]
