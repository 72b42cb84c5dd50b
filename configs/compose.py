"""Composes the defaults, the user's YAML and the overrides with Hydra."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.build import build_config
from configs.errors import LockstepError, summarize
from configs.generate import DEFAULTS_FILE
from configs.keys import KEYS, OLD_SPELLINGS, describe_unknown, is_known
from configs.schema import DERIVED_DEFAULTS, Config

logger = logging.getLogger("lockstep")

DEFAULT_NAME = DEFAULTS_FILE.stem


class _ShippedConfigs(SearchPathPlugin):
    """Lets a YAML file in any folder inherit `ppo_trainer` or a recipe."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("lockstep", f"file://{DEFAULTS_FILE.parent}")


def load_config(
    overrides: Sequence[str] = (), config_path: str | None = None, config_name: str = DEFAULT_NAME
) -> Config:
    return build_config(to_plain(compose_tree(overrides, config_path, config_name), resolve=True))


def compose_tree(overrides: Sequence[str], config_path: str | None, config_name: str) -> DictConfig:
    folder = Path(config_path).expanduser().resolve() if config_path else DEFAULTS_FILE.parent
    if not folder.is_dir():
        raise LockstepError(f"--config-path: there is no folder {folder}.")
    Plugins.instance().register(_ShippedConfigs)
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            composed = hydra.compose(config_name, _checked_overrides(overrides, folder))
        tree = to_plain(composed, resolve=False)
        for key in KEYS.values():  # A section left empty in YAML is null.
            section, name = _locate(tree, key.path)
            if key.is_section and name in section and section[name] is None:
                del section[name]
        _translate_old_spellings(tree)
        # Merging over the defaults lets a user's YAML hold only what it changes.
        merged = cast(DictConfig, OmegaConf.merge(OmegaConf.load(DEFAULTS_FILE), tree))
    except yaml.YAMLError as error:
        raise LockstepError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from None
    except (HydraException, OmegaConfBaseException, UnicodeError) as error:
        raise LockstepError(f"Cannot compose {config_name} from {folder}. {summarize(error)}") from None
    written = to_plain(merged, resolve=False)
    for path, default in DERIVED_DEFAULTS.items():
        section, name = _locate(written, path)
        if name in section and section[name] is None:
            OmegaConf.update(merged, path, default)
    return merged


def to_plain(tree: DictConfig, resolve: bool) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(tree, resolve=resolve, throw_on_missing=resolve))
    except OmegaConfBaseException as error:
        raise LockstepError(f"{error.full_key} cannot be resolved. {summarize(error)}") from None


def _checked_overrides(overrides: Sequence[str], folder: Path) -> list[str]:
    """Refuses unknown keys, and makes `key=`, `+key=` and `++key=` mean the same for the known ones."""
    parser, checked, problems = OverridesParser.create(), [], []
    for text in overrides:
        try:
            override = parser.parse_override(text)
        except HydraException:
            problems.append(f"cannot read the override {text!r}. Write key=value; quote special text: key=\"'a=b'\".")
            continue
        key = override.key_or_group
        if override.is_sweep_override():
            problems.append(f"{text!r} gives several values. Write a list as [a,b], or quote the text.")
        elif is_known(key):
            checked.append(text if override.is_delete() else "++" + text.lstrip("+"))
        elif key == "hydra.searchpath" or (folder / key).is_dir():  # A folder is a config group.
            checked.append(text)
        else:
            problems.append(describe_unknown(key))
    if problems:
        raise LockstepError("\n".join(problems))
    return checked


def _translate_old_spellings(tree: dict[str, Any]) -> None:
    for old, new in OLD_SPELLINGS.items():
        section, name = _locate(tree, old)
        if name not in section:
            continue
        value = section[name]
        _remove(tree, old)
        if value is None:
            continue
        *parents, new_name = new.split(".")
        section = tree
        for parent in parents:
            if not isinstance(section := section.setdefault(parent, {}), dict):
                raise LockstepError(f"{parent} is a section, but got {section!r}. Set the keys inside it.")
        if section.get(new_name, value) not in (value, KEYS[new].default):
            raise LockstepError(f"{old} is an older spelling of {new}, and they disagree. Set only the second.")
        section[new_name] = value
        logger.info("%s is read as %s.", old, new)


def _locate(tree: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    """The mapping that holds a dotted key (empty if there is none), and the key's name in it."""
    *parents, name = path.split(".")
    for parent in parents:
        tree = tree[parent] if isinstance(tree.get(parent), dict) else {}
    return tree, name


def _remove(tree: dict[str, Any], path: str) -> None:
    """Removes a dotted key, and the sections that this leaves empty."""
    name, _, rest = path.partition(".")
    if rest:
        _remove(tree[name], rest)
    if not rest or not tree[name]:
        del tree[name]
