"""Scores samples in processes of their own, so that a stuck call can be ended."""

import asyncio
import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayActorError

from configs.errors import LockstepError
from configs.schema import RewardConfig
from reward.functions import Traits, UserFunction, Verifier, scoring_processes
from reward.score import Call, Outcome, ScoreFailure, overran
from reward.worker import ScoreWorker
from workers.cluster.sites import Sites
from workers.cluster.waiting import plain_errors, wait_all

logger = logging.getLogger("lockstep")

_GRACE_SECONDS = 2.0
_RELOAD_SECONDS = 600.0
_Queue = deque[tuple[Call, asyncio.Future[list[Outcome]]]]
_LOADING = "the import of the reward function"


class ScorerPool:
    """Its processes start at once and import in the background; `prepare` waits for them."""

    def __init__(self, config: RewardConfig, functions: Mapping[str, UserFunction | Verifier], sites: Sites) -> None:
        self._timeout = config.timeout
        self._functions = functions
        self._sites = sites
        self._started = itertools.count()
        self._attached: dict[str, Callable[[], Mapping[str, Any]]] = {}
        count = scoring_processes(config) if functions else 0
        self._first_workers = [self._start_worker() for _ in range(count)]
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        self._pending: dict[str, _Queue] = defaultdict(deque)
        self._turns: set[asyncio.Task[None]] = set()
        self.traits: dict[str, Traits] = {}
        self._at_once: dict[str, int] = {}

    def prepare(self) -> None:
        for worker, calls in self._first_workers:
            [self.traits] = wait_all(calls, _LOADING)
            self._idle.put_nowait(worker)
        self._at_once = {name: traits.at_once for name, traits in self.traits.items()}

    def attach(self, name: str, model_arguments: Callable[[], Mapping[str, Any]]) -> None:
        """Before any scoring: each process calls `model_arguments` once, and passes the result to that function."""
        self._attached[name] = model_arguments
        wait_all([worker.attach.remote(name, model_arguments) for worker, _ in self._first_workers], _LOADING)

    async def score(self, name: str, call: Call) -> list[Outcome]:
        """All calls must come from one event loop. Time in the queue does not count towards the limit."""
        result: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        self._pending[name].append((call, result))
        self._offer_turn(name, self._pending[name])
        return await result

    def _offer_turn(self, name: str, queue: _Queue) -> None:
        """Each call brings one turn on a worker. An earlier turn may take that call with its own."""
        turn = asyncio.create_task(self._take_turn(name, queue))
        self._turns.add(turn)
        turn.add_done_callback(self._turns.discard)

    async def _take_turn(self, name: str, queue: _Queue) -> None:
        worker = await self._idle.get()
        batch = [queue.popleft() for _ in range(min(self._at_once[name], len(queue)))]
        if not batch:
            self._idle.put_nowait(worker)
            return
        try:
            results, worker = await self._run(worker, name, [call for call, _ in batch])
        except Exception as error:
            for _, future in batch:
                if not future.cancelled():
                    future.set_exception(error)
            return
        self._idle.put_nowait(worker)
        for (call, future), outcomes in zip(batch, results, strict=True):
            if isinstance(outcomes[0], ScoreFailure) and outcomes[0].may_be_a_neighbours and len(batch) > 1:
                # An async function that blocks makes a batch add up its times.
                self._at_once[name] = min(self._at_once[name], len(batch) // 2)
                self._offer_turn(name, deque([(call, future)]))
            elif not future.cancelled():
                future.set_result(outcomes)

    async def _run(
        self, worker: Any, name: str, calls: list[Call], retries: int = 2
    ) -> tuple[list[list[Outcome]], Any]:
        """The outcomes, and the worker to use next. A death need not be the call's doing, so the call is made again."""
        limit = None if self.traits[name].limits_itself else self._timeout + _GRACE_SECONDS
        failure: Outcome
        try:
            async with asyncio.timeout(limit):
                return await worker.score.remote(name, calls), worker
        except TimeoutError:
            failure = overran(self._timeout, may_be_a_neighbours=True)
            retries = 0
        except RayActorError:
            failure = ScoreFailure(
                "ended its process: a crash, an exit, or too little memory.", may_be_a_neighbours=True
            )
        worker = await self._replace(worker)
        if retries and len(calls) == 1:
            logger.warning("A scoring process died. A new one makes its call again.")
            return await self._run(worker, name, calls, retries - 1)
        return [[failure] * (call.size or 1) for call in calls], worker

    async def _replace(self, lost: Any) -> Any:
        ray.kill(lost)
        worker, calls = self._start_worker()
        limit = max(self._timeout, _RELOAD_SECONDS)
        try:
            with plain_errors(_LOADING):
                async with asyncio.timeout(limit):
                    for call in calls:  # A gather that the end of a run cancels would print a traceback.
                        await call
        except TimeoutError:
            raise LockstepError(f"A new scoring process did not get through {_LOADING} in {limit:g} s.") from None
        return worker

    def _start_worker(self) -> tuple[Any, list["ray.ObjectRef[Any]"]]:
        worker = self._sites.start(ScoreWorker, next(self._started))
        loading = worker.load.remote(self._functions, self._timeout, self._sites)
        return worker, [loading, *(worker.attach.remote(*entry) for entry in self._attached.items())]
