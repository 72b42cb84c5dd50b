"""The run's config as the tree that verl's users read, with the keys that only verl has at their "off" values."""

import dataclasses
import re
import weakref
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from configs.schema import Config, DataConfig
from configs.schema.data import SUPERVISED_KEYS
from rollout.tools.toolbox import MAX_OUTPUT_CHARACTERS

_VERL_DATA_KEYS = {
    "audio_key": "audios",
    "cache_dir": "~/.cache/verl/rlhf",
    "dataloader_num_workers": 0,
    "filter_overlong_prompts_workers": 1,
    "image_patch_size": 14,
    "return_full_prompt": False,
    "return_multi_modal_inputs": False,
    "return_raw_chat": True,
    "return_raw_input_ids": False,
    "tool_config_path": None,
    "trust_remote_code": False,
    "use_shm": False,
    "video_key": "videos",
}
_VERL_ROLLOUT_KEYS = {"calculate_log_probs": True, "mode": "async"}
_VERL_MULTI_TURN_KEYS = {"use_inference_chat_template": False}

# By the config's id, while that lives. Building a tree takes far longer than a short session.
_trees: dict[int, DictConfig] = {}


def whole_tree(config: Config) -> DictConfig:
    if id(config) not in _trees:
        _trees[id(config)] = OmegaConf.create(_whole(config))
        weakref.finalize(config, _trees.pop, id(config))
    return _trees[id(config)]


def data_tree(config: DataConfig) -> DictConfig:
    return OmegaConf.create(_data_section(config))


def as_node(value: Any) -> Any:
    """A mapping or a list as Hydra would hand it over."""
    return OmegaConf.create(_plain(value)) if isinstance(value, Mapping | list) else value


def _whole(config: Config) -> dict[str, Any]:
    tree: dict[str, Any] = _plain(config)
    rollout = tree["actor_rollout_ref"]["rollout"]
    rollout.update(_VERL_ROLLOUT_KEYS)
    multi_turn = rollout["multi_turn"]
    multi_turn.update(_VERL_MULTI_TURN_KEYS)
    if multi_turn["max_tool_response_length"] is None:  # Loops compare a length with it.
        multi_turn["max_tool_response_length"] = MAX_OUTPUT_CHARACTERS
    paths = multi_turn["function_tool_path"]
    if len(paths) < 2:  # verl has one path, or null.
        multi_turn["function_tool_path"] = paths[0] if paths else None
    tree["data"] = _data_section(config.data) | {"tool_config_path": multi_turn["tool_config_path"]}
    return tree


def _data_section(config: DataConfig) -> dict[str, Any]:
    # A class may have keys of these names, with defaults of its own.
    unset = [name for name in SUPERVISED_KEYS if getattr(config, name) == getattr(DataConfig, name)]
    section = {name: value for name, value in _plain(config).items() if name not in unset}
    return {**_VERL_DATA_KEYS, **section, **_plain(config.custom_cls.options)}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # Interpolations were resolved at start-up. A `${` that is left is text.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
