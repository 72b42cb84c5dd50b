"""Tells a reply's thought from its text, for the APIs that carry them apart."""

from collections.abc import Sequence
from typing import Any

from rollout.agents.gateway.forms import Words
from rollout.agents.gateway.holding import before_any
from rollout.prompts import special_tokens_of

_CLOSINGS = {"<think>": "</think>", "<seed:think>": "</seed:think>"}  # By their openings.
_PROMPT_END_TOKENS = 32


class ThoughtSplitter:
    """A thought opens the reply, or the chat template has opened it at the end of the prompt."""

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int]) -> None:
        specials = special_tokens_of(tokenizer).values()  # A reply's text lacks those, so its thought would not end.
        self._closings = {opening: closing for opening, closing in _CLOSINGS.items() if closing not in specials}
        prompt_end = tokenizer.decode(list(prompt_ids[-_PROMPT_END_TOKENS:])).rstrip()
        self._opened = next((opening for opening in self._closings if prompt_end.endswith(opening)), "")

    def split(self, content: str, is_whole: bool) -> Words:
        """Of the start of a content, it gives the starts of what the whole will give."""
        start = (self._opened + content).lstrip()
        opening = next((opening for opening in self._closings if start.startswith(opening)), None)
        if opening is None:
            may_yet_open = not is_whole and any(opening.startswith(start) for opening in self._closings)
            return Words(text="" if may_yet_open else content)
        closing = self._closings[opening]
        thought, has_ended, text = start.removeprefix(opening).partition(closing)
        if not has_ended and not is_whole:
            thought = before_any(thought, [closing])
        return Words(thought.strip(), text.lstrip())
