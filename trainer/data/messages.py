"""Turns a row's prompt into checked messages, and adds the text that the settings give."""

import re
from collections.abc import Collection
from typing import Any

from rollout.content import Content, is_image, joined, text_of
from rollout.messages import ROLES, Message, for_template
from trainer.data import limits
from trainer.data.cells import decoded
from trainer.data.limits import BadRow

NO_VIDEO_OR_AUDIO = "but inputs are text and images only, and no video or audio. Remove the row."

_ENCODED_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?:[^{}]{0,200},)?\s*["'](?:role|content|tool_calls|tool_call_id|from)["']\s*:"""
)


def is_plain_text(prompt: Any) -> bool:
    return isinstance(prompt, str) and not _ENCODED_MESSAGES.match(prompt)


def to_messages(prompt: Any, what: str = "prompt") -> list[Message]:
    if limits.size_of(prompt) > limits.MAX_PROMPT_CHARACTERS:
        raise BadRow(f"the {what} has more than {limits.MAX_PROMPT_CHARACTERS:,} characters. Shorten it or remove it.")
    if is_plain_text(prompt):
        prompt = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, str):
        problem = f"the {what} starts like a list of messages, but is not valid JSON. Mend it, or put it in a message."
        prompt = decoded(prompt, problem)
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise BadRow(f'the {what} must be text or a list of {{"role": ..., "content": ...}}, but is {prompt!r:.120}.')
    messages = for_template([_with_plain_content(_with_plain_role(message)) for message in prompt])
    if any("tool_calls" in message for message in messages):
        limits.check_nesting(messages)  # Arguments that were text have been decoded.
    return messages


def add_system_prompt(messages: list[Message], text: str) -> None:
    """Many chat templates take only one system message."""
    if messages[0]["role"] == "system":
        messages[0] = {**messages[0], "content": joined([f"{text}\n\n", messages[0]["content"]])}
    else:
        messages.insert(0, {"role": "system", "content": text})


def add_suffix(messages: list[Message], suffix: str) -> None:
    user_places = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not user_places:
        raise BadRow("the prompt has no user message to end with data.prompt_suffix. Add one, or unset the key.")
    last = messages[user_places[-1]]
    messages[user_places[-1]] = {**last, "content": joined([last["content"], suffix])}


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))


def _with_plain_role(message: Message) -> Message:
    role = message["role"].strip().lower()
    return {**message, "role": role} if role in ROLES else message


def _with_plain_content(message: Message) -> Message:
    """A list of parts stays only for images. A template for text would print it as Python does, or fail on it."""
    if isinstance(message.get("content"), list):
        message = {**message, "content": joined(map(_content_of_part, message["content"]))}
    if not limits.is_unicode(text_of(message)):
        raise BadRow(r"the prompt has half of a surrogate pair (\ud800 to \udfff), which is not text. Remove it.")
    return message


def _content_of_part(part: Any) -> Content:
    if isinstance(part, str):
        return part
    if is_image(part):
        return [dict(part)]
    is_text = isinstance(part, dict) and part.get("type", "text") in ("text", "input_text")
    if not is_text or not isinstance(part.get("text"), str):
        raise BadRow(f"a message has the part {part!r:.80}, {NO_VIDEO_OR_AUDIO}")
    return str(part["text"])


def without_filler_nulls(value: Any, ids_of_json_values: Collection[int]) -> Any:
    """A null in a value that was stored as JSON is the author's, such as a call's argument."""
    if id(value) in ids_of_json_values:
        return value
    if isinstance(value, dict):
        present = {name: item for name, item in value.items() if item is not None}
        return {name: without_filler_nulls(item, ids_of_json_values) for name, item in present.items()}
    if isinstance(value, list):
        return [without_filler_nulls(item, ids_of_json_values) for item in value]
    return value
