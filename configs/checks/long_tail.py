"""Checks on `rollout.long_tail`, and what its modes imply."""

import dataclasses
from collections.abc import Iterator

from configs.checks.switch import Switch
from configs.schema import Config, LongTailConfig
from configs.sections import ROLLOUT

KEY = f"{ROLLOUT}.long_tail"


def with_stale_tokens_weighed(config: Config) -> Config:
    """Without a correction, tokens of earlier weights would pass for the current policy's."""
    correction = config.algorithm.rollout_correction
    if config.actor_rollout_ref.rollout.long_tail.mode != "partial" or correction.rollout_is or correction.bypass_mode:
        return config
    correction = dataclasses.replace(correction, rollout_is="token")
    return dataclasses.replace(config, algorithm=dataclasses.replace(config.algorithm, rollout_correction=correction))


def long_tail_problems(config: LongTailConfig) -> Iterator[str]:
    if config.mode == "defer" and config.ratio > 1:
        yield f"{KEY}.extra_ratio must be at most 1 with mode=defer, but got {config.ratio:g}. Try 0.25."
    limit = config.max_off_policy_threshold
    if config.mode == "partial" and config.ratio > limit - 1:
        yield (
            f"{KEY}.extra_ratio={config.ratio:g} launches more groups than {limit} step(s) can train on. "
            f"Lower it, or raise {KEY}.max_off_policy_threshold to at least 1 more than it."
        )


def epoch_problem(config: Config, rows: int) -> str | None:
    size = config.data.train_batch_size
    if config.algorithm.filter_groups.enable:
        size = config.algorithm.filter_groups.round_size(size, rows)
    launched = size + config.actor_rollout_ref.rollout.long_tail.extra_groups(size)
    if launched <= rows // size * size:
        return None
    return (
        f"{KEY} launches {launched} prompts for a batch of {size}, but an epoch of {rows} rows has only "
        f"{rows // size} whole batch(es). Lower data.train_batch_size or {KEY}.extra_ratio, or set {KEY}.mode=wait."
    )


def long_tail_switches(config: LongTailConfig) -> Iterator[Switch]:
    yield Switch(config.mode == "wait", "long_tail.mode is wait", [f"{KEY}.extra_ratio"])
    yield Switch(config.mode != "partial", "long_tail.mode is not partial", [f"{KEY}.max_off_policy_"])
