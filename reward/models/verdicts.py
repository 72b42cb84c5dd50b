"""Reads a judge's reply. One that could mean two scores has none."""

import math
import re

from configs.schema import JudgeConfig
from reward.score import CannotScore

# A template may have opened the thought. Then its end starts a line.
_THOUGHT = re.compile(r"\A\s*<think>.*?</think>|\A(?:.*?\n)??</think>", re.DOTALL)
# What makes a number a part of something else: 7,5 and 7-8, 7 or 8, 1e3, 3 + 4, or seven and a half.
_NUMBER_GOES_ON = re.compile(
    r"[.,:_\u066b\uff0c]?\d|[eE][-+]?\d|[ *]*(?:[-+~=x^\u00d7\u2013\u2014]|or|to)[ *]*\d| ?[\u00bc-\u00be]"
)
_ALTERNATIVE = re.compile(r"[ *]*(?:/|\||or\b|and\b)[ *]*(\w+)")
_QUOTES = tuple("\"'`\u2018\u201c\u201e\u00ab\u300c")


class _Unclear(Exception):
    """Its text continues "a reply that ..."."""


def _is_quoted_from(response: str, match: re.Match[str]) -> bool:
    follows_a_quote = match.string.endswith(_QUOTES, 0, match.start())
    return follows_a_quote and match[0] in response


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
        matches = list(self._pattern.finditer(reply))
        if not matches:
            raise _Unclear(f"{self._key}.pattern does not match")
        scores = {self._score(match) for match in matches}
        if len(scores) > 1:
            raise _Unclear(f"has verdicts that differ. Ask for one, in a form that only {self._key}.pattern matches")
        if all(_is_quoted_from(response, match) for match in matches):
            raise _Unclear("only quotes a verdict from the response")
        return scores.pop()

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
