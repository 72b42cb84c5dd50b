"""A scoring process. Functions run on its main thread, where they may use signals."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

from configs.secrets import masker, secret_values, watch
from configs.user_code import user_traceback
from reward.functions import Traits, UserFunction, Verifier
from reward.score import Outcome, Sample, ScoreFailure, overran, read_result, shown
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
        accepted = {key: offered[key] for key in function.traits.model_arguments}
        function.keywords = {**accepted, **function.keywords}

    def score_each(self, name: str, samples: list[Sample]) -> list[Outcome]:
        calls = [self._begin(name, vars(each)) for each in samples]
        was_blocked = self._loop.run_until_complete(_seconds_blocked(calls)) > self._timeout / 4
        return [self._outcome(call.result(), was_blocked) for call in calls]

    def score_together(self, name: str, samples: list[Sample]) -> list[Outcome]:
        arguments = {}
        for field in vars(samples[0]):
            arguments[f"{field}s"] = [getattr(sample, field) for sample in samples]
        results: Any = self._loop.run_until_complete(self._begin(name, arguments))
        if hasattr(results, "tolist"):
            results = results.tolist()
        if results is _LATE:
            return [overran(self._timeout)] * len(samples)
        if isinstance(results, ScoreFailure):
            return [results] * len(samples)
        if not isinstance(results, list | tuple) or len(results) != len(samples):
            return [ScoreFailure(f"returned {shown(results)}, and not a list of {len(samples)} scores.")] * len(samples)
        return [read_result(result) for result in results]

    def _outcome(self, result: Any, was_blocked: bool) -> Outcome:
        if result is _LATE:
            return overran(self._timeout, was_blocked)
        return result if isinstance(result, ScoreFailure) else read_result(result)

    def _begin(self, name: str, arguments: Mapping[str, Any]) -> "asyncio.Future[Any]":
        """Called while no loop runs, so a plain function may start its own."""
        function = self._functions[name]
        try:
            result = function.call(**{**arguments, **function.keywords})
        except BaseException as error:  # Also an exit or a cancellation, which would lose the whole call.
            result = _failure(error)
        return self._loop.create_task(_finish(result, None if function.traits.limits_itself else self._timeout))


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
