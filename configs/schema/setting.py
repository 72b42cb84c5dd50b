"""How a key is declared. The YAML defaults, `--help` and the range checks all come from these declarations."""

import copy
import dataclasses
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NewType, TypeVar

T = TypeVar("T")
FunctionPath = NewType("FunctionPath", str)  # file.py:name, or pkg://dotted.module:name.


@dataclass(frozen=True)
class About:
    doc: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


def setting(default: T, doc: str, **bounds: float) -> T:
    metadata = {"about": About(doc, **bounds)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Key:
    name: str
    path: str
    type: Any
    default: Any
    about: About

    @property
    def is_section(self) -> bool:
        return dataclasses.is_dataclass(self.type)

    @property
    def entry_section(self) -> Any:
        """For a mapping of names to sections, such a section with its defaults."""
        if typing.get_origin(self.type) is not Mapping:
            return None
        kind = typing.get_args(self.type)[1]
        return kind() if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None

    @property
    def item_section(self) -> Any:
        """For a list whose items may be sections, such a section with its defaults."""
        if typing.get_origin(self.type) is not tuple:
            return None
        kinds = typing.get_args(typing.get_args(self.type)[0])
        return next((kind() for kind in kinds if isinstance(kind, type) and dataclasses.is_dataclass(kind)), None)

    @property
    def is_free_form(self) -> bool:
        """Whether the user chooses the keys below this one."""
        return any(typing.get_origin(kind) is Mapping for kind in (self.type, *typing.get_args(self.type)))


def keys_of(section: Any, path: str = "") -> Iterator[Key]:
    """The direct keys of a section, given as an instance that holds the defaults."""
    for field in dataclasses.fields(section):
        key_path = f"{path}.{field.name}" if path else field.name
        yield Key(field.name, key_path, field.type, getattr(section, field.name), field.metadata.get("about", About()))


def walk(section: Any, path: str = "") -> Iterator[Key]:
    """Every key below a section, each subsection before its own keys."""
    for key in keys_of(section, path):
        yield key
        if key.is_section:
            yield from walk(key.default, key.path)


def changed_keys(section: Any, defaults: Any) -> list[str]:
    return [key.name for key in keys_of(defaults) if getattr(section, key.name) != key.default]


def setting_at(section: Any, key: str) -> Any:
    for name in key.split("."):
        section = section[name] if isinstance(section, Mapping) else getattr(section, name)
    return section


def with_setting(section: T, key: str, value: Any) -> T:
    """A copy. `key` may lead through mappings, and add to them."""
    given: Any = section
    name, _, rest = key.partition(".")
    is_mapping = isinstance(given, Mapping)
    if rest:
        value = with_setting(given.get(name, {}) if is_mapping else getattr(given, name), rest, value)
    return typing.cast(T, {**given, name: value} if is_mapping else dataclasses.replace(given, **{name: value}))


def target_of(section: Any) -> str:
    return f"configs.schema.{type(section).__name__}"
