"""A config as one flat mapping from dotted keys to values."""

import copy
import functools
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from configs.generate import DEFAULTS_FILE
from configs.keys import KEYS
from configs.schema import DERIVED_DEFAULTS


class _Key(str):
    """A dotted key that remembers its parts, which in a user's own mapping may hold dots or not be text."""

    parts: tuple[Any, ...]


Leaves = dict[str, Any]


def leaves_of(tree: Mapping[Any, Any], parents: tuple[Any, ...] = ()) -> Leaves:
    leaves: Leaves = {}
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            leaves |= leaves_of(value, (*parents, name))
        else:
            key = _Key(".".join(map(str, (*parents, name))))
            key.parts = (*parents, name)
            leaves[key] = value
    return leaves


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def renamed(key: str, new: str) -> str:
    """`new`, in which the ending that it shares with `key` keeps its parts."""
    parts = list(key.parts) if isinstance(key, _Key) else []
    moved = _Key(new)
    ending: list[Any] = []
    while parts and new.endswith(f".{parts[-1]}"):
        new = new.removesuffix(f".{parts[-1]}")
        ending.insert(0, parts.pop())
    moved.parts = (*new.split("."), *ending)
    return moved


def over_defaults(leaves: Leaves) -> DictConfig:
    """null gives a section, or a key that follows another, its default."""
    tree = copy.deepcopy(_defaults())
    for key, value in leaves.items():
        is_section = key in KEYS and KEYS[key].is_section
        if (value is None and key in DERIVED_DEFAULTS) or (is_section and value in (None, {})):
            continue
        *parents, name = key.parts if isinstance(key, _Key) else key.split(".")
        section = tree
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[name] = value
    return OmegaConf.create(tree)


@functools.cache
def _defaults() -> dict[Any, Any]:
    return cast(dict[Any, Any], OmegaConf.to_container(OmegaConf.load(DEFAULTS_FILE)))
