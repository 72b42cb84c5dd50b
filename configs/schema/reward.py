"""The `reward` section."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from configs.schema.setting import setting


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = setting(None, "A Python file, file://... or pkg://dotted.module; null: the built-in scorers")
    name: str = setting("compute_score", "The function in it")
    reward_kwargs: Mapping[str, Any] = setting({}, "Further keyword arguments for it")


@dataclass(frozen=True)
class RewardConfig:
    num_workers: int | None = setting(None, "Scoring processes; null: one per 2 cores, from 1 to 8", at_least=1)
    timeout: float = setting(300.0, "Seconds that scoring one sample may take", above=0)
    custom_reward_function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
