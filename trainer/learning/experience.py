"""A step's sessions as a batch of sequences."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from configs.errors import LockstepError
from rollout.trajectory import Trajectory
from trainer.collection.scored import ScoredSession
from trainer.learning.session_rewards import SessionRewards
from workers.tokens.arrays import Bools, Floats, Ints, offsets_of, segment_sums
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ROLLOUT_LOG_PROBS, Column, Entries, blank, concatenated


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
