"""A step's sessions as columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.collect import ScoredSession
from workers.batch import Floats, Ints, TokenBatch, offsets_of


@dataclass(frozen=True)
class Experience:
    """The batch has a row for each trajectory. A session's rows are adjacent, and so are its actions."""

    batch: TokenBatch
    action_offsets: Ints  # Session i owns the actions from action_offsets[i] to action_offsets[i + 1].
    groups: Ints  # Per session.
    scores: Floats  # Per session.
    rollout_log_probs: Floats  # Per action; NaN where none was recorded.

    @classmethod
    def of(cls, sessions: Sequence[ScoredSession]) -> "Experience":
        numbers: dict[str, int] = {}
        groups = np.array([numbers.setdefault(scored.session.id.uid, len(numbers)) for scored in sessions])
        rows_per_session = [len(scored.session.trajectories) for scored in sessions]
        trajectories = [trajectory for scored in sessions for trajectory in scored.session.trajectories]
        masks = [
            [0] * len(trajectory.response_ids) if scored.score.dropped else trajectory.loss_mask
            for scored in sessions
            for trajectory in scored.session.trajectories
        ]
        batch = TokenBatch.from_rows(
            [trajectory.prompt_ids for trajectory in trajectories],
            [trajectory.response_ids for trajectory in trajectories],
            masks,
            np.repeat(groups, rows_per_session).tolist(),
        )
        log_probs = [
            np.array(trajectory.rollout_log_probs or [np.nan] * len(mask), np.float32)[np.array(mask, np.bool_)]
            for trajectory, mask in zip(trajectories, masks, strict=True)
        ]
        scores = np.array([scored.score.value for scored in sessions])
        return cls(batch, batch.action_offsets[offsets_of(rows_per_session)], groups, scores, np.concatenate(log_probs))

    @property
    def acted(self) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
        """Per session, whether it has any action. One without, such as a dropped one, takes no part in training."""
        return np.diff(self.action_offsets) > 0

    def action_scores(self) -> Floats:
        """Each session's score on its last action."""
        scores = np.zeros(self.batch.num_actions)
        scores[self.action_offsets[1:][self.acted] - 1] = self.scores[self.acted]
        return scores
