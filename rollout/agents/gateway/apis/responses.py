"""Requests of OpenAI's Responses API."""

from typing import Any

from rollout import chat_api
from rollout.agents.gateway.apis import fields
from rollout.agents.gateway.apis.fields import Body, Dialogue, Items, objects_in
from rollout.agents.gateway.forms import FREE_TEXT, Asked
from rollout.chat_api import MAX_ITEMS, ApiError, Options, optional, required
from rollout.prompts import PromptRenderer

Stored = dict[str, Items]  # By a response's id, its whole input and its output.

PREVIOUS = "previous_response_id"
_FIELDS = (
    *fields.COMMON,
    *("input", "instructions", PREVIOUS, "store", "max_output_tokens", "parallel_tool_calls", "reasoning", "text"),
    *("stream_options", "max_tool_calls"),  # The last limits only a provider's own tools.
)
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "tool_choice": chat_api.UNSUPPORTED["tool_choice"],
    "include": ([], ["reasoning.encrypted_content"]),  # A thought comes as plain text, which can be sent back as well.
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "context_management": ([],),
}
_HARMLESS_REASONING: dict[str, tuple[Any, ...]] = {"summary": ("auto",), "context": ("auto", "all_turns")}
_HARMLESS_IN_TOOLS: dict[str, tuple[Any, ...]] = {
    "defer_loading": (False,),
    "async": (False,),
    "allowed_callers": (["direct"],),
}
_FREE_TEXT_PARAMETERS = {"type": "object", "properties": {FREE_TEXT: {"type": "string"}}, "required": [FREE_TEXT]}
_GRAMMAR = "input that follows a custom tool's grammar (format)"


def read(body: Body, renderer: PromptRenderer, stored: Stored) -> tuple[Asked, Items]:
    """Also its whole input, with that of the response that it follows."""
    fields.check_fields(body, _FIELDS, _HARMLESS)
    fields.check_fields(optional(body, "text", dict) or {}, ["verbosity"], {"format": ({"type": "text"},)}, "text")
    reasoning = optional(body, "reasoning", dict) or {}
    fields.check_fields(reasoning, ["effort"], _HARMLESS_REASONING, "reasoning")
    items = [*_earlier_items(body, stored), *_own_items(body)]
    dialogue = Dialogue()
    if instructions := optional(body, "instructions", str):
        dialogue.add("instructions", "system", instructions)
    for where, item in items:
        _add_item(dialogue, item, where)
    tools = list(objects_in(body.get("tools"), "tools"))
    effort = optional(reasoning, "effort", str)
    asked = Asked(
        messages=chat_api.read_dialogue(dialogue.messages, "input", renderer.format.pictures),
        messages_field="input",
        tools=[_read_tool(tool, where) for where, tool in tools],
        template_kwargs=fields.read_template_kwargs(body, renderer.tokenizer, reasoning_effort=effort),
        options=Options.read(body, ["max_output_tokens"], "stop"),
        max_calls=fields.read_max_calls(body),
        separates_thoughts=True,
        unenforced=_unenforced(body, [tool for _, tool in tools]),
        free_text_tools=frozenset(tool["name"] for _, tool in tools if tool["type"] == "custom"),
    )
    return asked, items


def _earlier_items(body: Body, stored: Stored) -> Items:
    previous = optional(body, PREVIOUS, str)
    if previous is not None and previous not in stored:
        message = f"{PREVIOUS} names no response that this session has stored."
        raise ApiError(message, PREVIOUS, "previous_response_not_found")
    return stored.get(previous, [])


def _own_items(body: Body) -> Items:
    given = body.get("input")
    if isinstance(given, str):
        return [("input", {"role": "user", "content": given})]
    chat_api.check_length(given, "input", MAX_ITEMS["messages"])
    return list(objects_in(given, "input"))


def _add_item(dialogue: Dialogue, item: Body, where: str) -> None:
    def text(name: str) -> str:
        return str(required(item, name, str, where))

    chat_api.refuse_unsupported(item, {"namespace": ()}, f"{where}.")
    match item.get("type") or "message":
        case "message":
            dialogue.add(where, item.get("role"), _read_content(item.get("content"), f"{where}.content"))
        case "reasoning":
            dialogue.add_thought(where, _read_thought(item, where))
        case "function_call":
            dialogue.add_call(where, text("call_id"), text("name"), text("arguments"))
        case "custom_tool_call":
            dialogue.add_call(where, text("call_id"), text("name"), {FREE_TEXT: text("input")})
        case "function_call_output" | "custom_tool_call_output":
            output = _read_content(item.get("output"), f"{where}.output")
            dialogue.add(where, "tool", output, tool_call_id=text("call_id"))
        case _:
            raise fields.unsupported_type(
                item, where, "messages, reasoning, and calls of your tools with their outputs"
            )


def _read_content(content: Any, where: str) -> str | list[Body]:
    return content if isinstance(content, str) else [_read_part(part, at) for at, part in objects_in(content, where)]


def _read_part(part: Body, where: str) -> Body:
    match part.get("type"):
        case "input_text" | "output_text" | "text":
            return fields.text_part(required(part, "text", str, where))
        case "refusal":
            return fields.text_part(required(part, "refusal", str, where))
        case "input_image":
            return {"type": "image_url", "image_url": required(part, "image_url", str, where)}
    raise fields.unsupported_type(part, where, "text and images")


def _read_thought(item: Body, where: str) -> str:
    name = "content" if item.get("content") else "summary"
    texts = [required(part, "text", str, at) for at, part in objects_in(item.get(name), f"{where}.{name}")]
    if not texts and item.get("encrypted_content"):
        param = f"{where}.encrypted_content"
        raise ApiError(f"{param} is another provider's, and cannot be read.", param, "unsupported_value")
    return "\n\n".join(texts)


def _read_tool(tool: Body, where: str) -> Body:
    """Chat templates know only functions, so a custom tool becomes one with a single string."""
    if tool.get("type") not in ("function", "custom"):
        raise fields.unsupported_type(tool, where, "function and custom tools")
    own = ("parameters", "strict", "output_schema") if tool["type"] == "function" else ("format",)
    fields.check_fields(tool, ("type", "name", "description", *own), _HARMLESS_IN_TOOLS, where)
    function = {"name": required(tool, "name", str, where), "description": optional(tool, "description", str)}
    if tool["type"] == "function":
        schemas = {name: optional(tool, name, dict) for name in ("parameters", "output_schema")}
        return fields.tool_schema(function | schemas)
    if grammar := _grammar_of(tool):
        rule = f"The {FREE_TEXT} must follow this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
        function["description"] = "\n\n".join(filter(None, [function["description"], rule]))
    return fields.tool_schema(function | {"parameters": _FREE_TEXT_PARAMETERS})


def _grammar_of(tool: Body) -> Body | None:
    given: Body = optional(tool, "format", dict) or {}
    return given if given.get("type") == "grammar" else None


def _unenforced(body: Body, tools: list[Body]) -> frozenset[str]:
    asked = {
        fields.FORCED_CALL: body.get("tool_choice") == "required",
        fields.STRICT_TOOL: any(tool.get("strict") for tool in tools),
        fields.VERBOSITY: (body.get("text") or {}).get("verbosity"),
        _GRAMMAR: any(map(_grammar_of, tools)),
    }
    return fields.asked_for(asked)
