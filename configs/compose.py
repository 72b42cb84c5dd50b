"""Composes the defaults, the user's YAML and the overrides with Hydra."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
import hydra.version
import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.build import build_config
from configs.credentials import is_secret_name
from configs.errors import LockstepError, summarize
from configs.generate import DEFAULTS_FILE
from configs.keys import KEYS
from configs.leaves import Leaves, leaves_of, over_defaults
from configs.quoting import quoted_where_needed, with_dollars_as_text
from configs.schema import Config
from configs.user_yaml import UserConfigSource
from configs.verl.translate import translate

logger = logging.getLogger("lockstep")

DEFAULT_NAME = DEFAULTS_FILE.stem
_BASES = DEFAULTS_FILE.with_name("bases")
_RECIPES = DEFAULTS_FILE.with_name("recipes")
# verl's scripts choose their backend as config groups, and then set keys under those very names.
_BACKEND_CHOICE = re.compile(
    r"(engine|optim|model|actor|ref|critic)(@[\w.]+)?="
    r"(?P<backend>dp|fsdp2?|megatron|veomni|torchtitan|automodel|mlite|hf_model)(_actor|_ref|_critic)?"
)
_ASYNCHRONOUS_BASES = ("fully_async_ppo_", "one_step_off_ppo_")
_LONGEST_KEY = 250  # Hydra looks for a folder of that name.


@dataclass(frozen=True)
class Composition:
    tree: DictConfig
    spellings: Mapping[str, str]  # By key: the other spelling that it was set in. Advice must use that, or clash.

    def config(self) -> Config:
        """It names every bad value."""
        return build_config(to_plain(self.tree, resolve=True))


def load_config(
    overrides: Sequence[str] = (), config_path: str | None = None, config_name: str = DEFAULT_NAME
) -> Config:
    return compose(overrides, config_path, config_name).config()


def compose(
    overrides: Sequence[str],
    config_path: str | None,
    config_name: str,
    values: Leaves | None = None,
    implied: Mapping[str, object] | None = None,
    ground: Leaves | None = None,
) -> Composition:
    """`values` win over the overrides, and both over what is `implied`. Every bad key is reported at once.

    `ground` takes the place of the defaults, so that any spelling of a key replaces it.
    """
    folder = _config_folder(config_path, config_name)
    problems: list[str] = []
    try:
        given = _given(overrides, folder, config_name, problems)
        leaves = {**(implied or {}), **_with_lone_items_listed(given), **_with_lone_items_listed(values or {})}
        translation = translate(with_dollars_as_text(leaves))
        translated = with_dollars_as_text(translation.leaves)  # Translating undoes some escapes.
        tree = over_defaults({**(ground or {}), **translated})
    except yaml.YAMLError as error:
        raise LockstepError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from None
    except (HydraException, OmegaConfBaseException, UnicodeError, RecursionError) as error:
        if isinstance(error, MissingConfigException) and error.missing_cfg_file == config_name:
            raise _no_such_config(config_name, folder if config_path else None) from None
        raise LockstepError(f"Cannot compose {config_name} from {folder}. {summarize(error)}") from None
    problems += translation.problems
    if problems:
        try:
            build_config(to_plain(tree, resolve=True))
        except LockstepError as error:
            problems.append(str(error))
        raise LockstepError("\n".join(problems))
    for notice in translation.notices:
        logger.info("%s", notice)
    return Composition(tree, translation.spellings)


def _with_lone_items_listed(leaves: Leaves) -> Leaves:
    """One mapping in place of a list of them has been taken apart like a section."""
    listed: Leaves = {}
    for key, value in leaves.items():
        parent, _, name = key.rpartition(".")
        if parent in KEYS and KEYS[parent].item_section:
            [item] = listed.setdefault(parent, [{}])
            item[name] = value
        else:
            listed[key] = value
    return listed


def to_plain(tree: DictConfig, resolve: bool) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(tree, resolve=resolve, throw_on_missing=resolve))
    except OmegaConfBaseException as error:
        raise _unresolved(tree, error) from None


def _unresolved(tree: DictConfig, error: OmegaConfBaseException) -> LockstepError:
    """A key that only follows another is not at fault, and nor is one whose section was given a value."""
    written = leaves_of(to_plain(tree, resolve=False))
    for key, value in written.items():
        if key in KEYS and KEYS[key].is_section:
            return LockstepError(f"{key} is a section, but got {value!r}. Set the keys inside it.")
    key = str(error.full_key)
    seen = set()
    while key not in seen and re.fullmatch(r"\$\{[\w.]+\}", str(written.get(key))) and written[key][2:-1] in written:
        seen.add(key)
        key = written[key][2:-1]
    return LockstepError(f"{key} cannot be resolved. {summarize(error)}")


def _no_such_config(config_name: str, given_folder: Path | None) -> LockstepError:
    where = f" in {given_folder}" if given_folder else ""
    recipes = ", ".join(f"recipes/{path.stem}" for path in sorted(_RECIPES.glob("*.yaml")))
    return LockstepError(
        f"--config-name: there is no {config_name}{where}. Give its folder in --config-path, or name one of {recipes}."
    )


def _config_folder(config_path: str | None, config_name: str) -> Path:
    folder = Path(config_path or _BASES).expanduser().resolve()
    # verl's scripts name its own folder, as `config`, together with one of its base files.
    is_base = (_BASES / f"{config_name.removesuffix('.yaml')}.yaml").is_file()
    is_verls = is_base and (folder.match("verl/trainer/config") or not folder.is_dir())
    if is_verls or folder == DEFAULTS_FILE.parent.resolve():
        return _BASES
    if config_name.startswith(_ASYNCHRONOUS_BASES) and not folder.is_dir():
        raise LockstepError(
            f"--config-name: {config_name} is for asynchronous training, which is not built. Leave out both flags and "
            "async_training.*. For less waiting, set actor_rollout_ref.rollout.long_tail.mode."
        )
    if not folder.is_dir():
        raise LockstepError(f"--config-path: there is no folder {folder}.")
    return folder


def _given(overrides: Sequence[str], folder: Path, config_name: str, problems: list[str]) -> Leaves:
    """What the user has set. `key=`, `+key=` and `++key=` mean the same, and `~key` gives a key its default back."""
    passed, deleted = _read_overrides(overrides, folder, problems)
    with _own_hydra(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*verl.* is not available")  # Our bases stand in for that search path.
        leaves = leaves_of(to_plain(hydra.compose(config_name, passed), resolve=False))
    return {key: value for key, value in leaves.items() if not _is_within(key, deleted)}


def _read_overrides(overrides: Sequence[str], folder: Path, problems: list[str]) -> tuple[list[str], set[str]]:
    """Returns the overrides for Hydra, and the keys that get their defaults back."""
    parser = OverridesParser.create()
    passed = []
    deleted: set[str] = set()
    for text in map(quoted_where_needed, overrides):
        try:
            override = parser.parse_override(text)
        except (HydraException, ValueError, RecursionError):
            name = text.partition("=")[0]
            shown = name if is_secret_name(name) else text
            problems.append(
                f"cannot read the override {shown!r:.300}. Write key=value; quote special text: key=\"'a=b'\"."
            )
            continue
        key = override.key_or_group
        if len(key) > _LONGEST_KEY:
            problems.append(f"there is no key as long as {key:.60}...")
        elif override.is_sweep_override():
            problems.append(f"{text!r} gives several values. Write a list as [a,b], quote the text, or use --multirun.")
        elif key == "hydra.searchpath" or os.path.isdir(folder / key):  # noqa: PTH112  # A config group.
            passed.append(text)
        elif choice := _BACKEND_CHOICE.fullmatch(text):
            if choice["backend"] != "hf_model":  # The only kind of model, under every backend.
                passed.append(f"++model_engine={choice['backend']}")
        elif override.is_delete():
            deleted.add(key)
        elif not key.startswith("hydra."):  # Hydra itself writes nothing here, so its other keys have nothing to set.
            passed.append("++" + text.lstrip("+"))
            deleted.discard(key)
    return passed, deleted


def _is_within(key: str, sections: set[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


@contextlib.contextmanager
def _own_hydra(folder: Path) -> Iterator[None]:
    """Hydra keeps its state in singletons, and the caller may be a Hydra program too."""
    kinds = (GlobalHydra, JobRuntime, hydra.version.VersionBase)
    callers = {kind: Singleton._instances.pop(kind, None) for kind in kinds}
    try:
        hydra.version.setbase("1.3")
        Plugins.instance().register(UserConfigSource)
        search_path = create_config_search_path(f"{UserConfigSource.scheme()}://{folder}")
        for shipped in (_BASES, DEFAULTS_FILE.parent):  # So a file in any folder can inherit `ppo_trainer` or a recipe.
            search_path.prepend("lockstep", f"file://{shipped}", anchor=SearchPathQuery(provider="schema"))
        Hydra.create_main_hydra2("lockstep", search_path)
        yield
    finally:
        for kind, instance in callers.items():
            Singleton._instances.pop(kind, None)
            if instance is not None:
                Singleton._instances[kind] = instance
