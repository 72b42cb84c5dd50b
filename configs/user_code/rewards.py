"""The forms of `train`'s argument `reward`."""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from configs.components import RESERVED_NAMES
from configs.errors import LockstepError
from configs.user_code.given import REWARD, name_of

Weighted = Callable[..., Any] | tuple[Callable[..., Any], float]
RewardArgument = Callable[..., Any] | Sequence[Weighted] | Mapping[str, Weighted]

_FORMS = "a function, or a list or a dict of functions and (function, weight) pairs"


@dataclass(frozen=True)
class GivenRewards:
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)  # By location.
    settings: dict[str, object] = field(default_factory=dict)  # Those that they imply.


def given_rewards(reward: RewardArgument | None) -> GivenRewards:
    """A list or a dict becomes `reward.components`."""
    if reward is None:
        return GivenRewards()
    if callable(reward):
        is_batch = "solution_strs" in _parameters(reward)
        return GivenRewards({REWARD: reward}, {"reward.reward_manager.name": "batch"} if is_batch else {})
    if not isinstance(reward, list | tuple | Mapping):
        raise LockstepError(f"reward= must be {_FORMS}, but is a {type(reward).__name__}.")
    if not reward:
        raise LockstepError(f"reward= is empty. Give {_FORMS}, or leave it out.")
    given = GivenRewards()
    for name, entry in (reward if isinstance(reward, Mapping) else _by_own_names(reward)).items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
            raise LockstepError(f"reward= has the name {name!r:.80}. It labels metrics: use letters, digits, _ and -.")
        function, weight = _with_weight(entry)
        _parameters(function)
        location = f"{REWARD}/{name}"
        given.functions[location] = function
        given.settings[f"reward.components.{name}.type"] = "function"
        given.settings[f"reward.components.{name}.weight"] = weight
        given.settings[f"reward.components.{name}.function.path"] = location
    return given


def _by_own_names(entries: Sequence[Weighted]) -> dict[str, Weighted]:
    """A name that is taken gets a number."""
    named: dict[str, Weighted] = {}
    for entry in entries:
        function, _ = _with_weight(entry)
        name = stem = re.sub(r"\W", "", name_of(function))
        number = 1
        while name in named or name in RESERVED_NAMES:
            number += 1
            name = f"{stem}_{number}"
        named[name] = entry
    return named


def _with_weight(entry: Any) -> tuple[Callable[..., Any], float]:
    is_pair = isinstance(entry, list | tuple) and len(entry) == 2
    function, weight = entry if is_pair else (entry, 1.0)
    if not callable(function):
        hint = " Name a reward model in reward.components." if isinstance(function, str) else ""
        raise LockstepError(f"reward= must be {_FORMS}, but holds a {type(function).__name__}.{hint}")
    if not isinstance(weight, numbers.Real):
        raise LockstepError(f"reward= gives {name_of(function)} a weight that is a {type(weight).__name__}.")
    return function, float(weight)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:
        raise LockstepError(
            f"reward= has {name_of(function)}, whose parameters cannot be read. A reward is called by their names: "
            "write a function such as def reward(solution_str, ground_truth), or def reward(completions, **columns)."
        ) from None
