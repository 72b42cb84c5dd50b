"""What the three APIs' requests have in common."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rollout.chat_api import ApiError, Placed, optional, refuse_unsupported

Body = dict[str, Any]
Items = list[tuple[str, Body]]  # Each after the name of its place in the request.

# Fields that label a request, or tune a provider's billing and caches. No reply depends on them.
LABELS = (
    *("model", "user", "metadata", "client_metadata", "safety_identifier", "user_profile_id", "workspace_id"),
    *("service_tier", "speed", "inference_geo", "storage_routing"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
COMMON = (*LABELS, "stream", "temperature", "top_p", "top_k", "seed", "tools", "tool_choice", "chat_template_kwargs")
FORCED_CALL = "a forced tool call (tool_choice)"
VERBOSITY = "a verbosity"
STRICT_TOOL = "arguments that follow a tool's schema (strict)"


def check_fields(
    given: Body, known: Collection[str], harmless: Mapping[str, tuple[Any, ...]] | None = None, where: str = ""
) -> None:
    """Any field that is neither `known` nor has one of its `harmless` values is refused by name. Null is no value."""
    prefix = f"{where}." if where else ""
    harmless = harmless or {}
    refuse_unsupported(given, harmless, prefix)
    for name, value in given.items():
        if value is not None and name not in known and name not in harmless:
            raise ApiError(f"{prefix}{name} is not supported.", prefix + name, "unsupported_parameter")


def objects_in(items: Any, where: str) -> Iterator[tuple[str, Body]]:
    """Each with the name of its place."""
    if items is not None and not isinstance(items, list):
        raise ApiError(f"{where} must be an array.", where)
    for index, item in enumerate(items or ()):
        place = f"{where}[{index}]"
        if not isinstance(item, dict):
            raise ApiError(f"{place} must be an object.", place)
        yield place, item


def unsupported_type(given: Body, where: str, supported: str) -> ApiError:
    message = f"{where} has the type {given.get('type')!r:.80}, which is not supported. Only {supported} are."
    return ApiError(message, f"{where}.type", "unsupported_value")


def tool_schema(function: Body) -> Body:
    """In one order of fields, since templates show it as JSON."""
    ordered = dict.fromkeys(("name", "description", "parameters")) | function
    return {"type": "function", "function": {key: value for key, value in ordered.items() if value is not None}}


def asked_for(conditions: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name, is_asked in conditions.items() if is_asked)


def read_max_calls(body: Body) -> int | None:
    """In OpenAI's two APIs."""
    if body.get("tool_choice") == "none":
        return 0
    return 1 if optional(body, "parallel_tool_calls", bool) is False else None


def read_template_kwargs(body: Body, tokenizer: Any, **implied: Any) -> Body:
    """Variables of the template. They must not be taken for arguments of the function that renders it."""
    given: Body = optional(body, "chat_template_kwargs", dict) or {}
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    clashing = sorted(given.keys() & reserved)
    if clashing:
        raise ApiError(f"chat_template_kwargs cannot set {', '.join(clashing)}.", "chat_template_kwargs")
    if given and tokenizer.chat_template is None:
        raise ApiError("chat_template_kwargs needs a model that has a chat template.", "chat_template_kwargs")
    return {name: value for name, value in implied.items() if value not in (None, "")} | given


class Dialogue:
    """Collects messages in the chat API's form. All that the assistant says in a row is one turn."""

    def __init__(self) -> None:
        self.messages: list[Placed] = []

    def add(self, where: str, role: Any, content: Any, **others: Any) -> None:
        """`content` is text or a list of parts."""
        if role == "assistant":
            self._turn(where)["content"] += [text_part(content)] if isinstance(content, str) else content
        else:
            self.messages.append((where, {"role": role, "content": content, **others}))

    def add_thought(self, where: str, thought: str) -> None:
        self._turn(where)["reasoning_content"] += thought

    def add_call(self, where: str, call_id: str, name: str, arguments: str | Body) -> None:
        self._turn(where)["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def _turn(self, where: str) -> Any:
        if not self.messages or self.messages[-1][1]["role"] != "assistant":
            self.messages.append(
                (where, {"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
            )
        return self.messages[-1][1]


def text_part(text: str) -> Body:
    return {"type": "text", "text": text}
