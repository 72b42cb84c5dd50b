"""Requests of Anthropic's Messages API."""

import itertools
from typing import Any, NamedTuple

from rollout import chat_api
from rollout.agents.gateway.apis import fields
from rollout.agents.gateway.apis.fields import Body, Dialogue, Items, objects_in
from rollout.agents.gateway.forms import Asked
from rollout.chat_api import ApiError, Options, optional, required
from rollout.prompts import PromptRenderer

_FIELDS = (*fields.COMMON, "messages", "system", "thread", "max_tokens", "stop_sequences", "thinking", "output_config")
_KEPT_BY_A_THREAD = ("system", "tools")
_KEEP_ALL_THOUGHTS = {"type": "clear_thinking_20251015", "keep": "all"}
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "context_management": ({}, {"edits": []}, {"edits": [_KEEP_ALL_THOUGHTS]}),
    "mcp_servers": ([],),
}
_HARMLESS_THINKING: dict[str, tuple[Any, ...]] = {
    "type": ("enabled", "adaptive", "disabled"),
    "display": ("summarized",),
}
_TOOL_FIELDS = (
    *("type", "name", "description", "input_schema", "input_examples"),
    *("strict", "cache_control", "eager_input_streaming"),
)
_HARMLESS_IN_TOOLS: dict[str, tuple[Any, ...]] = {"defer_loading": (False,), "allowed_callers": (["direct"],)}
_ROLES = ("user", "assistant", "system")
# Claude Code's system prompt opens with this line. It differs in each request, so none would extend another.
_BILLING_HEADER = "x-anthropic-billing-header"
_THINKING_BUDGET = "a limit on thinking (budget_tokens)"

PREVIOUS = "thread.previous_message_id"
NO_THREAD = "thread_not_found"  # An error's code, on which the official client sends its whole history again.


class Thread(NamedTuple):
    """A dialogue that the server holds, so that a request sends only its new messages."""

    kept: Body
    messages: Items


Threads = dict[str, Thread]  # By the id of their last message.


def read(body: Body, renderer: PromptRenderer, threads: Threads) -> tuple[Asked, Thread]:
    """Also its whole dialogue, with that of the thread that it continues."""
    fields.check_fields(body, _FIELDS, _HARMLESS)
    thread = _read_thread(body, threads)
    thinking = optional(body, "thinking", dict) or {}
    fields.check_fields(thinking, ["budget_tokens"], _HARMLESS_THINKING, "thinking")
    output_config = optional(body, "output_config", dict) or {}
    fields.check_fields(output_config, ["effort"], where="output_config")
    choice = optional(body, "tool_choice", dict) or {}
    fields.check_fields(choice, ["disable_parallel_tool_use"], {"type": ("auto", "any", "none")}, "tool_choice")
    tools = list(objects_in(thread.kept["tools"], "tools"))
    unenforced = {
        fields.FORCED_CALL: choice.get("type") == "any",
        fields.STRICT_TOOL: any(tool.get("strict") for _, tool in tools),
        _THINKING_BUDGET: thinking.get("budget_tokens") is not None,
    }
    asked = Asked(
        messages=chat_api.read_dialogue(_read_dialogue(thread).messages, "messages", renderer.format.pictures),
        messages_field="messages",
        tools=[_read_tool(tool, where) for where, tool in tools],
        template_kwargs=fields.read_template_kwargs(
            body,
            renderer.tokenizer,
            reasoning_effort=optional(output_config, "effort", str),
            enable_thinking=thinking.get("type") and thinking["type"] != "disabled",
        ),
        options=Options.read(body, ["max_tokens"], "stop_sequences"),
        max_calls=_max_calls(choice),
        separates_thoughts=True,
        unenforced=fields.asked_for(unenforced),
    )
    return asked, thread


def _read_thread(body: Body, threads: Threads) -> Thread:
    given = optional(body, "thread", dict) or {}
    fields.check_fields(given, ["previous_message_id"], {"type": ("create", "continue")}, "thread")
    messages = list(objects_in(body.get("messages"), "messages"))
    if not messages:
        raise ApiError("messages must be a non-empty array.", "messages")
    if given.get("type") != "continue":
        return Thread({name: body.get(name) for name in _KEPT_BY_A_THREAD}, messages)
    earlier = threads.get(required(given, "previous_message_id", str, "thread"))
    if earlier is None:
        raise ApiError(f"{PREVIOUS} names no message of this session's threads.", PREVIOUS, NO_THREAD, 404)
    chat_api.refuse_unsupported(body, {name: (value,) for name, value in earlier.kept.items()})
    return Thread(earlier.kept, [*earlier.messages, *messages])


def _max_calls(choice: Body) -> int | None:
    if choice.get("type") == "none":
        return 0
    return 1 if optional(choice, "disable_parallel_tool_use", bool) else None


def _read_dialogue(thread: Thread) -> Dialogue:
    dialogue = Dialogue()
    _add_system(dialogue, _blocks(thread.kept["system"], "system"), "system")
    for where, message in thread.messages:
        fields.check_fields(message, ("role", "content", "cache_control"), where=where)
        role = message.get("role")
        if role not in _ROLES:
            raise ApiError(f"{where} needs a role, one of {', '.join(_ROLES)}.", where)
        add = {"user": _add_user, "assistant": _add_assistant, "system": _add_system}[role]
        add(dialogue, _blocks(message.get("content"), f"{where}.content"), where)
    if role == "assistant":
        raise ApiError(f"{where} is the assistant's. A reply cannot be prefilled.", where, "unsupported_value")
    return dialogue


def _blocks(content: Any, where: str) -> Items:
    return [(where, fields.text_part(content))] if isinstance(content, str) else list(objects_in(content, where))


def _add_system(dialogue: Dialogue, blocks: Items, where: str) -> None:
    texts = [required(block, "text", str, at) for at, block in blocks]
    text = "".join(each.partition("\n")[2] if each.startswith(_BILLING_HEADER) else each for each in texts)
    if text:
        dialogue.add(where, "system", text)


def _add_user(dialogue: Dialogue, blocks: Items, where: str) -> None:
    """Each result of a tool is a message of its own."""
    blocks = blocks or _blocks("", where)
    for are_results, run in itertools.groupby(blocks, lambda placed: placed[1].get("type") == "tool_result"):
        if are_results:
            for at, block in run:
                dialogue.add(at, "tool", _read_result(block, at), tool_call_id=required(block, "tool_use_id", str, at))
        else:
            dialogue.add(where, "user", [_read_part(block, at) for at, block in run])


def _read_result(block: Body, where: str) -> list[Body]:
    """No template has a place for `is_error`, so the text must say it."""
    parts = [_read_part(part, at) for at, part in _blocks(block.get("content"), f"{where}.content")]
    says_so = bool(parts) and parts[0].get("text", "").lower().startswith("error")
    return [fields.text_part("Error: "), *parts] if block.get("is_error") and not says_so else parts


def _add_assistant(dialogue: Dialogue, blocks: Items, where: str) -> None:
    dialogue.add(where, "assistant", [])
    for at, block in blocks:
        match block.get("type"):
            case "text":
                dialogue.add(at, "assistant", required(block, "text", str, at))
            case "thinking":
                dialogue.add_thought(at, required(block, "thinking", str, at))
            case "tool_use":
                call_id, name = (required(block, field, str, at) for field in ("id", "name"))
                dialogue.add_call(at, call_id, name, required(block, "input", dict, at))
            case _:
                raise fields.unsupported_type(block, at, "text, thinking and tool_use")


def _read_part(block: Body, where: str) -> Body:
    if block.get("type") == "text":
        return fields.text_part(required(block, "text", str, where))
    if block.get("type") != "image":
        raise fields.unsupported_type(block, where, "text, images and tools' results")
    source, where = required(block, "source", dict, where), f"{where}.source"
    if source.get("type") != "base64":  # A model may have written a URL, and must not reach the network.
        raise fields.unsupported_type(source, where, "base64 images")
    media_type, data = (required(source, name, str, where) for name in ("media_type", "data"))
    return {"type": "image_url", "image_url": f"data:{media_type};base64,{data}"}


def _read_tool(tool: Body, where: str) -> Body:
    if tool.get("type") not in (None, "custom"):
        raise fields.unsupported_type(tool, where, "tools with an input_schema")
    fields.check_fields(tool, _TOOL_FIELDS, _HARMLESS_IN_TOOLS, where)
    function = {
        "name": required(tool, "name", str, where),
        "description": optional(tool, "description", str),
        "parameters": required(tool, "input_schema", dict, where),
        "input_examples": optional(tool, "input_examples", list),
    }
    return fields.tool_schema(function)
