"""Checks of the `data` section."""

import re
from collections.abc import Iterator

from configs.schema import DataConfig, TrainerConfig
from configs.schema.data import INHERITED, DataFile

_KEY_OF_TEMPLATE = {"prompt_template": "prompt_key", "ground_truth_template": "ground_truth_key"}
_PROSE = ("prompt_template", "system_prompt", "ground_truth_template")
_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\v": r"\v"}  # What is left of \alpha, \boxed, \frac and \vec.
_TYPED_LINE_BREAK = re.compile(r"\\n(?![a-z])")  # \neq and \nu are LaTeX.


def data_problems(data: DataConfig, trainer: TrainerConfig) -> Iterator[str]:
    if not data.train_files and (data.holds_out or not trainer.val_only):
        yield "data.train_files is not set. Give a parquet, JSON(L) or CSV file, a folder, or a list of them."
    if not data.has_validation and (trainer.val_only or trainer.test_freq > 0 or trainer.validation_data_dir):
        yield (
            "data.val_files is not set, but trainer.val_only, test_freq or validation_data_dir needs it. "
            "Set it, or hold out training rows, as in data.val_holdout=0.05."
        )
    if data.val_holdout > 1 and data.val_holdout % 1 != 0:
        yield f"data.val_holdout={data.val_holdout:g} must be a share below 1, or a whole number of rows."
    for name, cap in [("train_max_samples", data.train_max_samples), ("val_max_samples", data.val_max_samples)]:
        if cap == 0:
            yield f"data.{name}=0 leaves no rows. Use -1 for all of them."
    if data.train_weights and len(data.train_weights) != len(data.train_files) and not trainer.val_only:
        yield f"data.train_weights has {len(data.train_weights)} value(s) for {len(data.train_files)} data.train_files."
    yield from _class_problems(data)
    for path, file in _files_with_settings(data):
        if not file.path.strip():
            yield f"{path} has no path. Write it as {{path: FILE, ...}}."
    for path, section in _sections(data):
        if section.ground_truth_template == "":
            yield f"{path}.ground_truth_template is empty. To switch it off, set it to null."
    for key, text in _prose(data):
        for character, escape in _ESCAPES.items():
            if character in text:
                yield (
                    f"{key} has the control character {escape}, which is what double quotes in YAML, or a plain "
                    "string in Python, make of a LaTeX command. Use single quotes in YAML, and r'...' in Python."
                )


def _class_problems(data: DataConfig) -> Iterator[str]:
    if (data.custom_cls.path is None) != (data.custom_cls.name is None):
        yield "data.custom_cls.path and data.custom_cls.name go together. Set both or neither."
    if not data.custom_cls.path:
        return
    if data.train_weights:
        yield "data.train_weights cannot tell which file a row of data.custom_cls came from. Mix them in that class."
    for path, _ in _files_with_settings(data):
        yield f"{path} has settings of its own, but data.custom_cls reads all files as one. Give only its path."
    if data.holds_out:
        yield "data.val_holdout needs the same rows at each start, and data.custom_cls may vary them. Set val_files."


def data_warnings(data: DataConfig) -> Iterator[str]:
    if data.val_holdout and data.val_files:
        yield "No effect, because data.val_files is set: data.val_holdout."
    if data.val_holdout_seed and not data.holds_out:
        yield "No effect, because no rows are held out: data.val_holdout_seed."
    for name in ("prompt_template", "system_prompt"):
        if data.custom_cls.path and getattr(data, name):
            yield f"data.custom_cls builds the prompts, so data.{name} acts only if that class reads config.{name}."
    for path, section in _sections(data):
        for template, key in _KEY_OF_TEMPLATE.items():
            has_template = getattr(section, template) not in (None, INHERITED)
            if has_template and getattr(section, key) != getattr(type(section), key):
                yield f"No effect, because {path}.{template} is set: {path}.{key}."
    for key, text in _prose(data):
        if _TYPED_LINE_BREAK.search(text):
            yield rf"{key} has a backslash and an n, which stay as they are. In a shell, $'a\nb' has a line break."


def _files_with_settings(data: DataConfig) -> Iterator[tuple[str, DataFile]]:
    for key, files in [("data.train_files", data.train_files), ("data.val_files", data.val_files)]:
        for place, file in enumerate(files):
            if isinstance(file, DataFile):
                yield f"{key}.{place}", file


def _sections(data: DataConfig) -> list[tuple[str, DataConfig | DataFile]]:
    return [("data", data), *_files_with_settings(data)]


def _prose(data: DataConfig) -> Iterator[tuple[str, str]]:
    for path, section in _sections(data):
        for name in _PROSE:
            yield f"{path}.{name}", getattr(section, name) or ""
