"""The tokens that a chat template puts between one sampled turn and the next.

The history is never rendered again: a template may drop earlier reasoning, and text may split into other tokens than
the sampled ones. A stand-in dialogue is rendered, and what follows the assistant's words in it is taken.
"""

import itertools
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from configs.errors import summarize
from configs.secrets import masker
from rollout.long_text import abridged
from rollout.markers import split_markers, template_markers, turn_markers, with_texts_changed
from rollout.prompts import Message, PromptRenderer, Schemas, special_tokens_of

# Words that no text holds, and that a template passes on as they are.
_REPLY = f"lockstep{uuid.uuid4().hex}"  # Stands for what the assistant said.
_ADDED = f"lockstep{uuid.uuid4().hex}"  # Stands for the text of an added message.
_BREAK = f"lockstep{uuid.uuid4().hex}"  # The text on its two sides is tokenized apart.


class TemplateError(ValueError):
    pass


def ids_between_turns(
    renderer: PromptRenderer,
    last_sampled: int | None,
    stop_ids: Collection[int],
    added: Sequence[Message],
    tools: Schemas,
    limit: int | None = None,
) -> list[int]:
    """The end of the assistant's turn, unless it was sampled; the added messages; and the start of the next turn.

    A text that is far over `limit` tokens lacks its middle, and is still over the limit.
    """
    tokenizer = renderer.tokenizer
    specials = special_tokens_of(tokenizer)
    ends = [specials[index] for index in stop_ids if index in specials]
    messages = [inert(message, tokenizer) for message in renderer.with_pictures(added)]
    ids = encode(renderer, _after_reply(renderer, messages, tools, ends), limit)
    if last_sampled not in stop_ids:
        return ids
    if last_sampled in ids:
        position = ids.index(last_sampled)
        if not tokenizer.decode(ids[:position]).strip():
            return ids[position + 1 :]
    return ids[_end_of_turn_length(renderer, ids, stop_ids, specials) :]


def dialogue_ids(
    renderer: PromptRenderer, messages: Sequence[Message], tools: Schemas, limit: int | None = None
) -> list[int]:
    """A whole prompt from messages that an agent made. `limit` acts as in `ids_between_turns`."""
    messages = [inert(message, renderer.tokenizer) for message in renderer.with_pictures(messages)]
    try:
        text = renderer.text(messages, tools)
        return encode(renderer, text, limit, starts_plain_text=not renderer.tokenizer.chat_template)
    except Exception as error:  # A template is a program, and can raise anything.
        raise TemplateError(f"The chat template cannot render these messages: {summarize(error)}") from None


def _end_of_turn_length(
    renderer: PromptRenderer, ids: list[int], stop_ids: Collection[int], specials: Collection[int]
) -> int:
    """How many of the ids end the assistant's turn, where the model has ended it with another token."""
    if renderer.tokenizer.chat_template is None:
        return 0
    dialogue = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _REPLY}]
    try:
        text = renderer.with_template_kwargs({"add_generation_prompt": False}).text(dialogue)
    except Exception as error:  # A template is a program, and can raise anything.
        raise TemplateError(f"The chat template cannot end a dialogue with a reply: {summarize(error)}") from None
    after_last_reply = text.rpartition(_REPLY)[2]
    if not after_last_reply.strip():  # As in GLM, only the next message's header ends a turn. It must stay.
        return 0
    for index, (token, same) in enumerate(zip(ids, encode(renderer, after_last_reply), strict=False)):
        if token != same:
            break
        if token in stop_ids:
            return index + 1
    # Past turns have an end of their own, as in gpt-oss. A header follows it, whereas text follows a header.
    visible = (index for index, token in enumerate(ids) if renderer.tokenizer.decode([token]).strip())
    first_two = list(itertools.islice(visible, 2))
    if len(first_two) == 2 and all(ids[index] in specials for index in first_two):
        return first_two[0] + 1
    return 0


def encode(renderer: PromptRenderer, text: str, limit: int | None = None, starts_plain_text: bool = False) -> list[int]:
    tokenizer = renderer.tokenizer
    ids = []
    for index, piece in enumerate(text.split(_BREAK)):
        if limit is not None:
            piece = abridged(piece, tokenizer, limit)
        ids += tokenizer.encode(piece, add_special_tokens=starts_plain_text and index == 0, verbose=False)
    return ids


def inert(message: Message, tokenizer: Any) -> Message:
    """Text that spells a marker must stay text, so it is tokenized in two halves.

    An agent's own messages may hold thoughts and calls in the template's markup. A tool's output may not.
    """
    markers = template_markers(tokenizer) if message.get("role") == "tool" else turn_markers(tokenizer)
    content = message.get("content")
    if isinstance(content, str | list):
        message = {**message, "content": with_texts_changed(content, masker().in_input)}
    split: Message = with_texts_changed(message, lambda text: split_markers(text, markers, _BREAK))
    return {"content": None, **split}


def _after_reply(renderer: PromptRenderer, added: list[Message], tools: Schemas, ends: Sequence[str]) -> str:
    if renderer.tokenizer.chat_template is None:
        return f"\n\n{renderer.text(added)}\n\n"
    problem = "it leaves them out"
    placeholders = [{**message, "content": _ADDED} for message in added]
    for stand_in in _stand_in_replies(added):
        try:
            trial = _text_after(renderer, stand_in, placeholders, tools, ends)
            if trial.count(_ADDED) >= len(added):
                return _text_after(renderer, stand_in, added, tools, ends)
        except Exception as error:  # A template is a program, and can raise anything.
            problem = summarize(error)
    roles = ", ".join(message["role"] for message in added)
    raise TemplateError(f"The chat template cannot add messages of the roles {roles} after a reply: {problem}")


def _stand_in_replies(added: list[Message]) -> Iterator[Message]:
    """Words, and then calls, since some templates take a tool's answer only after a call."""
    yield {"role": "assistant", "content": _REPLY}
    calls = []
    for message in added:
        if message["role"] == "tool":
            function = {"name": message.get("name", "tool"), "arguments": {"a": _REPLY}}
            calls.append({"id": message.get("tool_call_id", "call00000"), "type": "function", "function": function})
    if calls:
        yield {"role": "assistant", "content": "", "tool_calls": calls}


def _text_after(
    renderer: PromptRenderer, reply: Message, added: list[Message], tools: Schemas, ends: Sequence[str]
) -> str:
    dialogue = [{"role": "user", "content": "Hi"}, reply, *added]
    _, found, rest = renderer.text(dialogue, tools).rpartition(_REPLY)
    if not found:
        return ""
    if "tool_calls" not in reply:
        return rest
    # What the template writes up to the turn's end is the call's.
    end_of_call = min((rest.index(end) for end in ends if end in rest), default=len(rest))
    return rest[end_of_call:]
