"""Turns records into checked rows, and drops or refuses the ones that are too long."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from configs.errors import LockstepError
from configs.schema import DataConfig
from rollout.prompts import PromptRenderer, Row, Schemas
from trainer.data.files import Record, read_records

logger = logging.getLogger("lockstep")

Split = Literal["train", "val"]


def load_rows(config: DataConfig, split: Split) -> list[Row]:
    is_train, key = split == "train", f"data.{split}_files"
    files = config.train_files if is_train else config.val_files
    cap = config.train_max_samples if is_train else config.val_max_samples
    rows: list[Row] = []
    for file in files:
        if not (own := [_to_row(record, config) for record in read_records(file, key)]):
            raise LockstepError(f"{key}: {file} has no rows.")
        rows += own
    # As in verl, a field of extra_info that a row lacks is None, whichever file has it.
    gaps = dict.fromkeys(name for row in rows for name in row.extra_info)
    if 0 < cap < len(rows):
        chosen = np.random.default_rng(config.seed).permutation(len(rows))[:cap] if config.shuffle else range(cap)
        rows = [rows[index] for index in sorted(chosen)]
    return [dataclasses.replace(row, extra_info={**gaps, **row.extra_info}) for row in rows]


def _to_row(record: Record, config: DataConfig) -> Row:
    def required(column: str, fix: str) -> Any:
        if record.columns.get(column) is None:
            present = [name for name, value in record.columns.items() if value is not None]
            raise LockstepError(f"{record.origin}: the column {column!r} is missing; the row has {present}. {fix}")
        return record.columns[column]

    prompt = required(config.prompt_key, "Add it, or set data.prompt_key.")
    data_source = required(config.reward_fn_key, "Add it, or set data.reward_fn_key.")
    reward_model = required("reward_model", 'Add it as {"ground_truth": ...}.')
    if not isinstance(reward_model, dict) or "ground_truth" not in reward_model:
        raise LockstepError(f'{record.origin}: reward_model must be {{"ground_truth": ...}}; the value may be null.')
    extra_info = record.columns.get("extra_info") or {}
    if not isinstance(extra_info, dict):
        raise LockstepError(f"{record.origin}: extra_info must be an object, but is {extra_info!r:.80}.")
    messages = _messages(_without_nulls(prompt) if record.has_filler_nulls else prompt, record.origin)
    if not isinstance(agent_name := record.columns.get("agent_name"), str | None):
        raise LockstepError(f"{record.origin}: agent_name must be text, but is {agent_name!r:.80}.")
    read = (config.prompt_key, config.reward_fn_key, "reward_model", "extra_info", "agent_name")
    others = {name: value for name, value in record.columns.items() if name not in read}
    return Row(record.origin, messages, str(data_source), reward_model["ground_truth"], extra_info, agent_name, others)


def _messages(prompt: Any, origin: str) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise LockstepError(
            f'{origin}: the prompt must be text or a list of {{"role": ..., "content": ...}}, but is {prompt!r:.120}.'
        )
    return prompt


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def fit_to_length(
    rows: Sequence[Row], renderer: PromptRenderer, tools_of: Callable[[Row], Schemas], drop_overlong: bool, split: Split
) -> list[Row]:
    """Renders every row now, so that one that cannot be used stops the run at its start."""
    limit = renderer.format.max_length
    fits = [len(renderer.whole_ids(row, tools_of(row))) <= limit for row in rows]
    overlong = [row for row, fit in zip(rows, fits, strict=True) if not fit]
    if not overlong:
        return list(rows)
    if not drop_overlong:
        renderer.ids(overlong[0], tools_of(overlong[0]))  # Raises, unless truncation is allowed.
    elif len(overlong) == len(rows):
        raise LockstepError(
            f"data.{split}_files: every prompt is over {limit} tokens. Raise {renderer.format.limit_key}."
        )
    action = "dropped" if drop_overlong else f"truncated ({renderer.format.truncation})"
    examples = "; ".join(row.origin for row in overlong[:3]) + ("; ..." if len(overlong) > 3 else "")
    logger.warning(
        f"data.{split}_files: {action} {len(overlong)} of {len(rows)} prompts over {limit} tokens: {examples}"
    )
    return [row for row, fit in zip(rows, fits, strict=True) if fit or not drop_overlong]
