"""Reads records from the user's own data set class."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from configs.errors import LockstepError
from configs.schema import DataConfig
from configs.user_code import code_in_use, user_traceback
from trainer.data.reading.files import Record
from trainer.verl_adapter.config import data_tree

_KEY = "data.custom_cls"
# A class may tokenize the prompt itself. As in verl, only the messages count.
_TOKEN_COLUMNS = {"attention_mask", "dummy_tensor", "input_ids", "position_ids", "raw_prompt_ids"}


def read_custom_records(
    config: DataConfig, files: Sequence[str], max_samples: int, key: str, tokenizer: Any
) -> Iterator[Record]:
    """Each item is read once. `key` is the setting that names the files."""
    kind = _dataset_class(config)
    name = f"{config.custom_cls.name} of {', '.join(files)}"
    arguments = {
        "data_files": [str(Path(file).expanduser()) for file in files],
        "tokenizer": tokenizer,
        "processor": None,
        "config": data_tree(config),
        "max_samples": max_samples,
    }
    origin = name
    folder = Path(files[0]).expanduser().parent
    try:
        dataset = kind(**arguments)
        for index in range(len(dataset)):
            origin = f"{name}, item {index}"
            yield Record(origin, _columns(dataset[index], config, origin), has_filler_nulls=True, folder=folder)
    except LockstepError:
        raise
    except (Exception, SystemExit) as error:
        raise LockstepError(f"{key}: reading {origin} failed.\n{user_traceback(error)}") from None


def _dataset_class(config: DataConfig) -> type:
    path = config.custom_cls.path or ""
    name = config.custom_cls.name
    kind = getattr(code_in_use().import_module(path, f"{_KEY}.path"), name or "", None)
    if not isinstance(kind, type) or not hasattr(kind, "__len__") or not hasattr(kind, "__getitem__"):
        raise LockstepError(f"{_KEY}.name is {name}, but must name a class in {path} with __len__ and __getitem__.")
    if hasattr(kind, "on_batch_end"):
        raise LockstepError(
            f"{_KEY}: {name} has on_batch_end, but rows are read once, at the start, and cannot follow the training. "
            "Remove that method."
        )
    return kind


def _columns(item: Any, config: DataConfig, origin: str) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        raise LockstepError(f"{origin}: an item must be a dict, but is {item!r:.80}.")
    columns = {name: _plain(value) for name, value in item.items() if name not in _TOKEN_COLUMNS}
    messages = columns.pop("raw_prompt", None)
    if messages is not None:
        columns[config.prompt_key] = messages
    elif columns.get(config.prompt_key) is None:
        raise LockstepError(f"{origin}: the item has {list(item)}. Put its messages under raw_prompt.")
    extra_info = columns.get("extra_info") or {}
    if columns.get("tools_kwargs") and isinstance(extra_info, dict):
        columns["extra_info"] = extra_info | {"tools_kwargs": columns["tools_kwargs"]}  # Where tools look for it.
    return columns


def _plain(value: Any) -> Any:
    """A copy, as a class may hand out one object again and again. pandas gives arrays in place of lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value
