"""Scores samples in processes of their own, so that a stuck call can be ended."""

import asyncio
import inspect
from collections import deque
from typing import Any

import ray
from ray.exceptions import RayActorError

from configs.errors import LockstepError
from configs.schema import RewardConfig
from reward.functions import load_function, user_traceback
from reward.score import Sample, Score, ScoreFailure, read_result
from workers.cluster.cores import default_worker_count
from workers.cluster.waiting import plain_errors, wait_all

_ASYNC_BATCH = 256
_GRACE_SECONDS = 2.0


def _overran(timeout: float) -> ScoreFailure:
    return ScoreFailure(f"did not return within reward.timeout={timeout:g} s.", may_be_a_neighbours=True)


class ScoreWorker:
    """The function runs on the main thread, where it may use signals."""

    def load(self, config: RewardConfig) -> bool:
        """Returns whether the function is async."""
        self._function, self._timeout = load_function(config.custom_reward_function), config.timeout
        self._loop = asyncio.new_event_loop()  # One for all calls, so the function can keep a client open.
        asyncio.set_event_loop(self._loop)
        return inspect.iscoroutinefunction(self._function)

    def score(self, samples: list[Sample]) -> list[Score | ScoreFailure]:
        return self._loop.run_until_complete(asyncio.gather(*[self._begin(sample) for sample in samples]))

    def _begin(self, sample: Sample) -> "asyncio.Future[Score | ScoreFailure]":
        # Called while no loop runs, so a plain function may start its own.
        try:
            # Configured reward_kwargs win a clash of names.
            outcome = self._function(**{**vars(sample), **self._function.keywords})
        except BaseException as error:  # Also an exit or a cancellation, which would lose the whole call.
            outcome = ScoreFailure(f"raised:\n{user_traceback(error)}")
        return self._loop.create_task(_finish(outcome, self._timeout))


# Not a method: Ray would run an actor that has an async one off the main thread.
async def _finish(outcome: Any, timeout: float) -> Score | ScoreFailure:
    if inspect.isawaitable(outcome):
        try:
            async with asyncio.timeout(timeout) as limit:
                outcome = await outcome
        except BaseException as error:
            return _overran(timeout) if limit.expired() else ScoreFailure(f"raised:\n{user_traceback(error)}")
    return outcome if isinstance(outcome, ScoreFailure) else read_result(outcome)


class ScorerPool:
    """Its processes start at once and import in the background; `prepare` waits for them."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._starting = [self._start_worker() for _ in range(config.num_workers or default_worker_count(2))]
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        self._pending: deque[tuple[Sample, asyncio.Future[Score | ScoreFailure]]] = deque()
        self._batch_size = 1

    def prepare(self) -> None:
        is_async = wait_all([loaded for _, loaded in self._starting], "the import of the reward function")[0]
        self._batch_size = _ASYNC_BATCH if is_async else 1
        for worker, _ in self._starting:
            self._idle.put_nowait(worker)
        self._starting = []

    async def score(self, sample: Sample) -> Score | ScoreFailure:
        """All calls must come from one event loop. Time in the queue does not count towards the limit."""
        result: asyncio.Future[Score | ScoreFailure] = asyncio.get_running_loop().create_future()
        self._pending.append((sample, result))
        await asyncio.sleep(0)  # Lets the rest of the group queue up, to be awaited together.
        # Each caller offers one turn on a worker. An earlier turn may have taken its sample already.
        worker = await self._idle.get()
        if batch := [self._pending.popleft() for _ in range(min(self._batch_size, len(self._pending)))]:
            outcomes, worker = await self._run(worker, [sample for sample, _ in batch])
            suspects = [isinstance(each, ScoreFailure) and each.may_be_a_neighbours for each in outcomes]
            if any(suspects):  # An async function that blocks makes a batch take the sum of its samples' times.
                self._batch_size = max(1, min(self._batch_size, len(batch) // 2))
            for (own, future), outcome, suspect in zip(batch, outcomes, suspects, strict=True):
                if suspect and len(batch) > 1:
                    [outcome], worker = await self._run(worker, [own])
                future.set_result(outcome)
        self._idle.put_nowait(worker)
        return await result

    async def _run(self, worker: Any, samples: list[Sample]) -> tuple[list[Score | ScoreFailure], Any]:
        """The outcomes, and the worker to use next."""
        try:
            async with asyncio.timeout(self._config.timeout + _GRACE_SECONDS):
                return await worker.score.remote(samples), worker
        except TimeoutError:
            failure = _overran(self._config.timeout)
        except RayActorError:
            failure = ScoreFailure(
                "ended its process: a crash, an exit, or too little memory.", may_be_a_neighbours=True
            )
        ray.kill(worker)
        worker, loaded = self._start_worker()
        with plain_errors("the import of the reward function"):
            await loaded
        return [failure] * len(samples), worker

    def _start_worker(self) -> tuple[Any, "ray.ObjectRef[bool]"]:
        actor: Any = ray.remote(ScoreWorker)
        worker = actor.options(num_cpus=0).remote()
        return worker, worker.load.remote(self._config)


def require_score(outcome: Score | ScoreFailure, origin: str) -> Score:
    if isinstance(outcome, ScoreFailure):
        raise LockstepError(f"{origin}: the reward function {outcome.reason}")
    return outcome
