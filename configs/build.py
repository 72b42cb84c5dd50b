"""Turns a resolved tree of plain values into the frozen dataclasses, reporting every bad key at once."""

import logging
import math
import operator
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from configs.checks.idle import is_idle
from configs.errors import LockstepError
from configs.keys import describe_unknown
from configs.schema import DERIVED_DEFAULTS, Config
from configs.schema.setting import About, FunctionPath, keys_of, target_of

logger = logging.getLogger("lockstep")

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class _OutOfRange(ValueError):
    pass


def build_config(tree: Mapping[str, Any]) -> Config:
    problems: dict[str, str] = {}
    out_of_range: list[str] = []
    config: Config = _build_section(Config(), tree, "", problems, out_of_range)
    # Scripts switch a feature off by setting all its keys to 0. Such a key keeps its default.
    if idle := [path for path in out_of_range if is_idle(config, path)]:
        logger.warning("Out of range, but part of something that is off, and so ignored: %s.", ", ".join(idle))
        problems = {path: text for path, text in problems.items() if path not in idle}
    # A key that only inherited a bad value would repeat the complaint about the key it came from.
    inherited = {path for path, default in DERIVED_DEFAULTS.items() if default[2:-1] in problems}
    if problems:
        raise LockstepError("\n".join(text for path, text in problems.items() if path not in inherited))
    return config


def _build_section(defaults: Any, tree: Any, path: str, problems: dict[str, str], out_of_range: list[str]) -> Any:
    if not isinstance(tree, Mapping):
        problems[path] = f"{path} is a section, but got {tree!r}. Set the keys inside it."
        return defaults
    keys = {key.name: key for key in keys_of(defaults, path)}
    values = {}
    for name, value in tree.items():
        key_path = f"{path}.{name}" if path else str(name)
        if name == "_target_":
            if value != target_of(defaults):
                problems[key_path] = f"{key_path} must be {target_of(defaults)}, but got {value!r}. Leave it out."
        elif name not in keys:
            problems[key_path] = describe_unknown(_first_leaf(key_path, value))
        elif keys[name].is_section:
            values[name] = _build_section(keys[name].default, value, key_path, problems, out_of_range)
        elif (entry := keys[name].entry_section) and isinstance(value, Mapping):
            values[name] = {
                str(own): _build_section(entry, section, f"{key_path}.{own}", problems, out_of_range)
                for own, section in value.items()
                if section is not None  # Removes one that another file gave.
            }
        else:
            try:
                values[name] = _convert(value, keys[name].type, keys[name].about)
            except ValueError as expected:
                problems[key_path] = f"{key_path} must be {expected}, but got {value!r}."
                if isinstance(expected, _OutOfRange):
                    out_of_range.append(key_path)
    return type(defaults)(**{name: values.get(name, key.default) for name, key in keys.items()})


def _first_leaf(path: str, value: Any) -> str:
    while isinstance(value, Mapping) and value:
        name, value = next(iter(value.items()))
        path = f"{path}.{name}"
    return path


def _convert(value: Any, kind: Any, about: About) -> Any:
    """The value as `kind`. Otherwise a ValueError whose text says what was expected."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if value is None and types.NoneType in arguments:
            return None
        expected = []
        for option in [option for option in arguments if option is not types.NoneType]:
            try:
                return _convert(value, option, about)
            except ValueError as error:
                expected.append(error)
        is_out_of_range = any(isinstance(error, _OutOfRange) for error in expected)
        raise (_OutOfRange if is_out_of_range else ValueError)(" or ".join(map(str, expected)))
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"one of {', '.join(arguments)}")
        return value
    if kind is FunctionPath:
        if not (isinstance(value, str) and re.fullmatch(r"(.+\.py|pkg://.+):\w+", value)):
            raise ValueError("your own, as file.py:function")
        return value
    if origin is Mapping:
        if not isinstance(value, Mapping | None):
            raise ValueError("a mapping")
        return dict(value or {})
    if origin is tuple:
        items = value if isinstance(value, list) else [] if value is None else [value]
        if arguments[-1] is not ... and len(items) != len(arguments):
            raise ValueError(f"a list of {len(arguments)} values")
        return tuple(_convert(item, arguments[0], about) for item in items)
    return _convert_scalar(value, kind, about)


def _convert_scalar(value: Any, kind: type, about: About) -> Any:
    is_number = abs(value) < 10**308 if type(value) is int else type(value) is float and not math.isnan(value)
    if (kind is float and is_number) or (kind is int and is_number and float(value).is_integer()):
        for words, bound, holds in [
            ("at least", about.at_least, operator.ge),
            ("above", about.above, operator.gt),
            ("at most", about.at_most, operator.le),
            ("below", about.below, operator.lt),
        ]:
            if bound is not None and not holds(value, bound):
                raise _OutOfRange(f"{words} {bound}")
        return kind(value)
    if kind is str and is_number:  # An experiment may well be called 2024.
        return str(value)
    if kind in (str, bool) and type(value) is kind:
        return value
    raise ValueError(_TYPE_NAMES[kind])
