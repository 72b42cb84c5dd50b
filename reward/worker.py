"""A scoring process. Functions run on its main thread, where they may use signals."""

import asyncio
import copy
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from configs.secrets import masker, secret_values, watch
from configs.user_code import user_traceback
from reward.calls.trl_support import CallLog
from reward.functions import Loaded, Traits, UserFunction, Verifier
from reward.score import Call, Outcome, ScoreFailure, overran, read_result, shown
from rollout.environments.remote import EnvironmentHandle
from workers.cluster.sites import Sites
from workers.sandbox.program import SandboxOutage

_LATE = object()
_TICK_SECONDS = 0.05


# It has no async method: Ray would run such an actor off the main thread.
class ScoreWorker:
    def load(self, functions: Mapping[str, UserFunction | Verifier], timeout: float, sites: Sites) -> dict[str, Traits]:
        for function in functions.values():
            watch(secret_values(function.config))
        sites.settle_in()
        self._loop = asyncio.new_event_loop()  # One for all calls, so a function can keep a client open.
        asyncio.set_event_loop(self._loop)
        self._functions = {name: function.load(sites.code) for name, function in functions.items()}
        self._timeout = timeout
        return {name: function.traits for name, function in self._functions.items()}

    def attach(self, name: str, model_arguments: Callable[[], Mapping[str, Any]]) -> None:
        function = self._functions[name]
        offered = model_arguments()
        accepted = {key: offered[key] for key in function.traits.signature.model_arguments}
        function.keywords = {**accepted, **function.keywords}

    def score(self, name: str, calls: list[Call]) -> list[list[Outcome]]:
        """For each call, the outcomes of its samples."""
        function = self._functions[name]
        logs = [CallLog() if function.traits.signature.style == "trl" else None for _ in calls]
        tasks = [self._begin(function, call, log) for call, log in zip(calls, logs, strict=True)]
        was_blocked = self._loop.run_until_complete(_seconds_blocked(tasks)) > self._timeout / 4
        late = overran(self._timeout, was_blocked)
        results = [late if task.result() is _LATE else task.result() for task in tasks]
        return list(map(_outcomes, calls, results, logs))

    def _begin(self, function: Loaded, call: Call, log: CallLog | None) -> "asyncio.Future[Any]":
        """Called while no loop runs, so a plain function may start its own."""
        try:
            result = function.call(**{**_arguments(function, call, log), **function.keywords})
            if isinstance(result, Iterator):  # Its items are still to be computed.
                result = list(result)
        except BaseException as error:  # Also an exit or a cancellation, which would lose the whole call.
            result = _failure(error)
        return self._loop.create_task(_finish(result, None if function.traits.limits_itself else self._timeout))


def _arguments(function: Loaded, call: Call, log: CallLog | None) -> dict[str, Any]:
    arguments = dict(call.arguments)
    if log:
        for name, value in call.arguments.items():
            if isinstance(value, list):
                arguments[name] = _unshared(value)
        loggers = {"log_extra": log.log_extra, "log_metric": log.log_metric}
        arguments |= {name: logger for name, logger in loggers.items() if function.traits.signature.takes(name)}
    for name in arguments.keys() & {"environment", "environments"}:
        arguments[name] = _opened(arguments[name])
    return arguments


def _opened(value: Any) -> Any:
    if isinstance(value, list):
        return [_opened(each) for each in value]
    return value.open() if isinstance(value, EnvironmentHandle) else value


def _unshared(values: list[Any]) -> list[Any]:
    """In TRL each completion has a copy of its row, which a function may use up."""
    seen = set()
    copies = []
    for value in values:
        copies.append(copy.deepcopy(value) if id(value) in seen else value)
        seen.add(id(value))
    return copies


def _outcomes(call: Call, result: Any, log: CallLog | None) -> list[Outcome]:
    if isinstance(result, ScoreFailure):
        return [result] * (call.size or 1)
    if call.size is None:
        return [read_result(result)]
    if hasattr(result, "tolist"):
        result = result.tolist()
    if not isinstance(result, list | tuple) or len(result) != call.size:
        return [ScoreFailure(f"returned {shown(result)}, and not a list of {call.size} scores.")] * call.size
    return log.outcomes(list(result)) if log else list(map(read_result, result))


async def _finish(result: Any, timeout: float | None) -> Any:
    if not inspect.isawaitable(result):
        return result
    try:
        async with asyncio.timeout(timeout) as limit:
            return await result
    except BaseException as error:
        return _LATE if limit.expired() else _failure(error)


async def _seconds_blocked(calls: "list[asyncio.Future[Any]]") -> float:
    """Waits for them. A sample that is late while nothing held up the loop has only itself to blame."""
    blocked = 0.0
    pending = set(calls)
    while pending:
        started = time.monotonic()
        _, pending = await asyncio.wait(pending, timeout=_TICK_SECONDS)
        blocked += max(0.0, time.monotonic() - started - _TICK_SECONDS)
    return blocked


def _failure(error: BaseException) -> ScoreFailure:
    if isinstance(error, SandboxOutage):
        return ScoreFailure(f"could not run the code, because the sandbox failed: {error}")
    return ScoreFailure(f"raised:\n{masker().in_log(user_traceback(error))}")
