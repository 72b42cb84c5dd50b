"""Decides how much of a reply can be sent while it is still being sampled: only what no later token can take back."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rollout.prompts import special_tokens_of

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CLEANED_UP_LENGTH = 3  # A tokenizer that cleans up spaces may yet remove one this near the end, as in " n'".


def before_any(text: str, markers: Iterable[str]) -> str:
    """Up to the first marker, or to an end that may become one."""
    end = len(text)
    for marker in markers:
        start = text.find(marker)
        if start < 0:
            start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
            while start >= 0 and not marker.startswith(text[start:]):
                start = text.find(marker[0], start + 1)
        if start >= 0:
            end = min(end, start)
    return text[:end]


class _Detokenizer:
    """Its text is a start of what all the tokens will decode to. A token is decoded a few times, not once a step."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []  # The latest that were read. A token's text may depend on those before it.
        self._unread: list[int] = []
        self.text = ""

    def add(self, tokens: list[int]) -> None:
        self._unread += tokens
        if not self._unread or self._may_join_the_next(self._unread[-1]):
            return
        text = self._decode(self._context + self._unread)
        may_lose_a_space = self._tokenizer.clean_up_tokenization_spaces and " " in text[-_CLEANED_UP_LENGTH:]
        if text.endswith("\N{REPLACEMENT CHARACTER}") or may_lose_a_space:
            return
        self.text += text[len(self._decode(self._context)) :]
        self._context, self._unread = self._unread, []

    def _may_join_the_next(self, token: int) -> bool:
        """A run of byte tokens is decoded as one, across tokens that are left out, and one bad byte spoils it all."""
        spelling = self._tokenizer.convert_ids_to_tokens(token)
        return spelling is None or token in special_tokens_of(self._tokenizer) or bool(_BYTE_TOKEN.fullmatch(spelling))

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


class SettledText:
    """The start of a reply's content, whether the reply turns out to have calls or not.

    `call_openings` is empty if it cannot have any, and None if a call could begin with anything.
    """

    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int], stop: Sequence[str], call_openings: Sequence[str] | None
    ) -> None:
        self._detokenizer = _Detokenizer(tokenizer)
        self._may_call = bool(call_openings)
        self._markers = [*stop, *(call_openings or ())]
        # Stop strings and calls are looked for in a text with the special tokens, which the content lacks.
        self._last_ids = {*stop_ids, *(special_tokens_of(tokenizer) if self._markers else ())}
        self._is_over = call_openings is None

    def after(self, tokens: list[int]) -> str:
        """All that is settled once these have been added."""
        if not self._is_over:
            count = next((index for index, token in enumerate(tokens) if token in self._last_ids), len(tokens))
            self._is_over = count < len(tokens)
            self._detokenizer.add(tokens[:count])
        text = before_any(self._detokenizer.text, self._markers)
        return text.rstrip() if self._may_call else text
