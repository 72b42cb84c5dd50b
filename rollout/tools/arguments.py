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
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_SCHEMAS = 100  # Of one parameter. References may form a cycle.


def read_json(text: str) -> Any:
    """Only what can be written out again as JSON in UTF-8. Raw newlines in strings are let through."""
    try:
        value = json.loads(text, strict=False)
        json.dumps([[[value]]], ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def types_of(parameters: Any, name: str) -> set[str] | None:
    """The JSON types that a tool's schema allows for a parameter. Empty: any. None: it has no such parameter."""
    schemas = [_inside(parameters, ["properties", name])]
    if schemas[0] is None:
        return None
    types: set[str] = set()
    for _ in range(_MAX_SCHEMAS):
        schema = schemas.pop() if schemas else None
        if isinstance(schema, dict):
            types |= _own_types(schema)
            for key in ("anyOf", "oneOf", "allOf"):
                schemas += _listed(schema.get(key))
            if isinstance(reference := schema.get("$ref"), str):
                schemas.append(_inside(parameters, reference.split("/")[1:]))
    return types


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
    kind = _KINDS[type(value)]
    is_wanted = kind in types or (kind == "integer" and "number" in types)
    # Where text is allowed, quotes are part of it.
    return text if "string" in types and (kind == "string" or not is_wanted) else value


def _value_of(text: str, types: set[str]) -> Any:
    """JSON, or Python's spelling, in which some templates show the model its earlier calls."""
    if (word := text.strip().lower()) in _WORDS and (word != "none" or text.strip() == "None"):
        return _WORDS[word]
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
    choices = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    types = {_ALIASES.get(name, name) for name in names} or {_KINDS.get(type(each), "string") for each in choices}
    return types | {"null"} if types and schema.get("nullable") else types


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _inside(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
