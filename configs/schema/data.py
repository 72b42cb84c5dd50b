"""The `data` section."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from configs.schema.setting import setting

Truncation = Literal["error", "left", "right", "middle"]
PreparedData = Literal["arithmetic", "sentiment", "calculator", "gsm8k", "math"]


@dataclass(frozen=True)
class DatasetClassConfig:
    path: str | None = setting(None, "A Python file, file://... or pkg://dotted.module with a torch Dataset class")
    name: str | None = setting(None, "The class, built with data_files, tokenizer, processor, config, max_samples")
    options: Mapping[str, Any] = setting({}, "Further keys of its config. Unknown keys under data are moved here")


@dataclass(frozen=True)
class DataConfig:
    train_files: tuple[str, ...] = setting((), "Parquet, JSON(L), CSV or TSV files, folders, globs or Hub data sets")
    train_weights: tuple[float, ...] = setting((), "Each training file's share of the prompts; empty: by size", above=0)
    val_files: tuple[str, ...] = setting((), "Likewise, for validation")
    prepare: PreparedData | None = setting(None, "Make data/<this> first, if the files are in it and it is missing")
    train_batch_size: int = setting(1024, "Prompts per step; an epoch's incomplete last batch is left out", at_least=1)
    val_batch_size: int | None = setting(None, "Validation prompts in flight at once; null: all", at_least=1)
    train_max_samples: int = setting(-1, "Row cap: a random subset if shuffle is on, else the first rows", at_least=-1)
    val_max_samples: int = setting(-1, "Likewise, for validation; -1: no cap", at_least=-1)
    max_prompt_length: int = setting(512, "Tokens, counted after the chat template", at_least=1)
    max_response_length: int = setting(512, "Tokens, the stop token included", at_least=1)
    filter_overlong_prompts: bool = setting(False, "Drop and count the rows over max_prompt_length")
    truncation: Truncation = setting("error", "A longer prompt keeps its tail (left), head (right) or ends (middle)")
    prompt_key: str = setting("prompt", "The column that holds the messages")
    prompt_suffix: str = setting("", "Text added to each prompt's last user message, such as how to give the answer")
    ground_truth_key: str | None = setting("reward_model.ground_truth", "The column of right answers; null: none")
    reward_fn_key: str = setting("data_source", "The column that picks the scorer and names validation metrics")
    default_data_source: str | None = setting(None, "The data source of rows that have none, such as openai/gsm8k")
    shuffle: bool = setting(True, "Reshuffle the training rows every epoch")
    seed: int = setting(42, "Seed of the shuffle and of the row caps", at_least=0)
    apply_chat_template_kwargs: Mapping[str, Any] = setting({}, "Passed to the chat template")
    custom_cls: DatasetClassConfig = field(default_factory=DatasetClassConfig)
