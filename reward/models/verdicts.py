"""Reads a judge's reply. One that could mean two scores has none."""

import math
import re

from configs.schema import JudgeConfig
from reward.score import CannotScore

# A template may have opened the thought. Then its end starts a line.
_THOUGHT = re.compile(r"\A\s*<think>.*?</think>|\A(?:.*?\n)??</think>", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"^[ \t]*<think>(?!.*</think>)", re.DOTALL | re.MULTILINE)
# What makes a number a part of something else: 7,5 and 7-8, 7 or 8, 1e3, 3 + 4, 7 1/2, or a guess such as 7?
_NUMBER_GOES_ON = re.compile(
    r"[.,:_\u066b\uff0c]?\d|[eE][-+]?\d|[ *]*(?:[-+~=x^\u00d7\u2013\u2014]|or|to)[ *]*\d"
    r"|[ *]*(?:and |& )?(?:[\u00bc-\u00be\u2150-\u215e]|\d+[/\u2044]\d|\\[dt]?frac|(?:a|one)[ -](?:half|third|quarter))"
    r"| +\d| point \w|\**\?"
)
_ALTERNATIVE = re.compile(r"[ *]*(?:/|\||or\b|and\b)[ *]*(\w+)")
_QUOTES = tuple("\"'`\u2018\u201c\u201e\u00ab\u300c")
_LABEL = re.compile(r"(\w[\w ]*)\**:")
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
_LEAD_IN = frozenset({"final", "overall", "total", "my", "so", "thus", "therefore", "rating", "verdict", "score"})
_LONGEST_LEAD_IN = 200


class _Unclear(Exception):
    """Its text continues "a reply that ..."."""


def _opens_a_sentence(reply: str, start: int) -> bool:
    """Markdown, and words such as `Final`, may come first."""
    before = reply[max(start - _LONGEST_LEAD_IN, 0) : start]
    lead_in = _SENTENCE_END.split(before)[-1]
    return _LEAD_IN.issuperset(re.findall(r"[^\W\d_]+", lead_in.casefold()))


def _is_introduced(reply: str, start: int) -> bool:
    """As a quotation is: by a colon, a block quote or a code fence."""
    before = reply[:start].rstrip("* \t")
    return before.endswith(">") or (before.endswith("\n") and before.rstrip().endswith((":", "```")))


def _bare(text: str) -> str:
    return re.sub(r"[\s*]", "", text).casefold()


class VerdictReader:
    def __init__(self, config: JudgeConfig, key: str) -> None:
        self._key = key
        self._range = config.score_range
        self._pattern = re.compile(config.pattern)
        self._choices = {str(verdict).casefold(): float(score) for verdict, score in config.choices.items()}

    def read(self, reply: str, response: str = "") -> float:
        """`response` is what was judged."""
        try:
            return self._only_score(_THOUGHT.sub("", reply), response)
        except _Unclear as unclear:
            raise CannotScore(f"gave a reply that {unclear}. It ends: {reply[-300:]!r}") from None

    def _only_score(self, reply: str, response: str) -> float:
        if _OPEN_THOUGHT.search(reply):
            raise _Unclear("never ends its thought")
        matches = list(self._pattern.finditer(reply))
        if not matches:
            raise _Unclear(f"{self._key}.pattern does not match")
        scores = {self._score(match) for match in matches}
        if len(scores) > 1:
            raise _Unclear(f"has verdicts that differ. Ask for one, in a form that only {self._key}.pattern matches")
        if all(self._may_be_quoted(match, response) for match in matches):
            raise _Unclear("only quotes a verdict from the response")
        self._refuse_unread_verdicts(reply, matches)
        return scores.pop()

    def _before_verdict(self, match: re.Match[str]) -> str:
        return match.string[match.start() : match.start(self._pattern.groups)]

    def _may_be_quoted(self, match: re.Match[str], response: str) -> bool:
        """A verdict that the response holds too is the judge's own only where it stands by itself."""
        if _bare(match[0]) not in _bare(response):
            return False
        reply = match.string
        if reply.endswith(_QUOTES, 0, match.start()):
            return True
        if not self._before_verdict(match).strip():  # Any response may hold a bare `yes` or `1`.
            return False
        return _is_introduced(reply, match.start()) or not _opens_a_sentence(reply, match.start())

    def _refuse_unread_verdicts(self, reply: str, matches: list[re.Match[str]]) -> None:
        """Such as `Score: N/A`, which has the label of a match and is none."""
        label = _LABEL.search(self._before_verdict(matches[0]))
        if not label:
            return
        for stated in re.finditer(rf"(?i)\b{re.escape(label[1])}\**:[ *]*[^\s*]", reply):
            is_read = any(match.start() <= stated.start() < match.end() for match in matches)
            if not is_read and _opens_a_sentence(reply, stated.start()):
                raise _Unclear(f"has no clear verdict: {reply[stated.start() : stated.end() + 8]!r}")

    def _score(self, match: re.Match[str]) -> float:
        group = self._pattern.groups  # Its only one, or the whole match.
        verdict = (match[group] or "").strip()
        ends_the_match = match.end(group) == match.end()
        if ends_the_match and self._goes_on(verdict, match.string, match.end()):
            raise _Unclear(f"has no clear verdict: {match.string[match.start() : match.end() + 8]!r}")
        if self._choices:
            if verdict.casefold() not in self._choices:
                raise _Unclear(f"has none of {self._key}.choices")
            return self._choices[verdict.casefold()]
        try:
            score = float(verdict)
        except ValueError:
            score = math.nan
        if not math.isfinite(score):
            raise _Unclear(f"has no number where {self._key}.pattern matches")
        if self._range and not self._range[0] <= score <= self._range[1]:
            raise _Unclear(f"is outside {self._key}.score_range")
        return score

    def _goes_on(self, verdict: str, reply: str, end: int) -> bool:
        if verdict[-1:].isdigit():
            return _NUMBER_GOES_ON.match(reply, end) is not None
        alternative = _ALTERNATIVE.match(reply, end)
        other_choices = self._choices.keys() - {verdict.casefold()}
        return alternative is not None and alternative[1].casefold() in other_choices
