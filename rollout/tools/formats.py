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


@dataclass(frozen=True)
class TokenFormat:
    """A parser that reads the sampled ids, the stop token included. It is given them, the tokenizer and the tools."""

    parse: Callable[[list[int], Any, Schemas], ParsedReply]
    module: str  # Where it is defined.


Format = Callable[[str, Schemas], ParsedReply]
FORMATS: dict[str, Format | TokenFormat] = {}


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
    return ParsedReply(content, [call for block in blocks for call in _function_calls(block, tools, "string")])


@register_format("seed")
def seed(text: str, tools: Schemas) -> ParsedReply:
    content, blocks = _tool_call_blocks(text, namespace="seed:")
    return ParsedReply(content, [call for block in blocks for call in _function_calls(block, tools, None)])


@register_format("glm")
def glm(text: str, tools: Schemas) -> ParsedReply:
    content, blocks = _tool_call_blocks(text)
    return ParsedReply(content, [_keyed_call(block, tools) for block in blocks])


@register_format("gpt-oss")
def gpt_oss(text: str, tools: Schemas) -> ParsedReply:
    """Harmony. The content is what the model says to the user, without its analysis."""
    said, calls = [], []
    for message in re.split(r"<\|(?:end|call|return)\|>", text):
        header, has_body, body = message.partition("<|message|>")
        if "<|channel|>analysis" in header:
            continue
        if recipient := re.search(r"to=functions\.([^\s<]*)", header):
            calls.append(call_from_json(recipient[1], body))
        else:
            said.append(body if has_body or "<|" in header else header)
    return ParsedReply("".join(said), calls)


def call_from_json(name: str, arguments: str) -> ToolCall:
    try:
        values = _json(arguments)
    except ValueError as error:
        return ToolCall(name, {}, f"the arguments are not valid JSON: {error}.")
    return ToolCall(name, values) if isinstance(values, dict) else ToolCall(name, {}, "the arguments must be {...}.")


def _tool_call_blocks(text: str, namespace: str = "") -> tuple[str, list[str]]:
    """A closing tag may be missing. A call that the model only mentions while it thinks is none."""
    opening = f"<{namespace}tool_call>"
    closing = f"</{namespace}tool_call>"
    thinking, end, answer = text.partition(f"</{namespace}think>")
    in_a_call = opening in thinking.rpartition(closing)[2] and closing in answer.partition(opening)[0]
    if not end or in_a_call:
        end = ""
        thinking, answer = (text, "") if text.lstrip().startswith(f"<{namespace}think>") else ("", text)
    first, *rest = answer.split(opening)
    pieces = [piece.partition(closing) for piece in rest]
    return thinking + end + first + "".join(after for *_, after in pieces), [inside for inside, *_ in pieces]


def _function_calls(block: str, tools: Schemas, default_type: str | None) -> list[ToolCall]:
    calls = []
    for name, body in _tagged(block, "function"):
        values = {key: value.removeprefix("\n").removesuffix("\n") for key, value in _tagged(body, "parameter")}
        calls.append(_typed_call(name, values, tools, default_type))
    return calls or [ToolCall("", {}, "a call must hold <function=NAME>.")]


def _keyed_call(block: str, tools: Schemas) -> ToolCall:
    name, *arguments = block.split("<arg_key>")
    pairs = [argument.partition("<arg_value>") for argument in arguments]
    if len(name.split()) != 1 or not all(has_value for _, has_value, _ in pairs):
        return ToolCall("", {}, "a call must be NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>.")
    values = {key.partition("</arg_key>")[0].strip(): value.partition("</arg_value>")[0] for key, _, value in pairs}
    return _typed_call(name.strip(), values, tools, None)


def _typed_call(name: str, values: dict[str, str], tools: Schemas, default_type: str | None) -> ToolCall:
    """`default_type` is for an argument that the schema lacks. None reads it as JSON if it can."""
    parameters = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    typed = {key: _typed(value, _types_of(parameters, key) or [default_type]) for key, value in values.items()}
    return ToolCall(name, typed)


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
        return []
    any_of = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else []
    options = [each.get("type") for each in [schema, *any_of] if isinstance(each, dict)]
    return [kind for option in options for kind in (option if isinstance(option, list) else [option])]


def _typed(value: str, types: list[Any]) -> Any:
    """A value that is not of its type stays text, and the check of the arguments tells the model."""
    if "string" in types:
        return value
    try:
        return _json({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    except ValueError:
        return value
