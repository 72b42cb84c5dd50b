"""Finds a place for the system messages after the first, which many chat templates refuse, move or leave out."""

import functools
import itertools
from typing import Any

from rollout.content import joined
from rollout.prompts import Message, in_parts_if_needed

_TRIAL = [("system", "Alpha."), ("user", "Bravo."), ("assistant", "Charlie."), ("system", "Delta."), ("user", "Echo.")]


def with_system_messages_placed(messages: list[Message], tokenizer: Any) -> list[Message]:
    """For such a template, those at the start become one, and a later one joins the user's turn, or becomes one."""
    if all(message["role"] != "system" for message in messages[1:]) or _keeps_system_messages_in_place(tokenizer):
        return messages
    placed = messages[:1]
    for previous, message in itertools.pairwise(messages):
        last = placed[-1]
        role = "user" if message["role"] == "system" != last["role"] else message["role"]
        if role == last["role"] and "system" in (previous["role"], message["role"]):
            placed[-1] = {**last, "content": joined([last["content"], "\n\n", message["content"]])}
        else:
            placed.append({**message, "role": role})
    return placed


@functools.lru_cache(maxsize=32)
def _keeps_system_messages_in_place(tokenizer: Any) -> bool:
    if tokenizer.chat_template is None:
        return True
    messages = in_parts_if_needed([{"role": role, "content": words} for role, words in _TRIAL], tokenizer)
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        places = [text.index(words) for _, words in _TRIAL]
    except Exception:  # A template is a program, and can raise anything.
        return False
    return places == sorted(places)
