"""Prompts in, scored sessions out. Each session is scored as soon as it ends, while the others generate."""

import asyncio
import dataclasses
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from configs.errors import LockstepError
from configs.schema import AgentConfig, Config
from reward.rewards import Rewards, Scoring
from reward.score import Sample, Score
from rollout.agents.catalog import SECTION
from rollout.agents.generation import GenerationPlan
from rollout.agents.pool import AgentPool
from rollout.agents.worker import SessionTask
from rollout.engines.protocol import Engine, EngineClient
from rollout.metadata import listed_rewards_of, reward_extras_of
from rollout.prompts import Prompt, Row
from rollout.trajectory import Session, SessionId
from trainer.collection.tool_watch import ToolWatch
from workers.cluster.waiting import patience, plain_errors

logger = logging.getLogger("lockstep")

_MAX_BATCHES_WITHOUT_SCORE = 5


@dataclass(frozen=True)
class ScoredSession:
    row: Row
    session: Session
    score: Score
    greedy_score: float = math.nan  # For remax: that of the prompt's greedy response.


@dataclass(frozen=True)
class Collected:
    sessions: list[ScoredSession]  # In the order of the prompts, then of the samples.
    generation_seconds: float
    scoring_seconds: float  # What was left of it when generation ended.


@dataclass(frozen=True)
class _Ended:
    row: Row
    session: Session
    scoring: asyncio.Task[Scoring] | None  # None if the scorers are not needed.


@dataclass
class Collector:
    engine: Engine
    agents: AgentPool
    rewards: Rewards
    config: AgentConfig
    runner: asyncio.Runner
    added_info: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # To every sample's extra_info.
    batches_without_score: int = 0
    _collecting: asyncio.Task[Any] | None = None
    _abandoned: bool = False
    _tools: ToolWatch = dataclasses.field(default_factory=ToolWatch)

    def collect(self, prompts: Sequence[Prompt], plan: GenerationPlan, at_once: int | None = None) -> Collected:
        """Generates `at_once` prompts at a time. A reward model on the same devices leaves the engine asleep."""
        self.engine.wake()
        with plain_errors("generation"):
            try:
                collected = self.runner.run(self._collect(prompts, plan, at_once or len(prompts)))
            except ExceptionGroup as errors:
                raise _first(errors) from None
            except asyncio.CancelledError:
                raise KeyboardInterrupt from None
        self._report_scoring_failures(collected.sessions)
        return collected

    def abandon(self) -> None:
        """Makes this `collect`, and any later one, raise KeyboardInterrupt. A signal handler may call it."""
        self._abandoned = True
        if self._collecting:
            self._collecting.get_loop().call_soon_threadsafe(self._collecting.cancel)

    def _report_scoring_failures(self, sessions: Sequence[ScoredSession]) -> None:
        failed = [scored for scored in sessions if scored.score.error]
        self.batches_without_score = self.batches_without_score + 1 if len(failed) == len(sessions) else 0
        if not failed:
            return
        first = f"The first is {failed[0].row.origin}: {failed[0].score.error}"
        if self.batches_without_score == _MAX_BATCHES_WITHOUT_SCORE:
            raise LockstepError(
                f"Scoring failed for every session of {self.batches_without_score} batches in a row. {first}"
            )
        logger.warning(f"Scoring failed for {len(failed)} of {len(sessions)} sessions. {first}")

    async def _collect(self, prompts: Sequence[Prompt], plan: GenerationPlan, at_once: int) -> Collected:
        self._collecting = asyncio.current_task()
        started = time.perf_counter()
        if self._abandoned:
            raise asyncio.CancelledError
        ended: list[_Ended] = []
        async with asyncio.TaskGroup() as scoring:
            for first in range(0, len(prompts), at_once):
                ended += await self._generate(prompts[first : first + at_once], plan, scoring)
            generated = time.perf_counter()
            _report_failures(ended, self.config.max_failure_ratio)
            self._tools.check([each.session for each in ended], self.config.max_tool_failure_ratio)
            begun = {each.scoring: _name(each.row, each.session.id) for each in ended if each.scoring}
            await _wait(
                begun, lambda: f"scoring, of {_some([name for task, name in begun.items() if not task.done()])}"
            )
        finishing = asyncio.create_task(self.rewards.finish([task.result() for task in begun], self.engine.sleep))
        try:
            await _wait([finishing], lambda: "the scorers that run after generation")
        finally:
            finishing.cancel()
        scores = iter(finishing.result())
        sessions = [
            ScoredSession(each.row, each.session, _score(each.session, next(scores) if each.scoring else None))
            for each in ended
        ]
        return Collected(self._with_turn_rewards(sessions), generated - started, time.perf_counter() - generated)

    async def _generate(
        self, prompts: Sequence[Prompt], plan: GenerationPlan, scoring: asyncio.TaskGroup
    ) -> list[_Ended]:
        running: dict[tuple[str, int], str] = {}

        async def run_session(client: EngineClient, group: int, index: int) -> _Ended:
            row, uid = prompts[group].row, prompts[group].uid
            running[uid, index] = _name(row, SessionId(uid, index))
            session = await self.agents.run(SessionTask(client, row, SessionId(uid, index), group, plan))
            del running[uid, index]
            if session.error or session.discarded or session.score is not None:
                return _Ended(row, session, None)
            if not self.rewards.can_score(row):
                error = f"gave no score, and no scorer covers its row. Its stop reason is {session.stop_reason}."
                return _Ended(row, dataclasses.replace(session, error=error), None)
            sample = sample_of(row, session, self.added_info)
            begun = self.rewards.begin(row, sample, len(session.final.response_ids), plan.validating)
            return _Ended(row, session, scoring.create_task(begun))

        async def run_group(group: int) -> list[_Ended]:
            async with self.engine.lease(group, plan.samples) as client, asyncio.TaskGroup() as tasks:
                sessions = [tasks.create_task(run_session(client, group, index)) for index in range(plan.samples)]
            return [task.result() for task in sessions]

        if self.agents.asks_at_once([prompt.row for prompt in prompts], plan.samples):
            await asyncio.to_thread(self.engine.expect, len(prompts), plan.samples)
        async with asyncio.TaskGroup() as tasks:
            groups = [tasks.create_task(run_group(group)) for group in range(len(prompts))]
            await _wait(groups, lambda: f"generation, of {_some(list(running.values()))}")
        return [each for group in groups for each in group.result()]

    def _with_turn_rewards(self, sessions: list[ScoredSession]) -> list[ScoredSession]:
        use = self.config.turn_rewards
        if use == "ignore" or (use == "auto" and not any(any(_turn_rewards(each.session)) for each in sessions)):
            return sessions
        return [self._with_own_turn_rewards(scored) for scored in sessions]

    def _with_own_turn_rewards(self, scored: ScoredSession) -> ScoredSession:
        score, rewards = scored.score, _turn_rewards(scored.session)
        if score.dropped or score.error:
            return scored
        if self.config.turn_rewards != "auto":
            rewards = _placed_rewards(scored.session)
        elif any(rewards) and scored.session.score is None and self.rewards.reads_turn_rewards(scored.row):
            rewards = []
        total = sum(rewards)
        score = dataclasses.replace(score, value=score.value + total, extras=score.extras | {"turn_rewards": total})
        return dataclasses.replace(scored, score=score)


def _score(session: Session, from_scorers: Score | None) -> Score:
    """The scorers' or the agent's own, with the agent's extras."""
    score = from_scorers or Score(session.score or 0.0, dropped=session.score is None or session.discarded)
    return dataclasses.replace(score, extras=reward_extras_of(session.metadata) | score.extras)


def _placed_rewards(session: Session) -> list[float]:
    return [reward for each in session.trajectories for reward in each.turn_rewards.values()]


def _turn_rewards(session: Session) -> list[float]:
    """verl's loops only list theirs. One that gave a score has had them in hand."""
    if (placed := _placed_rewards(session)) or session.score is not None:
        return placed
    return listed_rewards_of(session.metadata)


def added_info(config: Config) -> dict[str, Any]:
    """What verl's reward manager of that name adds to every sample's extra_info."""
    return {"experiment_name": config.trainer.experiment_name} if config.reward.reward_manager.name == "gdpo" else {}


def sample_of(row: Row, session: Session, for_all: Mapping[str, Any]) -> Sample:
    """The row's own fields win over what Lockstep adds, unless they are null."""
    added = {**for_all, **session.metadata}
    added |= {"stop_reason": session.stop_reason.strip(), "last_reply": session.last_reply}
    added.setdefault("turn_scores", _placed_rewards(session))
    extra_info = {**row.extra_info, **{key: value for key, value in added.items() if row.extra_info.get(key) is None}}
    extra_info |= {"num_turns": session.num_turns, "rollout_reward_scores": {}}
    return Sample(row.data_source, session.answer, row.ground_truth, extra_info)


def _report_failures(ended: Sequence[_Ended], max_ratio: float) -> None:
    if not (failed := [each for each in ended if each.session.error]):
        return
    # Errors that differ only in their message count as one kind.
    kinds = [re.sub(r"(?ms)^([\w.]+): .*", r"\1", each.session.error or "") for each in failed]
    [(commonest, count)] = Counter(kinds).most_common(1)
    example = failed[kinds.index(commonest)]
    origins = list(dict.fromkeys(each.row.origin for each in failed))
    message = (
        f"{len(failed)} of {len(ended)} sessions failed: {'; '.join(origins[:5])}{'; ...' * (len(origins) > 5)}.\n"
        f"The commonest error, {count} times, as for {example.row.origin}: the agent {example.session.error}"
    )
    if len(failed) > max_ratio * len(ended):
        raise LockstepError(f"{message}\nThat is more than {SECTION}.max_failure_ratio={max_ratio:g}.")
    logger.warning(message)


async def _wait(tasks: Collection[asyncio.Task[Any]], describe: Callable[[], str]) -> None:
    started = time.monotonic()
    while tasks and (await asyncio.wait(tasks, timeout=patience.seconds))[1]:
        logger.info("Waiting for %s, for %.0f s so far.", describe(), time.monotonic() - started)


def _name(row: Row, session: SessionId) -> str:
    return f"{session.uid}_{session.session_id} ({row.origin})"


def _some(names: list[str]) -> str:
    return f"{len(names)} session(s): {'; '.join(names[:5])}{'; ...' * (len(names) > 5)}"


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
