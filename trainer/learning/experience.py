"""A step's sessions as a batch of sequences."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from configs.errors import LockstepError
from rollout.trajectory import Trajectory, output_key
from trainer.collection.scored import ScoredSession
from trainer.learning.session_rewards import SessionRewards
from workers.tokens.arrays import Bools, Floats, Ints, offsets_of, segment_sums
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import (
    DATA_SOURCES,
    ROLLOUT_LOG_PROBS,
    STEP,
    STOP_REASONS,
    TOKEN_IDS,
    TURNS,
    Column,
    Entries,
    blank,
    concatenated,
)


@dataclass(frozen=True)
class Experience:
    """The batch has a sequence for each trajectory. A session's sequences are adjacent, and so are its actions."""

    batch: TokenBatch  # With all that the engine recorded. Its log-probs are NaN where there are none.
    action_offsets: Ints  # Session i owns the actions from action_offsets[i] to action_offsets[i + 1].
    groups: Ints  # Per session.
    scores: Floats  # Per session.
    turn_rewards: dict[int, float]  # By action: the part of its session's score that sits there and not at the end.
    sessions: Sequence[ScoredSession]

    @classmethod
    def of(cls, sessions: Sequence[ScoredSession], places_turn_rewards: bool = False) -> "Experience":
        """A dropped session has no sequence."""
        numbers: dict[str, int] = {}
        groups = np.array([numbers.setdefault(scored.session.id.uid, len(numbers)) for scored in sessions])
        counts = [len(_trained(scored)) for scored in sessions]
        trajectories = [trajectory for scored in sessions for trajectory in _trained(scored)]
        batch = TokenBatch.of(
            [trajectory.prompt_ids for trajectory in trajectories],
            [trajectory.response_ids for trajectory in trajectories],
            [trajectory.loss_mask for trajectory in trajectories],
            np.repeat(groups, counts).tolist(),
            [trajectory.media for trajectory in trajectories],
        )
        action_offsets = batch.action_offsets[offsets_of(counts)]
        return cls(
            batch=batch.with_columns(_recorded_columns(trajectories, batch)),
            action_offsets=action_offsets,
            groups=groups,
            scores=np.array([scored.score.value for scored in sessions]),
            turn_rewards=_turn_rewards(sessions, action_offsets) if places_turn_rewards else {},
            sessions=sessions,
        )

    @property
    def prompts(self) -> int:
        """Some may have no sequence."""
        return int(self.groups.max()) + 1

    @property
    def acted(self) -> Bools:
        """Per session, whether it has any action. One without, such as a dropped one, takes no part in training."""
        return np.diff(self.action_offsets) > 0

    def rewards_before_kl(self) -> Floats:
        """Each session's score on its last action, apart from the turn rewards that have a place of their own."""
        rewards = np.zeros(self.batch.num_actions)
        rewards[list(self.turn_rewards)] = list(self.turn_rewards.values())
        at_end = self.scores - segment_sums(rewards, self.action_offsets)
        last_actions = self.action_offsets[1:][self.acted] - 1
        rewards[last_actions] += at_end[self.acted]
        return rewards

    def session_rewards(self, rewards: Floats, values: Floats | None = None) -> SessionRewards:
        acted = self.acted
        sessions = list(itertools.compress(self.sessions, acted))
        return SessionRewards(
            totals=segment_sums(rewards, self.action_offsets)[acted],
            groups=np.unique(self.groups[acted], return_inverse=True)[1],
            extras=[scored.score.extras for scored in sessions],
            offsets=np.unique(self.action_offsets),
            rewards=rewards,
            values=values,
            greedy_scores=np.array([scored.greedy_score for scored in sessions]),
        )

    def described(self, wanted: Collection[Column[Any]], step: int) -> dict[Column[Any], Any]:
        """Those of the wanted columns that are read off the sessions."""
        makers: dict[Column[Any], Callable[[], Any]] = {
            TOKEN_IDS: lambda: self.batch.tokens[self.batch.is_action],
            TURNS: self._turns,
            STOP_REASONS: lambda: self.per_sequence([each.session.stop_reason.strip() for each in self.sessions]),
            DATA_SOURCES: lambda: self.per_sequence([each.row.data_source for each in self.sessions]),
            STEP: lambda: np.full(len(self.batch), step),
        }
        return {column: make() for column, make in makers.items() if column in wanted}

    @property
    def first_sequences(self) -> Ints:
        """Of each session that acted."""
        return offsets_of(self._sequence_counts)[:-1][self.acted]

    @property
    def _sequence_counts(self) -> list[int]:
        return [len(_trained(scored)) for scored in self.sessions]

    def per_sequence(self, per_session: Sequence[str]) -> NDArray[np.object_]:
        return np.repeat(np.array(per_session, object), self._sequence_counts)

    def _turns(self) -> Ints:
        """Every sequence begins with a prompt, so no run of actions reaches into the next one."""
        is_action = self.batch.is_action
        begins_turn = ~np.roll(is_action, 1)[is_action]
        in_batch = np.cumsum(begins_turn, dtype=np.int32)
        firsts = self.action_offsets[:-1][self.acted]
        turns: Ints = in_batch - np.repeat(in_batch[firsts], np.diff(self.action_offsets)[self.acted])
        return turns

    def by_output(self, per_action: Floats) -> dict[str, Floats]:
        """Each sequence's part, under its key in the dumps."""
        keys = []
        for scored in self.sessions:
            keys += [output_key(scored.session.id, index) for index in range(len(_trained(scored)))]
        bounds = itertools.pairwise(self.batch.action_offsets)
        return {key: per_action[start:end] for key, (start, end) in zip(keys, bounds, strict=True)}

    def require_rollout_log_probs(self, why: str) -> None:
        missing = np.isnan(self.batch.columns[ROLLOUT_LOG_PROBS])
        if missing.any():
            scored = self.sessions[int(np.searchsorted(self.action_offsets, missing.argmax(), "right")) - 1]
            raise LockstepError(
                f"{scored.row.origin}: the agent recorded no log-probs, and {why} needs them. "
                "Return the engine's log-probs with each output, or turn that off."
            )


def _trained(scored: ScoredSession) -> Sequence[Trajectory]:
    return [] if scored.score.dropped else scored.session.trajectories


def _recorded_columns(trajectories: Sequence[Trajectory], batch: TokenBatch) -> dict[Column[Any], Entries]:
    """Each column that any trajectory has. It is blank for the others."""
    recorded = [trajectory.columns() for trajectory in trajectories]
    examples: dict[Column[Any], Entries] = {ROLLOUT_LOG_PROBS: np.empty(0, np.float32)}
    for own in recorded:
        examples.update(own)
    joined = {}
    for column, example in examples.items():
        counts = np.diff(batch.offsets) if column.per_token else batch.action_counts
        parts = [blank(example, 0)]
        for own, count in zip(recorded, counts, strict=True):
            parts.append(own[column] if column in own else blank(example, count))
        joined[column] = concatenated(parts)
    return joined


def _turn_rewards(sessions: Sequence[ScoredSession], action_offsets: Ints) -> dict[int, float]:
    """By action. A session whose scoring failed has none."""
    rewards = {}
    for scored, first_action in zip(sessions, action_offsets.tolist(), strict=False):
        if scored.score.error:
            continue
        for trajectory in _trained(scored):
            places = np.flatnonzero(trajectory.loss_mask)
            for place, reward in trajectory.turn_rewards.items():
                rewards[first_action + int(np.searchsorted(places, place))] = reward
            first_action += len(places)
    return rewards
