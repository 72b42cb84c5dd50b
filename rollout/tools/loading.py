"""Loads the tools that the config names or the caller gives.

It makes no `Tool` object, so the driver can do it too.
A class of another interface can be a tool if its `as_tool(config, schema, where)` returns a `Tool` class.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import jsonschema
from transformers.utils import get_json_schema

from configs.errors import LockstepError, summarize
from configs.schema import MultiTurnConfig
from configs.sections import MULTI_TURN
from configs.user_code import UserCode, given
from rollout.prompts import Row
from rollout.tools.base import FunctionTool, Tool, function_tool
from rollout.tools.formats import TokenFormat, formats_of

_FILES_KEY = f"{MULTI_TURN}.function_tool_path"
_ENTRY_KEYS = {"class_name", "config", "tool_schema", "max_concurrency"}


@dataclass(frozen=True)
class ToolSpec:
    schema: dict[str, Any]
    make: Callable[[], Tool]
    max_concurrency: int | None
    needs_sandbox: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    checks_own_arguments: bool = False
    is_method: bool = False  # Of the environment.

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def load_tools(
    config: MultiTurnConfig, code: UserCode, yaml_content: Any = None, yaml_path: Path | None = None
) -> dict[str, ToolSpec]:
    specs = list(_yaml_tools(yaml_content, yaml_path, code)) if yaml_path else []
    for location in config.function_tool_path:
        if location.startswith(given.SCHEME):
            specs += _given_tools(location, code)
        else:
            specs += _module_tools(location, code, {spec.make for spec in specs})
    tools: dict[str, ToolSpec] = {}
    for spec in specs:
        if spec.name in tools:
            raise LockstepError(f"{MULTI_TURN}: two tools are called {spec.name}. Rename one.")
        tools[spec.name] = spec
    _check_formats(config.format, code)
    return tools


def tools_for(row: Row, tools: Mapping[str, ToolSpec]) -> dict[str, ToolSpec]:
    selection = row.extra_info.get("tool_selection")
    if selection is None:
        return dict(tools)
    if not isinstance(selection, list) or not all(isinstance(name, str) and name in tools for name in selection):
        raise LockstepError(f"{row.origin}: extra_info.tool_selection must list some of the tools {list(tools)}.")
    return {name: spec for name, spec in tools.items() if name in selection}


def _check_formats(chosen: str, code: UserCode) -> None:
    formats = formats_of(code)
    if chosen not in formats:
        raise LockstepError(
            f"{MULTI_TURN}.format is {chosen}, but the formats are {', '.join(formats)}. "
            "Register yours with @register_format in a tool file."
        )
    for name, parser in code.formats.items():
        if isinstance(parser, TokenFormat):
            continue
        try:
            inspect.signature(parser).bind("text", "tools")
        except TypeError:
            raise LockstepError(f"The format {name} must be a function of a reply's text and the tools.") from None


def _yaml_tools(content: Any, path: Path, code: UserCode) -> Iterator[ToolSpec]:
    if not isinstance(content, dict) or not isinstance(content.get("tools"), list):
        raise LockstepError(f"{MULTI_TURN}.tool_config_path: {path} must have a list called tools.")
    for number, entry in enumerate(content["tools"], 1):
        where = f"{path}, tool {number}"
        if not isinstance(entry, dict) or "class_name" not in entry or entry.keys() - _ENTRY_KEYS:
            raise LockstepError(f"{where}: it needs class_name, and may have config, tool_schema and max_concurrency.")
        yield _class_spec(code.import_object(str(entry["class_name"]), path.parent, where), entry, where)


def _given_tools(location: str, code: UserCode) -> Iterator[ToolSpec]:
    tools = code.objects.rollout.tools
    if location != given.TOOLS or not tools:
        raise given.not_given(location, _FILES_KEY)
    for tool in tools:
        where = f"The given tool {given.name_of(getattr(tool, 'function', tool))}"
        if isinstance(tool, type):
            yield _class_spec(tool, {}, where)
        elif isinstance(tool, FunctionTool):
            yield _function_spec(tool, where)
        elif callable(tool):
            yield _function_spec(function_tool(tool), where)
        else:
            raise LockstepError(f"{where} must be a function or a class. Each session builds its own object.")


def _module_tools(location: str, code: UserCode, known_classes: set[Any]) -> list[ToolSpec]:
    """Its decorated functions, imported ones too, and the tool classes that it defines."""
    formats_before = code.formats
    module = code.import_module(location, _FILES_KEY)
    members = {id(value): value for value in vars(module).values()}.values()  # Each once, whatever its aliases.
    specs = []
    for member in members:
        if isinstance(member, FunctionTool):
            specs.append(_function_spec(member, f"{location}, {given.name_of(member.function)}"))
        elif _is_tool_class(member) and member.__module__ == module.__name__ and member not in known_classes:
            specs.append(_class_spec(member, {}, f"{location}, {member.__name__}"))
    has_format = code.formats != formats_before or _holds_a_format(module, code)
    if not specs and not has_format and not any(map(_is_tool_class, members)):
        raise LockstepError(
            f"{_FILES_KEY}: {location} has no tool. Mark a function with @function_tool from rollout.tools."
        )
    return specs


def _holds_a_format(module: ModuleType, code: UserCode) -> bool:
    members = {id(member) for member in vars(module).values()}
    definitions = [each.definition if isinstance(each, TokenFormat) else each for each in code.formats.values()]
    return any(id(definition) in members for definition in definitions)


def _is_tool_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Tool) and hasattr(value, "call")


def _function_spec(tool: FunctionTool, where: str) -> ToolSpec:
    schema = checked_schema(tool.schema, tool.function, tool.name, where)
    kind = type(given.name_of(tool.function), (Tool,), {"call": staticmethod(tool.function)})
    return ToolSpec(schema, kind, _checked_limit(tool.max_concurrency, where))


def _class_spec(kind: Any, entry: Mapping[str, Any], where: str) -> ToolSpec:
    config = entry.get("config") or {}
    schema = entry.get("tool_schema")
    if hasattr(kind, "as_tool"):
        kind = kind.as_tool(config, schema, where)
        schema = None
    if not _is_tool_class(kind):
        raise LockstepError(f"{where}: {kind!r} must be a subclass of rollout.tools.Tool with a method `call`.")
    if schema:
        name = None
    elif kind.schema:
        schema = kind.schema
        name = kind.name
    else:
        name = kind.name or kind.__name__.lower()
    # Bound to the class in place of an object, so that `self` is left out of the schema.
    call = inspect.getattr_static(kind, "call").__get__(kind)
    schema = checked_schema(schema, call, name, where, validates=not kind.checks_own_arguments)
    limit = _checked_limit(entry.get("max_concurrency", kind.max_concurrency), where)
    return ToolSpec(schema, kind, limit, kind.needs_sandbox, config, kind.checks_own_arguments)


def _checked_limit(limit: Any, where: str) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise LockstepError(f"{where}: max_concurrency must be a whole number from 1, but is {limit!r}.")
    return limit


def checked_schema(
    schema: Any,
    function: Callable[..., Any],
    name: str | None,
    where: str,
    validates: bool = True,
    describes_result: bool = False,
) -> dict[str, Any]:
    try:
        schema = schema or get_json_schema(function)
    except Exception as error:
        raise LockstepError(
            f"{where}: give it type hints and a Google-style docstring that describes each argument, or a schema. "
            f"{summarize(error)}"
        ) from None
    if not isinstance(schema, dict) or not isinstance(schema.get("function"), dict):
        raise LockstepError(
            f"{where}: the schema must be {{type: function, function: {{name, description, parameters}}}}."
        )
    described = {key: value for key, value in schema["function"].items() if describes_result or key != "return"}
    if name:
        described["name"] = name
    if not isinstance(described.get("name"), str):
        raise LockstepError(f"{where}: the schema needs function.name.")
    try:
        if validates:
            jsonschema.Draft202012Validator.check_schema(described.get("parameters") or {})
    except jsonschema.SchemaError as error:
        raise LockstepError(f"{where}: function.parameters is not a JSON Schema. {error.message}") from None
    return {"type": "function", "function": described}
