"""What a scorer is given, and what it must give back."""

from dataclasses import dataclass, field
from typing import Any

from rollout.json_values import to_json_value


@dataclass(frozen=True)
class Sample:
    """The keyword arguments of verl's `compute_score`."""

    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]


@dataclass(frozen=True)
class Score:
    value: float
    extras: dict[str, Any] = field(default_factory=dict)  # Plain JSON values.
    truncated: bool = False  # A model saw only a part of its input.
    error: str | None = None  # Scoring failed, and `reward.on_error` gave the value.
    dropped: bool = False  # There is no value, and the session takes no part in training.
    penalty: float = 0.0  # For its length. It has been taken off the value.


@dataclass(frozen=True)
class ScoreFailure:
    reason: str  # Continues "The reward function ...".
    may_be_a_neighbours: bool = False  # A delay or a crash hits every sample that shares the process.
    extras: dict[str, Any] = field(default_factory=dict)


Outcome = Score | ScoreFailure


class CannotScore(Exception):
    """Its text is a failure's reason."""


def overran(timeout: float, may_be_a_neighbours: bool = False) -> ScoreFailure:
    return ScoreFailure(f"did not return within reward.timeout={timeout:g} s.", may_be_a_neighbours)


def read_result(result: Any) -> Outcome:
    """A number, or a dict with `score`. True and False are an accuracy; other numbers need not be one."""
    plain = to_json_value(result)
    if isinstance(plain, dict) and "score" not in plain:
        return ScoreFailure(f"returned a dict with the keys {list(plain)}. It needs the key 'score'.")
    value = plain["score"] if isinstance(plain, dict) else plain
    if not isinstance(value, int | float):
        return ScoreFailure(f"returned {result!r:.200}. The score must be a finite number.")
    return Score(float(value), plain if isinstance(plain, dict) else {"acc": value} if isinstance(value, bool) else {})
