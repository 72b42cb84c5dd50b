"""Reads a session's metadata, in which anything may be missing or of the wrong type. Nothing is changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

STOP_REASONS = (
    "env_done",
    "max_turns",
    "finish_length",
    "budget_exhausted",
    "finish_abort",
    "completed",
    "context_exhausted",
    "llm_unavailable",
    "discarded_by_pipeline",
    "format_error",
    "env_error",
    "other",
    "unknown",
)
CUT_OFF = ("finish_length", "finish_abort", "budget_exhausted", "context_exhausted")
# Where verl's loops list their rewards, and where scorers find them in `extra_info`.
TURN_REWARD_FIELDS = ("tool_rewards", "turn_scores")
# By the engine's finish reason.
STOP_REASON_OF = {"stop": "completed", "length": "finish_length", "abort": "finish_abort"}


def _read(metadata: Any, key: str) -> Any:
    return metadata.get(key) if isinstance(metadata, Mapping) else None


def raw_stop_reason(metadata: Any) -> str:
    for key in ("rollout_stop_reason", "stop_reason"):
        reason = _read(metadata, key)
        if isinstance(reason, str) and reason.strip():
            return reason
    return "unknown"


def stop_reason_of(metadata: Any) -> str:
    """One of STOP_REASONS."""
    reason = raw_stop_reason(metadata).strip()
    if reason.startswith("env_error:"):
        return "env_error"
    return reason if reason in STOP_REASONS else "other"


def turns_of(metadata: Any) -> int:
    """A whole number from 0; anything else counts as 1."""
    return _count(_read(metadata, "rollout_turns"), 1)


def dialogue_turns_of(metadata: Any) -> int:
    """The prompt, each reply and each round between two replies, unless the agent counts them itself."""
    return _count(_read(metadata, "dialogue_turns"), 2 * turns_of(metadata))


def _count(turns: Any, default: int) -> int:
    is_number = isinstance(turns, int | float | np.number) and not isinstance(turns, bool)
    is_count = is_number and 0 <= turns < 2**53 and int(turns) == turns
    return int(turns) if is_count else default


def reward_extras_of(metadata: Any) -> dict[str, Any]:
    extras = _read(metadata, "reward_extra_info")
    return dict(extras) if isinstance(extras, Mapping) else {}


def listed_rewards_of(metadata: Any) -> list[float]:
    rewards: list[float] = []
    for name in TURN_REWARD_FIELDS:
        listed = _read(metadata, name)
        if isinstance(listed, list):
            rewards += [reward for reward in listed if isinstance(reward, int | float)]
    return rewards
