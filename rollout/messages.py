"""Brings messages from OpenAI's form into the one that chat templates take. Rows, agents and the gateway share it."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")


def for_template(messages: Sequence[Message]) -> list[Message]:
    """It changes nothing a second time. What it cannot read stays as it is, for the template to take or refuse."""
    converted = [_message(message) for message in messages]
    names_by_call_id = {}
    for message in converted:
        for call in _calls_of(message):
            names_by_call_id[str(call.get("id"))] = call["function"].get("name")
        if "tool_call_id" in message:
            name = names_by_call_id.get(str(message["tool_call_id"]))
            if name:  # Some templates want a tool's name on its answer.
                message.setdefault("name", name)
    return converted


def with_arguments_as_text(messages: Sequence[Message]) -> list[Message]:
    """For the templates that add a call's arguments to a string, as DeepSeek's do."""
    converted = []
    for message in messages:
        if calls := _calls_of(message):
            message = {**message, "tool_calls": [_call_with_text_arguments(call) for call in calls]}
        converted.append(message)
    return converted


def _call_with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


def _message(given: Message) -> Message:
    # Templates ask whether a field is there, and clients write null or [] for one that is not.
    message = {name: value for name, value in given.items() if value is not None}
    message.setdefault("content", "")
    if message.get("role") == "developer":
        message["role"] = "system"
    calls = _decoded(message.get("tool_calls"))
    if not calls:
        message.pop("tool_calls", None)
    elif isinstance(calls, list):
        message["tool_calls"] = [_call(call) for call in calls]
    else:
        message["tool_calls"] = calls
    return message


def _call(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    if "function" not in given and "name" in given:
        given = {**given, "function": {"name": given["name"], "arguments": given.get("arguments")}}
    function = given.get("function")
    if not isinstance(function, dict):
        return given
    arguments = _decoded(function.get("arguments"))
    if arguments is None:
        arguments = {}
    elif not isinstance(arguments, dict):
        arguments = function["arguments"]
    return {**given, "type": "function", "function": {**function, "arguments": arguments}}


def _calls_of(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    return [call for call in calls if isinstance(call, dict) and isinstance(call.get("function"), dict)]


def _decoded(value: Any) -> Any:
    """Text that holds JSON becomes its value, and blank text None."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.strip() or "null")
    return value
