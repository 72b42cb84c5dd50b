"""Loads the functions that run in scoring processes: the user's, and the built-in verifiers."""

import asyncio
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from configs.errors import LockstepError
from configs.schema import RewardConfig, RewardFunctionConfig
from configs.user_code import UserCode, given
from rollout.metadata import TURN_REWARD_FIELDS
from workers.cluster.processes.cores import default_worker_count

_ASYNC_BATCH = 256
_MODEL_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")


def scoring_processes(config: RewardConfig) -> int:
    return config.num_workers or default_worker_count(2)


@dataclass(frozen=True)
class Traits:
    at_once: int  # Samples that one process takes at a time.
    model_arguments: tuple[str, ...] = ()  # Those that it accepts.
    limits_itself: bool = False  # Each test case has a time limit, and a problem may have hundreds of them.
    names_turn_rewards: bool = False  # Its file does, or its code.


@dataclass
class Loaded:
    call: Callable[..., Any]
    traits: Traits
    keywords: Mapping[str, Any] = field(default_factory=dict)  # They win a clash of names.


@dataclass(frozen=True)
class UserFunction:
    key: str
    config: RewardFunctionConfig

    def load(self, code: UserCode) -> Loaded:
        location = self.config.path or ""
        if location.startswith(given.SCHEME):
            function = code.function(location, f"{self.key}.path")
            names_turn_rewards = any(code.objects.mentions(location, name) for name in TURN_REWARD_FIELDS)
        else:
            module = code.import_module(location, f"{self.key}.path")
            function = getattr(module, self.config.name, None)
            if not callable(function):
                raise LockstepError(f"{self.key}.name: {location} has no function {self.config.name}.")
            names_turn_rewards = _names_turn_rewards(module)
        at_once = _ASYNC_BATCH if inspect.iscoroutinefunction(function) else 1
        traits = Traits(at_once, _accepted_model_arguments(function), names_turn_rewards=names_turn_rewards)
        return Loaded(function, traits, self.config.reward_kwargs)


@dataclass(frozen=True)
class Verifier:
    module: str
    config: RewardConfig

    def load(self, code: UserCode) -> Loaded:
        function = importlib.import_module(self.module).compute_score
        parameters = inspect.signature(function).parameters
        traits = Traits(1)
        if "sandbox" in parameters:
            from workers.sandbox.choose import open_sandbox, require_sandbox

            sandbox = open_sandbox(self.config.sandbox_fusion, scoring_processes(self.config))
            asyncio.get_event_loop().run_until_complete(require_sandbox(sandbox))
            function = functools.partial(function, sandbox=sandbox)
            traits = Traits(sandbox.concurrency, limits_itself=True)

        def call(solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any], **_: Any) -> Any:
            context = {name: value for name, value in extra_info.items() if name in parameters}
            return function(solution_str, ground_truth, **context)

        return Loaded(call, traits)


def _accepted_model_arguments(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return tuple(name for name in _MODEL_ARGUMENTS if takes_any or name in parameters)


def _names_turn_rewards(module: ModuleType) -> bool:
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):
        return False
    return any(name in source for name in TURN_REWARD_FIELDS)
