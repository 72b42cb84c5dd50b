"""The spellings that a tokenizer or a chat template takes for structure, and that untrusted text must not become."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rollout.prompts import special_tokens_of

# How the model families mark turns, for a model whose tokenizer is out of reach.
_USUAL_MARKER = re.compile(
    r"<[|\uff5c]/?\w[^\s<>]{0,60}>|<\w{1,60}\|>|\[\|\w{1,60}\|\]"
    r"|</?(?:s|bos|eos|sop|eop|role|system|user|assistant|seed:[be]os|(?:start|end|beginning)_of_\w{1,30})>"
    r"|<(?:SPECIAL|extra_id)_\d{1,4}>|<</?SYS>>|\]~!?b[\[\]]|\[e~\["
    r"|\[/?(?:INST|SYSTEM_PROMPT|MODEL_SETTINGS|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|gMASK)\]"
)
_DIALOGUE = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]


@functools.lru_cache(maxsize=32)
def turn_markers(tokenizer: Any) -> tuple[str, ...]:
    """The special tokens, and those that frame a turn without that flag, as DeepSeek's do."""
    framing = ""
    for dialogue in (_DIALOGUE, _DIALOGUE[1:]):
        with contextlib.suppress(Exception):  # There may be no template, or one that refuses a system message.
            framing += tokenizer.apply_chat_template(dialogue, tokenize=False, add_generation_prompt=True)
    # A thought is a part of its message.
    unflagged = [token for token in _added_markup(tokenizer) if token in framing and "think" not in token]
    return tuple(dict.fromkeys([*special_tokens_of(tokenizer).values(), *unflagged]))


@functools.lru_cache(maxsize=32)
def template_markers(tokenizer: Any) -> tuple[str, ...]:
    """The turn markers, and the tokens around thoughts, tool calls and tools' answers."""
    template = str(tokenizer.chat_template or "")
    others = [token for token in _added_markup(tokenizer) if token in template or _USUAL_MARKER.fullmatch(token)]
    return tuple(dict.fromkeys([*turn_markers(tokenizer), *others]))


def split_markers(text: str, markers: Iterable[str], separator: str) -> str:
    for marker in markers:
        text = text.replace(marker, _split_marker(marker, separator))
    return text


def _split_marker(marker: str, separator: str) -> str:
    return marker[0] + separator + marker[1:]


def defused(text: str, markers: Iterable[str] = ()) -> str:
    """With a space inside these markers and the usual ones. A reader still sees what was written."""
    text = _USUAL_MARKER.sub(lambda found: _split_marker(found[0], " "), text)
    return split_markers(text, markers, " ")


def with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    """A message or a part of one, with every text in it changed, however deep."""
    if isinstance(value, Mapping):
        return {name: with_texts_changed(each, change) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_texts_changed(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _added_markup(tokenizer: Any) -> list[str]:
    """Added tokens may also be words, or runs of spaces."""
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    return [token for token in added if len(token.strip()) > 2 and not token.strip().isalnum()]
