"""A run's settings, in each of the forms that `train` takes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from configs.compose import DEFAULT_NAME, Composition, compose, to_plain
from configs.errors import LockstepError
from configs.keys import is_free_form
from configs.leaves import leaves_of
from configs.schema import Config

Base = str | os.PathLike[str]  # A YAML file, or the name of one of ours, such as recipes/arithmetic_ppo.
Settings = Sequence[str] | Mapping[str, Any] | Base


def config_from(settings: Settings, base: Base | None) -> Config:
    return composition_from(settings, base).config()


def composition_from(settings: Settings, base: Base | None, implied: Mapping[str, object] | None = None) -> Composition:
    if not isinstance(base, str | os.PathLike | None):
        raise LockstepError(f"base= must name a YAML file or a recipe, but is a {type(base).__name__}.")
    if not isinstance(settings, str | os.PathLike | Mapping | Sequence):
        raise LockstepError(f"The settings must be a list, a mapping or a YAML file, but are {settings!r:.100}.")
    if isinstance(settings, str | os.PathLike):
        if base is not None:
            raise LockstepError(f"{settings} is a file, and so is base={base}. Name the base in that file's defaults.")
        return compose([], *_located(settings), implied=implied)
    if isinstance(settings, Mapping):
        values = to_plain(settings, resolve=True) if isinstance(settings, DictConfig) else settings
        return compose([], *_located(base), leaves_of(_nested(values, "")), implied)
    for override in settings:
        if not isinstance(override, str):
            raise LockstepError(f"An override must be text, such as 'trainer.seed=1', but one is {override!r:.100}.")
    return compose(list(settings), *_located(base), implied=implied)


def _located(base: Base | None) -> tuple[str | None, str]:
    """Hydra's config path and config name."""
    if base is None:
        return None, DEFAULT_NAME
    if isinstance(base, ConfigFile):
        return base.folder, base.name
    path = Path(base).expanduser()
    if path.is_file():
        return str(path.parent), path.name
    if "=" in path.name:
        raise LockstepError(f"Text is taken as the name of a YAML file. Put overrides in a list: [{str(base)!r:.100}].")
    if path.suffix in (".yaml", ".yml") and path.parent != Path("recipes"):
        raise LockstepError(f"There is no YAML file {path.absolute()}.")
    return None, str(base)


class ConfigFile(os.PathLike[str]):
    """As the command names it. The name may have folders of its own, and its defaults are found from `folder`."""

    def __init__(self, folder: str | None, name: str) -> None:
        self.folder = folder
        self.name = name

    def __fspath__(self) -> str:
        return str(Path(self.folder or "", self.name))


def _nested(values: Mapping[Any, Any], section: str) -> dict[Any, Any]:
    """A dotted name stands for sections, except in a mapping whose keys are the user's own."""
    tree: dict[Any, Any] = {}
    for name, value in values.items():
        key = f"{section}{name}"
        *parents, last = [name] if is_free_form(section) else str(name).lstrip("+").split(".")
        place = tree
        for parent in parents:
            place = _section_in(place, parent, key)
        if isinstance(value, Mapping) and value:
            _merge(_section_in(place, last, key), _nested(value, f"{key}."), key)
        else:
            place[last] = _plain(value, key)
    return tree


def _section_in(tree: dict[Any, Any], name: Any, key: str) -> dict[Any, Any]:
    section = tree.setdefault(name, {})
    if not isinstance(section, dict):
        raise LockstepError(f"{key} is in a section, but {name} has also been given a value. Leave one out.")
    return section


def _merge(tree: dict[Any, Any], other: Mapping[Any, Any], key: str) -> None:
    for name, value in other.items():
        if isinstance(value, dict) and value:
            _merge(_section_in(tree, name, key), value, f"{key}.{name}")
        else:
            tree[name] = value


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item, key) for name, item in value.items()}
    if isinstance(value, list | tuple) or OmegaConf.is_list(value):
        return [_plain(item, key) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise LockstepError(
        f"{key} must be a number, text, a path, a list or a mapping, but is a {type(value).__name__}. "
        "A function is an argument of its own, as in train(settings, reward=my_function)."
    )
