"""Prompts in, scored groups out. Each session is scored as soon as it ends, while the others generate."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from reward.scoring import Moment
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
    ended: dict[int, Ended] = field(default_factory=dict)  # By the session's index.
    scorings: dict[int, asyncio.Task[None]] = field(default_factory=dict)  # Likewise.
    group_scoring: asyncio.Task[None] | None = None  # It ends after those.

    @property
    def group(self) -> list[Ended]:
        return [self.ended[index] for index in sorted(self.ended)]

    @property
    def sessions(self) -> list[Session]:
        return [ended.session for ended in self.group]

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
        launched.group_scoring = self._supervisor.start(self._score_group(launched))
        self._generated.put_nowait(launched)

    async def _run_session(self, client: EngineClient, launched: _Launched, index: int) -> None:
        scorer = self._collector.scorer
        row = launched.prompt.row
        plan = launched.plan
        session_id = SessionId(launched.prompt.uid, index)
        keeps_environment = scorer.rewards.reads_environment(row)
        task = SessionTask(client, row, session_id, launched.number, plan, keeps_environment=keeps_environment)
        session = await self._collector.agents.run(task)
        launched.ended[index] = scorer.ended(row, session, Moment(plan.step, plan.validating, scorer.length))
        launched.scorings[index] = self._supervisor.start(scorer.begin(launched.ended[index]))

    async def _score_group(self, launched: _Launched) -> None:
        await self._collector.scorer.begin_group(launched.group)
        await asyncio.gather(*launched.scorings.values())
        # Live environments would pile up until the batch is taken.
        await self._collector.agents.release([ended.session for ended in launched.group if ended.is_scored])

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
        sessions = [session for launched in taken for session in launched.sessions]
        collector.failures.check_sessions([(each.row, each.session) for launched in taken for each in launched.group])
        scorings = [launched.group_scoring for launched in taken if launched.group_scoring]
        await self._supervisor.reporting(asyncio.gather(*scorings), lambda: _describe_scoring(taken))
        finishing = collector.scorer.finish([launched.group for launched in taken], collector.engine.sleep)
        scored = await self._supervisor.reporting(finishing, lambda: "the scorers that run after generation")
        await collector.agents.release(sessions)
        collector.failures.check_scores(scored)
        in_order = iter(scored)
        groups = []
        for launched in taken:
            groups.append([next(in_order) for _ in range(launched.plan.samples)])
        return groups

    async def _cancel(self) -> None:
        await cancel_and_wait(list(self._generating.values()))
        for launched in self._generating:
            tasks = [launched.group_scoring, *launched.scorings.values()]
            await cancel_and_wait([task for task in tasks if task])
            await self._collector.agents.release(launched.sessions)
        self._generating.clear()
        self._generated = asyncio.Queue()

    def _describe_generation(self) -> str:
        names = []
        for launched in self._generating:
            names += [launched.name(index) for index in range(launched.plan.samples) if index not in launched.ended]
        return _describe("generation", names)


def _describe_scoring(taken: list[_Launched]) -> str:
    names: list[str] = []
    for launched in taken:
        if launched.group_scoring and not launched.group_scoring.done():
            running = [index for index, task in sorted(launched.scorings.items()) if not task.done()]
            names += map(launched.name, running or range(launched.plan.samples))
    return _describe("scoring", names)


def _describe(phase: str, names: list[str]) -> str:
    return f"{phase}, of {len(names)} session(s): {first_few(names)}"
