"""Prompts in, scored groups out. Each session is scored as soon as it ends, while the others generate."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollout.agents.generation import GenerationPlan
from rollout.agents.pool import AgentPool
from rollout.agents.worker import SessionTask
from rollout.engines.protocol import Engine, EngineClient
from rollout.prompts import Prompt
from rollout.trajectory import Session, SessionId
from trainer.collection.failures import FailureWatch, first_few
from trainer.collection.scored import Group
from trainer.collection.scoring import Ended, SessionScorer
from trainer.collection.supervisor import Supervisor, cancel_and_wait


@dataclass(frozen=True)
class Collector:
    """What turns a prompt into scored sessions."""

    engine: Engine
    agents: AgentPool
    scorer: SessionScorer
    failures: FailureWatch
    supervisor: Supervisor


@dataclass(eq=False)
class _Launched:
    prompt: Prompt
    plan: GenerationPlan
    number: int  # It picks the replica, and the order of admission there.
    sessions: dict[int, Session] = field(default_factory=dict)  # Those that have ended, by their index.
    scorings: dict[int, asyncio.Task[Ended]] = field(default_factory=dict)  # Likewise.

    def name(self, index: int) -> str:
        return f"{self.prompt.uid}_{index} ({self.prompt.row.origin})"


class Groups:
    """Groups that were launched, and are not yet taken. They go on between calls, and so may outlive a batch."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._supervisor = collector.supervisor
        self._generating: dict[_Launched, asyncio.Task[None]] = {}  # In the order of their launch.
        self._generated: asyncio.Queue[_Launched] = asyncio.Queue()  # In the order of their end.
        self.generation_seconds = 0.0
        self.scoring_seconds = 0.0  # What was left of it when generation ended.

    def __len__(self) -> int:
        return len(self._generating)

    def launch(self, prompts: Sequence[Prompt], plan: GenerationPlan) -> None:
        if self._supervisor.is_abandoned:  # The engine may not have the actor's weights.
            raise KeyboardInterrupt
        self._collector.engine.wake()
        started = time.perf_counter()
        self._supervisor.run(self._launch(prompts, plan))
        self.generation_seconds += time.perf_counter() - started

    def wait_until_generated(self) -> None:
        started = time.perf_counter()
        self._supervisor.run(self._wait_until_generated())
        self.generation_seconds += time.perf_counter() - started

    def take(self, count: int) -> list[Group]:
        """The first to finish, in the order of their launch. A reward model may leave the engine asleep."""
        if not 0 < count <= len(self):
            raise ValueError(f"cannot take {count} of {len(self)} launched groups")
        if self._collector.scorer.rewards.takes_devices:
            self.wait_until_generated()
        started = time.perf_counter()
        taken = self._supervisor.run(self._first_to_finish(count))
        generated = time.perf_counter()
        groups = self._supervisor.run(self._scored(taken))
        self.generation_seconds += generated - started
        self.scoring_seconds += time.perf_counter() - generated
        return groups

    def cancel(self) -> list[Prompt]:
        """Gives up every group that is not yet taken, and returns their prompts."""
        prompts = [launched.prompt for launched in self._generating]
        self._supervisor.run(self._cancel())
        self._collector.engine.abort()
        return prompts

    async def _launch(self, prompts: Sequence[Prompt], plan: GenerationPlan) -> None:
        collector = self._collector
        running = [launched.number for launched, task in self._generating.items() if not task.done()]
        if not running and collector.agents.asks_at_once([prompt.row for prompt in prompts], plan.samples):
            await asyncio.to_thread(collector.engine.expect, len(prompts), plan.samples)
        for number, prompt in enumerate(prompts, max(running, default=-1) + 1):
            launched = _Launched(prompt, plan, number)
            self._generating[launched] = self._supervisor.start(self._generate(launched))

    async def _generate(self, launched: _Launched) -> None:
        samples = launched.plan.samples
        async with self._collector.engine.lease(launched.number, samples) as client, asyncio.TaskGroup() as tasks:
            for index in range(samples):
                tasks.create_task(self._run_session(client, launched, index))
        self._generated.put_nowait(launched)

    async def _run_session(self, client: EngineClient, launched: _Launched, index: int) -> None:
        scorer = self._collector.scorer
        row = launched.prompt.row
        task = SessionTask(client, row, SessionId(launched.prompt.uid, index), launched.number, launched.plan)
        session = scorer.checked(row, await self._collector.agents.run(task))
        launched.sessions[index] = session
        launched.scorings[index] = self._supervisor.start(scorer.begin(row, session, launched.plan.validating))

    async def _wait_until_generated(self) -> None:
        if self._generating:
            await self._supervisor.reporting(asyncio.wait(self._generating.values()), self._describe_generation)

    async def _first_to_finish(self, count: int) -> list[_Launched]:
        async def gather() -> set[_Launched]:
            return {await self._generated.get() for _ in range(count)}

        finished = await self._supervisor.reporting(gather(), self._describe_generation)
        taken = [launched for launched in self._generating if launched in finished]
        for launched in taken:
            del self._generating[launched]
        return taken

    async def _scored(self, taken: list[_Launched]) -> list[Group]:
        collector = self._collector
        sessions = []
        scorings = {}
        for launched in taken:
            for index in range(launched.plan.samples):
                sessions.append((launched.prompt.row, launched.sessions[index]))
                scorings[launched.scorings[index]] = launched.name(index)
        collector.failures.check_sessions(sessions)

        def describe_scoring() -> str:
            return _describe("scoring", [name for task, name in scorings.items() if not task.done()])

        ended = await self._supervisor.reporting(asyncio.gather(*scorings), describe_scoring)
        finishing = collector.scorer.finish(ended, collector.engine.sleep)
        scored = await self._supervisor.reporting(finishing, lambda: "the scorers that run after generation")
        collector.failures.check_scores(scored)
        in_order = iter(scored)
        groups = []
        for launched in taken:
            groups.append([next(in_order) for _ in range(launched.plan.samples)])
        return groups

    async def _cancel(self) -> None:
        await cancel_and_wait(list(self._generating.values()))
        for launched in self._generating:
            await cancel_and_wait(list(launched.scorings.values()))
        self._generating.clear()
        self._generated = asyncio.Queue()

    def _describe_generation(self) -> str:
        names = []
        for launched in self._generating:
            names += [launched.name(index) for index in range(launched.plan.samples) if index not in launched.sessions]
        return _describe("generation", names)


def _describe(phase: str, names: list[str]) -> str:
    return f"{phase}, of {len(names)} session(s): {first_few(names)}"
