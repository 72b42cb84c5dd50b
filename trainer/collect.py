"""Prompts in, scored sessions out. Each group is scored as soon as it is complete, while the others generate."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from reward.pool import ScorerPool, require_score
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
    def __init__(self, engine: Engine, agents: AgentPool, scorers: ScorerPool, runner: asyncio.Runner) -> None:
        self._engine, self._agents, self._scorers, self._runner = engine, agents, scorers, runner

    def collect(self, prompts: Sequence[Prompt], plan: GenerationPlan) -> Collected:
        with plain_errors("generation"):
            try:
                return self._runner.run(self._collect(prompts, plan))
            except ExceptionGroup as errors:
                raise _first(errors) from None

    async def _collect(self, prompts: Sequence[Prompt], plan: GenerationPlan) -> Collected:
        started = generated = time.perf_counter()

        async def run_group(group: int, prompt: Prompt) -> list[ScoredSession]:
            nonlocal generated
            async with self._engine.lease(group, plan.samples) as client:
                sessions = await self._agents.run_group(client, prompt, group, plan)
            generated = time.perf_counter()
            async with asyncio.TaskGroup() as scoring:
                scored = [scoring.create_task(self._score(prompt.row, session)) for session in sessions]
            return [task.result() for task in scored]

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._engine.serve(len(prompts), plan.samples))
            groups = [tasks.create_task(run_group(group, prompt)) for group, prompt in enumerate(prompts)]
            while pending := (await asyncio.wait(groups, timeout=REPORT_SECONDS))[1]:
                late = next(prompt for prompt, task in zip(prompts, groups, strict=True) if task in pending)
                logger.info("Waiting for %d of %d prompts, first %s.", len(pending), len(prompts), late.row.origin)
        sessions = [session for group in groups for session in group.result()]
        return Collected(sessions, generated - started, time.perf_counter() - generated)

    async def _score(self, row: Row, session: Session) -> ScoredSession:
        extra_info = {**row.extra_info, "num_turns": SINGLE_TURN, "rollout_reward_scores": {}}
        if extra_info.get("stop_reason") is None:
            extra_info["stop_reason"] = session.stop_reason
        outcome = await self._scorers.score(Sample(row.data_source, session.answer, row.ground_truth, extra_info))
        return ScoredSession(row, session, require_score(outcome, row.origin))


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
