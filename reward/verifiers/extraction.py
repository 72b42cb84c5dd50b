"""Finds the final answer in a response, in time linear in its length."""

import re

INVALID = "[INVALID]"  # The `pred` of a response with no usable answer.

_BOX = "\\boxed"
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # Passes over `\{` and `\}`, which need not pair up.
_UNFINISHED_TAIL = 300
_LONGEST_SENTENCE = 1000
_OPENING = re.compile(r"(?:[*\s]|(?:\$\$|\\\[)[ \t\r]*\n)*+")  # Stars are Markdown's bold.
_FORMULA = re.compile(r"([^$\d]*+)\$++([^$]++)\$++([^$\d]*+)")
_SUBJECT = re.compile(r".*\b(?:is|are|equals)\b:?(?=.)")
_QUALIFIER = re.compile(
    r"\b(?:or|not|never|least|most|than|between|over|under|above|below|plus|minus|negative|half|twice|squared|cubed"
    r"|factorial|dozen|hundred|thousand|[a-z]+illion)\b|n't",
    re.IGNORECASE,
)


def final_part(response: str, cut_off: bool) -> str:
    """Only the end of a response that was cut off counts, since the model went on after any earlier answer."""
    return response[-_UNFINISHED_TAIL:] if cut_off else response


def group_end(text: str, start: int) -> int | None:
    """The place after the brace that closes the one at `start`."""
    if not text.startswith("{", start):
        return None
    depth = 0
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return brace.end()
    return None


def last_boxed(text: str) -> str | None:
    r"""The content of the last `\boxed{...}` or `\boxed ...$`. None if that box is never closed."""
    _, box, rest = text.rpartition(_BOX)
    if not box:
        return None
    body = rest.lstrip()
    if not body.startswith("{"):
        return body.partition("$")[0] if rest.startswith(" ") else None
    end = group_end(body, 0)
    return None if end is None else body[1 : end - 1]


def last_stated(marker: re.Pattern[str], text: str) -> str | None:
    """The last box, or the line after the last marker if that comes later and is more than prose."""
    end = max((match.end() for match in marker.finditer(text)), default=None)
    if end is None:
        return last_boxed(text)
    rest = text[end:]
    if box := last_boxed(rest):
        return box
    line = _OPENING.sub("", rest, count=1).partition("\n")[0].rstrip("*. \t\r")
    stated = _without_prose(line) if len(line) <= _LONGEST_SENTENCE else line
    is_prose = len(stated.split()) > 2 and not re.search(r"[\d\\]", stated)
    if is_prose or not stated:
        return last_boxed(text) or stated
    return stated


def _without_prose(line: str) -> str:
    """What a sentence gives as the answer, unless its other words could change that."""
    line = re.sub(r"\\[()]", "$", line.replace("**", ""))
    subject = _SUBJECT.match(line)
    if subject and not re.search(r"\b(?:or|not)\b", subject[0]):
        line = line[subject.end() :].strip()
    sentence = _FORMULA.fullmatch(line)
    if not sentence or "\\$" in line:
        return line
    before, formula, after = sentence.groups()
    if _QUALIFIER.search(f"{before} {after}"):
        return line
    word = after.strip()
    is_number_with_unit = re.fullmatch(r"[-\d.,]+", formula) and re.fullmatch(r"[A-Za-z]+", word)
    return f"{formula}\\text{{ {word}}}" if is_number_with_unit else formula
