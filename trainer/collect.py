"""Prompts in, scored sessions out. Each group is scored as soon as it is complete, while the others generate."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reward.rewards import Rewards, Scoring
from reward.score import Sample, Score
from rollout.agent_loop import AgentPool, GenerationPlan
from rollout.engine import Engine
from rollout.prompts import Prompt, Row
from rollout.trajectory import Session
from workers.cluster.waiting import REPORT_SECONDS, plain_errors

logger = logging.getLogger("lockstep")

# verl counts the prompt as a turn.
SINGLE_TURN = 2


@dataclass(frozen=True)
class ScoredSession:
    row: Row
    session: Session
    score: Score


@dataclass(frozen=True)
class Collected:
    sessions: list[ScoredSession]  # In the order of the prompts, then of the samples.
    generation_seconds: float
    scoring_seconds: float  # What was left of it when generation ended.


class Collector:
    def __init__(self, engine: Engine, agents: AgentPool, rewards: Rewards, runner: asyncio.Runner) -> None:
        self._engine, self._agents, self._rewards, self._runner = engine, agents, rewards, runner

    def collect(self, prompts: Sequence[Prompt], plan: GenerationPlan, at_once: int | None = None) -> Collected:
        """Generates `at_once` prompts at a time. A reward model on the same devices leaves the engine asleep."""
        self._engine.wake()
        with plain_errors("generation"):
            try:
                collected = self._runner.run(self._collect(prompts, plan, at_once or len(prompts)))
            except ExceptionGroup as errors:
                raise _first(errors) from None
        if failed := [scored for scored in collected.sessions if scored.score.error]:
            logger.warning(
                f"Scoring failed for {len(failed)} of {len(collected.sessions)} sessions. "
                f"The first is {failed[0].row.origin}: {failed[0].score.error}"
            )
        return collected

    async def _collect(self, prompts: Sequence[Prompt], plan: GenerationPlan, at_once: int) -> Collected:
        started = time.perf_counter()
        begun: list[tuple[Session, asyncio.Task[Scoring]]] = []
        async with asyncio.TaskGroup() as scoring:
            for first in range(0, len(prompts), at_once):
                begun += await self._generate(prompts[first : first + at_once], plan, scoring)
            generated = time.perf_counter()
            await _wait([task for _, task in begun], lambda _: "scoring")
        scorings = [task.result() for _, task in begun]
        finishing = asyncio.create_task(self._rewards.finish(scorings, self._engine.sleep))
        await _wait([finishing], lambda _: "the scorers that run after generation")
        scored = zip(begun, scorings, finishing.result(), strict=True)
        sessions = [ScoredSession(each.row, session, score) for (session, _), each, score in scored]
        return Collected(sessions, generated - started, time.perf_counter() - generated)

    async def _generate(
        self, prompts: Sequence[Prompt], plan: GenerationPlan, scoring: asyncio.TaskGroup
    ) -> list[tuple[Session, asyncio.Task[Scoring]]]:
        async def run_group(group: int, prompt: Prompt) -> list[tuple[Session, asyncio.Task[Scoring]]]:
            async with self._engine.lease(group, plan.samples) as client:
                sessions = await self._agents.run_group(client, prompt, group, plan)
            return [(session, scoring.create_task(self._begin(prompt.row, session, plan))) for session in sessions]

        await asyncio.to_thread(self._engine.expect, len(prompts), plan.samples)
        async with asyncio.TaskGroup() as tasks:
            groups = [tasks.create_task(run_group(group, prompt)) for group, prompt in enumerate(prompts)]
            await _wait(groups, lambda index: f"generation, first for {prompts[index].row.origin}")
        return [entry for group in groups for entry in group.result()]

    async def _begin(self, row: Row, session: Session, plan: GenerationPlan) -> Scoring:
        extra_info = {**row.extra_info, "num_turns": SINGLE_TURN, "rollout_reward_scores": {}}
        if extra_info.get("stop_reason") is None:
            extra_info["stop_reason"] = session.stop_reason
        sample = Sample(row.data_source, session.answer, row.ground_truth, extra_info)
        return await self._rewards.begin(row, sample, len(session.final.response_ids), plan.validating)


async def _wait(tasks: Sequence[asyncio.Task[Any]], describe: Callable[[int], str]) -> None:
    while pending := (await asyncio.wait(tasks, timeout=REPORT_SECONDS))[1]:
        first = next(index for index, task in enumerate(tasks) if task in pending)
        logger.info("Waiting for %s; %d of %d are left.", describe(first), len(pending), len(tasks))


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
