"""Finds tool calls in a reply. Time is linear in its length, and no text makes a parser raise."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollout.prompts import Schemas


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # Why a call that was begun cannot be read. It goes back to the model.


@dataclass(frozen=True)
class ParsedReply:
    content: str  # The text outside the calls.
    calls: list[ToolCall]


Format = Callable[[str, Schemas], ParsedReply]
FORMATS: dict[str, Format] = {}


def register_format(name: str) -> Callable[[Format], Format]:
    def register(parser: Format) -> Format:
        FORMATS[name] = parser
        return parser

    return register


@register_format("hermes")
def hermes(text: str, tools: Schemas) -> ParsedReply:
    content, blocks = _tool_call_blocks(text)
    return ParsedReply(content, [_json_call(block) for block in blocks])


@register_format("qwen3_coder")
def qwen3_coder(text: str, tools: Schemas) -> ParsedReply:
    content, blocks = _tool_call_blocks(text)
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    calls = []
    for block in blocks:
        functions = list(_tagged(block, "function"))
        for name, body in functions:
            values = {key: value.removeprefix("\n").removesuffix("\n") for key, value in _tagged(body, "parameter")}
            typed = {key: _typed(value, _types_of(schemas.get(name), key)) for key, value in values.items()}
            calls.append(ToolCall(name, typed))
        if not functions:
            calls.append(ToolCall("", {}, "a call must hold <function=NAME>."))
    return ParsedReply(content, calls)


def _tool_call_blocks(text: str) -> tuple[str, list[str]]:
    """A closing tag may be missing. A call that the model only mentions while it thinks is none."""
    thinking, end, answer = text.partition("</think>")
    in_a_call = (
        "<tool_call>" in thinking.rpartition("</tool_call>")[2] and "</tool_call>" in answer.partition("<tool_call>")[0]
    )
    if not end or in_a_call:
        end = ""
        thinking, answer = (text, "") if text.lstrip().startswith("<think>") else ("", text)
    first, *rest = answer.split("<tool_call>")
    pieces = [piece.partition("</tool_call>") for piece in rest]
    return thinking + end + first + "".join(after for *_, after in pieces), [inside for inside, *_ in pieces]


def _json_call(block: str) -> ToolCall:
    try:
        call = _json(block)
        arguments = call.get("arguments", {}) if isinstance(call, dict) else None
        arguments = _json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        return ToolCall("", {}, f"the call is not valid JSON: {error}.")
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", {}, 'a call must be {"name": "...", "arguments": {...}}.')
    return ToolCall(call["name"], arguments)


def _json(text: str) -> Any:
    """Only what can be written out again as JSON in UTF-8. Raw newlines in strings are let through."""
    try:
        value = json.loads(text, strict=False)
        json.dumps([[[value]]], ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def _tagged(text: str, tag: str) -> Iterator[tuple[str, str]]:
    """The name and body of each <tag=NAME>, up to its closing tag or the next one."""
    for piece in text.split(f"<{tag}=")[1:]:
        if opening := re.match(r"([^<>]*)>", piece):
            yield opening[1].strip(), piece[opening.end() :].partition(f"</{tag}>")[0]


def _types_of(parameters: Any, name: str) -> list[Any]:
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    schema = properties.get(name) if isinstance(properties, dict) else None
    if not isinstance(schema, dict):
        return ["string"]
    options = [each.get("type") for each in [schema, *schema.get("anyOf", ())] if isinstance(each, dict)]
    return [kind for option in options for kind in (option if isinstance(option, list) else [option])]


def _typed(value: str, types: list[Any]) -> Any:
    """A value that is not of its type stays text, and the check of the arguments tells the model."""
    if "string" in types:
        return value
    try:
        return _json({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    except ValueError:
        return value
