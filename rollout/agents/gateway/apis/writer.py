"""What the three APIs' answers have in common."""

import json
from abc import ABC, abstractmethod
from typing import Any

from rollout.agents.gateway.forms import Answer, Call, Words
from rollout.chat_api import ApiError

_CONTRADICTED = "The engine lost this reply and sampled another, which differs from what was sent. Ask again."


def event(data: dict[str, Any], name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def spelt_arguments(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


class Writer(ABC):
    """Writes one answer as server-sent events. One that is not streamed goes the same way, and only `body` is sent."""

    def __init__(self) -> None:
        self._written: Words | None = None

    def advance(self, prompt_tokens: int, words: Words) -> str:
        """The events for what `words` has beyond those of the last call."""
        events = self._opening(prompt_tokens) if self._written is None else ""
        written = self._written or Words()
        if not all(map(str.startswith, words, written)):
            raise ApiError(_CONTRADICTED, status=500)
        self._written = words
        if thought := words.thought[len(written.thought) :]:
            events += self._thought(thought)
        if text := words.text[len(written.text) :]:
            events += self._text(text)
        return events

    def finish(self, answer: Answer) -> str:
        events = self.advance(answer.prompt_tokens, answer.words)
        if not any(answer.words) and not answer.calls:  # Or the client would have no turn to send back.
            events += self._text("")
        return events + "".join(map(self._call, answer.calls)) + self._closing(answer)

    @staticmethod
    def error_body(error: ApiError) -> dict[str, Any]:
        return error.body()

    @abstractmethod
    def body(self, answer: Answer) -> dict[str, Any]:
        """After `finish`."""

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The event that ends a stream which has begun."""

    @abstractmethod
    def _opening(self, prompt_tokens: int) -> str: ...

    def _thought(self, delta: str) -> str:
        raise NotImplementedError("Its requests do not separate thoughts.")

    @abstractmethod
    def _text(self, delta: str) -> str: ...

    @abstractmethod
    def _call(self, call: Call) -> str: ...

    @abstractmethod
    def _closing(self, answer: Answer) -> str: ...
