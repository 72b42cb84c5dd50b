"""Spreads sessions over the agent processes, and replaces one that dies or is blocked."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from configs.sections import AGENT
from rollout.agents.catalog import SINGLE_TURN, Catalog
from rollout.agents.gateway import Gateway
from rollout.agents.session import CLEANUP_SECONDS, failed_session
from rollout.agents.worker import AgentWorker, SessionRunner, SessionTask, WorkerSetup
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory
from workers.cluster.pool import UNBOUNDED_CALLS
from workers.cluster.processes.cores import default_worker_count
from workers.cluster.waiting import result_of, wait_all

logger = logging.getLogger("lockstep")

_SILENCE_SECONDS = 60.0


def worker_count(catalog: Catalog) -> int:
    """Each process gets a share of a tool's concurrency limit, so there are no more of them than the lowest limit."""
    wanted = catalog.source.config.agent.num_workers or default_worker_count(8)
    limits = [spec.max_concurrency for spec in catalog.tools.values() if spec.max_concurrency]
    count = min([wanted, *limits])
    if count < wanted:
        logger.info("Using %d agent process(es), not %d, to keep within a tool's max_concurrency.", count, wanted)
    return count


@dataclass
class _Worker:
    actor: Any
    ready: "ray.ObjectRef[None]"
    blocked_by: str | None = None  # The uid of the prompt for whose sake it was killed.


class AgentPool:
    """Its processes start at once and import in the background; `prepare` waits for them."""

    def __init__(self, setup: WorkerSetup, catalog: Catalog, rows: Iterable[Row]) -> None:
        self._setup = setup
        self._catalog = catalog
        self._config = setup.catalog.config.agent
        self._close_seconds = setup.catalog.config.environment.timeout + 1
        # A lone process that runs no user code would shield nothing, and costs an import of torch.
        is_plain = not (catalog.tools or catalog.environments or catalog.has_custom_agents or catalog.source.imports)
        is_here = setup.workers == 1 and is_plain and all(map(self.is_single_turn, rows))
        self._here = SessionRunner(setup, 0, Gateway()) if is_here else None
        self._workers = [] if is_here else [self._start(index) for index in range(setup.workers)]
        self._unpaused = asyncio.Event()
        self._weight_version = 0
        self._alone = {may_be_paused: asyncio.Lock() for may_be_paused in (False, True)}

    def prepare(self) -> None:
        wait_all([worker.ready for worker in self._workers], "the agent workers' start")

    def is_single_turn(self, row: Row) -> bool:
        """Whether each of its sessions makes one request."""
        return self._catalog.name_for(row) == SINGLE_TURN

    async def run(self, task: SessionTask) -> Session:
        """A session whose process is lost starts again. The third time an agent runs alone, in case it is the cause."""
        if self._here:
            return await self._here.run(task)
        index = (task.group * task.plan.samples + task.id.session_id) % len(self._workers)
        # A round of single turns waits for all of them, and a paused session keeps its turn while others validate.
        alone = contextlib.nullcontext() if self.is_single_turn(task.row) else self._alone[task.may_be_paused]
        for turn in (contextlib.nullcontext(), contextlib.nullcontext(), alone):
            async with turn:
                if session := await self._run_in_process(index, task):
                    return session
        error = "lost its process three times: a crash, an exit, a hang in native code, or too little memory."
        return failed_session(task.id, [Trajectory([])], 0, "process died", error)

    async def pause(self) -> tuple[int, dict[SessionId, int]]:
        """Holds back the sessions that may be paused, from their next request on. It may be called again.

        Returns the requests that are still with the engine, and each session's tokens so far.
        """
        self._unpaused.clear()
        answers = [answer for answer in await self._tell_all("pause") if answer]
        tokens = {session: count for _, counts in answers for session, count in counts.items()}
        return sum(in_flight for in_flight, _ in answers), tokens

    async def resume(self, weight_version: int) -> None:
        self._weight_version = weight_version
        await self._tell_all("resume", weight_version)
        self._unpaused.set()

    async def release(self, sessions: Sequence[Session]) -> None:
        """The environments that were kept for their reward functions. A second time does nothing."""
        handles = [session.environment for session in sessions if session.environment]
        for worker in list(self._workers):  # One that was lost took its environments with it.
            keys = [handle.key for handle in handles if handle.worker == worker.actor]
            if keys:
                await self._watched(worker, worker.actor.release_environments.remote(keys), self._close_seconds)

    def close(self) -> None:
        with contextlib.suppress(RayError):
            calls = [worker.actor.drain.remote(2 * CLEANUP_SECONDS) for worker in self._workers]
            if calls:
                ray.wait(calls, num_returns=len(calls), timeout=2 * CLEANUP_SECONDS)

    async def _run_in_process(self, index: int, task: SessionTask) -> Session | None:
        """None if the process died. Its loss to another session that blocked it does not count."""
        while True:
            worker = self._workers[index]
            if session := await self._attempt(worker, task):
                return session
            self._replace(index, worker)
            if worker.blocked_by is None:
                return None
            if worker.blocked_by == task.id.uid:
                limit = f"{AGENT}.session_timeout={self._config.session_timeout:g} s"
                error = f"blocked its process's event loop, and did not end within {limit}."
                return failed_session(task.id, [Trajectory([])], 0, "timeout", error)

    async def _attempt(self, worker: _Worker, task: SessionTask) -> Session | None:
        """None if the process was lost."""
        await worker.ready
        if task.may_be_paused:
            while not self._unpaused.is_set():
                await self._unpaused.wait()
            task = dataclasses.replace(task, plan=dataclasses.replace(task.plan, step=self._weight_version + 1))
        session: Session | None = await self._watched(
            worker, worker.actor.run.remote(task), self._config.session_timeout + 1
        )
        return session

    async def _tell_all(self, method: str, *args: Any) -> list[Any]:
        """A process that was lost gives None."""

        async def tell(worker: _Worker) -> Any:
            with contextlib.suppress(RayActorError):
                await worker.ready
            return await self._watched(worker, getattr(worker.actor, method).remote(*args), _SILENCE_SECONDS)

        return await asyncio.gather(*map(tell, self._workers))

    async def _watched(self, worker: _Worker, call: "ray.ObjectRef[Any]", patience: float) -> Any:
        """None if the process was lost. After `patience` seconds, it is killed if its loop stands still."""
        running = asyncio.create_task(result_of(call))
        try:
            await asyncio.wait([running], timeout=patience)
            while not running.done():
                await self._kill_if_blocked(worker)
                await asyncio.wait([running], timeout=min(patience, CLEANUP_SECONDS))
            return running.result()
        except RayTaskError:  # The engine's fault. If a device died, it is a RayActorError too.
            raise
        except RayActorError:
            return None
        finally:
            running.cancel()

    async def _kill_if_blocked(self, worker: _Worker) -> None:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                is_blocked, session = await worker.actor.blocker.remote(max(self._config.session_timeout / 2, 2.0))
        except TimeoutError:  # Native code holds the interpreter.
            is_blocked = True
            session = None
        if is_blocked:
            if session and not worker.blocked_by:
                worker.blocked_by = session.uid
            ray.kill(worker.actor)

    def _replace(self, index: int, lost: _Worker) -> None:
        if self._workers[index] is lost:
            cause = "was blocked by a session" if lost.blocked_by else "died"
            logger.warning("Agent process %d %s. A new one runs its other sessions again.", index, cause)
            self._workers[index] = self._start(index)

    def _start(self, index: int) -> _Worker:
        actor = self._setup.sites.start(AgentWorker, index, max_concurrency=UNBOUNDED_CALLS)
        return _Worker(actor, actor.prepare.remote(self._setup, index))
