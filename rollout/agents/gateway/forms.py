"""The one form of a request, and of its answer, whichever API they travel in."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rollout.chat_api import Options
from rollout.prompts import Message, Schemas

FREE_TEXT = "input"  # The one argument of a tool that takes free text.
NO_ROOM = "context_length_exceeded"  # An error's code.
Ending = Literal["turn", "calls", "stop_string", "length"]


@dataclass(frozen=True)
class Asked:
    """A checked request."""

    messages: list[Message]
    messages_field: str  # Its name in the request, for errors.
    tools: Schemas
    template_kwargs: dict[str, Any]
    options: Options
    max_calls: int | None
    separates_thoughts: bool  # Otherwise a thought stays in the text, with its tags.
    unenforced: frozenset[str]  # What it asks that a policy which samples freely cannot promise.
    free_text_tools: frozenset[str] = frozenset()

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.max_calls != 0


class Words(NamedTuple):
    """What a reply has besides its calls."""

    thought: str = ""
    text: str = ""


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    words: Words
    calls: list[Call]
    ending: Ending
    stop_string: str | None
    prompt_tokens: int
    tokens: int
