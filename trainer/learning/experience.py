"""A step's sessions as columns."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from configs.errors import LockstepError
from rollout.trajectory import Trajectory
from trainer.collection.collect import ScoredSession
from trainer.learning.episodes import Episodes
from workers.arrays import Floats, Ints, offsets_of, segment_sums
from workers.batch import TokenBatch, TokenSets


@dataclass(frozen=True)
class Experience:
    """The batch has a row for each trajectory. A session's rows are adjacent, and so are its actions."""

    batch: TokenBatch
    action_offsets: Ints  # Session i owns the actions from action_offsets[i] to action_offsets[i + 1].
    groups: Ints  # Per session.
    scores: Floats  # Per session.
    rollout_log_probs: Floats  # Per action; NaN where none was recorded.
    turn_rewards: dict[int, float]  # By action: the part of its session's score that sits there and not at the end.
    sessions: Sequence[ScoredSession]

    @classmethod
    def of(cls, sessions: Sequence[ScoredSession], places_turn_rewards: bool = False) -> "Experience":
        """A dropped session has no row."""
        numbers: dict[str, int] = {}
        groups = np.array([numbers.setdefault(scored.session.id.uid, len(numbers)) for scored in sessions])
        outputs = [[] if scored.score.dropped else scored.session.trajectories for scored in sessions]
        trajectories = [each for own in outputs for each in own]
        row_counts = [len(own) for own in outputs]
        batch = TokenBatch.from_rows(
            [trajectory.prompt_ids for trajectory in trajectories],
            [trajectory.response_ids for trajectory in trajectories],
            [trajectory.loss_mask for trajectory in trajectories],
            np.repeat(groups, row_counts).tolist(),
            _kept_sets(trajectories),
        )
        log_probs = np.full(batch.num_actions, np.nan, np.float32)
        turn_rewards: dict[int, float] = {}
        placed = np.repeat([places_turn_rewards and not scored.score.error for scored in sessions], row_counts)
        for row, trajectory in enumerate(trajectories):
            places = np.flatnonzero(trajectory.loss_mask)
            first = batch.action_offsets[row]
            if trajectory.rollout_log_probs:
                log_probs[first : first + len(places)] = np.array(trajectory.rollout_log_probs)[places]
            for place, reward in trajectory.turn_rewards.items() if placed[row] else ():
                turn_rewards[int(first + np.searchsorted(places, place))] = reward
        scores = np.array([scored.score.value for scored in sessions])
        return cls(
            batch, batch.action_offsets[offsets_of(row_counts)], groups, scores, log_probs, turn_rewards, sessions
        )

    @property
    def prompts(self) -> int:
        """Some may have no row."""
        return int(self.groups.max()) + 1

    @property
    def acted(self) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
        """Per session, whether it has any action. One without, such as a dropped one, takes no part in training."""
        return np.diff(self.action_offsets) > 0

    def action_scores(self) -> Floats:
        """Each session's score on its last action, apart from the turn rewards that have a place of their own."""
        scores = np.zeros(self.batch.num_actions)
        scores[list(self.turn_rewards)] = list(self.turn_rewards.values())
        at_end = self.scores - segment_sums(scores, self.action_offsets)
        scores[self.action_offsets[1:][self.acted] - 1] += at_end[self.acted]
        return scores

    def episodes(self, rewards: Floats, values: Floats | None = None) -> Episodes:
        acted = self.acted
        sessions = list(itertools.compress(self.sessions, acted))
        return Episodes(
            segment_sums(rewards, self.action_offsets)[acted],
            np.unique(self.groups[acted], return_inverse=True)[1],
            [scored.score.extras for scored in sessions],
            np.unique(self.action_offsets),
            rewards,
            values,
            np.array([scored.greedy_score for scored in sessions]),
        )

    def require_rollout_log_probs(self, why: str) -> None:
        if (missing := np.isnan(self.rollout_log_probs)).any():
            scored = self.sessions[int(np.searchsorted(self.action_offsets, missing.argmax(), "right")) - 1]
            raise LockstepError(
                f"{scored.row.origin}: the agent recorded no log-probs, and {why} needs them. "
                "Return the engine's log-probs with each output, or turn that off."
            )


def _kept_sets(trajectories: Sequence[Trajectory]) -> TokenSets | None:
    if not any(trajectory.top_p_sets for trajectory in trajectories):
        return None
    return TokenSets.of([kept for each in trajectories for kept in each.top_p_sets or () if kept is not None])
