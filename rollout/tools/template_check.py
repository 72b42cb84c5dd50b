"""Checks that `multi_turn.format` reads calls as the chat template, and so the model, writes them."""

from collections.abc import Sequence
from typing import NamedTuple

from configs.errors import LockstepError
from configs.sections import MODEL, ROLLOUT
from rollout.prompts import Message, PromptRenderer
from rollout.tools import formats


class _BuiltIn(NamedTuple):
    parse: formats.Format
    markup: str  # A prompt that teaches the format has it.


_BUILT_IN = {
    "hermes": _BuiltIn(formats.hermes, "<tool_call>"),
    "qwen3_coder": _BuiltIn(formats.qwen3_coder, "<function="),
    "seed": _BuiltIn(formats.seed, "<seed:tool_call>"),
    "glm": _BuiltIn(formats.glm, "<arg_key>"),
    "gpt-oss": _BuiltIn(formats.gpt_oss, "to=functions."),
}
_QUESTION = "What is the weather in Oslo?"
_CALL = formats.ToolCall("get_weather", {"city": "Oslo"})
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "Looks.", "parameters": _PARAMETERS}}]


def check_format(name: str, renderer: PromptRenderer, messages: Sequence[Message]) -> None:
    """A format of the user's own is taken on trust, and so is one that the messages teach."""
    if name not in _BUILT_IN:
        return
    if any(_BUILT_IN[name].markup in str(message.get("content")) for message in messages):
        return
    written = _call_as_written(renderer)
    fitting = _formats_that_read(written)
    if not written or name in fitting:
        return
    if fitting:
        fix = f"Set it to {fitting[0]}."
    else:
        fix = (
            "No built-in format reads that. Register a parser with @register_format, show the model the syntax of "
            f"{name} in its prompt, or set {MODEL}.custom_chat_template."
        )
    raise LockstepError(
        f"{ROLLOUT}.multi_turn.format is {name}, but the chat template writes a call as {written!r:.200}. {fix}"
    )


def has_built_in_format(renderer: PromptRenderer) -> bool:
    return bool(_formats_that_read(_call_as_written(renderer)))


def _formats_that_read(written: str) -> list[str]:
    return [name for name, built_in in _BUILT_IN.items() if built_in.parse(written, _TOOLS).calls == [_CALL]]


def _call_as_written(renderer: PromptRenderer) -> str:
    """Empty if the template does not show the model its calls."""
    call = {"id": "call00000", "type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
    dialogue: list[Message] = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "tool_calls": [call]}]
    try:
        text = renderer.with_template_kwargs({"add_generation_prompt": False}).text(dialogue, _TOOLS)
    except Exception:  # A template is a program, and can raise anything.
        return ""
    turn = text.rpartition(_QUESTION)[2]
    return turn.strip() if _CALL.name in turn and "Oslo" in turn else ""
