"""A session's way to its score: the scorers' or the agent's own, plus the rewards of its turns."""

import asyncio
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from configs.schema import AgentConfig, RewardConfig
from reward.rewards import Rewards
from reward.score import Sample, Score
from reward.scoring import Moment, RunLength, Scoring
from rollout.metadata import listed_rewards_of, reward_extras_of
from rollout.prompts import Row
from rollout.trajectory import Session
from trainer.collection.scored import ScoredSession


@dataclass(frozen=True)
class Ended:
    row: Row
    session: Session
    scoring: Scoring | None = None  # None if it needs no scorer.

    @property
    def is_scored(self) -> bool:
        return self.scoring is None or self.scoring.is_complete


@dataclass(frozen=True)
class SessionScorer:
    rewards: Rewards
    config: AgentConfig
    added_info: Mapping[str, Any] = field(default_factory=dict)  # To every sample's extra_info.
    length: RunLength = field(default_factory=RunLength)
    needs_scores: bool = True

    def checked(self, row: Row, session: Session) -> Session:
        """A session that nothing can score has failed, if the run needs its score."""
        if not (self.needs_scores and self._is_unscorable(row, session)):
            return session
        error = f"gave no score, and no scorer covers its row. Its stop reason is {session.stop_reason}."
        return dataclasses.replace(session, error=error)

    def ended(self, row: Row, session: Session, moment: Moment) -> Ended:
        session = self.checked(row, session)
        if not _needs_scorers(session) or self._is_unscorable(row, session):
            return Ended(row, session)
        sample = sample_of(row, session, self.added_info)
        return Ended(row, session, self.rewards.scoring_of(row, session, sample, moment))

    async def begin(self, ended: Ended) -> None:
        """Runs the scorers that need only the session."""
        if ended.scoring:
            await self.rewards.begin(ended.scoring)

    async def begin_group(self, group: Sequence[Ended]) -> None:
        """Runs those that need its group, and need not wait for the end of generation."""
        await self.rewards.begin_group(_scorings(group))

    async def score_groups(
        self, groups: Sequence[Sequence[tuple[Row, Session]]], moment: Moment
    ) -> list[ScoredSession]:
        """All stages at once, for sessions that have ended already."""
        ended = []
        for sessions in groups:
            ended.append([self.ended(row, session, moment) for row, session in sessions])
        async with asyncio.TaskGroup() as tasks:
            for group in ended:
                tasks.create_task(self.begin_group(group))
                for each in group:
                    tasks.create_task(self.begin(each))
        return await self.finish(ended, free_devices=lambda: None)

    async def finish(self, groups: Sequence[Sequence[Ended]], free_devices: Callable[[], None]) -> list[ScoredSession]:
        scores = iter(await self.rewards.finish(list(map(_scorings, groups)), free_devices))
        sessions = []
        for each in itertools.chain.from_iterable(groups):
            score = next(scores) if each.scoring else _agents_own_score(each.session)
            extras = reward_extras_of(each.session.metadata) | score.extras
            sessions.append(ScoredSession(each.row, each.session, dataclasses.replace(score, extras=extras)))
        if not self._adds_turn_rewards(sessions):
            return sessions
        return [self._with_turn_rewards(scored) for scored in sessions]

    def _is_unscorable(self, row: Row, session: Session) -> bool:
        return _needs_scorers(session) and session.grade is None and not self.rewards.can_score(row)

    def _adds_turn_rewards(self, sessions: Sequence[ScoredSession]) -> bool:
        if self.config.turn_rewards == "auto":
            return any(any(_turn_rewards(scored.session)) for scored in sessions)
        return self.config.turn_rewards != "ignore"

    def _with_turn_rewards(self, scored: ScoredSession) -> ScoredSession:
        score = scored.score
        if score.dropped or score.error:
            return scored
        total = sum(self._unread_turn_rewards(scored))
        score = dataclasses.replace(score, value=score.value + total, extras=score.extras | {"turn_rewards": total})
        return dataclasses.replace(scored, score=score)

    def _unread_turn_rewards(self, scored: ScoredSession) -> list[float]:
        if self.config.turn_rewards != "auto":
            return _placed_rewards(scored.session)
        rewards = _turn_rewards(scored.session)
        if any(rewards) and scored.session.score is None and self.rewards.reads_turn_rewards(scored.row):
            return []
        return rewards


def added_info(config: RewardConfig, experiment_name: str) -> dict[str, Any]:
    """What verl's reward manager of that name adds to every sample's extra_info."""
    return {"experiment_name": experiment_name} if config.reward_manager.name == "gdpo" else {}


def sample_of(row: Row, session: Session, for_all: Mapping[str, Any]) -> Sample:
    """The row's own fields win over what Lockstep adds, unless they are null."""
    added = {**for_all, **session.metadata}
    added |= {"stop_reason": session.stop_reason.strip(), "last_reply": session.last_reply}
    added.setdefault("turn_scores", _placed_rewards(session))
    extra_info = dict(row.extra_info)
    for key, value in added.items():
        if extra_info.get(key) is None:
            extra_info[key] = value
    extra_info |= {"num_turns": session.num_turns, "rollout_reward_scores": {}}
    return Sample(row.data_source, session.answer, row.ground_truth, extra_info)


def _scorings(group: Sequence[Ended]) -> list[Scoring]:
    return [each.scoring for each in group if each.scoring]


def _needs_scorers(session: Session) -> bool:
    return not session.error and not session.discarded and session.score is None


def _agents_own_score(session: Session) -> Score:
    if _needs_scorers(session):
        return Score(0.0, is_blank=True)
    return Score(session.score or 0.0, dropped=session.score is None or session.discarded)


def _placed_rewards(session: Session) -> list[float]:
    rewards: list[float] = []
    for trajectory in session.trajectories:
        rewards += trajectory.turn_rewards.values()
    return rewards


def _turn_rewards(session: Session) -> list[float]:
    """verl's loops only list theirs. One that gave a score has had them in hand."""
    placed = _placed_rewards(session)
    if placed or session.score is not None:
        return placed
    return listed_rewards_of(session.metadata)
