"""Finds tool calls in a reply. Time is linear in its length, and no text makes a parser raise.

What tries to be a call and cannot be read whole is a call with an error. It is never run in part, or taken for text.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from configs.user_code import UserCode, code_in_use
from rollout.prompts import Schemas
from rollout.tools.arguments import read_json, typed, types_of
from rollout.tools.attempts import tries_to_call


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
    definition: type  # The user's class behind it.


Format = Callable[[str, Schemas], ParsedReply]


def register_format(name: str) -> Callable[[Format], Format]:
    def register(parser: Format) -> Format:
        code_in_use().register_format(name, parser)
        return parser

    return register


_JSON_CALL = '{"name": "NAME", "arguments": {...}}'
_FUNCTION_CALL = "<function=NAME><parameter=KEY>VALUE</parameter></function>"
_KEYED_CALL = "NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
_HARMONY_CALL = "a message to=functions.NAME on the commentary channel, with its arguments as JSON"
_BARE_NAME = re.compile(r"\s*[^\s<({]+\s*")
_FUNCTION = re.compile(r"<function=([^<>]*)>")
_PARAMETER = re.compile(r"< ?parameter ?=([^<>]*)>")
_END_OF_PARAMETER = re.compile(r"< ?/ ?parameter ?>")


def hermes(text: str, tools: Schemas) -> ParsedReply:
    return _tagged_reply(text, tools, _json_calls, _JSON_CALL)


def qwen3_coder(text: str, tools: Schemas) -> ParsedReply:
    return _tagged_reply(text, tools, lambda block: _function_calls(block, tools, {"string"}), _FUNCTION_CALL)


def seed(text: str, tools: Schemas) -> ParsedReply:
    return _tagged_reply(text, tools, lambda block: _function_calls(block, tools, set()), _FUNCTION_CALL, "seed:")


def glm(text: str, tools: Schemas) -> ParsedReply:
    return _tagged_reply(text, tools, lambda block: _keyed_calls(block, tools), _KEYED_CALL)


def gpt_oss(text: str, tools: Schemas) -> ParsedReply:
    """Harmony. The content is what the model says to the user, without its analysis."""
    said = []
    calls: list[ToolCall] = []
    calls_in_analysis: list[ToolCall] = []
    for message in re.split(r"<\|(?:end|call|return)\|>|(?=<\|start\|>)", text):
        header, has_body, body = message.partition("<|message|>")
        if not has_body and "<|" not in header:  # Plain text, from a model that ignores the format.
            header, body = "", header
        is_analysis = "<|channel|>analysis" in header
        call = _addressed_call(header, body if has_body else None)
        if call and is_analysis:
            calls_in_analysis.append(call)
        elif call:
            calls.append(call)
        elif not is_analysis:
            said.append(body)
    content = "".join(said)
    # The model does put calls on the wrong channel. One that it makes again on the right one was a draft.
    calls = calls or calls_in_analysis
    if not calls and tries_to_call(content.strip() or text, tools):
        calls = [_malformed(_HARMONY_CALL)]
    return ParsedReply(content, calls)


FORMATS: Mapping[str, Format] = {
    "hermes": hermes,
    "qwen3_coder": qwen3_coder,
    "seed": seed,
    "glm": glm,
    "gpt-oss": gpt_oss,
}

# What a call can begin with. These formats' content has all the text before that, so a stream need not hold it back.
CALL_OPENINGS: tuple[tuple[Format, tuple[str, ...]], ...] = (
    (hermes, ("<tool_call>",)),
    (qwen3_coder, ("<tool_call>", "<function=")),
    (seed, ("<seed:tool_call>", "<function=")),
    (glm, ("<tool_call>",)),
)


def formats_of(code: UserCode) -> dict[str, Format | TokenFormat]:
    """The built-in ones and the user's, which may replace them."""
    return {**FORMATS, **code.formats}


def call_from_json(name: str, arguments: str) -> ToolCall:
    try:
        values = read_json(arguments) if arguments.strip() else {}
    except ValueError as error:
        return ToolCall(name, {}, f"the arguments are not valid JSON: {error}.")
    if not isinstance(values, dict):
        return ToolCall(name, {}, "the arguments must be {...}.")
    return ToolCall(name, values)


def _malformed(syntax: str) -> ToolCall:
    return ToolCall("", {}, f"a call must be {syntax}.")


def _addressed_call(header: str, body: str | None) -> ToolCall | None:
    """None for a Harmony message that is not meant for a tool."""
    recipient = re.search(r"to=([^\s<]*)", header)
    if recipient and recipient[1] not in ("assistant", "user"):
        if body is None:
            return _malformed(_HARMONY_CALL)
        return call_from_json(recipient[1].removeprefix("functions."), body)
    has_arguments = "<|channel|>commentary" in header and re.search(r"<\|constrain\|>|json|functions\.", header)
    if has_arguments and not recipient:
        return _malformed(_HARMONY_CALL)
    return None


def _tagged_reply(
    text: str, tools: Schemas, read_block: Callable[[str], list[ToolCall]], syntax: str, namespace: str = ""
) -> ParsedReply:
    """For formats that put each call in <tool_call>. `read_block` gives no calls if it cannot read what is inside."""
    opening = f"<{namespace}tool_call>"
    closing = f"</{namespace}tool_call>"
    end_of_thought = f"</{namespace}think>"
    malformed = _malformed(f"{opening}{syntax}{closing}")
    thought, answer = _thought_and_answer(text, opening, closing, end_of_thought)
    before_calls, *pieces = answer.split(opening)
    bare = _FUNCTION.search(before_calls)
    if bare and syntax == _FUNCTION_CALL:  # Qwen3-Coder often leaves out the first opening tag.
        pieces.insert(0, before_calls[bare.start() :])
        before_calls = before_calls[: bare.start()]
    said = [before_calls]
    calls = []
    for piece in pieces:
        block, _, after = piece.partition(closing)
        # The end of a value outside its call: the value spelt the closing tag, and was cut there.
        is_cut = "</parameter>" in after or "</arg_value>" in after
        read = [] if is_cut else read_block(block)
        calls += read or [malformed]
        said.append(after)
    outside = "".join(said)
    may_have_lost_a_call = not calls or closing in outside
    if may_have_lost_a_call and tries_to_call(outside, tools):
        calls.append(malformed)
    elif not answer.strip() and (opening in thought or tries_to_call(thought, tools)):
        calls = [ToolCall("", {}, f"a call must come after {end_of_thought}, as {opening}{syntax}{closing}.")]
    return ParsedReply(thought + outside, calls)


def _thought_and_answer(text: str, opening: str, closing: str, end_of_thought: str) -> tuple[str, str]:
    """A call that the model only mentions while it thinks is none. A thought that is left open ends at a call."""
    before, end, after = text.partition(end_of_thought)
    call_is_open_before = opening in before.rpartition(closing)[2]
    call_is_closed_after = closing in after.partition(opening)[0]
    if not end or (call_is_open_before and call_is_closed_after):  # Then it is a part of an argument.
        return "", text
    return before + end, after


def _json_calls(block: str) -> list[ToolCall]:
    try:
        value = read_json(block)
    except ValueError as error:
        return [ToolCall("", {}, f"the call is not valid JSON: {error}.")]
    written = value if isinstance(value, list) else [value]
    return [_json_call(call) for call in written]


def _json_call(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return _malformed(_JSON_CALL)
    arguments = call.get("arguments", call.get("parameters"))
    if arguments is None:  # Any other field was meant as an argument, and would be lost.
        is_bare = call.keys() <= {"name", "arguments", "parameters", "id", "type"}
        return ToolCall(call["name"], {}) if is_bare else _malformed(_JSON_CALL)
    if isinstance(arguments, str):
        return call_from_json(call["name"], arguments)
    return ToolCall(call["name"], arguments) if isinstance(arguments, dict) else _malformed(_JSON_CALL)


def _function_calls(block: str, tools: Schemas, default_types: set[str]) -> list[ToolCall]:
    calls = []
    _, functions = _split_at_tags(_FUNCTION, block)
    for name, body in functions:
        before, parameters = _split_at_tags(_PARAMETER, body)
        values = {}
        gaps = [before]  # What stands between the parameters.
        for key, rest in parameters:
            value, gap = _value_and_rest(rest)
            values[key.strip()] = value.removeprefix("\n").removesuffix("\n")
            gaps.append(gap)
        last_gap, _, after = gaps.pop().partition("</function>")
        has_stray_text = any(gap.strip() for gap in [*gaps, last_gap])
        if has_stray_text or "<function" in after or _END_OF_PARAMETER.search(after):
            return []
        calls.append(_typed_call(name.strip(), values, tools, default_types))
    return calls


def _split_at_tags(tag: re.Pattern[str], text: str) -> tuple[str, list[tuple[str, str]]]:
    """The text before the first tag, and the name in each tag with the text that follows it."""
    before, *pieces = tag.split(text)
    return before, list(zip(pieces[::2], pieces[1::2], strict=True))


def _value_and_rest(text: str) -> tuple[str, str]:
    """Without its own closing tag, a value ends where its function does."""
    if closing := _END_OF_PARAMETER.search(text):
        return text[: closing.start()], text[closing.end() :]
    value, end, rest = text.partition("</function>")
    return value, end + rest


def _keyed_calls(block: str, tools: Schemas) -> list[ToolCall]:
    name, *arguments = block.split("<arg_key>")
    values = {}
    for argument in arguments:
        key, has_value, rest = argument.partition("<arg_value>")
        value, _, after = rest.partition("</arg_value>")
        if not has_value or after.strip():
            return []
        values[key.partition("</arg_key>")[0].strip()] = value
    if not _BARE_NAME.fullmatch(name):
        return []
    return [_typed_call(name.strip(), values, tools, set())]


def _typed_call(name: str, values: dict[str, str], tools: Schemas, default_types: set[str]) -> ToolCall:
    """`default_types` are for an argument that the schema lacks. If empty, it is read as JSON if it can be."""
    parameters = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    arguments = {}
    for key, text in values.items():
        types = types_of(parameters, key)
        arguments[key] = typed(text, default_types if types is None else types)
    return ToolCall(name, arguments)
