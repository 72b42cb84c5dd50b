"""Loads the tools that the config names. It makes no `Tool` object, so the driver can do it too.

A class of another interface can be named in the YAML if its `as_tool(config, schema, where)` returns a `Tool` class.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonschema
from transformers.utils import get_json_schema

from configs.errors import LockstepError, summarize
from configs.schema import MultiTurnConfig
from configs.user_code import import_user_module, import_user_object
from rollout.prompts import Row
from rollout.tools.base import FunctionTool, Tool
from rollout.tools.formats import FORMATS, TokenFormat

SECTION = "actor_rollout_ref.rollout.multi_turn"
_ENTRY_KEYS = {"class_name", "config", "tool_schema", "max_concurrency"}


@dataclass(frozen=True)
class ToolSpec:
    schema: dict[str, Any]
    make: Callable[[], Tool]
    max_concurrency: int | None
    needs_sandbox: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    checks_own_arguments: bool = False

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def load_tools(config: MultiTurnConfig, yaml_content: Any, yaml_path: Path | None) -> dict[str, ToolSpec]:
    specs = list(_yaml_tools(yaml_content, yaml_path)) if yaml_path else []
    for location in config.function_tool_path:
        specs += _module_tools(location, {spec.make for spec in specs})
    tools = {spec.name: spec for spec in specs}
    if len(tools) < len(specs):
        twice = next(spec.name for spec in specs if tools[spec.name] is not spec)
        raise LockstepError(f"{SECTION}: two tools are called {twice}. Rename one.")
    if config.format not in FORMATS:
        raise LockstepError(
            f"{SECTION}.format is {config.format}, but the formats are {', '.join(FORMATS)}. "
            "Register yours with @register_format in a tool file."
        )
    return tools


def tools_for(row: Row, tools: Mapping[str, ToolSpec]) -> dict[str, ToolSpec]:
    if (selection := row.extra_info.get("tool_selection")) is None:
        return dict(tools)
    if not isinstance(selection, list) or not all(isinstance(name, str) and name in tools for name in selection):
        raise LockstepError(f"{row.origin}: extra_info.tool_selection must list some of the tools {list(tools)}.")
    return {name: spec for name, spec in tools.items() if name in selection}


def _yaml_tools(content: Any, path: Path) -> Iterator[ToolSpec]:
    if not isinstance(content, dict) or not isinstance(content.get("tools"), list):
        raise LockstepError(f"{SECTION}.tool_config_path: {path} must have a list called tools.")
    for number, entry in enumerate(content["tools"], 1):
        where = f"{path}, tool {number}"
        if not isinstance(entry, dict) or "class_name" not in entry or entry.keys() - _ENTRY_KEYS:
            raise LockstepError(f"{where}: it needs class_name, and may have config, tool_schema and max_concurrency.")
        kind = import_user_object(str(entry["class_name"]), path.parent, where)
        if hasattr(kind, "as_tool"):
            kind = kind.as_tool(entry.get("config") or {}, entry.get("tool_schema"), where)
            entry = {**entry, "tool_schema": None}
        yield _class_spec(kind, entry, where)


def _module_tools(location: str, known_classes: set[Any]) -> list[ToolSpec]:
    """Its decorated functions, imported ones too, and the tool classes that it defines."""
    key = f"{SECTION}.function_tool_path"
    formats = dict(FORMATS)
    module, specs = import_user_module(location, key), []
    members = {id(value): value for value in vars(module).values()}.values()
    for member in members:
        if isinstance(member, FunctionTool):
            where = f"{location}, {member.function.__name__}"
            schema = _checked_schema(member.schema, member.function, member.name, where)
            specs.append(ToolSpec(schema, _as_class(member), _checked_limit(member.max_concurrency, where)))
        elif _is_tool_class(member) and member.__module__ == module.__name__ and member not in known_classes:
            specs.append(_class_spec(member, {}, f"{location}, {member.__name__}"))
    has_format = formats != FORMATS or any(
        parser.module == module.__name__ if isinstance(parser, TokenFormat) else id(parser) in map(id, members)
        for parser in FORMATS.values()
    )
    if not specs and not has_format and not any(map(_is_tool_class, members)):
        raise LockstepError(f"{key}: {location} has no tool. Mark a function with @function_tool from rollout.tools.")
    return specs


def _is_tool_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Tool) and hasattr(value, "call")


def _as_class(tool: FunctionTool) -> type[Tool]:
    return type(tool.function.__name__, (Tool,), {"call": staticmethod(tool.function)})


def _class_spec(kind: Any, entry: Mapping[str, Any], where: str) -> ToolSpec:
    if not _is_tool_class(kind):
        raise LockstepError(f"{where}: {kind!r} must be a subclass of rollout.tools.Tool with a method `call`.")
    given = entry.get("tool_schema")
    name = None if given else kind.name or (None if kind.schema else kind.__name__.lower())
    # Bound to the class in place of an object, so that `self` is left out of the schema.
    call = inspect.getattr_static(kind, "call").__get__(kind)
    schema = _checked_schema(given or kind.schema, call, name, where, validates=not kind.checks_own_arguments)
    limit = _checked_limit(entry.get("max_concurrency", kind.max_concurrency), where)
    return ToolSpec(schema, kind, limit, kind.needs_sandbox, entry.get("config") or {}, kind.checks_own_arguments)


def _checked_limit(limit: Any, where: str) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise LockstepError(f"{where}: max_concurrency must be a whole number from 1, but is {limit!r}.")
    return limit


def _checked_schema(
    given: Any, function: Callable[..., Any], name: str | None, where: str, validates: bool = True
) -> dict[str, Any]:
    try:
        schema = given or get_json_schema(function)
    except Exception as error:
        raise LockstepError(
            f"{where}: give it type hints and a Google-style docstring that describes each argument, or a schema. "
            f"{summarize(error)}"
        ) from None
    if not isinstance(schema, dict) or not isinstance(schema.get("function"), dict):
        raise LockstepError(
            f"{where}: the schema must be {{type: function, function: {{name, description, parameters}}}}."
        )
    described = {key: value for key, value in schema["function"].items() if key != "return"}
    described |= {"name": name} if name else {}
    if not isinstance(described.get("name"), str):
        raise LockstepError(f"{where}: the schema needs function.name.")
    try:
        if validates:
            jsonschema.Draft202012Validator.check_schema(described.get("parameters") or {})
    except jsonschema.SchemaError as error:
        raise LockstepError(f"{where}: function.parameters is not a JSON Schema. {error.message}") from None
    return {"type": "function", "function": described}
