"""Turns a resolved tree of plain values into the frozen dataclasses, reporting every bad key at once."""

import logging
import math
import operator
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from configs.checks.idle import is_idle
from configs.checks.long_tail import with_stale_tokens_weighed
from configs.errors import LockstepError
from configs.keys import describe_unknown
from configs.schema import DERIVED_DEFAULTS, Config
from configs.schema.setting import About, FunctionPath, Key, keys_of, target_of

logger = logging.getLogger("lockstep")

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class _OutOfRange(ValueError):
    pass


@dataclass
class _BadKeys:
    problems: dict[str, str] = field(default_factory=dict)  # By path.
    out_of_range: list[str] = field(default_factory=list)


def build_config(tree: Mapping[str, Any]) -> Config:
    bad = _BadKeys()
    config: Config = _build_section(Config(), tree, "", bad)
    # Scripts switch a feature off by setting all its keys to 0. Such a key keeps its default.
    idle = [path for path in bad.out_of_range if is_idle(config, path)]
    if idle:
        logger.warning("Out of range, but part of something that is off, and so ignored: %s.", ", ".join(idle))
    problems = {path: text for path, text in bad.problems.items() if path not in idle}
    # A key that only inherited a bad value would repeat the complaint about the key it came from.
    references = {f"${{{path}}}" for path in problems}
    inherited = {path for path, default in DERIVED_DEFAULTS.items() if default in references}
    if problems:
        raise LockstepError("\n".join(text for path, text in problems.items() if path not in inherited))
    return with_stale_tokens_weighed(config)


def _build_section(defaults: Any, tree: Any, path: str, bad: _BadKeys) -> Any:
    if not isinstance(tree, Mapping):
        bad.problems[path] = f"{path} is a section, but got {tree!r}. Set the keys inside it."
        return defaults
    keys = {key.name: key for key in keys_of(defaults, path)}
    values = {name: key.default for name, key in keys.items()}
    for name, value in tree.items():
        key_path = f"{path}.{name}" if path else str(name)
        if name in keys:
            values[name] = _build_value(keys[name], value, bad)
        elif name != "_target_":
            bad.problems[key_path] = describe_unknown(_first_leaf(key_path, value))
        elif value != target_of(defaults):
            bad.problems[key_path] = f"{key_path} must be {target_of(defaults)}, but got {value!r}. Leave it out."
    return type(defaults)(**values)


def _build_value(key: Key, value: Any, bad: _BadKeys) -> Any:
    """The key's default, if the value is bad."""
    if key.is_section:
        return _build_section(key.default, value, key.path, bad)
    if key.entry_section and isinstance(value, Mapping):
        return {
            str(name): _build_section(key.entry_section, section, f"{key.path}.{name}", bad)
            for name, section in value.items()
            if section is not None  # Removes one that another file gave.
        }
    if key.item_section:
        return tuple(_build_item(key, place, item, bad) for place, item in enumerate(_as_list(value)))
    try:
        return _convert(value, key.type, key.about)
    except ValueError as expected:
        bad.problems[key.path] = f"{key.path} must be {expected}, but got {value!r}."
        if isinstance(expected, _OutOfRange):
            bad.out_of_range.append(key.path)
        return key.default


def _build_item(key: Key, place: int, item: Any, bad: _BadKeys) -> Any:
    path = f"{key.path}.{place}"
    if isinstance(item, Mapping):
        return _build_section(key.item_section, item, path, bad)
    try:
        return _convert_scalar(item, str, key.about)
    except ValueError:
        bad.problems[path] = f"{key.path} must be text or {{path: ...}}, or a list of those, but got {item!r}."
        return ""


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
        return _convert_union(value, arguments, about)
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"one of {', '.join(arguments)}")
        return value
    if kind is FunctionPath:
        if not (isinstance(value, str) and re.fullmatch(r"(.+\.py|pkg://.+):\w+|given://\w+", value)):
            raise ValueError("your own, as file.py:function")
        return value
    if origin is Mapping:
        if not isinstance(value, Mapping | None):
            raise ValueError("a mapping")
        return dict(value or {})
    if origin is tuple:
        return _convert_list(value, arguments, about)
    return _convert_scalar(value, kind, about)


def _convert_union(value: Any, options: tuple[Any, ...], about: About) -> Any:
    """As the first option that takes it."""
    if value is None and types.NoneType in options:
        return None
    errors = []
    for option in options:
        if option is types.NoneType:
            continue
        try:
            return _convert(value, option, about)
        except ValueError as error:
            errors.append(error)
    expected = " or ".join(map(str, errors))
    if any(isinstance(error, _OutOfRange) for error in errors):
        raise _OutOfRange(expected)
    raise ValueError(expected)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _convert_list(value: Any, item_kinds: tuple[Any, ...], about: About) -> tuple[Any, ...]:
    items = _as_list(value)
    has_fixed_length = item_kinds[-1] is not ...
    if has_fixed_length and len(items) != len(item_kinds):
        raise ValueError(f"a list of {len(item_kinds)} values")
    return tuple(_convert(item, item_kinds[0], about) for item in items)


def _convert_scalar(value: Any, kind: type, about: About) -> Any:
    if _is_number(value):
        if kind is float or (kind is int and float(value).is_integer()):
            _check_bounds(value, about)
            return kind(value)
        if kind is str:  # An experiment may well be called 2024.
            return str(value)
    elif kind in (str, bool) and type(value) is kind:
        return value
    raise ValueError(_TYPE_NAMES[kind])


def _is_number(value: Any) -> bool:
    """A bool is none, nor is NaN, nor an integer that no float can hold."""
    if type(value) is int:
        return abs(value) < 10**308
    return type(value) is float and not math.isnan(value)


def _check_bounds(value: float, about: About) -> None:
    for words, bound, holds in [
        ("at least", about.at_least, operator.ge),
        ("above", about.above, operator.gt),
        ("at most", about.at_most, operator.le),
        ("below", about.below, operator.lt),
    ]:
        if bound is not None and not holds(value, bound):
            raise _OutOfRange(f"{words} {bound}")
