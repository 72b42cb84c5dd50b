"""verl's data set class, for users to subclass."""

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from configs.errors import LockstepError, summarize
from trainer.verl_adapter.media import refuse_media

Item = dict[str, Any]

# The config keys that become attributes, with the values for a config that lacks them.
_ATTRIBUTES: dict[str, Any] = {
    "apply_chat_template_kwargs": {},
    "audio_key": "audios",
    "filter_overlong_prompts": True,
    "image_key": "images",
    "max_prompt_length": 1024,
    "need_tools_kwargs": False,
    "prompt_key": "prompt",
    "return_full_prompt": False,
    "return_raw_chat": False,
    "seed": None,
    "shuffle": False,
    "truncation": "error",
    "use_shm": False,
    "video_key": "videos",
}


class RLHFDataset:
    """`dataframe` is a `datasets.Dataset`."""

    prompt_key: str
    image_key: str
    video_key: str
    audio_key: str
    shuffle: bool
    seed: int | None

    def __init__(
        self, data_files: str | Sequence[str], tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1
    ) -> None:
        self.data_files = [data_files] if isinstance(data_files, str) else list(data_files)
        self.original_data_files = list(self.data_files)
        self.tokenizer = tokenizer
        self.config = config
        self.processor = processor
        self.max_samples = max_samples
        for name, default in _ATTRIBUTES.items():
            setattr(self, name, config.get(name, copy.copy(default)))
        self.cache_dir = str(Path(config.get("cache_dir", "~/.cache/verl/rlhf")).expanduser())
        self.num_workers = config.get("filter_overlong_prompts_workers")
        self.tool_schemas = None
        self.serialize_dataset = False
        self._download()
        self._read_files_and_tokenize()

    def _download(self, use_origin_parquet: bool = False) -> None:
        """The files are local."""
        self.data_files = [str(Path(file).expanduser()) for file in self.data_files]

    def _read_files_and_tokenize(self) -> None:
        from trainer.data.reading.files import read_records  # Agent processes import this module, and read no file.

        rows = []
        for file in self.data_files:
            rows += [record.columns for record in read_records(file, "data.custom_cls")]
        if 0 < self.max_samples < len(rows):
            order = np.random.default_rng(self.seed).permutation(len(rows)) if self.shuffle else np.arange(len(rows))
            rows = [rows[index] for index in sorted(order[: self.max_samples])]
        self.dataframe = self.maybe_filter_out_long_prompts(_as_dataframe(rows, self.data_files))

    def maybe_filter_out_long_prompts(self, dataframe: Any = None) -> Any:
        """The trainer filters and counts later, when it has the final messages and the row's tools."""
        return dataframe

    def _build_messages(self, example: Item, key: str) -> Any:
        """The images stay in their column, from which the trainer puts them into the messages."""
        media = {f"the column {self.video_key}": example.pop(self.video_key, None)}
        refuse_media("A row of data.custom_cls", **media, audio=example.pop(self.audio_key, None))
        return example[key]

    def __len__(self) -> int:
        return len(self.dataframe)

    def __getitem__(self, item: int) -> Item:
        row: Item = self.dataframe[item]
        row["raw_prompt"] = self._build_messages(row, key=self.prompt_key)
        row["extra_info"] = row.get("extra_info") or {}
        return row | lifted_fields(row["extra_info"])


def lifted_fields(extra_info: Mapping[str, Any]) -> Item:
    """The fields of `extra_info` that verl also offers as columns."""
    defaults: Item = {"index": 0, "tools_kwargs": {}, "interaction_kwargs": {}}
    return {name: default if extra_info.get(name) is None else extra_info[name] for name, default in defaults.items()}


def collate_fn(data_list: Sequence[Item]) -> Item:
    """Tensors are stacked, and any other column becomes an array of objects."""
    import torch

    batch: Item = {}
    for name in _column_names(data_list):
        values = [item[name] for item in data_list if name in item]
        if torch.is_tensor(values[0]):
            batch[name] = torch.stack(values)
        else:
            batch[name] = np.fromiter(values, object, len(values))
    return batch


def _column_names(rows: Iterable[Item]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _as_dataframe(rows: list[Item], files: Sequence[str]) -> Any:
    import datasets  # It takes a second, which agent processes are spared.

    columns = {}
    for name in _column_names(rows):
        columns[name] = [row.get(name) for row in rows]
    try:
        return datasets.Dataset.from_dict(columns)
    except (TypeError, ValueError) as error:
        raise LockstepError(
            f"data.custom_cls: the rows of {', '.join(files)} do not fit one table. Give each field one type. "
            f"{summarize(error)}"
        ) from None
