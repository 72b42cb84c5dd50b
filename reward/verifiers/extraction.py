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
# What announces a check of the answer does not state one.
_CHECK = re.compile(
    r"\b(?:(?:re)?check|verify|test|review|justify|explain)(?:ing)? (?:this|that|the|my|our) (?:final )?\Z",
    re.IGNORECASE,
)
_LONGEST_CHECK = 40
_REMARK = re.compile(r"(?:it|this|that|is|looks|seems) \w+|correct|verified|confirmed|checks out", re.IGNORECASE)
_DECORATION = re.compile(r"\\(?:text\w*|q?quad|[ ,;()\[\]])|[\s$*{}()]")
_OR_BETWEEN = re.compile(
    r"(?:\w+ ?)?[,.;]? ?\b(?:or|alternatively),?"
    r"(?: (?:maybe|perhaps|possibly|else|also|it|the|answer|is|could|might|may|be),?)*(?: \w ?=)?",
    re.IGNORECASE,
)
_AND_BETWEEN = re.compile(r"[,;/]|,? ?and")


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
    return _content_and_rest(rest)[0]


def _content_and_rest(after_command: str) -> tuple[str | None, str]:
    body = after_command.lstrip()
    if body.startswith("{"):
        end = group_end(body, 0)
        return (None, "") if end is None else (body[1 : end - 1], body[end:])
    if not after_command.startswith(" "):
        return None, ""
    content, _, rest = body.partition("$")
    return content, rest


def boxed_answer(text: str) -> str | None:
    """The last box, with those that are offered beside it. Any other box before it was a draft."""
    last = last_boxed(text)
    if not last:
        return last
    offered = [last]
    separator = ", "
    for piece in reversed(text.split(_BOX)[1:-1]):
        content, rest = _content_and_rest(piece)
        between = " ".join(_DECORATION.sub(" ", rest).split())
        is_alternative = _OR_BETWEEN.fullmatch(between)
        if not content or not (is_alternative or _AND_BETWEEN.fullmatch(between)):
            break
        if is_alternative:
            separator = "\\text{ or }"
        offered.append(content)
    if len(set(offered)) == 1:
        return last
    return separator.join(reversed(offered))


def last_stated(marker: re.Pattern[str], text: str) -> str | None:
    """The last box, or the line after the last marker if that comes later and is more than prose."""
    markers = list(marker.finditer(text))
    statements = [match for match in markers if not _announces_a_check(match)]
    if not statements and (_BOX in text or not markers):
        return boxed_answer(text)
    rest = text[(statements or markers)[-1].end() :]
    if box := boxed_answer(rest):
        return box
    line = _OPENING.sub("", rest, count=1).partition("\n")[0].rstrip("*. \t\r")
    stated = _without_prose(line) if len(line) <= _LONGEST_SENTENCE else line
    has_words = len(stated.split()) > 2 or _REMARK.fullmatch(line) or _REMARK.fullmatch(stated)
    is_prose = has_words and not re.search(r"[\d\\]", stated)
    if is_prose or not stated:
        return boxed_answer(text) or stated
    return stated


def _announces_a_check(marker: re.Match[str]) -> bool:
    start = marker.start()
    return _CHECK.search(marker.string, max(start - _LONGEST_CHECK, 0), start) is not None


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
