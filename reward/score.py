"""What a scorer is given, and what it must give back."""

from dataclasses import dataclass, field
from typing import Any

from configs.errors import summarize
from configs.secrets import masker
from rollout.json_values import to_json_value

_LARGEST_SCORE = 3.4e38  # Advantages are trained on in single precision.


@dataclass(frozen=True)
class Sample:
    """The keyword arguments of verl's `compute_score`."""

    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]


@dataclass(frozen=True)
class Call:
    """One call of a function in a scoring process."""

    arguments: dict[str, Any]
    size: int | None = None  # The length of its lists, and of its result. None: one sample, and no lists.


@dataclass(frozen=True)
class Score:
    value: float
    extras: dict[str, Any] = field(default_factory=dict)  # Plain JSON values.
    truncated: bool = False  # A model saw only a part of its input.
    error: str | None = None  # Scoring failed, and `reward.on_error` gave the value.
    dropped: bool = False  # There is no value, and the session takes no part in training.
    penalty: float = 0.0  # For its length. It has been taken off the value.
    applies: bool = True  # False if every reward returned None. The session is then dropped, and has not failed.
    is_blank: bool = False  # Nothing scores its row, and the run needs no score. The value is 0.


@dataclass(frozen=True)
class ScoreFailure:
    reason: str  # Continues "The reward function ...".
    may_be_a_neighbours: bool = False  # A delay or a crash hits every sample that shares the process.
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class NotApplicable:
    """A function with TRL's signature returned None."""

    extras: dict[str, Any] = field(default_factory=dict)


Outcome = Score | ScoreFailure | NotApplicable


class CannotScore(Exception):
    """Its text is a failure's reason."""


def overran(timeout: float, may_be_a_neighbours: bool = False) -> ScoreFailure:
    return ScoreFailure(f"did not return within reward.timeout={timeout:g} s.", may_be_a_neighbours)


def shown(result: Any) -> str:
    try:
        return f"{masker().in_log(repr(result)):.200}"
    except Exception:  # Python writes no integer of thousands of digits.
        return f"a value of type {type(result).__name__}"


def read_extras(extras: dict[str, Any]) -> dict[str, Any] | ScoreFailure:
    try:
        plain = to_json_value(extras)
    except Exception as error:
        return ScoreFailure(f"logged a value that cannot be stored. {summarize(error)}")
    mask = masker()
    return dict(mask.throughout(plain, mask.in_input))


def read_result(result: Any) -> Score | ScoreFailure:
    """A number, or a dict with `score`. True and False are an accuracy; other numbers need not be one."""
    try:
        plain = to_json_value(result)
    except Exception as error:  # The value's own methods are the user's code.
        return ScoreFailure(f"returned a value that cannot be stored. {summarize(error)}")
    if isinstance(plain, dict):
        mask = masker()
        extras = mask.throughout(plain, mask.in_input)
        if "score" not in extras:
            return ScoreFailure(f"returned a dict with the keys {list(extras)}. It needs the key 'score'.")
        value = extras["score"]
    else:
        extras = {"acc": plain} if isinstance(plain, bool) else {}
        value = plain
    if not isinstance(value, int | float) or abs(value) > _LARGEST_SCORE:
        return ScoreFailure(f"returned {shown(result)}. The score must be a finite number, within ±{_LARGEST_SCORE:g}.")
    return Score(float(value), extras)
