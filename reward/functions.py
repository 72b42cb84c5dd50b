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
from configs.secrets import masker
from configs.user_code import UserCode, given, user_traceback
from reward.calls.signature import Signature, signature_of
from rollout.metadata import TURN_REWARD_FIELDS
from workers.cluster.processes.cores import default_worker_count

_ASYNC_SAMPLES = 256
_ASYNC_GROUPS = 32
_HOW_TO_WRITE = "A reward function names what it reads, such as solution_str, messages or completions."


def scoring_processes(config: RewardConfig) -> int:
    return config.num_workers or default_worker_count(2)


@dataclass(frozen=True)
class Traits:
    at_once: int  # Calls that one process takes at a time.
    signature: Signature = field(default_factory=Signature)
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
    is_batch: bool = False  # The settings say so.

    def load(self, code: UserCode) -> Loaded:
        function, names_turn_rewards = self._find(code)
        keywords = self.config.reward_kwargs
        signature = self._signature(function, keywords)
        if inspect.isclass(function) or signature.sees_nothing:
            function = self._made_by(function, signature)
            keywords = {}
            signature = self._signature(function, keywords)
        at_once = 1
        if _is_async(function):
            at_once = _ASYNC_GROUPS if signature.style == "trl" else _ASYNC_SAMPLES
        return Loaded(function, Traits(at_once, signature, names_turn_rewards=names_turn_rewards), keywords)

    def _find(self, code: UserCode) -> tuple[Callable[..., Any], bool]:
        """And whether it names the rewards of turns."""
        location = self.config.path or ""
        if location.startswith(given.SCHEME):
            function = code.function(location, f"{self.key}.path")
            return function, any(code.objects.mentions(location, name) for name in TURN_REWARD_FIELDS)
        module = code.import_module(location, f"{self.key}.path")
        function = getattr(module, self.config.name, None)
        if not callable(function):
            raise LockstepError(f"{self.key}.name: {location} has no function {self.config.name}.")
        return function, _names_turn_rewards(module)

    def _signature(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> Signature:
        try:
            return signature_of(function, keywords, self.config.signature, self.is_batch)
        except ValueError:
            name = given.name_of(function)
            raise LockstepError(f"{self.key}: the parameters of {name} cannot be read. {_HOW_TO_WRITE}") from None

    def _made_by(self, factory: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
        name = given.name_of(factory)
        preamble = f"{self.key}: {name} takes no part of a session, so it is called once to make the reward function"
        if signature.required:
            keys = ", ".join(f"{self.key}.reward_kwargs.{each}" for each in sorted(signature.required))
            raise LockstepError(f"{preamble}. For that, set {keys}. If it is meant to score: {_HOW_TO_WRITE}")
        try:
            function: Callable[..., Any] = factory(**self.config.reward_kwargs)
        except (Exception, SystemExit) as error:
            raise LockstepError(f"{preamble}. That failed.\n{masker().in_log(user_traceback(error))}") from None
        if not callable(function):
            raise LockstepError(f"{preamble}, but it gave a {type(function).__name__}. {_HOW_TO_WRITE}")
        return function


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


def _is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _names_turn_rewards(module: ModuleType) -> bool:
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):
        return False
    return any(name in source for name in TURN_REWARD_FIELDS)
