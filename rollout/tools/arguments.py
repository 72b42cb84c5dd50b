"""Turns the text of a call's arguments into values."""

import ast
import contextlib
import json
from typing import Any

_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# JSON Schema has none of these names, but tools that check their own arguments use them.
_ALIASES = {
    "str": "string",
    "text": "string",
    "int": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_WORDS = {"true": True, "false": False, "null": None}
_MAX_SCHEMAS = 100  # Of one parameter. References may form a cycle.


def read_json(text: str) -> Any:
    """Only what can be written out again as JSON in UTF-8. Raw newlines in strings are let through."""
    try:
        value = json.loads(text, strict=False)
        as_deep_as_in_a_message = [[[value]]]
        json.dumps(as_deep_as_in_a_message, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def types_of(parameters: Any, name: str) -> set[str] | None:
    """The JSON types that a tool's schema allows for a parameter. Empty: any. None: it has no such parameter."""
    parameter = _inside(parameters, ["properties", name])
    if parameter is None:
        return None
    types: set[str] = set()
    unread = [parameter]
    for _ in range(_MAX_SCHEMAS):
        if not unread:
            break
        schema = unread.pop()
        if isinstance(schema, dict):
            types |= _own_types(schema)
            unread += _subschemas(schema, parameters)
    return types


def _subschemas(schema: dict[str, Any], root: Any) -> list[Any]:
    subschemas = []
    for key in ("anyOf", "oneOf", "allOf"):
        subschemas += _listed(schema.get(key))
    reference = schema.get("$ref")
    if isinstance(reference, str):
        subschemas.append(_inside(root, reference.split("/")[1:]))
    return subschemas


def typed(text: str, types: set[str]) -> Any:
    """A value that is not of its type stays text, and the check of the arguments tells the model."""
    if types == {"string"}:
        return text
    if text.strip() in ("0", "1") and types - {"null"} == {"boolean"}:
        return text.strip() == "1"
    try:
        value = _value_of(text, types)
    except ValueError:
        return text
    if "string" not in types:
        return value
    if isinstance(value, str):  # Where text is allowed, quotes are part of it.
        return text
    kind = _KINDS[type(value)]
    is_wanted = kind in types or (kind == "integer" and "number" in types)
    return value if is_wanted else text


def _value_of(text: str, types: set[str]) -> Any:
    """JSON, or Python's spelling, in which some templates show the model its earlier calls."""
    word = text.strip()
    if word == "None":  # In any other case it is an ordinary word.
        return None
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    with contextlib.suppress(ValueError):
        return read_json(text)
    if types & {"array", "object"} and text.lstrip().startswith(("[", "{", "(")):
        try:
            return read_json(json.dumps(ast.literal_eval(text.strip())))
        except (SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError("not a literal") from None
    if types & {"integer", "number"} and "string" not in types:  # Such as 007, +5 and .5.
        with contextlib.suppress(ValueError):
            return int(text)
        return read_json(json.dumps(float(text)))
    raise ValueError("not a value")


def _own_types(schema: dict[str, Any]) -> set[str]:
    names = {name.strip().lower() for name in _listed(schema.get("type")) if isinstance(name, str)}
    types = {_ALIASES.get(name, name) for name in names}
    if not types:
        choices = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types = {_KINDS.get(type(choice), "string") for choice in choices}
    if types and schema.get("nullable"):
        types.add("null")
    return types


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _inside(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
