"""Finds the final answer in a response, in time linear in its length."""

import re

INVALID = "[INVALID]"  # The `pred` of a response with no usable answer.

_BOX = "\\boxed"
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # Passes over `\{` and `\}`, which need not pair up.
_INLINE_MATH = re.compile(r"[^$\d]*+\$++([^$]++)\$++[^$\d]*+")


def last_boxed(text: str) -> str | None:
    r"""The content of the last `\boxed{...}` or `\boxed ...$`. None if that box is never closed."""
    _, box, rest = text.rpartition(_BOX)
    if not box:
        return None
    body = rest.lstrip()
    if not body.startswith("{"):
        return body.partition("$")[0] if rest.startswith(" ") else None
    depth = 0
    for brace in _BRACE.finditer(body):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return body[1 : brace.start()]
    return None


def after_last(marker: re.Pattern[str], text: str) -> str | None:
    """The first line that follows the last marker; its box, or its only formula, if it has one."""
    end = max((match.end() for match in marker.finditer(text)), default=None)
    if end is None:
        return None
    line = text[end:].lstrip("* \t\r\n").partition("\n")[0].rstrip("*. \t\r")  # Stars are Markdown's bold.
    if _BOX in line:
        return last_boxed(line)
    formula = _INLINE_MATH.fullmatch(line)
    return formula[1] if formula else line
