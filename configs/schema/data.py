"""The `data` section."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from configs.schema.setting import setting

Truncation = Literal["error", "left", "right", "middle"]
PreparedData = Literal[
    "arithmetic",
    "sentences",
    "sentiment",
    "calculator",
    "calculator_dialogues",
    "tables",
    "shapes",
    "gsm8k",
    "math",
    "geometry3k",
]
SUPERVISED_KEYS = ("messages_key", "response_key", "tools_key", "enable_thinking_key", "min_score", "max_length")

INHERITED = "(inherited)"  # null cannot say so, as it switches a template or the ground truth off.


@dataclass(frozen=True)
class DatasetClassConfig:
    path: str | None = setting(None, "A Python file, file://... or pkg://dotted.module with a torch Dataset class")
    name: str | None = setting(None, "The class, built with data_files, tokenizer, processor, config, max_samples")
    options: Mapping[str, Any] = setting({}, "Further keys of its config. Unknown keys under data are moved here")


@dataclass(frozen=True)
class DataFile(os.PathLike[str]):
    """An entry of a list of files with settings of its own. Like a plain entry, it can stand for its path."""

    path: str = setting("", "A file, a folder, a pattern or the id of a Hub data set")
    configuration: str | None = setting(None, "The data set's configuration, which the Hub also calls a subset")
    split: str | None = setting(None, "Its split, such as test or train[:1000]")
    revision: str | None = setting(None, "Its branch, tag or commit")
    data_source: str | None = setting(None, "The data source of all its rows, whatever their columns say")
    scorer: str | None = setting(None, "A reward component, a built-in verifier or file.py:function")
    prompt_key: str = setting(INHERITED, "In place of data.prompt_key")
    prompt_template: str | None = setting(INHERITED, "In place of data.prompt_template")
    system_prompt: str | None = setting(INHERITED, "In place of data.system_prompt")
    prompt_suffix: str | None = setting(INHERITED, "In place of data.prompt_suffix")
    ground_truth_key: str | None = setting(INHERITED, "In place of data.ground_truth_key")
    ground_truth_template: str | None = setting(INHERITED, "In place of data.ground_truth_template")
    reward_fn_key: str = setting(INHERITED, "In place of data.reward_fn_key")
    image_key: str = setting(INHERITED, "In place of data.image_key")
    messages_key: str = setting(INHERITED, "In place of data.messages_key")
    response_key: str = setting(INHERITED, "In place of data.response_key")

    @classmethod
    def of(cls, entry: "str | DataFile") -> "DataFile":
        return cls(entry) if isinstance(entry, str) else entry

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        configuration = f":{self.configuration}" if self.configuration else ""
        split = f"@{self.split}" if self.split else ""
        return f"{self.path}{configuration}{split}"


@dataclass(frozen=True)
class DataConfig:
    train_files: tuple[str | DataFile, ...] = setting(
        (), "Parquet, JSON(L), CSV or TSV files, folders, globs or Hub data sets; each a name or {path: NAME, ...}"
    )
    train_weights: tuple[float, ...] = setting((), "Each training file's share of the prompts; empty: by size", above=0)
    val_files: tuple[str | DataFile, ...] = setting((), "Likewise, for validation")
    val_holdout: float = setting(
        0.0, "Without val_files, validate on this share (below 1) or count of the training rows", at_least=0
    )
    val_holdout_seed: int = setting(0, "Picks those rows. No other seed moves them", at_least=0)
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
    prompt_template: str | None = setting(None, "Builds the user message from columns, as in {problem} {choices}")
    system_prompt: str | None = setting(None, "The text of a system message at the start of each prompt")
    prompt_suffix: str = setting("", "Text added to each prompt's last user message, such as how to give the answer")
    ground_truth_key: str | None = setting("reward_model.ground_truth", "The column of right answers; null: none")
    ground_truth_template: str | None = setting(None, "Builds the right answer from columns, as in {answer:letter}")
    reward_fn_key: str = setting("data_source", "The column that picks the scorer and names validation metrics")
    default_data_source: str | None = setting(None, "The data source of rows that have none; null: their file's name")
    image_key: str = setting("images", "The column of a row's images, one for each <image> in its prompt")
    max_image_pixels: int = setting(64_000_000, "A larger image is refused", at_least=1, at_most=89_000_000)
    fetch_image_urls: bool = setting(False, "Download the images that rows name by an http or https URL")
    mm_processor_kwargs: Mapping[str, Any] = setting({}, "Settings of the model's image processor, such as max_pixels")
    messages_key: str = setting("messages", "Supervised: the column that holds a whole dialogue")
    response_key: str = setting("response", "Supervised: the column that holds the response to the row's prompt")
    tools_key: str = setting("tools", "Supervised: the column of the schemas of a dialogue's tools")
    enable_thinking_key: str = setting("enable_thinking", "Supervised: the column that gives the template that switch")
    min_score: float | None = setting(None, "Supervised: leave out rows whose column score is lower. A dump needs it")
    max_length: int | None = setting(
        None,
        "Supervised: tokens of a whole dialogue; null: the prompt's and the response's limits together",
        at_least=2,
    )
    shuffle: bool = setting(True, "Reshuffle the training rows every epoch")
    seed: int = setting(42, "Seed of the shuffle and of the row caps", at_least=0)
    apply_chat_template_kwargs: Mapping[str, Any] = setting({}, "Passed to the chat template")
    custom_cls: DatasetClassConfig = field(default_factory=DatasetClassConfig)

    @property
    def holds_out(self) -> bool:
        return bool(self.val_holdout) and not self.val_files

    @property
    def has_validation(self) -> bool:
        return bool(self.val_files or self.val_holdout)

    @property
    def scorers(self) -> tuple[str, ...]:
        """Those that entries name, each once."""
        files = map(DataFile.of, (*self.train_files, *self.val_files))
        return tuple(dict.fromkeys(file.scorer for file in files if file.scorer))
