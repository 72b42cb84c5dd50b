"""One prompt's sessions, from their launch to their scores."""

import asyncio
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from reward.scoring import Moment
from rollout.agents.generation import GenerationPlan
from rollout.agents.pool import AgentPool
from rollout.agents.worker import SessionTask
from rollout.engines.protocol import Engine, EngineClient
from rollout.prompts import Prompt
from rollout.trajectory import Head, Session, SessionId
from trainer.collection.failures import FailureWatch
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


@dataclass(frozen=True)
class Launch:
    """All that it takes to start a group, or to start it again where it was cut off."""

    prompt: Prompt
    first_step: int = 0
    earlier_length: int | None = None  # Of the prompt's longest session, when it was last drawn.
    heads: Mapping[int, Head] = field(default_factory=dict)  # By the session's index, like all that follows.


@dataclass(eq=False)
class Launched:
    collector: Collector
    launch: Launch
    plan: GenerationPlan
    number: int  # It sets the order of admission at a replica.
    # A single turn is cut by ending its session, which starts again from its tokens. Any other agent is paused.
    is_single_turn: bool
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    sessions: dict[int, Session] = field(default_factory=dict)
    tokens: dict[int, int] = field(default_factory=dict)  # Sampled so far, as far as the driver knows.
    first_clocks: dict[int, int] = field(default_factory=dict)  # The estimated decoding step of its first token.
    _heads: dict[int, Head] = field(default_factory=dict)
    _ended: dict[int, Ended] = field(default_factory=dict)
    _scorings: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    group_scoring: asyncio.Task[None] | None = None  # It ends after those.

    def __post_init__(self) -> None:
        self._heads = {index: head for index, head in self.launch.heads.items() if index < self.plan.samples}
        self.tokens = {index: len(head.token_ids) for index, head in self._heads.items()}

    @property
    def ended(self) -> list[Ended]:
        return [self._ended[index] for index in sorted(self._ended)]

    @property
    def as_cut(self) -> Launch:
        return dataclasses.replace(self.launch, heads=dict(sorted(self._heads.items())))

    def name(self, index: int) -> str:
        return f"{self.launch.prompt.uid}_{index} ({self.launch.prompt.row.origin})"

    @property
    def names_generating(self) -> list[str]:
        return [self.name(index) for index in range(self.plan.samples) if index not in self.sessions]

    @property
    def names_in_scoring(self) -> list[str]:
        if not self.group_scoring or self.group_scoring.done():
            return []
        running = [index for index, task in sorted(self._scorings.items()) if not task.done()]
        return list(map(self.name, running or range(self.plan.samples)))

    async def run_session(self, client: EngineClient, index: int, may_be_paused: bool) -> Session:
        prompt = self.launch.prompt
        task = SessionTask(
            client,
            prompt.row,
            SessionId(prompt.uid, index),
            self.number,
            self.plan,
            keeps_environment=self.collector.scorer.rewards.reads_environment(prompt.row),
            may_be_paused=may_be_paused and not self.is_single_turn,
            head=self._heads.get(index),
        )
        session = await self.collector.agents.run(task)
        if session.head and len(session.head.token_ids):
            self._heads[index] = session.head
        self.sessions[index] = dataclasses.replace(session, head=None)
        return session

    def begin_scoring(self, waits_for_siblings: bool) -> None:
        """Of the sessions that have ended, while the others generate."""
        scorer = self.collector.scorer
        start = self.collector.supervisor.start
        is_complete = len(self.sessions) == self.plan.samples
        if waits_for_siblings and not is_complete:
            return
        moment = Moment(self.plan.step, self.plan.validating, scorer.length)
        for index in sorted(self.sessions.keys() - self._ended.keys()):
            self._ended[index] = scorer.ended(self.launch.prompt.row, self.sessions[index], moment)
            self._scorings[index] = start(scorer.begin(self._ended[index]))
        if is_complete:
            self.group_scoring = start(self._score_group())

    async def give_up(self) -> None:
        await cancel_and_wait(list(self.tasks.values()))
        await cancel_and_wait([task for task in (self.group_scoring, *self._scorings.values()) if task])
        await self.collector.agents.release(list(self.sessions.values()))

    async def _score_group(self) -> None:
        await self.collector.scorer.begin_group(self.ended)
        await asyncio.gather(*self._scorings.values())
        # Live environments would pile up until the batch is taken.
        await self.collector.agents.release([ended.session for ended in self.ended if ended.is_scored])
